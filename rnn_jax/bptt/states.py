"""Helpers for initial states, resets and masks."""

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.checks import check_flags
from rnn_jax.bptt.protocols import Runnable
from rnn_jax.cells.bare import in_form_of, wrapped
from rnn_jax.trees import Flags, Tree, Values


def length_mask(lengths: Values, time: int) -> Array:
    """The mask [time, *batch] of sequences that are padded at the end.

    Args:
        lengths: integers [*batch].
        time: the padded length.
    """
    lengths = jnp.asarray(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths must be integers, got {lengths.dtype}")
    return jnp.arange(time).reshape(-1, *[1] * lengths.ndim) < lengths[None]


def random_state(layer: Runnable, key: Array, batch_shape: tuple[int, ...] = (), std: float = 0.1) -> Tree:
    """`initial_state` with Gaussian noise on its floating leaves.

    Args:
        layer: any cell or layer.
        key: a JAX random key.
        batch_shape: the shape `*batch`, which may be `()`.
        std: the noise's standard deviation.
    """
    leaves, structure = jax.tree.flatten(layer.initial_state(batch_shape))
    keys = jax.random.split(key, len(leaves))
    return jax.tree.unflatten(
        structure,
        [
            v + std * jax.random.normal(k, v.shape, v.dtype) if trees.is_inexact(v) else v
            for v, k in zip(leaves, keys, strict=True)
        ],
    )


def broadcast_state(state: Tree, batch_shape: tuple[int, ...]) -> Tree:
    """Give every row the same unbatched state. To learn it, keep `layer.initial_state(())` among the parameters.

    Args:
        state: without batch axes.
        batch_shape: the shape `*batch`, which may be `()`.
    """
    return jax.tree.map(lambda v: jnp.broadcast_to(v, (*batch_shape, *jnp.shape(v))), state)


def reset_state(layer: Runnable, state: Tree, reset: Flags, restart: Tree = None) -> Tree:
    """The state with some rows restarted, as `unroll` does before a step.

    Args:
        layer: any cell or layer.
        state: each leaf [*batch, ...].
        reset: bool [*batch], True for the rows to restart.
        restart: the state that they get; by default `layer.initial_state`.
    """
    reset = jnp.asarray(reset)
    check_flags("reset", reset)
    fresh, as_given = layer.initial_state(reset.shape), in_form_of(state)
    state, restart = wrapped(state, fresh), fresh if restart is None else wrapped(restart, fresh)
    shapes = [jax.tree.map(jnp.shape, tree) for tree in (state, restart)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the state has shape {shapes[0]}, but a reset of shape {reset.shape} needs {shapes[1]}")
    restart = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), restart, state)
    return as_given(trees.select(reset, restart, state))
