"""Training a forecaster, from a table to a run folder."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from rnn_jax.backend import compiled_quickly
from rnn_jax.data.batching import Batch
from rnn_jax.data.panel import Panel
from rnn_jax.data.tables.cells import Source
from rnn_jax.data.tables.table import Reading
from rnn_jax.errors import InputError
from rnn_jax.models.forecaster import Forecaster
from rnn_jax.tasks.calibration import CALIBRATED_ROWS, Spread
from rnn_jax.tasks.forecasting import Predictor
from rnn_jax.tasks.linear_part import choose_linear, refit_linear
from rnn_jax.tasks.network import unroll_options
from rnn_jax.tasks.series_files import FINAL, FITTED, LAYOUT, Ends, Final, Fitted, Layout, column_kinds, held_out_arrays
from rnn_jax.tasks.series_parts import Divided, describe, divide, fit_layout, part_ends
from rnn_jax.tasks.series_run import SeriesRun, observed, read_series
from rnn_jax.tasks.settings import SeriesSettings
from rnn_jax.tasks.task_run import HELD_OUT
from rnn_jax.training import parallel
from rnn_jax.training.journal import Contents
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.training.step import TrainStep
from rnn_jax.training.train import train
from rnn_jax.trees import Tree, fingerprint, named_leaves

MONITORED_ROWS = 2048  # starts times targets, of the validation part, scored during training

log = logging.getLogger(__name__)


def train_series(
    file: Source,
    settings: SeriesSettings,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    encoding: str | None = None,
    init_from: str | Path | None = None,
    callback: Callable[[dict[str, Tree]], None] | None = None,
    progress: bool = True,
) -> SeriesRun:
    """Train a forecaster, and return it at its best validation loss.

    Args:
        file: a CSV file, a workbook or a data frame.
        settings: the columns, the horizon and the rest.
        out: the run's folder. The same call resumes it.
        overwrite: delete what the run in `out` wrote, and train afresh.
        encoding: that of the file, which by default is detected.
        init_from: a run whose parameters and scaling to start from. The settings must describe the same model.
        callback: gets each step's record.
        progress: whether to show it on standard error.
    """
    folder = None if out is None else RunFolder(out)
    parent = None if init_from is None else SeriesRun.load(RunFolder(init_from), settings.cell)
    layout, divided, ends = _read(file, settings, encoding, None if overwrite else _stored_layout(folder), parent)
    unset, (whole, training, held_out) = tuple(settings.unset), divided
    settings = (folder.with_its_defaults(settings, overwrite) if folder else settings).for_starts(len(training.starts))
    model, frame = layout.build_model(settings), layout.frame(settings)
    data = {"data": fingerprint([whole.inputs, whole.targets, *map(np.array, layout.scaling.moments.values())])}
    files = {LAYOUT: dataclasses.asdict(layout), HELD_OUT: held_out_arrays(held_out)}
    init = functools.partial(layout.init, model)
    if parent is None:
        params = compiled_quickly(init)(jax.random.key(settings.seed))
    else:
        params, data["--init-from run"] = parent.params_for(init)
    if isinstance(model, Forecaster):
        fitted = Fitted.of_format_1(layout, frame, params, held_out["validation"])
        held_out = {name: panel._replace(profile=fitted.profile) for name, panel in held_out.items()}
    else:
        fitted = Fitted(choose_linear(frame, *divided[:2], held_out["validation"], layout.season), whole.profile, ends)
        files[FITTED] = named_leaves(fitted)
    predictor = Predictor(frame, fitted.linear, model)
    monitored = held_out["validation"].thinned_to_rows(MONITORED_ROWS)

    def validate(params: Tree) -> float:
        """Networks that deserve half their weight are better than they look."""
        parts, weights = predictor.with_params(params).parts(monitored), (1,) if layout.segment is None else (0.5, 1)
        return min(float(parts.errors(parts.in_file_units(weight)).mean()) for weight in weights)

    loss = functools.partial(model.loss, **unroll_options(settings))
    trained = train(
        loss,
        params,
        functools.partial(_batch, predictor, training, settings),
        settings,
        validate=validate,
        out=out,
        overwrite=overwrite,
        callback=callback,
        steps_per_epoch=max(10, len(training.starts) // settings.batch),
        contents=Contents("series", data, files, unset, ":" not in settings.cell),
        progress=progress,
    )
    settings = settings.filled()
    run = SeriesRun(trained.best_params, trained.best_step, trained.history, model, settings, held_out, layout, fitted)
    if isinstance(model, Forecaster):
        return dataclasses.replace(run, fitted=Fitted.of_format_1(layout, frame, run.params, held_out["validation"]))
    if folder is None or (final := Final.load(folder, run.checkpoint, run.params)) is None:
        final = _learn_from_all(run, divided, loss)
        if folder and jax.process_index() == 0:
            with folder.locked():
                folder.write(FINAL, named_leaves(final))
    return dataclasses.replace(run, final=final)


def _stored_layout(folder: RunFolder | None) -> Layout | None:
    with contextlib.suppress(InputError):  # a lost file is written afresh
        return Layout.load(folder) if folder and folder.checkpoints.exists() else None
    return None


def _read(
    file: Source, settings: SeriesSettings, encoding: str | None, stored: Layout | None, parent: SeriesRun | None
) -> tuple[Layout, Divided, Ends]:
    # A run that began in format 1 has no calendar. It resumes on its own columns, with its rows as equal steps.
    format_1 = stored if stored and stored.reading.time is None else None
    earlier = format_1 or (parent.layout if parent else None)
    like = Reading(column_kinds(earlier.scaling)) if earlier else None
    consecutive = settings.consecutive or format_1 is not None
    tables = read_series(file, settings, like, {"encoding": encoding, "consecutive": consecutive})
    tables = {name: observed(table, settings, name) for name, table in tables.items()}
    table = next(iter(tables.values()))
    ends = part_ends(tables, settings, parent.layout.window if parent else settings.window)
    if format_1:
        layout = format_1
    elif parent:
        if parent.layout.segment is None and (settings.id or settings.known):
            raise InputError("the run to start from has a model of 0.1.0, which takes neither --id nor --known")
        layout = dataclasses.replace(parent.layout, reading=table.reading)
    else:
        layout = fit_layout(tables, settings, ends[0], stored)
    layout = dataclasses.replace(layout, ids=list(tables) if settings.id else None)
    log.info("%s", describe(tables, layout.season, consecutive))
    inputs = ", ".join(table.names[key] for key in column_kinds(layout.scaling))
    log.info(
        "%s rows train, in windows of %d, on %s. The losses below are standardised.",
        f"{ends[0].sum():,}",
        layout.window,
        inputs,
    )
    return layout, divide(tables, layout, settings.horizon, ends), Ends.of(tables.values(), layout.scaling.targets)


def _batch(predictor: Predictor, panel: Panel, settings: SeriesSettings, step: int) -> Batch:
    places = np.random.default_rng([settings.seed, step]).integers(len(panel.starts), size=settings.batch)
    return predictor.batch(panel, panel.starts[places])


def _learn_from_all(run: SeriesRun, divided: Divided, loss: Callable) -> Final:
    """The linear part is fitted afresh. The networks go on for a third of their steps, at a rate that falls to 0."""
    (tested, weight, tested_spread), settings, params = run.tested, run.settings, jax.device_get(run.params)
    held_out = [tested.parts(panel.thinned_to_rows(CALIBRATED_ROWS)) for panel in run.held_out.values()]
    spread = Spread.of(held_out, weight)
    linear = refit_linear(tested.frame, divided.whole, tested.linear, run.layout.season)
    if weight:
        predictor, count = dataclasses.replace(tested, linear=linear), run.checkpoint // 3 + 1
        newest = np.setdiff1d(divided.whole.starts, divided.training.starts, assume_unique=True)
        panel = divided.whole._replace(starts=np.concatenate([divided.whole.starts, newest]))  # they count twice
        with jax.set_mesh(mesh := parallel.choose_mesh(settings.devices)):
            step = TrainStep(loss, settings, sharding=parallel.replicated(mesh))
            state = step.init(params)
            for number in range(count):
                scale = jax.device_put(np.float32(0.5 - 0.5 * number / count), state.lr_scale.sharding)
                batch = _batch(predictor, panel, settings, run.step + number)
                state, _ = jax.block_until_ready(step(state._replace(lr_scale=scale), batch))
            params = jax.device_get(state.params)
    assert tested_spread is not None
    return Final(np.array(run.checkpoint), np.array(weight), tested_spread, spread, linear, params)
