"""The gradient's way back through time, and the gates."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from rnn_jax.diagnostics.truncation import GOOD_COSINE, TruncationCost
from rnn_jax.report.figures import Plot, literal, new_plot

_VISIBLE = {" ": "·", "\n": "↵", "<eos>": "↵"}


def plot_gradient_by_lag(curves: Mapping[str, ArrayLike]) -> Plot:
    """A figure of the gradient's norm against the steps back from the loss, with one line for each curve.

    Args:
        curves: norms [lags] by name, such as the leaves of `gradient_by_lag(...).state`.
    """
    figure, axes = new_plot("steps back from the loss", "gradient norm")
    for name, curve in curves.items():
        curve = np.asarray(curve, np.float64)
        axes.plot(np.where(np.isfinite(curve) & (curve > 0), curve, np.nan), label=literal(name))
    if any(np.isfinite(np.asarray(line.get_ydata())).any() for line in axes.lines):
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, high / 30), max(high, 3 * low))  # a flat curve should look flat
    axes.legend(frameon=False, fontsize="small")
    return figure


def plot_truncation(cost: TruncationCost, window: int | None = None) -> Plot:
    """A figure of the truncated gradient's cosine and norm ratio against the full one, by window.

    Args:
        cost: the windows and both measures, as from `truncation_cost`.
        window: the window in use, which is marked.
    """
    figure, axes = new_plot("window", "against the full gradient")
    axes.plot(cost.windows, cost.cosine, "o-", label="cosine")
    axes.plot(cost.windows, cost.norm_ratio, "s-", label="norm ratio")
    axes.axhline(GOOD_COSINE, color="gray", linewidth=0.8, linestyle=":")
    if window:
        axes.axvline(window, color="C3", linestyle="--", label="window in use")
    axes.set_xlim(0.8, 1.25 * float(cost.windows[-1]))  # which NaN would leave open
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    return figure


def plot_gates(gates: Mapping[str, ArrayLike], labels: Sequence[str] = ()) -> Plot:
    """A figure with a heat map for each gate, whose units are sorted by their mean.

    Args:
        gates: values [time, units] by the gate's name.
        labels: a name for each step, such as its token.
    """
    length = np.shape(next(iter(gates.values())))[0]
    shown = [literal(_VISIBLE.get(label, label)[:20]) for label in labels[:length]]
    longest = max(map(len, shown), default=0)
    below = 0.5 if longest <= 2 else 0.2 + 0.075 * longest  # inches
    figure = Plot((13, 0.1 + below + 1.5 * len(gates)))
    figure.set_margins(0.4, below, 0.75, 0.1)
    panels = figure.subplots(len(gates), squeeze=False, gridspec_kw={"hspace": 0.12})[:, 0]
    for axes, (name, values) in zip(panels, gates.items(), strict=True):
        values = np.asarray(values)
        low, high = {"tanh": (-1, 1), "relu": (0, None)}.get(name, (0, 1))
        image = axes.imshow(
            values[:, np.argsort(-values.mean(0))].T, aspect="auto", interpolation="none", vmin=low, vmax=high
        )
        axes.set(ylabel=literal(name), yticks=[])
        figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.008, 1)), ticks=image.get_clim(), format="{x:.2g}")
        if shown or axes is not panels[-1]:
            axes.set_xticks([])
    style = {"fontsize": 8, "rotation": 90 * (longest > 2), "ha": "center", "va": "top" if longest > 2 else "baseline"}
    for step, text in enumerate(shown):  # far quicker than as many ticks
        panels[-1].text(
            step, -0.04 if longest > 2 else -0.12, text, transform=panels[-1].get_xaxis_transform(), **style
        )
    if not shown:
        panels[-1].set_xlabel("step")
    return figure
