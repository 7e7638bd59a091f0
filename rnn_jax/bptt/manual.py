"""Backpropagation through time by hand: a forward scan, and a reverse scan behind `jax.custom_vjp`.

Both go through time in chunks. What has no recurrence (the input product, the weight gradients) is one large product
for each chunk, on buffers that stay in the cache. With `checkpoint`, only the states between chunks are kept.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rnn_jax import trees
from rnn_jax.bptt import tuning
from rnn_jax.bptt.hooks import between_steps
from rnn_jax.bptt.protocols import Cell, Method, Timeline
from rnn_jax.bptt.rules import Rule, as_cotangent, dense, rule_for
from rnn_jax.bptt.sequence import Rows, Steps, enter, in_whole_chunks, merge_time, split_time
from rnn_jax.bptt.single_kernel import untransformed_on_cpu
from rnn_jax.trees import Tree


class Plan(NamedTuple):
    cell: Cell
    method: Method
    batch_shape: tuple[int, ...]
    chunk: int
    single_kernel: bool = False


class Gradients(NamedTuple):
    """What the reverse scan carries."""

    state: Tree
    restart: Tree
    params: Tree


def manual_scan(
    cell: Cell, method: Method, batch_shape: tuple[int, ...], params: Tree, rows: Rows, steps: Steps
) -> tuple[Tree, Tree]:
    """The final state and the outputs. The outputs of masked steps are for the caller to zero."""
    size = method.checkpoint or tuning.chunk_size(cell, rows.state, steps.length)
    single_kernel = tuning.suits_single_kernel(cell, params, rows.state, steps, method)
    return in_whole_chunks(
        lambda chunk: functools.partial(_scan, Plan(cell, method, batch_shape, chunk, single_kernel)),
        size, params, rows, steps,
    )  # fmt: skip


def _planned(function: Callable, plan: Plan, **options: bool) -> Callable:
    general = functools.partial(function, plan._replace(single_kernel=False), **options)
    return (
        untransformed_on_cpu(functools.partial(function, plan, **options), general) if plan.single_kernel else general
    )


def _forward_chunk(rule: Rule, restart: Tree, state: Tree, chunk: Steps, save: bool) -> tuple[Tree, Tree, Tree]:
    def step(state: Tree, now: tuple[Tree, Timeline]) -> tuple[Tree, Tree]:
        u, flags = now
        entering = enter(state, restart, flags._replace(cut=None))
        state, y, saved = rule.forward(entering, u, flags.mask)
        return state, (y, saved if save else None)

    state, (ys, saved) = rule.loop(step, state, (rule.project(chunk.xs), chunk.timeline))
    return state, ys, saved


def _forward(plan: Plan, params: Tree, rows: Rows, steps: Steps, save: bool) -> tuple[Tree, Tree, Tree, Tree]:
    rule = rule_for(plan.cell, params, rows, plan.method, plan.single_kernel, save)

    def chunk(border: Tree, steps: Steps) -> tuple[Tree, Tree]:
        state, ys, saved = _forward_chunk(rule, rows.restart, border, steps, save)
        return state, (ys, border, saved)

    state, (ys, borders, saved) = lax.scan(chunk, rows.state, split_time(steps, plan.chunk))
    return state, merge_time(ys), borders, saved


def _backward(plan: Plan, residuals: Tree, d_final: Tree, dys: Tree) -> tuple[Gradients, Tree]:
    params, rows, steps, borders, kept = residuals
    rule = rule_for(plan.cell, params, rows, plan.method, plan.single_kernel, saving=True)

    def step(d: Gradients, now: Tree) -> tuple[Gradients, Tree]:
        saved, dy, flags, probe = now
        d_entering, deltas, d_params = rule.backward(saved, trees.keep(flags.mask, d.state), dy, d.params)
        d_entering = trees.select(flags.mask, d_entering, d.state)  # a masked step passes the gradient on
        d_entering, norms = between_steps(plan.method.rescale, plan.batch_shape, d_entering, probe)
        d_restart = d.restart
        if flags.reset is not None:
            d_restart = trees.add(d_restart, trees.keep(flags.reset, d_entering))
            d_entering = trees.keep(~flags.reset, d_entering)
        if flags.cut is not None:
            d_entering = trees.keep(~flags.cut, d_entering)
        return Gradients(d_entering, d_restart, d_params), (deltas, norms)

    def chunk(d: Gradients, now: Tree) -> tuple[Gradients, Tree]:
        steps, border, kept, dys = now
        ys, saved = kept or _forward_chunk(rule, rows.restart, border, steps, save=True)[1:]
        saved = rule.recall(saved, border, rows.restart, steps, ys)
        d, (deltas, norms) = rule.loop(step, d, (saved, dys, steps.timeline, steps.probe), reverse=True)
        d_params, dxs = rule.gradients(steps.xs, saved, deltas, d.params)
        return d._replace(params=d_params), (dxs, norms)

    kept = kept and (split_time(kept[0], plan.chunk), kept[1])
    start = Gradients(d_final, None if rows.restart is None else trees.zeros_like(d_final), rule.zero_gradients())
    chunks = (split_time(steps, plan.chunk), borders, kept, split_time(dys, plan.chunk))
    d, per_step = lax.scan(chunk, start, chunks, reverse=True)
    return d, merge_time(per_step)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(plan: Plan, params: Tree, rows: Rows, steps: Steps) -> tuple[Tree, Tree]:
    return _planned(_forward, plan, save=False)(params, rows, steps)[:2]


def _scan_saving(plan: Plan, params: Tree, rows: Rows, steps: Steps) -> tuple[Tree, Tree]:
    recompute = plan.method.checkpoint is not None
    state, ys, borders, saved = _planned(_forward, plan, save=not recompute)(params, rows, steps)
    return (state, ys), (params, rows, steps, borders, None if recompute else (ys, saved))


def _scan_backward(plan: Plan, residuals: Tree, cotangents: Tree) -> tuple[Tree, Rows, Steps]:
    params, rows, steps, *_ = residuals
    dys = jax.tree.map(lambda d: d if trees.is_float(d) else jnp.zeros(d.shape), cotangents[1])
    d, (dxs, norms) = _planned(_backward, plan)(residuals, dense(cotangents[0], rows.state), dys)
    d_rows = Rows(as_cotangent(d.state, rows.state), as_cotangent(d.restart, rows.restart), None)
    d_steps = Steps(None if dxs is None else as_cotangent(dxs, steps.xs), Timeline(), norms)
    return as_cotangent(d.params, params), d_rows, d_steps


_scan.defvjp(_scan_saving, _scan_backward)
