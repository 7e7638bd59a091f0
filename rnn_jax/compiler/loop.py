"""A loop over time, as a graph."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from rnn_jax.compiler.graph import Graph, Node, ancestors


class Operands[T](NamedTuple):
    """A loop's arrays, or something about each."""

    constants: Sequence[T]
    carries: Sequence[T]
    sequences: Sequence[T]  # [time, ...]


class Results[T](NamedTuple):
    carries: Sequence[T]
    outputs: Sequence[T]  # [time, ...]
    sums: Sequence[T]  # over time


@dataclass(frozen=True, eq=False)
class Loop:
    """At each step, `results` are computed from `inputs`: the next carries, the outputs, and the terms of the sums."""

    graph: Graph
    inputs: Operands[Node]
    results: Results[Node]
    length: int
    batch_shape: tuple[int, ...]
    reverse: bool = False
    # A sequence named here is read one step late, and this constant stands before its first entry.
    lagged: dict[Node, Node] = dataclasses.field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return ancestors(jax.tree.leaves(self.results))

    @property
    def result_structs(self) -> Results[jax.ShapeDtypeStruct]:
        structs = jax.tree.map(lambda node: node.struct, self.results)
        return structs._replace(outputs=[v.update(shape=(self.length, *v.shape)) for v in structs.outputs])

    def rewritten(self, replace: Callable[[Node, Node], Node]) -> Loop:
        return dataclasses.replace(self, results=self.graph.rebuild(self.results, replace))
