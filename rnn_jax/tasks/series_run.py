"""A trained forecaster: loading, scoring, predicting and diagnosing."""

import csv
import dataclasses
import functools
import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict, Unpack

import jax
import numpy as np
from jax import Array

from rnn_jax.data.panel import Panel, Profile
from rnn_jax.data.tables.cells import Source
from rnn_jax.data.tables.table import Reading, Table, read_tables, spell
from rnn_jax.diagnostics.diagnose import Diagnosis
from rnn_jax.errors import InputError, require_range
from rnn_jax.losses import mse
from rnn_jax.models.corrector import Corrector
from rnn_jax.models.forecaster import Forecaster
from rnn_jax.tasks.calibration import CALIBRATED_ROWS, Spread, earned_weight
from rnn_jax.tasks.forecast_scores import BAND, MAX_STARTS, Calibrated, Scored, score_forecasts
from rnn_jax.tasks.forecasting import Predictor, by_rows
from rnn_jax.tasks.series_files import Final, Fitted, Layout, held_out_parts
from rnn_jax.tasks.settings import SeriesSettings
from rnn_jax.tasks.task_run import HELD_OUT, TaskRun, stored_settings
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.trees import Tree

log = logging.getLogger(__name__)


class FileOptions(TypedDict, total=False):
    """For a file that the run's own decisions do not settle. `SeriesSettings` explains all but the encoding."""

    encoding: str | None
    time: str | None
    consecutive: bool
    decimal: str | None
    date_format: str | None


class Prediction(NamedTuple):
    """A table. Its header names the `labels`, then the time, then the values."""

    header: list[str]
    times: list[str]
    values: np.ndarray  # [rows, columns], in the file's units
    labels: Sequence[list[str]] = ()  # columns before the time, such as the id

    def as_csv(self) -> str:
        """Text that a spreadsheet would run as a formula gets an apostrophe."""

        def as_text(cells: list[str]) -> list[str]:
            return ["'" * cell.startswith(tuple("=+-@\t\r")) + cell for cell in cells]

        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(as_text(self.header))
        numbers = ([f"{v:.10g}" if v == v else "" for v in column] for column in self.values.T.tolist())
        writer.writerows(zip(*map(as_text, self.labels), self.times, *numbers, strict=True))
        return text.getvalue()


