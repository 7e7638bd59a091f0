"""From a table to standardised arrays, and windows over them."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rnn_jax.data.tables.calendar import DAY, SECOND, WEEK, YEAR
from rnn_jax.data.tables.table import Table
from rnn_jax.errors import InputError

MAX_CATEGORIES = 32
MAX_DEFAULT_WINDOW = 720
MIN_TRAINING_WINDOWS = 8

log = logging.getLogger(__name__)


class Series(NamedTuple):
    inputs: np.ndarray  # [rows, features]; the targets' own past comes first
    targets: np.ndarray  # [rows, targets]; NaN where missing


@dataclass(frozen=True)
class Scaling:
    """How a table becomes a `Series`. All of it is fitted on the training rows alone."""

    targets: list[str]
    moments: dict[str, list[float]]  # the mean and standard deviation of each numeric column, targets first
    flagged: list[str]  # the columns that also tell the model when they are missing
    categories: dict[str, list[str]]
    periods: list[float]  # in seconds; the model gets each one's phase
    lags: dict[str, int] = field(default_factory=dict)  # how far back a missing value is taken from, if not one row
    offset: int | None = 0  # phases are in UTC, and a time without a zone is this far ahead; None if they are local

    @classmethod
    def fit(cls, tables: Sequence[Table], targets: int, season: int = 1) -> Scaling:
        """To the training rows of each series. The targets of several keep their units, which may differ widely."""
        moments, flagged, categories, lags, table = {}, [], {}, {}, max(tables, key=len)
        for place, key in enumerate(table.columns):
            seen = np.concatenate([own.columns[key] for own in tables])
            if seen.dtype.kind != "f":
                categories[key] = [name for name, _ in Counter(seen[seen != ""].tolist()).most_common(MAX_CATEGORIES)]
            elif np.isfinite(seen).any():
                varies = np.nanmin(seen) < np.nanmax(seen)
                moments[key] = [float(np.nanmean(seen)), float(np.nanstd(seen)) if varies else 1.0]
                moments[key] = [0.0, 1.0] if place < targets and table.id_name else moments[key]
                flagged += [key] * bool(np.isnan(seen).any())
                if _change(seen, season) < _change(seen, 1):
                    lags[key] = season
            elif place < targets:
                raise InputError(
                    f"the target {table.names[key]!r} has no value in the first {len(table):,} rows, which train"
                )
            else:
                log.info("The column %r has no value in the training rows and is not used.", table.names[key])
        periods = [] if table.times is None else _periods(table.times)
        return cls(list(table.columns)[:targets], moments, flagged, categories, periods, lags, table.reading.offset)

    @property
    def origins(self) -> list[str]:
        """Each feature's column; "" for the calendar's, which come last."""
        categories = [key for key, names in self.categories.items() for _ in names]
        return [*self.moments, *self.flagged, *categories, *[""] * (2 * len(self.periods))]

    def apply(self, table: Table) -> Series:
        scaled = {key: (table.columns[key] - mean) / std for key, (mean, std) in self.moments.items()}
        features = [_fill_from_past(column, self.lags.get(key, 1)) for key, column in scaled.items()]
        features += [np.isnan(scaled[key]) for key in self.flagged]
        features += [table.columns[key] == name for key, names in self.categories.items() for name in names]
        if self.periods:
            if table.times is None or table.times.dtype.kind != "M":
                raise InputError("the model was trained with dates, but this file has no column of dates")
            ahead = 0 if self.offset is None else self.offset if table.offsets is None else table.offsets
            seconds = ((table.times.astype(np.int64) - ahead) // SECOND).astype(np.float64)
            features += [wave(2 * np.pi * seconds / period) for period in self.periods for wave in (np.sin, np.cos)]
        return Series(*(np.stack(v, -1, dtype=np.float32) for v in (features, [scaled[key] for key in self.targets])))

    def to_file_units(self, values: np.ndarray) -> np.ndarray:
        mean, std = np.array([self.moments[key] for key in self.targets]).T
        return values * std + mean


def _periods(times: np.ndarray) -> list[float]:
    """Of a day, a week and a year, in seconds: those that the times resolve, and cover twice."""
    if times.dtype.kind != "M":
        return []
    step, span = np.median(np.diff(times.astype(np.int64))), np.ptp(times.astype(np.int64))
    return [period / SECOND for period in (DAY, WEEK, YEAR) if 3 * step <= period <= span / 2]


def _change(column: np.ndarray, lag: int) -> float:
    changes: np.ndarray = column[lag:] - column[:-lag]
    return float(np.nanmean(abs(changes))) if np.isfinite(changes).any() else math.inf


def _fill_from_past(column: np.ndarray, lag: int) -> np.ndarray:
    """From a multiple of `lag` rows back, or else from the latest value. Before the first, 0 is the training mean."""
    if 1 < lag <= len(column) // 2:  # the first season has none before it
        first, second = column[:lag], column[lag : 2 * lag]
        first = np.where(np.isnan(first), second, first)
        column = np.concatenate([first, column[lag:]])
    for back in sorted({lag, 1}, reverse=True):
        rows = np.where(np.isnan(column), -1, np.arange(len(column)))
        rows = np.pad(rows, (0, -len(column) % back), constant_values=-1)
        latest = np.maximum.accumulate(rows.reshape(-1, back)).ravel()[: len(column)]
        column = np.where(latest < 0, np.nan, column[latest])
    return np.nan_to_num(column)


def split_rows(rows: int, split: tuple[float, float, float], horizon: int, window: int | None) -> list[int]:
    """Where the training, validation and test parts end. `split` has their shares, or their numbers of rows."""

    def ends(rows: int) -> list[int]:
        if max(split) > 1:
            return np.cumsum(split).astype(int).tolist()
        validation, test = (max(horizon, round(rows * share / sum(split))) if share else 0 for share in split[1:])
        return [rows - validation - test, rows - test, rows]

    def enough(rows: int) -> bool:
        train, validation, test = ends(rows)
        fits = test <= rows and validation - train >= horizon and (test == validation or test - validation >= horizon)
        return fits and train >= (window or 2) + horizon + MIN_TRAINING_WINDOWS

    if enough(rows):
        return ends(rows)
    low, high = rows, 1 << 40
    if not enough(high):
        raise InputError(f"--split {split} leaves a part with too few rows for a horizon of {horizon}")
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    raise InputError(
        f"the file has {rows:,} rows of data, and a horizon of {horizon} needs {high:,}: add rows or lower --horizon"
    )


def find_season(table: Table) -> int:
    """The calendar's season, or else the lag at which the first target's changes repeat most strongly."""
    season = table.reading.calendar.season if table.reading.calendar else None
    if season and season <= len(table) // 2:
        return season
    target = next(iter(table.columns.values()))
    changes = np.nan_to_num(np.diff(target[-100_000:]))
    spectrum = np.abs(np.fft.rfft(changes - changes.mean(), 2 * len(changes))) ** 2
    correlation = np.fft.irfft(spectrum)[: max(3, len(changes) // 3)]
    troughs = np.flatnonzero(correlation < 0)
    first = max(2, troughs[0] if troughs.size else 2)
    best = int(first + correlation[first:].argmax())
    # A multiple of the season repeats about as strongly as the season does.
    shorter = (round(best / times) for times in range(min(8, best // first), 1, -1))
    return next((lag for lag in shorter if correlation[lag] > 0.7 * correlation[best] > 0), best)


def default_window(training_rows: int, horizon: int, season: int, series: int) -> int:
    """Two weeks of hours, or eight other seasons or horizons, if enough windows are left to learn from."""
    wanted = min(max(8 * horizon, (14 if season >= 24 else 8) * season, 24), MAX_DEFAULT_WINDOW)
    window = max(2, min(wanted, math.ceil((training_rows - horizon) / (3 if series < 10 else 1.5))))
    window = (
        max(window, min(wanted, 2 * season)) if training_rows - horizon >= 3 * season + MIN_TRAINING_WINDOWS else window
    )
    return window - window % season if window >= 2 * season else window
