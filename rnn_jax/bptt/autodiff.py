"""The plain forward scan, which `jax.grad` differentiates."""

import functools

import jax
from jax import lax

from rnn_jax import trees
from rnn_jax.bptt.hooks import tap
from rnn_jax.bptt.products import PlainOps
from rnn_jax.bptt.protocols import Cell, Method
from rnn_jax.bptt.sequence import Rows, Steps, enter, in_whole_chunks, merge_time, split_time
from rnn_jax.cells.base import SplitCell
from rnn_jax.trees import Tree


def autodiff_scan(
    cell: Cell, method: Method, batch_shape: tuple[int, ...], params: Tree, rows: Rows, steps: Steps
) -> tuple[Tree, Tree]:
    """The final state and the outputs; with `method.record`, the outputs and the states around each step."""

    def advance(state: Tree, x: Tree) -> tuple[Tree, Tree]:
        if not isinstance(cell, SplitCell):
            return cell.step(params, state, x)
        ops = PlainOps(cell, params, rows.noise, method.product_dtype)
        state, _ = cell.forward(params, state, ops.project(x), ops)
        return state, state.h

    def step(state: Tree, now: Steps) -> tuple[Tree, Tree]:
        entering = enter(state, rows.restart, now.timeline)
        if method.rescale is not None or now.probe is not None:
            entering = tap(method.rescale, batch_shape, entering, now.probe)
        state, y = advance(entering, now.xs)
        state = trees.select(now.timeline.mask, state, entering)
        return state, (y, entering, state) if method.record else y

    def recomputing(size: int, params: Tree, rows: Rows, steps: Steps) -> tuple[Tree, Tree]:
        chunk = jax.checkpoint(functools.partial(method.scan, step), prevent_cse=False)
        state, ys = lax.scan(chunk, rows.state, split_time(steps, size))
        return state, merge_time(ys)

    if method.checkpoint is None or not steps.length:
        return method.scan(step, rows.state, steps)
    return in_whole_chunks(lambda size: functools.partial(recomputing, size), method.checkpoint, params, rows, steps)
