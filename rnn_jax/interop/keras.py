"""Keras 3's SimpleRNN, LSTM, GRU and Bidirectional."""

from typing import TYPE_CHECKING

import numpy as np

from rnn_jax.bptt.protocols import Layer
from rnn_jax.cells.base import BuiltInCell, Dropout
from rnn_jax.cells.gru import GRU
from rnn_jax.cells.lstm import LSTM
from rnn_jax.cells.rnn import RNN
from rnn_jax.interop.packing import pack, refuse, warn_of_layout
from rnn_jax.layers.bidirectional import Bidirectional
from rnn_jax.layers.stack import Stack
from rnn_jax.trees import Tree

if TYPE_CHECKING:
    import keras

type KerasLayers = keras.Layer | list[KerasLayers] | tuple[KerasLayers, ...]


def from_keras(layer: KerasLayers) -> tuple[Layer, Tree]:
    """The layer that computes the same as a Keras one, with a copy of its weights.

    Args:
        layer: a built `SimpleRNN`, `LSTM`, `GRU` or `Bidirectional`, or a list or `Sequential` of them.

    Returns:
        The layer and its parameters. It takes [time, batch, features], where Keras takes the batch first, and returns
            every step.
    """
    imported = _import(layer)
    warn_of_layout("Keras")
    return imported


def _import(layer: KerasLayers) -> tuple[Layer, Tree]:
    import keras

    if isinstance(layer, list | tuple | keras.Sequential):
        layers, params = zip(*map(_import, getattr(layer, "layers", layer)), strict=True)
        return Stack(layers), params
    if isinstance(layer, keras.layers.Bidirectional):
        (cell, forward), (other, backward) = _cell(layer.forward_layer, False), _cell(layer.backward_layer, True)
        refuse(
            "Keras", {f"merges by {layer.merge_mode}": layer.merge_mode != "concat", "has unlike halves": cell != other}
        )
        if not layer.return_sequences:
            raise ValueError(
                "without return_sequences, a Keras Bidirectional joins its halves' final states, which no one step's "
                "output equals. Set layer.return_sequences = True and import it; then, from `state, ys = "
                "rnn.unroll(...)`, its output is jnp.concatenate([state[0].h, state[1].h], -1)"
            )
        return Bidirectional(cell), (forward, backward)
    return _cell(layer, False)


def _cell(layer: keras.Layer, backwards: bool) -> tuple[BuiltInCell, Tree]:
    import keras

    if type(layer) not in (keras.layers.SimpleRNN, keras.layers.LSTM, keras.layers.GRU):
        raise TypeError(f"expected a Keras SimpleRNN, LSTM, GRU or Bidirectional, got {type(layer).__name__}")
    config, simple = layer.get_config(), type(layer) is keras.layers.SimpleRNN
    activation, gate = config["activation"], config.get("recurrent_activation", "sigmoid")
    reasons = {
        "has no weights yet (call it once)": not layer.built,
        "has go_backwards set": layer.go_backwards != backwards,
        f"uses the activation {activation}": activation not in (("tanh", "relu") if simple else ("tanh",)),
        f"uses the gate activation {gate}": gate != "sigmoid",
    }
    refuse("Keras", reasons)
    options = {"bias": layer.use_bias, "dropout": Dropout(layer.dropout, layer.recurrent_dropout)}
    options["repeat_when_masked"] = not layer.zero_output_for_mask
    weights = layer.get_weights()
    cell: BuiltInCell
    if type(layer) is keras.layers.GRU:
        cell = GRU(layer.units, reset_after=layer.reset_after, **options)
        weights = [
            np.concatenate([np.split(w, 3, -1)[k] for k in (1, 0, 2)], -1) for w in weights
        ]  # z, r, n to r, z, n
    else:
        cell = RNN(layer.units, activation, **options) if simple else LSTM(layer.units, **options)
    return cell, pack(cell, *weights[:2], *(np.atleast_2d(weights[2]) if layer.use_bias else ()))
