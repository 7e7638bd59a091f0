"""The output layer with all its logits kept for the way back, as programs over rows.

On a CPU the rows are the tokens or the classes, whichever are more: they stream by, and the others stay in the cache.
"""

import jax.numpy as jnp
from jax import Array, lax

from rnn_jax import backend
from rnn_jax.compiler.mapping import over_rows
from rnn_jax.losses.output_blocks import d_logits

type RowsAndSums = tuple[list[Array], list[Array]]


def _by_tokens(h: Array, w: Array) -> bool:
    return len(h) >= len(w) or not backend.on_cpu()


def sums(h: Array, w: Array, b: Array, z_label: Array) -> list[Array]:
    """For each token, sum_k exp(z_k) as exp(top) * total; and the logits."""
    if _by_tokens(h, w):
        return over_rows(_tokens_forward, h, fixed=(w, b))
    # The label's logit serves as the top unless a loss passes 69 nats. Then the largest logits must be found.
    z, total = over_rows(_classes_forward, w, b, fixed=(h, z_label))
    in_range = jnp.all((total > 0.5) & (total < 1e30))
    return [*lax.cond(in_range, lambda: (z_label, total), lambda: _top_and_total(z, 0)), z]


def gradients(z: Array, h: Array, w: Array, *of_tokens: Array) -> list[Array]:
    """dh = dz W;  dW = dz^T h;  db = sum dz. `of_tokens` are the last three arguments of `d_logits`."""
    classes = jnp.arange(len(w), dtype=jnp.int32)
    if _by_tokens(h, w):
        return over_rows(_tokens_backward, z, h, *of_tokens, fixed=(w, classes))
    dw, db, dh = over_rows(_classes_backward, z, w, classes, fixed=(h, *of_tokens))
    return [dh, dw, db]


def _top_and_total(z: Array, axis: int) -> tuple[Array, Array]:
    top = z.max(axis)
    return top, jnp.exp(z - jnp.expand_dims(top, axis)).sum(axis)


def _tokens_forward(h: Array, w: Array, b: Array) -> RowsAndSums:
    z = h @ w.T + b[None]
    return [*_top_and_total(z, 1), z], []


def _classes_forward(w: Array, b: Array, h: Array, top: Array) -> RowsAndSums:
    z = w @ h.T + b[:, None]
    return [z], [jnp.exp(z - top[None]).sum(0)]


def _tokens_backward(
    z: Array, h: Array, labels: Array, log_sum: Array, d: Array, w: Array, classes: Array
) -> RowsAndSums:
    dz = d_logits(z, classes[None], labels[:, None], log_sum[:, None], d[:, None])
    return [dz @ w], [jnp.tensordot(dz, h, (0, 0)), dz.sum(0)]


def _classes_backward(z: Array, w: Array, classes: Array, h: Array, *of_tokens: Array) -> RowsAndSums:
    dz = d_logits(z, classes[:, None], *(v[None] for v in of_tokens))
    return [dz @ h, dz.sum(1)], [jnp.tensordot(dz, w, (0, 0))]
