"""The matrix products of a built-in cell: their precision, dropout, grouping and layout."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnn_jax import backend
from rnn_jax.bptt import tuning
from rnn_jax.cells.base import SplitCell, Terms
from rnn_jax.cells.ops import Ops, Params
from rnn_jax.trees import Tree, is_float

# Without a barrier XLA folds a transpose or a concatenation into what reads it, where it is several times as slow.
barrier = lax.optimization_barrier


def as_matrix(v: Array) -> Array:
    return v.reshape(math.prod(v.shape[:-1]), v.shape[-1])


class PlainOps(Ops):
    """Adds recurrent dropout and the products' precision. Sums keep the parameters' dtype."""

    def __init__(self, cell: SplitCell, params: Params, noise: Array | None, product_dtype: Any) -> None:
        super().__init__(cell, params)
        self.noise, self.dtype = noise, params["w_x"].dtype
        self.product_dtype = product_dtype or self.dtype

    def drop(self, v: Array) -> Array:
        return v if self.noise is None else v * jnp.broadcast_to(self.noise, v.shape)

    def dot(self, v: Array, name: str) -> Array:
        return super().dot(self.drop(v), name)

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a.astype(self.product_dtype), b.astype(self.product_dtype), preferred_element_type=self.dtype)


class TunedOps(PlainOps):
    """The manual path's products. Each matrix is laid out once, outside the loops, as its product reads it."""

    def __init__(self, cell: SplitCell, params: Params, noise: Array | None, product_dtype: Any, saving: bool) -> None:
        super().__init__(cell, params, noise, product_dtype)
        self.saving = saving
        names = [name for name in ("w_x", *cell.recurrent_names) if name in params]
        self.matrices = {name: params[name].astype(self.product_dtype) for name in names}
        self.transposes = {name: barrier(matrix.T) for name, matrix in self.matrices.items()}

    def once(self, values: Tree) -> Tree:
        return jax.tree.map(barrier, values) if backend.on_cpu() else values

    def beside(self, value: Array, spent: Array) -> tuple[Array, Array]:
        if self.saving or not backend.on_cpu():
            return super().beside(value, spent)
        # When nothing is saved, only a write in place keeps XLA from chaining several tanh in one slow kernel.
        size = value.shape[-1]
        both = barrier(lax.dynamic_update_slice_in_dim(spent, value, 0, spent.ndim - 1))
        return both[..., :size], both[..., size:]

    def matmul(self, a: Array, b: Array) -> Array:
        return super().matmul(as_matrix(a), b).reshape(*a.shape[:-1], b.shape[-1])

    def dot(self, v: Array, name: str) -> Array:
        return self.matmul(self.cell.operand(self.drop(v)), self.matrices[name])

    def dot_transposed(self, delta: Array, name: str) -> Array:
        product = self.matmul(delta, self.transposes[name])
        return self.drop(self.cell.operand_transposed(product))

    def project_transposed(self, du: Array) -> Array:
        return self.cell.operand_transposed(self.matmul(du, self.transposes["w_x"]))

    def weight_gradients(self, terms: Terms) -> Params:
        """left^T delta for each parameter. Terms that share their delta become one product."""
        groups: dict[int, list[str]] = {}
        gradients = {}
        for name, (left, delta) in terms.items():
            if left is not None and not is_float(left) and len(self.params[name]) > tuning.MAX_ONE_HOT:
                gradients[name] = jax.ops.segment_sum(as_matrix(delta), left.reshape(-1), len(self.params[name]))
            elif name in self.params:
                groups.setdefault(id(delta), []).append(name)
        for names in groups.values():
            delta = as_matrix(terms[names[0]][1])
            lefts = [self._left(name, terms[name][0], len(delta)).astype(self.product_dtype) for name in names]
            product = self.matmul(self.once(self.join(*lefts).T), delta)
            blocks = lax.split(product, [left.shape[1] for left in lefts])
            for name, block in zip(names, blocks, strict=True):
                shape = self.params[name].shape
                gradients[name] = block[:, -shape[-1] :].reshape(shape)
        return gradients

    def _left(self, name: str, left: Array | None, rows: int) -> Array:
        if left is None:
            return jnp.ones((rows, 1), self.dtype)
        if not is_float(left):
            return jax.nn.one_hot(left.reshape(-1), len(self.params[name]), dtype=self.dtype)
        return as_matrix(self.cell.operand(left if name == "w_x" else self.drop(left)))
