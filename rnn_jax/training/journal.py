"""A run's records and checkpoints, kept in step with each other."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import jax
import numpy as np

from rnn_jax import trees
from rnn_jax.diagnostics.history import History, without_nan
from rnn_jax.errors import InputError
from rnn_jax.training import checkpoints
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.training.settings import TrainSettings
from rnn_jax.trees import Tree

BAD_BATCH = "bad_batch.npz"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contents:
    """What a run folder holds besides the settings, metrics and checkpoints."""

    task: str = "script"
    data: dict[str, Any] = field(default_factory=dict)  # hashes, by the name that a message gives them
    files: dict[str, Any] = field(default_factory=dict)  # for RunFolder.write


class Journal:
    """Without a folder it keeps the history alone. Among several processes, the first one writes."""

    def __init__(self, folder: RunFolder | None = None) -> None:
        self.folder, self.history = folder, History()
        self.resumed: checkpoints.Checkpoint | None = None
        self.saved_step = 0
        self._metrics: IO[bytes] | None = None

    def add(self, record: dict[str, Any]) -> None:
        self.history.add(record)
        if self._metrics is not None:
            self._metrics.write(json.dumps(without_nan(record)).encode() + b"\n")

    def save(self, state: Tree) -> None:
        """The metrics reach the disk first, so a checkpoint never gets ahead of them."""
        if self.folder is None or self.saved_step == len(self.history):
            return
        if self._metrics is not None:
            os.fsync(self._metrics.fileno())
        checkpoints.save_checkpoint(self.folder.checkpoints, len(self.history), state, self.history.best_step)
        self.saved_step = len(self.history)

    def best_params(self, template: Tree) -> Tree:
        """The parameters of the best checkpoint, if there is one."""
        if self.folder is None or self.history.best_step is None:
            return None
        best = checkpoints.load_checkpoint(self.folder.checkpoints, best=True)
        return best and best.restore(template, "params.")

    def keep_bad_batch(self, batch: Tree) -> None:
        if self.folder is not None and self._metrics is not None:
            arrays = {name or "batch": np.asarray(v) for name, v in trees.named_leaves(batch).items()}
            self.folder.write(BAD_BATCH, arrays)

    @classmethod
    @contextmanager
    def open(cls, folder: RunFolder, settings: TrainSettings, contents: Contents) -> Iterator["Journal"]:
        """Start the run in its folder, or go back to its newest whole checkpoint."""
        identity = (contents.task, settings.as_dict(), contents.data)
        journal, writes = cls(folder), jax.process_index() == 0
        folder.check(*identity)  # before the lock's file touches the folder
        with ExitStack() as stack:
            if writes:
                stack.enter_context(folder.locked())
            old = folder.check(*identity)
            journal.resumed = checkpoints.load_checkpoint(folder.checkpoints)
            step = journal.saved_step = journal.resumed.step if journal.resumed else 0
            if old and step:
                _announce_resumption(folder, step, old["settings"]["steps"], settings)
            if step:
                journal.history = History.read(folder.metrics, step)
            if writes:
                folder.write_description(*identity)
                for name, content in contents.files.items():
                    folder.write(name, content)
                checkpoints.set_aside_after(folder.checkpoints, step)
                journal._metrics = stack.enter_context(folder.metrics.open("ab", buffering=0))
                journal._metrics.truncate(journal.history.file_size)  # later steps will be made again
            yield journal


def _announce_resumption(folder: RunFolder, step: int, planned: int, settings: TrainSettings) -> None:
    if settings.steps < step:
        raise InputError(
            f"{folder.path} is already at step {step}, past --steps {settings.steps}: raise that or drop it"
        )
    log.info(
        "%s %s at step %d.", "Resuming" if step < settings.steps else "Nothing left to train in", folder.path, step
    )
    if settings.steps != planned:
        stretched = f"is redrawn to end at step {settings.steps}, so the rate jumps to that curve"
        fate = stretched if settings.schedule == "cosine" else "continues unchanged"
        log.info("The run was planned for %d steps; its %s schedule %s.", planned, settings.schedule, fate)
