"""A plain RNN with a linear path from its input."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from rnn_jax.cells.arrays import Params, join
from rnn_jax.cells.base import BuiltInCell, Gradients, HiddenState, checked
from rnn_jax.cells.protocols import Gated, Recurrent


@dataclass(frozen=True)
class ResidualRNN(BuiltInCell, Gated, Recurrent):
    """h' = tanh(x W + h W_h + b) + x P, where `w_x` holds W and P side by side."""

    gate_names = ("hidden", "skip")

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        return {name: v if name == "w_x" else v[..., : self.hidden_size] for name, v in params.items()}

    @checked
    def step(self, params: Params, state: HiddenState, x: Array) -> tuple[HiddenState, Array]:
        a, skip = self._terms(params, state, x)
        return HiddenState(a + skip), a + skip

    def backward(self, params: Params, state: HiddenState, x: Array, after: HiddenState, d: HiddenState) -> Gradients:
        a, _ = self._terms(params, state, x)
        dz = d.h * (1 - a**2)
        dx, dw_x = self.product_backward(x, params["w_x"], join(dz, d.h))
        dh, dw_h = self.recurrent_backward(params, state.h, dz)
        return {"w_x": dw_x, "w_h": dw_h} | self.bias_backward(b=dz), HiddenState(dh), dx

    def _terms(self, params: Params, state: HiddenState, x: Array) -> tuple[Array, Array]:
        u, skip = jnp.split(self.product(x, params["w_x"]), 2, -1)
        return jnp.tanh(self.add_bias(u + self.recurrent(params, state.h), params)), skip

    @checked
    def gates(self, params: Params, state: HiddenState, x: Array) -> dict[str, Array]:
        return {"tanh": self._terms(params, state, x)[0]}

    def recurrent_matrix(self, params: Params) -> Array:
        return params["w_h"]
