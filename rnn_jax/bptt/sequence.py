"""One cell's work on one sequence, and the parts of time that both gradient methods share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnn_jax import trees
from rnn_jax.bptt.protocols import Timeline
from rnn_jax.trees import Tree


class Rows(NamedTuple):
    """What has the batch axes first and no time axis."""

    state: Tree
    restart: Tree
    noise: Array | None  # the recurrent dropout mask


class Steps(NamedTuple):
    """What has the time axis first."""

    xs: Tree
    timeline: Timeline
    probe: Tree

    @property
    def length(self) -> int:
        return jax.tree.leaves(self.xs)[0].shape[0]


Scan = Callable[[Tree, Rows, Steps], tuple[Tree, Tree]]  # (params, rows, steps) -> (final state, sequences)


def enter(state: Tree, restart: Tree, flags: Timeline) -> Tree:
    """The state that a step reads."""
    if flags.cut is not None:
        state = trees.select(flags.cut, lax.stop_gradient(state), state)
    return state if flags.reset is None else trees.select(flags.reset, restart, state)


def split_time(sequences: Tree, size: int) -> Tree:
    """[time, ...] -> [chunks, size, ...]"""
    return jax.tree.map(lambda v: v.reshape(v.shape[0] // size, size, *v.shape[1:]), sequences)


def merge_time(chunks: Tree) -> Tree:
    return jax.tree.map(lambda v: v.reshape(v.shape[0] * v.shape[1], *v.shape[2:]), chunks)


def in_whole_chunks(scan_with: Callable[[int], Scan], size: int, params: Tree, rows: Rows, steps: Steps) -> Tree:
    """Run `scan_with(size)` on as many whole chunks as fit, and the steps left over as one shorter chunk."""
    size = min(size, steps.length)
    left_over = steps.length % size
    if not left_over:
        return scan_with(size)(params, rows, steps)
    state, head = scan_with(size)(params, rows, jax.tree.map(lambda v: v[:-left_over], steps))
    state, tail = scan_with(left_over)(
        params, rows._replace(state=state), jax.tree.map(lambda v: v[-left_over:], steps)
    )
    return state, jax.tree.map(lambda a, b: jnp.concatenate([a, b]), head, tail)
