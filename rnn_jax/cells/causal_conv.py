"""A convolution over time that sees no later input."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rnn_jax.cells.base import Deltas, SplitCell, Terms
from rnn_jax.cells.ops import Ops, Params
from rnn_jax.errors import require_range


class ConvState(NamedTuple):
    h: Array
    pending: Array  # what past inputs add to the next kernel_size - 1 outputs, side by side


@dataclass(frozen=True)
class CausalConv(SplitCell):
    """y_t = x_t W_0 + x_(t-1) W_1 + ... + b, where `w_x` holds the W_k side by side.

    As a cell it has masks, resets, streaming and a carried state, and its only product is outside the loop.
    """

    kernel_size: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("kernel_size", self.kernel_size, 1)

    @property
    def gate_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"lag {k}" for k in range(self.kernel_size))

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        return {"w_x": params["w_x"]} | ({"b": params["b"][: self.hidden_size]} if self.bias else {})

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> ConvState:
        return ConvState(*(jnp.zeros((*batch_shape, k * self.hidden_size)) for k in (1, self.kernel_size - 1)))

    def forward(self, params: Params, state: ConvState, u: Array, ops: Ops) -> tuple[ConvState, Any]:
        sums = u + ops.join(state.pending, jnp.zeros_like(state.h))
        return ConvState(self.add_bias(sums[..., : self.hidden_size], params), sums[..., self.hidden_size :]), ()

    def backward(
        self, params: Params, h_prev: Array, h: Array, saved: Any, d: ConvState, ops: Ops
    ) -> tuple[ConvState, Deltas]:
        du = ops.join(d.h, d.pending)
        return ConvState(jnp.zeros_like(d.h), du[..., : -self.hidden_size]), {"u": du}

    def gradient_terms(self, h_prev: Array, saved: Any, deltas: Deltas) -> Terms:
        return {"b": (None, deltas["u"][..., : self.hidden_size])}
