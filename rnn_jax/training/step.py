"""One update of the parameters."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from rnn_jax import trees
from rnn_jax.backend import compiled_by_content
from rnn_jax.diagnostics.parameters import Statistics, gradient_statistics
from rnn_jax.losses import Loss
from rnn_jax.losses.calling import SCALARS, LossFunction
from rnn_jax.training.accumulation import loss_and_gradient
from rnn_jax.training.carrying import check_carried
from rnn_jax.training.optimizers import (
    global_norm,
    make_optimizer,
    make_schedule,
    multi_steps,
    trained_leaves,
    without_frozen,
)
from rnn_jax.training.settings import TrainSettings
from rnn_jax.trees import Tree
from rnn_jax.weights import as_arrays, as_model, buffers_of, joined, weights_of


class TrainState(NamedTuple):
    params: Tree
    optimizer: Tree
    carried: Tree  # the recurrent state that the next batch starts from
    key: Array  # as raw key data
    step: Array  # batches seen, which is the place in the data
    updates: Array  # batches that were not skipped, which is the place in the schedule
    bad_streak: Array
    lr_scale: Array  # lowered by the plateau schedule and the norm control

    @property
    def model(self) -> Tree:
        """`params`, with any leaves that are not arrays, such as an Equinox model's activations, back in place."""
        return as_model(self.params)


class StepMetrics(NamedTuple):
    scalars: Array  # SCALARS, packed so that one transfer fetches them
    statistics: Array  # [parameter, Statistics]; zeros between the intervals
    reported: dict[str, Array]  # the loss's own metrics


