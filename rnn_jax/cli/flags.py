"""The commands' flags. Nothing here imports JAX, so that --help answers at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import tyro
from tyro.conf import Positional

from rnn_jax.tasks.settings import SeriesSettings, TextSettings


class Sources(TypedDict):
    encoding: str | None
    init_from: Path | None


class TextSources(Sources):
    validation: Path | None
    test: Path | None


@dataclass(frozen=True, kw_only=True)
class Output:
    out: Path | None = None
    """The run folder. By default runs/NAME, after the file. The same command resumes it."""
    overwrite: bool = False
    """Delete what the run in that folder wrote, and train afresh."""
    encoding: str | None = None
    """The files' encoding. By default it is detected."""
    init_from: Path | None = None
    """Fine-tune: start from this run's parameters."""

    @property
    def sources(self) -> Sources:
        """What a run reads besides its file."""
        return {"encoding": self.encoding, "init_from": self.init_from}


@dataclass(frozen=True, kw_only=True)
class TrainText(Output):
    """Train a language model on a text file."""

    file: Positional[Path | None] = None
    """By default, the documentation that Python ships."""
    validation: Annotated[Path | None, tyro.conf.arg(aliases=["--valid"])] = None
    """By default the last tenth of the file validates."""
    test: Path | None = None
    """Scored once, at the end."""
    settings: Annotated[TextSettings, tyro.conf.arg(name="")]

    @property
    def sources(self) -> TextSources:
        return {"validation": self.validation, "test": self.test, **super().sources}


@dataclass(frozen=True, kw_only=True)
class TrainSeries(Output):
    """Train a forecaster on a CSV file or a workbook."""

    file: Positional[Path]
    settings: Annotated[SeriesSettings, tyro.conf.arg(name="")]


@dataclass(frozen=True, kw_only=True)
class Grid:
    grid: Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=A,B ...")]
    """Settings to vary, such as --grid lr=0.003,0.01 cell=lstm,gru."""
    windows: tuple[int, int] | None = None
    """Also vary the window, doubling from the first number up to the second."""
    seeds: int = 3
    """Runs for each setting."""
    json: bool = False
    """Print the table as one JSON object."""


@dataclass(frozen=True, kw_only=True)
class SweepText(Grid, TrainText):
    """Compare settings of a language model over several seeds."""


@dataclass(frozen=True, kw_only=True)
class SweepSeries(Grid, TrainSeries):
    """Compare settings of a forecaster over several seeds."""


@dataclass(frozen=True, kw_only=True)
class Run:
    run: Positional[Path]
    """A run folder."""
    best: bool = False
    """Use the checkpoint with the lowest validation loss. This is the default for a series."""
    latest: bool = False
    """Use the latest checkpoint. This is the default for a text, unless it has got worse since its best."""
    cell: str | None = None
    """The module:Class that the run was trained with, if it has a cell of your own."""


@dataclass(frozen=True, kw_only=True)
class RunOnFile(Run):
    encoding: str | None = None
    """The file's encoding. By default it is detected."""
    time: str | None = None
    """A table's column of times, or none. By default as in training, like the next three."""
    consecutive: bool = False
    """Take the rows, in time order, as equal steps."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark."""
    date_format: str | None = None
    """Such as %d/%m/%Y."""


@dataclass(frozen=True, kw_only=True)
class Eval(RunOnFile):
    """Score a run, on a file or on its held-out data."""

    file: Positional[Path | None] = None
    part: Literal["validation", "test"] = "validation"
    """The held-out part to score when no file is given."""
    json: bool = False
    """Print one JSON object."""
    forecasts: Path | None = None
    """For a series: write the scored forecasts, with their intervals and the truth, to this CSV file."""
    plot: Path | None = None
    """For a series: draw them in this file. A held-out part is otherwise drawn in RUN/forecast.svg."""


@dataclass(frozen=True, kw_only=True)
class Sample(Run):
    """Continue a prompt."""

    prompt: str = ""
    """The text to continue."""
    length: int = 300
    """Tokens to add."""
    temperature: float = 0.8
    """Lower is safer; 0 always takes the likeliest token."""
    top_k: int | None = None
    """Draw among this many likeliest tokens."""
    seed: int = 0
    """Another seed gives another text."""


@dataclass(frozen=True, kw_only=True)
class Predict(RunOnFile):
    """Forecast the steps after a table's last value, as CSV."""

    file: Positional[Path]
    quantiles: tuple[float, ...] = ()
    """Add a column for each, such as 0.1 0.9 for an 80% interval."""


@dataclass(frozen=True, kw_only=True)
class Diagnose(Run):
    """Say what is wrong with a run, and write RUN/report.html."""

    json: bool = False
    """Print the findings and measurements as one JSON object."""


def _named(name: str, description: str | None = None) -> object:
    return tyro.conf.subcommand(name, description=description)


type Command = TrainText | TrainSeries | Eval | Sample | Predict | Diagnose
_Train = Annotated[TrainText, _named("text")] | Annotated[TrainSeries, _named("series")]
_Sweep = Annotated[SweepText, _named("text")] | Annotated[SweepSeries, _named("series")]
COMMANDS = (
    Annotated[_Train, _named("train", "Train a language model or a forecaster.")]
    | Eval
    | Sample
    | Predict
    | Diagnose
    | Annotated[_Sweep, _named("sweep", "Compare settings over several seeds.")]
)
