"""The scalar LSTM of xLSTM (Beck et al., 2024), with one head."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, sigmoid

from rnn_jax.cells.arrays import Params, join
from rnn_jax.cells.base import BuiltInCell, Gradients, checked
from rnn_jax.cells.lstm import with_forget_bias
from rnn_jax.cells.protocols import Gated, Recurrent


class SLSTMState(NamedTuple):
    """The state of an `SLSTM`. Each field is [*batch, H].

    Attributes:
        h: the output.
        c: the memory, divided by exp(m).
        n: its normaliser, divided by exp(m).
        m: the stabiliser.
    """

    h: Array
    c: Array
    n: Array
    m: Array


class _Gates(NamedTuple):
    i: Array  # stabilised, as f is
    f: Array
    g: Array
    o: Array
    m: Array
    keeps: Array  # whether m follows the forget gate
    log_f: Array


@dataclass(frozen=True)
class SLSTM(BuiltInCell, Gated, Recurrent):
    """An LSTM with an exponential input gate, whose output is a weighted mean of its candidates.

        z = x W_x + h W_h + b;  g = tanh(z_g);  o = sigmoid(z_o)
        a = log sigmoid(z_f) + m;  m' = max(a, z_i);  f = exp(a - m');  i = exp(z_i - m')
        c' = f c + i g;  n' = f n + i;  h' = o c' / n'

    The stabiliser m changes no output, and keeps f and i at most 1. An empty memory, n = 0, has a = -inf, so n' is
    never below 1.

    Args:
        forget_bias: is added to the forget gate's initial bias.
        chrono: as in `LSTM`.
    """

    _: KW_ONLY
    forget_bias: float = 1.0
    chrono: int | None = None

    gate_names = ("input", "forget", "candidate", "output")

    def init(self, key: Array, input_size: int) -> Params:
        return with_forget_bias(super().init(key, input_size), key, self.forget_bias, self.chrono)

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> SLSTMState:
        return SLSTMState(*(jnp.zeros((*batch_shape, self.hidden_size)) for _ in range(4)))

    @checked
    def step(self, params: Params, state: SLSTMState, x: Array) -> tuple[SLSTMState, Array]:
        i, f, g, o, m, *_ = self._gates(params, state, x)
        c, n = f * state.c + i * g, f * state.n + i
        h = o * (c / n)
        return SLSTMState(h, c, n, m), h

    def backward(self, params: Params, state: SLSTMState, x: Array, after: SLSTMState, d: SLSTMState) -> Gradients:
        i, f, g, o, _, keeps, log_f = self._gates(params, state, x)
        c, n = f * state.c + i * g, f * state.n + i
        mean, d_mean = c / n, d.h * o / n
        dc, dn = d.c + d_mean, d.n - d_mean * mean
        dm = d.m - d.c * c - d.n * n  # h' does not depend on m'
        da = (dc * state.c + dn * state.n) * f + jnp.where(keeps, dm, 0)
        dz_i = (dc * g + dn) * i + jnp.where(keeps, 0, dm)
        dz = join(dz_i, -da * jnp.expm1(log_f), dc * i * (1 - g**2), d.h * mean * o * (1 - o))
        d_params, dh, dx = self.linear_backward(params, state.h, x, dz)
        return d_params | self.bias_backward(b=dz), SLSTMState(dh, dc * f, dn * f, da), dx

    def _gates(self, params: Params, state: SLSTMState, x: Array) -> _Gates:
        z_i, z_f, z_g, z_o = jnp.split(self.add_bias(self.linear(params, state.h, x), params), 4, -1)
        log_f = log_sigmoid(z_f)
        a = jnp.where(state.n <= 0, -jnp.inf, log_f + state.m)
        m = jnp.where(keeps := a > z_i, a, z_i)
        return _Gates(jnp.exp(z_i - m), jnp.exp(a - m), jnp.tanh(z_g), sigmoid(z_o), m, keeps, log_f)

    @checked
    def gates(self, params: Params, state: SLSTMState, x: Array) -> dict[str, Array]:
        """Its "forget" is the share of the weighted mean that stays."""
        i, f, _, o, *_ = self._gates(params, state, x)
        return {"forget": f * state.n / (f * state.n + i), "output": o}

    def recurrent_matrix(self, params: Params) -> Array:
        return self.gate_weights(params)["candidate"]["w_h"]
