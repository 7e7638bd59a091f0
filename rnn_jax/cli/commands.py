"""Each command as a few calls of the library."""

import contextlib
import dataclasses
import functools
import io
import json
import logging
import os
import shlex
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, cast

import jax
import platformdirs
import tyro

import rnn_jax as rnn
from rnn_jax import backend
from rnn_jax.cli import flags as f
from rnn_jax.diagnostics.history import without_nan
from rnn_jax.errors import InputError, require_range
from rnn_jax.tasks.forecast_scores import Scored
from rnn_jax.tasks.runs import sweep_task
from rnn_jax.tasks.series_run import FileOptions, SeriesRun
from rnn_jax.tasks.task_run import TaskRun
from rnn_jax.tasks.text_run import TextRun
from rnn_jax.trees import Tree
from rnn_jax.writing import printable, write_whole

if TYPE_CHECKING:
    from rnn_jax.report.figures import Plot

log = logging.getLogger(__name__)


def execute(flags: f.Command) -> None:
    cell, devices = (flags.cell, None) if isinstance(flags, f.Run) else (flags.settings.cell, flags.settings.devices)
    if ":" in (cell or ""):
        sys.path.append(os.getcwd())  # as `python -m` would find the user's module
    _reuse_compiled_code()
    rnn.use_all_cores()
    if devices and 1 < devices <= backend.cores():
        with contextlib.suppress(RuntimeError):  # JAX has started, and keeps the devices that it has
            jax.config.update("jax_num_cpu_devices", devices)
    try:
        command(flags)
    except rnn.Diverged as error:
        raise InputError(error.in_flags) from None


@functools.singledispatch
def command(flags: f.Command) -> None:
    """The class of the flags chooses among the functions below."""
    raise NotImplementedError(type(flags))


def _reuse_compiled_code() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("rnn-jax")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError:
            return  # a read-only home only costs time
        jax.config.update("jax_compilation_cache_dir", str(folder))
    # An entry that a kill or a full disk cut short is simply compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _out(flags: f.TrainText | f.TrainSeries, suffix: str = "") -> Path:
    return flags.out or Path("runs") / ((flags.file.stem if flags.file else "python-docs") + suffix)


def _file_options(flags: f.RunOnFile) -> FileOptions:
    return cast(FileOptions, {name: getattr(flags, name) for name in FileOptions.__annotations__})


def _show(text: object, end: str = "\n") -> None:
    print(printable(str(text)), end=end, flush=True)


def _save(figure: Plot, path: Path, dpi: int | None = None) -> None:
    figure.savefig(buffer := io.BytesIO(), format=path.suffix[1:], dpi=dpi)
    write_whole(path, buffer.getvalue())


def _best(flags: f.Run) -> bool | None:
    if flags.best and flags.latest:
        raise InputError("give --best or --latest, not both")
    return flags.best if flags.best or flags.latest else None


def _load(flags: f.Run) -> TextRun | SeriesRun:
    return rnn.load_run(flags.run, cell=flags.cell, best=_best(flags))


def _load_for[Run: TaskRun](name: str, kind: type[Run], flags: f.Run) -> Run:
    if not isinstance(run := _load(flags), kind):
        raise InputError(f"`{name}` does not apply to {flags.run}: use `sample` for a text run, `predict` for a series")
    return run


def _suggest(flags: f.TrainText | f.TrainSeries, run: TaskRun, usage: str) -> None:
    target = shlex.quote(str(_out(flags))) + f" --cell {shlex.quote(run.settings.cell)}" * (":" in run.settings.cell)
    best = run.history.best_step
    if best not in (None, run.checkpoint):
        log.info("The validation loss was lowest at step %d; --best uses that checkpoint.", best)
    elif run.checkpoint < run.step:
        log.info("The validation loss was lowest at step %d, so that checkpoint is used; --latest uses the last.", best)
    log.info("\nNext:\n  rnn-jax %s\n  rnn-jax diagnose %s", usage.replace("RUN", target, 1), target)


def _print_json(value: Tree) -> None:
    _show(json.dumps(without_nan(value)))


def _draw_forecast(run: SeriesRun, path: Path, scored: Scored) -> None:
    if path.suffix not in (".svg", ".png", ".pdf"):
        raise InputError(f"--plot takes a file that ends in .svg, .png or .pdf, got {path}")
    _save(rnn.report.plot_forecast(scored.forecast, run.layout.names, scored.band), path)
    log.info("The forecast is drawn against the truth in %s.", path)


