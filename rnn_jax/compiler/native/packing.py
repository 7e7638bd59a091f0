"""Copies a matrix into panels, each [padded depth, its vectors], so that a product reads it in order."""

from collections.abc import Iterable

from llvmlite import ir

from rnn_jax.compiler.native.code import F32, I64, PTR, VOID, Code, Integer, Value, Variable, vector
from rnn_jax.compiler.native.functions import to_bfloat16
from rnn_jax.compiler.native.host import host
from rnn_jax.compiler.native.pairs import half, paired
from rnn_jax.compiler.native.products import Panels, padded

PACK = "rnn_jax_pack"


def pack(
    code: Code,
    source: Value,
    depth: Value,
    strides: Iterable[Value],
    panels: Panels[Value],
    target: Value,
    *bfloat16: Integer,
) -> None:
    """One of the two strides must be 1. `bfloat16` is a matrix's `rounded` and `in_pairs`."""
    code.call(PACK, VOID, source, depth, *strides, *panels, target, *bfloat16)


def write_pack(module: ir.Module) -> None:
    """It moves squares of lanes x lanes entries, and reads along the source's lines as far as it can."""
    code = Code(module, PACK, [PTR, *[I64] * 7, PTR, I64, I64])
    source, terms, row_stride, column_stride, *panel_fields, target, rounded, in_pairs = code.arguments
    depth = in_pairs.differs(0).select(half(terms), terms)
    panels, lanes = Panels(*panel_fields), host().lanes
    transposed = column_stride.differs(1)
    band, line_stride = transposed.select(depth, lanes), transposed.select(column_stride, row_stride)
    with code.range(0, depth, band) as top, code.range(panels.first, panels.stop) as panel:
        first_column, vectors = panels.span(panel)
        with code.range(0, vectors) as v, code.range(top, top + band, lanes) as k:
            column = first_column + v * lanes
            left = (depth - k, panels.columns - column)
            lines, mask = transposed.select(left[1], left[0]), code.first_lanes(transposed.select(*left).at_most(lanes))
            corner = source.at(k * row_stride + column * column_stride)
            # Past the matrix's edge the last line is read again; no product uses those entries.
            square = [
                Variable(corner.at((lines - 1).at_most(line) * line_stride).load(vector(F32), mask))
                for line in range(lanes)
            ]
            with code.when(rounded.differs(0)):
                for line in square:
                    line.set(to_bfloat16(line.get()))
            with code.when(in_pairs.differs(0)):
                seconds = terms - depth - k  # those that are missing count as zeros
                for number, line in enumerate(square):
                    there = transposed.select(left[1], seconds) > number
                    count = there.select(transposed.select(seconds, left[1]).at_most(lanes), 0)
                    second = corner.at(depth * row_stride + number * line_stride)
                    line.set(paired(line.get(), to_bfloat16(second.load(vector(F32), code.first_lanes(count)))))
            with code.when(transposed):
                for line, value in zip(square, _transpose([line.get() for line in square]), strict=True):
                    line.set(value)
            for offset, line in enumerate(square):
                target.at(first_column * padded(depth) + ((k + offset) * vectors + v) * lanes).store(line.get())
    code.finish()


def _transpose(lines: list[Value]) -> list[Value]:
    """Interleaving the two halves, log2(lanes) times over."""
    count, half = len(lines), len(lines) // 2
    orders = [[start + k // 2 + count * (k % 2) for k in range(count)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        lines = [lines[k].shuffle(lines[k + half], order) for k in range(half) for order in orders]
    return lines
