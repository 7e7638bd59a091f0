"""A plain RNN with a linear path from its input."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from rnn_jax.cells.base import Deltas, HiddenState, SplitCell, Terms
from rnn_jax.cells.ops import Ops, Params


@dataclass(frozen=True)
class ResidualRNN(SplitCell):
    """h' = tanh(x W + h W_h + b) + x P, where `w_x` holds W and P side by side."""

    gate_names = ("hidden", "skip")

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        return {name: v if name == "w_x" else v[..., : self.hidden_size] for name, v in params.items()}

    def forward(self, params: Params, state: HiddenState, u: Array, ops: Ops) -> tuple[HiddenState, Any]:
        size = self.hidden_size
        a = ops.once(jnp.tanh(self.add_bias(u[..., :size] + ops.dot(state.h, "w_h"), params)))
        return HiddenState(a + u[..., size:]), a

    def backward(
        self, params: Params, h_prev: Array, h: Array, saved: Any, d: HiddenState, ops: Ops
    ) -> tuple[HiddenState, Deltas]:
        dz = ops.once(d.h * (1 - saved * saved))
        return HiddenState(ops.dot_transposed(dz, "w_h")), {"u": ops.join(dz, d.h)}

    def gradient_terms(self, h_prev: Array, saved: Any, deltas: Deltas) -> Terms:
        dz = deltas["u"][..., : self.hidden_size]
        return {"w_h": (h_prev, dz), "b": (None, dz)}

    def gates(self, params: Params, state: HiddenState, x: Array) -> dict[str, Array]:
        return {"tanh": self.plain_forward(params, state, x)[1]}

    def recurrent_matrix(self, params: Params) -> Array:
        return params["w_h"]
