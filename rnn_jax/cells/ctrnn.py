"""The continuous-time RNN, in Euler steps."""

import math
from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax.cells.activations import Activation, activate, activate_backward, as_gate, check_activation
from rnn_jax.cells.arrays import Params, along_rows, sum_rows
from rnn_jax.cells.base import BuiltInCell, Gradients, HiddenState, checked
from rnn_jax.cells.protocols import Gated, Recurrent
from rnn_jax.errors import require_range


@dataclass(frozen=True)
class CTRNN(BuiltInCell, Gated, Recurrent):
    """Steps of dh = (r - h) / tau dt + noise dW, with r = act(x W_x + h W_h + b):

        h' = (1 - alpha) h + alpha r + noise sqrt(dt) N(0, 1),  where alpha = min(dt / tau, 1)

    Args:
        dt: the time that one step takes, in the unit of `tau`.
        noise: its strength. It acts only when there is a key.
        tau: the units' time constant, or the shortest and longest of a range that they cover evenly on a log scale.
        learn_tau: whether the time constants are a parameter, `log_tau` [H], or stay as given.
        activation: "tanh", "relu" or "leaky_relu".
    """

    dt: float = 0.1
    noise: float = 0.0
    _: KW_ONLY
    tau: float | tuple[float, float] = 1.0
    learn_tau: bool = True
    activation: Activation = "tanh"

    gate_names = ("hidden",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation)
        require_range("dt", self.dt, 0, above=True)
        require_range("noise", self.noise, 0)
        if np.shape(self.tau) not in ((), (2,)):
            raise ValueError(f"tau must be a number or (shortest, longest), got {self.tau!r}")
        object.__setattr__(self, "tau", tuple(np.ravel(self.tau).tolist()) if np.ndim(self.tau) else float(self.tau))  # type: ignore[arg-type]
        for tau in np.ravel(self.tau):
            require_range("tau, which one step of dt must not outlast,", tau, self.dt)

    @property
    def is_noisy(self) -> bool:
        return self.noise > 0

    def init(self, key: Array, input_size: int) -> Params:
        params = super().init(key, input_size)
        return params | ({"log_tau": self._log_tau(params)} if self.learn_tau else {})

    @checked
    def step(self, params: Params, state: HiddenState, x: Array, key: Array | None = None) -> tuple[HiddenState, Array]:
        """The next state and the output.

        Args:
            params: its parameters, as from `init`.
            state: before the step.
            x: one step's input, [*batch, features].
            key: switches the noise on.
        """
        alpha = along_rows(self._alpha(params)[0], state.h)
        h = (1 - alpha) * state.h + alpha * self._rate(params, state, x)
        if key is not None and self.noise:
            h = h + self.noise * math.sqrt(self.dt) * jax.random.normal(key, h.shape, h.dtype)
        return HiddenState(h), h

    def backward(self, params: Params, state: HiddenState, x: Array, after: HiddenState, d: HiddenState) -> Gradients:
        r, (alpha, slope) = self._rate(params, state, x), self._alpha(params)
        alpha = along_rows(alpha, r)
        dz = activate_backward(self.activation, r, alpha * d.h)
        d_params, dh, dx = self.linear_backward(params, state.h, x, dz)
        d_params |= {"log_tau": slope * sum_rows(d.h * (r - state.h))} if "log_tau" in params else {}
        return d_params | self.bias_backward(b=dz), HiddenState(dh + (1 - alpha) * d.h), dx

    def time_constants(self, params: Params) -> Array:
        """Each unit's tau, [H].

        Args:
            params: its parameters, as from `init`.
        """
        return self.dt / self._alpha(params)[0]

    def _rate(self, params: Params, state: HiddenState, x: Array) -> Array:
        return activate(self.activation, self.add_bias(self.linear(params, state.h, x), params))

    def _alpha(self, params: Params) -> tuple[Array, Array]:
        """alpha, and its derivative in log tau."""
        alpha = jnp.exp(math.log(self.dt) - self._log_tau(params))
        return jnp.where(alpha > 1, 1, alpha), jnp.where(alpha > 1, 0, -alpha)

    def _log_tau(self, params: Params) -> Array:
        if "log_tau" in params:
            return params["log_tau"]
        shortest, longest = np.log(np.broadcast_to(self.tau, 2))
        return jnp.asarray(np.linspace(shortest, longest, self.hidden_size), params["w_x"].dtype)

    @checked
    def gates(self, params: Params, state: HiddenState, x: Array) -> dict[str, Array]:
        return as_gate(self.activation, self._rate(params, state, x))

    def recurrent_matrix(self, params: Params) -> Array:
        return params["w_h"]
