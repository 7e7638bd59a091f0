"""The two gradient methods, timed side by side."""

import statistics
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple, Unpack

import jax
import jax.numpy as jnp

from rnn_jax import trees
from rnn_jax.bptt.options import UnrollOptions
from rnn_jax.bptt.protocols import Layer, input_shape
from rnn_jax.bptt.unroll import unroll
from rnn_jax.trees import Tree

METHODS: tuple[Literal["manual", "autodiff"], ...] = ("manual", "autodiff")


class Timing(NamedTuple):
    milliseconds: float  # the median of forward and backward together
    spread: float  # the interquartile range over the median
    compile_seconds: float
    saved_bytes: int  # kept for the backward pass


@dataclass(frozen=True, repr=False)
class Comparison:
    manual: Timing
    autodiff: Timing
    difference: float  # between the two gradients, relative to their norm

    @property
    def speedup(self) -> float:
        return self.autodiff.milliseconds / self.manual.milliseconds

    def __repr__(self) -> str:
        lines = [
            f"{name:9}{t.milliseconds:10.3f} ms (spread {t.spread:.0%})  compiled in {t.compile_seconds:.2f} s  "
            f"saves {t.saved_bytes / 1e6:.2f} MB"
            for name, t in zip(METHODS, (self.manual, self.autodiff), strict=True)
        ]
        return "\n".join(
            [*lines, f"manual is {self.speedup:.2f}x as fast; the gradients differ by {self.difference:.1e}"]
        )


def compare_gradients(
    cell: Layer, time_steps: int, batch: int, input_size: int, *, seconds: float = 1.0, **options: Unpack[UnrollOptions]
) -> Comparison:
    """Time the gradient of parameters and inputs by both methods, in turn. The result prints as a report.

    Args:
        cell: any cell or layer.
        time_steps: the length of the random input.
        batch: its rows.
        input_size: its width.
        seconds: about how long to measure.
        **options: those of `unroll`.
    """
    init_key, input_key = jax.random.split(jax.random.key(0))
    params = cell.init(init_key, input_size)
    xs = jax.random.normal(input_key, (time_steps, batch, *input_shape(cell, input_size)))
    by_method: dict[str, UnrollOptions] = {method: options | {"gradient": method} for method in METHODS}
    runs, compile_seconds = {}, {}
    for method in by_method:

        def loss(params: Tree, xs: Tree, chosen: UnrollOptions = by_method[method]) -> jax.Array:
            ys = unroll(cell, params, xs, **chosen)[1]
            return sum((jnp.vdot(y, y).real for y in trees.inexact_leaves(ys)), jnp.zeros(()))

        start = time.perf_counter()
        compiled = jax.jit(jax.grad(loss, (0, 1), allow_int=True)).lower(params, xs).compile()
        compile_seconds[method] = time.perf_counter() - start
        runs[method] = compiled, jax.device_put((params, xs), compiled.input_shardings[0])
    results = [trees.inexact_leaves(jax.device_get(f(*args))) for f, args in runs.values()]
    samples: dict[str, list[float]] = {method: [] for method in METHODS}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples["manual"]) < 5:
        for method, (f, args) in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(f(*args))
            samples[method].append(1e3 * (time.perf_counter() - start))

    def timing(method: str) -> Timing:
        low, median, high = statistics.quantiles(samples[method], n=4)
        saved = saved_bytes(cell, params, xs, **by_method[method])
        return Timing(median, (high - low) / median, compile_seconds[method], saved)

    gap = trees.norm([a - b for a, b in zip(*results, strict=True)]) / trees.norm(results[1])
    return Comparison(timing("manual"), timing("autodiff"), float(gap))


def saved_bytes(cell: Layer, params: Tree, xs: Tree, **options: Unpack[UnrollOptions]) -> int:
    """The bytes that the forward pass keeps for the backward pass, apart from its inputs, outputs and parameters."""

    def forward(params: Tree, xs: Tree) -> Tree:
        return jax.vjp(lambda params, xs: unroll(cell, params, xs, **options)[1], params, xs)

    ys, pull_back = jax.eval_shape(forward, params, xs)
    kept = [v.size * v.dtype.itemsize for v in jax.tree.leaves(pull_back)]
    for given in jax.tree.leaves((params, xs, ys)):  # each is kept, if at all, as one array of its own size
        if given.size * given.dtype.itemsize in kept:
            kept.remove(given.size * given.dtype.itemsize)
    return sum(kept)
