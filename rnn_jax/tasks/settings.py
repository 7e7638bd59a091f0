"""The settings of the tasks. Importing them does not import JAX."""

from dataclasses import dataclass
from typing import Literal

from rnn_jax.errors import InputError, require_range
from rnn_jax.training.settings import TrainSettings

CELL_NAMES = ("lstm", "gru", "rnn", "ln-lstm", "residual-rnn")


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(TrainSettings):
    cell: str = "lstm"
    """lstm, gru, rnn, ln-lstm, residual-rnn, or module:Class, which is called as Class(hidden)."""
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
    steps: int = 2000
    """Updates to make. A higher number extends a finished run."""
    unit: Literal["char", "word"] = "char"
    """What a token is. Words are split at white space."""
    window: int = 64
    """Steps that the gradient goes back. The state is carried further."""
    embedding: int = 64
    """The size of a token's vector."""
    tied: bool = False
    """Share the embedding with the readout; its size is then --hidden."""
    max_vocabulary: int = 50_000
    """Rarer tokens become <unk>."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(1, "window", "embedding", below=1 << 20)
        self._require(2, "max_vocabulary")

    def default_lr(self) -> float:
        if not self.optimizer.startswith("adam"):
            return super().default_lr()
        return 1e-2 if self.cell in ("lstm", "gru", "ln-lstm") else 3e-3
