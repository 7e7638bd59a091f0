"""The array operations that cells are written in."""

from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from rnn_jax.trees import Tree, is_float

Params: TypeAlias = dict[str, Array]


def sigmoid(z: Array) -> Array:
    """As one tanh, which is faster on a CPU than an exponential and a division."""
    return 0.5 * jnp.tanh(0.5 * z) + 0.5


def along_rows(vector: Any, like: Array) -> Array:
    return jnp.broadcast_to(vector, like.shape)


def take_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, with NaN for an id out of range: indexing would silently take another row."""
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


class Ops:
    """The operations whose layout a cell leaves to its caller. These are the plain ones; the engine has tuned ones."""

    def __init__(self, cell: Any, params: Params) -> None:
        self.cell, self.params = cell, params

    def project(self, x: Array) -> Array:
        """u = x W_x. An integer stands for its one-hot vector."""
        if is_float(x):
            return self.matmul(self.cell.operand(x), self.params["w_x"])
        return take_rows(self.params["w_x"], x)

    def dot(self, v: Array, name: str) -> Array:
        """v W, for a recurrent matrix."""
        return self.matmul(self.cell.operand(v), self.params[name])

    def dot_transposed(self, delta: Array, name: str) -> Array:
        """delta W^T: the transpose of `dot`."""
        return self.cell.operand_transposed(self.matmul(delta, self.params[name].T))

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def once(self, values: Tree) -> Tree:
        """Mark values that are used several times and should be computed once."""
        return values

    def beside(self, value: Array, spent: Array) -> tuple[Array, Array]:
        """`value`, and the columns of `spent` after as many as `value` has. Those first columns may be reused."""
        return self.once((value, spent[..., value.shape[-1] :]))

    def join(self, *parts: Array) -> Array:
        return jnp.concatenate(self.once(parts), axis=-1)
