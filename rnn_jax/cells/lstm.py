"""The long short-term memory cell."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax.cells.base import Deltas, SplitCell
from rnn_jax.cells.ops import Ops, Params, along_rows
from rnn_jax.initializers import Chrono


class LSTMState(NamedTuple):
    h: Array
    c: Array


class Gates(NamedTuple):
    i: Array
    f: Array
    g: Array
    o: Array

    @classmethod
    def activate(cls, z: Array) -> "Gates":
        """sigmoid(z) = (tanh(z / 2) + 1) / 2, so one tanh serves all four gates."""
        size = z.shape[-1] // 4
        t = jnp.tanh(z * along_rows(np.repeat([0.5, 0.5, 1, 0.5], size).astype(z.dtype), z))
        t_i, t_f, g, t_o = (t[..., k * size : (k + 1) * size] for k in range(4))
        return cls(0.5 * t_i + 0.5, 0.5 * t_f + 0.5, g, 0.5 * t_o + 0.5)

    def memory(self, c_prev: Array) -> Array:
        return self.f * c_prev + self.i * self.g

    def deltas(self, c_prev: Array, dc: Array, do: Array) -> tuple[Array, ...]:
        """dL/dz for each gate, from dL/dc' and dL/do."""
        i, f, g, o = self
        return dc * g * i * (1 - i), dc * c_prev * f * (1 - f), dc * i * (1 - g * g), do * o * (1 - o)


@dataclass(frozen=True)
class LSTM(SplitCell):
    """z = x W_x + h W_h + b;  i, f, o = sigmoid(z_i, z_f, z_o);  g = tanh(z_g);  c' = f c + i g;  h' = o tanh(c').

    `forget_bias` is added to the forget gate's initial bias. `chrono=T` instead draws biases for memories of up to
    T steps, and gives the input gate their negatives.
    """

    _: KW_ONLY
    forget_bias: float = 1.0
    chrono: int | None = None

    gate_names = ("input", "forget", "candidate", "output")

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        if not self.bias:
            return params
        b_i, b_f, b_g, b_o = jnp.split(params["b"], 4)
        if self.chrono is None:
            b_f = b_f + self.forget_bias
        else:
            b_f = Chrono(self.chrono)(jax.random.fold_in(key, 3), b_f.shape, b_f.dtype)
            b_i = -b_f
        return params | {"b": jnp.concatenate([b_i, b_f, b_g, b_o])}

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> LSTMState:
        h = super().initial_state(batch_shape).h
        return LSTMState(h, jnp.zeros_like(h))

    def forward(self, params: Params, state: LSTMState, u: Array, ops: Ops) -> tuple[LSTMState, Any]:
        gates = ops.once(Gates.activate(self.add_bias(u + ops.dot(state.h, "w_h"), params)))
        c = gates.memory(state.c)
        return LSTMState(ops.once(gates.o * jnp.tanh(c)), c), (gates, state.c)

    def backward(
        self, params: Params, h_prev: Array, h: Array, saved: Any, d: LSTMState, ops: Ops
    ) -> tuple[LSTMState, Deltas]:
        gates, c_prev = saved
        tanh_c = ops.once(jnp.tanh(gates.memory(c_prev)))
        dc = ops.once(d.c + d.h * gates.o * (1 - tanh_c * tanh_c))
        dz = ops.join(*gates.deltas(c_prev, dc, do=d.h * tanh_c))
        return LSTMState(ops.dot_transposed(dz, "w_h"), dc * gates.f), {"u": dz}

    def gates(self, params: Params, state: LSTMState, x: Array) -> dict[str, Array]:
        gates = self.saved_gates(params, self.plain_forward(params, state, x)[1])
        return {"input": gates.i, "forget": gates.f, "output": gates.o}

    def saved_gates(self, params: Params, saved: Any) -> Gates:
        return saved[0]

    def recurrent_matrix(self, params: Params) -> Array | None:
        return self.gate_weights(params)["candidate"]["w_h"]
