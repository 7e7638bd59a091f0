"""A convolution over time that sees no later input."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rnn_jax.cells.arrays import Params, join
from rnn_jax.cells.base import BuiltInCell, Gradients, checked
from rnn_jax.errors import require_range


class ConvState(NamedTuple):
    """The state of a `CausalConv`.

    Attributes:
        h: the output, [*batch, H].
        pending: what past inputs add to the next outputs, side by side: [*batch, (kernel_size - 1) * H].
    """

    h: Array
    pending: Array


@dataclass(frozen=True)
class CausalConv(BuiltInCell):
    """y_t = x_t W_0 + x_(t-1) W_1 + ... + b, where `w_x` holds the W_k side by side.

    As a cell it has masks, resets, streaming and a carried state, and its only product is outside the loop.

    Args:
        kernel_size: how many steps it reads, with the present one.
    """

    kernel_size: int = 3

    recurrent_names = ()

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

    @checked
    def step(self, params: Params, state: ConvState, x: Array) -> tuple[ConvState, Array]:
        sums = self.product(x, params["w_x"]) + join(state.pending, jnp.zeros_like(state.h))
        h = self.add_bias(sums[..., : self.hidden_size], params)
        return ConvState(h, sums[..., self.hidden_size :]), h

    def backward(self, params: Params, state: ConvState, x: Array, after: ConvState, d: ConvState) -> Gradients:
        d_sums = join(d.h, d.pending)
        dx, dw_x = self.product_backward(x, params["w_x"], d_sums)
        d_state = ConvState(jnp.zeros_like(d.h), d_sums[..., : -self.hidden_size])
        return {"w_x": dw_x} | self.bias_backward(b=d.h), d_state, dx