@command.register
def train_text(flags: f.TrainText) -> None:
    run = rnn.train_text(flags.file, flags.settings, out=_out(flags), overwrite=flags.overwrite, **flags.sources)
    for part in run.held_out:
        _show(run.describe(run.evaluate(part=part), part))
    length = 300 if run.settings.unit == "char" else 60
    if flags.file is None:  # much of Python's documentation is tables and grammar, so start within a paragraph
        text = run.sample("When a function is called, ", length, temperature=0.4).partition("\n\n")[0]
    else:
        text = run.sample(length=length)
    _show("\n" + text.strip())
    _suggest(flags, run, 'sample RUN --prompt "The " --length 500')


@command.register
def train_series(flags: f.TrainSeries) -> None:
    run = rnn.train_series(flags.file, flags.settings, out=_out(flags), overwrite=flags.overwrite, **flags.sources)
    for part in run.held_out:
        scored = run.score(part=part)
        _show(run.describe(scored.summary, part))
    _draw_forecast(run, _out(flags) / "forecast.svg", scored)
    _suggest(flags, run, f"predict RUN {shlex.quote(str(flags.file))}")


@command.register
def evaluate(flags: f.Eval) -> None:
    run = _load(flags)
    if isinstance(run, SeriesRun):
        if flags.forecasts and flags.file and flags.forecasts.exists() and flags.forecasts.samefile(flags.file):
            raise InputError("--forecasts names the table that is scored: choose another file")
        scored = run.score(flags.file, part=flags.part, **_file_options(flags))
        result = scored.summary
        if flags.plot or (flags.file is None and os.access(flags.run, os.W_OK)):
            _draw_forecast(run, flags.plot or flags.run / "forecast.svg", scored)
        if flags.forecasts:
            past = run.past_forecasts(flags.file, part=flags.part, **_file_options(flags))
            write_whole(flags.forecasts, past.as_csv().encode())
    elif flags.forecasts or flags.plot:
        raise InputError(f"--forecasts and --plot are for a series, and {flags.run} is a text run")
    else:
        result = run.evaluate(flags.file, part=flags.part, encoding=flags.encoding)
    _print_json(result) if flags.json else _show(run.describe(result, flags.file.name if flags.file else flags.part))


@command.register
def sample(flags: f.Sample) -> None:
    run = _load_for("sample", TextRun, flags)
    _show(run.sample(flags.prompt, flags.length, temperature=flags.temperature, top_k=flags.top_k, seed=flags.seed))


@command.register
def predict(flags: f.Predict) -> None:
    run = _load_for("predict", SeriesRun, flags)
    _show(run.predict(flags.file, flags.quantiles, **_file_options(flags)).as_csv(), end="")


@command.register
def diagnose(flags: f.Diagnose) -> None:
    diagnosis = rnn.diagnose_run(flags.run, cell=flags.cell, best=_best(flags)).in_flags()
    _print_json(diagnosis.as_dict()) if flags.json else _show(diagnosis)
    log.info("The report is in %s.", rnn.report.Report(diagnosis).save(flags.run / "report.html"))


@command.register
def sweep(flags: f.SweepText | f.SweepSeries) -> None:
    train, out = rnn.train_text if isinstance(flags, f.SweepText) else rnn.train_series, _out(flags, "-sweep")
    result = sweep_task(
        train, flags.file, flags.settings, _grid(flags), flags.seeds, out, flags.overwrite, **flags.sources
    )
    _print_json(result.as_dict()) if flags.json else _show(result)
    _save(rnn.report.plot_sweep(result), out / "sweep.png", dpi=150)
    log.info("The runs and sweep.png are in %s.", out)


def _grid(flags: f.SweepText | f.SweepSeries) -> dict[str, list[Tree]]:
    """Each value is parsed as its own flag's would be."""
    types: dict[str, Tree] = {field.name: field.type for field in dataclasses.fields(flags.settings)}
    grid = {}
    for entry in (entry for group in flags.grid for entry in group):
        name, _, values = entry.partition("=")
        name = name.replace("-", "_")
        if name not in types or not values:
            raise InputError(f"--grid takes NAME=A,B, got {entry!r}. The names are: {', '.join(types)}")
        grid[name] = [tyro.cli(types[name], args=[value], prog=f"--grid {name}") for value in values.split(",")]
    if flags.windows:
        first, last = flags.windows
        require_range("the first of --windows", first, 1, last + 1)
        grid["window"] = [first << k for k in range((last // first).bit_length())]
    if not grid:
        raise InputError("there is nothing to compare: give --grid NAME=A,B or --windows FIRST LAST")
    return grid
