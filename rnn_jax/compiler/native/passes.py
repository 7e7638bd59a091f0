"""Writes what one row does between products: loops over its columns, with their stores and reductions."""

import itertools
import math
from collections.abc import Sequence

from rnn_jax.compiler.native import arithmetic
from rnn_jax.compiler.native.code import F32, I32, I64, Integer, Value, Variable, vector
from rnn_jax.compiler.native.host import host
from rnn_jax.compiler.native.memory import Memory, Position
from rnn_jax.compiler.native.program import Given, Reduction
from rnn_jax.compiler.native.rows import Expr, Source, parts
from rnn_jax.compiler.native.schedule import Output, Pass

_NEUTRAL = {"add": 0.0, "max": -math.inf, "min": math.inf}


def write_row(memory: Memory, passes: Sequence[Pass], at: Position, ahead: int) -> None:
    """`ahead` is 1 or -1: the way to the step whose rows are fetched into the cache meanwhile."""
    code = memory.code
    for _, together in itertools.groupby(passes, lambda own: own.stage):
        group = list(together)
        reductions = dict.fromkeys(reduction for own in group for _, reduction in own.folds)
        totals = {r: Variable(code.constant(vector(F32), _NEUTRAL[r.op])) for r in reductions}
        for own in group:
            _Writer(memory, own, at, totals).write(ahead)
        for reduction, total in totals.items():
            memory.address(reduction, at).store(_across_lanes(reduction.op, total.get()))


def _across_lanes(op: str, v: Value) -> Value:
    lanes = host().lanes
    for level in range(lanes.bit_length() - 1):
        v = arithmetic.OPERATIONS[op](v, v.shuffle(v, [k ^ (1 << level) for k in range(lanes)]))
    return v.lane(0)


class _Writer:
    def __init__(self, memory: Memory, own: Pass, at: Position, totals: dict[Reduction, Variable]) -> None:
        self.memory, self.code, self.own, self.at, self.totals = memory, memory.code, own, at, totals
        self.rows: dict[tuple[Source, bool], Value] = {}
        self.pointers: dict[Expr, Value] = {}
        self.uniform: dict[Expr, Value] = {}

    def write(self, ahead: int) -> None:
        code, lanes = self.code, host().lanes
        # What is the same in every column is computed before the loop.
        for e in (part for root, _ in [*self.own.stores, *self.own.folds] for part in parts(root)):
            if e.uniform:
                self._value(e, self.uniform, None, None)
            elif e.op == "load":
                self._pointer(e)
        targets = [self._row(place.source, True).at(self._offset(place.offset)) for _, place in self.own.stores]
        width = self.memory.size(self.own.width)
        whole = width & -lanes
        streams = [(e.place[0], pointer, False) for e, pointer in self.pointers.items() if e.op == "load"]
        streams += [(place.source, target, True) for (_, place), target in zip(self.own.stores, targets, strict=True)]
        coming = [
            (pointer.at(stride * ahead), written)
            for source, pointer, written in streams
            if isinstance(source, Given | Output) and (stride := self.at.walks[source].step) is not None
        ]
        with code.range(0, whole, lanes) as column:
            for pointer, written in coming:
                pointer.at(column).prefetch(written)
            self._columns(targets, column, None)
        with code.when(whole < width):
            self._columns(targets, whole, code.first_lanes(width - whole))

    def _columns(self, targets: list[Value], column: Value, mask: Value | None) -> None:
        known = dict(self.uniform)
        values = [self._value(e, known, column, mask) for e, _ in self.own.stores]
        for e, reduction in self.own.folds:
            total, term = self.totals[reduction], self._value(e, known, column, mask)
            term = term if mask is None else mask.select(term, _NEUTRAL[reduction.op])
            total.set(arithmetic.OPERATIONS[reduction.op](total.get(), term))
        for (e, _), target, value in zip(self.own.stores, targets, values, strict=True):
            target.at(column).store(value.cast("zext", I32) if e.kind == "bool" else value, mask)

    def _offset(self, columns: int) -> Integer:
        return columns and self.memory.size(columns)

    def _row(self, source: Source, written: bool) -> Value:
        if (source, written) not in self.rows:
            self.rows[source, written] = self.memory.address(source, self.at, next_step=written)
        return self.rows[source, written]

    def _pointer(self, e: Expr) -> Value:
        if e not in self.pointers:
            source, offset = e.place
            row = self._row(source, False)
            if e.args:
                index = self._value(e.args[0], self.uniform, None, None).lane(0).cast("sext", I64)
                stride = self.at.walks[self.memory.schedule.home(source)].row
                row = row.at(index * (self.memory.size(source.width) if stride is None else stride))
            self.pointers[e] = row.at(self._offset(offset))
        return self.pointers[e]

    def _value(self, e: Expr, known: dict[Expr, Value], column: Value | None, mask: Value | None) -> Value:
        if e in known:
            return known[e]
        element = F32 if e.kind == "float" else I32
        if e.op == "scalar":  # it may be a size, as in a mean
            value = (self.memory.size(e.number, element) if e.number else self.code.constant(element, 0)).splat()
        elif e.op == "entry":
            value = self._pointer(e).load(element).splat()
        elif e.op == "load":
            assert column is not None
            value = self._pointer(e).at(column).load(vector(element), mask)
        else:
            value = arithmetic.apply(e, *(self._value(arg, known, column, mask) for arg in e.args))
        known[e] = value.differs(0) if e.kind == "bool" and value.element == I32 else value
        return known[e]
