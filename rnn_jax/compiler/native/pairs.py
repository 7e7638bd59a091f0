"""Products of bfloat16 numbers, on processors that multiply two pairs of them in each lane.

A word holds the terms k and k + half of a sum. So a product has half its depth, and is otherwise a plain one.
"""

import functools

from llvmlite import ir

from rnn_jax.compiler.native import host
from rnn_jax.compiler.native.code import F32, I32, I64, PTR, VOID, Code, Value, vector
from rnn_jax.compiler.native.products import Strided, write_multiply

MULTIPLY_PAIRS, _PAIR = "rnn_jax_multiply_pairs", "rnn_jax_pair"


def half[T: (int, Value)](depth: T) -> T:
    return (depth + 1) >> 1


def paired(first: Value, second: Value) -> Value:
    """Of floats that are already rounded to bfloat16."""
    low, high = (v.cast("bitcast", I32) for v in (first, second))
    return (((low >> 16) & 0xFFFF) | (high & -0x10000)).cast("bitcast", F32)


def pair_columns(code: Code, source: Strided, rows: Value, columns: Value, target: Strided) -> None:
    _load()
    code.call(_PAIR, VOID, *target[:2], *source[:2], half(columns), rows, half(columns), rows, columns >> 1)


def pair_rows(code: Code, source: Strided, rows: Value, columns: Value, target: Strided) -> None:
    _load()
    code.call(_PAIR, VOID, *target[:2], *source[:2], half(rows) * source.row, half(rows), columns, rows >> 1, columns)


@functools.cache
def _load() -> None:
    module = ir.Module()
    write_multiply(module, MULTIPLY_PAIRS, _multiply_add)
    _write_pair(module)
    host.load(str(module), MULTIPLY_PAIRS, _PAIR)


def _multiply_add(left: Value, right: Value, total: Value) -> Value:
    code, halves = left.code, ir.VectorType(_Bfloat(), 2 * host.host().lanes)
    pairs = (Value(code, code.builder.bitcast(v.raw, halves)) for v in (left, right))
    return code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def _write_pair(module: ir.Module) -> None:
    """The second terms lie `apart` from the first. They may have fewer rows or columns, and are then zeros."""
    code = Code(module, _PAIR, [PTR, I64, PTR, *[I64] * 6])
    target, target_row, source, source_row, apart, rows, columns, second_rows, second_columns = code.arguments
    lanes = host.host().lanes
    with code.range(0, rows) as row:
        first, paired_row = source.at(row * source_row), target.at(row * target_row)
        seconds = (row < second_rows).select(second_columns, 0)
        with code.range(0, seconds & -lanes, lanes) as column:
            paired_row.at(column).store(paired(*(at.at(column).load(vector(F32)) for at in (first, first.at(apart)))))
        with code.range(seconds & -lanes, columns, lanes) as column:
            masks = [code.first_lanes((width - column).at_most(lanes)) for width in (columns, seconds)]
            terms = zip((first, first.at(apart)), masks, strict=True)
            paired_row.at(column).store(paired(*(at.at(column).load(vector(F32), mask) for at, mask in terms)))
    code.finish()
