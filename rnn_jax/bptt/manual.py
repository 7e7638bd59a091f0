"""Backpropagation through time by the engine's own loops, fitted into JAX's transformations.

JAX takes a gradient by transposing a tangent. So the derivative of `_Forward` is `_Saving` and then `_Tangent`, whose
transpose is the reverse loop, `_Gradient`. Where a tangent is wanted for itself, or a second derivative, the plain
scan gives it.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.bodies import Arguments, Bodies, Moving
from rnn_jax.bptt.options import Method
from rnn_jax.bptt.sequence import Noise, Rows, Steps
from rnn_jax.bptt.step import Params, Step
from rnn_jax.compiler.derivatives import partial_jvp, pulled_back
from rnn_jax.compiler.loop import Loop, Operands, Results
from rnn_jax.compiler.operation import Operation
from rnn_jax.compiler.running import run_loop
from rnn_jax.compiler.scan import Choices
from rnn_jax.trees import Tree

Structs = list[jax.ShapeDtypeStruct]


def manual_scan(
    step: Step, method: Method, batch_shape: tuple[int, ...], params: Params, rows: Rows, steps: Steps
) -> tuple[Tree, Tree]:
    """The results of `autodiff_scan`."""
    arguments = Arguments.of(params, rows, steps)
    bodies = Bodies.of(step, method, batch_shape, arguments)
    return jax.tree.unflatten(jax.tree.structure(bodies.results), _Forward(bodies)(*jax.tree.leaves(arguments)))


def _run(bodies: Bodies, loop: Loop, operands: Operands) -> Results:
    options = bodies.method.options
    return run_loop(loop, operands, Choices(options["loop"], options["loop_unroll"] or 1))


@dataclass(frozen=True, repr=False)
class _Forward(Operation):
    bodies: Bodies

    def result_structs(self) -> Structs:
        return jax.tree.leaves(self.bodies.results)

    def compute(self, *args: Array) -> list[Array]:
        return jax.tree.leaves(_run(self.bodies, self.bodies.loop, self.bodies.arguments(args).operands))

    def jvp(self, args: Sequence[Array], tangents: Sequence[Array | None]) -> tuple[list[Array], list[Array | None]]:
        moving = tuple(t is not None for t in tangents)
        results, structs = _Saving(self.bodies, moving)(*args), self.result_structs()
        sequences = results[len(jax.tree.leaves(self.bodies.results[0])) :]
        moved = iter(_Tangent(self.bodies, moving)(*args, *sequences, *(t for t in tangents if t is not None)))
        return results[: len(structs)], [next(moved) if trees.is_inexact(v) else None for v in structs]

    def batch(self, args: Sequence[Array], mapped: tuple[bool, ...], size: int) -> Sequence[Array]:
        """Members that share their parameters become more rows."""
        old = self.bodies
        if any(jax.tree.leaves(old.arguments(mapped).params)):
            return super().batch(args, mapped, size)
        wide = old.arguments(
            [v if own else jnp.broadcast_to(v, (size, *v.shape)) for v, own in zip(args, mapped, strict=True)]
        )
        params, steps = old.arguments(args).params, _swap_time(wide.steps)
        noise = Noise(wide.noise, trees.structs(steps.draws, 1))
        step = old.step.mapped(params, noise, wide.state, trees.structs(steps.xs, 1))
        rows = Rows(wide.state, wide.restart, wide.noise)
        state, sequences = manual_scan(step, old.method, (size, *old.batch_shape), params, rows, steps)
        return jax.tree.leaves((state, _swap_time(sequences)))


def _swap_time(sequences: Tree) -> Tree:
    return jax.tree.map(lambda v: jnp.swapaxes(v, 0, 1), sequences)


@dataclass(frozen=True, repr=False)
class _Derivative(Operation):
    bodies: Bodies
    moving: Moving

    def _parts(self, args: Sequence[Tree]) -> tuple[Sequence[Array], Sequence[Array], Sequence[Array]]:
        """The loop's own arguments, the sequences that it gave or saved, and the rest."""
        first = len(self.moving)
        second = first + len(self.bodies.pair(self.moving).forward.results.outputs)
        return args[:first], args[first:second], args[second:]


class _Saving(_Derivative):
    """The results, and after them what the reverse loop reads."""

    def result_structs(self) -> Structs:
        return jax.tree.leaves(self.bodies.pair(self.moving).forward.result_structs)

    def compute(self, *args: Array) -> list[Array]:
        loop = self.bodies.pair(self.moving).forward
        return jax.tree.leaves(_run(self.bodies, loop, self.bodies.arguments(args).operands))

    def jvp(self, args: Sequence[Array], tangents: Sequence[Array | None]) -> tuple[list[Array], list[Array | None]]:
        # What is saved only spares work: `_Gradient`'s derivative does not go through it.
        results, (_, moved) = self(*args), _Forward(self.bodies).jvp(args, tangents)
        return results, moved + [None] * (len(results) - len(moved))


class _Tangent(_Derivative):
    def result_structs(self) -> Structs:
        return trees.inexact_leaves(self.bodies.results)  # type: ignore[return-value]

    def compute(self, *args: Array) -> list[Array]:
        given, _, moved = self._parts(args)
        plainly = functools.partial(self.bodies.plainly, hooks=False)
        return trees.inexact_leaves(partial_jvp(plainly, given, self.moving, moved)[1])

    def transpose(self, args: Sequence[Array | None], cotangents: Sequence[Array]) -> list[Array | None]:
        given, sequences, _ = self._parts(args)
        return [None] * (len(given) + len(sequences)) + [
            *_Gradient(self.bodies, self.moving)(*given, *sequences, *cotangents)
        ]


class _Gradient(_Derivative):
    def result_structs(self) -> Structs:
        return list(itertools.compress(self.bodies.structs, self.moving))

    def compute(self, *args: Array) -> list[Array]:
        (given, sequences, cotangents), bodies = self._parts(args), self.bodies
        pair, own = bodies.pair(self.moving), bodies.reverse_operands(self.moving, cotangents)
        operands = pair.reverse_operands(bodies.arguments(given).operands, sequences, own)
        return bodies.gradients(self.moving, _run(bodies, pair.reverse, operands))

    def differentiable(self, *args: Array) -> list[Array]:
        given, _, cotangents = self._parts(args)
        return pulled_back(self.bodies.plainly, given, self.moving, cotangents)
