"""From a panel to forecasts: the linear part, plus the networks' correction at the weight that it has earned."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from rnn_jax.backend import compiled
from rnn_jax.data.batching import Batch
from rnn_jax.data.panel import Panel, Profile
from rnn_jax.data.series import Scaling
from rnn_jax.models import linear_forecast
from rnn_jax.models.corrector import Corrector
from rnn_jax.models.forecaster import Forecaster
from rnn_jax.trees import Tree

CHUNK_ROWS = 512  # starts times targets, in one call of the networks


class LinearPart(NamedTuple):
    """Many series are grouped by their irregularity. All but the `borders` have an axis over the groups."""

    logarithmic: np.ndarray
    effects: np.ndarray  # [groups, regressors, targets], of the known inputs and the calendar
    matrix: np.ndarray  # for `linear_forecast.forecast`
    borders: np.ndarray = np.zeros(0)

    def groups(self, profile: Profile) -> np.ndarray:
        return np.digitize(profile.irregularity.mean(1), self.borders)


class Windows(NamedTuple):
    """In the model's units and less the effects. The first two axes are [starts, targets]."""

    past: np.ndarray  # [..., window]
    others: np.ndarray  # [..., other inputs], at the last row
    future: np.ndarray  # [..., horizon], filled where missing
    effects: np.ndarray  # [..., horizon]
    truth: np.ndarray  # [..., horizon], in the file's units; NaN where missing
    profile: Profile  # [..., 1]
    groups: np.ndarray  # [starts]


@dataclass(frozen=True)
class Frame:
    """Cuts windows from a panel, and converts their units. The model's are standard scores of each series."""

    scaling: Scaling
    known: tuple[str, ...]
    window: int
    horizon: int

    @property
    def other_features(self) -> list[int]:
        return [k for k, key in enumerate(self.scaling.origins) if key and k >= len(self.scaling.targets)]

    @property
    def known_features(self) -> list[int]:
        return [k for k, key in enumerate(self.scaling.origins) if key in (*self.known, "")]

    def regressors(self, inputs: np.ndarray) -> np.ndarray:
        """The known features, and each period's second harmonic."""
        known = inputs[..., self.known_features]
        waves = known[..., known.shape[-1] - 2 * len(self.scaling.periods) :]
        sin, cos = waves[..., ::2], waves[..., 1::2]
        harmonics = 2 * sin * cos, 2 * cos**2 - 1
        return np.concatenate([known, *harmonics], -1)

    def levels(self, panel: Panel, rows: np.ndarray, logarithmic: np.ndarray) -> np.ndarray:
        """The targets at `rows` [starts, steps], filled, in the model's units: [starts, targets, steps]."""
        values = self.scaling.to_file_units(panel.inputs[rows, : len(self.scaling.targets)]).mT
        return np.float32(to_model_units(values, _of_rows(panel, rows[:, 0]), logarithmic))

    def windows(self, panel: Panel, starts: np.ndarray, linear: LinearPart) -> Windows:
        rows = starts[:, None] + np.arange(-self.window, self.horizon)
        profile = _of_rows(panel, starts)
        groups = linear.groups(profile)[:, 0]
        values = self.levels(panel, rows, linear.logarithmic[groups, None, None])
        effects = np.zeros((1, 1, rows.shape[1]), np.float32)
        if linear.effects.any():
            effects = (self.regressors(panel.inputs[rows]) @ linear.effects[groups]).mT
        past, future = np.split(values - effects, [self.window], -1)
        others = np.repeat(panel.inputs[starts - 1][:, None, self.other_features], past.shape[1], 1)
        truth = self.scaling.to_file_units(panel.targets[rows[:, self.window :]]).mT
        return Windows(past, others, future, effects[..., self.window :], truth, profile, groups)


def _of_rows(panel: Panel, rows: np.ndarray) -> Profile:
    return Profile(*(v[..., None] for v in panel.profile.take(panel.owners[rows])))


def to_model_units(values: np.ndarray, profile: Profile, logarithmic: np.ndarray) -> np.ndarray:
    plain = (values - profile.mean) / profile.std
    if not logarithmic.any():
        return plain
    floor = np.exp(profile.log_mean - 6 * profile.log_std - 1)  # a later value may be 0
    return np.where(logarithmic, (np.log(np.maximum(values, floor)) - profile.log_mean) / profile.log_std, plain)


def to_file_units(values: np.ndarray, profile: Profile, logarithmic: np.ndarray) -> np.ndarray:
    """A target that was never negative stays so."""
    plain, floor = values * profile.std + profile.mean, np.where(profile.lowest >= 0, 0, -np.inf)
    logs = np.minimum(values * profile.log_std, 20) + profile.log_mean
    return np.where(logarithmic, np.exp(logs), np.maximum(plain, floor))


