"""Statistics of each parameter's gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.trees import Tree

ROW = 1024


class Statistics(NamedTuple):
    norm: Array
    max: Array  # the largest magnitude
    mean: Array  # of the real parts
    std: Array


def gradient_statistics(gradients: Tree) -> dict[str, Statistics]:
    """The `norm`, `max`, `mean` and `std` of each gradient, by its name, such as `layer.0.w_h`.

    Args:
        gradients: any pytree.
    """
    leaves = {name: g for name, g in trees.named_leaves(gradients).items() if trees.is_inexact(g) and g.size}
    rows = list(_table(list(leaves.values()))) if leaves else []
    return {name: Statistics(*row) for name, row in zip(leaves, rows, strict=True)}


def statistics_on_host(gradients: Tree) -> dict[str, dict[str, float]]:
    """The same with nothing to compile. In double precision no square overflows."""
    leaves = {
        n: g.astype(complex if trees.is_complex(g) else float)
        for n, g in trees.named_leaves(gradients).items()
        if g.size
    }
    with np.errstate(all="ignore"):
        rows = {
            name: (np.linalg.norm(g.ravel()), np.abs(g).max(), g.mean().real, g.std()) for name, g in leaves.items()
        }
    return {name: dict(zip(Statistics._fields, map(float, row), strict=True)) for name, row in sorted(rows.items())}


def _table(leaves: list[Array]) -> Array:
    """All leaves lie in one array of short rows: a program with reductions for each would be slow to compile."""
    sizes = np.array([g.size for g in leaves])
    heights = -(-sizes // ROW)
    owner = np.repeat(np.arange(len(leaves), dtype=np.int32), heights)
    left = np.concatenate([np.arange(size, 0, -ROW, dtype=np.int32) for size in sizes])  # entries from a row on
    dtype = jnp.result_type(jnp.float32, *leaves)
    rows = jnp.concatenate([jnp.pad(g.ravel().astype(dtype), (0, -g.size % ROW)) for g in leaves]).reshape(-1, ROW)

    def by_leaf(reduce: Callable, values: Array) -> Array:
        return reduce(jnp.where(jnp.arange(len(leaves))[:, None] == owner[None], reduce(values, 1)[None], 0), 1)

    # |g| = m |g / m|, as in `trees.norm`.
    largest, limits = by_leaf(jnp.max, jnp.abs(rows)), jnp.finfo(dtype)
    scale, counts = jnp.clip(largest, limits.tiny, 1 / limits.tiny), sizes.astype(limits.dtype)
    units = rows / scale[owner, None]
    mean = by_leaf(jnp.sum, units) / counts
    deviations = jnp.where(jnp.arange(ROW)[None] < left[:, None], units - mean[owner, None], 0)
    norm, spread = (scale * jnp.sqrt(by_leaf(jnp.sum, jnp.abs(v) ** 2)) for v in (units, deviations))
    return jnp.stack([norm, largest, scale * mean.real, spread / np.sqrt(counts)], 1)
