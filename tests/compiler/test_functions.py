"""The machine code's elementary functions against float64, over the whole range of float32."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guarded import needs_native
from jax import lax
from scipy import special

import rnn_jax as rnn

pytestmark = needs_native
TINY, LARGEST = np.finfo(np.float32).tiny, np.finfo(np.float32).max
SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, 2.5, -3, np.inf, -np.inf, np.nan, LARGEST, -LARGEST, TINY, -TINY])
# Each function, its float64 oracle, and the error allowed in units of 2^-23 of the result.
FUNCTIONS = {
    "exp": (lax.exp, np.exp, 2),
    "exp2": (lax.exp2, np.exp2, 3),
    "expm1": (lax.expm1, np.expm1, 3),
    "log": (lax.log, np.log, 3),
    "log2": (jnp.log2, np.log2, 3),
    # Past 8, JAX's formula for it has terms that are too small for a float.
    "erf's slope": (
        lambda x: jnp.vectorize(jax.grad(lax.erf))(x.clip(-8, 8)),
        lambda x: 2 / np.pi**0.5 * np.exp(-(x.clip(-8, 8) ** 2)),
        6,
    ),
    "log1p": (lax.log1p, np.log1p, 3),
    "logistic": (lax.logistic, special.expit, 4),
    "tanh": (lax.tanh, np.tanh, 4),
    "erf": (lax.erf, special.erf, 3),
    "erfc": (lax.erfc, special.erfc, 6),
    "sin": (lax.sin, np.sin, 3),
    "cos": (lax.cos, np.cos, 3),
    "sqrt": (lax.sqrt, np.sqrt, 1),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    "atan": (lax.atan, np.arctan, 2),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(x, 0), 4),
}


@dataclass(frozen=True)
class Applying:
    function: object

    def initial_state(self, batch_shape):
        return jnp.zeros(batch_shape)

    def step(self, params, state, x):
        return state, self.function(*x)


def natively(function, *arrays):
    xs = tuple(v[None, None] for v in arrays)
    ys = rnn.unroll(Applying(function), {}, xs, state=jnp.zeros(1), loop="native")[1]
    return jax.tree.map(lambda y: np.asarray(y)[0, 0], ys)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_relative_error(name):
    function, oracle, allowed = FUNCTIONS[name]
    rng = np.random.default_rng(0)
    any_float = rng.integers(0, 1 << 32, 1_000_000).astype(np.uint32).view(np.float32)
    x = np.concatenate(
        [any_float, np.float32(rng.uniform(-130, 130, 300_000)), np.float32(rng.normal(size=300_000) * 3)]
    )
    with np.errstate(all="ignore"):
        x = np.concatenate([SPECIAL, x[np.abs(x) >= TINY]])
        found, exact = natively(function, x), oracle(np.float64(x))
        ordinary = np.isfinite(np.float32(exact))
        np.testing.assert_array_equal(found[~ordinary], np.float32(exact[~ordinary]))
        # What is too small for a normal float is 0, as in XLA.
        error = np.abs(found - exact) / np.abs(exact) * 2**23
        error = np.where((np.abs(exact) < 1.01 * TINY) & (np.abs(found) < 1.02 * TINY), 0, error)[ordinary]
    assert error.max() <= allowed, x[ordinary][error.argmax()]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_special_values_travel_as_in_xla(dtype):
    values = SPECIAL if dtype is np.float32 else np.int32([0, 1, -1, 7, -7, 2, 2**31 - 1, -(2**31)])
    a, b = (v.ravel() for v in np.meshgrid(values, values))

    def operations(a, b):
        binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.ge]
        unary = [lax.neg, lax.abs, lax.sign, jax.nn.relu, lambda v: lax.clamp(b, v, b + 1)]
        unary += [lambda v, kind=kind: v.astype(kind) for kind in (bool, np.int32, np.float32)]
        if dtype is np.float32:
            unary += [lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite, lambda v: v**3, lambda v: v**-2]
            unary += [lambda v: v.astype(jnp.bfloat16), jnp.signbit, lambda v: jnp.copysign(v, b)]
        else:
            binary += [lax.shift_right_arithmetic]
        return [f(a, b) for f in binary] + [f(a) for f in unary]

    for k, (found, expected) in enumerate(zip(natively(operations, a, b), jax.jit(operations)(a, b), strict=True)):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(np.float64(found), np.float64(expected), 1e-6, err_msg=f"operation {k}")


def test_every_activation_runs_natively_there_and_back():
    """A release of JAX may spell one, or its derivative, with other primitives."""
    names = "relu relu6 sigmoid softplus soft_sign silu log_sigmoid leaky_relu hard_silu hard_tanh elu celu selu mish"
    functions = [getattr(jax.nn, name) for name in names.split()] + [jax.nn.gelu, lambda v: jax.nn.gelu(v, False)]
    cell = Applying(lambda v: sum(function(v) for function in [*functions, lax.erf, jnp.log2, jnp.abs]))
    assert rnn.explain(cell, {}, (np.ones((3, 1, 4), np.float32),), state=jnp.zeros(1)).loop == "native"
