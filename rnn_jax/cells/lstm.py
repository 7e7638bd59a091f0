"""The long short-term memory cell."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from rnn_jax.cells.arrays import Params, join
from rnn_jax.cells.base import BuiltInCell, Gradients, checked
from rnn_jax.cells.protocols import Gated, Recurrent
from rnn_jax.initializers import Chrono


class LSTMState(NamedTuple):
    """The state of an LSTM.

    Attributes:
        h: the output, [*batch, H].
        c: the memory, [*batch, H].
    """

    h: Array
    c: Array


class Gates(NamedTuple):
    i: Array
    f: Array
    g: Array
    o: Array

    @classmethod
    def activate(cls, z: Array) -> Gates:
        z_i, z_f, z_g, z_o = jnp.split(z, 4, -1)
        return cls(sigmoid(z_i), sigmoid(z_f), jnp.tanh(z_g), sigmoid(z_o))

    def backward(self, c: Array, dc: Array, do: Array) -> Array:
        """dL/dz, from the old c, dL/dc' and dL/do."""
        i, f, g, o = self
        return join(dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), do * o * (1 - o))


def with_forget_bias(params: Params, key: Array, forget_bias: float, chrono: int | None) -> Params:
    if "b" not in params:
        return params
    b_i, b_f, b_g, b_o = jnp.split(params["b"], 4)
    if chrono is None:
        b_f = b_f + forget_bias
    else:
        b_f = Chrono(chrono)(jax.random.fold_in(key, 3), b_f.shape, b_f.dtype)
        b_i = -b_f
    return params | {"b": jnp.concatenate([b_i, b_f, b_g, b_o])}


@dataclass(frozen=True)
class LSTM(BuiltInCell, Gated, Recurrent):
    """The long short-term memory cell.

        z = x W_x + h W_h + b;  i, f, o = sigmoid(z_i, z_f, z_o);  g = tanh(z_g)
        c' = f c + i g;  h' = o tanh(c')

    Args:
        forget_bias: is added to the forget gate's initial bias.
        chrono: with T, draw those biases for memories of up to T steps instead. The input gate gets their negatives.
    """

    _: KW_ONLY
    forget_bias: float = 1.0
    chrono: int | None = None

    gate_names = ("input", "forget", "candidate", "output")

    def init(self, key: Array, input_size: int) -> Params:
        return with_forget_bias(super().init(key, input_size), key, self.forget_bias, self.chrono)

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> LSTMState:
        h = super().initial_state(batch_shape).h
        return LSTMState(h, jnp.zeros_like(h))

    @checked
    def step(self, params: Params, state: LSTMState, x: Array) -> tuple[LSTMState, Array]:
        i, f, g, o = self._gates(params, state, x)
        c = f * state.c + i * g
        h = o * jnp.tanh(c)
        return LSTMState(h, c), h

    def backward(self, params: Params, state: LSTMState, x: Array, after: LSTMState, d: LSTMState) -> Gradients:
        gates, tanh_c = self._gates(params, state, x), jnp.tanh(after.c)
        dc = d.c + d.h * gates.o * (1 - tanh_c**2)
        dz = gates.backward(state.c, dc, do=d.h * tanh_c)
        d_params, dh, dx = self.linear_backward(params, state.h, x, dz)
        return d_params | self.bias_backward(b=dz), LSTMState(dh, dc * gates.f), dx

    def _gates(self, params: Params, state: LSTMState, x: Array) -> Gates:
        return Gates.activate(self.add_bias(self.linear(params, state.h, x), params))

    @checked
    def gates(self, params: Params, state: LSTMState, x: Array) -> dict[str, Array]:
        gates = self._gates(params, state, x)
        return {"input": gates.i, "forget": gates.f, "output": gates.o}

    def recurrent_matrix(self, params: Params) -> Array | None:
        return self.gate_weights(params)["candidate"]["w_h"]
