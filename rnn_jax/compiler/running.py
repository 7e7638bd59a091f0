"""Runs a loop on the back end that suits it. The choice waits for lowering, when the platform is known."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir

from rnn_jax.compiler.linear import runs_in_parallel
from rnn_jax.compiler.loop import Loop, Operands, Results
from rnn_jax.compiler.native import call as native
from rnn_jax.compiler.native.rows import Unsupported
from rnn_jax.compiler.operation import Operation
from rnn_jax.compiler.scan import Choices, run_scan


class Target(NamedTuple):
    """What a program is compiled for."""

    cpu: bool
    sharded: bool  # XLA divides it among devices, and cannot divide a custom call
    exported: bool = False


def native_plan(loop: Loop, asked: str, target: Target) -> native.Plan | str:
    """How the loop runs as machine code, or why it does not."""
    if asked == "scan" or runs_in_parallel(loop, asked):
        return f'loop="{asked}" asks for it'
    if target.exported:
        return "an exported program holds no machine code"
    if not target.cpu or target.sharded:
        return "the program is sharded over several devices" if target.cpu else "the program is not for a CPU"
    try:
        return native.prepare(loop, asked == "native")
    except Unsupported as reason:
        return str(reason)


def run_loop(loop: Loop, operands: Operands[Array], choices: Choices) -> Results[Array]:
    """It has no derivative: the caller supplies that."""
    arrays = jax.tree.leaves(operands)
    results = _Running(loop, choices, (), (False,) * len(arrays))(*arrays)
    return jax.tree.unflatten(jax.tree.structure(loop.results), results)


def refuse_native(reason: str) -> ValueError:
    return ValueError(f'loop="native" is not possible: {reason}. Use loop="auto" to get the scan')


@dataclass(frozen=True, repr=False)
class _Running(Operation):
    loop: Loop
    choices: Choices
    instances: tuple[int, ...]  # the sizes of the enclosing vmaps
    mapped: tuple[bool, ...]  # the operands that have those axes in front

    def result_structs(self) -> list[jax.ShapeDtypeStruct]:
        return [v.update(shape=(*self.instances, *v.shape)) for v in jax.tree.leaves(self.loop.result_structs)]

    def compute(self, *args: Array, on_cpu: bool = False) -> Sequence[Array]:
        def one(*arrays: Array) -> list[Array]:
            operands = self._operands(arrays)
            return jax.tree.leaves(run_scan(self.loop, operands, self.choices, on_cpu))

        function: Callable = one
        for size in reversed(self.instances):
            function = jax.vmap(function, [0 if mapped else None for mapped in self.mapped], axis_size=size)
        return function(*args)

    def lowered(self, context: mlir.LoweringRuleContext) -> Callable[..., Sequence[Array]]:
        target = target_of(context)
        plan = native_plan(self.loop, self.choices.loop, target)
        if not isinstance(plan, str):
            return functools.partial(self._natively, plan)
        if self.choices.loop == "native":
            raise refuse_native(plan)
        return functools.partial(self.compute, on_cpu=target.cpu)

    def batch(self, args: Sequence[Array], mapped: tuple[bool, ...], size: int) -> Sequence[Array]:
        def with_all_axes(v: Array, outer: bool, inner: bool) -> Array:
            if not (outer or inner):
                return v
            v = v if outer else v[None]
            v = v if inner else jnp.expand_dims(v, range(1, 1 + len(self.instances)))
            return jnp.broadcast_to(v, (size, *self.instances, *v.shape[1 + len(self.instances) :]))

        either = tuple(a or b for a, b in zip(mapped, self.mapped, strict=True))
        wider = dataclasses.replace(self, instances=(size, *self.instances), mapped=either)
        return wider(*map(with_all_axes, args, mapped, self.mapped, strict=True))

    def _operands[T](self, values: Sequence[T]) -> Operands[T]:
        return jax.tree.unflatten(jax.tree.structure(self.loop.inputs), values)

    def _natively(self, plan: native.Plan, *args: Array) -> list[Array]:
        count, depth = math.prod(self.instances), len(self.instances)
        flat = [v.reshape(count, *v.shape[depth:]) if m else v for v, m in zip(args, self.mapped, strict=True)]
        results = native.run(plan, self._operands(flat), self._operands(self.mapped), count)
        return [v.reshape(like.shape) for v, like in zip(jax.tree.leaves(results), self.result_structs(), strict=True)]


def target_of(context: mlir.LoweringRuleContext) -> Target:
    module = context.module_context
    if isinstance(axes := module.axis_context, mlir.SPMDAxisContext):
        sharded = any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        sharded = axes.num_devices > 1
    return Target(
        tuple(context.platforms or module.platforms) == ("cpu",), sharded, module.lowering_parameters.for_export
    )
