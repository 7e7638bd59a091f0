"""What the rules look at, and what they conclude."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rnn_jax.diagnostics.advice import Advice
from rnn_jax.diagnostics.calls import Captured
from rnn_jax.diagnostics.course import Course, course_of
from rnn_jax.diagnostics.dependence import Signal, signal_of
from rnn_jax.diagnostics.history import History
from rnn_jax.diagnostics.measure import CellMeasurements, Measurements, cells_of
from rnn_jax.diagnostics.skill import Skill, skill_of
from rnn_jax.diagnostics.trials import Trials
from rnn_jax.trees import Tree

WEAK = 0.5  # the skill below which a plain fault is named. A guess needs a model at chance


class Finding(NamedTuple):
    name: str  # stable, for programs; docs/troubleshooting.md lists them
    evidence: str
    fix: str

    def __str__(self) -> str:
        return f"{self.name}: {self.evidence}\n  Fix: {self.fix}"


class Forecast(NamedTuple):
    """Arrays of one shape: what was predicted, what came, and the last value known beforehand. NaN where missing."""

    predicted: np.ndarray
    truth: np.ndarray
    last_known: np.ndarray


@dataclass(frozen=True)
class Evidence:
    params: Tree
    batch: Tree
    captured: Captured
    measurements: list[Measurements]  # one for each of `captured.unrolled`
    trials: Trials
    history: History
    clip: float | None
    forecast: Forecast | None
    at_best: bool  # the parameters are those of the lowest validation loss

    @property
    def cells(self) -> dict[str, CellMeasurements]:
        return cells_of(self.measurements)

    @property
    def inputs(self) -> Tree:
        """The batch's "inputs" or first member, or else what the first `unroll` read."""
        if isinstance(self.batch, dict) and "inputs" in self.batch:
            return self.batch["inputs"]
        if isinstance(self.batch, tuple | list) and self.batch:
            return self.batch[0]
        return self.captured.unrolled[0].xs if self.captured.unrolled else None

    @property
    def advice(self) -> Advice:
        return Advice(self.history, self.clip)

    @functools.cached_property
    def skill(self) -> Skill:
        return skill_of(self.captured, self.trials)

    @functools.cached_property
    def signal(self) -> Signal | None:
        return signal_of(self.captured)

    @functools.cached_property
    def course(self) -> Course | None:
        return course_of(self.history)

    @property
    def weak(self) -> bool:
        """Whether the model leaves much to be explained. Without an experiment, whether its curve never fell."""
        if self.skill.unknown:
            return self.course is not None and not self.course.fell
        return self.skill.below(WEAK)

    @property
    def failing(self) -> bool:
        """At chance, or with recurrent layers that add nothing."""
        return self.weak if self.skill.unknown else self.skill.at_chance or self.skill.idle
