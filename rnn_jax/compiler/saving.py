"""What the forward loop saves for the reverse one: the fewest bytes from which cheap operations give the rest."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rnn_jax.compiler.graph import CHEAP, SEVERAL, Node, ancestors, descendants, frontier
from rnn_jax.compiler.loop import Loop

type Place = tuple[Node, str] | str  # a node's "in" or "out", or else "source" or "sink"


class Choice(NamedTuple):
    nodes: list[Node]  # read from the forward loop's sequences and outputs
    cost: float


def choose_saved(forward: Loop, roots: Sequence[Node], cotangents: Collection[Node]) -> list[Node]:
    """The forward values that the reverse loop's `roots` should read instead of computing.

    A carry among them is to be read from its next value, one step late.
    """
    nodes = ancestors(roots)
    reverse_only = descendants(cotangents, nodes)
    known = [node for node in nodes if node.varies and node not in reverse_only]
    wanted = frontier(roots, set(known))
    free = {*forward.inputs.sequences, *forward.results.outputs}
    best = _cheapest(known, wanted, free)
    # One sequence gives a carry both before and after each step.
    for before, after in zip(forward.inputs.carries, forward.results.carries, strict=True):
        tried = _cheapest(known, wanted, free | {before, after})
        price = 0 if after in free else _bytes(after)
        if tried.cost + price <= best.cost and {before, after} & set(tried.nodes):
            best, free = tried, free | {before, after}
    return best.nodes


def _bytes(node: Node) -> float:
    return math.inf if node.dtype == SEVERAL else max(1, node.size * max(4, node.dtype.itemsize))


def _cheapest(known: list[Node], wanted: list[Node], free: set[Node]) -> Choice:
    """A minimum cut between what must not be recomputed and what is wanted; of several, the nearest to the latter."""
    room: dict[Place, dict[Place, float]] = defaultdict(lambda: defaultdict(float))
    for node in known:
        if node not in free:
            room[node, "in"][node, "out"] = _bytes(node)
            for earlier in [(arg, "out") for arg in node.args] if node.op in CHEAP else ["source"]:
                room[earlier][node, "in"] = math.inf
    for node in wanted:
        room[node, "out"]["sink"] = math.inf
    into: dict[Place, list[Place]] = defaultdict(list)
    for start, ends in list(room.items()):
        for end in ends:
            into[end].append(start)
            into[start].append(end)

    cost = 0.0
    while "source" in (toward := _ways_to_sink(room, into)):
        path: list[tuple[Place, Place]] = [("source", toward["source"])]
        while (place := path[-1][1]) != "sink":
            path.append((place, toward[place]))
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
        cost += flow
    cut = {node for node in known if (node, "out") in toward and (node, "in") not in toward and node not in free}
    return Choice(frontier(wanted, cut | free), cost)


def _ways_to_sink(room: dict[Place, dict[Place, float]], into: dict[Place, list[Place]]) -> dict[Place, Place]:
    """The next place on a shortest way to the sink, from each place that still has one."""
    toward: dict[Place, Place] = {"sink": "sink"}
    places: list[Place] = ["sink"]
    for end in places:
        for start in into[end]:
            if start not in toward and room[start][end] > 0:
                toward[start] = end
                places.append(start)
    return toward
