"""Inference one step at a time."""

import functools
from typing import Unpack

import jax
import jax.numpy as jnp

from rnn_jax import trees
from rnn_jax.backend import compiled, is_fixed
from rnn_jax.bptt.options import SequenceOptions
from rnn_jax.bptt.unroll import unroll
from rnn_jax.cells.protocols import Cell
from rnn_jax.layers.bidirectional import reads_ahead
from rnn_jax.trees import Flags, Tree


class Stream:
    """Holds a layer's state between calls, in constant memory: `y = stream(x)`, or `ys = stream.feed(xs)`.

    Args:
        layer: a cell or a stack that reads forward.
        params: its parameters. Assign `stream.params` to change them.
        batch_shape: the shape `*batch`, which may be `()`.
    """

    def __init__(self, layer: Cell, params: Tree, batch_shape: tuple[int, ...] = ()) -> None:
        if reads_ahead(layer):
            raise ValueError("a bidirectional layer needs the whole sequence and cannot stream: use rnn.unroll")
        self.layer, self.params = layer, jax.device_put(trees.snapshot(params))
        self.state = trees.in_dtype_of(params, layer.initial_state(batch_shape))
        self._step = compiled(_step, layer) if is_fixed(layer) else jax.jit(functools.partial(_step, layer))

    def __call__(self, x: Tree, reset: Flags | None = None) -> Tree:
        """One step's output, [*batch, features].

        Args:
            x: one step's input, [*batch, features].
            reset: bool [*batch]. True restarts that row before the step.
        """
        if reset is not None or not isinstance(x, jax.Array):
            x, reset = trees.snapshot((x, reset))
        self.state, y = self._step(self.params, self.state, x, reset)
        return y

    def feed(self, xs: Tree, **options: Unpack[SequenceOptions]) -> Tree:
        """Many steps' outputs, [time, *batch, features].

        Args:
            xs: the inputs [time, *batch, features].
            **options: those of `unroll`.
        """
        self.state, ys = unroll(self.layer, self.params, xs, self.state, **options)
        return ys


def _step(layer: Cell, params: Tree, state: Tree, x: Tree, reset: jax.Array | None) -> tuple[Tree, Tree]:
    xs, resets = jax.tree.map(lambda v: jnp.asarray(v)[None], (x, trees.as_flags(reset)))
    state, ys = unroll(layer, params, xs, state, reset=resets)
    return state, jax.tree.map(lambda v: v[0], ys)
