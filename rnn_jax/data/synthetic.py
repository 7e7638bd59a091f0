"""Generated tasks that test memory. `seed` is an integer, such as the step, or a NumPy generator."""

import numpy as np

from rnn_jax.data.batching import Batch
from rnn_jax.errors import require_range


def adding_task(seed: int | np.random.Generator, length: int, batch: int) -> Batch:
    """Inputs [length, batch, 2] are a number in [0, 1) and a marker; the target [batch, 1] is the two marked numbers'
    sum.

    One marker falls in each half. Always answering 1 has a mean squared error of 1/6.
    """
    require_range("length", length, 2)
    rng = np.random.default_rng(seed)
    values, markers = rng.random((length, batch), np.float32), np.zeros((length, batch), np.float32)
    for low, high in ((0, length // 2), (length // 2, length)):
        markers[rng.integers(low, high, batch), np.arange(batch)] = 1
    return {"inputs": np.stack([values, markers], -1), "targets": (values * markers).sum(0)[:, None]}


def copy_task(seed: int | np.random.Generator, delay: int, batch: int, items: int = 10, symbols: int = 8) -> Batch:
    """Repeat `items` symbols after `delay` steps. Inputs and targets are ids [delay + 2 * items, batch].

    0 is the blank, 1 to `symbols` are the symbols, and `symbols + 1` is the cue to begin.
    """
    require_range("delay", delay, 1)
    require_range("items", items, 1)
    inputs, targets = np.zeros((2, delay + 2 * items, batch), np.int32)
    inputs[:items] = targets[-items:] = np.random.default_rng(seed).integers(1, symbols + 1, (items, batch))
    inputs[-items - 1] = symbols + 1
    return {"inputs": inputs, "targets": targets}
