"""Cross-entropy, squared error, and the ways to reduce them over time."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rnn_jax import trees
from rnn_jax.trees import Flags, Tree, Values
from rnn_jax.watching import watcher

type Reduction = Literal["mean", "sum", "last", "none"]


class Loss(NamedTuple):
    """What a loss function returns to the training loop when a bare number is not enough.

    Attributes:
        value: the loss, one number.
        state: the recurrent state to carry into the next batch.
        count: how many things `value` is the mean of, so that the parts of a batch combine exactly.
        metrics: numbers by name, to be recorded. Each is a mean over the same things as `value`.
    """

    value: Array
    state: Tree = None
    count: Array | int | None = None  # type: ignore[assignment]
    metrics: Tree = None


def reduce_steps(
    losses: Array, mask: Flags | None = None, reduce: Reduction = "mean", weights: Values | None = None
) -> Array:
    """Reduce the steps' losses. A mean over no valid step is 0.

    Args:
        losses: [time, *batch].
        mask: bool [time, *batch], False where a step does not count.
        reduce: `"mean"` is over all valid steps, and `"last"` over each row's last valid step. `"sum"` adds them, and
            `"none"` keeps their shape.
        weights: [time] or [time, *batch], to scale each step's loss. A mean divides by their sum.
    """
    if reduce not in ("mean", "sum", "last", "none"):
        raise ValueError(f'reduce must be "mean", "sum", "last" or "none", got {reduce!r}')
    if (valid := checked_mask(mask, losses.shape)) is None:
        valid = jnp.ones(losses.shape, bool)
    if reduce == "last":
        valid = trees.outermost(valid, last=True)
    shares = valid.astype(losses.dtype)
    if weights is not None:
        weights = jnp.asarray(weights, losses.dtype)
        shares = jnp.where(valid, trees.align(weights, losses), 0)
    weighted = jnp.where(valid, losses, 0) * shares
    if reduce == "none":
        return weighted
    if reduce == "sum":
        return weighted.sum()
    total = shares.sum()
    return weighted.sum() / jnp.where(total == 0, 1, total)


def checked_mask(mask: Flags | None, shape: tuple[int, ...]) -> Array | None:
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must have dtype bool, got {mask.dtype}; pass other numbers as weights")
    if mask.shape != shape:
        raise ValueError(f"mask has shape {mask.shape} but the losses have shape {shape}")
    return mask


def cross_entropy(
    logits: Values,
    targets: Values,
    mask: Flags | None = None,
    reduce: Reduction = "mean",
    weights: Values | None = None,
) -> Array:
    """Cross-entropy in nats. A label out of range gives NaN, unless it is masked.

    Args:
        logits: [time, *batch, classes].
        targets: labels [time, *batch], or probabilities shaped like the logits.
        mask: bool [time, *batch], False where a step does not count.
        reduce: `"mean"`, `"sum"`, `"last"` or `"none"`, as in `reduce_steps`.
        weights: [time] or [time, *batch], to scale each step's loss.
    """
    logits, targets = jnp.asarray(logits), jnp.asarray(targets)
    soft, classes = trees.is_inexact(targets), logits.shape[-1]
    if targets.shape != (logits.shape if soft else logits.shape[:-1]):
        raise ValueError(
            f"logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]} or probabilities of the "
            f"same shape, got {targets.dtype} of shape {targets.shape}"
        )
    mask = checked_mask(mask, logits.shape[:-1])
    logits, targets = trees.keep(mask, (logits, targets))
    if soft:
        return reduce_steps(
            optax.losses.safe_softmax_cross_entropy(logits, targets.astype(logits.dtype)), mask, reduce, weights
        )
    losses = optax.losses.safe_softmax_cross_entropy(logits, jax.nn.one_hot(targets, classes, dtype=logits.dtype))
    return reduce_steps(poison_bad_labels(losses, targets, mask, classes, logits), mask, reduce, weights)


def poison_bad_labels(
    losses: Array, labels: Array, mask: Array | None, classes: int, logits: Array | None = None
) -> Array:
    if (watching := watcher()) is not None:
        losses = watching.scored(losses, logits, labels, mask, classes)
    return losses * jnp.where((labels >= 0) & (labels < classes), 1, jnp.nan).astype(losses.dtype)


def mse(
    predictions: Values,
    targets: Values,
    mask: Flags | None = None,
    reduce: Reduction = "mean",
    weights: Values | None = None,
) -> Array:
    """The squared error. "mean" and "last" average over the features too, and "sum" adds them.

    Args:
        predictions: [time, *batch, ...].
        targets: of the same shape.
        mask: bool, False where a target does not count. It may cover only the leading axes.
        reduce: `"mean"`, `"sum"`, `"last"` or `"none"`, as in `reduce_steps`.
        weights: [time] or [time, *batch], to scale each step's loss.
    """
    predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
    if predictions.shape != targets.shape:
        raise ValueError(f"predictions have shape {predictions.shape} but targets have shape {targets.shape}")
    if (mask := trees.as_flags(mask)) is not None:
        checked_mask(mask, targets.shape[: mask.ndim])
        mask = jnp.broadcast_to(trees.align(mask, targets), targets.shape)
    predictions, targets = trees.keep(mask, (predictions, targets.astype(predictions.dtype)))
    losses = jnp.square(predictions - targets)
    if (watching := watcher()) is not None:
        losses = watching.scored(losses, predictions, targets, mask, None)
    return reduce_steps(losses, mask, reduce, weights)
