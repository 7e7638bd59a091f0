"""Sends a layer's sequence to the scan that its options call for."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.autodiff import autodiff_scan
from rnn_jax.bptt.bodies import Arguments
from rnn_jax.bptt.checks import check_integers
from rnn_jax.bptt.devices import scan_on_devices
from rnn_jax.bptt.draws import step_keys, takes_keys
from rnn_jax.bptt.dropout import cell_dropout
from rnn_jax.bptt.manual import manual_scan
from rnn_jax.bptt.options import Method
from rnn_jax.bptt.protocols import Call, Record, Result, Runnable, Sequential
from rnn_jax.bptt.sequence import Rows, Steps, enter, recomputing, repeat_last_valid
from rnn_jax.bptt.step import Step
from rnn_jax.cells.arrays import take_rows
from rnn_jax.cells.base import BuiltInCell, is_built_in
from rnn_jax.cells.protocols import Stepping
from rnn_jax.compiler.lookups import worth_folding
from rnn_jax.compiler.running import refuse_native
from rnn_jax.trees import Tree


def run_layer(layer: Runnable, params: Tree, xs: Tree, call: Call, table: Array | None = None) -> Result:
    """Run a cell or a whole-sequence layer on inputs that `unroll` has checked: on `table[xs]`, if there is a table."""
    if table is not None and not _looks_up_in_the_loop(layer, params, table, xs, call):
        xs, table = trees.keep(call.timeline.mask, take_rows(table, trees.keep(call.timeline.mask, xs))), None
    if isinstance(layer, Sequential):
        return layer.run_sequence(params, xs, call)
    rows, cell = Rows(call.state, call.restart, None), layer
    if call.batch_is_guessed and table is None:
        check_integers(cell, params, xs, call.batch_shape)
    keys, dropout_key = None, call.key
    if takes_keys(cell) and call.key is not None:
        keys, dropout_key = step_keys(call.key, jax.tree.leaves(xs)[0].shape[0])
    if isinstance(cell, BuiltInCell):
        if is_built_in(cell) and table is None:
            xs = cell.checked_input(params, xs, (xs.shape[0], *call.batch_shape))
        if any(map(trees.is_complex, jax.tree.leaves(params))):
            xs, rows = trees.cast_inexact((xs, rows), jnp.result_type(*trees.inexact_leaves(params)))
        if dropout_key is not None:
            params, xs, noise = cell_dropout(cell, dropout_key, params, xs, rows.state)
            rows = rows._replace(noise=noise)
    steps, scan = Steps(xs, call.timeline, call.probe, keys), functools.partial(_scan, cell, call.method)
    apart = is_built_in(cell) and keys is None  # a part of the rows would draw the same numbers as every other
    state, (ys, states) = scan_on_devices(scan, call.batch_shape, (table, params), rows, steps, independent_rows=apart)
    if isinstance(cell, BuiltInCell) and cell.repeat_when_masked and call.timeline.mask is not None:
        ys = repeat_last_valid(call.timeline.mask, ys)
    if not call.method.record:
        return Result(state, ys)
    before = jax.tree.map(lambda first, later: jnp.concatenate([first[None], later])[:-1], rows.state, states)
    entering = jax.vmap(enter, (0, None, 0))(before, rows.restart, call.timeline)
    xs = trees.keep(call.timeline.mask, xs)
    return Result(state, ys, Record(params, xs, entering, states, call.timeline, layer, call.batch_shape))


def _looks_up_in_the_loop(layer: Runnable, params: Tree, table: Array, ids: Array, call: Call) -> bool:
    """There the compiler sees the lookup, and folds the table into the products that read its rows."""
    if isinstance(layer, Sequential) or call.method.record or call.method.options["gradient"] == "autodiff":
        return False
    drops_inputs = isinstance(layer, BuiltInCell) and call.key is not None and layer.dropout.input
    one_type = all(v.dtype == table.dtype for v in trees.inexact_leaves(params)) and not trees.is_complex(table)
    return one_type and not drops_inputs and ids.shape[1:] == call.batch_shape and worth_folding(table.shape, ids.size)


def _scan(
    cell: Stepping, method: Method, batch_shape: tuple[int, ...], params: Tree, rows: Rows, steps: Steps
) -> tuple[Tree, Tree]:
    x, key = jax.tree.map(lambda v: jnp.zeros(v.shape[1:], v.dtype), (steps.xs, steps.draws))
    inputs, options = (params, rows.noise, rows.state, x, key), method.options
    step, captured, draw = Step.trace(cell, options["product_dtype"], *trees.structs(inputs))

    def drawn(steps: Steps) -> Steps:
        return steps if key is None else steps._replace(draws=jax.vmap(draw)(steps.draws))

    draws = None if key is None else jax.eval_shape(jax.vmap(draw), trees.structs(steps.draws))
    obstacle = _obstacle(step, method, (params, rows, steps._replace(draws=draws)))
    if obstacle is None:
        steps = _with_a_cut_for_each_row(steps, rows.state, batch_shape)
    elif trees.varying_axes(steps):  # the plain scan runs the step under `shard_map`'s types
        step, captured, draw = Step.trace(cell, options["product_dtype"], *trees.varying_alike(inputs))
    params = (captured, params)
    if method.observer is not None:
        method.observer(cell, obstacle, step, method, batch_shape, Arguments.of(params, rows, drawn(steps)))
    elif obstacle and options["loop"] == "native":
        raise refuse_native(obstacle)

    def scan(params: Tree, rows: Rows, steps: Steps) -> tuple[Tree, Tree]:
        """It draws for its own steps, so `checkpoint` keeps only the keys."""
        return (autodiff_scan if obstacle else manual_scan)(step, method, batch_shape, params, rows, drawn(steps))

    if options["checkpoint"] is None or not steps.length:
        return scan(params, rows, steps)
    return recomputing(scan, options["checkpoint"], params, rows, steps)


def _obstacle(step: Step, method: Method, arguments: tuple[Tree, Rows, Steps]) -> str | None:
    """Why the plain scan must run, if it must."""
    if method.options["gradient"] == "autodiff":
        return 'gradient="autodiff" differentiates a plain scan'
    if not all(isinstance(size, int) for v in jax.tree.leaves(arguments) for size in v.shape):
        return "a size is symbolic"
    if any(map(trees.is_key, jax.tree.leaves(arguments[2].draws))):
        return "the step uses its key where it cannot be drawn from ahead of the loop, such as within control flow"
    return step.obstacle if arguments[2].length else "there are no steps"


def _with_a_cut_for_each_row(steps: Steps, state: Tree, batch_shape: tuple[int, ...]) -> Steps:
    """A native loop knows only arrays that have rows."""
    cut = steps.timeline.cut
    if cut is None or any(v.shape[: len(batch_shape)] != batch_shape for v in jax.tree.leaves(state)):
        return steps
    cut = jnp.broadcast_to(cut.reshape(-1, *[1] * len(batch_shape)), (len(cut), *batch_shape))
    return steps._replace(timeline=steps.timeline._replace(cut=cut))
