"""How the loop and the diagnosis call a user's loss function."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp

from rnn_jax.losses.basic import Loss

# loss(params, batch) -> a number or a Loss. It is also given `state=` and `key=` if it has parameters of those names.
LossFunction: TypeAlias = Callable[..., Any]


def call_loss(loss: LossFunction, params: Any, batch: Any, state: Any, key: Any) -> Loss:
    wanted = inspect.signature(loss).parameters
    if state is not None and "state" not in wanted:
        raise TypeError("a state to carry was given, but the loss function has no parameter named `state`")
    result = loss(params, batch, **{name: v for name, v in (("state", state), ("key", key)) if name in wanted})
    if isinstance(result, tuple | list | dict) and not isinstance(result, Loss):
        raise TypeError(
            f"the loss function must return a number or rnn.Loss(value, state), got a {type(result).__name__}"
        )
    result = result if isinstance(result, Loss) else Loss(result)
    if jnp.shape(result.value) != ():
        raise TypeError(f"the loss must be a single number, got shape {jnp.shape(result.value)}")
    if state is not None and result.state is None:
        raise TypeError("a state to carry was given, so the loss function must return rnn.Loss(value, state)")
    return result._replace(state=None) if state is None else result
