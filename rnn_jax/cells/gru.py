"""The gated recurrent unit, in both of its forms."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax.cells.base import Deltas, HiddenState, SplitCell, Terms
from rnn_jax.cells.ops import Ops, Params, sigmoid
from rnn_jax.initializers import Chrono


@dataclass(frozen=True)
class GRU(SplitCell):
    """With a = x W_x + b and p = h W_h:  r = sigmoid(a_r + p_r);  z = sigmoid(a_z + p_z).

    reset_after=True (PyTorch, cuDNN):  n = tanh(a_n + r (p_n + b_hn));  h' = z h + (1 - z) n
    reset_after=False (the textbook):   n = tanh(a_n + (r h) W_hn);      h' = (1 - z) h + z n

    `chrono=T` draws the update gate's biases for memories of up to T steps.
    """

    _: KW_ONLY
    reset_after: bool = True
    chrono: int | None = None

    gate_names = ("reset", "update", "candidate")
    recurrent_names = ("w_h", "w_hn")

    def init(self, key: Array, input_size: int) -> Params:
        params, size = super().init(key, input_size), self.hidden_size
        chrono_key, bias_key = jax.random.split(jax.random.fold_in(key, 3))
        if self.bias and self.chrono is not None:
            b_z = Chrono(self.chrono)(chrono_key, (size,), params["b"].dtype)
            params["b"] = params["b"].at[size : 2 * size].set(b_z if self.reset_after else -b_z)
        if not self.reset_after:
            params["w_h"], params["w_hn"] = jnp.split(params["w_h"], [2 * size], axis=-1)
        elif self.bias:
            params["b_hn"] = self.bias_init(bias_key, (size,), params["b"].dtype)
        return params

    def forward(self, params: Params, state: HiddenState, u: Array, ops: Ops) -> tuple[HiddenState, Any]:
        h, size = state.h, self.hidden_size
        a, p = self.add_bias(u, params), ops.dot(h, "w_h")
        gates = sigmoid(a[..., : 2 * size] + p[..., : 2 * size])
        r, z = ops.once((gates[..., :size], gates[..., size:]))
        if self.reset_after:
            q = self.add_bias(p[..., 2 * size :], params, "b_hn")
            n, z = ops.beside(jnp.tanh(a[..., 2 * size :] + r * q), gates)
            return HiddenState(n + z * (h - n)), (r, z, n, q)
        n = ops.once(jnp.tanh(a[..., 2 * size :] + ops.dot(r * h, "w_hn")))
        return HiddenState(h + z * (n - h)), (r, z, n, None)

    def backward(
        self, params: Params, h_prev: Array, h: Array, saved: Any, d: HiddenState, ops: Ops
    ) -> tuple[HiddenState, Deltas]:
        r, z, n, q = saved
        if self.reset_after:
            dn = ops.once(d.h * (1 - z) * (1 - n * n))
            dr, dz = ops.once((dn * q * r * (1 - r), d.h * (h_prev - n) * z * (1 - z)))
            dp = ops.join(dr, dz, dn * r)
            dh = d.h * z + ops.dot_transposed(dp, "w_h")
            return HiddenState(dh), {"u": ops.join(dr, dz, dn), "p": dp}
        dn = ops.once(d.h * z * (1 - n * n))
        d_rh = ops.dot_transposed(dn, "w_hn")
        dp = ops.join(d_rh * h_prev * r * (1 - r), d.h * (n - h_prev) * z * (1 - z))
        dh = d.h * (1 - z) + d_rh * r + ops.dot_transposed(dp, "w_h")
        return HiddenState(dh), {"u": ops.join(dp, dn)}

    def gradient_terms(self, h_prev: Array, saved: Any, deltas: Deltas) -> Terms:
        du, split = deltas["u"], 2 * self.hidden_size
        if self.reset_after:
            return {"w_h": (h_prev, deltas["p"]), "b": (None, du), "b_hn": (None, deltas["p"])}
        r = saved[0]
        return {"w_h": (h_prev, du[..., :split]), "w_hn": (r * h_prev, du[..., split:]), "b": (None, du)}

    def gate_weights(self, params: Params) -> dict[str, Params]:
        weights = super().gate_weights(params)
        if "w_hn" in params:
            weights["candidate"]["w_h"] = params["w_hn"]
        if "b_hn" in params:
            weights["candidate"]["b_h"] = params["b_hn"]
        return weights

    def gates(self, params: Params, state: HiddenState, x: Array) -> dict[str, Array]:
        """The update gate is given as "forget", the share of h that stays, which means the same in both forms."""
        _, (r, z, _, _) = self.plain_forward(params, state, x)
        return {"reset": r, "forget": z if self.reset_after else 1 - z}

    def recurrent_matrix(self, params: Params) -> Array:
        return self.gate_weights(params)["candidate"]["w_h"]
