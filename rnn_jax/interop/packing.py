"""Other libraries' weights, once in our gate order, as a cell and its parameters."""

import warnings
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from rnn_jax.cells.arrays import Params
from rnn_jax.cells.base import BuiltInCell
from rnn_jax.cells.gru import GRU


def pack(
    cell: BuiltInCell, w_x: ArrayLike, w_h: ArrayLike, b_x: ArrayLike | None = None, b_h: ArrayLike | None = None
) -> Params:
    """From matrices [inputs, gates * H] and up to two biases. A GRU's update gate must be the one that keeps h."""
    params = {"w_x": np.array(w_x), "w_h": np.array(w_h)}
    size = cell.hidden_size
    if cell.bias:
        b_x, b_h = (np.zeros_like(params["w_x"][0]) if b is None else np.array(b) for b in (b_x, b_h))
        if isinstance(cell, GRU) and cell.reset_after:  # the reset gate scales this part, so it cannot be merged
            params["b_hn"] = b_h[2 * size :].copy()
            b_h[2 * size :] = 0
        params["b"] = b_x + b_h
    if isinstance(cell, GRU) and not cell.reset_after:
        for value in params.values():
            value[..., size : 2 * size] *= -1  # the textbook's z takes the new value: sigmoid(-a) = 1 - sigmoid(a)
        params["w_h"], params["w_hn"] = np.split(params["w_h"], [2 * size], axis=-1)
    return {name: jnp.asarray(value) for name, value in params.items()}


def warn_of_layout(library: str) -> None:
    """Call it from the function that the user called."""
    warnings.warn(
        f"the {library} layer takes the batch first (batch_first), but rnn_jax takes [time, batch, features]: pass "
        "xs.swapaxes(0, 1), and swap the outputs back",
        stacklevel=3,
    )


def refuse(library: str, reasons: Mapping[str, object]) -> None:
    """Raise if any of the reasons holds."""
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise ValueError(f"this {library} layer cannot be reproduced: it {' and '.join(found)}")
