"""A forecaster's errors beside those of four baselines, in the file's units."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnn_jax.data.panel import Panel
from rnn_jax.diagnostics.evidence import Forecast
from rnn_jax.errors import InputError
from rnn_jax.tasks.calibration import Spread, is_clearly_less
from rnn_jax.tasks.forecasting import Parts, Predictor
from rnn_jax.trees import Tree

MAX_STARTS, SHOWN_STARTS, MAX_LAG = 16_384, 1024, 200
BAND = (0.1, 0.9)


class Calibrated(NamedTuple):
    predictor: Predictor
    weight: float
    spread: Spread | None  # None if no quantile is asked for

    def columns(self, parts: Parts, levels: Sequence[float]) -> np.ndarray:
        """[starts, targets, horizon, the forecast and then each quantile]"""
        bounds = (self.spread.bound(parts, self.weight, level) for level in levels if self.spread)
        return np.stack([parts.in_file_units(self.weight), *bounds], -1)


class Scored(NamedTuple):
    summary: dict[str, Tree]
    forecast: Forecast  # [horizon, starts, targets], for the last series' last starts
    band: np.ndarray  # [2, horizon, starts, targets]: their 80% interval


def score_forecasts(model: Calibrated, panel: Panel, season: int) -> Scored:
    """Score a forecast from every start, or from `MAX_STARTS` that are evenly spread."""
    frame, scored = model.predictor.frame, panel.thinned(MAX_STARTS)
    totals: dict[str, Tree] = defaultdict(float)  # each [targets, horizon]
    by_start = defaultdict(list)  # standardised
    for starts, parts in model.predictor.chunks(scored):
        predicted, low, high = np.moveaxis(model.columns(parts, BAND), -1, 0)
        truth, change = parts.truth, np.where(parts.profile.change > 0, parts.profile.change, np.nan)
        slack = 1e-5 * parts.profile.std  # a true 0 comes back from float32 a little off
        terms = {
            "known": np.isfinite(truth),
            "covered": (low - slack <= truth) & (truth <= high + slack),
            "size": np.abs(predicted - truth),
        }
        terms |= {"scaled": terms["size"] / change, "scalable": np.isfinite(truth + change)}
        for name, forecast in (
            {"model": predicted} | _baselines(model.predictor, panel, starts, parts, season)
        ).items():
            terms[name] = (forecast - truth) ** 2
            by_start[name].append(np.nansum(terms[name] / parts.profile.unit**2, (1, 2)))
        for name, term in terms.items():
            totals[name] += np.nansum(term, 0)
    if not totals["known"].any():
        raise InputError("there is nothing to score: the targets are missing in all of these rows")

    def mean(name: str, axis: int | None = None, count: str = "known") -> Tree:
        return (totals[name].sum(axis) / np.where(totals[count].any(axis), totals[count].sum(axis), np.nan)).tolist()

    errors = {name: np.concatenate(v) for name, v in by_start.items()}
    forecast, band = _latest(model, panel)
    lag, rows = _lag(forecast), len(panel.starts) + (frame.horizon - 1) * len(np.unique(panel.owners[panel.starts]))
    summary = {
        "loss": mean("model"),
        "standardised_loss": float(errors["model"].sum() / totals["known"].sum()),
        "standardised_linear_loss": float(errors["linear"].sum() / totals["known"].sum()),
        "mae": mean("size"),
        "mase": mean("scaled", count="scalable"),
        "coverage": mean("covered"),
        "loss_by_target": dict(zip(frame.scaling.targets, mean("model", 1), strict=True)),
        "loss_by_horizon": mean("model", 0),
        "baselines": {name: mean(name) for name in errors if name != "model"},
        "recurrent_weight": model.weight,
        "rows": rows,
        "forecasts": len(scored.starts),
        "season": season,
        "lag": lag,
        "verdict": _verdict(errors, model.weight, frame.horizon),
    }
    return Scored(summary, forecast, band)


def _baselines(predictor: Predictor, panel: Panel, starts: np.ndarray, parts: Parts, season: int) -> dict[str, Tree]:
    ahead, scaling = np.arange(predictor.frame.horizon), predictor.frame.scaling
    last, same_phase = starts[:, None] - 1 + 0 * ahead, starts[:, None] + ahead % season - season
    seasonal = np.where(
        (same_phase >= 0) & (panel.owners[np.maximum(same_phase, 0)] == panel.owners[last]), same_phase, last
    )
    past = (scaling.to_file_units(panel.inputs[rows, : len(scaling.targets)]).mT for rows in (last, seasonal))
    return dict(zip(("last_value", "seasonal"), past, strict=True)) | {
        "mean": parts.profile.mean,
        "linear": parts.in_file_units(0),
    }


def _verdict(errors: dict[str, np.ndarray], weight: float, horizon: int) -> str:
    simple = min(("mean", "last_value", "seasonal"), key=lambda name: errors[name].mean())
    name = {"mean": "the mean", "last_value": "the last value", "seasonal": "the last season"}[simple]
    gain, added = (1 - errors["model"].mean() / (errors[other].mean() + 1e-30) for other in (simple, "linear"))
    if not is_clearly_less(errors["model"], errors[simple], horizon, 0.02, 2):
        return f"No skill: {name} does {'better' if gain < -0.02 else 'as well, or too nearly so to tell'}."
    beaten = f"{gain:.0%} below that of {name}"
    if weight and is_clearly_less(errors["model"], errors["linear"], horizon, 0.01, 1):
        return f"The model beats every baseline: its error is {added:.0%} below its linear part's, and {beaten}."
    share = f"at a weight of {weight:g} changes it by {-added:+.1%}" if weight else "adds nothing, and has no weight"
    return f"The linear part does the work: the error is {beaten}. The RNN {share}."


def _latest(model: Calibrated, panel: Panel) -> tuple[Forecast, np.ndarray]:
    starts = panel.starts[-SHOWN_STARTS:]
    owners = panel.owners.take(starts)
    starts = starts.compress(owners == owners.item(-1))
    parts = model.predictor.parts(panel._replace(starts=starts))
    columns = model.columns(parts, BAND).transpose(3, 2, 0, 1)
    last = _baselines(model.predictor, panel, starts, parts, 1)["last_value"]
    return Forecast(columns[0], parts.truth.transpose(2, 0, 1), last.transpose(2, 0, 1)), columns[1:]


def _lag(forecast: Forecast) -> int:
    """The delay of the truth that the furthest forecast fits best. A lag equal to the horizon is a mere echo."""
    predicted, truth = forecast.predicted[-1], forecast.truth[-1]
    longest = min(len(forecast.truth), len(truth) // 3, MAX_LAG)
    delayed = [truth[longest - lag : len(truth) - lag] for lag in range(longest + 1)]
    errors = np.ma.array([np.ma.masked_invalid((predicted[longest:] - v) ** 2).mean() for v in delayed]).filled(np.inf)
    # A forecast that is in step with a season fits the last season a little better still, since it learnt from that.
    in_step = errors[0] < errors[1:2].min(initial=2 * errors.min())
    return 0 if in_step else int(errors.argmin())
