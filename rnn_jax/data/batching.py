"""Time-major batches: from one long sequence of tokens, or from many sequences of different lengths."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from rnn_jax.errors import InputError, require_range

type Batch = dict[str, np.ndarray]

MIN_STREAM_TOKENS = 1024  # each evaluation stream starts without context, so short ones would raise the loss
MAX_STREAMS = 32


class Windows:
    """Contiguous windows for truncated BPTT. `windows(step)` is that step's batch, so a run can resume anywhere.

    The tokens form a ring. The rows start evenly spaced on it and each continues where its last window ended, so the
    state can always be carried. `steps_per_epoch` steps cover the ring once.

    Args:
        tokens: the ids of one long sequence, [length].
        batch: rows in a batch.
        window: time steps in a batch.
    """

    def __init__(self, tokens: np.ndarray, batch: int, window: int) -> None:
        require_range("batch", batch, 1)
        require_range("window", window, 1)
        if len(tokens) <= batch + window:
            raise InputError(
                f"the training text is too short: it has {len(tokens):,} tokens, and a batch of {batch} windows of "
                f"{window} needs {batch + window + 1:,}. Use a longer text, or a smaller --batch or --window"
            )
        self.tokens, self.window = tokens, window
        self.steps_per_epoch = math.ceil(len(tokens) / (batch * window))
        self._offsets = np.arange(window + 1)[:, None] + np.arange(batch) * (len(tokens) // batch)

    def __call__(self, step: int) -> Batch:
        """A step's `inputs` and their next tokens, `targets`: int32 ids [window, batch].

        Args:
            step: the number of the training step, from 0.
        """
        block = self.tokens[(self._offsets + step * self.window) % len(self.tokens)].astype(np.int32)
        return {"inputs": block[:-1], "targets": block[1:]}


def evaluation_windows(tokens: np.ndarray, window: int = 128) -> Iterator[Batch]:
    """Masked batches of one shape in which every token but the first is a target once. Carry the state through them.

    Args:
        tokens: the ids of one long sequence, [length].
        window: time steps in a batch.

    Returns:
        Batches of `inputs`, `targets` and `mask`, each [window, rows]. A longer text gets more rows, up to 32.
    """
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


def pad(sequences: Sequence[ArrayLike], length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Sequences as one array, padded with zeros at the end, and its mask.

    Args:
        sequences: arrays or lists [time, ...], each with its own length.
        length: the padded length. By default the longest sequence's.

    Returns:
        The array [length, batch, ...], and the mask [length, batch], which is false on the padding.
    """
    arrays = [np.asarray(sequence) for sequence in sequences]
    lengths = np.array([len(array) for array in arrays])
    length = int(lengths.max()) if length is None else length
    require_range("the padded length", length, int(lengths.max()))
    longest = arrays[lengths.argmax()]
    padded = np.zeros(
        (length, len(arrays), *longest.shape[1:]), np.result_type(*(a.dtype for a in arrays if a.size), longest)
    )
    for row, array in enumerate(arrays):
        if len(array):
            padded[: len(array), row] = array
    return padded, np.arange(length)[:, None] < lengths


class Buckets:
    """Padded batches of examples of similar length.

    `buckets(step)` shuffles by epoch; iterating gives each example once. A batch has the examples' keys, `mask` for the
    inputs and, if the targets are sequences, `target_mask`. Lengths are rounded up to 8, 16, 32, ..., and short batches
    are filled with empty rows, so there is one compilation for each doubling of the length.

    Args:
        examples: dicts with the sequence `inputs` [time, ...], and other sequences or single values.
        batch: rows in a batch.
        seed: decides the order of each epoch.
    """

    def __init__(self, examples: Sequence[Mapping[str, ArrayLike]], batch: int, seed: int = 0) -> None:
        require_range("batch", batch, 1)
        require_range("the number of examples", len(examples), 1)
        self.examples, self.batch, self.seed = examples, batch, seed
        longest = [max(shape[0] for shape in map(np.shape, example.values()) if shape) for example in examples]
        self._lengths = np.array([max(8, 1 << (length - 1).bit_length()) for length in longest])
        self._epoch, self._plan = 0, self._shuffled(0)
        self.steps_per_epoch = len(self._plan)

    def __call__(self, step: int) -> Batch:
        """A step's batch: sequences [time, batch, ...], their masks [time, batch], and single values [batch].

        Args:
            step: the number of the training step, from 0.
        """
        epoch, place = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._plan = epoch, self._shuffled(epoch)
        return self._gather(self._plan[place])

    def __iter__(self) -> Iterator[Batch]:
        """The first epoch's batches, which hold each example once."""
        return map(self._gather, self._shuffled(0))

    def _shuffled(self, epoch: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self.seed, epoch])
        buckets = [rng.permutation(np.flatnonzero(self._lengths == length)) for length in np.unique(self._lengths)]
        plan = [bucket[start : start + self.batch] for bucket in buckets for start in range(0, len(bucket), self.batch)]
        return [plan[k] for k in rng.permutation(len(plan))]

    def _gather(self, indices: np.ndarray) -> Batch:
        batch, filler = {}, self.batch - len(indices)
        for name in self.examples[indices[0]]:
            values = [self.examples[k][name] for k in indices]
            if not (first := np.asarray(values[0])).ndim:
                batch[name] = np.pad(np.asarray(values), (0, filler))
                continue
            batch[name], mask = pad(values + [first[:0]] * filler, self._lengths[indices[0]])
            if name in ("inputs", "targets"):
                batch["mask" if name == "inputs" else "target_mask"] = mask
        return batch
