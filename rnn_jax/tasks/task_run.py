"""What the runs of all tasks share, and how they come back from a run folder."""

import abc
import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Self

import jax

from rnn_jax.diagnostics.capture import capture, value_function
from rnn_jax.diagnostics.diagnose import Diagnosis, diagnose
from rnn_jax.diagnostics.evidence import Forecast
from rnn_jax.diagnostics.history import History
from rnn_jax.errors import InputError
from rnn_jax.tasks.settings import NetworkSettings
from rnn_jax.training.checkpoints import Checkpoint, best_checkpoint, stored_checkpoint
from rnn_jax.training.formats import damaged
from rnn_jax.training.journal import BAD_BATCH
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.trees import Tree, fingerprint, named_leaves
from rnn_jax.weights import weights_of

HELD_OUT = "held_out.npz"


def stored_settings[Settings: NetworkSettings](
    folder: RunFolder, task: str, kind: type[Settings], cell: str | None
) -> Settings:
    """A run's settings. A user's cell is imported only under the name that the caller gives, never the folder's."""
    description = folder.describe()
    if description.task != task:
        raise InputError(f"{folder.path} is a {description.task} run, and this needs a {task} run")
    if lacking := [field.name for field in dataclasses.fields(kind) if field.name not in description.settings]:
        raise damaged(folder.description, f"it lacks {lacking[0]!r}")
    try:
        settings = kind(**description.settings)
    except TypeError as error:
        raise damaged(folder.description, str(error)) from error
    if ":" not in settings.cell:
        return settings
    if cell is None or ":" not in cell:
        raise InputError(
            f"{folder.path} was trained with the cell {settings.cell!r}. A run folder never imports code by itself: "
            "if you trust that module, name it with --cell (cell= in Python)"
        )
    return dataclasses.replace(settings, cell=cell)


@dataclass(frozen=True)
class TaskRun[Model, Part](abc.ABC):
    """What the runs of all tasks have, and what each must be able to do.

    Args:
        params: the model's parameters.
        checkpoint: the step at which they were taken.
        history: what training recorded.
        model: the model that they belong to.
        settings: those of the run, with their defaults filled in.
        held_out: the "validation" part, and the "test" part if there is one.
        bad_batch: the last batch whose step was not finite.
    """

    params: Tree
    checkpoint: int
    history: History
    model: Model
    settings: NetworkSettings
    held_out: dict[str, Part]
    _: KW_ONLY
    bad_batch: Tree = None

    @classmethod
    @abc.abstractmethod
    def load(cls, folder: RunFolder, cell: str | None = None, best: bool | None = None) -> Self:
        """Internal. See `load_run`."""

    @abc.abstractmethod
    def evaluate(self, file: str | Path | None = None, *, part: str = "validation") -> dict[str, Tree]:
        """The scores, with "loss" among them."""

    @abc.abstractmethod
    def describe(self, scores: dict[str, Tree], part: str) -> str:
        """The scores in words.

        Args:
            scores: as from `evaluate`.
            part: what to call the data that was scored.
        """

    @abc.abstractmethod
    def diagnose(self) -> Diagnosis:
        """What is wrong with the run, measured on its validation part."""

    @staticmethod
    def restore(
        folder: RunFolder, init: Callable[[jax.Array], Tree], best: bool | None, eager: bool
    ) -> dict[str, Tree]:
        """Internal. Unless `best` decides, the best checkpoint is taken if the run fell back from it, or if `eager`."""
        checkpoint = stored_checkpoint(folder, bool(best))
        history = History.read(folder.metrics, checkpoint.latest_step)
        if best is None and (eager or history.fell_back):
            checkpoint = best_checkpoint(folder.checkpoints, checkpoint) or checkpoint
        params = checkpoint.restore(jax.eval_shape(lambda: init(jax.random.key(0))), "params.")
        bad_batch = folder.read_arrays(BAD_BATCH) or None
        return {
            "params": jax.device_put(params),
            "checkpoint": checkpoint.step,
            "history": history,
            "bad_batch": bad_batch,
        }

    @property
    def step(self) -> int:
        """How far the run has trained."""
        return len(self.history)

    @property
    def steps(self) -> dict[str, int]:
        return {"step": self.step, "checkpoint": self.checkpoint}

    def part(self, name: str) -> Part:
        """Internal. A held-out part, or an error that says what to do."""
        if not self.held_out:
            raise InputError(f"the run's {HELD_OUT} is missing or damaged: its training command writes that again")
        if name not in self.held_out:
            raise InputError(f"this run has no {name} part: give a file to score")
        return self.held_out[name]

    def diagnose_on(
        self, loss: Callable, batch: Tree, window: int | None = None, forecast: Forecast | None = None
    ) -> Diagnosis:
        """Internal. The batch that training could not use comes first, if it still fails."""
        if self.bad_batch is not None:
            tried = capture(value_function(loss, self.params, None, None), self.params, self.bad_batch)
            batch = batch if tried.is_finite else self.bad_batch
        self.history.settings = self.settings.as_dict()
        if self.checkpoint == self.history.best_step:
            self.history.best_fingerprint = fingerprint(weights_of(self.params))
        return diagnose(loss, self.params, batch, history=self.history, window=window, forecast=forecast)

    def params_for(self, init: Callable[[jax.Array], Tree]) -> tuple[Tree, str]:
        """Internal. The parameters, checked against another model's `init`, and their hash."""
        stored = Checkpoint(self.checkpoint, named_leaves(jax.device_get(self.params)), None, self.step)
        params = stored.restore(jax.eval_shape(lambda: init(jax.random.key(0))))
        return params, fingerprint(params)
