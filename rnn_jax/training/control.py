"""Decisions that are taken from the history: cutting the rate, and stopping early.

They depend on nothing else, so a resumed run takes the same ones.
"""

from rnn_jax.diagnostics.history import History, finite_mean
from rnn_jax.training.settings import TrainSettings

CONTROL_INTERVAL = 100
MAX_CLIPPED_SHARE = 0.5


def reason_to_cut_rate(history: History, settings: TrainSettings) -> str | None:
    step = len(history)
    if settings.schedule == "plateau" and step in history.validation:
        stalled = history.evaluations_since_best
        if stalled and stalled % settings.plateau_patience == 0:
            return f"no new best in {stalled} evaluations"
    if settings.norm_control and step % CONTROL_INTERVAL == 0:
        norm, share = (finite_mean(history.last(name, CONTROL_INTERVAL)) for name in ("grad_norm", "clipped"))
        if share > MAX_CLIPPED_SHARE or (settings.clip_by == "norm" and norm > settings.clip):
            return f"mean gradient norm {norm:.3g}, {share:.0%} of steps clipped"
    return None


def should_stop(history: History, settings: TrainSettings) -> bool:
    return settings.patience is not None and history.evaluations_since_best >= settings.patience
