"""The engine's public entry points."""

import dataclasses
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.backend import compiled
from rnn_jax.bptt.checks import check_layer, check_state, leading_shape
from rnn_jax.bptt.dispatch import run_layer
from rnn_jax.bptt.options import Method, SequenceOptions, UnrollOptions, separated
from rnn_jax.bptt.protocols import Call, Result, Runnable, Timeline, is_record
from rnn_jax.bptt.sequence import cuts
from rnn_jax.cells.bare import in_form_of, wrapped
from rnn_jax.trees import Tree
from rnn_jax.watching import watcher

_IN_ORDER = ("mask", "reset", "gradient", "truncate", "checkpoint", "key")


def unroll(
    cell: Runnable, params: Tree, xs: Tree, state: Tree = None, *in_order: object, **options: Unpack[SequenceOptions]
) -> tuple[Tree, Tree]:
    """Run a cell or layer over a sequence. Returns the final state, and the outputs [time, *batch, features].

    Args:
        cell: any cell or layer.
        params: its parameters, as from `cell.init`.
        xs: the inputs [time, *batch, features], or integer ids [time, *batch].
        state: the state before step 0, each leaf [*batch, ...]; by default `cell.initial_state`. A bare array may
            stand for a state of one field, and then comes back as one.
        *in_order: `mask`, `reset`, `gradient`, `truncate`, `checkpoint` and `key`, if they are not given by name.
        **options: see [`UnrollOptions`][rnn_jax.UnrollOptions].
    """
    if len(in_order) > len(_IN_ORDER) or not options.keys().isdisjoint(_IN_ORDER[: len(in_order)]):
        raise TypeError(f"after the state, unroll takes {', '.join(_IN_ORDER)}, each once: by position or by name")
    given: Tree = dict(zip(_IN_ORDER, in_order, strict=False)) | options | {"state": state}
    if (watching := watcher()) is not None:
        return watching.unrolled(cell, params, xs, given)
    return run(cell, params, xs, **given)[:2]


def unroll_states(
    cell: Runnable, params: Tree, xs: Tree, state: Tree = None, **options: Unpack[SequenceOptions]
) -> tuple[Tree, Tree]:
    """Like `unroll`, but returns the state after every step, each leaf [time, *batch, ...], in forward time order.

    Args:
        cell: any cell or layer.
        params: its parameters.
        xs: the inputs [time, *batch, features].
        state: the state before step 0.
        **options: those of `unroll`.
    """
    result = run(cell, params, xs, state=state, record=True, **options)
    states = jax.tree.map(lambda r: r.in_forward_order(r.states), result.records, is_leaf=is_record)
    return in_form_of(state)(states), result.ys


def run(
    layer: Runnable,
    params: Tree,
    xs: Tree,
    *,
    probe: Tree = None,
    cut: Array | None = None,
    record: bool = False,
    observer: Callable | None = None,
    **options: Unpack[UnrollOptions],
) -> Result:
    """`unroll` with what diagnostics add: a `probe` (see `Call`), any `cut` (see `Timeline`), and `Method`'s two."""
    check_layer(layer)
    method, arrays = separated(options)
    if record or observer:
        method = dataclasses.replace(method, record=record, observer=observer)
    return compiled(_run, layer, method)(params, *trees.snapshot((xs, arrays, probe, cut)))


def _run(
    layer: Runnable, method: Method, params: Tree, xs: Tree, arrays: UnrollOptions, probe: Tree, cut: Array | None
) -> Result:
    leading, truncate = leading_shape(layer, xs, arrays), method.options["truncate"]
    guessed = not jax.tree.leaves(arrays | {"key": None})
    fresh = jax.tree.map(jnp.asarray, layer.initial_state(leading[1:]))
    state, restart = (fresh if v is None else wrapped(v, fresh) for v in (arrays["state"], arrays["restart"]))
    check_state("state", state, fresh, xs)
    check_state("restart", restart, fresh, xs)
    xs, state, restart = trees.in_dtype_of(params, (xs, state, restart))
    if truncate is not None and truncate < leading[0]:
        cut = cuts(leading[0], truncate)
    timeline = Timeline(trees.as_flags(arrays["mask"]), trees.as_flags(arrays["reset"]), cut)
    restart = None if timeline.reset is None else restart
    call = Call(state, restart, wrapped(probe, fresh), timeline, arrays["key"], leading[1:], method, guessed)
    result = run_layer(layer, params, xs, call)
    return result._replace(state=in_form_of(arrays["state"])(result.state))
