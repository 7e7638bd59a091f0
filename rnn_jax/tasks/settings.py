"""The settings of the tasks. Importing them does not import JAX."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal, Self

from rnn_jax.errors import InputError, require_range
from rnn_jax.training.settings import Optimizer, TrainSettings

CELL_NAMES = ("lstm", "gru", "rnn", "ln-lstm", "residual-rnn", "mingru", "lru", "slstm", "ctrnn")
CELL_RATES = {"lstm": 0.025, "gru": 0.015, "ln-lstm": 0.02, "slstm": 0.015, "ctrnn": 0.015}
PASSES, MOST_STEPS = 1.88, 20_000  # by default, over a text of a million tokens


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(TrainSettings):
    cell: str = "lstm"
    """lstm, gru, rnn, ln-lstm, residual-rnn, mingru, lru, slstm, ctrnn, or module:Class, called as Class(hidden)."""
    hidden: int = 256
    """Units in each layer."""
    layers: int = 1
    """Recurrent layers."""
    activation: Literal["tanh", "relu", "leaky_relu"] = "tanh"
    """For the plain RNN."""
    chrono: int | None = None
    """Start an LSTM's or GRU's gates with memories of up to this many steps."""
    dropout: float = 0.0
    """Before, between and after the layers."""
    recurrent_dropout: float = 0.0
    """On h where it enters a product, with one mask for a whole window."""
    batch: int = 32
    """Windows in a batch."""
    gradient: Literal["manual", "autodiff"] = "manual"
    """The hand-written reverse scan, or jax.grad through the forward scan."""
    checkpoint: int | None = None
    """Keep every k-th state and recompute the rest, to save memory."""
    rescale: Literal["none", "clip", "normalize"] = "none"
    """Rescale the state's gradient at every step. The result is no longer the true gradient."""
    rescale_norm: float = 1.0
    """The norm that --rescale clips or normalises to."""
    products: Literal["float32", "bfloat16"] = "float32"
    """The operands' type in the recurrent layers' products."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if ":" not in self.cell:
            object.__setattr__(self, "cell", self.cell.lower())
            if self.cell not in CELL_NAMES:
                raise InputError(f"cell must be one of {', '.join(CELL_NAMES)} or module:Class, got {self.cell!r}")
        self._require(1, "hidden", below=1 << 15)
        self._require(1, "layers", below=100)
        self._require(1, "batch", "checkpoint", below=1 << 20)
        self._require(0, "dropout", "recurrent_dropout", below=1)
        require_range("chrono", self.chrono, 2)
        require_range("rescale_norm", self.rescale_norm, 0, above=True)


@dataclass(frozen=True, kw_only=True)
class TextSettings(NetworkSettings):
    """The settings of `train_text`."""

    steps: int | None = None  # type: ignore[assignment]
    """Updates to make. By default it follows the text's size: 460 for a megabyte. A higher number extends a run."""
    eval_every: int | None = None
    """Steps between evaluations. By default a fifth of the run, or less if the text is short."""
    optimizer: Optimizer = "adamw"
    """The rule that turns the clipped gradient into an update."""
    beta1: float = 0.7
    """Adam's first decay rate, or the momentum."""
    warmup: int | None = 5
    """Steps over which the rate rises."""
    batch: int = 128
    """Windows in a batch."""
    unit: Literal["char", "word"] = "char"
    """What a token is. Words are split at white space."""
    window: int = 32
    """Steps that the gradient goes back. The state is carried further."""
    embedding: int = 128
    """The size of a token's vector."""
    tied: bool = False
    """Share the embedding with the readout; its size is then --hidden."""
    max_vocabulary: int = 50_000
    """Rarer tokens become <unk>."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(1, "window", "embedding", below=1 << 20)
        self._require(2, "max_vocabulary")

    def for_text(self, tokens: int) -> TextSettings:
        """Internal. With the defaults for the text's size. A short text bears more passes; a long one gets one."""
        a_pass = tokens / (self.batch * self.window)
        wanted = max(1, PASSES * (tokens / 1e6) ** -0.4) * a_pass
        sized = dataclasses.replace(self, steps=self.steps or min(MOST_STEPS, math.ceil(float(f"{wanted:.2g}"))))
        # The best moment comes near the default length, however long the run is.
        return dataclasses.replace(
            sized, eval_every=self.eval_every or min(sized.eval_interval, max(5, round(wanted / 3)))
        )

    def filled(self) -> Self:
        return super().filled() if self.steps else self.for_text(10**6).filled()  # type: ignore[return-value]

    def default_lr(self) -> float:
        if not self.optimizer.startswith("adam"):
            return super().default_lr()
        # The rates suit one layer of 256 units and 4,096 tokens a step. Smaller batches and larger models get less.
        size = max(1, self.hidden / 256) * self.layers**0.5
        return CELL_RATES.get(self.cell, 0.005) * min(1, self.batch * self.window / 4096) ** 0.25 / size


