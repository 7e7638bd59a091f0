"""The one training loop."""

import itertools
import logging
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from rnn_jax import trees
from rnn_jax.diagnostics.history import History, finite_mean
from rnn_jax.errors import InputError
from rnn_jax.losses.calling import LossFunction
from rnn_jax.training import control, parallel
from rnn_jax.training.journal import Contents, Journal
from rnn_jax.training.progress import ProgressDisplay
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.training.settings import TrainSettings
from rnn_jax.training.signals import Interrupted, deferred_signals
from rnn_jax.training.step import StepMetrics, TrainState, TrainStep
from rnn_jax.trees import Tree

MAX_IN_FLIGHT = 8  # steps that the device may run ahead of the records
AGREEMENT_INTERVAL = 10  # steps between the processes' talks about saving and stopping

log = logging.getLogger(__name__)


class Diverged(InputError):
    """Too many non-finite steps in a row. The message holds the diagnosis."""


class Trained(NamedTuple):
    params: Tree
    history: History
    best_params: Tree  # at the lowest validation loss; without validation, the last


def train(
    loss: LossFunction,
    params: Tree,
    batches: Callable[[int], Tree] | Iterable[Tree],
    settings: TrainSettings | None = None,
    *,
    state: Tree = None,
    validate: Callable[[Tree], float] | None = None,
    out: str | Path | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callback: Callable[[dict[str, Any]], None] | None = None,
    steps_per_epoch: int | None = None,
    batch_axes: Tree = None,
    contents: Contents | None = None,
    progress: bool = True,
) -> Trained:
    """Train `params` on `loss`. With `out` the run is saved there, and the same call resumes it.

    Args:
        loss: `loss(params, batch)` returns a number or an `rnn.Loss`. It also gets `state=` and `key=` if it has
            parameters of those names.
        batches: a function from the step to its batch, or an iterable, which a resumed run winds forward.
        state: the recurrent state to start from. It is then carried from batch to batch.
        validate: from the parameters to a validation loss; see `rnn.evaluate`.
        optimizer: any optax transformation, in place of the one in the settings. Clipping still comes first.
        callback: gets each step's record, as it is written to metrics.jsonl.
        steps_per_epoch: adds each epoch's means to the records. By default `batches.steps_per_epoch`, if it has one.
        batch_axes: each array's batch axis, for `accumulate`; by default found from the time-major inputs.
        contents: what else identifies and fills the folder. By default the first batch's hash stands for the data.
    """
    settings = settings or TrainSettings()
    if validate is None and (settings.patience or settings.schedule == "plateau"):
        raise InputError("early stopping and the plateau schedule follow the validation loss: pass validate=")
    first, batches_from = _rewindable(batches)
    contents = contents or Contents(data={"first batch": trees.fingerprint(first)})
    mesh = parallel.choose_mesh(settings.devices, params, first)
    sharding = parallel.replicated(mesh)
    params = jax.device_get(params)
    step = TrainStep(loss, settings, state=state, optimizer=optimizer, batch_axes=batch_axes, sharding=sharding)
    opened = nullcontext(Journal()) if out is None else Journal.open(RunFolder(out), settings, contents)
    with opened as journal, jax.set_mesh(mesh), deferred_signals() as signals:
        log.info("%s parameters on %s.", f"{trees.count_parameters(params):,}", parallel.describe_devices(mesh))
        if journal.resumed is None:
            start = step.init(params)
        else:
            start = journal.resumed.restore(jax.eval_shape(step.init, params))
            if start.bad_streak >= settings.max_bad_steps:
                start = start._replace(bad_streak=np.zeros_like(start.bad_streak))
        epoch = steps_per_epoch or getattr(batches, "steps_per_epoch", None)
        with ProgressDisplay(settings.steps, progress and jax.process_index() == 0) as display:
            loop = _Loop(
                step, jax.device_put(start, sharding), journal, display, validate, callback, epoch, mesh, signals
            )
            loop.run(batches_from(len(journal.history)))
        last, best = jax.device_get(loop.state.params), loop.best_params
        best = journal.best_params(params) if best is None else best
    if loop.halted:
        raise Diverged(_explain_divergence(loop, last))
    return Trained(jax.device_put(last), journal.history, jax.device_put(last if best is None else best))


