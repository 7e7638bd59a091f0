"""The gradient against its distance from the loss.

A loss on every step refreshes the gradient at every step and hides its decay. So each row follows the loss of one
step alone, and the curves are averaged over rows and positions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnn_jax import trees
from rnn_jax.bptt.options import UnrollOptions
from rnn_jax.bptt.protocols import Layer, is_record
from rnn_jax.bptt.unroll import run
from rnn_jax.diagnostics.flow import Flow, measure_compiled, probed
from rnn_jax.trees import Tree

HORIZON_SHARE = 0.01


class LagCurves(NamedTuple):
    """Geometric means of the norm, by lag: 0 is the loss's own step. NaN where no gradient was measured."""

    state: Tree  # shaped like the state, each leaf [time]; a backward direction's lag runs forward in time
    input: Array  # [time], for earlier inputs


def gradient_by_lag(
    cell: Layer,
    params: Tree,
    xs: Tree,
    loss: Callable[[Tree], Array],
    *,
    passes: int = 2,
    **options: Unpack[UnrollOptions],
) -> LagCurves:
    """Follow one step's share of the loss back through time. Masked steps do not count as lag.

    Returns the norms' geometric means by lag: `state`, shaped like the state with each leaf [time], and `input` [time].

    Args:
        cell: any cell or layer.
        params: its parameters, as from `init`.
        xs: the inputs [time, *batch, features].
        loss: a function from the outputs [time, *batch, features] to one number.
        passes: the positions in each row that are followed. They are spread over the later half of the steps that the
            loss reads; for a backward direction, the earlier half.
        **options: those of `unroll`.
    """
    return measure_compiled(_by_lag, (passes,), cell, params, xs, loss, options)


def _by_lag(passes: int, cell: Layer, params: Tree, xs: Tree, dys: Tree, **options: Unpack[UnrollOptions]) -> LagCurves:
    _, flow_of = probed(cell, params, xs, **options)
    leading = jax.eval_shape(flow_of, dys).input.shape
    valid = jnp.ones(leading, bool) if options.get("mask") is None else jnp.asarray(options["mask"])
    scored = valid & (trees.norm(dys, leading) != 0)
    records = jax.eval_shape(lambda: run(cell, params, xs, record=True, **options).records)

    def curves(backward: bool) -> LagCurves:
        def one_pass(source: Array) -> Tree:
            return sums_by_lag(flow_of(only_at(source, dys)), source, valid, backward)

        return geometric_means(lax.map(one_pass, sources(scored, passes, backward)))

    return by_direction(records, {backward: curves(backward) for backward in directions(records)})


def directions(records: Tree) -> list[bool]:
    """Forward, and backward too if some cell reads that way."""
    return sorted({record.backward for record in jax.tree.leaves(records, is_leaf=is_record)} | {False})


def sources(scored: Array, passes: int, backward: bool) -> Array:
    """[passes, time, *batch]: the one step in each row whose loss a pass follows."""
    order, batch = slice(None, None, -1 if backward else 1), scored.shape[1:]
    shares = jnp.linspace(1, 0.5, passes * math.prod(batch), endpoint=False).reshape(-1, passes).T
    return jax.vmap(lambda share: _pick(scored[order], share)[order])(shares.reshape(passes, *batch))


def only_at(source: Array, dys: Tree) -> Tree:
    return jax.tree.map(lambda d: trees.keep(source, d) if trees.is_inexact(d) else d, dys)


def sums_by_lag(flow: Flow, source: Array, valid: Array, backward: bool) -> Tree:
    order = slice(None, None, -1 if backward else 1)
    return jax.tree.map(lambda norms: _sum_by_lag(norms[order], source[order], valid[order]), flow)


def geometric_means(sums: Tree) -> LagCurves:
    """From the passes' sums, each [passes, 2, time]."""
    return LagCurves(*jax.tree.map(lambda s: jnp.exp(s[:, 0].sum(0) / s[:, 1].sum(0)), sums))


def by_direction(records: Tree, both: dict[bool, LagCurves]) -> LagCurves:
    """Each cell's curves from the pass that went its way."""
    state = jax.tree.map(
        lambda record, ahead, back: back if record.backward else ahead,
        records, both[False].state, both.get(True, both[False]).state, is_leaf=is_record,
    )  # fmt: skip
    return LagCurves(state, both[False].input)


def _pick(scored: Array, share: Array) -> Array:
    """One True in each row: the scored step that lies this share of the way through the row's scored steps."""
    rank = jnp.cumsum(scored, 0)
    return scored & (rank == jnp.ceil(share * rank[-1].astype(share.dtype)).astype(rank.dtype)[None])


def _sum_by_lag(norms: Array, source: Array, valid: Array) -> Array:
    """[2, time]: the sum of the norms' logarithms at each lag, and their number."""
    clock = jnp.cumsum(valid, 0)
    lag = jnp.where(source, clock, 0).sum(0)[None] - clock
    counted = valid & (lag >= 0) & (norms != 0)
    terms = jnp.stack([jnp.log(jnp.where(counted, norms, 1)), counted.astype(norms.dtype)], -1)
    return jax.ops.segment_sum(terms.reshape(-1, 2), jnp.where(counted, lag, 0).reshape(-1), len(norms)).T


def decay_rate(curve: Array) -> Array:
    """The factor by which the gradient changes with each step back, from a straight line through its logarithm.

    Args:
        curve: norms by lag, [time], as from `gradient_by_lag`.
    """
    known = jnp.isfinite(curve) & (curve > 0)
    lags, logs = jnp.arange(len(curve), dtype=curve.dtype), jnp.log(jnp.where(known, curve, 1))
    centred = jnp.where(known, lags - jnp.mean(lags, where=known), 0)
    return jnp.exp(jnp.sum(centred * logs) / jnp.sum(centred * centred))


def memory_horizon(curve: Array, share: float = HORIZON_SHARE) -> Array:
    """The longest lag at which the gradient still has a share of its size at the loss's own step.

    Args:
        curve: norms by lag, [time], as from `gradient_by_lag`.
        share: that share.
    """
    first = curve[jnp.argmax(curve > 0)]
    return jnp.max(jnp.where(curve >= share * first, jnp.arange(len(curve)), 0))
