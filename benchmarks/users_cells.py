"""Cells of three methods, as users write them. The benchmarks draw their weights."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.nn import sigmoid, silu


@dataclass(frozen=True)
class UsersLSTM:
    size: int

    def init(self, key, inputs):
        return {"w": jnp.zeros((inputs + self.size, 4 * self.size)), "b": jnp.zeros(4 * self.size)}

    def initial_state(self, batch_shape):
        return (jnp.zeros((*batch_shape, self.size)),) * 2

    def step(self, params, state, x):
        i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ params["w"] + params["b"], 4, -1)
        c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h


@dataclass(frozen=True)
class MinimalGated:
    """Two products in a chain. It is the README's cell."""

    size: int

    def init(self, key, inputs):
        return jnp.zeros((2, inputs + self.size, self.size))

    def initial_state(self, batch_shape):
        return jnp.zeros((*batch_shape, self.size))

    def step(self, w, h, x):
        f = sigmoid(jnp.concatenate([x, h], -1) @ w[0])
        h = (1 - f) * h + f * jnp.tanh(jnp.concatenate([x, f * h], -1) @ w[1])
        return h, h


class LowRank(MinimalGated):
    """A leaky rate network, whose recurrent matrix has rank 8."""

    def init(self, key, inputs):
        return {"w": jnp.zeros((inputs, self.size)), "m": jnp.zeros((self.size, 8)), "n": jnp.zeros((self.size, 8))}

    def step(self, params, h, x):
        h = 0.9 * h + 0.1 * (jnp.tanh(h) @ params["n"] @ params["m"].T + x @ params["w"])
        return h, silu(h)
