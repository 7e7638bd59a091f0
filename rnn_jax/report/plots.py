"""The gradient's way back through time, and the gates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnn_jax.diagnostics.truncation import GOOD_COSINE, TruncationCost
from rnn_jax.report.figures import Plot, literal, new_plot

_VISIBLE = {" ": "·", "\n": "↵", "<eos>": "↵"}


def plot_gradient_by_lag(curves: Mapping[str, Any]) -> Plot:
    """One line for each named curve, such as a leaf of `gradient_by_lag(...).state`."""
    figure, axes = new_plot("steps back from the loss", "gradient norm")
    for name, curve in curves.items():
        curve = np.asarray(curve, np.float64)
        axes.plot(np.where(np.isfinite(curve) & (curve > 0), curve, np.nan), label=literal(name))
    if any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")
    axes.legend(frameon=False, fontsize="small")
    return figure


def plot_truncation(cost: TruncationCost, window: int | None = None) -> Plot:
    figure, axes = new_plot("window", "against the full gradient")
    axes.plot(cost.windows, cost.cosine, "o-", label="cosine")
    axes.plot(cost.windows, cost.norm_ratio, "s-", label="norm ratio")
    axes.axhline(GOOD_COSINE, color="gray", linewidth=0.8, linestyle=":")
    if window:
        axes.axvline(window, color="C3", linestyle="--", label="window in use")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    return figure


def plot_gates(gates: Mapping[str, Any], labels: Sequence[str] = ()) -> Plot:
    """A heat map for each gate's values [time, units], with the units sorted by their mean. `labels` name the steps."""
    figure = Plot((13, 0.8 + 1.5 * len(gates)), layout="constrained")
    panels = figure.subplots(len(gates), sharex=True, squeeze=False)[:, 0]
    for axes, (name, values) in zip(panels, gates.items(), strict=True):
        values = np.asarray(values)
        low, high = {"tanh": (-1, 1), "relu": (0, None)}.get(name, (0, 1))
        image = axes.imshow(
            values[:, np.argsort(-values.mean(0))].T, aspect="auto", interpolation="nearest", vmin=low, vmax=high
        )
        axes.set(ylabel=literal(name), yticks=[])
        figure.colorbar(image, ax=axes, pad=0.01)
    shown = [literal(_VISIBLE.get(label, label)[:20]) for label in labels[: len(values)]]
    if shown:
        panels[-1].set_xticks(range(len(shown)), shown, fontsize=8, rotation=90 * any(len(text) > 2 for text in shown))
        panels[-1].tick_params(axis="x", length=0)
    else:
        panels[-1].set_xlabel("step")
    return figure
