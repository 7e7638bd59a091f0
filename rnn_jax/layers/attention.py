"""Masked attention over a sequence."""

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax.losses.basic import checked_mask
from rnn_jax.trees import keep


def attend(query: Array, keys: Array, values: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """The values' weighted sum [*batch, any], and the weights [time, *batch].

        weights = softmax over time of query . key / sqrt(width)

    Args:
        query: [*batch, width].
        keys: [time, *batch, width].
        values: [time, *batch, any].
        mask: bool [time, *batch]. A False step gets the weight 0, whatever it holds. A row with no other gives zeros.
    """
    if query.shape != keys.shape[1:] or keys.shape[:-1] != values.shape[:-1]:
        raise ValueError(
            "expected a query [*batch, width], keys [time, *batch, width] and values [time, *batch, any], got shapes "
            f"{query.shape}, {keys.shape} and {values.shape}"
        )
    mask = checked_mask(mask, keys.shape[:-1])
    keys, values = keep(mask, (keys, values))
    # Products, not sums of products: XLA has miscomputed those on a CPU past 32,768 rows.
    scores = jnp.einsum("...w,t...w->t...", query, keys) / keys.shape[-1] ** 0.5
    if mask is not None:
        scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    weights = keep(mask, jax.nn.softmax(scores, axis=0))
    return jnp.einsum("t...,t...v->...v", weights, values), weights
