"""Generated tasks that test memory."""

import numpy as np

from rnn_jax.data.batching import Batch
from rnn_jax.errors import require_range


def adding_task(seed: int | np.random.Generator, length: int, batch: int) -> Batch:
    """A batch of the task of adding the two marked numbers in a sequence.

    One marker falls in each half. Always answering 1 has a mean squared error of 1/6.

    Args:
        seed: an integer, such as the step, or a NumPy generator.
        length: time steps in a sequence, at least 2.
        batch: rows in the batch.

    Returns:
        `inputs` [length, batch, 2], each a number in `[0, 1)` and a marker, and `targets` [batch, 1], the sums.
    """
    require_range("length", length, 2)
    rng = np.random.default_rng(seed)
    values, markers = rng.random((length, batch), np.float32), np.zeros((length, batch), np.float32)
    for low, high in ((0, length // 2), (length // 2, length)):
        markers[rng.integers(low, high, batch), np.arange(batch)] = 1
    return {"inputs": np.stack([values, markers], -1), "targets": (values * markers).sum(0)[:, None]}


def copy_task(seed: int | np.random.Generator, delay: int, batch: int, items: int = 10, symbols: int = 8) -> Batch:
    """A batch of the task of repeating `items` symbols after `delay` steps.

    0 is the blank, 1 to `symbols` are the symbols, and `symbols + 1` is the cue to begin.

    Args:
        seed: an integer, such as the step, or a NumPy generator.
        delay: steps between the last symbol and the answer. The last of them is the cue.
        batch: rows in the batch.
        items: symbols to remember.
        symbols: how many different ones there are.

    Returns:
        `inputs` and `targets`, both ids `[delay + 2 * items, batch]`.
    """
    require_range("delay", delay, 1)
    require_range("items", items, 1)
    inputs, targets = np.zeros((2, delay + 2 * items, batch), np.int32)
    inputs[:items] = targets[-items:] = np.random.default_rng(seed).integers(1, symbols + 1, (items, batch))
    inputs[-items - 1] = symbols + 1
    return {"inputs": inputs, "targets": targets}
