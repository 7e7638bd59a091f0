"""A language model, from a text file to a run folder and back."""

import dataclasses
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
from rnn_jax.data.files import normalise
from rnn_jax.diagnostics.diagnose import Diagnosis
from rnn_jax.errors import InputError, require_range
from rnn_jax.models.language import LanguageModel
from rnn_jax.tasks.network import build_layer, unroll_options
from rnn_jax.tasks.settings import TextSettings
from rnn_jax.tasks.task_run import HELD_OUT, TaskRun, stored_settings
from rnn_jax.training.evaluation import evaluate
from rnn_jax.training.journal import Contents
from rnn_jax.training.loop import train
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.trees import Tree, fingerprint

VOCABULARY = "vocabulary.json"
DIAGNOSED_TOKENS, MIN_DIAGNOSED_STEPS = 4096, 128
MONITORED_PIECES, PIECE_TOKENS = 32, 1024  # of the validation part, scored during training

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextRun(TaskRun):
    """A trained language model. `held_out` has the ids of the "validation" part, and of the "test" part if given."""

    model: LanguageModel
    settings: TextSettings
    vocabulary: Vocabulary
    held_out: dict[str, np.ndarray]

    @classmethod
    def load(cls, folder: RunFolder, cell: str | None = None, best: bool | None = None) -> "TextRun":
        settings = stored_settings(folder, "text", TextSettings, cell)
        vocabulary = Vocabulary(tuple(folder.read_json(VOCABULARY)), settings.unit)
        model, held_out = _build_model(settings, vocabulary), folder.read_arrays(HELD_OUT)
        restored = cls.restore(folder, model.init, bool(best))
        return cls(model=model, settings=settings, vocabulary=vocabulary, held_out=held_out, **restored)

    def evaluate(
        self, file: str | Path | None = None, *, part: str = "validation", encoding: str | None = None
    ) -> dict:
        """The loss in nats a token, on a file or on a held-out part."""
        ids = self.part(part) if file is None else self.vocabulary.encode(read_text(file, encoding))
        loss = _score(self.model, self.params, ids)
        counts = {"tokens": len(ids) - 1, "unknown_tokens": int((ids == 0).sum())}
        return {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf} | self.steps | counts

    def diagnose(self) -> Diagnosis:
        """On validation sequences that are longer than the window, so that what the window cuts off shows."""
        ids, window = self.held_out["validation"], self.settings.window
        length = max(1, min(max(2 * window, MIN_DIAGNOSED_STEPS), len(ids) - 2))
        batch = Windows(ids, max(1, min(DIAGNOSED_TOKENS, len(ids) // 2) // length), length)(0)
        diagnosis = self.diagnose_on(self.model.loss, batch, window=window)
        return dataclasses.replace(diagnosis, labels=tuple(self.vocabulary.tokens[k] for k in ids[:length]))

    def sample(
        self, prompt: str = "", length: int = 300, *, temperature: float = 0.8, top_k: int | None = None, seed: int = 0
    ) -> str:
        """The prompt and `length` more tokens. Tokens of the prompt that the model never saw are passed over."""
        ids = self.vocabulary.encode(normalise(prompt))
        if (ids == 0).any():
            log.warning("%d of the prompt's tokens are not in the vocabulary and are passed over.", (ids == 0).sum())
        ids = ids[ids > 0] if ids.any() else np.maximum(self.vocabulary.encode("\n"), 1)
        require_range("seed", seed, 0, 1 << 32)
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
    data = {f"{name} text": fingerprint(ids) for name, ids in (parts | {"training": tokens}).items()}
    data["vocabulary"] = fingerprint(np.frombuffer("\0".join(vocabulary.tokens).encode(errors="replace"), np.uint8))
    if parent is None:
        params = jax.jit(functools.partial(model.init, counts=vocabulary.count(tokens)))(jax.random.key(settings.seed))
    else:
        params, data["--init-from run"] = parent.params_for(model.init)
    log.info("%s training tokens, %s different ones.", f"{len(tokens):,}", f"{len(vocabulary):,}")
    trained = train(
        functools.partial(model.loss, **unroll_options(settings)),
        params,
        windows,
        settings,
        state=model.initial_state((settings.batch,)),
        validate=lambda params: _score(model, params, _monitored(parts["validation"])),
        out=out,
        callback=callback,
        contents=Contents("text", data, {VOCABULARY: vocabulary.tokens, HELD_OUT: parts}),
        progress=progress,
    )
    return TextRun(trained.params, len(trained.history), trained.history, model, settings, parts, vocabulary)


def _read_parts(
    file: str | Path | None,
    held_out: dict[str, Any],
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


def _build_model(settings: TextSettings, vocabulary: Vocabulary) -> LanguageModel:
    size = settings.hidden if settings.tied else settings.embedding
    return LanguageModel(len(vocabulary), build_layer(settings), size, dropout=settings.dropout, tied=settings.tied)


def _monitored(ids: np.ndarray) -> np.ndarray:
    """Pieces spread evenly over a long text, so that validating costs the same whatever its length."""
    if len(ids) <= MONITORED_PIECES * PIECE_TOKENS + 1:
        return ids
    starts = np.linspace(0, len(ids) - PIECE_TOKENS - 1, MONITORED_PIECES).astype(int)
    return np.append(ids[starts[:, None] + np.arange(PIECE_TOKENS)], ids[-1])


def _score(model: LanguageModel, params: Tree, ids: np.ndarray) -> float:
    return evaluate(model.loss, params, evaluation_windows(ids), model.initial_state)
