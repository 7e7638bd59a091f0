"""Mistakes in how a loss function is put together."""

from collections.abc import Iterator

import jax
import numpy as np

from rnn_jax import trees
from rnn_jax.bptt.protocols import Layer
from rnn_jax.diagnostics.dependence import signal_across_rows
from rnn_jax.diagnostics.evidence import Evidence, Finding
from rnn_jax.layers.bidirectional import Bidirectional
from rnn_jax.layers.stack import Stack
from rnn_jax.trees import Tree
from rnn_jax.weights import weights_of


def scores(evidence: Evidence) -> Iterator[Finding]:
    if not (scored := evidence.captured.scored):
        return
    masks = [score.mask for score in scored], [call.arrays["mask"] for call in evidence.captured.unrolled]
    if any(some and all(mask is not None and not mask.any() for mask in some) for some in masks):
        yield Finding(
            "nothing-scored",
            "The mask is False everywhere, so no target counts.",
            "A mask is True where a step counts. Check that it is not inverted, and the lengths that it is made from.",
        )
    if all((score.weights <= 0).all() and score.weights.any() for score in scored) and evidence.weak:
        yield Finding(
            "loss-negated",
            "The loss falls as the errors grow, so training makes the predictions worse.",
            "Drop the minus sign: the losses of rnn.losses are to be minimised as they are.",
        )
    if any(score.got_probabilities for score in scored):
        yield Finding(
            "softmax-twice",
            "The logits given to cross_entropy are not negative and sum to 1: they are probabilities already.",
            "Drop the softmax before the loss, which applies its own.",
        )


def reading(evidence: Evidence) -> Iterator[Finding]:
    """Which outputs the loss reads. Only the last call's go straight into it."""
    if not evidence.captured.unrolled or not evidence.measurements[-1].cells:
        return
    call, backward = evidence.captured.unrolled[-1], any(cell.backward for cell in evidence.cells.values())
    read, valid = call.read, call.valid
    rows, steps = read.any(0), read.any(1)
    if call.reads_state or call.length < 4 or not rows.any():
        return
    if call.rows >= 4 and rows.sum() == 1 and valid.any(0).sum() > 1 and steps.all():
        yield Finding(
            "axes-swapped",
            f"The loss reads all {call.length} steps of one row, and none of the other {call.rows - 1} rows.",
            "The layout is [time, batch, features]: pass xs.swapaxes(0, 1), and read the last step as ys[-1].",
        )
    if steps[0] and steps.sum() == 1 and not backward and valid[1:].any():
        yield Finding(
            "loss-reads-first-step",
            f"The loss reads only step 0 of {call.length}, before the cell has seen the rest.",
            "Read the last step, ys[-1].",
        )
    blind = rows & valid.any(0) & ~(read & (valid | call.table(call.ys).any(-1))).any(0)
    if blind.sum() > 0.1 * call.rows:
        yield Finding(
            "loss-reads-padding",
            f"In {blind.sum()} of {call.rows} rows the loss reads only masked steps, whose outputs are zeros.",
            'Read each row\'s last valid step: use the final state, or give the loss the mask and reduce="last".',
        )


def axes(evidence: Evidence) -> Iterator[Finding]:
    if evidence.weak and evidence.captured.unrolled and (signal := signal_across_rows(evidence.captured.unrolled[0])):
        yield Finding(
            "axes-swapped",
            f"The model's errors correlate with the inputs {signal.lag} rows earlier in the batch "
            f"({signal.strength:.2f}; by chance {signal.noise:.2f}), more than with any of their own row.",
            "The layout is [time, batch, features]: swap the first two axes of the inputs.",
        )


