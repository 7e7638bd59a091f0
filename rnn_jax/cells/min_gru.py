"""The minimal GRU (Feng et al., 2024), whose gate reads only the input."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from rnn_jax.cells.arrays import Params, join
from rnn_jax.cells.base import BuiltInCell, Gradients, HiddenState, checked
from rnn_jax.cells.protocols import Gated
from rnn_jax.initializers import Chrono


@dataclass(frozen=True)
class MinGRU(BuiltInCell, Gated):
    """The minimal GRU. It has no recurrent matrix, so it is linear in h.

        a = x W_x + b;  z = sigmoid(a_z);  n = a_n;  h' = (1 - z) h + z n

    Args:
        chrono: with T, draw the gate's biases for memories of up to T steps.
    """

    _: KW_ONLY
    chrono: int | None = None

    gate_names = ("update", "candidate")
    recurrent_names = ()

    def init(self, key: Array, input_size: int) -> Params:
        params, size = super().init(key, input_size), self.hidden_size
        if self.bias and self.chrono is not None:
            b_z = -Chrono(self.chrono)(jax.random.fold_in(key, 3), (size,), params["b"].dtype)
            params["b"] = params["b"].at[:size].set(b_z)
        return params

    @checked
    def step(self, params: Params, state: HiddenState, x: Array) -> tuple[HiddenState, Array]:
        z, n = self._gates(params, x)
        h = (1 - z) * state.h + z * n
        return HiddenState(h), h

    def backward(self, params: Params, state: HiddenState, x: Array, after: HiddenState, d: HiddenState) -> Gradients:
        z, n = self._gates(params, x)
        da = join(d.h * (n - state.h) * z * (1 - z), d.h * z)
        dx, dw_x = self.product_backward(x, params["w_x"], da)
        return {"w_x": dw_x} | self.bias_backward(b=da), HiddenState(d.h * (1 - z)), dx

    def _gates(self, params: Params, x: Array) -> tuple[Array, Array]:
        a_z, n = jnp.split(self.add_bias(self.product(x, params["w_x"]), params), 2, -1)
        return sigmoid(a_z), n

    @checked
    def gates(self, params: Params, state: HiddenState, x: Array) -> dict[str, Array]:
        """The update gate is given as "forget", the share of h that stays."""
        return {"forget": 1 - self._gates(params, x)[0]}
