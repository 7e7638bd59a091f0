"""One cell's work on one sequence, and the parts of time that both gradient methods share."""

import functools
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


class Noise(NamedTuple):
    """What is random in one step."""

    mask: Array | None  # of recurrent dropout
    draws: Tree


class Steps(NamedTuple):
    """What has the time axis first."""

    xs: Tree
    timeline: Timeline
    probe: Tree
    draws: Tree = None  # each step's key, and within a scan what the step draws from it

    @property
    def length(self) -> int:
        return jax.tree.leaves(self.xs)[0].shape[0]


Scan = Callable[[Tree, Rows, Steps], tuple[Tree, Tree]]  # (params, rows, steps) -> (final state, sequences)


def enter(state: Tree, restart: Tree, flags: Timeline) -> Tree:
    """The state that a step reads."""
    if flags.cut is not None:
        state = trees.select(flags.cut, lax.stop_gradient(state), state)
    return state if flags.reset is None else trees.select(flags.reset, restart, state)


def cuts(length: int, window: int | Array) -> Array:
    """`Timeline.cut`, for truncation to a window."""
    steps = jnp.arange(length)
    return (steps % window == 0) & (steps > 0)


def repeat_last_valid(mask: Array, ys: Array) -> Array:
    """At each masked step, the last valid step's output. Before there is one, step 0's zeros."""
    times = lax.broadcasted_iota(jnp.int32, mask.shape, 0)
    return jnp.take_along_axis(ys, trees.align(lax.cummax(jnp.where(mask, times, 0)), ys), 0)


def recomputing(scan: Scan, size: int, params: Tree, rows: Rows, steps: Steps) -> tuple[Tree, Tree]:
    """`scan`, keeping only the states between chunks of `size` steps. Going back, each chunk is run again."""
    size = min(size, steps.length)
    count, left_over = divmod(steps.length, size)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(state: Tree, steps: Steps) -> tuple[Tree, Tree]:
        return scan(params, rows._replace(state=state), steps)

    def run(state: Tree, start: int, count: int, size: int) -> tuple[Tree, Tree]:
        chunks = jax.tree.map(lambda v: v[start : start + count * size].reshape(count, size, *v.shape[1:]), steps)
        state, ys = lax.scan(chunk, state, chunks)
        return state, jax.tree.map(lambda v: v.reshape(count * size, *v.shape[2:]), ys)

    state, ys = run(rows.state, 0, count, size)
    if not left_over:
        return state, ys
    state, tail = run(state, count * size, 1, left_over)
    return state, jax.tree.map(lambda a, b: jnp.concatenate([a, b]), ys, tail)
