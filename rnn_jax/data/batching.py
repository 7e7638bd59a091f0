"""Batches from one long sequence of tokens. All are time-major."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from rnn_jax.errors import InputError, require_range

Batch: TypeAlias = dict[str, np.ndarray]

MIN_STREAM_TOKENS = 2048  # each evaluation stream starts without context, so short ones would raise the loss
MAX_STREAMS = 32


class Windows:
    """Contiguous windows for truncated BPTT. `windows(step)` is that step's batch, so a run can resume anywhere.

    The tokens form a ring. The rows start evenly spaced on it and each continues where its last window ended, so the
    state can always be carried.
    """

    def __init__(self, tokens: np.ndarray, batch: int, window: int) -> None:
        require_range("batch", batch, 1)
        require_range("window", window, 1)
        if len(tokens) <= batch * window:
            raise InputError(
                f"the training text is too short: it has {len(tokens):,} tokens, and a batch of {batch} windows of "
                f"{window} needs {batch * window + 1:,}. Use a longer text, or a smaller --batch or --window"
            )
        self.tokens, self.window = tokens, window
        self.steps_per_epoch = math.ceil(len(tokens) / (batch * window))
        self._offsets = np.arange(window + 1)[:, None] + np.arange(batch) * (len(tokens) // batch)

    def __call__(self, step: int) -> Batch:
        block = self.tokens[(self._offsets + step * self.window) % len(self.tokens)].astype(np.int32)
        return {"inputs": block[:-1], "targets": block[1:]}


def evaluation_windows(tokens: np.ndarray, window: int = 128) -> Iterator[Batch]:
    """Masked batches of one shape in which every token but the first is a target once. Carry the state through them."""
    targets = len(tokens) - 1
    if targets < 1:
        raise InputError(f"a text to score needs at least 2 tokens, got {len(tokens)}")
    rows = min(MAX_STREAMS, 1 << max(0, (targets // MIN_STREAM_TOKENS).bit_length() - 1))
    length = math.ceil(targets / rows)
    for start in range(0, length, window):
        times = start + np.arange(window)[:, None]
        places = times + np.arange(rows) * length
        mask = (times < length) & (places < targets)
        places = np.where(mask, places, 0)
        yield {"inputs": tokens[places].astype(np.int32), "targets": tokens[places + 1].astype(np.int32), "mask": mask}
