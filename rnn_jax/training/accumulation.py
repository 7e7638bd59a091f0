"""A batch's gradient, computed in parts."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnn_jax import trees
from rnn_jax.errors import InputError
from rnn_jax.losses import Loss
from rnn_jax.losses.calling import LossFunction, call_loss
from rnn_jax.trees import Tree
from rnn_jax.weights import as_arrays, as_model, buffers_of, joined, weights_of


def loss_and_gradient(
    loss: LossFunction, params: Tree, batch: Tree, state: Tree, key: Array, parts: int = 1, batch_axes: Tree = None
) -> tuple[Loss, Tree, list[Array]]:
    """The loss, the weights' gradient, and the buffers as the loss left them: an NNX model changes its own.

    With several parts, each is weighted by its `Loss.count`, or else by its rows.
    """
    weights, buffers = weights_of(params), buffers_of(params)

    def differentiate(batch: Tree, state: Tree, buffers: list[Array], key: Array) -> tuple[Loss, Tree, list[Array]]:
        def objective(weights: Tree) -> tuple[Array, tuple[Loss, list[Array]]]:
            model = as_model(joined(params, weights, buffers))
            result = call_loss(loss, model, batch, state, key)
            return result.value, (result, _buffers_after(model, params) if buffers else [])

        gradients, (result, after) = jax.grad(objective, has_aux=True)(weights)
        return result, jax.tree.map(jnp.conj, gradients), after  # JAX's is the conjugate of the way up

    if parts == 1:
        return differentiate(batch, state, buffers, key)
    axes, rows = _row_axes(batch, batch_axes)
    size = -(-rows // parts)

    def add_part(totals: Tree, start: Array | int, size: int = size) -> tuple[Tree, Tree]:
        sums, states, buffers = totals
        part = jax.tree.map(lambda v, axis: lax.dynamic_slice_in_dim(v, start, size, axis), batch, axes)
        part_state = jax.tree.map(lambda v: lax.dynamic_slice_in_dim(v, start, size), state)
        result, gradients, buffers = differentiate(part, part_state, buffers, jax.random.fold_in(key, start))
        count = size if result.count is None else result.count
        weighted = jax.tree.map(lambda v: v * jnp.asarray(count, v.dtype), (result.value, gradients, jnp.ones(())))
        states = jax.tree.map(lambda v, new: lax.dynamic_update_slice_in_dim(v, new, start, 0), states, result.state)
        metrics = jax.tree.map(lambda v: jnp.where(count > 0, v * count, 0), result.metrics)  # a mean of nothing is NaN
        return (trees.add(sums, weighted), states, buffers), metrics

    totals = ((jnp.zeros(()), trees.zeros_like(weights), jnp.zeros(())), state, buffers)
    totals, by_part = lax.scan(add_part, totals, jnp.arange(rows // size) * size)
    metrics = jax.tree.map(jnp.sum, by_part)
    if rows % size:
        totals, rest = add_part(totals, rows - rows % size, rows % size)
        metrics = trees.add(metrics, rest)
    (value, gradients, count), state, buffers = totals
    value, gradients = jax.tree.map(lambda v: v / jnp.where(count > 0, count, 1).astype(v.dtype), (value, gradients))
    return Loss(value, state, count, jax.tree.map(lambda v: v / count, metrics)), gradients, buffers


def _buffers_after(model: Tree, before: Tree) -> list[Tree]:
    """By name, since the loss may have added some, as NNX's `sow` does."""
    after = trees.named_leaves(as_arrays(model))
    trained = trees.named_leaves(weights_of(before))
    return [after.get(name, v) for name, v in trees.named_leaves(before).items() if name not in trained]


def _row_axes(batch: Tree, batch_axes: Tree) -> tuple[Tree, int]:
    """Each array's batch axis, and its length. The largest array is taken to be time-major."""
    if batch_axes is None:
        largest = max(jax.tree.leaves(batch), key=lambda v: v.size)
        rows = largest.shape[min(1, largest.ndim - 1)]
        axes = jax.tree.map(lambda v: int(v.shape[1:2] == (rows,)), batch)
    else:
        axes = jax.tree.broadcast(batch_axes, batch)
    sizes = {v.shape[axis : axis + 1] for v, axis in zip(jax.tree.leaves(batch), jax.tree.leaves(axes), strict=True)}
    if len(sizes) > 1 or () in sizes:
        raise InputError(
            f"to accumulate, every array needs the same number of rows, but the shapes are "
            f"{jax.tree.map(jnp.shape, batch)} with the rows on axes {axes}. Name the axes with batch_axes="
        )
    return axes, sizes.pop()[0]
