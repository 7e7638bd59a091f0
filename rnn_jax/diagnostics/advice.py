"""Advice that starts from a run's settings, and names nothing that is already so.

It is written with arguments, as `lr=0.003`. `as_flags` turns those into a command's flags.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from rnn_jax.diagnostics.history import History
from rnn_jax.trees import Tree

USUAL_ADAM_RATES, USUAL_SGD_RATE = (1e-3, 1e-2), 0.5


def as_flags(text: str, names: Collection[str]) -> str:
    def flag(match: re.Match[str]) -> str:
        name, value = match[1], match[2].strip('"')
        return f"--{name.replace('_', '-')}{'' if value == 'True' else ' ' + value}" if name in names else match[0]

    return re.sub(r'\b(\w+)=("[^"]*"|[\w.+-]*\w)', flag, text)


def rounded(value: float) -> str:
    """To one digit."""
    return format(float(f"{value:.1g}"), "g")


def either(*options: str | bool | None) -> str:
    """A sentence of those that apply."""
    *others, last = [option for option in options if isinstance(option, str) and option]
    text = f"{', '.join(others)}, or {last}" if others else last
    return f"{text[0].upper()}{text[1:]}."


@dataclass(frozen=True)
class Advice:
    history: History
    clip: float | None

    def __getitem__(self, setting: str) -> Tree:
        return self.history.settings.get(setting)

    @property
    def is_task(self) -> bool:
        """Whether the model was built from settings, as a command's is, and not by the user's own code."""
        return "cell" in self.history.settings

    def pick(self, task: str | None, script: str | None) -> str | None:
        return task if self.is_task else script

    @property
    def rate(self) -> float | None:
        """The peak. A script's own optimiser does not tell its rate."""
        rates = self.history["lr"]
        return float(np.nanmax(rates)) if np.isfinite(rates).any() else None

    @property
    def optimizer(self) -> str | None:
        return self["optimizer"] if self.rate else None

    @property
    def is_sgd(self) -> bool:
        return self.optimizer in ("sgd", "momentum", "nesterov")

    def lower_rate(self, factor: float = 10) -> str:
        return self._rate(
            "lower", lambda rate: min(rate / factor, USUAL_SGD_RATE if self.is_sgd else USUAL_ADAM_RATES[1])
        )

    def raise_rate(self, factor: float = 10) -> str:
        return self._rate("raise", lambda rate: max(rate * factor, 0 if self.is_sgd else USUAL_ADAM_RATES[0]))

    def _rate(self, verb: str, changed: Callable[[float], float]) -> str:
        if self.rate is None or self.optimizer is None:
            return f"{verb} the optimiser's rate tenfold or more"
        return f"{verb} the rate to lr={rounded(changed(self.rate))}"

    @property
    def clipping(self) -> str | None:
        unclipped = self.clip == 0 or (self.clip is None and not self.history["clipped"].any())
        return "clip the gradient with clip=1" if unclipped and not self.history.settings.get("clip") else None

    @property
    def warming(self) -> str | None:
        steps = len(self.history) // 10
        return f"warm up with warmup={steps}" if self.optimizer and (self["warmup"] or 0) < steps / 2 else None

    @property
    def larger_batch(self) -> str | None:
        return self.pick(f"raise the batch to batch={4 * (self['batch'] or 0)}", "use larger batches")

    def gated(self, name: str, has_chrono: bool, length: int) -> str:
        """For a longer memory in the cell of this name."""
        kind = name.rpartition(" ")[2]
        if has_chrono:
            return "shorten the sequences, or add a loss on earlier steps"
        if kind in ("GRU", "LSTM", "LayerNormLSTM"):
            return f"start the gates open with chrono={length}" + ("" if self.is_task else f" in rnn.{kind}")
        return f'use cell="gru" with chrono={length}' if self.is_task else f"use rnn.GRU(size, chrono={length})"
