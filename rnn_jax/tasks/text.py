"""Training a language model, from a text file to a run folder."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from rnn_jax.backend import compiled_quickly
from rnn_jax.data import Vocabulary, Windows, read_text
from rnn_jax.errors import InputError
from rnn_jax.tasks.network import unroll_options
from rnn_jax.tasks.settings import TextSettings
from rnn_jax.tasks.task_run import HELD_OUT
from rnn_jax.tasks.text_run import VOCABULARY, TextRun, build_model, score_tokens
from rnn_jax.training.journal import Contents
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.training.train import train
from rnn_jax.trees import Tree, fingerprint

MONITORED_PIECES, PIECE_TOKENS = 32, 1024  # of the validation part, scored during training

log = logging.getLogger(__name__)


def train_text(
    file: str | Path | None = None,
    settings: TextSettings | None = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    validation: str | Path | None = None,
    test: str | Path | None = None,
    encoding: str | None = None,
    init_from: str | Path | None = None,
    callback: Callable[[dict[str, Tree]], None] | None = None,
    progress: bool = True,
) -> TextRun:
    """Train a language model. The result is at the last step, or at the best if the validation loss has since risen.

    Args:
        file: a text file, or None for the documentation that Python ships.
        settings: by default `TextSettings()`.
        out: the run's folder. The same call resumes it.
        overwrite: delete what the run in `out` wrote, and train afresh.
        validation: a text file. By default the last tenth of `file` validates.
        test: a text file, which the run keeps for `evaluate`.
        encoding: that of the file, which by default is detected.
        init_from: a run whose parameters and vocabulary to start from. The settings must describe the same model.
        callback: gets each step's record.
        progress: whether to show it on standard error.
    """
    settings = settings or TextSettings()
    parent = None if init_from is None else TextRun.load(RunFolder(init_from), settings.cell)
    vocabulary, parts = _read_parts(file, {"validation": validation, "test": test}, encoding, settings, parent)
    tokens = parts.pop("training")
    windows, unset = Windows(tokens, settings.batch, settings.window), tuple(settings.unset)
    settings = settings if out is None else RunFolder(out).with_its_defaults(settings, overwrite)
    settings = settings.for_text(len(tokens))
    model = build_model(settings, vocabulary)
    data = {f"{name} text": fingerprint(ids) for name, ids in (parts | {"training": tokens}).items()}
    data["vocabulary"] = fingerprint(np.frombuffer("\0".join(vocabulary.tokens).encode(errors="replace"), np.uint8))
    if parent is None:
        init = compiled_quickly(functools.partial(model.init, counts=vocabulary.count(tokens)))
        params = init(jax.random.key(settings.seed))
    else:
        params, data["--init-from run"] = parent.params_for(model.init)
    log.info("%s training tokens, %s different ones.", f"{len(tokens):,}", f"{len(vocabulary):,}")
    trained = train(
        functools.partial(model.loss, **unroll_options(settings)),
        params,
        windows,
        settings,
        state=model.initial_state((settings.batch,)),
        validate=lambda params: score_tokens(model, params, _monitored(parts["validation"])),
        out=out,
        overwrite=overwrite,
        callback=callback,
        contents=Contents(
            "text", data, {VOCABULARY: vocabulary.tokens, HELD_OUT: parts}, unset, ":" not in settings.cell
        ),
        progress=progress,
    )
    history = trained.history
    params, step = (trained.best_params, trained.best_step) if history.fell_back else (trained.params, len(history))
    return TextRun(params, step, history, model, settings.filled(), parts, vocabulary)


def _read_parts(
    file: str | Path | None,
    held_out: dict[str, str | Path | None],
    encoding: str | None,
    settings: TextSettings,
    parent: TextRun | None,
) -> tuple[Vocabulary, dict[str, np.ndarray]]:
    texts = {"training": _python_documentation() if file is None else read_text(file, encoding)}
    texts |= {name: read_text(path, encoding) for name, path in held_out.items() if path is not None}
    if "validation" not in texts:
        text = texts["training"]
        cut = len(text) * 9 // 10
        while settings.unit == "word" and cut < len(text) and not text[cut - 1].isspace():
            cut += 1
        texts["training"], texts["validation"] = text[:cut], text[cut:]
        del text
    if parent is not None and parent.settings.unit != settings.unit:
        raise InputError(f"the run to start from has --unit {parent.settings.unit}, not {settings.unit}")
    vocabulary = (
        parent.vocabulary if parent else Vocabulary.build(texts["training"], settings.unit, settings.max_vocabulary)
    )
    parts = {name: vocabulary.encode(text) for name, text in texts.items()}
    for name, ids in parts.items():
        if len(ids) < 3:
            raise InputError(f"the {name} text is too short: it has {len(ids)} tokens. Use a longer file")
    return vocabulary, parts


def _python_documentation() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _monitored(ids: np.ndarray) -> np.ndarray:
    """Pieces spread evenly over a long text, so that validating costs the same whatever its length."""
    if len(ids) <= MONITORED_PIECES * PIECE_TOKENS + 1:
        return ids
    starts = np.linspace(0, len(ids) - PIECE_TOKENS - 1, MONITORED_PIECES).astype(int)
    return np.append(ids[starts[:, None] + np.arange(PIECE_TOKENS)], ids[-1])