class TrainStep:
    """`state, metrics = step(state, batch)`: jitted, with the old state's buffers donated.

    A step whose loss, gradient or result is not finite changes neither the parameters nor the optimiser, and restarts
    the carried state. After `max_bad_steps` of them in a row the state stays as it is.

    Args:
        loss: as for `train`.
        settings: the optimiser, its schedule and the clipping.
        state: the recurrent state to start from. It is then carried from batch to batch.
        optimizer: any optax transformation, in place of the one in the settings.
        batch_axes: each array's batch axis, for `accumulate`.
        sharding: where the results are placed.
    """

    def __init__(
        self,
        loss: LossFunction,
        settings: TrainSettings,
        *,
        state: Tree = None,
        optimizer: optax.GradientTransformation | None = None,
        batch_axes: Tree = None,
        sharding: jax.sharding.Sharding | None = None,
    ) -> None:
        self.loss, self.settings, self.batch_axes = loss, settings, batch_axes
        self.fresh, self._own_optimizer = jax.device_get(state), optimizer
        # The peak rate enters the step as data, so that a sweep over rates compiles once.
        self.rate, unit = float(settings.peak_lr if optimizer is None else 1), dataclasses.replace(settings, lr=1.0)
        self.optimizer = make_optimizer(unit, optimizer)
        self.schedule = make_schedule(unit) if optimizer is None else None
        self._jitted = compiled_by_content(self._step, donate_first=True, sharding=sharding)
        self._jitted_init = compiled_by_content(self._init, sharding=sharding)

    def init(self, params: Tree) -> TrainState:
        """The state of training before its first step.

        Args:
            params: any pytree. It is copied.
        """
        return self._jitted_init(as_arrays(params), np.uint32(self.settings.seed))

    def __call__(self, state: TrainState, batch: Tree) -> tuple[TrainState, StepMetrics]:
        """The state after one update, and metrics for `read`.

        Args:
            state: from `init` or the last call. Its buffers are used up.
            batch: for the loss.
        """
        return self.on_own_batch(state, trees.snapshot(batch))

    def on_own_batch(self, state: TrainState, batch: Tree) -> tuple[TrainState, StepMetrics]:
        """Internal. For a batch that nobody will refill."""
        return self._jitted(state, batch, self.rate)

    def copy(self, state: TrainState) -> TrainState:
        """A state that a step may use up, placed like the original.

        Args:
            state: from `init` or a call.
        """
        return jax.tree.map(lambda v: jax.device_put(v, state.step.sharding, may_alias=False), state)

    def clips_selectively(self, state: TrainState, batch: Tree) -> bool:
        """Internal. Whether the script's own optimiser freezes parameters or adds up steps."""
        weights = weights_of(state.params)
        extras = self._extras(state, batch, jax.random.key(0), jnp.zeros(()), weights)
        assert self._own_optimizer is not None
        used = trained_leaves(self._own_optimizer, weights, weights, **extras)
        return multi_steps(self._own_optimizer) is not None or not all(jax.tree.leaves(used))

    def read(self, metrics: StepMetrics, step: int, params: Tree) -> dict[str, Tree]:
        """A step's record, as plain values.

        Args:
            metrics: from the call.
            step: its number, counted from 1.
            params: the parameters, for their names.
        """
        record: dict[str, Tree] = {"step": step} | dict(zip(SCALARS, np.asarray(metrics.scalars).tolist(), strict=True))
        record |= {name: bool(record[name]) for name in ("clipped", "skipped")}
        if metrics.reported:
            record["metrics"] = {name: float(v) for name, v in metrics.reported.items()}
        if self._takes_statistics(step):
            names = [name for name, leaf in trees.named_leaves(weights_of(params)).items() if leaf.size]
            rows = zip(names, np.asarray(metrics.statistics).tolist(), strict=True)
            record["gradients"] = {name: dict(zip(Statistics._fields, row, strict=True)) for name, row in rows}
        return record

    def _extras(self, old: TrainState, batch: Tree, key: Array, value: Array, gradients: Tree) -> dict[str, Tree]:
        """What optax's line searches and schedules that follow the loss ask for."""

        def value_fn(weights: Tree) -> Array:
            params = joined(old.params, weights, buffers_of(old.params))
            parts = self.settings.accumulate  # XLA drops the gradient, which nothing reads
            return loss_and_gradient(self.loss, params, batch, old.carried, key, parts, self.batch_axes)[0].value

        return {"value": value, "grad": gradients, "value_fn": value_fn}

    def _takes_statistics(self, step: Array | int) -> Array | bool:
        return (step == 1) | (step % self.settings.stats_every == 0)

    def _init(self, params: Tree, seed: Array) -> TrainState:
        # The copy keeps the caller's parameters from being donated.
        params = jax.tree.map(lambda p: jnp.array(p, p.dtype), params)
        key = jax.random.key_data(jax.random.fold_in(jax.random.key(seed), 1))
        carried = trees.in_dtype_of(params, self.fresh)
        counters = [jnp.zeros((), jnp.int32)] * 3
        optimizer = self.optimizer.init(weights_of(params))
        return TrainState(params, optimizer, carried, key, *counters, jnp.ones((), jnp.float32))  # type: ignore[call-arg]

    def _step(self, old: TrainState, batch: Tree, rate: Array) -> tuple[TrainState, StepMetrics]:
        settings, weights = self.settings, weights_of(old.params)
        key = jax.random.fold_in(jax.random.wrap_key_data(old.key), old.step)
        check_carried(self.loss, old.params, batch, old.carried)
        result, gradients, buffers = loss_and_gradient(
            self.loss, old.params, batch, old.carried, key, settings.accumulate, self.batch_axes
        )
        if self._own_optimizer is not None:
            extras = self._extras(old, batch, key, result.value, gradients)
            gradients = without_frozen(self._own_optimizer, gradients, weights, **extras)
        norm, rate = global_norm(gradients), rate * old.lr_scale.astype(jnp.result_type(float))
        if self._own_optimizer is None:
            extras = {"grad_norm": norm}

        def update(params: Tree, optimizer: Tree) -> tuple[Tree, Tree, Array]:
            updates, new_optimizer = self.optimizer.update(gradients, optimizer, params, **extras)
            new = optax.apply_updates(params, jax.tree.map(lambda u: u * rate.astype(u.dtype), updates))
            if self.schedule is not None and settings.clip:  # a finite gradient then gives a bounded update
                return new, new_optimizer, jnp.array(True)
            # An optimiser may start with an infinite best loss.
            pairs = zip(*map(trees.inexact_leaves, (optimizer, new_optimizer)), strict=True)
            finite = trees.all_finite((new, [jnp.where(jnp.isfinite(before), v, 0) for before, v in pairs]))
            return trees.select(finite, new, params), trees.select(finite, new_optimizer, optimizer), finite

        halted = old.bad_streak >= settings.max_bad_steps
        sound = ~halted & trees.all_finite((result.value, norm, result.state))
        # A branch lets XLA update in place, where choosing between the old and the new needs both in memory.
        weights, optimizer, good = lax.cond(sound, update, lambda *same: (*same, sound), weights, old.optimizer)
        fresh = trees.in_dtype_of(old.params, self.fresh)
        carried = trees.select(good, result.state, fresh)
        new = old._replace(
            params=joined(old.params, weights, trees.select(good, buffers, buffers_of(old.params))),
            optimizer=optimizer,
            carried=carried,
            step=old.step + (~halted).astype(jnp.int32),
            updates=old.updates + good.astype(jnp.int32),
            bad_streak=jnp.where(good, 0, old.bad_streak + 1),
        )
        return new, self._metrics(old, result, gradients, norm, rate, good)

    def _metrics(
        self, old: TrainState, result: Loss, gradients: Tree, norm: Array, rate: Array, good: Array
    ) -> StepMetrics:
        def statistics() -> Array:
            return jnp.array(list(gradient_statistics(gradients).values()), jnp.float32)

        size = norm
        if self.settings.clip_by == "value":
            size = jnp.array([jnp.abs(g).max(initial=0) for g in jax.tree.leaves(gradients)]).max()
        lr = jnp.nan if self.schedule is None else self.schedule(old.updates) * rate
        clipped = size > (self.settings.clip or jnp.inf)
        scalars = jnp.stack([jnp.asarray(v, jnp.float32) for v in (result.value, norm, lr, clipped, ~good)])
        blank = functools.partial(jnp.zeros, jax.eval_shape(statistics).shape, jnp.float32)
        return StepMetrics(scalars, lax.cond(self._takes_statistics(old.step + 1), statistics, blank), result.metrics)
