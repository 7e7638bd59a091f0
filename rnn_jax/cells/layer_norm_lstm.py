"""An LSTM with layer normalisation (Ba, Kiros and Hinton, 2016)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from rnn_jax.cells.arrays import Params, along_rows, sum_rows
from rnn_jax.cells.base import Gradients, checked
from rnn_jax.cells.lstm import LSTM, Gates, LSTMState

EPSILON = 1e-5


def _normalise(v: Array) -> tuple[Array, Array]:
    """n = (v - mean) s, and s = 1 / sqrt(variance + epsilon)."""
    centred = v - v.mean(-1, keepdims=True)
    s = lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + EPSILON)
    return centred * s, s


def _normalise_backward(dn: Array, n: Array, s: Array) -> Array:
    """dv = s (dn - mean(dn) - n mean(dn n))"""
    return s * (dn - dn.mean(-1, keepdims=True) - n * jnp.mean(dn * n, -1, keepdims=True))


@dataclass(frozen=True)
class LayerNormLSTM(LSTM):
    """An LSTM with z = gain LN(x W_x + h W_h) + b and h' = o tanh(gain_c LN(c') + b_c).

    The carried c is not normalised.
    """

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        ones = jnp.ones(self.hidden_size, params["w_h"].dtype)
        return params | {"gain": jnp.tile(ones, 4), "gain_c": ones} | ({"b_c": 0 * ones} if self.bias else {})

    @checked
    def step(self, params: Params, state: LSTMState, x: Array) -> tuple[LSTMState, Array]:
        i, f, g, o = self._gates(params, state, x)
        c = f * state.c + i * g
        h = o * self._squash(params, c)
        return LSTMState(h, c), h

    def backward(self, params: Params, state: LSTMState, x: Array, after: LSTMState, d: LSTMState) -> Gradients:
        i, f, g, o = gates = self._gates(params, state, x)
        c = f * state.c + i * g
        (n, s), (n_c, s_c), m = _normalise(self.linear(params, state.h, x)), _normalise(c), self._squash(params, c)
        dz_c = d.h * o * (1 - m**2)
        dc = d.c + _normalise_backward(dz_c * along_rows(params["gain_c"], c), n_c, s_c)
        dz = gates.backward(state.c, dc, do=d.h * m)
        du = _normalise_backward(dz * along_rows(params["gain"], n), n, s)
        d_params, dh, dx = self.linear_backward(params, state.h, x, du)
        d_params |= {"gain": sum_rows(dz * n), "gain_c": sum_rows(dz_c * n_c)} | self.bias_backward(b=dz, b_c=dz_c)
        return d_params, LSTMState(dh, dc * f), dx

    def _gates(self, params: Params, state: LSTMState, x: Array) -> Gates:
        n, _ = _normalise(self.linear(params, state.h, x))
        return Gates.activate(self.add_bias(n * along_rows(params["gain"], n), params))

    def _squash(self, params: Params, c: Array) -> Array:
        n_c, _ = _normalise(c)
        return jnp.tanh(self.add_bias(n_c * along_rows(params["gain_c"], c), params, "b_c"))
