"""The plain (Elman) RNN."""

from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from rnn_jax.cells.base import Deltas, HiddenState, SplitCell
from rnn_jax.cells.ops import Ops, Params

NEGATIVE_SLOPES = {"relu": 0.0, "leaky_relu": 0.01}


@dataclass(frozen=True)
class RNN(SplitCell):
    """h' = act(x W_x + h W_h + b), where act is tanh, ReLU or leaky ReLU (slope 0.01)."""

    activation: Literal["tanh", "relu", "leaky_relu"] = "tanh"

    gate_names = ("hidden",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation not in ("tanh", *NEGATIVE_SLOPES):
            raise ValueError(f'activation must be "tanh", "relu" or "leaky_relu", got {self.activation!r}')

    def forward(self, params: Params, state: HiddenState, u: Array, ops: Ops) -> tuple[HiddenState, Any]:
        z = self.add_bias(u + ops.dot(state.h, "w_h"), params)
        if self.activation == "tanh":
            return HiddenState(ops.once(jnp.tanh(z))), ()
        return HiddenState(ops.once(jnp.where(z > 0, z, NEGATIVE_SLOPES[self.activation] * z))), ()

    def backward(
        self, params: Params, h_prev: Array, h: Array, saved: Any, d: HiddenState, ops: Ops
    ) -> tuple[HiddenState, Deltas]:
        # Each activation's slope can be read from its output, so nothing is saved.
        if self.activation == "tanh":
            dz = ops.once(d.h * (1 - h * h))
        else:
            dz = ops.once(jnp.where(h > 0, d.h, NEGATIVE_SLOPES[self.activation] * d.h))
        return HiddenState(ops.dot_transposed(dz, "w_h")), {"u": dz}

    def gates(self, params: Params, state: HiddenState, x: Array) -> dict[str, Array]:
        return {"tanh" if self.activation == "tanh" else "relu": self.step(params, state, x)[1]}

    def recurrent_matrix(self, params: Params) -> Array:
        return params["w_h"]
