"""The rules that pick a strategy. They depend on sizes and on the backend; docs/benchmarks.md has the evidence."""

import math

import jax
import jax.numpy as jnp

from rnn_jax import backend
from rnn_jax.bptt import single_kernel
from rnn_jax.bptt.protocols import Cell, Method
from rnn_jax.bptt.sequence import Steps
from rnn_jax.cells.base import SplitCell
from rnn_jax.trees import Tree

CHUNK_ROWS = 400  # enough for a product to reach its peak rate, and few enough to stay in the cache
SINGLE_KERNEL_WEIGHTS = 1 << 16  # beyond this the product outweighs the dispatch
SINGLE_KERNEL_STEPS = 32  # a shorter loop does not repay being traced twice
MAX_ONE_HOT = 512  # with more ids than this, their rows' gradients are added up, not multiplied out
MIN_ROWS_PER_DEVICE = 192  # over all steps: fewer do not repay the devices' meeting


def chunk_size(cell: Cell, state: Tree, length: int) -> int:
    """The steps in a chunk: a divisor of the length, if there is one near the best size."""
    if not (backend.on_cpu() and isinstance(cell, SplitCell)):
        return length
    # Each chunk passes over the weight gradients once, so a wide layer needs more rows to pay for that.
    rows = max(CHUNK_ROWS, 2 * cell.hidden_size)
    target = max(1, rows // max(1, math.prod(state.h.shape[:-1])))
    if 1.6 * target >= length:
        return length
    divisors = [size for size in range(-(-target // 2), 2 * target + 1) if length % size == 0]
    return min(divisors, key=lambda size: abs(math.log(size / target)), default=target)


def suits_single_kernel(cell: Cell, params: Tree, state: Tree, steps: Steps, method: Method) -> bool:
    if not (single_kernel.WORTHWHILE and backend.on_cpu() and isinstance(cell, SplitCell) and "w_h" in params):
        return False
    one_small_row = state.h.size == cell.hidden_size and params["w_h"].size <= SINGLE_KERNEL_WEIGHTS
    plain = state.h.dtype == jnp.float32 and method.product_dtype is None and jax.typeof(state.h).sharding.mesh.empty
    return one_small_row and plain and steps.length >= SINGLE_KERNEL_STEPS


def worth_splitting(length: int, batch: int, devices: int, width: float) -> bool:
    """Whether a batch runs faster split over CPU devices than on one device with all the threads.

    The devices must sum their weight gradients, which wider layers need more rows to repay.
    """
    return batch >= devices and length * batch / devices >= max(MIN_ROWS_PER_DEVICE, 0.75 * width)
