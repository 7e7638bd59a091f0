"""Reads a step and its reverse together, and makes two loops of them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array

from rnn_jax.compiler import lookups, rewrites
from rnn_jax.compiler.graph import Graph, Node, ancestors, descendants, new_input
from rnn_jax.compiler.loop import Loop, Operands, Results
from rnn_jax.compiler.saving import choose_saved
from rnn_jax.trees import Tree


class Pair(NamedTuple):
    """`forward` has the body's outputs first, and what it saves after them."""

    forward: Loop
    reverse: Loop
    outputs: int  # of the body itself
    reads: list[int]  # the reverse loop's first sequences, as places among the forward sequences and outputs

    def reverse_operands(self, operands: Operands, outputs: Sequence[Array], own: Operands) -> Operands:
        """From the forward loop's operands and all its outputs, and the reverse body's own operands."""
        sequences = [*operands.sequences, *outputs]
        constants = [*operands.constants, *operands.carries, *own.constants]
        return Operands(constants, own.carries, [*(sequences[k] for k in self.reads), *own.sequences])


def read_loop(body: Callable[[Operands], Results], structs: Operands, length: int, batch: tuple[int, ...]) -> Loop:
    """`structs` describes the operands of one step."""
    graph, inputs = Graph(), _inputs(structs)
    results = _freed(graph, graph.trace(body, inputs), inputs.carries, length)
    return rewrites.absorb_transposes(Loop(graph, inputs, results, length, batch))


def read_pair(
    bodies: Callable[[Operands, Operands], tuple[Results, Results]],
    structs: Operands,
    reverse_structs: Operands,
    length: int,
    batch: tuple[int, ...],
) -> Pair:
    """`bodies` gives one step's results in each loop. The reverse one may use any value of the forward one."""
    graph, inputs, own = Graph(), _inputs(structs), _inputs(reverse_structs)
    ahead, back = _freed(graph, graph.trace(bodies, inputs, own), [*inputs.carries, *own.carries], length)
    back = back._replace(sums=graph.rebuild(back.sums, lookups.folding_weight_gradients(graph, length)))
    forward = Loop(graph, inputs, ahead, length, batch)
    saved = choose_saved(forward, jax.tree.leaves(back), [*own.carries, *own.sequences])

    firsts = {carry: new_input(carry, False) for carry in inputs.carries}
    after = dict(zip(inputs.carries, ahead.carries, strict=True))
    sources, stored = [after.get(node, node) for node in saved], [*inputs.sequences, *ahead.outputs]
    stored += [node for node in dict.fromkeys(sources) if node not in stored]
    forward = dataclasses.replace(forward, results=ahead._replace(outputs=stored[len(inputs.sequences) :]))

    readings = {node: new_input(node, True) for node in saved}
    constants = [*inputs.constants, *firsts.values(), *own.constants]
    reverse = Loop(
        graph,
        Operands(constants, own.carries, [*readings.values(), *own.sequences]),
        graph.rebuild(back, lambda _, node: node, readings),
        length,
        batch,
        reverse=True,
        lagged={readings[node]: firsts[node] for node in saved if node in firsts},
    )
    reverse = rewrites.split_sliced_products(rewrites.absorb_transposes(reverse))
    reverse = rewrites.sum_parts_within_wholes(lookups.fold_table_gradients(reverse))
    reads = [stored.index(node) for node in sources]
    return Pair(rewrites.absorb_transposes(forward), reverse, len(ahead.outputs), reads)


def _inputs(structs: Operands) -> Operands:
    return Operands(*([new_input(v, varies=k > 0) for v in group] for k, group in enumerate(structs)))


def _freed(graph: Graph, results: Tree, carries: Sequence[Node], length: int) -> Tree:
    recurrent = descendants(carries, ancestors(jax.tree.leaves(results)))
    results = graph.rebuild(results, rewrites.split_concatenations(graph, recurrent))
    return graph.rebuild(results, lookups.folding_products(graph, length))
