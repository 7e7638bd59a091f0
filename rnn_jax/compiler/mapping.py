"""Machine code for a function of each row of some arrays: a loop of one step, with no carry."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
from jax import Array
from jax.interpreters import mlir

from rnn_jax import trees
from rnn_jax.compiler.graph import Graph, new_input
from rnn_jax.compiler.loop import Loop, Operands, Results
from rnn_jax.compiler.native import call as native
from rnn_jax.compiler.operation import Operation
from rnn_jax.compiler.running import native_plan, target_of

RowFunction = Callable[..., tuple[Sequence[Array], Sequence[Array]]]


def over_rows(function: RowFunction, *rows: Array, fixed: Sequence[Array]) -> list[Array]:
    """`function(*rows, *fixed)` gives a list of arrays with the same rows, and one of sums over them. Returns both.

    It runs as machine code where it can, and otherwise as it is written.
    """
    results = jax.tree.leaves(jax.eval_shape(function, *trees.structs((*rows, *fixed))))
    return _OverRows(function, len(rows), tuple(results))(*rows, *fixed)


@dataclass(frozen=True, repr=False)
class _OverRows(Operation):
    function: RowFunction
    with_rows: int  # how many of the arguments
    structs: tuple[jax.ShapeDtypeStruct, ...]

    def result_structs(self) -> Sequence[jax.ShapeDtypeStruct]:
        return self.structs

    def compute(self, *args: Array) -> Sequence[Array]:
        return jax.tree.leaves(self.function(*args))

    def lowered(self, context: mlir.LoweringRuleContext) -> Callable[..., Sequence[Array]]:
        if not (target := target_of(context)).cpu:
            return self.compute
        given = trees.structs(list(context.avals_in))
        graph, nodes = Graph(), [new_input(v, k < self.with_rows) for k, v in enumerate(given)]
        inputs = Operands(nodes[self.with_rows :], [], nodes[: self.with_rows])
        loop = Loop(graph, inputs, Results([], *graph.trace(self.function, *nodes)), 1, nodes[0].shape[:1])
        plan = native_plan(loop, "auto", target)
        return functools.partial(self._natively, plan) if isinstance(plan, native.Plan) else self.compute

    def _natively(self, plan: native.Plan, *args: Array) -> list[Array]:
        operands = Operands(list(args[self.with_rows :]), [], [v[None] for v in args[: self.with_rows]])
        results = jax.tree.leaves(native.run(plan, operands, jax.tree.map(lambda _: False, operands), 1))
        return [v.reshape(like.shape) for v, like in zip(results, self.structs, strict=True)]
