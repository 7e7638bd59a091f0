"""The size of the gradient at every step, read from the reverse scan that training uses."""

from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.backend import compiled
from rnn_jax.bptt.checks import leading_shape
from rnn_jax.bptt.options import Method, UnrollOptions, separated
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import run
from rnn_jax.trees import Tree


class Flow(NamedTuple):
    """L2 norms [time, *batch], in forward time order. An integer leaf has no gradient, and gives zeros."""

    state: Tree  # shaped like the state: |dL / d(state entering step t)|
    input: Array  # |dL / dx_t|


def gradient_flow(
    cell: Layer, params: Tree, xs: Tree, loss: Callable[[Tree], Array], **options: Unpack[UnrollOptions]
) -> Flow:
    """The gradient's L2 norm at every step and row, on its way back through time.

    Returns `state`, shaped like the state with each leaf [time, *batch], and `input` [time, *batch].

    Args:
        cell: any cell or layer.
        params: its parameters, as from `init`.
        xs: the inputs [time, *batch, features].
        loss: a function from the outputs [time, *batch, features] to one number.
        **options: those of `unroll`.
    """
    ys, flow_of = probed(cell, params, xs, **options)
    return flow_of(jax.grad(loss, allow_int=True)(ys))


def probed(
    layer: Layer, params: Tree, xs: Tree, **options: Unpack[UnrollOptions]
) -> tuple[Tree, Callable[[Tree], Flow]]:
    """The outputs, and a function from dL/dys to the flow."""
    xs = jax.tree.map(jnp.asarray, xs)
    leading = leading_shape(layer, xs, options)
    probe = zero_probe(layer, params, leading)
    ys, pull_back = jax.vjp(lambda probe, xs: run(layer, params, xs, probe=probe, **options).ys, probe, xs)

    def flow_of(dys: Tree) -> Flow:
        norms, dxs = pull_back(dys)
        return Flow(norms, trees.norm(dxs, leading))

    return ys, flow_of


def zero_probe(layer: Layer, params: Tree, leading: tuple[int, ...]) -> Tree:
    dtype = trees.real_dtype(jnp.float32, *trees.inexact_leaves(params))
    return jax.tree.map(lambda _: jnp.zeros(leading, dtype), layer.initial_state(leading[1:]))


def measure_compiled(
    measure: Callable, own: tuple, cell: Layer, params: Tree, xs: Tree, loss: Callable, options: UnrollOptions
) -> Tree:
    """`measure(*own, cell, params, xs, dys, **options)`, compiled. It gets dL/dys, so any `loss` shares its code."""
    dys = jax.grad(loss, allow_int=True)(run(cell, params, xs, **options).ys)
    method, arrays = separated(options)
    return compiled(_with_options, measure, method, *own, cell)(params, xs, dys, **arrays)


def _with_options(measure: Callable, method: Method, *args: Tree, **arrays: Tree) -> Tree:
    return measure(*args, **method.options, **arrays)
