"""Whether a script is still the one that made a run. Its code cannot be compared, so its results are.

The first steps are made again, which shows the initial weights. Each checkpoint also holds the results of one more step
from its state, which show the loss, the optimiser and the data as they were at that point.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from rnn_jax import backend, trees
from rnn_jax.diagnostics.history import History
from rnn_jax.training.step import TrainState, TrainStep
from rnn_jax.trees import Tree
from rnn_jax.weights import weights_of

REPLAYED_STEPS = 8
TOLERANCE = 1e-4
# A difference is let pass if a nudge of this share to the weights, like another machine's rounding, makes one near it.
NUDGE, ACCELERATOR_NUDGE, SPREAD = 1e-6, 2e-3, 20
CHAOS = 0.1  # once the nudge moves a figure by this share, rounding decides it and all later ones

Figures = dict[str, float]


def trial_step(step: TrainStep, state: TrainState, batch: Tree) -> dict[str, Tree]:
    """For a checkpoint to hold."""
    return {
        "on_cpu": backend.on_cpu(),
        "planned_steps": step.settings.steps,
        "figures": _one_more_step(step, state, batch),
    }


def difference_at_checkpoint(step: TrainStep, state: TrainState, batch: Tree, trial: dict[str, Tree]) -> str | None:
    extended = trial["planned_steps"] != step.settings.steps  # which may stretch the schedule
    then = {name: v for name, v in trial["figures"].items() if not (extended and "update" in name)}
    found = _difference(then, lambda start: _one_more_step(step, start, batch), state, trial["on_cpu"])
    return found and f"after step {int(state.step)}, {found}"


def difference_at_start(
    step: TrainStep, start: TrainState, batches: Sequence[Tree], history: History, trial: dict[str, Tree] | None
) -> str | None:
    columns = ("loss", "grad_norm")
    if step.schedule is None:  # the records do not tell its rate, which a validation may have cut
        batches = batches[: min(history.validation, default=len(batches))]
        if step.clips_selectively(start, batches[0]):  # records of format 1 then hold other norms and other updates
            batches, columns = batches[:1], ("loss",)  # type: ignore[assignment]
    recorded = {name: history[name][: len(batches)] for name in (*columns, "lr", "skipped")}
    count = int(np.cumprod(recorded["skipped"] == 0).sum())  # up to a step that failed, or whose record is lost

    def replayed(state: TrainState) -> Figures:
        figures: Figures = {}
        state = step.copy(state)
        for k, batch in enumerate(batches[:count]):
            if step.schedule is not None:  # the run may have been planned for another length
                scale = np.float32(recorded["lr"][k] / step.rate / step.schedule(k))
                state = state._replace(lr_scale=jax.device_put(scale, state.lr_scale.sharding))
            state, metrics = step(state, batch)
            figures |= {_label(name, k): step.read(metrics, k + 1, state.params)[name] for name in columns}
        return figures

    then = {_label(name, k): recorded[name][k] for k in range(count) for name in columns}
    return _difference(then, replayed, start, (trial or {}).get("on_cpu", True))


def _label(column: str, index: int) -> str:
    return f"step {index + 1}'s {column.replace('grad_norm', 'gradient norm')}"


def _one_more_step(step: TrainStep, state: TrainState, batch: Tree) -> Figures:
    new, metrics = step(step.copy(state), batch)
    record = step.read(metrics, 2, new.params)
    pairs = zip(*(jax.tree.leaves(jax.device_get(weights_of(s.params))) for s in (new, state)), strict=True)
    update = float(np.linalg.norm([np.linalg.norm(np.ravel(a - b).astype(np.complex128)) for a, b in pairs]))
    figures = {"the loss": record["loss"], "the gradient norm": record["grad_norm"], "the update's norm": update}
    return {} if record["skipped"] else figures


def _difference(then: Figures, measure: Callable[[TrainState], Figures], state: TrainState, on_cpu: bool) -> str | None:
    now = measure(state) if then else {}
    gaps = {name: abs(now.get(name, np.nan) - value) - TOLERANCE * abs(value) for name, value in then.items()}
    if all(gap <= 0 for gap in gaps.values()):
        return None
    rng, size = np.random.default_rng(0), NUDGE if on_cpu and backend.on_cpu() else ACCELERATOR_NUDGE

    def nudged(v: np.ndarray) -> np.ndarray:
        return (v * (1 + size * rng.normal(size=v.shape))).astype(v.dtype) if trees.is_inexact(v) else v

    nearby = measure(state._replace(params=jax.tree.map(nudged, jax.device_get(state.params))))
    for name, gap in gaps.items():
        moved = abs(nearby.get(name, np.nan) - now.get(name, np.nan))
        if moved > CHAOS * abs(now.get(name, np.nan)):
            break
        if not gap <= SPREAD * moved:
            return f"{name} was {then[name]:.6g} and is now {now.get(name, np.nan):.6g}"
    return None
