"""What a series run keeps besides its checkpoints. docs/run-folder.md describes the files."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import numpy as np

from rnn_jax.data.panel import Panel, Profile
from rnn_jax.data.series import Scaling, Series
from rnn_jax.data.tables.calendar import Calendar
from rnn_jax.data.tables.table import Reading, Table
from rnn_jax.errors import InputError
from rnn_jax.layers.stack import output_size
from rnn_jax.models.corrector import Corrector
from rnn_jax.models.forecaster import Forecaster
from rnn_jax.tasks.calibration import Spread
from rnn_jax.tasks.forecasting import Frame, LinearPart
from rnn_jax.tasks.network import build_layer
from rnn_jax.tasks.settings import SeriesSettings
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.trees import Tree, named_leaves

LAYOUT, FITTED, FINAL = "series.json", "fitted.npz", "final.npz"


@dataclass(frozen=True)
class Layout:
    scaling: Scaling
    names: list[str]  # the targets', as the training file spells them
    window: int
    season: int
    reading: Reading
    segment: int | None = None  # rows to a step of the networks; None in a run that began in format 1
    ids: list[str] | None = None

    @classmethod
    def load(cls, folder: RunFolder) -> Self:
        with folder.reading(LAYOUT) as path:
            stored = json.loads(path.read_bytes())
            scaling = Scaling(**stored["scaling"])
            reading = stored.get("reading") or {"kinds": column_kinds(scaling)}  # format 1 knows no more
            calendar = reading.get("calendar") and Calendar(**reading["calendar"])
            return cls(**stored | {"scaling": scaling, "reading": Reading(**reading | {"calendar": calendar})})

    @property
    def context(self) -> int:
        """The rows that are kept before a held-out part."""
        return max(self.window, self.season)

    def frame(self, settings: SeriesSettings) -> Frame:
        return Frame(self.scaling, settings.known, self.window, settings.horizon)

    def build_model(self, settings: SeriesSettings) -> Corrector | Forecaster:
        layer, frame, sizes = build_layer(settings), self.frame(settings), (self.window, settings.horizon)
        if self.segment is None:
            return Forecaster(layer, *sizes, len(self.names), dropout=settings.dropout)
        shapes = jax.eval_shape(lambda: layer.init(jax.random.key(0), settings.hidden))
        return Corrector(
            layer,
            settings.hidden,
            output_size(layer, shapes, settings.hidden),
            *sizes,
            self.segment,
            others=len(frame.other_features),
            known=len(frame.known_features),
            members=settings.members,
            dropout=settings.dropout,
        )

    def init(self, model: Corrector | Forecaster, key: jax.Array) -> Tree:
        return model.init(key, len(self.scaling.origins)) if isinstance(model, Forecaster) else model.init(key)


def column_kinds(scaling: Scaling) -> dict[str, str]:
    return dict.fromkeys(scaling.moments, "number") | dict.fromkeys(scaling.categories, "text")


class Ends(NamedTuple):
    """Of each series in the training file."""

    times: np.ndarray  # or, without any, the number of rows
    values: np.ndarray  # [series, targets]

    @classmethod
    def of(cls, tables: Iterable[Table], targets: list[str]) -> Self:
        last = [(len(t) if t.times is None else t.times[-1], [t.columns[key][-1] for key in targets]) for t in tables]
        return cls._make(map(np.array, zip(*last, strict=True)))

    def rows_seen(self, series: int, table: Table, targets: list[str]) -> int:
        """None, if its value where the training file ended shows that it is another series."""
        times = np.arange(1, len(table) + 1) if table.times is None else table.times
        if (times.dtype.kind == "M") != (self.times.dtype.kind == "M"):
            return 0
        rows = int(np.searchsorted(times, self.times[series], "right"))
        if not rows or times[rows - 1] != self.times[series]:
            return 0 if table.times is None else rows
        values = np.array([table.columns[key][rows - 1] for key in targets])
        return 0 if (np.abs(values - self.values[series]) > 1e-3 * np.abs(values)).any() else rows


class Fitted(NamedTuple):
    """From before the networks train."""

    linear: LinearPart
    profile: Profile  # of the training rows
    ends: Ends | None

    @classmethod
    def load(cls, folder: RunFolder) -> Self:
        if not (arrays := folder.read_arrays(FITTED)):
            raise InputError(f"the run's {FITTED} is missing or damaged: its training command writes that again")
        with folder.reading(FITTED):
            return cls._make(
                _part(kind, name, arrays) for name, kind in zip(cls._fields, (LinearPart, Profile, Ends), strict=True)
            )

    @classmethod
    def of_format_1(cls, layout: Layout, frame: Frame, params: Tree, panel: Panel | None) -> Self:
        """Its linear map is among its parameters, and its forecasts have no floor."""
        scaling, count = layout.scaling, len(layout.names)
        effects = np.zeros((frame.regressors(np.zeros(len(scaling.origins))).size, count))
        matrix = np.pad(params["linear"], [(0, 2 + len(frame.other_features)), (0, 0)])
        mean, std = np.array([scaling.moments[key] for key in scaling.targets]).T[:, None]
        seen = np.zeros((2, count)) if panel is None else scaling.to_file_units(panel.targets)
        profile = Profile.of([seen], layout.season)._replace(
            mean=mean, std=std, unit=std, lowest=np.full((1, count), -np.inf)
        )
        return cls(LinearPart(np.array([False]), effects[None], matrix[None]), profile, None)


class Final(NamedTuple):
    """From after the networks have trained. The last three have also learnt from the held-out rows."""

    checkpoint: np.ndarray
    weight: np.ndarray
    tested_spread: Spread
    spread: Spread
    linear: LinearPart
    params: Tree

    @classmethod
    def load(cls, folder: RunFolder, checkpoint: int, like: Tree) -> Self | None:
        """None unless it was made from this checkpoint."""
        if (arrays := folder.read_arrays(FINAL)).get("checkpoint") != checkpoint:
            return None
        with folder.reading(FINAL):
            kinds = {"tested_spread": Spread, "spread": Spread, "linear": LinearPart}
            params = jax.tree.unflatten(
                jax.tree.structure(like), [arrays[f"params.{name}"] for name in named_leaves(like)]
            )
            return cls._make(
                [arrays["checkpoint"], arrays["weight"], *(_part(v, k, arrays) for k, v in kinds.items()), params]
            )


def _part(kind: Tree, name: str, arrays: dict[str, np.ndarray]) -> Tree:
    return kind._make(arrays[f"{name}.{field}"] for field in kind._fields)


def held_out_arrays(parts: dict[str, Panel]) -> dict[str, np.ndarray]:
    return named_leaves({name: panel._replace(profile=None) for name, panel in parts.items()})  # type: ignore[arg-type]


def held_out_parts(arrays: dict[str, np.ndarray], layout: Layout, horizon: int) -> dict[str, Panel]:
    """Without their profile. Format 1 has only the inputs and the targets."""
    parts = {}
    for name in (name for name in ("validation", "test") if f"{name}.inputs" in arrays):
        plain = Panel.of_one(_part(Series, name, arrays), layout.context, horizon, None)  # type: ignore[arg-type]
        parts[name] = Panel._make(arrays.get(f"{name}.{field}", v) for field, v in plain._asdict().items())
    return parts
