"""What a run recorded at each step."""

import io
import itertools
import json
import logging
import math
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rnn_jax.losses.calling import SCALARS
from rnn_jax.trees import Tree

FALL_BACK = 0.01

log = logging.getLogger(__name__)


class History:
    """`history["loss"]` is a column with one entry a step, and so is each of the loss's `metrics`, by its name.

    `history.validation` maps steps to validation losses, and `history.validation_metrics[name]` to a metric's values.

    Args:
        records: one for each step, as `callback` gets them.
    """

    def __init__(self, records: Iterable[dict[str, Tree]] = ()) -> None:
        self._columns = {name: array("f") for name in SCALARS}
        self.validation: dict[int, float] = {}
        self.validation_metrics: dict[str, dict[int, float]] = {}
        self.gradients: dict[str, dict[str, float]] = {}  # each parameter's latest statistics
        self.settings: dict[str, Tree] = {}  # the run's, if known, so that advice can start from them
        self.best_fingerprint: str | None = None  # of the best parameters, if the run fell back from them
        self.file_size = self.lines = 0  # the bytes and the lines that `read` found
        for record in records:
            self.add(record)

    @classmethod
    def read(cls, path: Path, steps: int) -> History:
        """From a run's records. Those that the file has lost hold NaN.

        Args:
            path: its `metrics.jsonl`.
            steps: how many to read.
        """
        history = cls()
        with path.open("rb") if path.exists() else io.BytesIO() as lines:
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), itertools.islice(lines, steps)):
                history.add(_record(line))
                history.file_size += len(line)
        history.lines = len(history)
        for _ in range(steps - history.lines):
            history.add({})
        if history.lines < steps:
            log.warning("%s has lost its records after step %d; the run goes on without them.", path, history.lines)
        return history

    def add(self, record: dict[str, Tree]) -> None:
        """Append a step.

        Args:
            record: as `callback` gets it.
        """
        metrics = record.get("metrics", {})
        for name in metrics:
            if name not in self._columns:
                self._columns[name] = array("f", [math.nan]) * len(self)
        for name, column in self._columns.items():
            column.append(_number((record if name in SCALARS else metrics).get(name)))
        if "validation_loss" in record:
            self.add_validation(len(self), record)
        self.gradients = record.get("gradients", self.gradients)

    def add_validation(self, step: int, record: dict[str, Tree]) -> None:
        """Internal. For an evaluation whose record was lost."""
        self.validation[step] = _number(record["validation_loss"])
        for name, value in record.get("validation_metrics", {}).items():
            self.validation_metrics.setdefault(name, {})[step] = _number(value)

    @property
    def metrics(self) -> list[str]:
        """The names of those that the loss has reported."""
        return [name for name in self._columns if name not in SCALARS]

    def __len__(self) -> int:
        return len(self._columns["loss"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.last(name, len(self))

    def last(self, name: str, count: int) -> np.ndarray:
        """The end of a column.

        Args:
            name: such as "loss".
            count: how many steps.
        """
        return np.array(self._columns[name][max(0, len(self) - count) :], np.float64)

    @property
    def best_step(self) -> int | None:
        """The step of the lowest validation loss."""
        finite = {step: loss for step, loss in self.validation.items() if math.isfinite(loss)}
        return min(finite, key=finite.__getitem__, default=None)

    @property
    def fell_back(self) -> bool:
        """Whether the last validation loss is clearly worse than the best."""
        if (best := self.best_step) is None:
            return False
        return not self.validation[max(self.validation)] <= self.validation[best] + FALL_BACK * abs(
            self.validation[best]
        )

    @property
    def evaluations_since_best(self) -> int:
        best = self.best_step or 0
        return sum(step > best for step in self.validation)


def _record(line: bytes) -> dict[str, Tree]:
    try:
        return dict(json.loads(line))
    except TypeError, ValueError:
        return {}


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def finite_mean(values: np.ndarray) -> float:
    values = values[np.isfinite(values)]
    return float(values.mean()) if values.size else math.nan


def without_nan(value: Tree) -> Tree:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {name: without_nan(v) for name, v in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(v) for v in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
