"""The rules that pick a strategy. They depend on sizes and on the backend; docs/benchmarks.md has the evidence."""

import math
import os

import jax
from jax import Array

from rnn_jax.bptt.protocols import Cell
from rnn_jax.cells.base import SplitCell
from rnn_jax.trees import Tree


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def chunk_size(cell: Cell, params: Tree, state: Tree, length: int) -> int:
    """The steps in a chunk."""
    if not (on_cpu() and isinstance(cell, SplitCell)):
        return length
    rows = math.prod(state.h.shape[:-1])
    target = max(1, int(os.environ.get("ROWS", 400)) // max(rows, 1))
    if 2 * target >= length:
        return length
    divisors = [size for size in range(-(-target // 2), 2 * target + 1) if length % size == 0]
    return min(divisors, key=lambda size: abs(math.log(size / target)), default=target)


def weights_go_left(h: Array) -> bool:
    return os.environ.get("LEFT") == "1"


def worth_splitting(length: int, batch: int, devices: int) -> bool:
    return batch >= 2 * devices and length * batch >= int(os.environ.get("SPLIT", 512)) * devices
