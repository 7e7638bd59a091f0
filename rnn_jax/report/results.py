"""Forecasts and sweeps."""

from collections.abc import Sequence

import numpy as np

from rnn_jax.diagnostics.evidence import Forecast
from rnn_jax.report.figures import Plot, literal, new_plot
from rnn_jax.training.sweep import Sweep

SHOWN_ROWS, SHOWN_TARGETS = 400, 8


def plot_sweep(sweep: Sweep) -> Plot:
    """A figure with a row for each setting of a sweep: each seed's loss, and their median.

    Args:
        sweep: the results of a sweep.
    """
    figure, axes = new_plot("loss: each seed, and the median", "", (6.4, 1.2 + 0.35 * len(sweep.rows)))
    labels = []
    for place, row in enumerate(sweep.rows):
        axes.plot(row.finite, [place] * len(row.finite), "o", color="C0", alpha=0.5)
        axes.plot([row.median], [place], "|", color="C3", markersize=16, markeredgewidth=2)
        diverged = len(row.losses) - len(row.finite)
        labels.append(literal(row.label) + f" ({diverged} diverged)" * bool(diverged))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure


def plot_forecast(forecast: Forecast, names: Sequence[str], band: np.ndarray | None = None) -> Plot:
    """A figure of the last rows' nearest and furthest forecasts beside the truth, with a panel for each target.

    It shows up to 400 rows and 8 targets.

    Args:
        forecast: what was predicted and what came, as arrays [horizon, consecutive starts, targets].
        names: the targets' names.
        band: the ends of an 80% interval, [2, horizon, consecutive starts, targets]. It is drawn around the furthest.
    """
    horizon, starts, _ = forecast.truth.shape
    figure = Plot((10, 0.6 + 2.2 * len(names[:SHOWN_TARGETS])), layout="constrained")
    panels = figure.subplots(len(names[:SHOWN_TARGETS]), sharex=True, squeeze=False)[:, 0]
    shown = np.arange(max(0, starts - SHOWN_ROWS), starts)
    for column, axes in enumerate(panels):
        truth = np.append(forecast.truth[0, shown, column], forecast.truth[1:, -1, column])
        axes.plot(shown[0] + np.arange(len(truth)), truth, color="black", linewidth=1, label="truth")
        for ahead in sorted({0, horizon - 1}):
            axes.plot(
                shown + ahead,
                forecast.predicted[ahead, shown, column],
                linewidth=1.2,
                label=f"forecast {ahead + 1} ahead",
            )
        if band is not None:
            ends, colour = band[:, -1, shown, column], axes.lines[-1].get_color()
            axes.fill_between(
                shown + horizon - 1, *ends, color=colour, alpha=0.2, linewidth=0, label="its 80% interval"
            )
        axes.set_ylabel(literal(names[column][:40]))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
    panels[-1].set_xlabel("row of the scored part")
    return figure
