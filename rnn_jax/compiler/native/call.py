"""A native loop as a JAX computation: XLA prepares the constants, calls the kernel, and finishes the sums."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from rnn_jax import backend
from rnn_jax.compiler.graph import Node, ancestors, descendants, evaluate
from rnn_jax.compiler.loop import Loop, Operands, Results
from rnn_jax.compiler.native import host, pixels, strategy, xla
from rnn_jax.compiler.native.kernel import Kernel
from rnn_jax.compiler.native.program import Program
from rnn_jax.compiler.native.reading import read_program
from rnn_jax.compiler.native.rows import Unsupported
from rnn_jax.compiler.native.schedule import Schedule
from rnn_jax.compiler.phases import split


class Plan(NamedTuple):
    loop: Loop
    program: Program
    schedule: Schedule


def prepare(loop: Loop, asked: bool) -> Plan:
    """Raises `Unsupported` if the loop cannot run as machine code here."""
    host.check_platform(asked)
    xla.check_interface()
    try:
        program = read_program(loop, split(loop))
    except Unsupported:
        if (count := math.prod(pixels.image_shape(loop))) <= 1:
            raise
        loop = pixels.by_pixels(loop)
        program = read_program(loop, split(loop), count)
    return Plan(loop, program, Schedule(program))


def describe(plan: Plan) -> str:
    chosen = strategy.choose(plan.schedule, plan.loop.length, math.prod(plan.loop.batch_shape), 1, backend.cores())
    threads = f"{chosen.threads} threads that share the {'columns' if chosen.by_columns else 'rows'}"
    return f"with {host.host().name} on {threads if chosen.threads > 1 else 'one thread'}"


def run(plan: Plan, operands: Operands[Array], mapped: Operands[bool], instances: int) -> Results[Array]:
    """The `mapped` operands have a first axis over the instances, and so have all results."""
    loop, program, schedule = plan
    inputs, shape = jax.tree.leaves(loop.inputs), (loop.length, math.prod(loop.batch_shape))
    known = dict(zip(inputs, jax.tree.leaves(operands), strict=True))
    own = {node for node, is_mapped in zip(inputs, jax.tree.leaves(mapped), strict=True) if is_mapped}

    def values_of(nodes: Sequence[Node], given: dict[Node, Array], axes: int | list[int | None]) -> list[Array]:
        def for_one(given: list[Array], nodes_given: tuple[Node, ...] = tuple(given)) -> list[Array]:
            return [jnp.asarray(v) for v in evaluate(nodes, dict(zip(nodes_given, given, strict=True)))]

        in_axes = [0 if node in own or node not in known else None for node in given]
        return jax.vmap(for_one, (in_axes,), axes, axis_size=instances)(list(given.values()))

    chosen = strategy.choose(schedule, *shape, instances, backend.cores())
    differing = descendants(own, ancestors(schedule.arguments))
    kernel = Kernel(schedule, chosen, shape, loop.reverse, instances, differing)
    arguments = values_of(schedule.arguments, known, [0 if node in differing else None for node in schedule.arguments])

    carried = [*loop.results.carries, *loop.results.outputs]
    kinds: list[tuple[tuple[int, ...], DTypeLike]] = [((instances,), _in_memory(node.dtype)) for node in carried]
    kinds += [((instances, chosen.slices), jnp.float32)] * len(schedule.totals)
    structs = [
        jax.ShapeDtypeStruct((*leading, *own_shape), dtype)
        for own_shape, (leading, dtype) in zip(kernel.memory.results.values(), kinds, strict=True)
    ]
    workspace = jax.ShapeDtypeStruct((kernel.memory.workspace_size,), jnp.float32)
    results = iter(xla.call(kernel.table, [v.astype(_in_memory(v.dtype)) for v in arguments], [*structs, workspace]))

    carries, outputs = ([next(results).astype(node.dtype) for node in nodes] for nodes in loop.results[:2])
    totals = {
        node: jax.vmap(finish)(jnp.stack([_over_slices(next(results)) for _ in sums], 1))
        for node, (sums, finish) in program.sums.items()
    }
    return Results(carries, outputs, values_of(loop.results.sums, known | totals, 0))


def _over_slices(sums: Array) -> Array:
    """In a fixed order, which a reduction does not promise."""
    return functools.reduce(jnp.add, jnp.unstack(sums, axis=1))


def _in_memory(dtype: DTypeLike) -> DTypeLike:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32
