"""Reads a loop's graph as a program for one row, or says why it is none."""

import math
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnn_jax.compiler.graph import LAYOUT, POINTWISE, REDUCTIONS, SEVERAL, Node, ancestors
from rnn_jax.compiler.loop import Loop
from rnn_jax.compiler.native import layout
from rnn_jax.compiler.native.host import host
from rnn_jax.compiler.native.layout import Axes, Batched, mixing
from rnn_jax.compiler.native.pixels import rows_ahead
from rnn_jax.compiler.native.program import (
    Carry,
    Given,
    Neighbours,
    Product,
    Program,
    Reduction,
    Sum,
    matrices,
    other_axes,
)
from rnn_jax.compiler.native.rows import Expr, Kind, Row, Unsupported, expr, joined, pointwise, scalar
from rnn_jax.compiler.phases import Split, pools

MAX_GROUPS = 16  # of features, each with a product or a reduction of its own

_KINDS: dict[str, Kind] = {"float32": "float", "bfloat16": "float", "bool": "bool"}
_KINDS |= dict.fromkeys(("int32", "int16", "int8", "uint16", "uint8"), "int")
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Narrow types are held in 32 bits, so they allow only what cannot overflow or round.
_EXACT = _COMPARISONS | {"select_n", "convert_element_type", "max", "min", "clamp"}
_OPERATIONS = {
    "float32": POINTWISE - {"real", "imag", "conj", "complex"},
    "int32": _EXACT
    | {"add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "and", "or", "xor", "not"}
    | {"bitcast", "shift_right_arithmetic"},
    "bool": {"and", "or", "xor", "not", "eq", "ne", "select_n", "convert_element_type"},
}


def read_program(loop: Loop, split: Split, pixels: int = 1) -> Program:
    """Rows may read each other within runs of `pixels`."""
    return _Reader(loop, split, pixels).program()


def _kind(node: Node) -> Kind:
    if str(node.dtype) not in _KINDS:
        raise Unsupported(f"it computes in {node.dtype}" if node.dtype != SEVERAL else f"it uses `{node.op}`")
    if not node.size:
        raise Unsupported("it has an empty array")
    return _KINDS[str(node.dtype)]


class _Reader:
    def __init__(self, loop: Loop, split: Split, pixels: int) -> None:
        self.loop, self.split, self.rows, self.pixels = loop, split, math.prod(loop.batch_shape), pixels
        self.neighbours: dict[Row, Neighbours] = {}
        self.values: dict[Node, Batched] = {}
        self.arrays: dict[tuple[Node, int, bool], Given] = {}

    def program(self) -> Program:
        loop = self.loop
        if not (self.rows and loop.length):
            raise Unsupported("it has no rows or no steps")
        carries = [Carry(*self._row_type(node), self._leading(node)) for node in loop.inputs.carries]
        for node, carry in zip(loop.inputs.carries, carries, strict=True):
            self.values[node] = Batched(Row.of(carry), node.shape, layout.leading_axes(node.shape, loop.batch_shape))
        return Program(
            [(carry, self._result(node)) for carry, node in zip(carries, loop.results.carries, strict=True)],
            [self._result(node) for node in loop.results.outputs],
            {node: self._sum(node) for node in self.split.summed},
            self.pixels,
        )

    def _row_type(self, node: Node) -> tuple[int, Kind]:
        layout.leading_axes(node.shape, self.loop.batch_shape)
        return node.size // self.rows, _kind(node)

    def _leading(self, node: Node, per_step: bool = False) -> Given:
        first = self._leading(self.loop.lagged[node]) if node in self.loop.lagged else None
        return Given(*self._row_type(node), node, per_step, True, first)

    def _array(self, node: Node, width: int = 0, per_row: bool = False) -> Given:
        return self.arrays.setdefault((node, width, per_row), Given(width, _kind(node), node, per_row=per_row))

    def _value(self, root: Node) -> Batched:
        for node in ancestors([root], self.values):
            if node.varies:
                self.values[node] = self._read(node)
        return self.values[root]

    def _result(self, node: Node) -> Row:
        axes = layout.leading_axes(node.shape, self.loop.batch_shape)
        value = self._value(node) if node.varies else self._constant(node, node.shape, axes)
        if value.batch_axes != axes:
            raise mixing(node)
        return value.row

    def _constant(self, node: Node, shape: tuple[int, ...], axes: Axes) -> Batched:
        """A constant, broadcast to `shape`."""
        width = math.prod(layout.row_shape(shape, axes))
        if node.scalar is not None:
            return Batched(Row(((width, scalar(node.scalar, _kind(node))),)), shape, axes)
        per_row = not all(layout.same_along(node, axis) for axis in axes)

        def by_rows(v: Array) -> Array:
            v = jnp.moveaxis(jnp.broadcast_to(v, shape), axes, range(len(axes)))
            return (v if per_row else v[(0,) * len(axes)]).reshape(-1)

        return Batched(Row.of(self._array(self.loop.graph.trace(by_rows, node), width, per_row)), shape, axes)

    def _read(self, node: Node) -> Batched:
        _kind(node)
        if node.op == "input":
            axes = layout.leading_axes(node.shape, self.loop.batch_shape)
            return Batched(Row.of(self._leading(node, per_step=True)), node.shape, axes)
        readers = [
            (POINTWISE, self._pointwise),
            (LAYOUT, self._moved),
            (REDUCTIONS, self._reduced),
            ({"dot_general"}, self._product),
            ({"gather"}, self._looked_up),
        ]
        for ops, read in readers:
            if node.op in ops:
                return read(node)
        raise Unsupported(f"it uses `{node.op}`")

    def _batch_axes(self, node: Node) -> Axes:
        """Those of the varying arguments, which must agree."""
        found = {self._value(arg).batch_axes for arg in node.args if arg.varies}
        if len(found) != 1:
            raise mixing(node)
        return found.pop()

    def _pointwise(self, node: Node) -> Batched:
        axes, given = self._batch_axes(node), str(node.args[-1].dtype)
        kind, op, detail = _kind(node), node.op, node.params.get("y", node.params.get("rounding_method"))
        narrowed = op == "convert_element_type" and kind == "int" and node.dtype != np.int32 and given != "bool"
        if op not in _OPERATIONS.get(given, _EXACT) or narrowed or (op == "select_n" and node.args[0].dtype != bool):
            raise Unsupported(f"it uses `{op}` on {given}")
        rows = [
            layout.broadcast(self.values[v], node.shape) if v.varies else self._constant(v, node.shape, axes).row
            for v in node.args
        ]
        if op == "pow" and (power := node.args[1].scalar) is not None and power in range(-8, 9):
            op, rows, detail = "integer_pow", rows[:1], int(power.item())
        if op == "convert_element_type":
            detail = str(node.dtype)
        return Batched(pointwise(op, kind, *rows, detail=detail), node.shape, axes)

    def _moved(self, node: Node) -> Batched:
        axes = self._batch_axes(node)
        values = [
            self.values[v] if v.varies else self._constant(v, v.shape, axes if v.shape else ()) for v in node.args
        ]
        if node.op == "pad" and any(any(node.params["padding_config"][axis]) for axis in axes):
            return self._shifted(node, *values)
        return layout.move(node, values)

    def _shifted(self, node: Node, value: Batched, fill: Batched) -> Batched:
        config, axes = node.params["padding_config"], value.batch_axes
        sizes, shifts = [value.shape[axis] for axis in axes], [config[axis][0] for axis in axes]
        reach = max(math.prod(sizes[k:]) for k, axis in enumerate(axes) if any(config[axis]))
        if self.pixels % reach or any(config[axis][1:] != (-config[axis][0], 0) for axis in axes):
            raise mixing(node)
        kind = _kind(node)
        ahead = Row.of(self._array(self.loop.graph.trace(lambda: rows_ahead(sizes, shifts)), 1, True)).runs[0][1]
        source = self.neighbours.setdefault(value.row, Neighbours(value.row.width, kind, value.row))
        inside, outside = expr("ne", "bool", ahead, scalar(0, "int")), fill.row.runs[0][1]
        row = Row(((source.width, expr("select_n", kind, inside, outside, Row.of(source, ahead).runs[0][1])),))
        rest = [(0, 0, 0) if axis in axes else widths for axis, widths in enumerate(config)]
        return layout.move(replace(node, params={"padding_config": rest}), [value._replace(row=row), fill])

    def _reduced(self, node: Node) -> Batched:
        value, axes = self.values[node.args[0]], node.params["axes"]
        if set(axes) & set(value.batch_axes):
            raise mixing(node)
        if node.dtype != np.float32:
            raise Unsupported(f"it uses `{node.op}` on {node.dtype}")
        kept, op = other_axes(value.shape, axes), node.op.removeprefix("reduce_").replace("sum", "add")
        batch_axes = tuple(map(kept.index, value.batch_axes))
        if node.size == node.args[0].size:
            return Batched(value.row, node.shape, batch_axes)
        if node.size // self.rows <= MAX_GROUPS:
            rows = [Row.of(Reduction(1, "float", op, row)) for row in value.grouped(kept, axes, MAX_GROUPS)]
            return Batched(joined([row.runs[0] for row in rows]), node.shape, batch_axes)
        total, *rest = value.grouped(axes, kept, MAX_GROUPS)
        for row in rest:
            total = pointwise(op, "float", total, row)
        return Batched(total, node.shape, batch_axes)

    def _product(self, node: Node) -> Batched:
        contracted, paired = node.params["dimension_numbers"]
        side = int(node.args[1].varies)
        weights, value = node.args[1 - side], self.values[node.args[side]]
        if weights.varies:
            raise Unsupported("it multiplies two arrays that both change from step to step")
        if node.dtype != np.float32 or {_kind(arg) for arg in node.args} != {"float"}:
            raise Unsupported(f"it has a product in {node.args[side].dtype}")
        if set(value.batch_axes) & {*contracted[side], *paired[side]}:
            raise mixing(node)
        free = other_axes(value.shape, (*contracted[side], *paired[side]))
        blocks = matrices(self.loop.graph, weights, paired[1 - side], contracted[1 - side], self._array)
        blocks = [block._replace(in_pairs=_in_pairs(node)) for block in blocks]
        operands = value.grouped([*paired[side], *free], contracted[side], MAX_GROUPS)
        each = len(operands) // len(blocks)
        products = [
            Product(blocks[0].shape[1], "float", row, blocks[k // each], self.split.phases[node])
            for k, row in enumerate(operands)
        ]
        row = joined([Row.of(product).runs[0] for product in products])
        if side:  # the weights' axes come before the operand's
            shape = (len(blocks), each, -1)
            row = layout.rearranged([row], lambda v: v.reshape(shape).transpose(0, 2, 1))
        start = len(node.shape) - len(free) if side else len(paired[0])
        return Batched(row, node.shape, tuple(start + free.index(axis) for axis in value.batch_axes))

    def _index(self, node: Node, table: Node, first_axes: tuple, window: tuple) -> tuple[Expr, Expr]:
        """For a gather or scatter of one whole row of a table: the nearest index in range, and whether it counts."""
        indices = node.args[1]
        row_axes = tuple(range(len(indices.shape) - 1, len(indices.shape) + len(table.shape) - 2))
        whole_rows = set(first_axes) == {(0,)} and tuple(window) == row_axes
        if table.varies or not (indices.varies and whole_rows and indices.size == self.rows):
            raise Unsupported(f"its `{node.op}` does not take one row of a constant table for each row of the batch")
        index = self._value(indices).row.runs[0][1]
        nearest = expr("clamp", "int", scalar(0, "int"), index, scalar(table.shape[0] - 1, "int"))
        return nearest, expr("eq", "bool", nearest, index)

    def _looked_up(self, node: Node) -> Batched:
        table, numbers = node.args[0], node.params["dimension_numbers"]
        whole = tuple(node.params["slice_sizes"]) == (1, *table.shape[1:])
        first_axes = (numbers.start_index_map, numbers.collapsed_slice_dims if whole else ())
        index, inside = self._index(node, table, first_axes, numbers.offset_dims)
        row = Row.of(self._array(table, table.size // table.shape[0]), index)
        if node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            inside_row, fill = (
                Row(((row.width, e),)) for e in (inside, scalar(node.params["fill_value"], _kind(node)))
            )
            row = pointwise("select_n", _kind(node), inside_row, fill, row)
        return Batched(row, node.shape, self.values[node.args[1]].batch_axes)

    def _sum(self, node: Node) -> tuple[list[Sum], Callable[[Array], Array]]:
        if node.dtype != np.float32:
            raise Unsupported(f"it adds up gradients in {node.dtype}")
        if not pools(node):
            if self.rows > 1:
                raise Unsupported(f"a parameter's gradient comes from `{node.op}`, which is no sum over the rows")
            return [Sum(None, self._result_of_one_row(node), 1)], lambda v: v.reshape(node.shape)
        if node.op == "scatter-add":
            return [self._scattered(node)], lambda v: v.reshape(node.shape)
        values = [self._value(arg) for arg in node.args]
        if node.op == "reduce_sum":
            if not set(values[0].batch_axes) <= set(node.params["axes"]):
                raise Unsupported("a parameter has an entry for each row of the batch")
            return [Sum(None, values[0].row, 1)], lambda v: v.reshape(values[0].row_shape).sum(node.params["axes"])
        contracted, paired = node.params["dimension_numbers"]
        places = [
            [axes.index(k) for k in v.batch_axes if k in axes] for v, axes in zip(values, contracted, strict=True)
        ]
        if places[0] != places[1] or any(len(places[0]) != len(v.batch_axes) for v in values):
            raise mixing(node)
        lefts, rights = (
            v.grouped([*outer, *axes], other_axes(v.shape, (*outer, *axes)), MAX_GROUPS)
            for v, outer, axes in zip(values, paired, contracted, strict=True)
        )
        groups = math.prod(node.shape[: len(paired[0])])
        sums = [Sum(left, right, left.width, _in_pairs(node)) for left, right in zip(lefts, rights, strict=True)]
        return sums, lambda v: v.reshape(groups, len(sums) // groups, -1).sum(1).reshape(node.shape)

    def _result_of_one_row(self, node: Node) -> Row:
        return (self._value(node) if node.varies else self._constant(node, node.shape, ())).row

    def _scattered(self, node: Node) -> Sum:
        (table, indices, updates), numbers = node.args, node.params["dimension_numbers"]
        whole = updates.size == self.rows * table.size // table.shape[0]
        first_axes = (numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims if whole else ())
        index, inside = self._index(node, table, first_axes, numbers.update_window_dims)
        if self._value(updates).batch_axes != self.values[indices].batch_axes:
            raise mixing(node)
        if node.params["mode"] != lax.GatherScatterMode.CLIP:
            index = expr("select_n", "int", inside, scalar(-1, "int"), index)
        return Sum(index, self.values[updates].row, table.shape[0])


def _in_pairs(product: Node) -> bool:
    return host().multiplies_pairs and all(arg.dtype == jnp.bfloat16 for arg in product.args)
