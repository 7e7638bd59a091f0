"""A layer's step as a map of vectors: each row's real and complex state, side by side, as n real numbers."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.protocols import Layer
from rnn_jax.cells.protocols import Stepping
from rnn_jax.layers.bidirectional import reads_ahead
from rnn_jax.trees import Tree

MAX_SIZE = 4096  # the side of the largest matrix that is factorised


def check_dynamical(layer: Layer) -> None:
    if reads_ahead(layer):
        raise ValueError("a bidirectional layer's state follows no single map: pass one direction, with its parameters")
    if isinstance(layer, type) or not isinstance(layer, Stepping):
        raise TypeError(f"expected a cell such as rnn.GRU(64), or a stack, with a step method, got {layer!r}")
    if not any(v.size for v in trees.inexact_leaves(jax.eval_shape(lambda: layer.initial_state(())))):
        raise ValueError(f"{type(layer).__name__} has no real or complex state, and so no dynamics")


def as_vectors(state: Tree, leading: tuple[int, ...]) -> Array:
    """[*leading, n]. A complex leaf gives its real parts, then its imaginary ones. Integers are left out."""
    parts = trees.real_parts(state)
    return jnp.concatenate([v.reshape(*leading, math.prod(v.shape[len(leading) :])) for v in parts], -1)


def as_state(vectors: Array, like: Tree) -> Tree:
    """The reverse of `as_vectors`. The integers are those of `like`."""
    start = 0

    def take(shape: tuple[int, ...]) -> Array:
        nonlocal start
        begin, start = start, start + math.prod(shape[vectors.ndim - 1 :])
        return vectors[..., begin:start].reshape(shape)

    def leaf(v: Array) -> Array:
        if not trees.is_inexact(v):
            return v
        return (take(v.shape) + 1j * take(v.shape) if trees.is_complex(v) else take(v.shape)).astype(v.dtype)

    return jax.tree.map(leaf, like)


def step_map(layer: Stepping, params: Tree, x: Tree, like: Tree) -> Callable[[Array], Array]:
    """s -> F(s), on vectors [*batch, n], under the input `x`."""

    def advance(s: Array) -> Array:
        return as_vectors(layer.step(params, as_state(s, like), x)[0], s.shape[:-1]).astype(s.dtype)

    return advance


def jacobian_times(advance: Callable[[Array], Array], s: Array, directions: Array) -> Array:
    """F'(s) Q for directions Q [*batch, n, k], without forming F'."""
    return jax.vmap(lambda v: jax.jvp(advance, (s,), (v,))[1], -1, -1)(directions)
