"""The gated recurrent unit, in both of its forms."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from rnn_jax.cells.arrays import Params, join
from rnn_jax.cells.base import BuiltInCell, Gradients, HiddenState, checked
from rnn_jax.cells.protocols import Gated, Recurrent
from rnn_jax.initializers import Chrono


@dataclass(frozen=True)
class GRU(BuiltInCell, Gated, Recurrent):
    """The gated recurrent unit.

        a = x W_x + b;  p = h W_h;  r = sigmoid(a_r + p_r);  z = sigmoid(a_z + p_z)
        reset_after=True:   n = tanh(a_n + r (p_n + b_hn));  h' = z h + (1 - z) n
        reset_after=False:  n = tanh(a_n + (r h) W_hn);      h' = (1 - z) h + z n

    Args:
        reset_after: True is the form of PyTorch and cuDNN, and False the textbook's.
        chrono: with T, draw the update gate's biases for memories of up to T steps.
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

    @checked
    def step(self, params: Params, state: HiddenState, x: Array) -> tuple[HiddenState, Array]:
        _, z, n, _ = self._gates(params, state.h, x)
        h = z * state.h + (1 - z) * n if self.reset_after else (1 - z) * state.h + z * n
        return HiddenState(h), h

    def backward(self, params: Params, state: HiddenState, x: Array, after: HiddenState, d: HiddenState) -> Gradients:
        """dr, dz and dn are the gradients before each activation."""
        h = state.h
        r, z, n, q = self._gates(params, h, x)
        if self.reset_after:
            dn = d.h * (1 - z) * (1 - n**2)
            dr, dz = dn * q * r * (1 - r), d.h * (h - n) * z * (1 - z)
            dp, dh, d_own = join(dr, dz, dn * r), d.h * z, self.bias_backward(b_hn=dn * r)
        else:
            dn = d.h * z * (1 - n**2)
            d_rh, dw_hn = self.recurrent_backward(params, r * h, dn, "w_hn")
            dr, dz = d_rh * h * r * (1 - r), d.h * (n - h) * z * (1 - z)
            dp, dh, d_own = join(dr, dz), d.h * (1 - z) + d_rh * r, {"w_hn": dw_hn}
        da = join(dr, dz, dn)
        dx, dw_x = self.product_backward(x, params["w_x"], da)
        dh_p, dw_h = self.recurrent_backward(params, h, dp)
        return {"w_x": dw_x, "w_h": dw_h} | self.bias_backward(b=da) | d_own, HiddenState(dh + dh_p), dx

    def _gates(self, params: Params, h: Array, x: Array) -> tuple[Array, Array, Array, Array]:
        """r, z and n, and the recurrent term q within n."""
        a_r, a_z, a_n = jnp.split(self.add_bias(self.product(x, params["w_x"]), params), 3, -1)
        p_r, p_z, p_n = jnp.split(self.recurrent(params, h), [self.hidden_size, 2 * self.hidden_size], -1)
        r, z = sigmoid(a_r + p_r), sigmoid(a_z + p_z)
        q = self.add_bias(p_n, params, "b_hn") if self.reset_after else self.recurrent(params, r * h, "w_hn")
        return r, z, jnp.tanh(a_n + (r * q if self.reset_after else q)), q

    def gate_weights(self, params: Params) -> dict[str, Params]:
        weights = super().gate_weights(params)
        if "w_hn" in params:
            weights["candidate"]["w_h"] = params["w_hn"]
        if "b_hn" in params:
            weights["candidate"]["b_h"] = params["b_hn"]
        return weights

    @checked
    def gates(self, params: Params, state: HiddenState, x: Array) -> dict[str, Array]:
        """The update gate is given as "forget", the share of h that stays, which means the same in both forms."""
        r, z, _, _ = self._gates(params, state.h, x)
        return {"reset": r, "forget": z if self.reset_after else 1 - z}

    def recurrent_matrix(self, params: Params) -> Array:
        return self.gate_weights(params)["candidate"]["w_h"]
