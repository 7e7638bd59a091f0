"""What a truncated gradient loses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnn_jax import trees
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import run
from rnn_jax.trees import Tree

GOOD_COSINE = 0.95
GOOD_NORM_RATIO = 0.8  # and its inverse


class TruncationCost(NamedTuple):
    windows: Array
    cosine: Array  # between the truncated and the full gradient of the parameters
    norm_ratio: Array  # truncated over full

    @property
    def good(self) -> Array:
        ratio = jnp.minimum(self.norm_ratio, 1 / self.norm_ratio)
        return (self.cosine >= GOOD_COSINE) & (ratio >= GOOD_NORM_RATIO)

    @property
    def shortest_good_window(self) -> Array:
        """The shortest window that is good enough, and all longer ones too."""
        last_bad = jnp.max(jnp.where(self.good, -1, jnp.arange(len(self.windows))))
        return self.windows[jnp.minimum(last_bad + 1, len(self.windows) - 1)]


def truncation_cost(
    cell: Layer, params: Tree, xs: Tree, loss: Callable[[Tree], Array], windows: Sequence[int] = (), **options: Any
) -> TruncationCost:
    """Compare truncated gradients of `loss(ys)` with the full one, for 1, 2, 4, ... steps and for `windows`."""
    length = len(jax.tree.leaves(xs)[0])
    sizes = np.array(
        sorted({1 << k for k in range(length.bit_length())} | {*(min(w, length) for w in windows), length})
    )
    options = options | {"truncate": None}

    def gradient(window: Any) -> Array:
        cut = (jnp.arange(length) % window == 0).at[0].set(False)
        gradients = jax.grad(lambda p: loss(run(cell, p, xs, cut=cut, **options).ys), allow_int=True)(params)
        return jnp.concatenate([g.reshape(-1) for g in trees.float_leaves(gradients)])

    def compare(full: Array, window: Array) -> tuple[Array, tuple[Array, Array]]:
        part = gradient(window)
        full = jnp.where(window == length, part, full)
        full_norm, part_norm = trees.norm(full), trees.norm(part)
        return full, (jnp.vdot(full / full_norm, part / part_norm), part_norm / full_norm)

    # In reverse the full gradient comes first, so one compiled gradient serves all the windows.
    blank = jnp.zeros_like(jax.eval_shape(gradient, length))
    _, (cosine, ratio) = lax.scan(compare, blank, sizes, reverse=True)
    return TruncationCost(jnp.asarray(sizes), cosine, ratio)
