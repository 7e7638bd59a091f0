"""The bodies of the forward and the reverse loop: one step with its mask, reset, truncation, probe and rescaling."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.autodiff import autodiff_scan
from rnn_jax.bptt.hooks import between_steps
from rnn_jax.bptt.options import Method
from rnn_jax.bptt.sequence import Noise, Rows, Steps, enter
from rnn_jax.bptt.step import Params, Step
from rnn_jax.compiler.loop import Loop, Operands, Results
from rnn_jax.compiler.pair import Pair, read_loop, read_pair
from rnn_jax.trees import Tree

Moving = tuple[bool, ...]  # for each leaf of the arguments, whether its gradient is wanted


class Arguments(NamedTuple):
    """In the order of a loop's operands: three constants, the carry and the sequences."""

    params: Params
    restart: Tree
    noise: Array | None
    state: Tree
    steps: Steps

    @classmethod
    def of(cls, params: Params, rows: Rows, steps: Steps) -> Arguments:
        return cls(params, rows.restart, rows.noise, rows.state, steps)

    @property
    def step_noise(self) -> Noise:
        return Noise(self.noise, self.steps.draws)

    @property
    def operands(self) -> Operands:
        return Operands(*map(jax.tree.leaves, (self[:3], self.state, self.steps)))


@dataclass(frozen=True)
class Bodies:
    step: Step
    method: Method
    batch_shape: tuple[int, ...]
    structure: jax.tree_util.PyTreeDef  # of the arguments
    structs: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, step: Step, method: Method, batch_shape: tuple[int, ...], arguments: Arguments) -> Bodies:
        structs, structure = jax.tree.flatten(trees.structs(arguments))
        return cls(step, method, batch_shape, structure, tuple(structs))

    def arguments(self, leaves: Sequence[Tree]) -> Arguments:
        return self.structure.unflatten(leaves)

    @functools.cached_property
    def results(self) -> tuple[Tree, tuple[Tree, Tree]]:
        """The shapes of the final state, the outputs and, if they are recorded, the states."""
        given, length = self.arguments(self.structs), self._length
        state, y = self.step.results.unflatten(trees.structs([v.aval for v in self.step.jaxpr.outvars]))
        per_step = (y, state if self.method.record else None)
        return given.state, jax.tree.map(lambda v: v.update(shape=(length, *v.shape)), per_step)

    def plainly(self, *leaves: Array, hooks: bool = True) -> list[Array]:
        """The same results from the plain scan. The hooks act on a gradient going back, and have no forward mode."""
        params, restart, noise, state, steps = self.arguments(leaves)
        method = self.method if hooks else self.method.but(rescale=None)
        steps = steps if hooks else steps._replace(probe=None)
        return jax.tree.leaves(
            autodiff_scan(self.step, method, self.batch_shape, params, Rows(state, restart, noise), steps)
        )

    @functools.cached_property
    def loop(self) -> Loop:
        def body(operands: Operands) -> Results:
            given = self.arguments(jax.tree.leaves(operands))
            inputs = self._step_inputs(given)
            return self._forward_results(given, inputs[2], *self.step(*inputs))

        return read_loop(body, self._one_step, self._length, self.batch_shape)

    def pair(self, moving: Moving) -> Pair:
        """The reverse loop carries the gradients of the state and the restart, and reads those of the outputs."""
        if moving not in self._pairs:
            state, outputs = self.results
            carried = [*trees.inexact_leaves(state), *itertools.compress(*self._restart(self.structs, moving))]
            own = Operands([], carried, trees.structs(trees.inexact_leaves(outputs), 1))
            bodies = functools.partial(self._both, moving)
            self._pairs[moving] = read_pair(bodies, self._one_step, own, self._length, self.batch_shape)
        return self._pairs[moving]

    def reverse_operands(self, moving: Moving, cotangents: Sequence[Array]) -> Operands:
        """From the cotangents of the results that have one."""
        count = len(trees.inexact_leaves(self.results[0]))
        zeros = [jnp.zeros(v.shape, v.dtype) for v in itertools.compress(*self._restart(self.structs, moving))]
        return Operands([], [*cotangents[:count], *zeros], cotangents[count:])

    def gradients(self, moving: Moving, results: Results) -> list[Array]:
        """The reverse loop's results, in the order of the moving arguments."""
        state = self.arguments(self.structs).state
        wanted = itertools.compress(
            jax.tree.leaves(self.arguments(moving).state), map(trees.is_inexact, jax.tree.leaves(state))
        )
        count = len(trees.inexact_leaves(state))
        return [*results.sums, *results.carries[count:], *itertools.compress(results.carries, wanted), *results.outputs]

    @functools.cached_property
    def _pairs(self) -> dict[Moving, Pair]:
        return {}

    @property
    def _length(self) -> int:
        return self.arguments(self.structs).steps.length

    @property
    def _one_step(self) -> Operands:
        operands = self.arguments(self.structs).operands
        return operands._replace(sequences=trees.structs(operands.sequences, 1))

    def _restart(self, *leaves: Sequence[Tree]) -> list[list[Tree]]:
        return [jax.tree.leaves(self.arguments(group).restart) for group in leaves]

    def _step_inputs(self, given: Arguments) -> tuple[Params, Noise, Tree, Tree]:
        flags = given.steps.timeline
        entering = enter(given.state, given.restart, flags._replace(cut=None))
        return given.params, given.step_noise, entering, trees.keep(flags.mask, given.steps.xs)

    def _forward_results(self, given: Arguments, entering: Tree, new: Tree, y: Tree) -> Results:
        mask = given.steps.timeline.mask
        after = trees.select(mask, new, entering)
        return Results(
            jax.tree.leaves(after), jax.tree.leaves((trees.keep(mask, y), after if self.method.record else None)), []
        )

    def _both(self, moving: Moving, operands: Operands, own: Operands) -> tuple[Results, Results]:
        given, wanted = self.arguments(jax.tree.leaves(operands)), self.arguments(moving)
        flags, inputs = given.steps.timeline, self._step_inputs(given)
        carried = iter(own.carries)
        d = _dense(given.state, carried)
        dy, d_recorded = _dense(trees.structs(self.results[1], 1), iter(own.sequences))
        d = trees.add(d, d_recorded) if self.method.record else d

        needed = (wanted.params, wanted.step_noise, jax.tree.map(trees.is_inexact, given.state), wanted.steps.xs)
        (new, y), (d_params, _, d_entering, dx) = self.step.there_and_back(
            jax.tree.leaves(needed),
            inputs,
            lambda new: trees.select(flags.mask, new, inputs[2]),
            *trees.keep(flags.mask, (d, dy)),
        )
        d_entering = trees.select(flags.mask, d_entering, d)  # a masked step passes the gradient on
        d_entering, norms = between_steps(
            self.method.options["rescale"], self.batch_shape, d_entering, given.steps.probe
        )
        d_restart: list[Array] = []
        if flags.reset is not None:
            d_restart = trees.add(list(carried), _chosen(trees.keep(flags.reset, d_entering), wanted.restart))
            d_entering = trees.keep(~flags.reset, d_entering)
        if flags.cut is not None:
            d_entering = trees.keep(~flags.cut, d_entering)
        carries = [*_chosen(d_entering, needed[2]), *d_restart]
        outputs = [*_chosen(trees.keep(flags.mask, dx), wanted.steps.xs), *_chosen(norms, wanted.steps.probe)]
        return self._forward_results(given, inputs[2], new, y), Results(
            carries, outputs, _chosen(d_params, wanted.params)
        )


def _dense(like: Tree, cotangents: Iterator[Array]) -> Tree:
    """A real zero stands in for the cotangent that an integer leaf lacks, so that arithmetic works on the tree."""
    return jax.tree.map(lambda v: next(cotangents) if trees.is_inexact(v) else jnp.zeros(v.shape, jnp.float32), like)


def _chosen(tree: Tree, flags: Tree) -> list[Array]:
    return list(itertools.compress(jax.tree.leaves(tree), jax.tree.leaves(flags)))
