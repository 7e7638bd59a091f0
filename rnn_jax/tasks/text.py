"""A language model, from a text file to a run folder and back."""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rnn_jax.data import Vocabulary, Windows, evaluation_windows, read_text
from rnn_jax.diagnostics.history import History
from rnn_jax.errors import InputError
from rnn_jax.models.language import LanguageModel
from rnn_jax.tasks.network import build_layer, stored_checkpoint, stored_settings, unroll_options
from rnn_jax.tasks.settings import TextSettings
from rnn_jax.training.journal import Contents
from rnn_jax.training.loop import fingerprint, train
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.training.step import evaluate
from rnn_jax.trees import Tree

VOCABULARY, HELD_OUT = "vocabulary.json", "held_out.npz"
MONITORED_TOKENS = 1 << 17  # of the validation part, scored during training

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextRun:
    """A trained language model. `held_out` has the ids of the "validation" part, and of the "test" part if given."""

    model: LanguageModel
    params: Tree
    vocabulary: Vocabulary
    settings: TextSettings
    step: int
    held_out: dict[str, np.ndarray]
    history: History
    folder: RunFolder | None

    @classmethod
    def load(cls, folder: RunFolder, cell: str | None = None, best: bool = False) -> "TextRun":
        settings = stored_settings(folder, "text", TextSettings, cell)
        checkpoint = stored_checkpoint(folder, best)
        vocabulary = Vocabulary(tuple(folder.read_json(VOCABULARY)), settings.unit)
        model = _build_model(settings, vocabulary)
        params = checkpoint.restore(jax.eval_shape(lambda: model.init(jax.random.key(0))), "params.")
        held_out, history = folder.read_arrays(HELD_OUT), History.read(folder.metrics)
        return cls(model, jax.device_put(params), vocabulary, settings, checkpoint.step, held_out, history, folder)

    def evaluate(self, file: str | Path | None = None, *, part: str = "validation", encoding: str | None = None) -> dict:
        """The loss in nats a token, on a file or on a held-out part."""
        if file is None and part not in self.held_out:
            raise InputError(f"this run has no {part} part: give a file to score")
        ids = self.held_out[part] if file is None else self.vocabulary.encode(read_text(file, encoding))
        monitored = file is None and part == "validation" and len(ids) <= MONITORED_TOKENS
        loss = self.history.validation.get(self.step) if monitored and self.folder is None else None
        loss = _score(self.model, self.params, ids) if loss is None else loss
        return {
            "loss": loss,
            "perplexity": math.exp(loss) if loss < 700 else math.inf,
            "step": self.step,
            "tokens": len(ids) - 1,
            "unknown_tokens": int((ids == 0).sum()),
        }

    def sample(
        self, prompt: str = "", length: int = 300, *, temperature: float = 0.8, top_k: int | None = None, seed: int = 0
    ) -> str:
        """The prompt and `length` more tokens. Tokens of the prompt that the model never saw are passed over."""
        ids = self.vocabulary.encode(prompt.replace("\r\n", "\n"))
        if (ids == 0).any():
            log.warning("%d of the prompt's tokens are not in the vocabulary and are passed over.", (ids == 0).sum())
        ids = ids[ids > 0] if ids.any() else np.maximum(self.vocabulary.encode("\n"), 1)
        key = jax.random.key(seed)
        drawn = self.model.sample(
            self.params, key, ids.astype(np.int32), length, temperature=temperature, top_k=top_k, banned=(0,)
        )
        gap = " " if self.vocabulary.unit == "word" and prompt[-1:].strip() else ""
        return prompt + gap + self.vocabulary.decode(np.asarray(drawn))


def train_text(
    file: str | Path | None = None,
    settings: TextSettings | None = None,
    *,
    out: str | Path | None = None,
    validation: str | Path | None = None,
    test: str | Path | None = None,
    encoding: str | None = None,
    init_from: str | Path | None = None,
    callback: Callable[[dict[str, Any]], None] | None = None,
    progress: bool = True,
) -> TextRun:
    """Train a language model on a file, or on the documentation that Python ships. With `out`, the same call resumes.

    Without a `validation` file the last tenth validates. `init_from` names a run whose parameters and vocabulary to
    start from; the settings must describe the same model.
    """
    settings = settings or TextSettings()
    parent = None if init_from is None else TextRun.load(RunFolder(init_from), settings.cell)
    vocabulary, parts = _read_parts(file, {"validation": validation, "test": test}, encoding, settings, parent)
    tokens = parts.pop("training")
    windows = Windows(tokens, settings.batch, settings.window)
    model = _build_model(settings, vocabulary)
    init = functools.partial(_init, model, settings.seed, vocabulary.count(tokens))
    data = {f"{name} text": fingerprint(ids) for name, ids in (parts | {"training": tokens}).items()}
    data["vocabulary"] = fingerprint(np.frombuffer("\0".join(vocabulary.tokens).encode(errors="replace"), np.uint8))
    if parent is None:
        params = jax.jit(init)()
    else:
        params = stored_checkpoint(RunFolder(init_from or ""), False).restore(jax.eval_shape(init), "params.")
        data["--init-from run"] = fingerprint(params)
    log.info("%s training tokens, %s different ones.", f"{len(tokens):,}", f"{len(vocabulary):,}")
    trained = train(
        functools.partial(model.loss, **unroll_options(settings)),
        params,
        windows,
        settings,
        state=model.initial_state((settings.batch,)),
        validate=lambda params: _score(model, params, parts["validation"][:MONITORED_TOKENS]),
        out=out,
        callback=callback,
        contents=Contents("text", data, {VOCABULARY: vocabulary.tokens, HELD_OUT: parts}),
        progress=progress,
    )
    return TextRun(model, trained.params, vocabulary, settings, len(trained.history), parts, trained.history, None)


def _read_parts(
    file: str | Path | None, held_out: dict[str, Any], encoding: str | None, settings: TextSettings, parent: TextRun | None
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
    vocabulary = parent.vocabulary if parent else Vocabulary.build(texts["training"], settings.unit, settings.max_vocabulary)
    parts = {name: vocabulary.encode(text) for name, text in texts.items()}
    for name, ids in parts.items():
        if len(ids) < 2:
            raise InputError(f"the {name} text is too short: it has {len(ids)} tokens. Use a longer file")
    return vocabulary, parts


def _python_documentation() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _build_model(settings: TextSettings, vocabulary: Vocabulary) -> LanguageModel:
    size = settings.hidden if settings.tied else settings.embedding
    return LanguageModel(len(vocabulary), build_layer(settings), size, dropout=settings.dropout, tied=settings.tied)


def _init(model: LanguageModel, seed: int, counts: np.ndarray) -> Tree:
    return model.init(jax.random.key(seed), counts)


def _score(model: LanguageModel, params: Tree, ids: np.ndarray) -> float:
    rows = next(evaluation_windows(ids))["inputs"].shape[1]
    return evaluate(model.loss, params, evaluation_windows(ids), model.initial_state((rows,)))
