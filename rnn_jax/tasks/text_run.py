"""A trained language model: loading, scoring, sampling and diagnosing."""

import dataclasses
import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from rnn_jax.data import Vocabulary, Windows, evaluation_windows, read_text
from rnn_jax.data.files import normalise
from rnn_jax.diagnostics.diagnose import Diagnosis
from rnn_jax.errors import require_range
from rnn_jax.models.language import LanguageModel
from rnn_jax.tasks.network import build_layer
from rnn_jax.tasks.settings import TextSettings
from rnn_jax.tasks.task_run import HELD_OUT, TaskRun, stored_settings
from rnn_jax.training.evaluation import evaluate
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.trees import Tree

VOCABULARY = "vocabulary.json"
DIAGNOSED_TOKENS, MIN_DIAGNOSED_STEPS = 2048, 128

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextRun(TaskRun[LanguageModel, np.ndarray]):
    """A trained language model, from `train_text` or `load_run`.

    Args:
        vocabulary: its tokens and their ids.
    """

    settings: TextSettings
    vocabulary: Vocabulary

    @classmethod
    def load(cls, folder: RunFolder, cell: str | None = None, best: bool | None = None) -> TextRun:
        settings = stored_settings(folder, "text", TextSettings, cell)
        with folder.reading(VOCABULARY) as path:
            vocabulary = Vocabulary(tuple(json.loads(path.read_bytes())), settings.unit)
        model, held_out = build_model(settings, vocabulary), folder.read_arrays(HELD_OUT)
        restored = cls.restore(folder, model.init, best, eager=False)
        return cls(model=model, settings=settings, vocabulary=vocabulary, held_out=held_out, **restored)

    def evaluate(
        self, file: str | Path | None = None, *, part: str = "validation", encoding: str | None = None
    ) -> dict[str, Tree]:
        """The "loss" in nats a token, the "perplexity", and the counts of tokens.

        Args:
            file: a text file to score.
            part: `"validation"` or `"test"`, where no file is given.
            encoding: that of the file, which by default is detected.
        """
        ids = self.part(part) if file is None else self.vocabulary.encode(read_text(file, encoding))
        loss = score_tokens(self.model, self.params, ids)
        counts = {"tokens": len(ids) - 1, "unknown_tokens": int((ids == 0).sum())}
        return {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf} | self.steps | counts

    def describe(self, scores: dict[str, Tree], part: str) -> str:
        loss, perplexity = scores["loss"], scores["perplexity"]
        return f"{part} loss {loss:.4f} nats a token, perplexity {perplexity:.2f}, at step {scores['checkpoint']}"

    def diagnose(self) -> Diagnosis:
        """On validation sequences that are longer than the window, so that what the window cuts off shows."""
        ids, window = self.part("validation"), self.settings.window
        length = max(1, min(max(2 * window, MIN_DIAGNOSED_STEPS), len(ids) - 2))
        batch = Windows(ids, max(1, min(DIAGNOSED_TOKENS, len(ids) // 2) // length), length)(0)
        diagnosis = self.diagnose_on(self.model.loss, batch, window=window)
        return dataclasses.replace(diagnosis, labels=tuple(self.vocabulary.tokens[k] for k in ids[:length]))

    def sample(
        self, prompt: str = "", length: int = 300, *, temperature: float = 0.8, top_k: int | None = None, seed: int = 0
    ) -> str:
        """The prompt, continued.

        Args:
            prompt: any text. Tokens that the model never saw are passed over.
            length: how many tokens to add.
            temperature: lower is safer, and 0 always takes the likeliest token.
            top_k: draw among this many likeliest tokens.
            seed: another gives another text.
        """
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


def build_model(settings: TextSettings, vocabulary: Vocabulary) -> LanguageModel:
    size = settings.hidden if settings.tied else settings.embedding
    return LanguageModel(len(vocabulary), build_layer(settings), size, dropout=settings.dropout, tied=settings.tied)


def score_tokens(model: LanguageModel, params: Tree, ids: np.ndarray) -> float:
    return evaluate(model.loss, params, evaluation_windows(ids), model.initial_state)
