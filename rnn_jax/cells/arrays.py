"""Small array operations that cells and layers share."""

import math

import jax.numpy as jnp
from jax import Array

type Params = dict[str, Array]


def along_rows(vector: Array, like: Array) -> Array:
    return jnp.broadcast_to(vector, like.shape)


def as_rows(v: Array) -> Array:
    """[*batch, n] -> [rows, n]"""
    return v.reshape(math.prod(v.shape[:-1]), v.shape[-1])


def sum_rows(v: Array) -> Array:
    return as_rows(v).sum(0)


def join(*parts: Array) -> Array:
    return jnp.concatenate(parts, axis=-1)


def take_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, with NaN for an id out of range: indexing would silently take another row."""
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


def take_rows_backward(table: Array, ids: Array, d_rows: Array) -> Array:
    """dL/d(table): each row collects from all that took it."""
    return jnp.zeros_like(table).at[ids].add(d_rows, mode="drop", wrap_negative_indices=False)
