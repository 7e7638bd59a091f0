"""An LSTM with layer normalisation (Ba, Kiros and Hinton, 2016)."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rnn_jax.cells.base import Deltas, Terms
from rnn_jax.cells.lstm import LSTM, Gates, LSTMState
from rnn_jax.cells.ops import Ops, Params, along_rows

EPSILON = 1e-5


def _normalise(v: Array, ops: Ops) -> tuple[Array, Array]:
    """n = (v - mean) s, and s = 1 / sqrt(variance + epsilon)."""
    centred = ops.once(v - ops.once(v.mean(-1, keepdims=True)))
    s = ops.once(lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + EPSILON))
    return ops.once(centred * s), s


def _normalise_backward(dn: Array, n: Array, s: Array, ops: Ops) -> Array:
    """dv = s (dn - mean(dn) - n mean(dn n))"""
    mean, along_n = ops.once((dn.mean(-1, keepdims=True), jnp.mean(dn * n, -1, keepdims=True)))
    return ops.once(s * (dn - mean - n * along_n))


@dataclass(frozen=True)
class LayerNormLSTM(LSTM):
    """An LSTM with z = gain LN(x W_x + h W_h) + b and h' = o tanh(gain_c LN(c') + b_c).

    The carried c is not normalised.
    """

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        ones = jnp.ones(self.hidden_size, params["w_h"].dtype)
        return params | {"gain": jnp.tile(ones, 4), "gain_c": ones} | ({"b_c": 0 * ones} if self.bias else {})

    def forward(self, params: Params, state: LSTMState, u: Array, ops: Ops) -> tuple[LSTMState, Any]:
        n, s = _normalise(ops.once(u + ops.dot(state.h, "w_h")), ops)
        gates = ops.once(self._gates(params, n))
        c = ops.once(gates.memory(state.c))
        n_c, s_c = _normalise(c, ops)
        return LSTMState(ops.once(gates.o * self._squash(params, n_c)), c), (n, s, n_c, s_c, state.c)

    def backward(
        self, params: Params, h_prev: Array, h: Array, saved: Any, d: LSTMState, ops: Ops
    ) -> tuple[LSTMState, Deltas]:
        n, s, n_c, s_c, c_prev = saved
        gates, m = ops.once((self._gates(params, n), self._squash(params, n_c)))
        dz_c = ops.once(d.h * gates.o * (1 - m * m))
        dc = ops.once(d.c + _normalise_backward(dz_c * along_rows(params["gain_c"], dz_c), n_c, s_c, ops))
        dz = ops.once(ops.join(*gates.deltas(c_prev, dc, do=d.h * m)))
        du = _normalise_backward(ops.once(dz * along_rows(params["gain"], dz)), n, s, ops)
        return LSTMState(ops.dot_transposed(du, "w_h"), dc * gates.f), {"u": du, "z": dz, "z_c": dz_c}

    def gradient_terms(self, h_prev: Array, saved: Any, deltas: Deltas) -> Terms:
        n, _, n_c, _, _ = saved
        dz, dz_c = deltas["z"], deltas["z_c"]
        sums = {"gain": dz * n, "b": dz, "gain_c": dz_c * n_c, "b_c": dz_c}
        return {"w_h": (h_prev, deltas["u"])} | {name: (None, delta) for name, delta in sums.items()}

    def saved_gates(self, params: Params, saved: Any) -> Gates:
        return self._gates(params, saved[0])

    def _gates(self, params: Params, n: Array) -> Gates:
        return Gates.activate(self.add_bias(n * along_rows(params["gain"], n), params))

    def _squash(self, params: Params, n_c: Array) -> Array:
        return jnp.tanh(self.add_bias(n_c * along_rows(params["gain_c"], n_c), params, "b_c"))