@dataclass
class _Loop:
    step: TrainStep
    state: TrainState
    journal: Journal
    display: ProgressDisplay
    validate: Callable[[Tree], float] | None
    callback: Callable[[dict[str, Any]], None] | None
    steps_per_epoch: int | None
    mesh: Any
    signals: list[int]
    in_flight: deque[tuple[StepMetrics, Tree]] = field(default_factory=deque)
    best_params: Tree = None
    bad_batch: Tree = None
    bad_streak: int = 0

    @property
    def halted(self) -> bool:
        return self.bad_streak >= self.step.settings.max_bad_steps

    def run(self, batches: Iterator[Tree]) -> None:
        settings, history = self.step.settings, self.journal.history
        self.bad_streak, saved_at, interrupted = int(self.state.bad_streak), time.monotonic(), False
        if control.should_stop(history, settings):
            return
        for number, batch in zip(range(len(history) + 1, settings.steps + 1), batches, strict=False):
            self.state, metrics = self.step(self.state, batch)
            self.in_flight.append((metrics, batch))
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
                self.journal.save(self.state)
                saved_at = time.monotonic()
        self._record(keep=0)
        self.journal.save(self.state)
        if interrupted:
            fate = "; the same command resumes it" if self.journal.folder else ""
            raise Interrupted(f"Stopped at step {len(history)}{fate}.", (*self.signals, signal.SIGINT)[0])
        if len(history) < settings.steps and not (self.halted or control.should_stop(history, settings)):
            log.warning("The batches ran out after %d of %d steps.", len(history), settings.steps)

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
                record["validation_loss"] = float(self.validate(self.state.params))
            if self.steps_per_epoch and number % self.steps_per_epoch == 0:
                record["epoch"] = {"number": number // self.steps_per_epoch} | {
                    name: finite_mean(np.r_[history.last(name, self.steps_per_epoch - 1), float(record[name])])
                    for name in ("loss", "grad_norm", "clipped")
                }
            self.journal.add(record)
            self.display.update(history, tokens=math.prod(parallel.time_and_rows(batch)))
            if "validation_loss" in record and history.best_step == number:
                self.best_params = jax.tree.map(np.array, self.state.params)  # a copy: the buffers will be donated
            if reason := control.reason_to_cut_rate(history, settings):
                log.info("Step %d: the learning rate is multiplied by %g (%s).", number, settings.decay_factor, reason)
                self.state = self.state._replace(lr_scale=self.state.lr_scale * settings.decay_factor)
            if self.callback is not None:
                self.callback(record)


def _rewindable(batches: Callable[[int], Tree] | Iterable[Tree]) -> tuple[Tree, Callable[[int], Iterator[Tree]]]:
    """The first batch, and a function that gives the batches from a step on."""
    stream = map(batches, itertools.count()) if callable(batches) else iter(batches)
    first = next(stream, None)
    if first is None:
        raise InputError("there are no batches to train on")

    def batches_from(start: int) -> Iterator[Tree]:
        if start and callable(batches):
            return map(batches, itertools.count(start))
        return itertools.islice(itertools.chain([first], stream), start, None)

    return first, batches_from


def _explain_divergence(loop: _Loop, params: Tree) -> str:
    from rnn_jax.diagnostics.diagnose import diagnose

    history, folder, settings = loop.journal.history, loop.journal.folder, loop.step.settings
    diagnosis = diagnose(loop.step.loss, params, loop.bad_batch, loop.step.fresh, history=history, clip=settings.clip)
    kept = f" The last finite parameters are saved in {folder.path}." if folder else ""
    return (
        f"training stopped at step {len(history)}, after {loop.bad_streak} non-finite steps in a "
        f"row.{kept}\n{diagnosis}"
    )
