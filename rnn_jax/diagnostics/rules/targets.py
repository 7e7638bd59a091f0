"""What the targets and predictions say."""

from collections.abc import Iterator

import numpy as np
from jax import Array

from rnn_jax.diagnostics.advice import either
from rnn_jax.diagnostics.evidence import Evidence, Finding, Forecast

SHIFTS = {0: "equal to the inputs", -1: "the previous step's inputs", 2: "the inputs two steps ahead"}


def _agreement(inputs: np.ndarray, targets: np.ndarray | Array, valid: np.ndarray | Array, shift: int) -> float:
    """The share of targets[t] that equal inputs[t + shift]."""
    times = np.arange(max(0, -shift), len(inputs) - max(0, shift))
    same = (targets[times] == inputs[times + shift])[valid[times] & valid[times + shift]]
    return float(same.mean()) if same.size >= 16 else 0.0


def shifted_targets(evidence: Evidence) -> Iterator[Finding]:
    inputs = evidence.inputs
    for score in evidence.captured.scored:
        if getattr(inputs, "shape", None) != score.targets.shape or not evidence.captured.unrolled:
            continue
        valid = np.ones(inputs.shape, bool) if score.mask is None else score.mask
        shares = {shift: _agreement(np.asarray(inputs), score.targets, valid, shift) for shift in (1, *SHIFTS)}
        for shift, meaning in SHIFTS.items():
            if shares[shift] > 0.99 and shares[1] < 0.9:
                yield Finding(
                    "targets-shifted",
                    f"{shares[shift]:.0%} of the targets are {meaning}, and {shares[1]:.0%} are the next input.",
                    "To predict the next step, use inputs = data[:-1] and targets = data[1:].",
                )
                return
        if shares[1] > 0.99 > shares[0] + 0.1 and any(cell.backward for cell in evidence.cells.values()):
            yield Finding(
                "targets-leak",
                "Each target is the next step's input, which a backward direction has already read.",
                "To predict the next step, read in one direction only.",
            )


def targets_along_rows(evidence: Evidence) -> Iterator[Finding]:
    inputs, calls = evidence.inputs, evidence.captured.unrolled
    if not calls or getattr(inputs, "shape", None) != calls[0].leading or inputs.ndim != 2:
        return
    inputs, valid = np.asarray(inputs), calls[0].valid
    for targets in (v for score in evidence.captured.scored for v in (score.targets, score.targets.T)):
        if targets.shape != inputs.shape:
            continue
        if _agreement(inputs.T, targets.T, valid.T, 1) > 0.99 and _agreement(inputs, targets, valid, 1) < 0.9:
            yield Finding(
                "axes-swapped",
                "Each target is the input of the next row, and not of the next step.",
                "The layout is [time, batch]: swap the two axes of the inputs and of the targets.",
            )


def echo(evidence: Evidence) -> Iterator[Finding]:
    window = evidence.advice["window"]
    longer = f"lengthen the window to window={2 * window}" if window else "lengthen the window"
    for forecast in [evidence.forecast] if evidence.forecast else _forecasts_in_losses(evidence):
        known = np.isfinite(np.stack(forecast)).all(0)
        if known.sum() < 16:
            continue
        predicted, truth, last = (v[known] for v in forecast)
        error, naive, moved = (np.mean((a - b) ** 2) for a, b in ((predicted, truth), (last, truth), (predicted, last)))
        if error > 0.95 * naive and moved < 0.25 * error:
            yield Finding(
                "forecast-echoes-input",
                f"The forecasts lie nearer the last known value (MSE {moved:.3g}) than the truth ({error:.3g}), and "
                f"repeating that value scores {naive:.3g}.",
                f"{either('add inputs that lead the target', longer)} If the series is a random walk, nothing "
                "will help.",
            )


def _forecasts_in_losses(evidence: Evidence) -> Iterator[Forecast]:
    """A squared error at every step of a sequence is read as a forecast of the next target."""
    lengths = {m.length for m in evidence.measurements}
    for score in evidence.captured.scored:
        if score.predictions is not None and score.targets.ndim > 1 and len(score.targets) in lengths:
            truth = np.where(True if score.mask is None else score.mask, score.targets, np.nan)
            yield Forecast(np.asarray(score.predictions[1:]), truth[1:], truth[:-1])
