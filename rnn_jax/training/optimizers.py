"""The optax chain: clipping, then the optimiser, then the schedule."""

import copy

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rnn_jax import trees
from rnn_jax.errors import InputError
from rnn_jax.jaxprs import used_inputs
from rnn_jax.training.settings import TrainSettings
from rnn_jax.trees import Tree

FINAL_LR_SHARE = 0.01  # where the cosine ends


def global_norm(gradients: Tree) -> Array:
    """One plain pass, and the careful `trees.norm` only when the squares left the floats' range."""

    def careful() -> Array:
        return trees.norm(jnp.concatenate([jnp.ravel(g) for g in jax.tree.leaves(gradients)]))  # quicker to compile

    plain = jnp.sqrt(sum(jnp.vdot(g, g).real for g in jax.tree.leaves(gradients)))
    return lax.cond(jnp.isfinite(plain) & (plain > 1e-12), lambda: plain, careful)


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformationExtraArgs:
    """Like optax's, which turns [3e20, 4e20] into zeros, but without the overflow.

    Its `update` takes `grad_norm=`, which saves computing that again.

    Args:
        max_norm: the largest L2 norm of all gradients together.
    """

    def update(
        updates: Tree, state: Tree, params: Tree = None, *, grad_norm: Array | None = None, **_: Tree
    ) -> tuple[Tree, Tree]:
        norm = global_norm(updates) if grad_norm is None else grad_norm
        # The factor max_norm / norm can be too small for a float; its square root cannot.
        root = jnp.where(norm > max_norm, max_norm**0.5 / jnp.sqrt(norm), 1)
        first, second = lax.optimization_barrier((root, root))
        return jax.tree.map(lambda g: (g * first).astype(g.dtype) * second.astype(g.dtype), updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)  # type: ignore[arg-type]


def _clip_by_value(limit: float) -> optax.GradientTransformation:
    """A complex entry keeps its phase."""
    return optax.stateless_with_tree_map(lambda g, _: jnp.where(jnp.abs(g) > limit, limit * jnp.sign(g), g))


def make_schedule(settings: TrainSettings) -> optax.Schedule:
    """The learning rate by update, before any cut by the plateau schedule or the norm control."""
    peak, warmup = settings.peak_lr, settings.warmup_steps
    if settings.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, max(1, settings.steps - warmup), FINAL_LR_SHARE)
    elif settings.schedule == "step":
        begin = max(0, settings.decay_after - warmup)
        decay = optax.exponential_decay(peak, settings.decay_every, settings.decay_factor, begin, staircase=True)
    else:
        decay = optax.constant_schedule(peak)
    if not warmup:
        return decay
    return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, warmup), decay], [warmup])


def make_optimizer(
    settings: TrainSettings, optimizer: optax.GradientTransformation | None = None
) -> optax.GradientTransformationExtraArgs:
    """An optax transformation: clipping, then the optimiser, then the schedule.

    Args:
        settings: which name all three.
        optimizer: one to use instead, which brings its own rate. The gradients of parameters that it freezes do not
            count in the clipping, and an `optax.MultiSteps` has its sum clipped.
    """
    parts: list[optax.GradientTransformation] = []
    if settings.clip:
        parts.append(
            clip_by_global_norm(settings.clip) if settings.clip_by == "norm" else _clip_by_value(settings.clip)
        )
    if optimizer is not None:
        # Stored runs have the given optimiser's state after the clipping's, which is empty.
        return optax.chain(optax.identity(), _clipping_into(optimizer, *parts)) if parts else optax.chain(optimizer)
    if settings.optimizer in ("adam", "adamw"):
        parts.append(optax.scale_by_adam(settings.beta1, settings.beta2))
    elif settings.optimizer != "sgd":
        parts.append(optax.trace(settings.beta1, nesterov=settings.optimizer == "nesterov"))
    if settings.decay:
        parts.append(
            optax.add_decayed_weights(settings.decay, lambda params: jax.tree.map(lambda p: p.ndim > 1, params))
        )
    return optax.chain(*parts, optax.scale_by_learning_rate(make_schedule(settings)))


def multi_steps(optimizer: optax.GradientTransformation) -> optax.MultiSteps | None:
    owner = getattr(optimizer.update, "__self__", None)
    return owner if isinstance(owner, optax.MultiSteps) else None


def trained_leaves(optimizer: optax.GradientTransformation, gradients: Tree, params: Tree, **extras: Tree) -> Tree:
    """For each gradient, whether any update depends on it."""
    inner = optax.with_extra_args_support(getattr(multi_steps(optimizer), "inner_opt", optimizer))

    def updates(gradients: Tree) -> Tree:
        return inner.update(gradients, inner.init(gradients if params is None else params), params, **extras)[0]

    used = used_inputs(updates, gradients)
    return used if any(jax.tree.leaves(used)) else jax.tree.map(lambda _: True, used)


def without_frozen(optimizer: optax.GradientTransformation, gradients: Tree, params: Tree, **extras: Tree) -> Tree:
    used = trained_leaves(optimizer, gradients, params, **extras)
    return jax.tree.map(lambda g, counts: g if counts else jnp.zeros_like(g), gradients, used)


def _clipping_into(
    optimizer: optax.GradientTransformation, clip: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """The optimiser with its own state, reading clipped gradients."""
    if (accumulating := copy.copy(multi_steps(optimizer))) is not None:
        accumulating._opt = _clipping_into(accumulating.inner_opt, clip)
        return optax.GradientTransformationExtraArgs(accumulating.init, accumulating.update)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Tree) -> Tree:
        state = inner.init(params)
        if any(map(_accumulates, jax.tree.leaves(state, is_leaf=_accumulates))):
            raise InputError(
                "the clipping cannot reach the sum of an optax.MultiSteps within another transformation: make "
                "MultiSteps the outermost one, or set clip=0"
            )
        return state

    def update(gradients: Tree, state: Tree, params: Tree = None, **extras: Tree) -> tuple[Tree, Tree]:
        clipped, _ = clip.update(without_frozen(inner, gradients, params, **extras), optax.EmptyState())
        return inner.update(clipped, state, params, **extras)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _accumulates(state: Tree) -> bool:
    return isinstance(state, optax.MultiStepsState)
