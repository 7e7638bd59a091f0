"""Where a kernel finds each value.

No size is written into the code. Each is read from a table that comes with the call, so one kernel serves every
length, batch and width of a cell, and the code that a process holds stays bounded.
"""

import math
from collections.abc import Container
from typing import NamedTuple

from llvmlite import ir

from rnn_jax.compiler.graph import Node
from rnn_jax.compiler.native.code import I64, PTR, Code, Integer, Value
from rnn_jax.compiler.native.host import host
from rnn_jax.compiler.native.pairs import half
from rnn_jax.compiler.native.products import padded
from rnn_jax.compiler.native.program import Carry, Given, Matrix, Sum
from rnn_jax.compiler.native.rows import Source
from rnn_jax.compiler.native.schedule import Output, Schedule, Scratch
from rnn_jax.compiler.native.strategy import Strategy
from rnn_jax.compiler.native.team import Job
from rnn_jax.compiler.native.xla import HEADER
from rnn_jax.compiler.phases import Phase


class Walk(NamedTuple):
    """A source's first row in a chunk, and its strides in entries. None is a stride that is always 0."""

    start: Value
    step: Value | None
    row: Value | None


class Position(NamedTuple):
    """Where a kernel is. Steps and rows count from the start of the chunk and of the block."""

    instance: Value
    first_row: Value
    first_step: Value
    rows: Value  # in this block
    steps: Value  # in this chunk
    walks: dict[Source, Walk]
    step: Integer = 0
    row: Integer = 0


class Final(NamedTuple):
    """The result that takes a carry's last value."""

    carry: Carry


