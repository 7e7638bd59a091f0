"""A forecaster's errors beside those of two baselines, in the file's units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rnn_jax.data.series import Scaling, Series
from rnn_jax.diagnostics.evidence import Forecast
from rnn_jax.errors import InputError

BATCH = 512
MAX_LAG = 200


class Scored(NamedTuple):
    summary: dict[str, Any]
    forecast: Forecast  # [horizon, starts, targets], for the last starts


def score_forecasts(
    predict: Callable[[np.ndarray], np.ndarray],
    series: Series,
    scaling: Scaling,
    window: int,
    horizon: int,
    season: int,
    first: int,
) -> Scored:
    """Score a forecast from every row, from `first` on, that has a whole horizon after it."""
    count, ahead = series.targets.shape[1], np.arange(horizon)[:, None]
    starts, past = np.arange(first, len(series.targets) - horizon + 1), series.inputs[:, :count]
    errors, known = np.zeros((3, count)), np.zeros(count)
    kept: list[tuple[np.ndarray, ...]] = []
    for part in np.split(starts, range(BATCH, len(starts), BATCH)):
        batch = series.windows(
            np.resize(part, min(BATCH, len(starts))), window, horizon
        )  # one shape, so one compilation
        truth, last = series.targets[part + ahead], np.broadcast_to(past[part - 1], (horizon, len(part), count))
        same_phase = part + ahead % season - season
        seasonal = np.where((same_phase >= 0)[..., None], past[np.maximum(same_phase, 0)], last)
        predicted = np.asarray(predict(batch["inputs"]))[:, : len(part)]
        errors += [
            np.sum((v - truth) ** 2, (0, 1), np.float64, where=np.isfinite(truth)) for v in (predicted, last, seasonal)
        ]
        known += np.isfinite(truth).sum((0, 1))
        kept = [*kept[-3:], (predicted, truth, last)]
    if not known.any():
        raise InputError("there is nothing to score: the targets are missing in all of these rows")
    variances = np.array([scaling.moments[key][1] ** 2 for key in scaling.targets])
    loss, last_value, seasonal_loss = (errors @ variances / known.sum()).tolist()
    forecast = Forecast(*(scaling.to_file_units(np.concatenate(v, 1)) for v in zip(*kept, strict=True)))
    baselines, lag = {"last_value": last_value, "seasonal": seasonal_loss}, _lag(forecast)
    winners = " and the ".join(name.replace("_", "-") for name, value in baselines.items() if not loss < value)
    verdict = f"The {winners} baseline wins: the model is no better." if winners else "The model beats both baselines."
    summary = {
        "loss": loss,
        "standardised_loss": float(errors[0].sum() / known.sum()),
        "loss_by_target": dict(
            zip(scaling.targets, (errors[0] * variances / np.where(known, known, np.nan)).tolist(), strict=True)
        ),
        "baselines": baselines,
        "season": season,
        "lag": lag,
        "verdict": f"{verdict} The season is {season} rows; the forecast {horizon} ahead lags the truth by {lag}.",
    }
    return Scored(summary, forecast)


def _lag(forecast: Forecast) -> int:
    """The delay of the truth that the furthest forecast fits best. A lag equal to the horizon is a mere echo."""
    predicted, truth = forecast.predicted[-1], forecast.truth[-1]
    longest = min(len(forecast.truth), len(truth) // 3, MAX_LAG)
    delayed = [truth[longest - lag : len(truth) - lag] for lag in range(longest + 1)]
    return int(np.ma.array([np.ma.masked_invalid((predicted[longest:] - v) ** 2).mean() for v in delayed]).argmin())
