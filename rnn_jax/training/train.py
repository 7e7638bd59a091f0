"""`train`: sets a run up, resumes it, hands it to the loop, and explains a failure."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import jax
import optax

from rnn_jax import trees
from rnn_jax.diagnostics.history import History
from rnn_jax.errors import InputError, is_out_of_memory
from rnn_jax.losses.calling import LossFunction
from rnn_jax.training import parallel
from rnn_jax.training.evaluation import Validate
from rnn_jax.training.formats import Description
from rnn_jax.training.journal import Contents, Journal
from rnn_jax.training.loop import Loop
from rnn_jax.training.progress import ProgressDisplay
from rnn_jax.training.resuming import Batches, recall_best, resume
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.training.settings import TrainSettings
from rnn_jax.training.signals import deferred_signals
from rnn_jax.training.step import TrainStep
from rnn_jax.trees import Tree
from rnn_jax.weights import as_arrays, as_model, count_parameters, weights_of


class Diverged(InputError):
    """Too many non-finite steps in a row. The message holds the diagnosis.

    Args:
        message: with the advice as a script's arguments.
        in_flags: the same with a command's flags.
    """

    def __init__(self, message: str, in_flags: str | None = None) -> None:
        super().__init__(message)
        self.in_flags = in_flags or message  # for the command line


class Trained(NamedTuple):
    params: Tree
    history: History
    best_params: Tree  # at the lowest validation loss; the last without validation, or if that checkpoint is damaged

    @property
    def best_step(self) -> int:
        """At which `best_params` were taken."""
        return len(self.history) if self.best_params is self.params else self.history.best_step or 0


def train(
    loss: LossFunction,
    params: Tree,
    batches: Callable[[int], Tree] | Iterable[Tree],
    settings: TrainSettings | None = None,
    *,
    state: Tree = None,
    validate: Validate | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    optimizer: optax.GradientTransformation | None = None,
    callback: Callable[[dict[str, Tree]], None] | None = None,
    steps_per_epoch: int | None = None,
    batch_axes: Tree = None,
    contents: Contents | None = None,
    progress: bool = True,
) -> Trained:
    """Train `params` on `loss`. With `out` the run is saved there, and the same call resumes it.

    Args:
        loss: `loss(params, batch)` returns a number or an `rnn.Loss`. It also gets `state=` and `key=` if it has
            parameters of those names.
        params: any pytree, such as a Flax or Equinox model. Its real and complex arrays are trained, apart from Flax's
            running statistics.
        batches: a function from the step to its batch, or an iterable, which a resumed run winds forward.
        settings: by default `TrainSettings()`.
        state: the recurrent state to start from. It is then carried from batch to batch.
        validate: from the parameters to a validation loss, or to a dict of "loss" and metrics; see `rnn.evaluate`.
        out: a folder whose run another loss, model, optimiser or data made is refused.
        overwrite: delete what the run in `out` wrote, and train afresh.
        optimizer: any optax transformation, in place of the one in the settings. Clipping still comes first.
        callback: gets each step's record, as it is written to metrics.jsonl.
        steps_per_epoch: adds each epoch's means to the records. By default `batches.steps_per_epoch`, if it has one.
        batch_axes: each array's batch axis, for `accumulate`; by default found from the time-major inputs.
        contents: what else identifies and fills the folder. By default the first batch's hash stands for the data.
        progress: whether to show it on standard error.
    """
    settings = settings or TrainSettings()
    if validate is None and (settings.patience or settings.schedule == "plateau"):
        raise InputError("early stopping and the plateau schedule follow the validation loss: pass validate=")
    folder, source = None if out is None else RunFolder(out), Batches(batches)
    contents = contents or Contents(data={"first batch": trees.fingerprint(source.opening(1)[0])})
    defaulted = [*contents.defaulted, *settings.unset]
    settings = (folder.with_its_defaults(settings, overwrite) if folder else settings).filled()
    description = Description(contents.task, settings.as_dict(), defaulted, contents.data)
    mesh = parallel.choose_mesh(settings.devices)
    sharding = parallel.replicated(mesh)
    params = jax.device_get(as_arrays(params))
    step = TrainStep(loss, settings, state=state, optimizer=optimizer, batch_axes=batch_axes, sharding=sharding)
    opened = Journal.open(folder, description, overwrite) if folder else nullcontext(Journal())
    with _memory_advice(), opened as journal, jax.set_mesh(mesh), deferred_signals() as signals:
        start = step.init(params)
        if journal.resumed is not None:
            start = resume(journal, step, start, None if contents.complete else source)
        elif overwrite:
            jax.eval_shape(step, start, source.opening(1)[0])  # a faulty script fails before the old run goes
        journal.begin(description, contents.files, overwrite)
        epoch = steps_per_epoch or getattr(batches, "steps_per_epoch", None)
        with ProgressDisplay(settings.steps, progress and jax.process_index() == 0) as display:
            display.say(f"{count_parameters(params):,} parameters on {parallel.describe_devices(mesh)}.")
            loop = Loop(step, start, journal, display, validate, callback, epoch, mesh, signals, not contents.complete)
            loop.best_params = recall_best(journal, params, validate)
            loop.run(source.after(len(journal.history)))
        last, best = jax.device_get(loop.state.params), loop.best_params
    journal.history.settings = settings.as_dict()
    if best is not None and journal.history.fell_back:
        journal.history.best_fingerprint = trees.fingerprint(weights_of(best))
    if loop.halted:
        raise _explain_divergence(loop, last)
    last = as_model(jax.device_put(last))
    return Trained(last, journal.history, last if best is None else as_model(jax.device_put(best)))


def _explain_divergence(loop: Loop, params: Tree) -> Diverged:
    from rnn_jax.diagnostics.diagnose import diagnose

    history, folder = loop.journal.history, loop.journal.folder
    diagnosis = diagnose(loop.step.loss, params, loop.bad_batch, loop.step.fresh, history=history)
    kept = f" The last finite parameters are saved in {folder.path}." if folder else ""
    stop = f"training stopped at step {len(history)}, after {loop.bad_streak} non-finite steps in a row.{kept}"
    return Diverged(f"{stop}\n{diagnosis}", f"{stop}\n{diagnosis.in_flags()}")


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(
                "Training ran out of memory. Pass checkpoint=16 to unroll, use a shorter window or a smaller batch, or "
                "set accumulate=4."
            )
        raise
