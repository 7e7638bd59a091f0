"""Orders a row program into products and passes over a row, and says where each value is kept."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rnn_jax.compiler.native.program import Carry, Given, Matrix, Neighbours, Product, Program, Reduction, Sum
from rnn_jax.compiler.native.rows import Expr, Row, Source, expr, parts, shifted, substituted
from rnn_jax.compiler.phases import Phase


@dataclass(eq=False)
class Scratch(Source):
    """Working memory: for one step if only the recurrence touches it, and otherwise for a chunk of steps."""

    phases: set[Phase] = field(default_factory=set)


@dataclass(eq=False)
class Output(Source):
    pass


class Place(NamedTuple):
    """Columns from `offset` on. A carry is read at one step and written for the next."""

    source: Source
    offset: int = 0


class Stage(NamedTuple):
    phase: Phase
    level: int  # products, or looks at other rows, before it in the phase
    round: int  # reductions before it, since the last product


@dataclass(eq=False)
class Pass:
    """One loop over `width` columns."""

    stage: Stage
    width: int
    stores: list[tuple[Expr, Place]] = field(default_factory=list)
    folds: list[tuple[Expr, Reduction]] = field(default_factory=list)


class Multiplication(NamedTuple):
    stage: Stage
    operand: Place
    matrix: Matrix
    target: Source


class Level(NamedTuple):
    """Products that need nothing of each other, and then what each row does with them."""

    products: list[Multiplication]
    passes: list[Pass]


class Total(NamedTuple):
    sum: Sum
    left: Place | None
    right: Place


class Schedule:
    def __init__(self, program: Program) -> None:
        self.carries = [carry for carry, _ in program.carries]
        self.pixels = program.pixels
        self.outputs = [Output(row.width, row.runs[0][1].kind) for row in program.outputs]
        self.homes: dict[Source, Source] = {}  # of products, reductions and neighbours
        self._ready: dict[Source, Stage] = {}
        self._products: list[Multiplication] = []
        self._work: list[tuple[Stage, int, Expr, Place | Reduction]] = []
        self._operands: dict[Row, tuple[Place, Stage]] = {}

        for carry, row in program.carries:
            self._store(row, carry, Stage(Phase.DURING, 0, 0))
        for output, row in zip(self.outputs, program.outputs, strict=True):
            self._store(row, output)
        sums = [total for totals, _ in program.sums.values() for total in totals]
        for total in sorted(sums, key=lambda total: -len(total.right.runs)):  # so that the parts can share the wholes
            self._operand(total.right, Phase.AFTER)
        self.totals = [Total(total, self._left(total), self._operand(total.right, Phase.AFTER)[0]) for total in sums]
        self._write_products_into_carries()
        passes = self._passes()
        _share_costly_work(passes)
        self._note_phases(passes)
        self.phases = [self._levels(phase, passes) for phase in Phase]
        self.matrices = list(dict.fromkeys(product.matrix for product in self._products))
        given = [source for source in self.sources if isinstance(source, Given)]
        given += [source.first for source in given if source.first] + [carry.first for carry in self.carries]
        self.arguments = list(dict.fromkeys(source.node for source in [*given, *(m.array for m in self.matrices)]))

    def home(self, source: Source) -> Source:
        return self.homes.get(source, source)

    def _stage(self, e: Expr) -> Stage:
        return max(map(self._ready_at, e.sources), default=Stage(Phase.BEFORE, 0, 0))

    def _ready_at(self, source: Source) -> Stage:
        """Schedules the source, when it is first asked for."""
        if source in self._ready:
            return self._ready[source]
        stage = Stage(Phase.DURING if isinstance(source, Carry) else Phase.BEFORE, 0, 0)
        if isinstance(source, Product):
            operand, given = self._operand(source.operand, source.phase)
            stage = Stage(max(source.phase, given.phase), given.level * (given.phase >= source.phase) + 1, 0)
            self.homes[source] = Scratch(source.width, "float")
            self._products.append(Multiplication(stage, operand, source.matrix, source))
        elif isinstance(source, Reduction):
            stage = max(self._stage(e) for _, e in source.operand.runs)
            for width, e in source.operand.runs:
                self._add(stage, width, e, source)
            self.homes[source] = Scratch(1, "float")
            stage = stage._replace(round=stage.round + 1)
        elif isinstance(source, Neighbours):  # as for a product, all rows must have been written
            self.homes[source] = Scratch(source.width, source.kind)
            stored = self._store(source.operand, self.homes[source])
            stage = Stage(stored.phase, stored.level + 1, 0)
        self._ready[source] = stage
        return stage

    def _add(self, stage: Stage, width: int, e: Expr, target: Place | Reduction) -> None:
        def kept_from_recurrence(part: Expr) -> Expr | None:
            if not any(isinstance(source, Carry) for source in part.sources):
                return part
            if self._stage(part).phase == Phase.AFTER:
                return None
            place, _ = self._operand(Row(((1 if part.uniform else width, part),)), Phase.AFTER)
            return expr("entry" if part.uniform else "load", part.kind, detail=place)

        self._work.append(
            (stage, width, substituted(e, kept_from_recurrence) if stage.phase == Phase.AFTER else e, target)
        )

    def _store(self, row: Row, target: Source, earliest: Stage = Stage(Phase.BEFORE, 0, 0)) -> Stage:  # noqa: B008
        stages = [max(earliest, self._stage(e)) for _, e in row.runs]
        for stage, (start, width, e) in zip(stages, row.spans(), strict=True):
            self._add(stage, width, e, Place(target, start))
        return max(stages)

    def _operand(self, row: Row, phase: Phase) -> tuple[Place, Stage]:
        """Where a product in this phase finds the row, and from when."""
        (_, first), *rest = row.runs
        if not rest and not first.args and (first.op == "load" or (first.op == "entry" and row.width == 1)):
            source = first.place[0]
            if not isinstance(source, Given) and (phase == Phase.DURING or not isinstance(source, Carry)):
                return Place(*first.place), self._ready_at(source)
        for other, (place, stage) in self._operands.items():
            for k, (start, _, _) in enumerate(other.spans()):
                if other.runs[k : k + len(row.runs)] == row.runs:
                    return Place(place.source, start), stage
        scratch = Scratch(row.width, first.kind)
        self._ready[scratch] = self._store(row, scratch)
        return self._operands.setdefault(row, (Place(scratch), self._ready[scratch]))

    def _left(self, total: Sum) -> Place | None:
        left = Row(((1, total.left),)) if isinstance(total.left, Expr) else total.left
        return None if left is None else self._operand(left, Phase.AFTER)[0]

    def _write_products_into_carries(self) -> None:
        """A product that only becomes the next carry needs no copy."""
        readers: dict[Source, int] = defaultdict(int)
        places = [p.operand for p in self._products] + [p for total in self.totals for p in total[1:] if p]
        for source in [*(source for _, _, e, _ in self._work for source in e.sources), *(p.source for p in places)]:
            readers[source] += 1
        for item in list(self._work):
            _, width, e, target = item
            if isinstance(target, Place) and isinstance(target.source, Carry) and e.op == "load":
                source = e.place[0]
                alone = isinstance(source, Product) and readers[source] == 1
                if alone and self._ready[source].phase == Phase.DURING and source.width == width == target.source.width:
                    self.homes[source] = target.source
                    self._work.remove(item)

    def _passes(self) -> list[Pass]:
        """Work of one stage and width shares a loop. Runs are cut alike, so that equal parts of them are seen."""
        edges: dict[Source, set[int]] = defaultdict(set)
        for _, width, e, _ in self._work:
            for source, offset in _loads(e) if e.costly else ():
                edges[source] |= {offset, offset + width}
        passes: dict[tuple[Stage, int], Pass] = {}
        for stage, width, e, target in self._work:
            inner = {edge - offset for source, offset in _loads(e) for edge in edges[source]} if e.costly else set()
            for start, stop in itertools.pairwise([0, *sorted(edge for edge in inner if 0 < edge < width), width]):
                own, piece = passes.setdefault((stage, stop - start), Pass(stage, stop - start)), shifted(e, start)
                if isinstance(target, Place):
                    own.stores.append((piece, Place(target.source, target.offset + start)))
                else:
                    own.folds.append((piece, target))
        return sorted(passes.values(), key=lambda own: own.stage)

    def _note_phases(self, passes: list[Pass]) -> None:
        touched = [(source, p.stage.phase) for p in self._products for source in (p.operand.source, p.target)]
        touched += [(place.source, Phase.AFTER) for total in self.totals for place in total[1:] if place]
        for own in passes:
            sources = [source for e, _ in [*own.stores, *own.folds] for source in e.sources]
            sources += [place.source for _, place in own.stores] + [reduction for _, reduction in own.folds]
            touched += [(source, own.stage.phase) for source in sources]
        self.sources = list(dict.fromkeys([*self.carries, *(self.home(source) for source, _ in touched)]))
        for source, phase in touched:
            if isinstance(home := self.home(source), Scratch):
                home.phases.add(phase)

    def _levels(self, phase: Phase, passes: list[Pass]) -> list[Level]:
        levels: dict[int, Level] = defaultdict(lambda: Level([], []))
        for product in self._products:
            if product.stage.phase == phase:
                levels[product.stage.level].products.append(product)
        for own in passes:
            if own.stage.phase == phase:
                levels[own.stage.level].passes.append(own)
        return [levels[level] for level in sorted(levels)]


def _share_costly_work(passes: list[Pass]) -> None:
    """What an earlier pass has computed with an elementary function, a later one reads."""
    computed: dict[tuple[int, Expr], tuple[Pass, Expr]] = {}

    def rewritten(own: Pass, e: Expr) -> Expr:
        if not e.costly:
            return e
        if (own.width, e) not in computed:
            computed[own.width, e] = own, expr(e.op, e.kind, *(rewritten(own, arg) for arg in e.args), detail=e.detail)
        earlier, value = computed[own.width, e]
        if earlier is own:
            return value
        kept = (place for stored, place in earlier.stores if stored is value and isinstance(place.source, Scratch))
        if (place := next(kept, None)) is None:
            earlier.stores.append((value, place := Place(Scratch(own.width, e.kind))))
        return expr("load", e.kind, detail=place)

    for own in passes:
        own.stores = [(rewritten(own, e), place) for e, place in own.stores]
        own.folds = [(rewritten(own, e), reduction) for e, reduction in own.folds]


def _loads(e: Expr) -> list[tuple[Source, int]]:
    return [part.place for part in parts(e) if part.op == "load"]
