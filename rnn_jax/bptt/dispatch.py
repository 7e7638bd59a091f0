"""Sends a layer's sequence to the scan that its options call for."""

import functools
from typing import Any

import jax

from rnn_jax import trees
from rnn_jax.bptt.autodiff import autodiff_scan
from rnn_jax.bptt.devices import scan_on_devices
from rnn_jax.bptt.dropout import cell_dropout
from rnn_jax.bptt.manual import manual_scan
from rnn_jax.bptt.protocols import Call, Cell, Layer, Record, Result, SequenceLayer
from rnn_jax.bptt.sequence import Rows, Steps
from rnn_jax.cells.base import SplitCell
from rnn_jax.trees import Tree


class _StepOnly:
    """Hides a built-in cell's split, for a subclass whose own `step` says something else."""

    def __init__(self, cell: Cell) -> None:
        self.step = cell.step


def is_split(layer: Layer) -> bool:
    """Whether the layer's hand-written parts describe its step."""
    if not isinstance(layer, SplitCell):
        return False
    owners = [next(k for k, c in enumerate(type(layer).__mro__) if name in vars(c)) for name in ("forward", "backward")]
    return type(layer).step is SplitCell.step and owners[0] >= owners[1]


def run_layer(layer: Layer, params: Tree, xs: Tree, call: Call) -> Result:
    """Run a cell or a whole-sequence layer on inputs that `unroll` has checked."""
    if isinstance(layer, SequenceLayer):
        return layer.run_sequence(params, xs, call)
    method, mask, noise = call.method, call.timeline.mask, None
    xs = trees.keep(mask, xs)  # padding, NaN included, reaches no product
    cell: Any = layer
    if is_split(layer):
        cell.check_input(params, xs, (len(xs), *call.batch_shape))
        if call.key is not None:
            params, xs, noise = cell_dropout(cell, call.key, params, xs, call.state.h)
    else:
        _check_step(layer, params, call.state, xs)
        cell = _StepOnly(layer)
    steps = Steps(xs, call.timeline, call.probe)
    by_hand = method.gradient == "manual" and not method.record and steps.length > 0
    scan = functools.partial(manual_scan if by_hand else autodiff_scan, cell, method)
    rows = Rows(call.state, call.restart, noise)
    state, ys = scan_on_devices(scan, call.batch_shape, params, rows, steps, independent_rows=is_split(layer))
    if not method.record:
        return Result(state, trees.keep(mask, ys))
    ys, entering, states = ys
    return Result(
        state, trees.keep(mask, ys), Record(params, xs, entering, states, call.timeline, layer, call.batch_shape)
    )


def _check_step(cell: Cell, params: Tree, state: Tree, xs: Tree) -> None:
    def describe(tree: Tree) -> Tree:
        return jax.tree.map(lambda v: f"{v.dtype}{list(v.shape)}", tree)

    x = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape[1:], v.dtype), xs)
    state = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype), state)
    result = jax.eval_shape(lambda state, x: cell.step(params, state, x), state, x)
    if not (isinstance(result, tuple | list) and len(result) == 2 and describe(result[0]) == describe(state)):
        raise TypeError(
            f"{type(cell).__name__}.step must return (state, y) with a state like the one it was given, "
            f"{describe(state)}; it returned {describe(result)}"
        )
