"""`explain`: what the engine would do with a call of `unroll`."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Unpack

import jax

from rnn_jax import backend, trees
from rnn_jax.bptt.bodies import Arguments, Bodies
from rnn_jax.bptt.options import Method, SequenceOptions
from rnn_jax.bptt.protocols import Runnable
from rnn_jax.bptt.step import Step
from rnn_jax.bptt.unroll import run
from rnn_jax.cells.protocols import Stepping
from rnn_jax.compiler.graph import FUNCTIONS, PRODUCTS, Node, ancestors
from rnn_jax.compiler.linear import is_linear, runs_in_parallel
from rnn_jax.compiler.loop import Loop
from rnn_jax.compiler.native.call import describe
from rnn_jax.compiler.phases import Phase, pools, split
from rnn_jax.compiler.running import Target, native_plan
from rnn_jax.trees import Tree


class Work(NamedTuple):
    """A loop's products, sums and elementary functions, by when they run."""

    before: list[str]  # for many steps at once
    during: list[str]  # step by step
    after: list[str]  # for many steps at once


class CellPlan(NamedTuple):
    name: str
    loop: str  # "native" or "scan"
    reason: str
    forward: Work | None = None  # None where the plain scan runs, as are the next two
    reverse: Work | None = None
    saved_bytes: int | None = None  # a step, for the backward pass, beyond the inputs and outputs
    linear: bool = False  # the recurrence is h = a * h + b, with a and b free of the state
    parallel: bool = False  # and the forward loop is an associative scan


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a report."""

    cells: list[CellPlan]

    @property
    def loop(self) -> str:
        """It is "native" if every cell's is."""
        return "native" if all(cell.loop == "native" for cell in self.cells) else "scan"

    def __repr__(self) -> str:
        lines = []
        for cell in self.cells:
            lines.append(f"{cell.name}: {cell.loop} loop, {cell.reason}")
            if cell.linear:
                how = "in parallel over time" if cell.parallel else "step by step"
                lines.append(f"  the recurrence is linear, h = a * h + b, and runs {how}")
            for direction, work in (("forward", cell.forward), ("reverse", cell.reverse)):
                phases = work._asdict().items() if work else ()
                lines += [f"  {direction}, {phase + ':':8}{', '.join(names)}" for phase, names in phases if names]
            if cell.saved_bytes is not None:
                lines.append(f"  saves {cell.saved_bytes:,} bytes a step for the backward pass")
        return "\n".join(lines) or "There is no cell, so there is no loop."


def explain(
    cell: Runnable, params: Tree, xs: Tree, state: Tree = None, **options: Unpack[SequenceOptions]
) -> Explanation:
    """For each cell: which loop runs and why, what runs before, during and after it, and the bytes saved a step.

    It describes the gradient of the parameters and inputs, and computes nothing. The result prints as a report.

    Args:
        cell: any cell or layer.
        params: its parameters, as from `init`.
        xs: the inputs [time, *batch, features].
        state: the state before step 0, each leaf [*batch, ...].
        **options: those of `unroll`.
    """
    arrays = [v for v in jax.tree.leaves((params, xs, state)) if isinstance(v, jax.Array)]
    spread = any(len(v.devices()) > 1 for v in arrays if not isinstance(v, jax.core.Tracer))
    plans: list[CellPlan] = []

    def observe(*call: *tuple[Stepping, str | None, Step, Method, tuple[int, ...], Arguments]) -> None:
        plans.append(_plan(spread, *call))

    jax.eval_shape(functools.partial(run, cell, state=state, observer=observe, **options), params, xs)
    return Explanation(plans)


def _plan(
    spread: bool,
    cell: Stepping,
    obstacle: str | None,
    step: Step,
    method: Method,
    batch: tuple[int, ...],
    given: Arguments,
) -> CellPlan:
    name, asked, interval = type(cell).__name__, method.options["loop"], method.options["checkpoint"]
    if obstacle:
        return CellPlan(name, "scan", f"because {obstacle}")
    moving, (mask, draws) = jax.tree.map(trees.is_inexact, given), jax.tree.map(lambda _: False, given.step_noise)
    moving = moving._replace(noise=mask, steps=moving.steps._replace(draws=draws))
    pair = Bodies.of(step, method, batch, given).pair(tuple(jax.tree.leaves(moving)))
    mesh = jax.sharding.get_abstract_mesh()
    sharded = spread if mesh.empty else any(n > 1 and axis not in mesh.manual_axes for axis, n in mesh.shape.items())
    target = Target(backend.on_cpu(), sharded)
    forward, reverse = (native_plan(loop, asked, target) for loop in (pair.forward, pair.reverse))
    if isinstance(forward, str):
        loop, reason = "scan", f"because {forward}"
    elif isinstance(reverse, str):
        loop, reason = "scan", f"going back, because {reverse}; the forward loop is machine code"
    else:
        loop, reason = "native", describe(reverse)
    kept = pair.forward.results.outputs[pair.outputs :] if interval is None else pair.forward.inputs.carries
    saved = math.ceil(sum(node.size * node.dtype.itemsize for node in kept) / (interval or 1))
    work, parallel = (_work(pair.forward), _work(pair.reverse)), runs_in_parallel(pair.forward, asked)
    return CellPlan(name, loop, reason, *work, saved, is_linear(pair.forward), parallel)


def _work(loop: Loop) -> Work:
    needed, phases = set(ancestors(loop.results.carries)), split(loop).phases
    work = Work([], [], [])
    for node in loop.nodes:
        phase = phases.get(node, Phase.DURING if node in needed else Phase.AFTER)
        if node.varies and (node.op in PRODUCTS | FUNCTIONS or (phase == Phase.AFTER and pools(node))):
            work[phase].append(_name(node))
    return Work(*map(_counted, work))


def _name(node: Node) -> str:
    if node.op in FUNCTIONS:
        return node.op
    weights = next((arg for arg in node.args if not arg.varies), None)
    kinds = {"dot_general": "product with", "gather": "row of", "conv_general_dilated": "convolution with"}
    kind, shape = (kinds[node.op], weights.shape) if weights and node.op in kinds else ("sum into", node.shape)
    return f"{kind} [{' x '.join(map(str, shape))}]"


def _counted(names: list[str]) -> list[str]:
    return [name + f" ({names.count(name)} times)" * (names.count(name) > 1) for name in dict.fromkeys(names)]
