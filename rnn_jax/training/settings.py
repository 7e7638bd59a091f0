"""The settings of a training run. The same fields are a script's arguments, the flags, and the run folder's record."""

import dataclasses
import typing
from dataclasses import dataclass
from typing import Literal

from rnn_jax.errors import InputError, require_range

Optimizer = Literal["adam", "adamw", "sgd", "momentum", "nesterov"]

MAX_STEPS = 1_000_000_000

# These may differ when a run resumes.
FREE_SETTINGS = ("steps", "save_every", "devices")
# Their defaults follow the number of steps.
BY_STEPS = ("warmup", "eval_every")


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The settings of `train`. They are also the commands' flags."""

    steps: int = 1000
    """Updates to make. A higher number extends a finished run."""
    seed: int = 0
    """Decides the initial parameters, the dropout and any shuffling."""
    optimizer: Optimizer = "adam"
    """The rule that turns the clipped gradient into an update."""
    lr: float | None = None
    """The peak learning rate. By default it suits the optimiser and the model."""
    beta1: float = 0.9
    """Adam's first decay rate, or the momentum."""
    beta2: float = 0.99
    """Adam's second decay rate."""
    weight_decay: float | None = None
    """Decoupled decay of the matrices. By default 0.1 with adamw, and none otherwise."""
    clip: float = 5.0
    """The gradient is clipped to this before the optimiser sees it; 0 for never."""
    clip_by: Literal["norm", "value"] = "norm"
    """Clip the global norm, or each entry."""
    schedule: Literal["cosine", "constant", "step", "plateau"] = "cosine"
    """What the rate does after the warm-up."""
    warmup: int | None = None
    """Steps over which the rate rises. By default a twentieth of the run, at most 100, with the cosine schedule."""
    decay_factor: float = 0.5
    """Multiplies the rate at each cut by the step or plateau schedule or by the norm control."""
    decay_every: int = 1000
    """Steps between the step schedule's cuts."""
    decay_after: int = 0
    """Steps before the step schedule starts to count."""
    plateau_patience: int = 2
    """Evaluations without a new best before the plateau schedule cuts the rate."""
    norm_control: bool = False
    """Cut the rate after 100 steps whose mean gradient norm, or most of whose norms, exceeded the clip threshold."""
    patience: int | None = None
    """Stop after this many evaluations without a new best."""
    eval_every: int | None = None
    """Steps between evaluations. By default a fifth of the run, at most 1,000."""
    stats_every: int = 100
    """Steps between records of each parameter's gradient."""
    save_every: float = 60.0
    """Seconds between checkpoints."""
    max_bad_steps: int = 10
    """Stop after this many non-finite steps in a row."""
    accumulate: int = 1
    """Compute each batch's gradient in this many parts, to save memory."""
    devices: int | None = None
    """Devices to split a batch over. By default all accelerators, or one CPU device, which uses every core."""

    def __post_init__(self) -> None:
        for name, hint in typing.get_type_hints(type(self)).items():
            if typing.get_origin(hint) is Literal and getattr(self, name) not in typing.get_args(hint):
                raise InputError(f"{name} must be one of {typing.get_args(hint)}, got {getattr(self, name)!r}")
        require_range("steps", self.steps, 1, MAX_STEPS)
        require_range("seed", self.seed, 0, 1 << 32)
        require_range("lr", self.lr, 0, above=True)
        require_range("decay_factor", self.decay_factor, 0, 1, above=True)
        self._require(0, "beta1", "beta2", below=1)
        self._require(0, "weight_decay", "clip", "warmup", "decay_after", "save_every")
        self._require(1, "decay_every", "plateau_patience", "patience", "eval_every", "stats_every")
        self._require(1, "max_bad_steps", "accumulate", "devices")
        if self.norm_control and not self.clip:
            raise InputError("norm_control compares the gradient norm with the clip threshold: set clip above 0")

    def _require(self, least: float, *names: str, below: float = float("inf")) -> None:
        for name in names:
            require_range(name, getattr(self, name), least, below)

    @property
    def peak_lr(self) -> float:
        return self.default_lr() if self.lr is None else self.lr

    def default_lr(self) -> float:
        """The peak rate, where `lr` is not given."""
        return {"sgd": 0.5, "momentum": 0.05, "nesterov": 0.05}.get(self.optimizer, 3e-3)

    @property
    def warmup_steps(self) -> int:
        if self.warmup is not None:
            return self.warmup
        return min(100, self.steps // 20) if self.schedule == "cosine" else 0

    @property
    def eval_interval(self) -> int:
        return self.eval_every or min(1000, max(10, -(-self.steps // 5)))

    @property
    def decay(self) -> float:
        return 0.1 * (self.optimizer == "adamw") if self.weight_decay is None else self.weight_decay

    @property
    def unset(self) -> list[str]:
        """The settings that are left to a default that depends on the others, or on the data."""
        return [name for name in ("steps", "lr", "weight_decay", *BY_STEPS) if getattr(self, name) is None]

    def filled(self) -> typing.Self:
        """With those defaults' values."""
        values = {"lr": self.peak_lr, "weight_decay": self.decay, "warmup": self.warmup_steps}
        return dataclasses.replace(self, **values, eval_every=self.eval_interval)  # type: ignore[arg-type]

    def as_dict(self) -> dict[str, object]:
        """As the run folder stores them."""
        return dataclasses.asdict(self)
