"""Losses over time-major sequences, with masks."""

from rnn_jax.losses.basic import Loss, cross_entropy, mse, reduce_steps
from rnn_jax.losses.fused import linear_cross_entropy

__all__ = ["Loss", "cross_entropy", "linear_cross_entropy", "mse", "reduce_steps"]
