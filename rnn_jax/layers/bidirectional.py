"""A layer read in both directions."""

import dataclasses
from dataclasses import dataclass
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from rnn_jax.bptt.dispatch import run_layer
from rnn_jax.bptt.protocols import Call, Layer, Result, Sequential, input_shape, is_record
from rnn_jax.cells.protocols import Cell, Shaped
from rnn_jax.layers.stack import Stack
from rnn_jax.trees import Tree

BACKWARD_START = "rnn_jax_backward_start"  # marks that state in a traced program


def _flip(sequences: Tree) -> Tree:
    return jax.tree.map(lambda v: v[::-1], sequences)


@dataclass(frozen=True)
class Bidirectional(Cell, Shaped, Sequential):
    """Two copies of a layer. Parameters and state are `(forward, backward)`; the output has the forward half first.

    The backward half's final state belongs to step 0.

    Args:
        layer: any cell or layer. Each direction gets parameters of its own.
    """

    layer: Layer

    def input_shape(self, input_size: int) -> tuple[int, ...]:
        return input_shape(self.layer, input_size)

    def init(self, key: Array, input_size: int) -> tuple[Tree, ...]:
        return tuple(self.layer.init(half, input_size) for half in jax.random.split(key))

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> tuple[Tree, Tree]:
        return self.layer.initial_state(batch_shape), self.layer.initial_state(batch_shape)

    def step(self, params: Tree, state: Tree, x: Tree) -> NoReturn:
        raise ValueError("a bidirectional layer needs the whole sequence and cannot advance one step: use rnn.unroll")

    def run_sequence(self, params: Tree, xs: Tree, call: Call) -> Result:
        forward = run_layer(self.layer, params[0], xs, call.part(0))
        half = call.part(1)
        start = jax.tree.map(lambda v: checkpoint_name(v, BACKWARD_START), half.state)
        half = dataclasses.replace(half, state=start, timeline=half.timeline.reversed(), probe=_flip(half.probe))
        backward = run_layer(self.layer, params[1], _flip(xs), half)
        ys = jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=-1), forward.ys, _flip(backward.ys))
        records = jax.tree.map(
            lambda record: dataclasses.replace(record, backward=not record.backward),
            backward.records,
            is_leaf=is_record,
        )
        return Result((forward.state, backward.state), ys, (forward.records, records))


def reads_ahead(layer: Layer) -> bool:
    """Whether an output can depend on a later input."""
    return isinstance(layer, Bidirectional) or (isinstance(layer, Stack) and any(map(reads_ahead, layer.layers)))