class Memory:
    def __init__(
        self,
        code: Code,
        job: Value,
        schedule: Schedule,
        strategy: Strategy,
        shape: tuple[int, int],
        mapped: Container[Node],
    ) -> None:
        self.code, self.schedule, self.strategy, self.mapped = code, schedule, strategy, mapped
        self.length, self.rows = shape
        self.sizes: list[int] = []
        self._table, self._arrays = (job.at(word, I64).load(PTR) for word in (Job.TABLE, Job.ARRAYS))

        self._sequences = {s.node for s in schedule.sources if isinstance(s, Given) and s.per_step}
        self.results: dict[Final | Output | Sum, tuple[int, ...]] = {
            **{Final(carry): (self.rows, carry.width) for carry in schedule.carries},
            **{output: (self.length, self.rows, output.width) for output in schedule.outputs},
            **{total.sum: (total.sum.height, total.sum.right.width) for total in schedule.totals},
        }
        self._places = {key: index for index, key in enumerate([*schedule.arguments, *self.results])}

        self._offsets: dict[Matrix | Source, int] = {}
        each = 0
        for owner in [*schedule.matrices, *(s for s in schedule.sources if isinstance(s, Scratch | Carry))]:
            self._offsets[owner] = each
            each += self._extent(owner)
        own_copies = not strategy.by_columns
        common, own = (0, each) if own_copies else (each, 0)
        own += self._pair_words()
        self.workspace_size = common + own * strategy.threads + 16  # with room to align it
        start = self._arrays.at(len(self._places), I64).load(I64)
        start, thread = ((start + 63) & -64).cast("inttoptr", PTR), code.arguments[1]
        self._workspace = start.at(thread * self.size(own * own_copies))
        self.pairs = start.at(thread * self.size(own) + self.size(each))  # the thread's own, for operands in pairs

    def size(self, value: int, kind: ir.Type = I64) -> Value:
        self.sizes.append(int(value))
        return self._table.at(HEADER + len(self.sizes) - 1, I64).load(kind)

    def array(self, key: Node | Final | Output | Sum, instance: Value) -> Value:
        """An argument or a result, for one member of a vmap. A sum has one for each slice of each member."""
        if isinstance(key, Node):
            stride = key.size * (self.length if key in self._sequences else 1) * (key in self.mapped)
        else:
            stride = math.prod(self.results[key])
        return self._arrays.at(self._places[key], I64).load(PTR).at(instance * self.size(stride))

    def packed(self, matrix: Matrix) -> Value:
        return self._workspace.at(self.size(self._offsets[matrix]))

    def enter_chunk(self, instance: Value, first_row: Value, first_step: Value, rows: Value, steps: Value) -> Position:
        """What depends on these alone is computed here, outside the hot loops."""
        at = Position(instance, first_row, first_step, rows, steps, {})
        given = [source.first for source in self.schedule.sources if isinstance(source, Given | Carry) and source.first]
        return at._replace(walks={source: self._walk(source, at) for source in [*self.schedule.sources, *given]})

    def address(self, source: Source, at: Position, next_step: bool = False) -> Value:
        """Of a row's first column."""
        source = self.schedule.home(source)
        (start, step_stride, row_stride), step = at.walks[source], at.step
        if isinstance(source, Carry):  # it takes turns between two places
            step = (at.first_step + step + int(next_step)) & 1
        if step_stride is not None:
            start = start.at(step_stride * step)
        if isinstance(source, Given) and source.first:
            start = (at.first_step + step).equals(0).select(at.walks[source.first].start, start)
        return start if row_stride is None else start.at(row_stride * at.row)

    def final(self, carry: Carry, at: Position) -> Value:
        return self.array(Final(carry), at.instance).at((at.first_row + at.row) * self.size(carry.width))

    def row_stride(self, source: Source, at: Position, phase: Phase) -> Value:
        """Between a product's rows: those of one step in the recurrence, and otherwise each row's steps in turn."""
        walk = at.walks[self.schedule.home(source)]
        stride = walk.row if phase == Phase.DURING else walk.step
        assert stride is not None
        return stride

    def _walk(self, source: Source, at: Position) -> Walk:
        if isinstance(source, Given | Output):
            start = self.array(source.node if isinstance(source, Given) else source, at.instance)
            if isinstance(source, Given) and not source.per_row:
                return Walk(start, None, None)
            row = self.size(source.width)
            if isinstance(source, Given) and not source.per_step:
                return Walk(start.at(at.first_row * row), None, row)
            step, late = self.size(self.rows * source.width), isinstance(source, Given) and source.first is not None
            return Walk(start.at((at.first_step - int(late)) * step + at.first_row * row), step, row)
        start, stride = self._workspace.at(self.size(self._offsets[source])), self.size(stride_for(source.width))
        if isinstance(source, Carry):
            return Walk(start, stride * self.size(self.strategy.block_rows), stride)
        return Walk(start, stride, stride * at.steps) if _lasts_a_chunk(source) else Walk(start, None, stride)

    def _pair_words(self) -> int:
        rows, totals = self.strategy.block_rows * self.strategy.chunk_steps, self.schedule.totals
        words = [rows * stride_for(half(m.shape[0])) for m in self.schedule.matrices if m.in_pairs]
        for total in (total.sum for total in totals if total.sum.in_pairs):
            words.append(half(rows) * (stride_for(total.height) + stride_for(total.right.width)))
        return max(words, default=0)

    def _extent(self, owner: Matrix | Source) -> int:
        if isinstance(owner, Matrix):
            return padded(owner.shape[0]) * padded(owner.shape[1])
        slots = 2 if isinstance(owner, Carry) else self.strategy.chunk_steps if _lasts_a_chunk(owner) else 1
        words = slots * self.strategy.block_rows * stride_for(owner.width)
        return words + host().lanes  # a product reads whole vectors


def _lasts_a_chunk(source: Source) -> bool:
    return isinstance(source, Scratch) and source.phases != {Phase.DURING}


def stride_for(width: int) -> int:
    """An odd number of cache lines, so that the rows spread over the cache's sets."""
    return (-(-width // 16) | 1) * 16