@dataclass(frozen=True)
class SeriesRun(TaskRun[Corrector | Forecaster, Panel]):
    """A trained forecaster, from `train_series` or `load_run`. Its `params` have seen only the training rows.

    Args:
        layout: how a table becomes the model's input.
        fitted: the linear part and the scales, from the training rows.
        final: the model that predicts, which has learnt from all rows.
    """

    settings: SeriesSettings
    layout: Layout
    fitted: Fitted
    final: Final | None = None

    @classmethod
    def load(cls, folder: RunFolder, cell: str | None = None, best: bool | None = None) -> SeriesRun:
        settings, layout = stored_settings(folder, "series", SeriesSettings, cell), Layout.load(folder)
        model = layout.build_model(settings)
        parts = held_out_parts(folder.read_arrays(HELD_OUT), layout, settings.horizon)
        restored = cls.restore(folder, functools.partial(layout.init, model), best, eager=True)
        if isinstance(model, Forecaster):
            fitted = Fitted.of_format_1(layout, layout.frame(settings), restored["params"], parts.get("validation"))
        else:
            fitted, restored["final"] = (
                Fitted.load(folder),
                Final.load(folder, restored["checkpoint"], restored["params"]),
            )
        parts = {name: panel._replace(profile=fitted.profile) for name, panel in parts.items()}
        return cls(model=model, settings=settings, layout=layout, fitted=fitted, held_out=parts, **restored)

    @property
    def predictor(self) -> Predictor:
        return Predictor(self.layout.frame(self.settings), self.fitted.linear, self.model, self.params)

    @functools.cached_property
    def tested(self) -> Calibrated:
        """The model that has seen no held-out row, but for its weight and spread."""
        if self.final is not None:
            return Calibrated(self.predictor, float(self.final.weight), self.final.tested_spread)
        parts = self.predictor.parts(self.part("validation").thinned_to_rows(CALIBRATED_ROWS))
        weight = 1.0 if isinstance(self.model, Forecaster) else earned_weight(parts)
        return Calibrated(self.predictor, weight, Spread.of([parts], weight))

    def score(self, file: Source | None = None, *, part: str = "validation", **options: Unpack[FileOptions]) -> Scored:
        """The `summary` that `evaluate` gives, with the last `forecast` and its `band` for `report.plot_forecast`.

        Args:
            file: as for `evaluate`.
            part: `"validation"` or `"test"`, where no file is given.
            **options: as for `evaluate`.
        """
        model, panel, _ = self._scored(file, part, options)
        scored = score_forecasts(model, panel, self.layout.season)
        return scored._replace(summary=scored.summary | self.steps)

    def evaluate(
        self, file: Source | None = None, *, part: str = "validation", **options: Unpack[FileOptions]
    ) -> dict[str, Tree]:
        """The errors in the file's units, beside the baselines'.

        Args:
            file: a table or a data frame. The rows that the run has not learnt from are scored.
            part: `"validation"` or `"test"`, where no file is given.
            **options: `encoding`, `time`, `consecutive`, `decimal` or `date_format`, for a file that the run's own
                reading does not fit.
        """
        return self.score(file, part=part, **options).summary

    def describe(self, scores: dict[str, Tree], part: str) -> str:
        by_horizon, baselines = scores["loss_by_horizon"], scores["baselines"].items()
        shown = sorted({1, (len(by_horizon) + 1) // 2, len(by_horizon)})
        lines = [
            f"{part} MSE {scores['loss']:.6g}, MAE {scores['mae']:.6g}, MASE {scores['mase']:.3g}, on "
            f"{scores['rows']:,} unseen rows, at step {scores['checkpoint']}",
            "MSE by steps ahead: " + ", ".join(f"{ahead}: {by_horizon[ahead - 1]:.6g}" for ahead in shown),
            "baselines: " + ", ".join(f"{name.replace('_', ' ')} {loss:.6g}" for name, loss in baselines),
            f"the 80% interval holds {scores['coverage']:.0%}; the forecast {shown[-1]} ahead lags by {scores['lag']}",
            scores["verdict"],
        ]
        return "\n  ".join(lines)

    def past_forecasts(
        self, file: Source | None = None, *, part: str = "validation", **options: Unpack[FileOptions]
    ) -> Prediction:
        """The forecasts that `evaluate` scores, each with the steps ahead, its 80% interval and the truth.

        Args:
            file: as for `evaluate`.
            part: `"validation"` or `"test"`, where no file is given.
            **options: as for `evaluate`.
        """
        (model, panel, ids), ahead = self._scored(file, part, options), np.arange(self.settings.horizon)
        panel = panel.thinned(MAX_STARTS)
        chunks = (parts for _, parts in model.predictor.chunks(panel))
        values = np.concatenate(
            [np.concatenate([model.columns(p, BAND), _rounded(p.truth, p.profile.std)[..., None]], -1) for p in chunks]
        )
        rows = (panel.starts[:, None] + ahead).ravel()
        labels = {self.settings.id: np.array(ids, object)[panel.owners[rows]].tolist()} if self.settings.id else {}
        labels["ahead"] = list(map(str, ahead + 1)) * len(panel.starts)
        header = [*labels, "time", *_column_names(self.layout.names, [*(f" q{q:g}" for q in BAND), " truth"])]
        return Prediction(header, spell(panel.times, rows), _as_rows(values), list(labels.values()))

    def predict(self, file: Source, quantiles: Sequence[float] = (), **options: Unpack[FileOptions]) -> Prediction:
        """Each series' next steps, after its last row that has a target's value. The result has `as_csv()`.

        Args:
            file: a table or a data frame.
            quantiles: between 0 and 1. Each adds a column after each target's forecast.
            **options: as for `evaluate`.
        """
        for level in quantiles:
            require_range("a quantile", level, 0, 1, above=True)
        whole, horizon = read_series(file, self.settings, self.layout.reading, options), self.settings.horizon
        seen = {name: observed(table, self.settings, name) for name, table in whole.items()}
        tables = {name: whole[name].resized(len(table) + horizon) for name, table in seen.items()}
        for name, table in tables.items():
            _require_known(table, self.settings, name, len(seen[name]))
        panel = self._panel(tables, seen, self.layout.window)
        model = self._newest(spread=bool(quantiles))
        values = model.columns(model.predictor.parts(panel._replace(starts=panel.ends - horizon)), quantiles)
        table, times = next(iter(seen.values())), [time for t in seen.values() for time in t.next_times(horizon)]
        names = _column_names(
            [table.names[key] for key in self.layout.scaling.targets], [f" q{q:g}" for q in quantiles]
        )
        labels = {table.id_name: [name for name in seen for _ in range(horizon)]} if table.id_name else {}
        return Prediction([*labels, table.time_name, *names], times, _as_rows(values), list(labels.values()))

    def diagnose(self) -> Diagnosis:
        """Of the first member, at the weight that the networks have."""
        panel, model, weight = self.part("validation").thinned(64), self.model, self.tested.weight
        batch, forecast = self.predictor.batch(panel, panel.starts), self.score().forecast
        if isinstance(model, Forecaster):
            return self.diagnose_on(model.loss, batch, forecast=forecast)

        def loss(params: Tree, batch: Tree) -> Array:
            predicted = batch["ahead"][..., 0] + (weight or 1) * model.correct(params, batch)
            effects = batch.get("effects", 0)  # the model's skill includes them
            return mse(predicted + effects, batch["targets"] + effects, batch["mask"])

        windows = self.predictor.frame.windows(panel, panel.starts, self.fitted.linear)
        batch["effects"] = by_rows(np.broadcast_to(windows.effects, windows.future.shape)).T
        first = dataclasses.replace(self, params=jax.tree.map(lambda v: v[0], jax.device_get(self.params)))
        return first.diagnose_on(loss, batch, forecast=forecast)

    def _newest(self, spread: bool = True) -> Calibrated:
        if self.final is not None:
            predictor = dataclasses.replace(self.predictor, linear=self.final.linear, params=self.final.params)
            return Calibrated(predictor, float(self.final.weight), self.final.spread)
        if not isinstance(self.model, Forecaster):
            log.warning("The checkpoint of step %d has not learnt from the held-out rows.", self.checkpoint)
        elif not spread:
            return Calibrated(self.predictor, 1.0, None)
        return self.tested

    def _scored(self, file: Source | None, part: str, options: FileOptions) -> tuple[Calibrated, Panel, list[str]]:
        layout, horizon = self.layout, self.settings.horizon
        if file is None:
            return self.tested, self.part(part), layout.ids or [""]
        whole = read_series(file, self.settings, layout.reading, options)
        tables = {name: observed(table, self.settings, name) for name, table in whole.items()}
        places, ends, rows = self._places, self.fitted.ends, np.array(list(map(len, tables.values())))
        unseen = rows - [
            ends.rows_seen(places[name], table, layout.scaling.targets) if ends and name in places else 0
            for name, table in tables.items()
        ]
        # A series' first rows only give the past. Those of a new one also give its scale.
        unseen = np.minimum(unseen, np.maximum(rows - layout.window, rows // 2 * bool(layout.ids)))
        past = {name: table.resized(len(table) - n) for (name, table), n in zip(tables.items(), unseen, strict=True)}
        panel = self._panel(tables, past, layout.window)
        if unseen.max() < horizon:
            raise InputError(
                f"the table has {unseen.max():,} rows that the run has not learnt from and that have {layout.window:,} "
                f"before them, and a forecast takes {horizon:,}: add newer rows, or score the test part"
            )
        return self._newest(), panel.starting(panel.ends - unseen, panel.ends - horizon + 1), list(tables)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.layout.ids or [""])}

    def _panel(self, tables: dict[str, Table], past: dict[str, Table], window: int) -> Panel:
        """A series that is new gets its profile from its `past`."""
        layout, lengths = self.layout, np.array(list(map(len, past.values())))
        if not layout.ids and lengths[0] < window:
            raise InputError(f"the table has {lengths[0]:,} rows of data, and this model needs {window:,}")
        own = Profile.of([target_values(table, layout.scaling.targets) for table in past.values()], layout.season, True)
        places = np.array([self._places.get(name, -1) for name in tables])
        profile = Profile(
            *(np.where(places[:, None] < 0, *v) for v in zip(own, self.fitted.profile.take(places), strict=True))
        )
        if (own.lowest[self.fitted.linear.logarithmic[self.fitted.linear.groups(profile)]] < 0).any():
            raise InputError("a target is negative, and this model learnt from logarithms: train on a table like this")
        if missing := [table for table in past.values() if table.times is not None and not table.present.all()]:
            (first,) = spell(missing[0].times, np.flatnonzero(~missing[0].present)[:1])  # type: ignore[arg-type]
            count = sum(np.sum(~table.present) for table in missing)
            log.info("%d rows are missing, first %s, and are filled from the past.", count, first)
        profile = profile._replace(lowest=np.minimum(profile.lowest, own.lowest))
        return Panel.of(list(tables.values()), layout.scaling, profile, np.maximum(window - lengths, 0), layout.season)


def _column_names(targets: list[str], suffixes: list[str]) -> list[str]:
    return [name + suffix for name in targets for suffix in ("", *suffixes)]


def _rounded(values: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Without the digits that float32 has added."""
    grain = 10 ** (np.floor(np.log10(std)) - 5)
    return np.round(values / grain) * grain + 0.0


def _as_rows(values: np.ndarray) -> np.ndarray:
    """From [starts, targets, horizon, columns]."""
    return values.swapaxes(1, 2).reshape(len(values) * values.shape[2], -1)


def _require_known(table: Table, settings: SeriesSettings, name: str, first: int) -> None:
    for key in settings.known:
        column = table.columns[key][first:]
        if (lacking := ~table.present[first:] | (column != column)).any():
            time = table.resized(first).next_times(settings.horizon)[lacking.argmax()]
            raise InputError(
                f"{table.names[key]!r} is known in advance, but has no value for {time}{_in_series(name)}: add the "
                f"next {settings.horizon} rows, with the target left blank"
            )


def _in_series(name: str) -> str:
    return f" in the series {name[:60]!r}" * bool(name)


def target_values(table: Table, targets: Sequence[str]) -> np.ndarray:
    return np.stack([table.columns[key] for key in targets], -1)


def read_series(file: Source, settings: SeriesSettings, like: Reading | None, options: FileOptions) -> dict[str, Table]:
    names = ("id", "known", "time", "consecutive", "missing", "keep_extremes", "decimal", "date_format")
    given: Tree = {name: getattr(settings, name) for name in names} | {name: v for name, v in options.items() if v}
    return read_tables(file, settings.target, settings.inputs, like=like, **given)


def observed(table: Table, settings: SeriesSettings, name: str) -> Table:
    """Up to the last row that has a target's value. Later rows are the ones to forecast."""
    known = {key: np.flatnonzero(np.isfinite(table.columns[key])) for key in settings.target}
    if empty := [table.names[key] for key, rows in known.items() if not rows.size]:
        raise InputError(f"the target {empty[0]!r} has no value{_in_series(name) or ' in the table'}")
    return table.resized(max(int(rows[-1]) for rows in known.values()) + 1)
