"""The linear part of a forecast, in NumPy: ridge regressions that shrink towards exponential smoothing, averaged.

With x the window less its mean m, and u = [x, 1, m, the other inputs' last row], the forecast is m + u M, where

    M = S + (U^T U + lambda I)^-1 U^T (Y - U S)

and S is a blend of the smoothers that fit best, or the mean of all rows.
All is computed from the sums U^T U and U^T Y.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnn_jax.models.smoothing import smoothers

PENALTIES = (1e-4, 1e-3, 0.01, 0.05, 0.25, 1.0, 5.0, 1e4)  # over the mean diagonal of U^T U
JUDGED_STEPS = 12  # of the horizon, on which candidates are compared
SHARPNESS = 0.35
BLENDED_SMOOTHERS = 24


class Sums(NamedTuple):
    uu: np.ndarray
    uy: np.ndarray
    yy: np.ndarray  # [horizon]

    @classmethod
    def of(cls, past: np.ndarray, others: np.ndarray, future: np.ndarray) -> Sums:
        """From the windows [rows, window], the other inputs [rows, any] and what came [rows, horizon]."""
        u, y = np.float64(_features(past, others)), np.float64(future - past.mean(1, keepdims=True))
        return cls(u.T @ u, u.T @ y, (y**2).sum(0))

    def plus(self, other: Sums) -> Sums:
        return Sums(*map(np.add, self, other, strict=True))

    def at(self, ahead: np.ndarray) -> Sums:
        return Sums(self.uu, self.uy[:, ahead], self.yy[ahead])

    def errors(self, matrices: np.ndarray) -> np.ndarray:
        """The squared error of each of [count, features, horizon]. Features that they lack count as 0."""
        size = matrices.shape[1]
        spread = np.tensordot(matrices, self.uu[:size, :size], (1, 0)).mT
        return ((spread - 2 * self.uy[:size]) * matrices).sum((1, 2)) + self.yy.sum()


def _features(past: np.ndarray, others: np.ndarray) -> np.ndarray:
    level = past.mean(1, keepdims=True)
    return np.concatenate([past - level, np.ones_like(level), level, others], 1)


def forecast(matrix: np.ndarray, past: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[rows, horizon]"""
    return past.mean(1, keepdims=True) + _features(past, others) @ matrix


def weigh(blocks: Sequence[Sums], window: int, season: int) -> np.ndarray:
    """Each candidate's weight, from its errors on each block of time when it is fitted to the earlier ones."""
    ahead = _judged_steps(len(blocks[0].yy))
    pairs = zip(itertools.accumulate(blocks[:-1], Sums.plus), blocks[1:], strict=True)
    errors = sum(new.at(ahead).errors(_candidates(old.at(ahead), window, season, ahead)) for old, new in pairs)
    return _weights(errors, sum(block.uu[window, window] for block in blocks[1:]))


def _judged_steps(horizon: int) -> np.ndarray:
    return np.unique(np.linspace(0, horizon - 1, JUDGED_STEPS).round().astype(int))


def _weights(errors: np.ndarray | float, rows: float) -> np.ndarray:
    """The more rows the errors come from, the more the least of them stands out."""
    errors = np.maximum(errors, 0) + 1e-9
    weights = np.exp(-SHARPNESS * rows**0.5 * (errors / errors.min() - 1))
    return weights / weights.sum()


def fit(sums: Sums, weights: np.ndarray, window: int, season: int) -> np.ndarray:
    """M, [features, horizon]."""
    return np.float32(_candidates(sums, window, season, np.arange(len(sums.yy)), weights)[0])


def _candidates(
    sums: Sums, window: int, season: int, ahead: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """[candidates, features, len(ahead)]; or, with `weights`, their mean alone."""
    size, prior = len(sums.uu), np.zeros(sums.uy.shape)
    some, bank = _judged_steps(len(ahead)), smoothers(window, season)
    errors = sums.at(some).errors(bank.forecasts(ahead[some]))
    best = np.argsort(errors)[:BLENDED_SMOOTHERS]
    prior[:window] = np.tensordot(_weights(errors[best], sums.uu[window, window]), bank.forecasts(ahead, best), 1)
    steady = np.zeros_like(prior)  # always the mean of all rows
    steady[window] = (sums.uy[window] + sums.uu[window, window + 1]) / sums.uu[window, window]
    steady[window + 1] = -1
    # Each reads the whole window or its later rows; and then the level, and the other inputs, or not.
    firsts, stops = (0, window - -(-window // 4), max(0, window - 3)), sorted({window + 1, window + 2, size})
    forms = [*itertools.product([prior], firsts, stops), *((steady, first, window + 2) for first in firsts[::2])]
    unit, found = np.trace(sums.uu[:window, :window]) / window + 1e-9, []
    for place, (start, first, stop) in enumerate(forms):
        values, vectors = np.linalg.eigh(sums.uu[first:stop, first:stop])
        gains = 1 / (np.maximum(values, 0) + unit * np.array(PENALTIES)[:, None])
        shares = np.eye(len(PENALTIES)) if weights is None else weights.reshape(len(forms), 1, -1)[place]
        matrices = shares.sum(1)[:, None, None] * start
        residual = vectors.T @ (sums.uy[first:stop] - sums.uu[first:stop] @ start)
        matrices[:, first:stop] += vectors @ ((shares @ gains)[..., None] * residual)
        found.append(matrices)
    return np.concatenate(found) if weights is None else np.sum(found, 0)


def fit_effects(regressors: np.ndarray, values: np.ndarray, follows: np.ndarray) -> np.ndarray:
    """What each regressor [rows, any] adds to `values` [rows], whose errors persist (Cochrane and Orcutt, 1949).

    `follows` has the rows whose value is known, as is that of the row before in the same series.
    """
    x, rho, effects = np.float64(regressors), 0.0, np.zeros(regressors.shape[1])
    for _ in range(4 * (len(follows) > 2)):
        u, y = (v[follows] - rho * v[follows - 1] for v in (x, values))
        u, y = u - u.mean(0), y - y.mean()
        effects = np.linalg.solve(u.T @ u + 1e-3 * np.diag((u**2).sum(0) + 1e-3), u.T @ y)
        now, before = (v - v.mean() for v in (values[k] - x[k] @ effects for k in (follows, follows - 1)))
        rho = float(np.clip(now @ before / (before @ before + 1e-9), 0, 1))
    return np.float32(effects)
