"""An output layer and its cross-entropy in one, holding the logits of only one block of classes at a time."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from rnn_jax import backend, trees
from rnn_jax.losses.basic import Reduction, checked_mask, poison_bad_labels, reduce_steps

CPU_BLOCK_LOGITS = 1 << 20  # a block stays in the cache
ACCELERATOR_BLOCK_LOGITS = 1 << 26
MIN_BLOCK_CLASSES = 256

barrier = lax.optimization_barrier


def linear_cross_entropy(
    hs: Any, w: Any, b: Any, labels: Any, mask: Any = None, reduce: Reduction = "mean", weights: Any = None
) -> Array:
    """`cross_entropy(hs @ w.T + b, labels, ...)`, for hs [time, *batch, H] and w [classes, H]."""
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


class _Blocks(NamedTuple):
    """Equal blocks of classes. The last one steps back to fit, and ignores the classes that it repeats."""

    h_t: Array
    w: Array
    b: Array
    labels: Array

    @property
    def block_count(self) -> int:
        logits = CPU_BLOCK_LOGITS if backend.on_cpu() else ACCELERATOR_BLOCK_LOGITS
        return math.ceil(len(self.w) / max(MIN_BLOCK_CLASSES, logits // max(1, len(self.labels))))

    def logits(self, index: Array) -> tuple[Array, Array, Array, Array]:
        """The block's first class, its weights, its logits [classes, rows], and where the labels are among them."""
        size = math.ceil(len(self.w) / self.block_count)
        start = jnp.minimum(index * size, len(self.w) - size)
        classes = start + jnp.arange(size)
        own = classes >= index * size
        w = lax.dynamic_slice_in_dim(self.w, start, size)
        b = jnp.where(own, lax.dynamic_slice_in_dim(self.b, start, size), -jnp.inf)
        is_label = jnp.where(own, classes, -1)[:, None] == self.labels[None]
        return start, w, barrier(w @ self.h_t) + b[:, None], is_label


def _forward(
    h: Float[Array, "rows h"], w: Float[Array, "k h"], b: Float[Array, " k"], labels: Int[Array, " rows"]
) -> tuple[Float[Array, " rows"], Any]:
    """L = log sum_k exp(z_k) - z_label, with the sum kept as exp(top) * total while the blocks go by."""
    blocks = _Blocks(barrier(h.T), w, b, labels)

    def add_block(running: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        top, total = running
        z = blocks.logits(index)[2]
        new_top = jnp.maximum(top, z.max(0))
        return (new_top, total * jnp.exp(top - new_top) + jnp.exp(z - new_top[None]).sum(0)), None

    z_label = jnp.sum(h * w.at[labels].get(mode="clip"), -1) + b.at[labels].get(mode="clip")
    start = (jnp.full_like(z_label, jnp.finfo(z_label.dtype).min), jnp.zeros_like(z_label))
    (top, total), _ = lax.scan(add_block, start, jnp.arange(blocks.block_count))
    return (top - z_label) + jnp.log(total), (h, blocks, top + jnp.log(total))


def _backward(residuals: Any, d_losses: Array) -> tuple[Array, Array, Array, None]:
    """dz = (softmax(z) - onehot(label)) dL, block by block;  dW = dz h;  db = sum dz;  dh = dz^T W."""
    h, blocks, log_sum = residuals
    h_one = barrier(jnp.concatenate([h, jnp.ones_like(h[:, :1])], -1))  # the ones make db part of dW's product

    def add_block(gradients: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], None]:
        dh_t, dw, db = gradients
        start, w, z, is_label = blocks.logits(index)
        dz = barrier((jnp.exp(z - log_sum[None]) - is_label.astype(z.dtype)) * d_losses[None])
        block = dz @ h_one
        dw = lax.dynamic_update_slice_in_dim(dw, block[:, :-1], start, 0)
        db = lax.dynamic_update_slice_in_dim(db, block[:, -1], start, 0)
        return (dh_t + barrier(w.T) @ dz, dw, db), None

    # In reverse, so that the classes which the last block repeats are then written by their own block.
    zeros = trees.zeros_like((blocks.h_t, blocks.w, blocks.b))
    (dh_t, dw, db), _ = lax.scan(add_block, zeros, jnp.arange(blocks.block_count), reverse=True)
    return dh_t.T, dw, db, None


@jax.custom_vjp
def _losses(h: Array, w: Array, b: Array, labels: Array) -> Array:
    return _forward(h, w, b, labels)[0]


_losses.defvjp(_forward, _backward)
