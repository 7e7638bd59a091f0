"""What the rules look at, and what they conclude."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rnn_jax.diagnostics.capture import Captured
from rnn_jax.diagnostics.history import History
from rnn_jax.diagnostics.measure import CellMeasurements, Measurements, cells_of
from rnn_jax.trees import Tree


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
    measurements: list[Measurements]
    history: History = field(default_factory=History)
    clip: float | None = None
    forecast: Forecast | None = None

    @property
    def cells(self) -> dict[str, CellMeasurements]:
        return cells_of(self.measurements)

    @property
    def inputs(self) -> Any:
        """The batch's "inputs" or first member, or else what the first `unroll` read."""
        if isinstance(self.batch, dict) and "inputs" in self.batch:
            return self.batch["inputs"]
        if isinstance(self.batch, tuple | list) and self.batch:
            return self.batch[0]
        return self.captured.unrolled[0].xs if self.captured.unrolled else None
