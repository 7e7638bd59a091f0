"""The plain forward scan, which `jax.grad` differentiates."""

from jax import lax

from rnn_jax import trees
from rnn_jax.bptt.hooks import tap
from rnn_jax.bptt.options import Method
from rnn_jax.bptt.sequence import Noise, Rows, Steps, enter
from rnn_jax.bptt.step import Params, Step
from rnn_jax.trees import Tree


def autodiff_scan(
    step: Step, method: Method, batch_shape: tuple[int, ...], params: Params, rows: Rows, steps: Steps
) -> tuple[Tree, Tree]:
    """The final state and the outputs; with `method.record`, the outputs and the state after each step."""
    rescale = method.options["rescale"]

    def advance(state: Tree, now: Steps) -> tuple[Tree, Tree]:
        entering = enter(state, rows.restart, now.timeline)
        if rescale is not None or now.probe is not None:
            entering = tap(rescale, batch_shape, entering, now.probe)
        state, y = step(params, Noise(rows.noise, now.draws), entering, now.xs)
        state = trees.select(now.timeline.mask, state, entering)
        return state, (y, state if method.record else None)

    mask = steps.timeline.mask
    steps = steps._replace(xs=trees.keep(mask, steps.xs))  # padding, NaN included, reaches no product
    state, (ys, states) = lax.scan(advance, rows.state, steps, unroll=method.options["loop_unroll"] or 1)
    return state, (trees.keep(mask, ys), states)
