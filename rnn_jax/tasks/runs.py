"""What works on a run of any task."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from rnn_jax.diagnostics.diagnose import Diagnosis
from rnn_jax.errors import InputError
from rnn_jax.tasks.series_run import SeriesRun
from rnn_jax.tasks.settings import NetworkSettings
from rnn_jax.tasks.task_run import TaskRun
from rnn_jax.tasks.text_run import TextRun
from rnn_jax.training.checkpoints import stored_checkpoint
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.training.settings import FREE_SETTINGS
from rnn_jax.training.sweep import Sweep, member_name, sweep
from rnn_jax.trees import Tree, fingerprint

RUNS: dict[str, type[TextRun | SeriesRun]] = {"text": TextRun, "series": SeriesRun}


def load_run(path: str | Path, *, cell: str | None = None, best: bool | None = None) -> TextRun | SeriesRun:
    """A run of `train_text` or `train_series`, with its `model`, `params` and the rest.

    Args:
        path: the run's folder.
        cell: `"module:Class"`, for a run with a cell of your own. A run folder never chooses code to import.
        best: True for the checkpoint of the lowest validation loss, and False for the latest. By default a forecaster
            is at its best, and a language model at its latest unless it has got worse.
    """
    folder = RunFolder(path)
    task = folder.describe().task
    if task == "sweep":
        raise InputError(f"{path} is a sweep: give one of the run folders inside it")
    if task not in RUNS:
        raise InputError(f"{path} was trained by a script, which alone knows the model: use rnn.load_params there")
    return RUNS[task].load(folder, cell, best)


def load_params(path: str | Path, like: Tree, *, best: bool = False) -> Tree:
    """Any run's parameters.

    Args:
        path: the run's folder.
        like: a pytree with their structure and shapes, such as a fresh `init`.
        best: take those of the lowest validation loss, and not the latest.
    """
    folder = RunFolder(path)
    folder.describe()
    return stored_checkpoint(folder, best).restore(like, "params.")


def diagnose_run(path: str | Path, *, cell: str | None = None, best: bool | None = None) -> Diagnosis:
    """Diagnose a run folder on its validation data, or on the batch that it could not train on.

    Args:
        path: the run's folder.
        cell: as for `load_run`.
        best: as for `load_run`.
    """
    run = load_run(path, cell=cell, best=best)
    return dataclasses.replace(run.diagnose(), title=f"{Path(path).resolve().name}, step {run.step}")


def sweep_task(
    train: Callable[..., TaskRun],
    file: str | Path | None,
    settings: NetworkSettings,
    grid: Mapping[str, Sequence[Tree]],
    seeds: int,
    out: str | Path,
    overwrite: bool = False,
    **files: str | Path | None,
) -> Sweep:
    """Sweep `train_text` or `train_series`. Each member is a run folder inside `out`, scored by its validation loss."""
    for values in itertools.product(*grid.values()):  # a bad value is refused before any training
        dataclasses.replace(settings, **dict(zip(grid, values, strict=True)))

    if settings.steps is None and (old := RunFolder(out).held(overwrite)):  # as its earlier members had it
        settings = dataclasses.replace(settings, steps=old.data.get("--steps"))

    def member(seed: int, **changes: Tree) -> float:
        folder = Path(out) / member_name(changes, seed)
        run = train(file, dataclasses.replace(settings, seed=seed, **changes), out=folder, progress=False, **files)
        return run.evaluate()["loss"]

    ignored = {*grid, "seed", *FREE_SETTINGS} - ({"steps"} - set(grid))
    shared = {f"--{name.replace('_', '-')}": value for name, value in settings.as_dict().items() if name not in ignored}
    for name, path in (files | {"data": file}).items():
        shared[name] = fingerprint(np.fromfile(path, np.uint8)) if path and Path(path).is_file() else path and str(path)
    return sweep(member, grid, range(settings.seed, settings.seed + seeds), out=out, overwrite=overwrite, shared=shared)
