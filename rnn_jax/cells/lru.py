"""The linear recurrent unit (Orvieto et al., 2023), with each complex number as a pair of real ones."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax.cells.arrays import Params, along_rows, join, sum_rows
from rnn_jax.cells.base import BuiltInCell, Gradients, checked
from rnn_jax.cells.protocols import Recurrent
from rnn_jax.errors import require_range


class LRUState(NamedTuple):
    """The complex state s of an `LRU`.

    Attributes:
        re: its real part, [*batch, H].
        im: its imaginary part, [*batch, H].
    """

    re: Array
    im: Array


@dataclass(frozen=True)
class LRU(BuiltInCell, Recurrent):
    """The linear recurrent unit, with a complex state s of H entries.

        s' = lambda s + gamma (x B);  y = Re(s' C) + x D + b_y
        lambda = exp(-exp(nu_log) + i exp(theta_log));  gamma = exp(gamma_log)

    The lambdas stay inside the unit circle, and start evenly spread over a ring. Gamma starts at
    `sqrt(1 - |lambda|^2)`. `w_x` holds Re B, Im B and D side by side, and `w_y` [2H, H] holds Re C above -Im C.

    Args:
        r_min: the ring's inner radius.
        r_max: its outer radius.
        max_phase: the angles start between 0 and this.
    """

    _: KW_ONLY
    r_min: float = 0.0
    r_max: float = 0.999
    max_phase: float = 2 * math.pi

    gate_names = ("real", "imaginary", "skip")
    recurrent_names = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("r_min", self.r_min, 0, 1)
        require_range("r_max", self.r_max, self.r_min, 1, above=not self.r_min)
        require_range("max_phase", self.max_phase, 0, above=True)

    def init(self, key: Array, input_size: int) -> Params:
        w_x, size = super().init(key, input_size)["w_x"], self.hidden_size
        ring_key, output_key, bias_key = jax.random.split(jax.random.fold_in(key, 3), 3)
        area, angle = jax.random.uniform(ring_key, (2, size), w_x.dtype, minval=1e-6)
        r_squared = self.r_min**2 + area * (self.r_max**2 - self.r_min**2)
        return {
            "w_x": w_x,
            "w_y": self.input_init(output_key, (2 * size, size), w_x.dtype),
            "nu_log": jnp.log(-0.5 * jnp.log(r_squared)),
            "theta_log": jnp.log(self.max_phase * angle),
            "gamma_log": 0.5 * jnp.log1p(-r_squared),
        } | ({"b_y": self.bias_init(bias_key, (size,), w_x.dtype)} if self.bias else {})

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> LRUState:
        return LRUState(*(jnp.zeros((*batch_shape, self.hidden_size)) for _ in range(2)))

    @checked
    def step(self, params: Params, state: LRUState, x: Array) -> tuple[LRUState, Array]:
        u_re, u_im, skip = jnp.split(self.product(x, params["w_x"]), 3, -1)
        p, gamma = _times(self.eigenvalues(params), state), along_rows(jnp.exp(params["gamma_log"]), u_re)
        s = LRUState(p.re + gamma * u_re, p.im + gamma * u_im)
        return s, self.add_bias(join(*s) @ params["w_y"] + skip, params, "b_y")

    def gradient_after(self, d_state: LRUState, dy: Array) -> tuple[LRUState, Array]:
        return d_state, dy

    def backward(
        self, params: Params, state: LRUState, x: Array, after: LRUState, d: tuple[LRUState, Array]
    ) -> Gradients:
        """e is the whole gradient at s', and p = lambda s."""
        (ds, dy), (l_re, l_im) = d, self.eigenvalues(params)
        d_read, dw_y = self.product_backward(join(*after), params["w_y"], dy)
        assert d_read is not None
        e = LRUState(*map(jnp.add, ds, jnp.split(d_read, 2, -1), strict=True))
        p, gamma = _times((l_re, l_im), state), along_rows(jnp.exp(params["gamma_log"]), dy)
        dx, dw_x = self.product_backward(x, params["w_x"], join(gamma * e.re, gamma * e.im, dy))
        d_params = {
            "w_x": dw_x,
            "w_y": dw_y,
            "nu_log": -jnp.exp(params["nu_log"]) * sum_rows(e.re * p.re + e.im * p.im),
            "theta_log": jnp.exp(params["theta_log"]) * sum_rows(e.im * p.re - e.re * p.im),
            "gamma_log": sum_rows(e.re * (after.re - p.re) + e.im * (after.im - p.im)),
        }
        return d_params | self.bias_backward(b_y=dy), _times((l_re, -l_im), e), dx

    def eigenvalues(self, params: Params) -> tuple[Array, Array]:
        """The real and imaginary parts of lambda, each [H].

        Args:
            params: its parameters, as from `init`.
        """
        radius, angle = jnp.exp(-jnp.exp(params["nu_log"])), jnp.exp(params["theta_log"])
        return radius * jnp.cos(angle), radius * jnp.sin(angle)

    def recurrent_matrix(self, params: Params) -> Array:
        """The matrix that takes [re, im] to the next step's."""
        l_re, l_im = map(jnp.diag, self.eigenvalues(params))
        return jnp.block([[l_re, l_im], [-l_im, l_re]])


def _times(factor: tuple[Array, Array], s: LRUState) -> LRUState:
    """A complex product."""
    re, im = (along_rows(part, s.re) for part in factor)
    return LRUState(re * s.re - im * s.im, im * s.re + re * s.im)
