"""How the threads that work on the same rows divide a product or a pass among them."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from rnn_jax.compiler.native.code import BIT, Integer, Value
from rnn_jax.compiler.native.memory import Memory
from rnn_jax.compiler.native.products import Panels
from rnn_jax.compiler.native.team import Team


class Part(NamedTuple):
    place: Value
    among: int


def share_of(size: Integer, part: Value, parts: Integer) -> tuple[Value, Value]:
    """The start and the end of one of `parts` nearly equal shares."""
    return part * size // parts, (part + 1) * size // parts


class Sharing:
    def __init__(self, memory: Memory) -> None:
        self.code, self.strategy, self.size = memory.code, memory.strategy, memory.size
        job, thread = self.code.arguments
        self.team = Team(self.code, job, thread, self.size(self.strategy.threads))
        self.most_tiles = 1

    @contextlib.contextmanager
    def shared(self, work: int = 0) -> Iterator[Part]:
        if not self.strategy.by_columns:
            yield Part(self.code.integer(0), 1)
            return
        count = self.strategy.parts(work)
        self.most_tiles = max(self.most_tiles, count)
        with self.team.share(self.code.constant(BIT, 1), self.size(count)) as index:
            yield Part(index, count)

    def panels(self, columns: int, part: Part) -> Panels[Value]:
        whole = Panels.of(columns)
        return Panels(self.size(columns), self.size(whole.step), *self.span(self.size(whole.stop), part))

    def span(self, size: Value, part: Part) -> tuple[Value, Value]:
        """`share_of` without its divisions, which a narrow layer's step has no time for."""
        if not self.strategy.by_columns:
            return self.code.integer(0), size
        share = size * self.size(-(-(1 << 32) // part.among))
        return part.place * share >> 32, (part.place + 1) * share >> 32

    def divided(self, rows: Value, columns: int, part: Part) -> tuple[Value, Value, Panels[Value]]:
        """A part's first row, number of rows and panels of a product."""
        bands = self.strategy.bands(Panels.of(columns).stop)
        strips = part.among // bands
        band = part.place * self.size(-(-(1 << 32) // strips)) >> 32
        start, stop = self.span(rows, Part(band, bands))
        return start, stop - start, self.panels(columns, Part(part.place - band * self.size(strips), strips))
