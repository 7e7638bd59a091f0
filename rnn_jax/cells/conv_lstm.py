"""An LSTM over images (Shi et al., 2015)."""

import itertools
from dataclasses import KW_ONLY, dataclass

import jax.numpy as jnp
from jax import Array

from rnn_jax.cells.arrays import Params
from rnn_jax.cells.lstm import LSTM


@dataclass(frozen=True)
class ConvLSTM(LSTM):
    """An LSTM whose products are zero-padded convolutions. Inputs are [*batch, height, width, channels].

    A convolution is a product with each pixel's patch, so the equations are the LSTM's. A matrix's rows run over the
    kernel's rows, then its columns, then the channels: `w_x.reshape(k, k, channels, -1)` is the kernel.

    Args:
        kernel_size: the side of the kernel, an odd number.
        shape: the images' `(height, width)`.
    """

    kernel_size: int = 3
    _: KW_ONLY
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shape", tuple(self.shape))
        if self.kernel_size < 1 or self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd and positive, got {self.kernel_size}")
        if len(self.shape) != 2 or min(self.shape) < 1:
            raise ValueError(f"shape must be (height, width), got {self.shape}")

    def input_shape(self, input_size: int) -> tuple[int, ...]:
        return (*self.shape, input_size)

    def product(self, v: Array, w: Array) -> Array:
        return self._patches(v) @ w

    def product_backward(self, v: Array, w: Array, dz: Array) -> tuple[Array, Array]:
        d_patches, dw = super().product_backward(self._patches(v), w, dz)
        assert d_patches is not None
        return self._patches_backward(d_patches), dw

    def _patches(self, v: Array) -> Array:
        padded = self._padded(v)
        return jnp.concatenate([self._window(padded, row, column) for row, column in self._offsets()], axis=-1)

    def _patches_backward(self, d: Array) -> Array:
        """Each pixel collects from every patch that held it."""
        padded, last = self._padded(d), self.kernel_size - 1
        size = d.shape[-1] // self.kernel_size**2
        parts = [
            self._window(padded[..., k * size : (k + 1) * size], last - row, last - column)
            for k, (row, column) in enumerate(self._offsets())
        ]
        return sum(parts[1:], parts[0])

    def recurrent_matrix(self, params: Params) -> None:
        return None

    def _operand_size(self, size: int) -> int:
        return size * self.kernel_size**2

    def _offsets(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(self.kernel_size), range(self.kernel_size)))

    def _padded(self, v: Array) -> Array:
        reach = self.kernel_size // 2
        return jnp.pad(v, [(0, 0)] * (v.ndim - 3) + [(reach, reach)] * 2 + [(0, 0)])

    def _window(self, padded: Array, row: int, column: int) -> Array:
        return padded[..., row : row + self.shape[0], column : column + self.shape[1], :]
