"""What a run recorded at each step."""

import itertools
import json
import math
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rnn_jax.errors import InputError

COLUMNS = ("loss", "grad_norm", "lr", "clipped", "skipped")


class History:
    """`history["loss"]` is a column with one entry a step; `history.validation` maps steps to validation losses."""

    def __init__(self, records: Iterable[dict[str, Any]] = ()) -> None:
        self._columns = {name: array("f") for name in COLUMNS}
        self.validation: dict[int, float] = {}
        self.gradients: dict[str, dict[str, float]] = {}  # each parameter's latest statistics
        self.file_size = 0  # the bytes that `read` read
        for record in records:
            self.add(record)

    @classmethod
    def read(cls, path: Path, steps: int) -> "History":
        """The first `steps` records of a file of JSON lines."""
        try:
            with path.open("rb") as lines:
                history = cls(map(json.loads, itertools.islice(lines, steps)))
                history.file_size = lines.tell()
            if len(history) == steps:
                return history
        except (FileNotFoundError, ValueError):
            pass
        raise InputError(f"{path} is damaged or lacks some of the run's {steps} steps: restore it from a copy")

    def add(self, record: dict[str, Any]) -> None:
        for name, column in self._columns.items():
            column.append(_number(record.get(name)))
        if "validation_loss" in record:
            self.validation[len(self)] = _number(record["validation_loss"])
        self.gradients = record.get("gradients", self.gradients)

    def __len__(self) -> int:
        return len(self._columns["loss"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.last(name, len(self))

    def last(self, name: str, count: int) -> np.ndarray:
        return np.array(self._columns[name][max(0, len(self) - count) :], np.float64)

    @property
    def best_step(self) -> int | None:
        """The step of the lowest validation loss."""
        finite = {step: loss for step, loss in self.validation.items() if math.isfinite(loss)}
        return min(finite, key=finite.__getitem__, default=None)

    @property
    def evaluations_since_best(self) -> int:
        best = self.best_step or 0
        return sum(step > best for step in self.validation)


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def finite_mean(values: np.ndarray) -> float:
    values = values[np.isfinite(values)]
    return float(values.mean()) if values.size else math.nan


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {name: without_nan(v) for name, v in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(v) for v in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
