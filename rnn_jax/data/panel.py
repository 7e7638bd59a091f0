"""One or many series end to end, and the rows from which forecasts start."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from rnn_jax.data.series import Scaling, Series
from rnn_jax.data.tables.table import Table


class Profile(NamedTuple):
    """Of each series' targets, in the file's units: [series, targets]."""

    mean: np.ndarray
    std: np.ndarray
    log_mean: np.ndarray  # of the positive values
    log_std: np.ndarray
    lowest: np.ndarray
    change: np.ndarray  # the mean size of the change over a season, which is MASE's unit
    unit: np.ndarray  # of a standardised error: `std`, or among many series, about `change`

    @classmethod
    def of(cls, targets: Sequence[np.ndarray], season: int, many: bool = False) -> Self:
        """From each series' [rows, targets]."""

        def one(v: np.ndarray) -> list[np.ndarray]:
            logs, lag = np.log(np.where(v > 0, v, np.nan)), season if len(v) > season else 1
            moments = [moment(w, 0) for w in (v, logs) for moment in (np.nanmean, np.nanstd)]
            changes: np.ndarray = v[lag:] - v[:-lag]
            change = np.nanmean(abs(changes), 0)
            return [*moments, np.fmin.reduce(v), change]

        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a target may have no value
            mean, std, log_mean, log_std, lowest, change = np.nan_to_num(np.stack(list(map(one, targets)), 1))
        steady = std <= 1e-9 * np.abs(mean)
        std, log_std = np.where(steady, 0.1 * np.abs(mean) + (mean == 0), std), np.where(log_std > 1e-9, log_std, 0.1)
        return cls(mean, std, log_mean, log_std, lowest, change, np.maximum(change, 0.05 * std) if many else std)

    @property
    def irregularity(self) -> np.ndarray:
        """How much of a target's spread is change from one season to the next."""
        return np.clip(self.change / self.std, 0.01, 2)

    def take(self, series: np.ndarray) -> Profile:
        return Profile._make(v[series] for v in self)


class Panel(NamedTuple):
    inputs: np.ndarray  # [rows, features], as in `Series`
    targets: np.ndarray
    owners: np.ndarray  # [rows]: each one's series
    times: np.ndarray  # [rows]; without any, the rows' numbers
    starts: np.ndarray  # each is a forecast's first row
    profile: Profile

    @classmethod
    def of(cls, tables: Sequence[Table], scaling: Scaling, profile: Profile, padding: np.ndarray, season: int) -> Self:
        """Each series comes after `padding` rows that repeat its first season and have no targets. No starts yet."""
        pieces = []
        for table, rows in zip(tables, padding, strict=True):
            (inputs, targets), before = scaling.apply(table), np.arange(-rows, 0)
            times = np.arange(1.0, len(table) + 1) if table.times is None else table.times
            if rows:
                cycle = season if np.isfinite(targets[season - 1 :]).any() else 1
                inputs, targets = np.concatenate([inputs[before % cycle], inputs]), np.pad(targets, [(rows, 0), (0, 0)])
                targets[:rows], times = np.nan, np.pad(times, (rows, 0), "edge")
            pieces.append((inputs, targets, times))
        inputs, targets, times = map(np.concatenate, zip(*pieces, strict=True))
        owners = np.repeat(np.arange(len(pieces), dtype=np.int32), [len(piece[0]) for piece in pieces])
        return cls(inputs, targets, owners, times, np.zeros(0, int), profile)

    @classmethod
    def of_one(cls, series: Series, first: int, horizon: int, profile: Profile) -> Self:
        rows = len(series.targets)
        return cls(
            *series, np.zeros(rows, np.int32), np.arange(1.0, rows + 1), np.arange(first, rows - horizon + 1), profile
        )

    @property
    def ends(self) -> np.ndarray:
        """[series]: the row after each one's last."""
        return np.bincount(self.owners).cumsum()

    def starting(self, firsts: np.ndarray, stops: np.ndarray) -> Self:
        """With a start at each row from a series' first to before its stop."""
        counts = np.maximum(stops - firsts, 0)
        return self._replace(starts=np.repeat(firsts + counts - counts.cumsum(), counts) + np.arange(counts.sum()))

    def thinned(self, most: int) -> Self:
        """With no more starts than this, evenly spread."""
        places = np.linspace(0, len(self.starts) - 1, min(most, len(self.starts))).round().astype(int)
        return self._replace(starts=self.starts[places])

    def thinned_to_rows(self, rows: int) -> Self:
        """To about this many forecasts, of which each start has one for each target."""
        return self.thinned(rows // self.targets.shape[1] + 1)

    def trimmed(self, before: int, after: int) -> Panel:
        """Only the rows that its forecasts touch."""
        edges = [np.bincount(self.starts + shift, minlength=len(self.owners) + 1) for shift in (-before, after)]
        kept = np.cumsum(edges[0] - edges[1])[:-1] > 0
        return Panel._make([*(v[kept] for v in self[:4]), kept.cumsum()[self.starts] - 1, self.profile])
