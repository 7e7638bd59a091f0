"""What a loss function did, as `capture` saw it: its `unroll` calls and its losses."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.protocols import Layer
from rnn_jax.trees import Tree

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unrolled:
    params: Tree
    xs: Tree
    arrays: dict[str, Tree]  # state, mask, reset and restart
    ys: Tree
    dys: Tree  # dL/dys; where the loss reads only the final state, as if that were the last output
    reads_state: Array | np.bool | None  # whether the loss reads the final state
    layer: Layer = field(metadata=_STATIC)
    truncate: int | None = field(metadata=_STATIC)
    leading: tuple[int, ...] = field(metadata=_STATIC)  # (time, *batch)

    @property
    def length(self) -> int:
        return self.leading[0]

    @property
    def rows(self) -> int:
        return math.prod(self.leading[1:])

    @property
    def valid(self) -> np.ndarray:
        """[time, rows]"""
        mask = self.arrays["mask"]
        return np.ones((self.length, self.rows), bool) if mask is None else np.reshape(mask, (self.length, self.rows))

    @property
    def read(self) -> np.ndarray:
        """[time, rows]: the outputs that the loss's gradient reaches."""
        return self.table(self.dys).any(-1)

    def table(self, sequences: Tree) -> np.ndarray:
        """[time, rows, n], with all the leaves side by side."""
        shape = (self.length, self.rows)
        leaves = [np.reshape(v, (*shape, math.prod(v.shape[len(self.leading) :]))) for v in jax.tree.leaves(sequences)]
        return np.concatenate(leaves, -1) if leaves else np.zeros((*shape, 0))

    def with_gradient(self, gradient: Tree) -> Unrolled:
        """A built-in cell's output is its h, so a gradient at the top cell's final h is one at the last output."""
        d_state, dys = gradient
        dys = jax.tree.map(lambda d, y: d if trees.is_inexact(y) else jnp.zeros_like(y), dys, self.ys)
        is_plain_tuple = type(d_state) is tuple and len(d_state) > 0
        top = d_state[-1] if is_plain_tuple else d_state
        dh = top if isinstance(top, jax.Array) and trees.is_inexact(top) else getattr(top, "h", None)
        if dh is not None and isinstance(dys, jax.Array) and (dys.shape[1:], dys.dtype) == (dh.shape, dh.dtype):
            valid = jnp.ones(len(dys), bool) if self.arrays["mask"] is None else self.arrays["mask"]
            dys += trees.keep(trees.outermost(valid, last=True), jnp.broadcast_to(dh, dys.shape))
        reads_state = jnp.array([False, *((d != 0).any() for d in trees.inexact_leaves(d_state))]).any()
        return dataclasses.replace(self, dys=dys, reads_state=reads_state)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scored:
    losses: Array  # one for each target
    weights: Tree  # dL/dlosses
    predictions: Array | None  # None for labels
    targets: Array
    mask: Array | None
    got_probabilities: Array | bool  # in place of logits
    classes: int | None = field(metadata=_STATIC)

    def with_gradient(self, gradient: Array) -> Scored:
        return dataclasses.replace(self, weights=gradient)

    def by_row(self, values: Array | np.ndarray, rows: int) -> np.ndarray | None:
        """Values shaped like the targets, as [steps, rows, n]. None if no axis holds the rows."""
        shape = self.targets.shape
        if rows == 1 and shape[1:2] != (1,):
            return np.reshape(values, (*shape[:1], 1, -1)) if shape else None
        for start in (1, 0):
            if rows in np.cumprod(shape[start:]):
                return np.reshape(values, (math.prod(shape[:start]), rows, -1))
        return None


class Captured(NamedTuple):
    loss: Array
    gradients: Tree
    unrolled: list[Unrolled]
    scored: list[Scored]
    unreached: int = 0  # calls inside a transformation, of which nothing could be seen

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(np.asarray(v)).all() for v in trees.inexact_leaves((self.loss, self.gradients)))
