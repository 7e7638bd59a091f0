"""An output layer and its cross-entropy in one."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from rnn_jax import trees
from rnn_jax.losses import output_blocks, output_rows
from rnn_jax.losses.basic import Reduction, checked_mask, poison_bad_labels, reduce_steps
from rnn_jax.trees import Flags, Tree, Values

KEPT_LOGITS = 1 << 25  # beyond this they are made one block at a time, and made again going back


def linear_cross_entropy(
    hs: Values,
    w: Values,
    b: Values,
    labels: Values,
    mask: Flags | None = None,
    reduce: Reduction = "mean",
    weights: Values | None = None,
) -> Array:
    """`cross_entropy(hs @ w.T + b, labels, ...)`, which holds at most 2^25 logits at once.

    Args:
        hs: [time, *batch, H].
        w: [classes, H].
        b: [classes].
        labels: integers [time, *batch].
        mask: bool [time, *batch], False where a step does not count.
        reduce: `"mean"`, `"sum"`, `"last"` or `"none"`, as in `reduce_steps`.
        weights: [time] or [time, *batch], to scale each step's loss.
    """
    hs, w, b, labels = map(jnp.asarray, (hs, w, b, labels))
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    if labels.shape != hs.shape[:-1] or w.shape != (*b.shape, hs.shape[-1]):
        raise ValueError(
            "expected hs [..., H], w [classes, H], b [classes] and labels [...], got shapes "
            f"{hs.shape}, {w.shape}, {b.shape} and {labels.shape}"
        )
    mask = checked_mask(mask, labels.shape)
    hs, labels = trees.keep(mask, (hs, labels))
    # Time goes last among the rows, so that a batch that is split over devices stays split.
    order = tuple(reversed(range(labels.ndim)))
    h = hs.transpose(*order, labels.ndim).reshape(-1, hs.shape[-1])
    losses = _losses(*trees.varying_alike((h, w, b, labels.T.reshape(-1)))).reshape(labels.T.shape).T
    return reduce_steps(poison_bad_labels(losses, labels, mask, len(w)), mask, reduce, weights)


def _forward(
    h: Float[Array, "rows h"], w: Float[Array, "k h"], b: Float[Array, " k"], labels: Int[Array, " rows"]
) -> tuple[Float[Array, " rows"], Tree]:
    """L = log sum_k exp(z_k) - z_label, for z = h W^T + b. The sum is kept as exp(top) * total."""
    z_label = jnp.sum(h * w.at[labels].get(mode="clip"), -1) + b.at[labels].get(mode="clip")
    if len(h) * len(w) <= KEPT_LOGITS:
        top, total, z = output_rows.sums(h, w, b, z_label)
    else:
        (top, total), z = output_blocks.sums(h, w, b, z_label), None
    return (top - z_label) + jnp.log(total), (z, h, w, b, labels, top + jnp.log(total))


def _backward(residuals: Tree, d_losses: Array) -> tuple[Array | None, ...]:
    z, h, w, b, labels, log_sum = residuals
    of_tokens = (labels, log_sum, d_losses)
    if z is None:
        return *output_blocks.gradients(h, w, b, *of_tokens), None
    return *output_rows.gradients(z, h, w, *of_tokens), None


@jax.custom_vjp
def _losses(h: Array, w: Array, b: Array, labels: Array) -> Array:
    return _forward(h, w, b, labels)[0]


_losses.defvjp(_forward, _backward)