def pairing(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.skill.below(0.7) or not evidence.captured.unrolled:
        return
    if shapes := evidence.trials.outer_difference(evidence.captured.unrolled[-1].rows):
        a, b, result = map(list, shapes)
        yield Finding(
            "loss-mixes-rows",
            f"The loss subtracts {b} from {a}, which gives {result}: each row's prediction meets every row's target, "
            f"and the best answer is their mean. {evidence.skill}",
            "Give the predictions and the targets the same shape. rnn.losses.mse refuses shapes that differ.",
        )


def resets(evidence: Evidence) -> Iterator[Finding]:
    for call, measured in zip(evidence.captured.unrolled, evidence.measurements, strict=True):
        reset, later = call.arrays["reset"], call.valid[1:]
        if measured.cells and reset is not None and later.any():
            share = np.reshape(reset, call.valid.shape)[1:][later].mean()
            if share == 1 or (share > 0.7 and evidence.failing):
                yield Finding(
                    "state-never-carries",
                    f"The reset flag is set on {share:.0%} of the steps. {_cutting(evidence)}",
                    "reset is True only where an episode begins. Check that it is not inverted, or a mask.",
                )


def stateless(evidence: Evidence) -> Iterator[Finding]:
    calls, cells = evidence.captured.unrolled, evidence.cells.values()
    if not cells or max(call.length for call in calls) < 2 or not any(call.read[1:].any() for call in calls):
        return
    reaches_back = any(np.isfinite(curve[1:]).any() for cell in cells for curve in cell.lag.values())
    if not reaches_back and evidence.trials.cut == evidence.trials.untouched:
        yield Finding(
            "state-never-carries",
            f"No gradient goes back even one step. {_cutting(evidence)}",
            "Check that the cell's step returns the new state, and that its output reads the old one.",
        )


def _cutting(evidence: Evidence) -> str:
    trials = evidence.trials
    return f"The loss is {trials.untouched:.4g}, and {trials.cut:.4g} when the state is cut at every step."


def without_gradient(evidence: Evidence) -> list[str]:
    return [name for name, g in trees.named_leaves(evidence.captured.gradients).items() if g.size and not g.any()]


def frozen_cell(evidence: Evidence) -> Iterator[Finding]:
    """Freezing may be meant. So it is named only in a model that is weak, and that did not start out good."""
    weights, course = trees.named_leaves(weights_of(evidence.params)), evidence.course
    frozen = [weights[name] for name in without_gradient(evidence)]
    if not frozen or not (evidence.skill.below(0.25) or (evidence.weak and course and course.fell)):
        return
    cells = [cell for call in evidence.captured.unrolled for cell in _recurrent_weights(call.layer, call.params)]
    whole = any(all(any(np.array_equal(v, w) for w in frozen) for v in cell) for cell in cells if cell)
    if whole or sum(v.size for v in frozen) > 0.9 * sum(v.size for v in weights.values()):
        yield _no_gradient(evidence)


def _recurrent_weights(layer: Layer, params: Tree) -> Iterator[list[Tree]]:
    """The matrices of each cell."""
    if isinstance(layer, Stack | Bidirectional):
        for member, own in zip(getattr(layer, "layers", None) or [layer.layer] * 2, params, strict=True):  # type: ignore[union-attr]
            yield from _recurrent_weights(member, own)
    elif jax.tree.leaves(jax.eval_shape(lambda: layer.initial_state(()))):
        yield [v for v in trees.inexact_leaves(params) if v.ndim > 1]


def no_gradient(evidence: Evidence) -> Iterator[Finding]:
    """Of much of the model. A forecaster leaves its small linear part as it was fitted."""
    gradients = trees.named_leaves(evidence.captured.gradients)
    frozen = sum(gradients[name].size for name in without_gradient(evidence))
    if evidence.skill.at_chance and frozen > 0.25 * sum(g.size for g in gradients.values()):
        yield _no_gradient(evidence)


def _no_gradient(evidence: Evidence) -> Finding:
    names = without_gradient(evidence)
    listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
    return Finding(
        "no-gradient",
        f"These parameters get no gradient: {listed}. {evidence.skill}",
        "Look for a stop_gradient, an argmax or a rounding on their way to the loss, or for a loss that reads a "
        "global in place of its params.",
    )
