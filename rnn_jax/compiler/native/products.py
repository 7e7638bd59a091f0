"""The matrix product, C (+)= A B, in tiles whose sums stay in registers.

B's columns come in panels of a few vectors. Each entry of C is summed in an order that depends on the shapes alone, so
threads may divide the rows and the panels in any way.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from rnn_jax.compiler.native.code import F32, I64, PTR, VOID, Code, Integer, Value, Variable, vector
from rnn_jax.compiler.native.host import host

MULTIPLY = "rnn_jax_multiply"
_POINT = 30  # binary places of `Panels.step`
_CHAINS = 8  # independent sums that keep two multiply-add units busy
_UNROLL = 4  # terms in a turn of a narrow tile's loop, whose own instructions would otherwise hold it up


class Panels[T: Integer](NamedTuple):
    """Some of a matrix's panels. Panel p starts at vector floor(p * step), so that their widths differ little."""

    columns: T  # of the whole matrix
    step: T  # in fixed point
    first: T
    stop: T

    @staticmethod
    def of(columns: int) -> Panels[int]:
        vectors = -(-columns // host().lanes)
        count = -(-vectors // host().tile_vectors)
        # Two threads get equal halves, unless that leaves panels of one vector, whose tiles run at half speed.
        count += count % 2 and count > 2 and (count < 8 or host().tile_vectors > 2)
        return Panels(columns, -(-(vectors << _POINT) // count), 0, count)

    def reversed_if(self, condition: Value) -> Panels[Value]:
        """A product takes them from the last, if `first` and `stop` are swapped."""
        first, stop = condition.select(self.stop, self.first), condition.select(self.first, self.stop)
        return Panels(condition.code.integer(self.columns), condition.code.integer(self.step), first, stop)

    def span(self, panel: Value) -> tuple[Value, Value]:
        """Its first column, and its number of vectors."""
        start = panel * self.step >> _POINT
        return start * host().lanes, ((panel + 1) * self.step >> _POINT) - start


class Strided(NamedTuple):
    start: Value
    row: Integer  # the stride from one of the product's rows to the next; for B, from one k to the next
    depth: Integer = 1  # for A, the stride from one k to the next


def padded[T: (int, Value)](size: T) -> T:
    return (size + (host().lanes - 1)) & -host().lanes


def multiply(
    code: Code,
    rows: Integer,
    depth: Integer,
    block: Integer,
    panels: Panels[Value],
    a: Strided,
    b: Strided,
    c: Strided,
    add: Integer,
    few: Integer,
    function: str = MULTIPLY,
) -> None:
    """Call the product. It goes through `depth` in blocks. B is packed if its stride is 0.

    With `few`, each row is taken alone and summed in several chains.
    """
    code.call(function, VOID, rows, depth, block, *panels, *a, *b[:2], *c[:2], add, few)


def write_multiply(module: ir.Module, name: str = MULTIPLY, multiply_add: Callable[..., Value] = Value.fma) -> None:
    code = Code(module, name, [I64] * 7 + [PTR, I64, I64, PTR, I64, PTR, I64, I64, I64])
    rows, depth, block, *panel_fields, a, a_row, a_depth, b, b_row, c, c_row, add, few = code.arguments
    panels, most, lanes = Panels(*panel_fields), host().tile_rows, host().lanes
    packed = b_row.equals(0)
    with code.range(0, abs(panels.stop - panels.first)) as turn, code.range(0, depth, block) as k:
        column, vectors = panels.span((panels.first < panels.stop).select(panels.first + turn, panels.first - 1 - turn))
        stride = packed.select(vectors * lanes, b_row)
        b_tile = b.at(packed.select(column * padded(depth), column) + k * stride)
        last = (panels.columns - column - (vectors - 1) * lanes).at_most(lanes)
        done = Variable(code.integer(0))
        with code.repeat(lambda: done.get() < rows):
            row, left = done.get(), rows - done.get()
            # Eight rows go faster as 4 + 4 than as 6 + 2.
            height = few.differs(0).select(0, (left <= most).select(left, ((left + 1) >> 1).at_most(most)))
            arguments = (
                *(a.at(row * a_row + k * a_depth), a_row, a_depth, b_tile, stride, (depth - k).at_most(block)),
                *(c.at(row * c_row + column), c_row, last, add | k),
            )
            shapes = [r * 8 + v for r in range(most + 1) for v in range(1, host().tile_vectors + 1)]
            for shape in code.cases(height * 8 + vectors, shapes):
                code.call(_write_tile(module, *divmod(shape, 8), multiply_add), VOID, *arguments)
            done.set(row + height.at_least(1))
    code.finish()


def _write_tile(module: ir.Module, height: int, vectors: int, multiply_add: Callable[..., Value]) -> str:
    """A height of 0 stands for one row in several chains."""
    code = Code(module, f"tile_{height}_{vectors}", [PTR, I64, I64, PTR, I64, I64, PTR, I64, I64, I64])
    code.function.linkage = "internal"
    a, a_row, a_depth, b, b_row, depth, c, c_row, last, add = code.arguments
    lanes, rows, chains = host().lanes, max(1, height), 1 if height else -(-_CHAINS // vectors)
    places = [(r, v) for r in range(rows) for v in range(vectors)]
    zero = code.constant(vector(F32), 0)
    sums = [{place: Variable(zero) for place in places} for _ in range(chains)]
    targets = {(r, v): c.at(c_row * r + v * lanes) for r, v in places}
    if height:
        for target in targets.values():
            target.prefetch(write=True)

    def add_term(k: Value, totals: dict[tuple[int, int], Variable]) -> None:
        right = [b.at(k * b_row + v * lanes).load(vector(F32)) for v in range(vectors)]
        for r in range(rows):
            left = a.at(a_row * r + k * a_depth).load(F32).splat()
            for v in range(vectors):
                totals[r, v].set(multiply_add(left, right[v], totals[r, v].get()))

    turn = _UNROLL if height and lanes < 16 else chains
    whole = depth - depth % turn
    with code.range(0, whole, turn) as k:
        for offset in range(turn):
            add_term(k + offset, sums[offset % chains])
    if turn > 1:
        with code.range(whole, depth) as k:
            add_term(k, sums[0])

    results = {place: functools.reduce(operator.add, [totals[place].get() for totals in sums]) for place in places}

    def write(mask: Value | None) -> None:
        masks = [None] * (vectors - 1) + [mask]
        with code.either(add.differs(0)) as (adding, storing):
            with adding:
                for (r, v), result in results.items():
                    targets[r, v].store(result + targets[r, v].load(vector(F32), masks[v]), masks[v])
            with storing:
                for (r, v), result in results.items():
                    targets[r, v].store(result, masks[v])

    # A masked store is slow before AVX-512. And one row is read back at once, which has to wait for such a store.
    if not height or lanes < 16:
        with code.when(last.equals(lanes)):
            write(None)
            code.finish()
    write(code.first_lanes(last))
    code.finish()
    return code.function.name
