"""What each cell does along real inputs: its gates, and how its Jacobians multiply up."""

import functools
import math
from types import ModuleType
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.hooks import Rescale
from rnn_jax.bptt.options import UnrollOptions
from rnn_jax.bptt.protocols import Layer, Record, is_record
from rnn_jax.bptt.unroll import run
from rnn_jax.cells.protocols import Gated, Recurrent
from rnn_jax.initializers import spectral_radius
from rnn_jax.trees import Tree

SATURATION = 0.05  # how near to the end of its range a saturated gate is
BINS = 20


class GateSummary(NamedTuple):
    """A gate lies in [0, 1]. "tanh" lies in [-1, 1], and "relu" counts as 1 where it is active and 0 elsewhere."""

    mean: Array
    histogram: Array  # [BINS] shares over the range
    low: Array  # the share that is saturated at the low end
    high: Array
    mean_by_step: Array  # [time]
    saturated_by_step: Array  # [time]
    dead: Array  # the share of units that never leave the low end
    time_scales: Array  # [units]: 1 / (1 - mean), which for a forget gate is the steps that a memory lasts


class Recurrence(NamedTuple):
    spectral_radius: Array | None  # of the recurrent matrix; None if the cell names none
    growth_rate: Array  # the measured factor a step by which the product of Jacobians stretches a gradient


def records_by_name(records: Tree) -> dict[str, Record]:
    """Such as "layer 1 backward LSTM"."""
    named = {}
    for path, record in jax.tree.leaves_with_path(records, is_leaf=is_record):
        place = ".".join(str(key.idx) for key in path)
        words = [f"layer {place}" if place else "", "backward" * record.backward, type(record.cell).__name__]
        named[" ".join(filter(None, words))] = record
    return named


def recorded(layer: Layer, params: Tree, xs: Tree, **options: Unpack[UnrollOptions]) -> dict[str, Record]:
    return records_by_name(run(layer, params, xs, record=True, **options).records)


def gate_values(
    cell: Layer, params: Tree, xs: Tree, **options: Unpack[UnrollOptions]
) -> dict[str, dict[str, Array] | None]:
    """Each cell's gates [time, *batch, units] in forward time order; None for a cell without a `gates` method.

    Args:
        cell: any cell or layer.
        params: its parameters, as from `init`.
        xs: the inputs [time, *batch, features].
        **options: those of `unroll`.
    """
    return {name: gates_of(record) for name, record in recorded(cell, params, xs, **options).items()}


def gates_of(record: Record) -> dict[str, Array] | None:
    if not isinstance(record.cell, Gated):
        return None
    return record.in_forward_order(jax.vmap(record.cell.gates, (None, 0, 0))(record.params, record.entering, record.xs))


@functools.partial(jax.jit, static_argnames="name")
def summarise_gate(name: str, values: Array, mask: Array | None = None) -> GateSummary:
    """A gate's mean, histogram, saturated shares and time scales.

    Args:
        name: as in `gate_values`. It tells the range: [-1, 1] for "tanh", active or not for "relu", and otherwise [0,
            1].
        values: [time, *batch, units].
        mask: bool [time, *batch], False where a step does not count.
    """
    return gate_summary(jnp, name, values, mask)


def gate_summary(xp: ModuleType, name: str, values: Tree, mask: Array | None) -> GateSummary:
    """In `jax.numpy`, or in NumPy, which spares a diagnosis a quarter of its compilation."""
    valid = xp.broadcast_to(True if mask is None else trees.align(mask, values), values.shape)
    values, valid = (v.reshape(len(v), -1, v.shape[-1]) for v in (values, valid))
    values = xp.abs(values) if trees.is_complex(values) else values
    values = values.astype(jnp.promote_types(values.dtype, "float32"))
    if name == "relu":
        values = (values > 0).astype(values.dtype)
    place = (values + 1) / 2 if name == "tanh" else values
    low, high = place < SATURATION, place > 1 - SATURATION

    def mean(v: Array, axes: tuple[int, ...] | None = None) -> Array:
        return xp.where(valid, v, 0).sum(axes, dtype=values.dtype) / valid.sum(axes, dtype=values.dtype)

    counts = xp.histogram(xp.where(valid & xp.isfinite(place), xp.clip(place, 0, 1), -1), BINS, (0, 1))[0]
    return GateSummary(
        mean=mean(values),
        histogram=counts / valid.sum(dtype=values.dtype),
        low=mean(low),
        high=mean(high),
        mean_by_step=mean(values, (1, 2)),
        saturated_by_step=mean(low | high, (1, 2)),
        dead=xp.all(low, (0, 1), where=valid).mean(),
        time_scales=1 / xp.maximum(1 - mean(place, (0, 1)), 1e-7),
    )


def recurrence(cell: Layer, params: Tree, xs: Tree, **options: Unpack[UnrollOptions]) -> dict[str, Recurrence]:
    """Each cell's `spectral_radius`, and the `growth_rate` a step by which its Jacobians stretch a gradient.

    A radius above 1 does not prove an explosion, since saturation damps it. The growth rate does.

    Args:
        cell: any cell or layer.
        params: its parameters, as from `init`.
        xs: the inputs [time, *batch, features].
        **options: those of `unroll`.
    """
    return {name: recurrence_of(record) for name, record in recorded(cell, params, xs, **options).items()}


def recurrence_of(record: Record) -> Recurrence:
    return Recurrence(radius_of(record), _growth_rate(record))


def radius_of(record: Record) -> Array | None:
    matrix = record.cell.recurrent_matrix(record.params) if isinstance(record.cell, Recurrent) else None
    return None if matrix is None else spectral_radius(matrix)


def _growth_rate(record: Record) -> Array:
    """A power iteration in the reverse scan: the gradient is normalised at each step, and its stretch is measured.

    The first fifth of the way back is left out, while the gradient turns into the direction that grows fastest.
    """
    mask = record.timeline.mask
    start = jax.tree.map(lambda v: v[0], record.entering)
    leading = (len(jax.tree.leaves(record.xs)[0]), *record.batch_shape)
    probe = jax.tree.map(
        lambda _: jnp.zeros(leading, trees.real_dtype(jnp.float32, *trees.inexact_leaves(start))), start
    )
    # A reset would end the iteration, so the episodes are run as one.
    options: UnrollOptions = {"state": start, "mask": mask, "rescale": Rescale("normalize")}
    final, pull_back = jax.vjp(
        lambda p: trees.inexact_leaves(run(record.cell, record.params, record.xs, probe=p, **options).state), probe
    )
    key = jax.random.key(0)
    (stretch,) = pull_back(
        [jax.random.normal(jax.random.fold_in(key, k), v.shape, v.dtype) for k, v in enumerate(final)]
    )
    stretch = trees.norm(stretch, leading)
    valid = jnp.ones(leading, bool) if mask is None else mask
    clock = jnp.cumsum(valid, 0)
    counted = valid & (clock <= 0.8 * clock[-1][None]) & (stretch != 0)
    return jnp.where(counted.any(), jnp.exp(jnp.mean(jnp.log(jnp.where(counted, stretch, 1)), where=counted)), math.nan)
