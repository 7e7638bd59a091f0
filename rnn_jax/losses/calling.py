"""How the loop and the diagnosis call a user's loss function."""

import inspect
import numbers
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array

from rnn_jax.losses.basic import Loss
from rnn_jax.trees import Tree, is_array, is_complex

# loss(params, batch) -> a number or a Loss. It is also given `state=` and `key=` if it has parameters of those names.
type LossFunction = Callable[..., Array | Loss]

# What every step records. A metric needs another name.
SCALARS = ("loss", "grad_norm", "lr", "clipped", "skipped")


def call_loss(loss: LossFunction, params: Tree, batch: Tree, state: Tree, key: Array | None) -> Loss:
    wanted = inspect.signature(loss).parameters
    if state is not None and "state" not in wanted:
        raise TypeError("a state to carry was given, but the loss function has no parameter named `state`")
    result = loss(params, batch, **{name: v for name, v in (("state", state), ("key", key)) if name in wanted})
    if isinstance(result, tuple | list | dict) and not isinstance(result, Loss):
        raise TypeError(
            "the loss function must return a number or rnn.Loss(value, state, metrics={...}), got a "
            + type(result).__name__
        )
    result = result if isinstance(result, Loss) else Loss(result)
    if jnp.shape(result.value) != ():
        raise TypeError(f"the loss must be a single number, got shape {jnp.shape(result.value)}")
    if state is not None and result.state is None:
        raise TypeError("a state to carry was given, so the loss function must return rnn.Loss(value, state)")
    return result._replace(state=None if state is None else result.state, metrics=checked_metrics(result.metrics))


def checked_metrics(metrics: object) -> dict[str, Array]:
    """Each as one float."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(f'metrics must be a dict such as {{"accuracy": 0.9}}, got a {type(metrics).__name__}')
    for name, value in metrics.items():
        if not isinstance(name, str) or name in SCALARS:
            raise ValueError(f"a metric's name must be a string other than {', '.join(SCALARS)}, got {name!r}")
        if not isinstance(value, numbers.Real) and (getattr(value, "shape", None) != () or is_complex(value)):
            found = f"{value.dtype} of shape {value.shape}" if is_array(value) else f"a {type(value).__name__}"
            raise TypeError(f"the metric {name!r} must be a single real number, got {found}")
    return {name: jnp.asarray(value, float) for name, value in metrics.items()}
