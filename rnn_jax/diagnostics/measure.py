"""All the measurements of one `unroll` call, in one compiled program, gathered by cell."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.backend import compiled
from rnn_jax.bptt.protocols import Layer, Record, is_record
from rnn_jax.bptt.sequence import cuts
from rnn_jax.bptt.unroll import run
from rnn_jax.diagnostics import lag
from rnn_jax.diagnostics.calls import Unrolled
from rnn_jax.diagnostics.dynamics import GateSummary, gate_summary, gates_of, radius_of, records_by_name, recurrence_of
from rnn_jax.diagnostics.flow import Flow, zero_probe
from rnn_jax.diagnostics.lyapunov import spectrum_along
from rnn_jax.diagnostics.nested import has_rows
from rnn_jax.diagnostics.truncation import TruncationCost, compare, window_sizes
from rnn_jax.trees import Tree

SHOWN_STEPS, SHOWN_UNITS = 96, 64  # of the first row's gates
EXPONENTS, MAX_SPECTRUM_ROWS, SPECTRUM_PRODUCTS = 16, 8, 1 << 30


class CellMeasurements[A = np.ndarray](NamedTuple):
    """With JAX's arrays inside the program, and NumPy's once they are on the host."""

    order: int  # the cell's place in the network
    backward: bool
    lag: dict[str, A]  # by state field: the gradient's norm [lag]
    decay_rate: A  # of the field that remembers longest, as is the horizon
    horizon: A
    gradient_by_step: A  # [time]: the largest norm over rows of the whole loss's gradient
    typical_gradient_by_step: A  # [time]: its mean over the valid rows
    input_by_step: A  # [time]: the largest norm over rows of the cell's input
    state_by_step: A
    spectral_radius: A | None  # None if unavailable, as are the gates
    growth_rate: A
    gates: dict[str, GateSummary] | None
    gate_sample: dict[str, A] | None  # by gate: [steps, units]
    lyapunov: A | None  # [rows, count]: the largest exponents of the first rows; None for a cell without dynamics
    units_alike: A  # whether they all hold the same value, which is not constant
    chrono: bool  # how the cell was made, for the advice
    leaky: bool


@dataclass(frozen=True)
class Measurements:
    cells: dict[str, CellMeasurements]
    truncation: TruncationCost
    length: int
    window: int | None  # that training truncates to
    reached: bool = True


def cells_of(measurements: list[Measurements]) -> dict[str, CellMeasurements]:
    return {name: cell for m in measurements for name, cell in m.cells.items()}


def measure(calls: list[Unrolled], window: int | None, meanwhile: Callable[[], object]) -> list[Measurements]:
    """`meanwhile` is other work, for while the first program compiles on another core."""
    programs: dict[tuple[int, int | None], Callable] = {}  # a user's cell is traced once, however many calls use it
    measurements = []
    for k, call in enumerate(calls):
        size, prefix = window or call.truncate, f"call {k}: " * (len(calls) > 1)
        program = programs.setdefault((id(call.layer), size), compiled(_measure, call.layer, size, quickly=True))
        if k == 0 and isinstance(program, jax.stages.Wrapped):
            with ThreadPoolExecutor(1) as pool:
                compiling = pool.submit(program.lower(call).compile)
                meanwhile()
            program = compiling.result()
        try:
            cells, truncation = jax.device_get(program(call))
        except jax.errors.UnexpectedTracerError:  # the cell reads a value of the loss function's from its closure
            unknown: Tree = np.array([call.length]), np.full(1, np.nan), np.full(1, np.nan)
            measurements.append(Measurements({}, TruncationCost(*unknown), call.length, None, reached=False))
            continue
        ordered = sorted(cells.items(), key=lambda item: item[1].order)
        measurements.append(
            Measurements({prefix + n: _summarised(c, call) for n, c in ordered}, truncation, call.length, size)
        )
    return measurements


def _summarised(cell: CellMeasurements, call: Unrolled) -> CellMeasurements:
    """The program hands over the gates' values as the sample."""
    if not (gates := cell.gate_sample):
        return cell
    with np.errstate(all="ignore"):
        summaries = {name: gate_summary(np, name, values, call.arrays["mask"]) for name, values in gates.items()}
    sample = {
        name: v.reshape(len(v), -1, v.shape[-1])[:SHOWN_STEPS, 0, :SHOWN_UNITS].copy() for name, v in gates.items()
    }
    return cell._replace(gates=summaries, gate_sample=sample)


