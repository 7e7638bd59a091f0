"""Layers on top of each other."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax.bptt.dispatch import run_layer
from rnn_jax.bptt.draws import takes_keys
from rnn_jax.bptt.dropout import dropout
from rnn_jax.bptt.protocols import Call, Layer, Result, Sequential, input_shape
from rnn_jax.bptt.unroll import unroll
from rnn_jax.cells.protocols import Cell, Shaped
from rnn_jax.errors import require_range
from rnn_jax.layers.function import Function, as_layer
from rnn_jax.layers.pointwise import Embedding
from rnn_jax.trees import Tree, is_inexact, keep


def output_size(layer: Layer, params: Tree, input_size: int) -> int:
    """The width of the layer's output, found without computing anything."""
    return jax.tree.leaves(_outputs(layer, params, input_size))[0].shape[-1]


def _outputs(layer: Layer, params: Tree, input_size: int) -> Tree:
    """Their shapes, for one step of one row."""
    shape = input_shape(layer, input_size)
    xs = jax.ShapeDtypeStruct((1, 1, *shape), jnp.float32 if shape else jnp.int32)
    return jax.eval_shape(lambda params, xs: unroll(layer, params, xs, gradient="autodiff"), params, xs)[1]


def step_layer(layer: Layer, params: Tree, state: Tree, x: Tree, key: Array | None) -> tuple[Tree, Tree]:
    """One step. Only a layer that asks for the key gets it."""
    if key is not None and takes_keys(layer):
        return layer.step(params, state, x, key=key)  # type: ignore[call-arg]
    return layer.step(params, state, x)


@dataclass(frozen=True)
class Stack(Cell, Shaped, Sequential):
    """Each layer reads the outputs of the one before. Parameters and state are tuples by layer.

    A plain function, such as `jax.nn.relu`, may stand among the layers. It gets one step's [*batch, features], has the
    parameters and the state `()`, and has neither dropout before it nor a residual connection around it.

    Args:
        layers: cells, layers and functions, from the input up.
        dropout: the rate between layers, drawn anew at each step.
        residual: every layer whose output has the shape of its input adds the two.
    """

    layers: tuple[Layer, ...]
    dropout: float
    residual: bool

    def __init__(self, layers: Sequence[Layer | Callable], *, dropout: float = 0.0, residual: bool = False) -> None:
        vars(self).update(layers=tuple(map(as_layer, layers)), dropout=dropout, residual=residual)
        require_range("the number of layers", len(self.layers), 1)
        require_range("dropout", self.dropout, 0, 1)

    def input_shape(self, input_size: int) -> tuple[int, ...]:
        return input_shape(self.layers[0], input_size)

    def init(self, key: Array, input_size: int) -> tuple[Tree, ...]:
        params: list[Tree] = []
        ys = None
        for layer, layer_key in zip(self.layers, jax.random.split(key, len(self.layers)), strict=True):
            params.append(layer.init(layer_key, input_size))
            if len(params) < len(self.layers):
                if isinstance(layer, Function) and ys is not None:  # it may read more than the last axis
                    ys = jax.eval_shape(jax.vmap(functools.partial(layer, ())), ys)
                else:
                    ys = _outputs(layer, params[-1], input_size)
                input_size = jax.tree.leaves(ys)[0].shape[-1]
        return tuple(params)

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> tuple[Tree, ...]:
        return tuple(layer.initial_state(batch_shape) for layer in self.layers)

    def step(self, params: Tree, state: Tree, x: Tree, key: Array | None = None) -> tuple[tuple[Tree, ...], Tree]:
        """Advance every layer by one step. Returns the next state and the last layer's output.

        Args:
            params: its parameters, as from `init`.
            state: before the step.
            x: one step's input, [*batch, features].
            key: switches the cells' noise on, and no dropout.
        """
        states = []
        for index, (layer, layer_params, layer_state) in enumerate(zip(self.layers, params, state, strict=True)):
            layer_key = None if key is None else jax.random.fold_in(key, index)
            layer_state, y = step_layer(layer, layer_params, layer_state, x, layer_key)
            states.append(layer_state)
            x = self._connect(layer, x, y)
        return tuple(states), x

    def run_sequence(self, params: Tree, xs: Tree, call: Call, table: Array | None = None) -> Result:
        """Internal. An embedding hands on its table and ids, not the rows, where nothing comes between."""
        if not isinstance(params, tuple | list) or len(params) != len(self.layers):
            raise ValueError(f"a stack of {len(self.layers)} layers needs the tuple of parameters from its own init")
        results, drops = [], self.dropout and call.key is not None
        for index, layer in enumerate(self.layers):
            direct = table is None and not (drops or self.residual) and index + 1 < len(self.layers)
            if direct and type(layer) is Embedding and layer.padding_id is None:
                table = layer.checked_table(params[index], xs)
                results.append(Result((), xs))
                continue
            inputs = xs
            if index and self.dropout and call.key is not None and not isinstance(layer, Function):
                inputs = dropout(jax.random.fold_in(call.key, len(self.layers) + index), self.dropout, xs)
            results.append(run_on_rows(layer, params[index], inputs, call.part(index), table))
            xs = self._connect(layer, keep(call.timeline.mask, xs) if self.residual else xs, results[-1].ys)
            table = None
        return Result(tuple(r.state for r in results), xs, tuple(r.records for r in results))

    def _connect(self, layer: Layer, x: Tree, y: Tree) -> Tree:
        adds = self.residual and not isinstance(layer, Function) and is_inexact(x) and x.shape == y.shape
        return x + y if adds else y


def run_on_rows(layer: Layer, params: Tree, xs: Tree, call: Call, table: Array | None) -> Result:
    """`run_layer`, but a stack hands the table on to its first layer."""
    if table is not None and type(layer) is Stack and not layer.residual:
        return layer.run_sequence(params, xs, call, table)
    return run_layer(layer, params, xs, call, table)
