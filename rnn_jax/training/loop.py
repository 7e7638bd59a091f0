"""The one training loop: steps, records, decisions and saves."""

import logging
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.sharding import Mesh

from rnn_jax.diagnostics.history import finite_mean
from rnn_jax.training import control, parallel, replay
from rnn_jax.training.evaluation import Validate, validation_record
from rnn_jax.training.journal import Journal
from rnn_jax.training.progress import ProgressDisplay
from rnn_jax.training.signals import Interrupted
from rnn_jax.training.step import StepMetrics, TrainState, TrainStep
from rnn_jax.trees import Tree, host_copy, snapshot

MAX_IN_FLIGHT = 8  # steps that the device may run ahead of the records
AGREEMENT_INTERVAL = 10  # steps between the processes' talks about saving and stopping

log = logging.getLogger(__name__)


@dataclass
class Loop:
    step: TrainStep
    state: TrainState
    journal: Journal
    display: ProgressDisplay
    validate: Validate | None
    callback: Callable[[dict[str, Tree]], None] | None
    steps_per_epoch: int | None
    mesh: Mesh
    signals: list[int]
    replayable: bool  # its checkpoints hold a trial step
    in_flight: deque[tuple[StepMetrics, Tree]] = field(default_factory=deque)
    best_params: Tree = None
    bad_batch: Tree = None
    bad_streak: int = 0
    last_batch: Tree = None

    @property
    def halted(self) -> bool:
        return self.bad_streak >= self.step.settings.max_bad_steps

    def run(self, batches: Iterator[Tree]) -> None:
        settings, history = self.step.settings, self.journal.history
        self.bad_streak, saved_at, interrupted = int(self.state.bad_streak), time.monotonic(), False
        if control.should_stop(history, settings) or len(history) == settings.steps:
            log.warning(
                "Nothing left to train: the run finished at step %d, and these are its stored results. To train "
                "afresh, use --overwrite (overwrite=True).",
                len(history),
            )
            return
        for number, batch in zip(range(len(history) + 1, settings.steps + 1), batches, strict=False):
            self.last_batch = snapshot(batch)
            self.state, metrics = self.step.on_own_batch(self.state, self.last_batch)
            self.in_flight.append((metrics, self.last_batch))
            save = time.monotonic() - saved_at >= settings.save_every
            if jax.process_count() == 1 or number % AGREEMENT_INTERVAL == 0:
                save, interrupted = parallel.on_any_process(self.mesh, save, bool(self.signals))
            else:
                save = False
            decides = self._validates(number) or (settings.norm_control and number % control.CONTROL_INTERVAL == 0)
            self._record(keep=0 if save or decides else MAX_IN_FLIGHT)
            if self.halted or interrupted:
                break
            if decides and control.should_stop(history, settings):
                log.info(
                    "Stopping early at step %d: the best validation loss was at step %s.", number, history.best_step
                )
                break
            if save or (decides and history.best_step == number):
                self._save()
                saved_at = time.monotonic()
        self._record(keep=0)
        self._save()
        if interrupted:
            fate = "; the same command resumes it" if self.journal.folder else ""
            raise Interrupted(f"Stopped at step {len(history)}{fate}.", (*self.signals, signal.SIGINT)[0])
        if len(history) < settings.steps and not (self.halted or control.should_stop(history, settings)):
            log.warning("The batches ran out after %d of %d steps.", len(history), settings.steps)

    def _save(self) -> None:
        tried = self.replayable and not self.halted
        self.journal.save(
            self.state, lambda: replay.trial_step(self.step, self.state, self.last_batch) if tried else None
        )

    def _validates(self, number: int) -> bool:
        settings = self.step.settings
        return self.validate is not None and (number % settings.eval_interval == 0 or number == settings.steps)

    def _record(self, keep: int) -> None:
        """Write down all steps but the `keep` newest. A step that needs a decision is always the newest."""
        history, settings = self.journal.history, self.step.settings
        while len(self.in_flight) > keep and not self.halted:
            metrics, batch = self.in_flight.popleft()
            number = len(history) + 1
            record = self.step.read(metrics, number, self.state.params)
            self.bad_streak = self.bad_streak + 1 if record["skipped"] else 0
            if record["skipped"] and (self.bad_streak == 1 or self.bad_batch is None):
                log.warning("Step %d was not finite and is skipped.", number)
                self.bad_batch = batch
                self.journal.keep_bad_batch(batch)
            if self.validate is not None and self._validates(number):
                record |= validation_record(self.validate, self.state.params)
            if self.steps_per_epoch and number % self.steps_per_epoch == 0:
                record["epoch"] = {"number": number // self.steps_per_epoch} | {
                    name: finite_mean(np.r_[history.last(name, self.steps_per_epoch - 1), float(record[name])])
                    for name in ("loss", "grad_norm", "clipped")
                }
            self.journal.add(record)
            self.display.update(history, tokens=math.prod(parallel.time_and_rows(batch)))
            if "validation_loss" in record and history.best_step == number:
                self.best_params = host_copy(self.state.params)  # the buffers will be donated
            if reason := control.reason_to_cut_rate(history, settings):
                log.info("Step %d: the learning rate is multiplied by %g (%s).", number, settings.decay_factor, reason)
                self.state = self.state._replace(lr_scale=self.state.lr_scale * settings.decay_factor)
            if self.callback is not None:
                self.callback(record)
