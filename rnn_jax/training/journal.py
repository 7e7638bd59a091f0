"""A run's records and checkpoints, kept in step with each other."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO

import jax

from rnn_jax import trees
from rnn_jax.diagnostics.history import History, without_nan
from rnn_jax.errors import InputError
from rnn_jax.training import checkpoints
from rnn_jax.training.formats import Description
from rnn_jax.training.run_folder import OR_OVERWRITE, RunFolder
from rnn_jax.trees import Tree

BAD_BATCH = "bad_batch.npz"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contents:
    """What a run folder holds besides the settings, metrics and checkpoints."""

    task: str = "script"
    data: dict[str, Tree] = field(default_factory=dict)  # hashes, by the name that a message gives them
    files: dict[str, Tree] = field(default_factory=dict)  # for RunFolder.write
    defaulted: tuple[str, ...] = ()  # settings that the task has filled in
    complete: bool = False  # the settings and the hashes tell all, since none of the user's code takes part


class Journal:
    """Without a folder it keeps the history alone. Among several processes, the first one writes."""

    def __init__(self, folder: RunFolder | None = None) -> None:
        self.folder, self.history = folder, History()
        self.resumed: checkpoints.Checkpoint | None = None
        self.saved_step = self.planned_steps = 0
        self._metrics: IO[bytes] | None = None
        self._open = ExitStack()

    def add(self, record: dict[str, Tree]) -> None:
        self.history.add(record)
        if self._metrics is not None:
            self._metrics.write(json.dumps(without_nan(record)).encode() + b"\n")

    def save(self, state: Tree, trial: Callable[[], Tree]) -> None:
        """The metrics reach the disk first, so a checkpoint never gets ahead of them."""
        if self.folder is None or self.saved_step == len(self.history):
            return
        if self._metrics is not None:
            os.fsync(self._metrics.fileno())
        checkpoints.save_checkpoint(self.folder.checkpoints, len(self.history), state, self.history.best_step, trial())
        self.saved_step = len(self.history)

    def stored_best(self, template: Tree) -> tuple[int, Tree] | None:
        """The step and the parameters of the best checkpoint that the run was resumed with, if it can be read."""
        if self.folder is None or self.resumed is None or self.resumed.best_step is None:
            return None
        best = checkpoints.best_checkpoint(self.folder.checkpoints, self.resumed)
        return best and (best.step, best.restore(template, "params."))

    def keep_bad_batch(self, batch: Tree) -> None:
        if self.folder is not None and self._metrics is not None:
            arrays = {name or "batch": trees.on_host(v) for name, v in trees.named_leaves(batch).items()}
            self.folder.write(BAD_BATCH, arrays)

    @classmethod
    @contextmanager
    def open(cls, folder: RunFolder, description: Description, overwrite: bool) -> Iterator[Journal]:
        """Take the folder, and read its newest whole checkpoint. Nothing in it changes before `begin`."""
        journal = cls(folder)
        folder.check(description, overwrite)  # before the lock's file touches the folder
        with journal._open as stack:
            if jax.process_index() == 0:
                stack.enter_context(folder.locked())
            if (old := folder.check(description, overwrite)) is not None:
                journal.resumed, journal.planned_steps = (
                    checkpoints.load_checkpoint(folder.checkpoints),
                    old.settings["steps"],
                )
            if journal.resumed:
                journal.saved_step = journal.resumed.step
                journal.history = History.read(folder.metrics, journal.saved_step)
            yield journal

    def begin(self, description: Description, files: dict[str, Tree], overwrite: bool) -> None:
        if (folder := self.folder) is None:
            return
        if self.saved_step:
            _announce_resumption(folder, self.saved_step, self.planned_steps, description.settings)
        if jax.process_index() != 0:
            return
        if overwrite:
            folder.clear()
        folder.write_description(description)
        for name, content in files.items():
            folder.write(name, content)
        checkpoints.set_aside_after(folder.checkpoints, self.saved_step)
        self._metrics = self._open.enter_context(folder.metrics.open("ab", buffering=0))
        self._metrics.truncate(self.history.file_size)  # later steps will be made again
        lost = range(self.history.lines + 1, self.saved_step + 1)
        self._metrics.write(b"".join(json.dumps({"step": step}).encode() + b"\n" for step in lost))


def _announce_resumption(folder: RunFolder, step: int, planned: int, settings: dict[str, Tree]) -> None:
    steps, schedule = settings["steps"], settings["schedule"]
    if steps < step:
        raise InputError(f"{folder.path} is already at step {step}, past --steps {steps}: raise that, {OR_OVERWRITE}")
    if step < steps:
        log.info("Resuming %s at step %d.", folder.path, step)
    if steps != planned:
        stretched = f"is redrawn to end at step {steps}, so the rate jumps to that curve"
        fate = stretched if schedule == "cosine" else "continues unchanged"
        log.info("The run was planned for %d steps; its %s schedule %s.", planned, schedule, fate)
