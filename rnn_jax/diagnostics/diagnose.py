"""Measure a model on one batch, and say what is wrong."""

import dataclasses
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.diagnostics.advice import as_flags
from rnn_jax.diagnostics.capture import capture, value_function
from rnn_jax.diagnostics.checked import checked, unchecked
from rnn_jax.diagnostics.evidence import Evidence, Finding, Forecast
from rnn_jax.diagnostics.history import History, without_nan
from rnn_jax.diagnostics.measure import CellMeasurements, Measurements, cells_of, measure
from rnn_jax.diagnostics.parameters import statistics_on_host
from rnn_jax.diagnostics.rules.order import findings_of
from rnn_jax.diagnostics.trials import Trials
from rnn_jax.losses.calling import LossFunction
from rnn_jax.trees import Tree
from rnn_jax.weights import as_arrays, weights_of


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. It prints as a report, and `report.Report` makes a page of it.

    Args:
        findings: each with its `name`, `evidence` and `fix`; the cause comes first.
        loss: on the batch.
        gradients: by parameter: norm, max, mean and std.
        measurements: one for each `unroll` call.
        history: the run's.
        clip: the clip threshold, if it is known.
        title: for the page.
        labels: the first row's tokens, for the gates' heat map.
        skill: 0 at chance, and 1 for a perfect model.
        checked: what was looked at, in words.
        unchecked: what could not be.
    """

    findings: list[Finding]
    loss: float
    gradients: dict[str, dict[str, float]]
    measurements: list[Measurements]
    history: History
    clip: float | None = None
    title: str = "Diagnosis"
    labels: tuple[str, ...] = ()
    skill: float | None = None
    checked: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    @property
    def cells(self) -> dict[str, CellMeasurements]:
        return cells_of(self.measurements)

    def __repr__(self) -> str:
        lines = [str(finding) for finding in self.findings]
        lines = lines or ["No findings. Checked:", *(f"  {line}" for line in self.checked)]
        return "\n".join([*lines, *self.unchecked])

    def in_flags(self) -> Diagnosis:
        """With the advice as a command's flags: `--lr 0.003` for `lr=0.003`."""
        names = {*self.history.settings, "best"}
        return dataclasses.replace(self, findings=[f._replace(fix=as_flags(f.fix, names)) for f in self.findings])

    def as_dict(self) -> dict[str, Tree]:
        """The findings and the headline numbers, ready for JSON."""

        def describe(cell: CellMeasurements) -> dict[str, Tree]:
            names = ("decay_rate", "horizon", "growth_rate", "spectral_radius", "lyapunov")
            gates = {
                name: {"mean": g.mean, "saturated": g.low + g.high, "dead": g.dead}
                for name, g in (cell.gates or {}).items()
            }
            return {name: getattr(cell, name) for name in names} | {
                "gates": None if cell.gates is None else gates,
                "gradient_by_lag": cell.lag,
            }

        truncation = [
            m.truncation._asdict() | {"shortest": m.truncation.shortest_good_window} for m in self.measurements
        ]
        numbers = {
            "loss": self.loss,
            "cells": {n: describe(c) for n, c in self.cells.items()},
            "truncation": truncation,
        }
        numbers = jax.tree.map(lambda v: np.asarray(v).tolist(), numbers | {"gradients": self.gradients})
        words = {"findings": [f._asdict() for f in self.findings], "checked": self.checked, "unchecked": self.unchecked}
        return without_nan(words | {"step": len(self.history), "skill": self.skill} | numbers)


def diagnose(
    loss: LossFunction,
    params: Tree,
    batch: Tree,
    state: Tree = None,
    *,
    history: History | None = None,
    window: int | None = None,
    clip: float | None = None,
    key: Array | None = None,
    forecast: Forecast | None = None,
) -> Diagnosis:
    """Diagnose the loss function that `rnn.train` takes. Every `rnn.unroll` call inside it is measured.

    Args:
        loss: as for `train`.
        params: those to judge.
        batch: best one that training has not seen, of 32 rows or more.
        state: the recurrent state, for a loss function that takes one.
        history: from `rnn.train`. Without it, nothing is said about the rate or the curves.
        window: the window that training used, if this batch is longer. By default the call's `truncate`.
        clip: the clip threshold, if the history does not tell it.
        key: for a loss function that takes one.
        forecast: predictions to check for echoing, where the loss function's own are not a sequence of forecasts.
    """
    params, history = as_arrays(params), History() if history is None else history
    value_of, weights = value_function(loss, params, state, key), jax.device_get(weights_of(params))
    captured, trials = capture(value_of, params, batch), Trials(value_of, weights, batch)
    measurements = measure(captured.unrolled, window, meanwhile=lambda: captured.is_finite and trials.cut)
    clip = history.settings.get("clip") if clip is None else clip
    at_best = history.best_fingerprint is not None and history.best_fingerprint == trees.fingerprint(weights)
    params, batch = jax.device_get((params, batch))
    evidence = Evidence(params, batch, captured, measurements, trials, history, clip, forecast, at_best)
    return Diagnosis(
        findings_of(evidence),
        float(captured.loss),
        statistics_on_host(captured.gradients),
        measurements,
        history,
        clip,
        skill=evidence.skill.value,
        checked=tuple(checked(evidence)) if captured.is_finite else (),
        unchecked=tuple(unchecked(evidence)),
    )
