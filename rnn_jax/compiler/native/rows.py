"""One row of the batch, as runs of columns that each have a pointwise expression.

Slices, pads and concatenations only rearrange the runs, so they cost nothing at run time.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jax.typing import ArrayLike

from rnn_jax.compiler.graph import FUNCTIONS

MAX_RUNS = 64  # each is a loop in the machine code

type Kind = Literal["float", "int", "bool"]  # in memory each takes four bytes
type Detail = tuple[Source, int] | int | str | None  # a place in memory, or a parameter of the operation


class Unsupported(Exception):
    """What keeps a loop from running as machine code."""


@dataclass(eq=False)
class Source:
    """Columns in memory."""

    width: int
    kind: Kind


@dataclass(frozen=True, eq=False)
class Expr:
    """A value for each column. Make them with `expr`, so that equal ones are one object.

    "load" reads a source from a column on, and "entry" repeats that one column. With an argument, they read the row
    of a table that it names.
    """

    op: str
    kind: Kind
    args: tuple[Expr, ...]
    detail: Detail
    uniform: bool  # the same in every column
    costly: bool
    sources: tuple[Source, ...]

    @property
    def place(self) -> tuple[Source, int]:
        """The source and the column of a "load" or an "entry"."""
        assert isinstance(self.detail, tuple)
        return self.detail

    @property
    def number(self) -> int:
        """The bits of a "scalar", or the exponent of an "integer_pow"."""
        assert isinstance(self.detail, int)
        return self.detail


_expressions: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


def expr(op: str, kind: Kind, *args: Expr, detail: Detail = None) -> Expr:
    if (known := _expressions.get(key := (op, kind, args, detail))) is None:
        own = detail[:1] if isinstance(detail, tuple) else ()
        sources = tuple(dict.fromkeys([*own, *(source for arg in args for source in arg.sources)]))
        uniform = op != "load" and all(arg.uniform for arg in args)
        costly = not uniform and (op in FUNCTIONS or any(arg.costly for arg in args))
        known = _expressions[key] = Expr(op, kind, args, detail, uniform, costly, sources)
    return known


def scalar(value: ArrayLike, kind: Kind) -> Expr:
    """Its detail is the value's bits."""
    bits = np.asarray(value).astype(np.float32 if kind == "float" else np.int32).view(np.int32)
    return expr("scalar", kind, detail=int(bits))


def substituted(root: Expr, replace: Callable[[Expr], Expr | None]) -> Expr:
    """From the top down; `replace` gives None to look further."""
    done: dict[Expr, Expr] = {}

    def visit(e: Expr) -> Expr:
        if e not in done:
            done[e] = replace(e) or expr(e.op, e.kind, *map(visit, e.args), detail=e.detail)
        return done[e]

    return visit(root)


def parts(root: Expr) -> list[Expr]:
    """The expression and all within it, outermost first."""
    found: list[Expr] = []
    substituted(root, found.append)
    return found


def shifted(root: Expr, columns: int, op: str = "load") -> Expr:
    def shift(e: Expr) -> Expr | None:
        if e.op == "load":
            return expr(op, e.kind, *e.args, detail=(e.place[0], e.place[1] + columns))
        return e if e.uniform else None

    return substituted(root, shift) if columns or op != "load" else root


@dataclass(frozen=True)
class Row:
    runs: tuple[tuple[int, Expr], ...]  # each one's width and expression

    @classmethod
    def of(cls, source: Source, *index: Expr) -> Row:
        op = "entry" if source.width == 1 else "load"
        return cls(((source.width, expr(op, source.kind, *index, detail=(source, 0))),))

    @property
    def width(self) -> int:
        return sum(width for width, _ in self.runs)

    def spans(self) -> Iterator[tuple[int, int, Expr]]:
        """Each run's first column, width and expression."""
        starts = itertools.accumulate((width for width, _ in self.runs), initial=0)
        return ((start, width, e) for start, (width, e) in zip(starts, self.runs, strict=False))

    def cut(self, start: int, stop: int) -> Row:
        pieces = ((max(start, first), min(stop, first + width), first, e) for first, width, e in self.spans())
        return Row(tuple(_run(e, a - first, b - a) for a, b, first, e in pieces if b > a))


def _run(e: Expr, start: int, width: int, repeated: bool = False) -> tuple[int, Expr]:
    return width, shifted(e, start, "entry" if repeated or width == 1 else "load")


def joined(runs: Sequence[tuple[int, Expr]]) -> Row:
    if len(runs) > MAX_RUNS:
        raise Unsupported(f"it rearranges a row's features into more than {MAX_RUNS} pieces")
    return Row(tuple(runs))


def pointwise(op: str, kind: Kind, *rows: Row, detail: Detail = None) -> Row:
    edges = sorted({start for row in rows for start, _, _ in row.spans()} | {rows[0].width})
    return joined(
        [
            (b - a, expr(op, kind, *(row.cut(a, b).runs[0][1] for row in rows), detail=detail))
            for a, b in itertools.pairwise(edges)
        ]
    )


def rearranged(rows: Sequence[Row], arrange: Callable[..., np.ndarray]) -> Row:
    """Apply a NumPy function that only moves entries to the rows' columns, which it is given as numbers."""
    starts, expressions, numbered, count = [], [], [], 0
    for row in rows:
        pieces = []
        for width, e in row.runs:
            starts.append(count)
            expressions.append(e)
            pieces.append(np.full(width, count) if e.uniform else np.arange(count, count + width))
            count += width + 1  # the gap keeps a run from reaching into the next
        numbered.append(np.concatenate(pieces))
    columns = np.ravel(arrange(*numbered))
    steps = np.append(np.diff(columns), -1)
    changes = np.flatnonzero(np.diff(steps)) + 1
    runs: list[tuple[int, Expr]] = []
    first = 0
    while first < len(columns) and len(runs) <= MAX_RUNS:
        last = int(changes[np.searchsorted(changes, first, "right")]) if steps[first] in (0, 1) else first
        k = int(np.searchsorted(starts, columns[first], "right")) - 1
        runs.append(_run(expressions[k], int(columns[first]) - starts[k], last + 1 - first, steps[first] == 0))
        first = last + 1
    return joined(runs)
