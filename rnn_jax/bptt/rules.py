"""How the reverse scan gets one step's derivative: by hand for a built-in cell, from `jax.vjp` for any other."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.products import TunedOps
from rnn_jax.bptt.protocols import Cell, Method
from rnn_jax.bptt.sequence import Rows, Steps
from rnn_jax.bptt.single_kernel import single_kernel_scan
from rnn_jax.cells.base import SplitCell
from rnn_jax.trees import Tree


def dense(cotangents: Tree, values: Tree) -> Tree:
    """Stand a float zero in for the empty cotangent of each integer leaf, so that arithmetic works on the tree."""
    return jax.tree.map(lambda d, v: d if trees.is_float(v) else jnp.zeros_like(v, float), cotangents, values)


def as_cotangent(gradients: Tree, values: Tree) -> Tree:
    """Undo `dense`."""
    return jax.tree.map(
        lambda d, v: d if trees.is_float(v) else np.zeros(jnp.shape(v), jax.dtypes.float0), gradients, values
    )


class SplitRule:
    """A built-in cell's own forward and backward parts. No autodiff is involved."""

    def __init__(
        self, cell: SplitCell, params: Tree, rows: Rows, method: Method, single_kernel: bool, saving: bool
    ) -> None:
        self.cell, self.params = cell, params
        self.ops = TunedOps(cell, params, rows.noise, method.product_dtype, saving)
        self.loop: Callable = single_kernel_scan if single_kernel else method.scan

    def project(self, xs: Array) -> Array:
        return self.ops.project(xs)

    def forward(self, entering: Any, u: Array, mask: Array | None) -> tuple[Tree, Tree, Tree]:
        state, saved = self.cell.forward(self.params, entering, u, self.ops)
        state = trees.select(mask, state, entering)
        return state, state.h, saved

    def recall(self, saved: Tree, border: Any, restart: Any, chunk: Steps, hs: Array) -> Tree:
        """Each step's h and previous h come from the outputs, so they are never saved twice."""
        h_prev = jnp.concatenate([border.h[None], hs[:-1]])
        if chunk.timeline.reset is not None:
            h_prev = trees.select(chunk.timeline.reset, jnp.broadcast_to(restart.h, hs.shape), h_prev)
        return self.ops.once(h_prev), hs, saved

    def zero_gradients(self) -> Tree:
        return trees.zeros_like(self.params)

    def backward(self, saved: Tree, d_state: Any, dy: Array, d_params: Tree) -> tuple[Tree, Tree, Tree]:
        h_prev, h, own = saved
        d_state = d_state._replace(h=d_state.h + dy)
        return *self.cell.backward(self.params, h_prev, h, own, d_state, self.ops), d_params

    def gradients(self, xs: Array, saved: Tree, deltas: Tree, d_params: Tree) -> tuple[Tree, Array | None]:
        h_prev, _, own = saved
        terms = {"w_x": (xs, deltas["u"])} | self.cell.gradient_terms(h_prev, own, deltas)
        dxs = self.ops.project_transposed(deltas["u"]) if trees.is_float(xs) else None
        return trees.add(d_params, self.ops.weight_gradients(terms)), dxs


class VjpRule:
    """Any cell with a `step`. Only the state is saved, and each step is recomputed going back."""

    def __init__(self, cell: Cell, params: Tree, method: Method) -> None:
        self.cell, self.params, self.loop = cell, params, method.scan

    def project(self, xs: Tree) -> Tree:
        return xs

    def forward(self, entering: Tree, x: Tree, mask: Array | None) -> tuple[Tree, Tree, Tree]:
        state, y = self.cell.step(self.params, entering, x)
        return trees.select(mask, state, entering), y, entering

    def recall(self, saved: Tree, border: Tree, restart: Tree, chunk: Steps, ys: Tree) -> Tree:
        return saved, chunk.xs

    def zero_gradients(self) -> Tree:
        return dense(trees.zeros_like(self.params), self.params)

    def backward(self, saved: Tree, d_state: Tree, dy: Tree, d_params: Tree) -> tuple[Tree, Tree, Tree]:
        outputs, pull_back = jax.vjp(lambda *args: tuple(self.cell.step(*args)), self.params, *saved)
        d_step, d_entering, dx = dense(pull_back(as_cotangent((d_state, dy), outputs)), (self.params, *saved))
        return d_entering, dx, trees.add(d_params, d_step)

    def gradients(self, xs: Tree, saved: Tree, dxs: Tree, d_params: Tree) -> tuple[Tree, Tree]:
        return d_params, dxs


Rule: TypeAlias = SplitRule | VjpRule


def rule_for(cell: Cell, params: Tree, rows: Rows, method: Method, single_kernel: bool, saving: bool) -> Rule:
    return (
        SplitRule(cell, params, rows, method, single_kernel, saving)
        if isinstance(cell, SplitCell)
        else VjpRule(cell, params, method)
    )