def by_rows(v: np.ndarray) -> np.ndarray:
    """Each target of each start is a row of its own."""
    return v.reshape(v.shape[0] * v.shape[1], v.shape[2])


class Parts(NamedTuple):
    """[starts, targets, horizon], in the model's units but for the truth."""

    linear: np.ndarray
    correction: np.ndarray
    roughness: np.ndarray  # [starts, targets, 1]: the window's mean squared step
    truth: np.ndarray
    logarithmic: np.ndarray  # [starts, 1, 1]
    profile: Profile

    def in_file_units(self, weight: float, shift: np.ndarray | float = 0.0) -> np.ndarray:
        return to_file_units(self.linear + weight * self.correction + shift, self.profile, self.logarithmic)

    def errors(self, forecast: np.ndarray) -> np.ndarray:
        """[starts]: the standardised squared errors, so that their mean is that over all known values."""
        return np.nansum(((forecast - self.truth) / self.profile.unit) ** 2, (1, 2)) / max(
            np.isfinite(self.truth).sum() / len(self.truth), 1e-9
        )


@dataclass(frozen=True)
class Predictor:
    """A `Forecaster` is the model of a run that began in format 1. It holds its own linear part."""

    frame: Frame
    linear: LinearPart
    network: Corrector | Forecaster | None = None
    params: Tree = None

    def with_params(self, params: Tree) -> Self:
        return dataclasses.replace(self, params=params)

    def batch(self, panel: Panel, starts: np.ndarray) -> Batch:
        return self._prepared(panel, starts)[0]

    def chunks(self, panel: Panel) -> Iterator[tuple[np.ndarray, Parts]]:
        """Some of the starts at a time, with their forecasts. All calls have one shape, and so one compilation."""
        size = max(1, CHUNK_ROWS // panel.targets.shape[1])
        for starts in np.split(panel.starts, range(size, len(panel.starts), size)):
            batch, windows, linear = self._prepared(panel, starts)
            correction = np.zeros_like(linear)
            if self.network is not None:
                rows = size * batch["inputs"].shape[1] // len(starts)
                padded = {
                    k: np.pad(v, [(0, rows - n if a == 1 else 0) for a, n in enumerate(v.shape)])
                    for k, v in batch.items()
                }
                if isinstance(self.network, Forecaster):
                    whole = np.asarray(compiled(Forecaster.predict, self.network)(self.params, padded["inputs"]))
                    correction = whole.transpose(1, 2, 0)[: len(starts)] - linear
                else:
                    found = np.asarray(compiled(Corrector.predict, self.network)(self.params, padded))
                    correction = found.T[: linear[..., 0].size].reshape(linear.shape)
            roughness = np.mean(np.diff(windows.past) ** 2, -1, keepdims=True)
            known = (windows.truth, self.linear.logarithmic[windows.groups, None, None], windows.profile)
            yield starts, Parts(linear + windows.effects, correction, roughness, *known)

    def parts(self, panel: Panel) -> Parts:
        *arrays, profiles = zip(*(parts for _, parts in self.chunks(panel)), strict=True)
        profile = Profile(*map(np.concatenate, zip(*profiles, strict=True)))
        return Parts._make([*map(np.concatenate, arrays), profile])

    def _prepared(self, panel: Panel, starts: np.ndarray) -> tuple[Batch, Windows, np.ndarray]:
        frame = self.frame
        windows = frame.windows(panel, starts, self.linear)
        linear = np.empty_like(windows.future)
        for group, matrix in enumerate(self.linear.matrix):
            own = windows.groups == group
            past, others = windows.past[own], windows.others[own]
            linear[own] = linear_forecast.forecast(matrix, by_rows(past), by_rows(others)).reshape(linear[own].shape)
        before, ahead = (starts + np.arange(*span)[:, None] for span in ((-frame.window, 0), (frame.horizon,)))

        def beside(own: np.ndarray, rows: np.ndarray, features: list[int]) -> np.ndarray:
            shared = np.repeat(panel.inputs[rows[..., None], features], windows.past.shape[1], 1)
            return np.concatenate([own.T[..., None], shared], -1)

        batch: Batch = {}
        if isinstance(self.network, Forecaster):
            targets = panel.targets[ahead]
            batch = {"inputs": panel.inputs[before], "targets": np.nan_to_num(targets), "mask": np.isfinite(targets)}
        elif self.network is not None:
            batch = {
                "inputs": beside(by_rows(windows.past), before, frame.other_features),
                "ahead": beside(by_rows(linear), ahead, frame.known_features),
                "targets": by_rows(windows.future).T,
                "mask": np.isfinite(by_rows(windows.truth)).T,
                "unit": np.float32(by_rows(windows.profile.unit / windows.profile.std)).T,
            }
        return batch, windows, linear
