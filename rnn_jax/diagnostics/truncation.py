"""What a truncated gradient loses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnn_jax import trees
from rnn_jax.bptt.options import UnrollOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.sequence import cuts
from rnn_jax.bptt.unroll import run
from rnn_jax.diagnostics.flow import measure_compiled
from rnn_jax.trees import Tree

GOOD_COSINE = 0.95
GOOD_NORM_RATIO = 0.8  # and its inverse


class TruncationCost(NamedTuple):
    windows: Array
    cosine: Array  # between the truncated and the full gradient of the parameters
    norm_ratio: Array  # truncated over full

    @property
    def good(self) -> Array:
        ratio = self.norm_ratio
        return (self.cosine >= GOOD_COSINE) & (ratio >= GOOD_NORM_RATIO) & (ratio <= 1 / GOOD_NORM_RATIO)

    @property
    def shortest_good_window(self) -> Array:
        """The shortest window that is good enough, and all longer ones too."""
        past_the_last_bad = (~self.good * np.arange(1, len(self.windows) + 1, dtype=np.int32)).max()
        return self.windows[past_the_last_bad.clip(0, len(self.windows) - 1)]


def truncation_cost(
    cell: Layer,
    params: Tree,
    xs: Tree,
    loss: Callable[[Tree], Array],
    windows: Sequence[int] = (),
    *,
    recurrent_only: bool = False,
    **options: Unpack[UnrollOptions],
) -> TruncationCost:
    """The `cosine` and `norm_ratio` between the truncated and the full gradient, for windows of 1, 2, 4, ... steps.

    Args:
        cell: any cell or layer.
        params: its parameters, as from `init`.
        xs: the inputs [time, *batch, features].
        loss: a function from the outputs [time, *batch, features] to one number.
        windows: other windows to try as well.
        recurrent_only: leave out the parameters that truncation does not touch, such as a readout's, which can hide its
            cost.
        **options: those of `unroll`.
    """
    own = tuple(map(int, windows)), recurrent_only
    return measure_compiled(_cost, own, cell, params, xs, loss, options | {"truncate": None})


def _cost(
    windows: tuple[int, ...],
    recurrent_only: bool,
    cell: Layer,
    params: Tree,
    xs: Tree,
    dys: Tree,
    **options: Unpack[UnrollOptions],
) -> TruncationCost:
    length = len(jax.tree.leaves(xs)[0])
    sizes = window_sizes(length, windows)

    def gradient(window: Array) -> list[Array]:
        _, pull_back = jax.vjp(lambda p: run(cell, p, xs, cut=cuts(length, window), **options).ys, params)
        return trees.inexact_leaves(pull_back(dys))

    def one_window(full: list[Array], window: Array) -> tuple[list[Array], Array]:
        part = gradient(window)
        full = trees.select(window == length, part, full)
        return full, compare(part, full, recurrent_only)

    # In reverse the full gradient comes first, so one compiled gradient serves all the windows.
    _, results = lax.scan(
        one_window, trees.zeros_like(jax.eval_shape(gradient, length)), jnp.asarray(sizes), reverse=True
    )
    return TruncationCost(jnp.asarray(sizes), results[:, 0], results[:, 1])


def window_sizes(length: int, windows: Sequence[int]) -> np.ndarray:
    return np.array(sorted({1 << k for k in range(length.bit_length())} | {*(min(w, length) for w in windows), length}))


def compare(part: list[Array], full: list[Array], recurrent_only: bool) -> Array:
    """The cosine and the ratio of the norms."""
    if not part:
        return jnp.full(2, jnp.nan)
    touched = jnp.array([(a != b).any() | (not recurrent_only) for a, b in zip(part, full, strict=True)])
    a, b = (
        jnp.concatenate([jnp.where(t | ~touched.any(), g, 0).ravel() for t, g in zip(touched, gs, strict=True)])
        for gs in (part, full)
    )
    a_norm, b_norm = trees.norm(a), trees.norm(b)
    return jnp.stack([jnp.vdot(a / a_norm, b / b_norm).real, a_norm / b_norm])