@dataclass(frozen=True, kw_only=True)
class SeriesSettings(NetworkSettings):
    """The settings of `train_series`."""

    target: tuple[str, ...]
    """The columns to forecast."""
    horizon: int = 1
    """How many rows ahead."""
    inputs: tuple[str, ...] | None = None
    """The other columns to read. By default all numeric ones."""
    known: tuple[str, ...] = ()
    """Inputs that are known in advance, such as prices and holidays. To predict, give their future rows too."""
    id: str | None = None
    """The column that tells several series apart. One model learns from all."""
    time: str | None = None
    """The column of times, or none to keep the file's order. By default it is found."""
    consecutive: bool = False
    """Take the rows, in time order, as equal steps, whatever their gaps and repeats."""
    window: int | None = None
    """How many rows back. By default it follows the horizon, the season and the file's length."""
    season: int | None = None
    """Rows in a season, for the baseline. By default it comes from the dates or the data."""
    split: tuple[float, float, float] = (0.7, 0.15, 0.15)
    """The training, validation and test parts, in time order: their shares or their numbers of rows."""
    missing: tuple[str, ...] = ()
    """Values that mean missing, such as -200. Empty cells, NA and the like always do."""
    keep_extremes: bool = False
    """Accept a value that looks like a mark for missing, such as -999, as real."""
    decimal: Literal["point", "comma"] | None = None
    """Only needed where the file is ambiguous."""
    date_format: str | None = None
    """Such as %d/%m/%Y. Only needed where the file is ambiguous."""
    steps: int | None = None  # type: ignore[assignment]
    """Updates to make. By default it follows the table's size. A higher number extends a finished run."""
    members: int = 3
    """Networks that train side by side, and whose forecasts are averaged."""
    hidden: int = 64
    """Units in each layer."""
    batch: int = 64
    """Windows in a batch."""
    dropout: float = 0.1
    """Between and after the layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("target", "inputs", "known", "missing"):
            if (value := getattr(self, name)) is not None:
                values = [" ".join(str(v).split()) for v in (value if isinstance(value, tuple | list) else [value])]
                object.__setattr__(self, name, tuple(v if name == "missing" else v.casefold() for v in values))
        for name in ("time", "id"):
            object.__setattr__(self, name, (value := getattr(self, name)) and " ".join(value.split()).casefold())
        if both := set(self.target) & set(self.known):
            raise InputError(f"the column {min(both)!r} cannot be both a target and known in advance")
        self._require(1, "members", below=65)
        object.__setattr__(self, "split", tuple(self.split))
        require_range("the number of targets", len(self.target), 1)
        self._require(1, "horizon", "season", below=1 << 20)
        self._require(2, "window", below=1 << 13)
        if len(self.split) != 3 or not (self.split[0] > 0 and self.split[1] > 0 and self.split[2] >= 0):
            raise InputError(f"split needs three parts, the first two above 0, got {self.split}")

    def for_starts(self, starts: int) -> Self:
        """Internal. With the number of steps that suits so many training windows."""
        steps = min(3000, max(150, round(20 * (starts / self.batch) ** 0.7, -1)))
        return dataclasses.replace(self, steps=self.steps or int(steps))

    def filled(self) -> Self:
        return super().filled() if self.steps else self.for_starts(10**4).filled()

    @property
    def eval_interval(self) -> int:
        return self.eval_every or min(1000, max(25, (self.steps or 0) // 10))
