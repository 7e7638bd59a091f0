"""Experiments on a model: its loss with the inputs shuffled, with the state cut, and with other weights.

One compiled program serves them all. Each is run when a rule first asks for it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from rnn_jax import trees
from rnn_jax.backend import compiled_by_content
from rnn_jax.bptt.options import UnrollOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import run
from rnn_jax.diagnostics.capture import Value, checked_call
from rnn_jax.diagnostics.nested import has_rows
from rnn_jax.jaxprs import aval_of, equations
from rnn_jax.trees import Tree
from rnn_jax.watching import watched_by

MIN_ROWS = 4  # with fewer, the steps are shuffled
FIRST_SHUFFLES, MORE_SHUFFLES = (0.37, 0.71), (0.02, 0.13, 0.24, 0.5, 0.6, 0.82, 0.91, 0.98)  # shares of the rows


class Trials:
    def __init__(self, value_of: Value, weights: Tree, batch: Tree) -> None:
        def meddled(weights: Tree, batch: Tree, share: Array, cut: Array) -> Array:
            with watched_by(_Meddler(share, cut)):
                return value_of(weights, batch)

        self._value_of, self._weights, self._batch = value_of, weights, batch
        self.has_one_array = len(jax.tree.leaves(batch)) <= 1
        self._program = compiled_by_content(meddled, quickly=True)

    def _loss(self, weights: Tree = None, share: float = -1.0, cut: bool = False) -> float:
        weights = self._weights if weights is None else weights
        return float(self._program(weights, self._batch, np.float32(share), np.bool_(cut)))

    @functools.cached_property
    def untouched(self) -> float:
        """From the same program as the others, so that rounding is alike."""
        return self._loss()

    @functools.cached_property
    def shuffled(self) -> np.ndarray:
        """The losses when each `unroll` reads other rows' inputs. There are more where the answer is in doubt."""
        losses = [self._loss(share=share) for share in FIRST_SHUFFLES]
        if not min(losses) > self.untouched + abs(self.untouched):
            losses += [self._loss(share=share) for share in MORE_SHUFFLES]
        return np.array(losses)

    @functools.cached_property
    def cut(self) -> float:
        """The loss when the state restarts at every step."""
        return self._loss(cut=True)

    def after(self, gradients: Tree, update: Callable[[np.ndarray], np.ndarray]) -> float:
        """The loss once each weight has moved by -update(its gradient)."""
        return self._loss(jax.tree.map(lambda w, g: (w - update(np.conj(g))).astype(w.dtype), self._weights, gradients))

    def outer_difference(self, rows: int) -> tuple[tuple[int, ...], ...] | None:
        """The shapes in a subtraction that pairs every row with every other, if the loss has one."""
        for eqn in equations(jax.make_jaxpr(self._value_of)(self._weights, self._batch).jaxpr):
            if eqn.primitive.name == "sub" and trees.is_inexact(eqn.outvars[0].aval):
                a, b = (aval_of(v).shape for v in eqn.invars)
                if {(rows, 1), (1, rows)} <= set(zip(a, b, strict=False)) and rows > 1:
                    return a, b, aval_of(eqn.outvars[0]).shape
        return None


class _Meddler:
    """With a `share` of 0 or more, each row reads the inputs of the one that lies that share of the batch away."""

    def __init__(self, share: Array, cut: Array) -> None:
        self.share, self.cut = share, cut

    def unrolled(self, layer: Layer, params: Tree, xs: Tree, options: UnrollOptions) -> tuple[Tree, Tree]:
        with watched_by(None):
            xs, arrays, leading = checked_call(layer, xs, options)
            valid = jnp.ones(leading, bool) if arrays["mask"] is None else arrays["mask"]
            state, reset = None, arrays["reset"]
            if has_rows(layer):
                state, cut = arrays["state"], jnp.full(leading, self.cut)
                reset = cut if reset is None else cut | reset
            xs, state = _shuffled(*jax.lax.stop_gradient((xs, state, valid, self.share)))
            changed: UnrollOptions = {"reset": reset, "state": arrays["state"] if state is None else state}
            return run(layer, params, xs, **options | changed)[:2]

    def scored(self, losses: Array, *_: object) -> Array:
        return losses


def _shuffled(xs: Tree, state: Tree, valid: Array, share: Array) -> tuple[Tree, Tree]:
    if valid[0].size >= MIN_ROWS:
        return _across_rows(xs, state, valid, share)

    @custom_vmap
    def along_time(xs: Tree, state: Tree, valid: Array, share: Array) -> tuple[Tree, Tree]:
        return _swap(_rotated(_swap(xs, valid.ndim), jnp.moveaxis(valid, 0, -1), share), valid.ndim, back=True), state

    @along_time.def_vmap
    def across_the_map(size: int, mapped: Tree, xs: Tree, state: Tree, valid: Array, share: Array) -> tuple[Tree, Tree]:
        """The user's `vmap` holds the rows."""
        whole = jax.tree.map(
            lambda v, m: v if m else jnp.broadcast_to(v, (size, *v.shape)), [xs, state, valid], mapped[:3]
        )
        if size >= MIN_ROWS and any(jax.tree.leaves(mapped[0])):
            xs, state = _across_rows(_swap(whole[0], 2), whole[1], _swap(whole[2], 2), share)
            results = _swap(xs, 2), state
        else:
            results = jax.vmap(along_time.fun, (0, 0, 0, None))(*whole, share)
        return results, jax.tree.map(lambda _: True, results)

    return along_time(xs, state, valid, share)


def _swap(tree: Tree, axes: int, back: bool = False) -> Tree:
    """The first axis becomes the last of the first `axes`."""
    return jax.tree.map(lambda v: jnp.moveaxis(v, *(0, axes - 1)[:: -1 if back else 1]), tree)


def _across_rows(xs: Tree, state: Tree, valid: Array, share: Array) -> tuple[Tree, Tree]:
    def rotated(tree: Tree, valid: Array, outer: int) -> Tree:
        flat = jax.tree.map(lambda v: v.reshape(*v.shape[:outer], -1, *v.shape[valid.ndim :]), tree)
        moved = _rotated(flat, valid.reshape(*valid.shape[:outer], -1), share)
        return jax.tree.map(lambda v, old: v.reshape(old.shape), moved, tree)

    return rotated(xs, valid, 1), rotated(state, valid.any(0), 0)


def _rotated(tree: Tree, valid: Array, share: Array) -> Tree:
    """Along the last axis of `valid`, and among the valid places alone, so that no padding is read."""
    axis, rank, count = valid.ndim - 1, jnp.cumsum(valid, -1) - 1, valid.sum(-1, keepdims=True)
    shift = jnp.where(share < 0, 0, 1 + (share * (count - 1).astype(share.dtype)).astype(rank.dtype))
    source = jnp.take_along_axis(jnp.argsort(~valid, -1), (rank + shift) % jnp.maximum(count, 1), -1)
    return jax.tree.map(lambda v: jnp.take_along_axis(v, trees.align(source, v), axis), tree)
