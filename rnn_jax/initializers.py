"""Initialisers with the signature of `jax.nn.initializers`: `(key, shape, dtype) -> array`.

A cell calls one for each gate, with the shape `(inputs, hidden)` or `(hidden,)`. They compare by value, so two cells
that are built alike share their compiled code.
"""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.typing import DTypeLike

from rnn_jax.errors import require_range
from rnn_jax.trees import Values

__all__ = ["Chrono", "Constant", "Gaussian", "He", "Identity", "LabelPrior", "Orthogonal", "SpectralRadius", "Uniform"]

type Shape = tuple[int, ...]
type Initializer = Callable[[Array, Shape, DTypeLike], Array]


class _Base(abc.ABC):
    @abc.abstractmethod
    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        """An array of this shape and type.

        Args:
            key: a JAX random key.
            shape: `(inputs, hidden)` for a matrix, or `(hidden,)` for a bias.
            dtype: a real type.
        """


@dataclass(frozen=True)
class Constant(_Base):
    """The same number everywhere.

    Args:
        value: that number.
    """

    value: float = 0.0

    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        return jnp.full(shape, self.value, dtype)


@dataclass(frozen=True)
class Uniform(_Base):
    """Uniform entries around 0.

    Args:
        bound: their largest magnitude; by default 1/sqrt(H), as in PyTorch.
    """

    bound: float | None = None

    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        bound = 1 / math.sqrt(shape[-1]) if self.bound is None else self.bound
        return jax.random.uniform(key, shape, dtype, -bound, bound)


@dataclass(frozen=True)
class Gaussian(_Base):
    """Normal entries. As a recurrent matrix its spectral radius is about std * sqrt(H).

    Args:
        std: their standard deviation.
    """

    std: float = 0.1

    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        return self.std * jax.random.normal(key, shape, dtype)


@dataclass(frozen=True)
class He(_Base):
    """Gaussian with variance 2 / inputs."""

    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        return Gaussian(math.sqrt(2 / shape[0]))(key, shape, dtype)


@dataclass(frozen=True)
class Identity(_Base):
    """Ones on the diagonal.

    Args:
        scale: multiplies the matrix.
    """

    scale: float = 1.0

    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        rows, columns = shape
        return self.scale * jnp.eye(rows, columns, dtype=dtype)


@dataclass(frozen=True)
class Orthogonal(_Base):
    """A random orthogonal matrix.

    Args:
        scale: multiplies it.
    """

    scale: float = 1.0

    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        # One at a time under `vmap`: batched QR factorisations can deadlock XLA's thread pool on a small CPU.
        return self.scale * sequential_vmap(lambda k: jax.nn.initializers.orthogonal()(k, shape, dtype))(key)


@dataclass(frozen=True)
class SpectralRadius(_Base):
    """A square Gaussian matrix, scaled to a spectral radius.

    Args:
        radius: the magnitude of its largest eigenvalue.
    """

    radius: float = 1.0

    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"only a square matrix has a spectral radius, got shape {shape}")
        matrix = jax.random.normal(key, shape, dtype)
        return matrix * (self.radius / spectral_radius(matrix))


@dataclass(frozen=True)
class Chrono(_Base):
    """Biases log U(1, span - 1), which spread a gate's time scales (Tallec and Ollivier, 2018).

    Args:
        span: the longest, in steps.
    """

    span: int

    def __post_init__(self) -> None:
        require_range("the chrono span", self.span, 2)

    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        return jnp.log(jax.random.uniform(key, shape, dtype, 1, self.span - 1))


class LabelPrior(_Base):
    """An output bias under which the untrained model predicts the labels' frequencies.

    Args:
        counts: how often each label occurs, [classes]. Each is raised by one.
    """

    def __init__(self, counts: Values) -> None:
        smoothed = np.asarray(counts, np.float64) + 1
        self.log_prior = np.log(smoothed / smoothed.sum())

    def __call__(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        if self.log_prior.shape != shape:
            raise ValueError(f"expected one count for each of {shape[-1]} labels, got shape {self.log_prior.shape}")
        return jnp.asarray(self.log_prior, dtype)


@jax.jit
def spectral_radius(matrix: Array) -> Array:
    """The largest magnitude of an eigenvalue, by Gelfand's formula: |A^n|^(1/n) with n = 2^24.

    It needs only products, so it runs on every backend, which `eigvals` does not.
    """

    def square(power: Array, _: None) -> tuple[Array, Array]:
        size = jnp.abs(power).max()
        unit = power / jnp.where(size > 0, size, 1)
        return jnp.matmul(unit, unit, precision="highest"), jnp.log(size)

    _, log_sizes = jax.lax.scan(square, matrix, length=25)
    return jnp.exp(jnp.sum(log_sizes * 0.5 ** jnp.arange(25, dtype=matrix.dtype)))
