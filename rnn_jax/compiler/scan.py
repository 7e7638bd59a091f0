"""The back end for every device, dtype and operation: `lax.scan` over chunks of steps, and over each chunk's steps."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnn_jax import trees
from rnn_jax.compiler import linear
from rnn_jax.compiler.graph import FUNCTIONS, REDUCTIONS, SEVERAL, Node, evaluate, frontier
from rnn_jax.compiler.loop import Loop, Operands, Results
from rnn_jax.compiler.phases import Phase, pools, split
from rnn_jax.compiler.rewrites import weight_axes
from rnn_jax.compiler.sums import sum_over_steps
from rnn_jax.trees import Tree

CHUNK_ROWS = 400  # enough for a CPU's product to reach its peak rate, and few enough to stay in the cache

Values = dict[Node, Array]


class Choices(NamedTuple):
    loop: str = "auto"  # or "scan", "native" or "parallel"
    loop_unroll: int = 1


class _Progress(NamedTuple):
    carries: list[Array]
    stepwise: list[Array]  # sums that grow at every step
    early: list[Array]  # outputs that the recurrence writes, each for the whole length
    pooled: Sequence[Array] = ()  # sums that grow after every chunk
    late: Sequence[Array] = ()  # the other outputs


def run_scan(loop: Loop, operands: Operands[Array], choices: Choices, on_cpu: bool) -> Results[Array]:
    body = _Body(loop, operands, choices, on_cpu)
    size = _chunk_size(loop) if on_cpu else loop.length
    count, left_over = divmod(loop.length, size)

    def zeros(nodes: Sequence[Node]) -> list[Array]:
        return [jnp.zeros(node.shape, node.dtype) for node in nodes]

    # Each is filled with a number of its own, which is overwritten. XLA would fill one with zeros and copy that.
    fills = itertools.count(1)
    early, late = (
        [jnp.full((loop.length, *v.shape), next(fills), v.dtype) for v in vs] for vs in (body.early, body.late)
    )
    done = _Progress(list(operands.carries), zeros(body.stepwise), early, zeros(body.pooled), late)
    spans = [(0, count, size), (count * size, 1, left_over)][: 1 + bool(left_over)]
    for start, count, steps in spans[:: -1 if loop.reverse else 1]:
        starts = start + steps * jnp.arange(count, dtype=jnp.int32)
        chunk = functools.partial(body.chunk, steps)
        done, _ = chunk(done, start) if count == 1 else lax.scan(chunk, done, starts, reverse=loop.reverse)
    outputs = dict(zip([*body.early, *body.late], [*done.early, *done.late], strict=True))
    totals = dict(zip([*body.pooled, *body.stepwise], [*done.pooled, *done.stepwise], strict=True))
    sums = [jnp.asarray(v) for v in evaluate(loop.results.sums, body.constants | totals)]
    return Results(done.carries, [outputs[node] for node in loop.results.outputs], sums)


def _chunk_size(loop: Loop) -> int:
    """A divisor of the length, if there is one near the best size."""
    # Each chunk passes over the weight gradients once, so a wide layer needs more rows to pay for that.
    shapes = [(math.prod(v.shape[:-1]), v.shape[-1]) for v in loop.inputs.carries if v.shape]
    pixels, width = max(shapes, default=(1, 1))
    target = max(1, max(CHUNK_ROWS, 2 * width) // max(1, math.prod(loop.batch_shape), pixels))
    if 1.6 * target >= loop.length:
        return loop.length
    divisors = [size for size in range(-(-target // 2), 2 * target + 1) if loop.length % size == 0]
    return min(divisors, key=lambda size: abs(math.log(size / target)), default=target)


def _steps(sequence: Array, start: int | Array, count: int) -> Array:
    return lax.dynamic_slice_in_dim(sequence, start, count, allow_negative_indices=False)


def _with_steps(sequence: Array, start: int | Array, values: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(sequence, values, start, 0, allow_negative_indices=False)


class _Body:
    def __init__(self, loop: Loop, operands: Operands[Array], choices: Choices, on_cpu: bool) -> None:
        self.loop, self.unroll, self.on_cpu = loop, choices.loop_unroll, on_cpu
        self.sequences = dict(zip(loop.inputs.sequences, operands.sequences, strict=True))
        chosen, nodes = split(loop), loop.nodes
        self.pooled = [node for node in chosen.summed if pools(node)]
        self.stepwise = [node for node in chosen.summed if not pools(node)]
        self.uses = Counter([*(arg for node in nodes for arg in node.args), *jax.tree.leaves(loop.results)])

        before, during = ({node for node, own in chosen.phases.items() if own == phase} for phase in tuple(Phase)[:2])
        during |= set(loop.inputs.carries)
        self.early = list(dict.fromkeys(node for node in loop.results.outputs if node in during))
        self.late = list(dict.fromkeys(node for node in loop.results.outputs if node not in during))
        self.after = [*self.late, *(arg for node in self.pooled for arg in node.args if arg.varies)]
        self.kept = [node for node in frontier(self.after, before | during) if node in during]
        self.recurrent = [*loop.results.carries, *self.stepwise, *self.early, *self.kept]
        self.hoisted = frontier([*self.recurrent, *self.after], before)

        given = dict(zip(loop.inputs.constants, operands.constants, strict=True))
        fixed = frontier([*self.recurrent, *self.after], {node for node in nodes if not node.varies})
        fixed = [node for node in fixed if node.dtype != SEVERAL and node.scalar is None]
        self.constants = given | dict(zip(fixed, evaluate(fixed, given), strict=True))
        # XLA would fold the transpose into the product, which is then several times as slow.
        turned = dict.fromkeys(node.args[1] for node in nodes if (weight_axes(node) or (1,))[::2] == (0, 1))
        self.transposes = {node: lax.optimization_barrier(evaluate([node], given)[0].T) for node in turned}
        self.in_parallel = linear.runs_in_parallel(loop, choices.loop)

    def chunk(self, steps: int, done: _Progress, start: int | Array) -> tuple[_Progress, None]:
        values = {node: self._read(node, start, steps) for node in self.sequences}
        values |= zip(self.hoisted, self._at_once(self.hoisted, values, steps), strict=True)
        recur = self._all_steps if self.in_parallel else self._step_by_step
        stepped, kept = recur(steps, _Progress(*done[:3]), start, values)
        values |= zip(self.kept, kept, strict=True)
        values |= zip(self.after, self._at_once(self.after, values, steps), strict=True)
        pooled = trees.add(done.pooled, sum_over_steps(self.pooled, values, self._once))
        late = [_with_steps(v, start, values[node]) for v, node in zip(done.late, self.late, strict=True)]
        return stepped._replace(pooled=pooled, late=late), None

    def _step_by_step(
        self, steps: int, done: _Progress, start: int | Array, values: Values
    ) -> tuple[_Progress, list[Array]]:
        reverse = self.loop.reverse

        def step(carry: tuple[Array, _Progress], hoisted: list[Array]) -> tuple[tuple[Array, _Progress], list[Array]]:
            time, done = carry
            known = {node: self._read(node, time, 1)[0] for node in self.sequences}
            known |= zip([*self.loop.inputs.carries, *self.hoisted], [*done.carries, *hoisted], strict=True)
            results = map(jnp.asarray, evaluate(self.recurrent, self.constants | known, self._compute))
            carries, stepwise = [next(results) for _ in done.carries], [v + next(results) for v in done.stepwise]
            early = [_with_steps(v, time, next(results)[None]) for v in done.early]
            return (time + (-1 if reverse else 1), _Progress(carries, stepwise, early)), list(results)

        first, hoisted = jnp.int32(start + (steps - 1) * reverse), [values[node] for node in self.hoisted]
        (_, stepped), kept = lax.scan(step, (first, done), hoisted, steps, reverse, self.unroll)
        return stepped, kept

    def _all_steps(
        self, steps: int, done: _Progress, start: int | Array, values: Values
    ) -> tuple[_Progress, list[Array]]:
        """A linear recurrence gives the carries of all steps, and the rest follows from them at once."""
        terms = self._at_once(linear.terms(self.loop), values, steps)
        maps = jax.vmap(functools.partial(linear.one_step, self.loop), axis_size=steps)(terms)
        entering, carries = linear.solve(maps, done.carries, self.loop.reverse)
        known = values | dict(zip(self.loop.inputs.carries, entering, strict=True))
        results = iter(self._at_once([*self.stepwise, *self.early, *self.kept], known, steps))
        stepwise = [v + next(results).sum(0) for v in done.stepwise]
        return _Progress(carries, stepwise, [_with_steps(v, start, next(results)) for v in done.early]), list(results)

    def _read(self, node: Node, start: int | Array, count: int) -> Array:
        sequence = self.sequences[node]
        if node not in self.loop.lagged:
            return _steps(sequence, start, count)
        earlier = _steps(sequence, jnp.maximum(start - 1, 0), 1)
        border = jnp.where(start == 0, self.constants[self.loop.lagged[node]][None], earlier)
        return border if count == 1 else self._once(jnp.concatenate([border, _steps(sequence, start, count - 1)]))

    def _at_once(self, roots: Sequence[Node], values: Values, steps: int) -> list[Array]:
        read = frontier(roots, values)

        def one_step(now: list[Array]) -> list[Array]:
            known = self.constants | dict(zip(read, now, strict=True))
            return [jnp.asarray(v) for v in evaluate(roots, known, self._compute)]

        return jax.vmap(one_step, axis_size=steps)([values[node] for node in read])

    def _once[T](self, value: T) -> T:
        """XLA for a CPU would otherwise compute it again within each operation that reads it."""
        return lax.optimization_barrier(value) if self.on_cpu else value

    def _compute(self, node: Node, *args: Tree) -> Tree:
        if (axes := weight_axes(node)) is not None and axes[0] == 0 and axes[1] == len(node.args[0].shape) - 1:
            matrix = self.transposes[node.args[1]] if axes[2] else args[1]
            params = node.params | {"dimension_numbers": (((axes[1],), (0,)), ((), ()))}
            return lax.dot_general_p.bind(args[0], matrix, **params)
        if node.op == "concatenate":
            args = tuple(v if _is_plain(arg) else self._once(v) for arg, v in zip(node.args, args, strict=True))
        value = node.compute(*args)
        shared = self.uses[node] > 1 and node.varies and node.op in FUNCTIONS | REDUCTIONS
        return self._once(value) if shared else value


def _is_plain(node: Node) -> bool:
    return node.op in ("input", "slice", "pad") or not node.varies
