"""The layer that gives a linear recurrence its nonlinearity."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnn_jax.cells.arrays import Params, as_rows
from rnn_jax.errors import require_range
from rnn_jax.layers.pointwise import Linear, Pointwise


@dataclass(frozen=True)
class FeedForward(Pointwise):
    """y = x + (silu(u) v) W_out + b_out, where [u, v] = (x / rms(x)) W_in + b_in.

    It keeps its input's width. Put one after each `MinGRU` or `LRU`.

    Args:
        size: the width of u and of v.
    """

    size: int

    def __post_init__(self) -> None:
        require_range("the layer's size", self.size, 1)

    def init(self, key: Array, input_size: int) -> Params:
        in_key, out_key = jax.random.split(key)
        first, second = Linear(2 * self.size).init(in_key, input_size), Linear(input_size).init(out_key, self.size)
        return {"w_in": first["w"], "b_in": first["b"], "w_out": second["w"], "b_out": second["b"]}

    def __call__(self, params: Params, x: Array) -> Array:
        rows = as_rows(x)
        normalised = rows * lax.rsqrt(jnp.mean(rows**2, -1, keepdims=True) + 1e-5)
        u, v = jnp.split(normalised @ params["w_in"] + params["b_in"][None], 2, -1)
        return x + ((jax.nn.silu(u) * v) @ params["w_out"] + params["b_out"][None]).reshape(x.shape)
