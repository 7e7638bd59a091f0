"""Small operations on pytrees of arrays."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

type Tree = Any  # a pytree, or one of its leaves: the one use of Any, since JAX has no type for them
type Values = ArrayLike | Sequence[Values]  # what `jnp.asarray` takes
type Flags = Array | np.ndarray | Sequence[Values]  # bool


def _is_a(leaf: Tree, kind: type) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), kind)


def is_array(leaf: Tree) -> bool:
    """Of any library, or only the shape of one."""
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape")


def is_inexact(leaf: Tree) -> bool:
    """Real or complex: whether it can have a gradient."""
    return _is_a(leaf, jnp.inexact)


def is_complex(leaf: Tree) -> bool:
    return _is_a(leaf, jnp.complexfloating)


def inexact_leaves(tree: Tree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def real_dtype(*arrays: ArrayLike | DTypeLike) -> np.dtype:
    """The real type with the precision of them all."""
    return jnp.finfo(jnp.result_type(*arrays)).dtype


def cast_inexact(tree: Tree, dtype: DTypeLike) -> Tree:
    """A complex leaf stays complex."""

    def cast(leaf: Tree) -> Array:
        return jnp.asarray(leaf, jnp.promote_types(dtype, jnp.complex64) if is_complex(leaf) else dtype)

    return jax.tree.map(lambda leaf: cast(leaf) if is_inexact(leaf) else leaf, tree)


def in_dtype_of(params: Tree, tree: Tree) -> Tree:
    """`tree` with its real and complex leaves in the parameters' precision."""
    weights = inexact_leaves(params)
    return cast_inexact(tree, real_dtype(*weights)) if weights else tree


def structs(tree: Tree, without_axes: int = 0) -> Tree:
    """Each leaf's shape, less some leading axes, and its dtype."""
    return jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape[without_axes:], v.dtype), tree)


def named_leaves(tree: Tree) -> dict[str, Tree]:
    """The leaves by their paths, such as `layers.0.w_h`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def add(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.add, a, b)


def zeros_like(tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, tree)


def as_flags(flags: Flags | None) -> Array | None:
    return None if flags is None else jnp.asarray(flags)


def align[A: (Array, np.ndarray)](flags: A, leaf: Tree) -> A:
    """Append axes to `flags` so that it broadcasts against the leading axes of `leaf`."""
    if leaf.shape[: flags.ndim] != flags.shape:
        raise ValueError(f"expected an array whose shape starts with {flags.shape}, got shape {leaf.shape}")
    return flags.reshape(flags.shape + (1,) * (leaf.ndim - flags.ndim))


def select(flags: Array | None, chosen: Tree, otherwise: Tree) -> Tree:
    """`chosen` where the flags, which cover the leading axes, are set. No flags choose it everywhere."""
    if flags is None:
        return chosen
    return jax.tree.map(lambda a, b: jnp.where(align(flags, a), a, b), chosen, otherwise)


def keep(flags: Array | None, tree: Tree) -> Tree:
    """Zeros where the flags are not set. Unlike a product with the flags, this also removes NaN."""
    return tree if flags is None else select(flags, tree, zeros_like(tree))


def outermost(flags: Array, last: bool) -> Array:
    """Only each row's first set flag along time, or its last."""
    return flags & (jax.lax.cumsum(flags.astype(jnp.int32), reverse=last) == 1)


def real_parts(tree: Tree) -> list[Array]:
    """The real leaves, and each complex one's real and imaginary part."""
    return [part for v in inexact_leaves(tree) for part in ((v.real, v.imag) if is_complex(v) else (v,))]


def all_finite(tree: Tree) -> Array:
    return functools.reduce(jnp.logical_and, (jnp.isfinite(v).all() for v in inexact_leaves(tree)), jnp.array(True))


def norm(tree: Tree, leading: tuple[int, ...] = ()) -> Array:
    """The L2 norm over all real and complex leaves, for each index of their `leading` shape.

    |v| = m |v / m| with m the largest magnitude, so that the squares neither overflow nor flush to zero.
    """
    rows = [(jnp.abs(v) if is_complex(v) else v).reshape(*leading, -1) for v in inexact_leaves(tree) if v.size]
    if not rows:
        return jnp.zeros(leading)
    largest = functools.reduce(jnp.maximum, (jnp.abs(v).max(-1) for v in rows))
    # XLA may multiply by 1 / m, which must itself be a normal number.
    limits = jnp.finfo(largest.dtype)
    scale = jax.lax.stop_gradient(jnp.clip(largest, limits.tiny, 1 / limits.tiny))
    return scale * jnp.sqrt(sum(jnp.square(v / scale[..., None]).sum(-1) for v in rows))


def varying_axes(tree: Tree) -> frozenset[str]:
    """Inside `shard_map`, the axes over which some leaf varies."""
    return frozenset().union(*(jax.typeof(v).manual_axis_type.varying for v in jax.tree.leaves(tree)))


def varying_alike(tree: Tree) -> Tree:
    """Make every leaf vary over the same axes, as a scan's carry and a custom gradient need."""
    axes = varying_axes(tree)
    return jax.tree.map(lambda v: jax.lax.pcast(v, tuple(axes - varying_axes(v)), to="varying"), tree) if axes else tree


def is_key(leaf: Tree) -> bool:
    return _is_a(leaf, jax.dtypes.prng_key)


def on_host(leaf: Tree) -> np.ndarray:
    """A random key becomes its raw data."""
    return np.asarray(jax.random.key_data(leaf) if isinstance(leaf, Array) and is_key(leaf) else leaf)


def host_copy(tree: Tree) -> Tree:
    """As NumPy arrays of its own. A random key has no such form, and stays on its device."""
    return jax.tree.map(lambda v: jnp.copy(v) if is_key(v) else np.array(v), tree)


def snapshot(tree: Tree) -> Tree:
    """With copies of its NumPy arrays. JAX may read one after the call has returned, when its owner has refilled it."""
    return jax.tree.map(lambda v: v.copy() if isinstance(v, np.ndarray) else v, tree)


def fingerprint(tree: Tree) -> str:
    """A hash of arrays' values, shapes and types."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(on_host(leaf))
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
