"""The `rnn-jax` command."""

import contextlib
import gc
import io
import logging
import os
import signal
import sys
from importlib import metadata

import tyro

from rnn_jax.cli.flags import COMMANDS, Command
from rnn_jax.errors import InputError, is_out_of_memory
from rnn_jax.writing import printable

DESCRIPTION = "Train recurrent networks, and see what the gradient does. Each command has --help."
OUT_OF_MEMORY = "out of memory. Use --checkpoint 16, a shorter --window, a smaller --batch, or --accumulate 4"


class _Messages(logging.Handler):
    """Looks standard error up each time, since the progress bar replaces it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


def _quiet_orbax() -> None:
    """When a checkpoint fails, each of orbax's pending reads and writes prints a traceback. One message is enough."""

    def report(unraisable: sys.UnraisableHookArgs) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: record.levelno > logging.ERROR)


def parse(arguments: list[str]) -> Command:
    for flag in ("--target", "--inputs", "--known", "--missing", "--quantiles"):  # the parser would keep only the last
        if sum(argument.partition("=")[0] == flag for argument in arguments) > 1:
            raise InputError(f"give {flag} once, with all its values: {flag} A B")
    if arguments == ["--version"]:
        print(metadata.version("rnn-jax"))
        raise SystemExit(0)
    config = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone, tyro.conf.PositionalMetavarFromFieldName)
    try:
        with contextlib.redirect_stderr(complaint := io.StringIO()):  # it may quote a file's name
            return tyro.cli(COMMANDS, prog="rnn-jax", description=DESCRIPTION, args=arguments, config=config)
    finally:
        print(printable(complaint.getvalue()), end="", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    log = logging.getLogger("rnn_jax")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO)
    _quiet_orbax()
    gc.set_threshold(100_000)  # importing and tracing make many objects, and each collection walks them
    try:
        flags = parse(sys.argv[1:] if arguments is None else arguments)
        from rnn_jax.cli.commands import execute

        execute(flags)
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        raise SystemExit(128 + getattr(interruption, "signal_number", signal.SIGINT)) from None
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        raise SystemExit(1) from None
    except (InputError, OSError) as error:
        raise SystemExit(printable(f"rnn-jax: {error}")) from None
    except Exception as error:
        if is_out_of_memory(error):
            raise SystemExit(f"rnn-jax: {OUT_OF_MEMORY}") from None
        raise
