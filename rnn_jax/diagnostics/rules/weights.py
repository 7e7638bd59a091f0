"""Weights from which nothing can be learned."""

from collections.abc import Iterator

import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.diagnostics.evidence import Evidence, Finding

SHRUNK = 0.01


def _matrices(evidence: Evidence) -> list[Array]:
    return [v for call in evidence.captured.unrolled for v in trees.inexact_leaves(call.params) if v.ndim > 1]


def zeros(evidence: Evidence) -> Iterator[Finding]:
    if (matrices := _matrices(evidence)) and not any(v.any() for v in matrices) and evidence.weak:
        yield Finding(
            "zero-weights",
            f"Every weight matrix of the recurrent layers is zero, so no gradient reaches them. {evidence.skill}",
            "Start from random weights, as the layer's init draws them.",
        )


def decay(evidence: Evidence) -> Iterator[Finding]:
    """Adam moves a weight by at most the rate, and the decay takes rate * decay * w off: they balance at 1 / decay."""
    strength = evidence.advice.optimizer and evidence.advice["weight_decay"]
    if strength and strength >= 2 and evidence.weak and (total := strength * np.nansum(evidence.history["lr"])) > 3:
        yield Finding(
            "weight-decay-too-high",
            f"A decay of {strength:g} has by itself shrunk the weights by a factor of e^{total:.0f}. {evidence.skill}",
            "Lower it to weight_decay=0.1.",
        )
    # A script's own optimiser, or a penalty in its loss, shows only in the weights.
    size = max((np.sqrt(np.mean(np.abs(v) ** 2)) for v in _matrices(evidence) if v.size), default=0)
    if 0 < size < SHRUNK and evidence.failing and evidence.course is not None and not evidence.advice.is_task:
        yield Finding(
            "weight-decay-too-high",
            f"The layers' weights have a size of {size:.2g} at most, and they start near 0.1. {evidence.skill}",
            "Weaken the weight decay, or the loss's penalty on the weights. If there is none, start from larger ones.",
        )


def symmetry(evidence: Evidence) -> Iterator[Finding]:
    for name, cell in evidence.cells.items():
        if evidence.weak and cell.units_alike:
            yield Finding(
                "identical-units",
                f"All the units of {name} hold the same value at every step, and so get the same gradient. "
                f"{evidence.skill}",
                "Start from random weights, as the layer's init draws them, and not from a constant.",
            )
