"""Our layers as Flax modules. Both kinds have the same three methods:

state, ys = module(xs, state, **options)       # `unroll`
state, y = module.step(state, x, reset=done)   # one step; the rows where `reset` is set restart before it
state = module.initial_state(batch_shape)

A `key=` for `step` goes to the cells that draw noise.
"""

from __future__ import annotations  # so that `inspect.signature` works without Flax's names

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Unpack

import jax
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.options import SequenceOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.states import reset_state
from rnn_jax.bptt.unroll import unroll
from rnn_jax.layers.stack import step_layer
from rnn_jax.trees import Flags, Tree

if TYPE_CHECKING:
    from flax import linen, nnx


def to_nnx(layer: Layer, params: Tree) -> nnx.Module:
    """A `flax.nnx.Module` with the methods `__call__`, `step` and `initial_state`.

    Args:
        layer: any cell or layer.
        params: its parameters, which the module then owns.
    """
    return _nnx_class()(layer, params)


def to_linen(layer: Layer, input_size: int | None = None, *, name: str | None = None) -> linen.Module:
    """A `flax.linen.Module` whose one parameter, "weights", is `layer.init`'s. It has the methods of `to_nnx`'s.

    Args:
        layer: any cell or layer.
        input_size: for `layer.init`. By default the inputs' last axis; for integer ids, give their number.
        name: the module's name within its parent.
    """
    return _linen_class()(layer, input_size, name=name)


def _step(
    layer: Layer, params: Tree, state: Tree, x: Tree, reset: Flags | None, key: Array | None
) -> tuple[Tree, Tree]:
    return step_layer(layer, params, state if reset is None else reset_state(layer, state, reset), x, key)


@functools.cache
def _nnx_class() -> Callable[..., nnx.Module]:
    from flax import nnx

    class Recurrent(nnx.Module):
        def __init__(self, layer: Layer, params: Tree) -> None:
            self.layer = nnx.static(layer)
            self.params = nnx.data(jax.tree.map(nnx.Param, params))

        def __call__(self, xs: Tree, state: Tree = None, **options: Unpack[SequenceOptions]) -> tuple[Tree, Tree]:
            return unroll(self.layer, self._weights(), xs, state, **options)

        def step(self, state: Tree, x: Tree, reset: Flags | None = None, key: Array | None = None) -> tuple[Tree, Tree]:
            return _step(self.layer, self._weights(), state, x, reset, key)

        def initial_state(self, batch_shape: tuple[int, ...] = ()) -> Tree:
            return self.layer.initial_state(batch_shape)

        def _weights(self) -> Tree:
            return jax.tree.map(lambda p: p[...], self.params, is_leaf=lambda p: isinstance(p, nnx.Param))

    return Recurrent


@functools.cache
def _linen_class() -> Callable[..., linen.Module]:
    from flax import core, linen

    class Recurrent(linen.Module):
        layer: Layer
        input_size: int | None = None

        def __call__(self, xs: Tree, state: Tree = None, **options: Unpack[SequenceOptions]) -> tuple[Tree, Tree]:
            return unroll(self.layer, self._weights(xs), xs, state, **options)

        def step(self, state: Tree, x: Tree, reset: Flags | None = None, key: Array | None = None) -> tuple[Tree, Tree]:
            return _step(self.layer, self._weights(x), state, x, reset, key)

        @linen.nowrap
        def initial_state(self, batch_shape: tuple[int, ...] = ()) -> Tree:
            return self.layer.initial_state(batch_shape)

        @linen.compact
        def _weights(self, x: Tree) -> Tree:
            if self.has_variable("params", "weights"):  # `param` would trace `init` again, on every step
                return core.unfreeze(self.get_variable("params", "weights"))
            if self.input_size is None and not (trees.is_array(x) and x.ndim and trees.is_inexact(x)):
                raise ValueError("the input is not an array of features: give to_linen the layer's input_size")
            return self.param("weights", self.layer.init, self.input_size or x.shape[-1])

    return Recurrent
