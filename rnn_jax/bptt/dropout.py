"""Dropout masks. They are drawn before a scan and enter it as data, so recomputation sees the same ones."""

import jax
from jax import Array
from jax.typing import DTypeLike

from rnn_jax.cells.arrays import Params
from rnn_jax.cells.base import BuiltInCell
from rnn_jax.trees import Tree, is_inexact


def dropout_mask(key: Array, rate: float, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return jax.random.bernoulli(key, 1 - rate, shape).astype(dtype) / (1 - rate)


def dropout(key: Array | None, rate: float, v: Array) -> Array:
    """Drop entries of `v` independently. Without a key nothing is dropped."""
    return v if key is None or not rate else v * dropout_mask(key, rate, v.shape, v.dtype)


def cell_dropout(
    cell: BuiltInCell, key: Array, params: Params, xs: Array, state: Tree
) -> tuple[Params, Array, Array | None]:
    """The parameters and inputs after dropout, and the mask for h where it enters a product."""
    rates = cell.dropout
    input_key, recurrent_key, *weight_keys = jax.random.split(key, 2 + len(cell.recurrent_names))
    if rates.input:
        if not is_inexact(xs):
            raise TypeError(f"input dropout needs floating inputs, got {xs.dtype}: put an Embedding before the cell")
        xs = xs * dropout_mask(input_key, rates.input, (1, *xs.shape[1:]), xs.dtype)
    keys = dict(zip(cell.recurrent_names, weight_keys, strict=True))
    params = {name: dropout(keys.get(name), rates.weight, value) for name, value in params.items()}
    recurs = rates.recurrent and cell.recurrent_names
    return params, xs, dropout_mask(recurrent_key, rates.recurrent, state.h.shape, state.h.dtype) if recurs else None


def split_key(key: Array | None, count: int) -> list[Array | None]:
    """`count` keys, or as many Nones when dropout is off."""
    return [None] * count if key is None else list(jax.random.split(key, count))
