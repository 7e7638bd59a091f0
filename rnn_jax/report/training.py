"""The curves of a run."""

import numpy as np
from matplotlib.axes import Axes

from rnn_jax.diagnostics.history import History, finite_mean
from rnn_jax.report.figures import Plot, new_plot

MAX_POINTS = 500


def _draw(axes: Axes, values: np.ndarray, label: str) -> None:
    """A long run is drawn as means of blocks, inside the band of their extremes, so that no spike is lost."""
    if not len(values):
        return
    blocks = np.array_split(np.where(np.isfinite(values), values, np.nan), min(len(values), MAX_POINTS))
    steps = np.cumsum([len(block) for block in blocks])
    (line,) = axes.plot(steps, [finite_mean(block) for block in blocks], linewidth=1.2, label=label)
    low, high = ([reduce(block) for block in blocks] for reduce in (np.fmin.reduce, np.fmax.reduce))
    axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.25, linewidth=0)


def _log_if_wide(axes: Axes, values: np.ndarray) -> None:
    values = values[np.isfinite(values)]
    if values.size and 0 < 30 * values.min() < values.max():
        axes.set_yscale("log")


def plot_loss(history: History) -> Plot:
    """A figure of the training and validation loss by step, with a mark at each step that was not finite.

    Args:
        history: the record of a training run.
    """
    figure, axes = new_plot("step", "loss")
    _draw(axes, history["loss"], "training")
    if history.validation:
        axes.plot(list(history.validation), list(history.validation.values()), "o-", markersize=4, label="validation")
    if (skipped := np.flatnonzero(history["skipped"])[:MAX_POINTS] + 1).size:
        axes.plot(
            skipped, [0.97] * len(skipped), "x", color="C3", transform=axes.get_xaxis_transform(), label="not finite"
        )
    _log_if_wide(axes, history["loss"])
    axes.legend(frameon=False)
    return figure


def plot_metric(history: History, name: str) -> Plot:
    """A figure of a metric by step.

    Args:
        history: the record of a training run.
        name: a metric that the loss reported, that `validate` returned, or both.
    """
    if name not in (known := metric_names(history)):
        raise ValueError(f"the history has no metric {name!r}; it has {known}")
    figure, axes = new_plot("step", name)
    if name in history.metrics:
        _draw(axes, history[name], "training")
    if values := history.validation_metrics.get(name):
        axes.plot(*zip(*sorted(values.items()), strict=True), "o-", color="C1", markersize=4, label="validation")
    axes.legend(frameon=False)
    return figure


def metric_names(history: History) -> list[str]:
    return sorted({*history.metrics, *history.validation_metrics})


def plot_gradient_norm(history: History, clip: float | None = None) -> Plot:
    """A figure of the gradient's norm before clipping, by step.

    Args:
        history: the record of a training run.
        clip: the clipping threshold, which is drawn with the share of the steps that were clipped.
    """
    figure, axes = new_plot("step", "gradient norm")
    _draw(axes, history["grad_norm"], "before clipping")
    if clip:
        axes.axhline(
            clip, color="C3", linestyle="--", label=f"clip threshold ({history['clipped'].mean():.0%} clipped)"
        )
    _log_if_wide(axes, np.append(history["grad_norm"], clip or np.nan))
    axes.legend(frameon=False)
    return figure


def plot_learning_rate(history: History) -> Plot:
    """A figure of the learning rate by step.

    Args:
        history: the record of a training run.
    """
    figure, axes = new_plot("step", "learning rate")
    _draw(axes, history["lr"], "learning rate")
    axes.set_ylim(bottom=0)
    return figure