def _measure(
    layer: Layer, window: int | None, call: Unrolled
) -> tuple[dict[str, CellMeasurements[Array]], TruncationCost]:
    """One loop makes all the backward passes, so that one gradient is compiled.

    The first is the whole loss's. One for each shorter window follows, and then one for the lags of each direction.
    """
    length, leading, mask = call.length, call.leading, call.arrays["mask"]
    valid = jnp.ones(leading, bool) if mask is None else mask

    def backward(size: Array, source: Array) -> tuple[Tree, list[Array], Flow]:
        def outputs(params: Tree, probe: Tree) -> tuple[list[Array], Tree]:
            result = run(layer, params, call.xs, probe=probe, cut=cuts(length, size), record=True, **call.arrays)
            return trees.inexact_leaves(result.ys), result.records

        _, pull_back, records = jax.vjp(outputs, call.params, zero_probe(layer, call.params, leading), has_aux=True)
        gradient, norms = pull_back(trees.inexact_leaves(lag.only_at(source, call.dys)))
        return records, trees.inexact_leaves(gradient), Flow(norms, None)  # type: ignore[arg-type]

    def one_pass(carry: Tree, job: Tree) -> tuple[Tree, Tree]:
        records, part, flow = backward(*job[1:])
        full = trees.select(job[0] == 0, part, carry[1])
        return (records, full), (compare(part, full, recurrent_only=True), flow)

    backward = jax.jit(backward)  # traced once, for its shapes and for the loop
    start = trees.zeros_like(jax.eval_shape(backward, jnp.int32(length), valid)[:2])
    sizes, directions = window_sizes(length, [window] if window else []), lag.directions(start[0])
    followed = [lag.sources(valid & (trees.norm(call.dys, leading) != 0), 1, way)[0] for way in directions]
    windows = np.array([*sizes[::-1], *[length] * len(directions)], np.int32)
    jobs = np.arange(len(windows)), windows, jnp.stack([jnp.ones_like(valid)] * len(sizes) + followed)
    (records, _), (costs, flows) = jax.lax.scan(one_pass, start, jobs)

    def lags(k: int) -> lag.LagCurves:
        sums = lag.sums_by_lag(jax.tree.map(lambda v: v[len(sizes) + k], flows), followed[k], valid, directions[k])
        return lag.geometric_means(jax.tree.map(lambda v: v[None], sums))

    curves = lag.by_direction(records, {way: lags(k) for k, way in enumerate(directions)})
    structure: Tree = jax.tree.structure(records, is_leaf=is_record)
    by_cell, whole = structure.flatten_up_to, jax.tree.map(lambda v: v[0], flows.state)
    parts = zip(records_by_name(records).items(), by_cell(curves.state), by_cell(whole), strict=True)
    cells = {name: _measure_cell(k, record, own, norms, mask) for k, ((name, record), own, norms) in enumerate(parts)}
    return cells, TruncationCost(jnp.asarray(sizes), *costs[len(sizes) - 1 :: -1].T)


def _measure_cell(order: int, record: Record, curves: Tree, norms: Tree, mask: Array | None) -> CellMeasurements[Array]:
    leading = (len(jax.tree.leaves(record.xs)[0]), *record.batch_shape)
    rows = tuple(range(1, len(leading)))
    floating = [name for name, leaf in trees.named_leaves(record.states).items() if trees.is_inexact(leaf)]
    lags = {name or "state": trees.named_leaves(curves)[name] for name in floating}
    horizons = jnp.array([lag.memory_horizon(curve) for curve in lags.values()] or [0])
    rates = jnp.array([lag.decay_rate(curve) for curve in lags.values()] or [np.nan])
    gradient, exponents = trees.norm(norms, leading), _exponents(record, leading)

    def largest(sequence: Tree) -> Array:
        sizes = trees.norm(record.in_forward_order(sequence), leading)
        return jnp.where(jnp.isnan(sizes), jnp.inf, sizes).max(rows)

    return CellMeasurements(
        order=order,
        backward=record.backward,
        lag=lags,
        decay_rate=rates[horizons.argmax()],
        horizon=horizons.max(),
        gradient_by_step=jnp.where(jnp.isnan(gradient), jnp.inf, gradient).max(rows),
        typical_gradient_by_step=gradient.mean(rows, where=mask),
        input_by_step=largest(record.xs),
        state_by_step=largest(record.states),
        gates=None,
        gate_sample=gates_of(record),
        lyapunov=exponents,
        units_alike=_units_alike(record),
        chrono=getattr(record.cell, "chrono", None) is not None,
        leaky=getattr(record.cell, "activation", None) == "leaky_relu",
        spectral_radius=radius_of(record),
        growth_rate=recurrence_of(record).growth_rate if exponents is None else jnp.exp(jnp.nanmean(exponents[:, 0])),
    )


def _exponents(record: Record, leading: tuple[int, ...]) -> Array | None:
    """Of as many rows as are cheap."""
    size = sum(v.size * (1 + trees.is_complex(v)) for v in trees.inexact_leaves(record.states)) // math.prod(leading)
    if not size or not has_rows(record.cell):
        return None
    count, along = min(EXPONENTS, size), (record.xs, record.entering, record.timeline.mask)
    if record.batch_shape:
        cost = math.prod(leading) // leading[1] * count * sum(v.size for v in jax.tree.leaves(record.params))
        rows = min(leading[1], MAX_SPECTRUM_ROWS, max(1, SPECTRUM_PRODUCTS // max(cost, 1)))
        along, leading = jax.tree.map(lambda v: v[:, :rows], along), (leading[0], rows, *leading[2:])
    wide = trees.cast_inexact(
        (record.params, *along), trees.real_dtype(jnp.float32, *trees.inexact_leaves(record.states))
    )
    try:
        return spectrum_along(record.cell, *wide, leading, count, None).reshape(-1, count)  # type: ignore[call-arg]
    except TypeError, ValueError:  # its parameters have rows too, as a decoder's memory does
        return None


def _units_alike(record: Record) -> Array:
    wide = [v for v in trees.inexact_leaves(record.states) if v.ndim > len(record.batch_shape) + 1 and v.shape[-1] > 1]
    alike = [jnp.abs(v - v[..., :1]).max() < 1e-3 * jnp.abs(v - v[:1]).max() for v in wide]
    return jnp.array(alike or [False]).all()
