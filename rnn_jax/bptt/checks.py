"""Checks of `unroll`'s arguments. A wrong shape is an error that gives both shapes, never a broadcast."""

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax.bptt.options import UnrollOptions
from rnn_jax.bptt.protocols import Runnable, Sequential, input_shape
from rnn_jax.cells.base import is_built_in
from rnn_jax.cells.protocols import Stepping
from rnn_jax.trees import Tree, is_inexact


def check_layer(layer: object) -> None:
    if isinstance(layer, type) or not isinstance(layer, Stepping | Sequential):
        raise TypeError(f"expected a cell such as rnn.LSTM(64), with init, initial_state and step, got {layer!r}")


def check_flags(name: str, flags: Array) -> None:
    """They are not cast for the caller: lengths, or a discount that is 0 at an episode's end, would pass for flags."""
    if flags.dtype != bool:
        hint = "done.astype(bool)" if name == "reset" else "mask.astype(bool); for lengths, see rnn.length_mask"
        raise TypeError(f"{name} must have dtype bool, got {flags.dtype}. For flags of 0s and 1s, pass {hint}")


def leading_shape(layer: Runnable, xs: Tree, options: UnrollOptions) -> tuple[int, ...]:
    """`(time, *batch)`, from the flags, else the state, else the inputs; all of them must agree with it."""
    inputs = jax.tree.leaves(xs)
    if not inputs or any(x.ndim == 0 for x in inputs):
        raise ValueError(f"xs must hold arrays of shape [time, *batch, features], got {_shapes(xs)}")
    given = {"mask": options.get("mask"), "reset": options.get("reset")}
    flags = {name: jnp.asarray(v) for name, v in given.items() if v is not None}
    state = options.get("restart") if options.get("state") is None else options["state"]
    for name, v in flags.items():
        check_flags(name, v)
        if v.ndim == 0 or any(other.shape != v.shape for other in flags.values()):
            raise ValueError(f"mask and reset must have the shape [time, *batch], got {_shapes(flags)}")
    if flags:
        name, v = next(iter(flags.items()))
        leading, source = v.shape, f"{name} has shape {v.shape}"
    elif (batch_shape := _batch_of_state(layer, state)) is not None:
        leading, source = (len(inputs[0]), *batch_shape), f"the state has shape {_shapes(state)}"
    else:
        feature_axes = len(input_shape(layer, 1))
        leading = min((x.shape[: max(1, x.ndim - feature_axes)] if is_inexact(x) else x.shape for x in inputs), key=len)
        source = f"one of its arrays starts with {leading}"
    if any(x.shape[: len(leading)] != leading for x in inputs):
        raise ValueError(f"xs has shape {_shapes(xs)} but {source}; the layout is [time, *batch, features]")
    return leading


def check_integers(cell: Stepping, params: Tree, xs: Tree, batch_shape: tuple[int, ...]) -> None:
    """Integers [time, batch, n] may be n features, or ids with two batch axes. Call this if nothing else tells."""
    inputs = jax.tree.leaves(xs)
    if len(batch_shape) < 2 or any(map(is_inexact, inputs)):
        return
    if cell.input_size(params) == batch_shape[-1] if is_built_in(cell) else input_shape(cell, 1):
        raise ValueError(
            f"xs is {inputs[0].dtype} of shape {_shapes(xs)}, which may be {batch_shape[-1]} features or ids with the "
            f"batch shape {batch_shape}. For features pass xs.astype(float); for ids pass state=, from "
            f"initial_state({batch_shape})"
        )


def check_state(name: str, state: Tree, expected: Tree, xs: Tree) -> None:
    if _shapes(state) != _shapes(expected):
        raise ValueError(
            f"{name} has shape {_shapes(state)}, but for xs of shape {_shapes(xs)} this layer needs {_shapes(expected)}"
        )


def _batch_of_state(layer: Runnable, state: Tree) -> tuple[int, ...] | None:
    """The axes that `state` has in front of an unbatched state's."""
    if state is None:
        return None
    unbatched = jax.tree.leaves(jax.eval_shape(lambda: layer.initial_state(())))
    pairs = zip(jax.tree.leaves(state), unbatched, strict=False)  # check_state reports a wrong structure
    return max((v.shape[: max(0, v.ndim - bare.ndim)] for v, bare in pairs), key=len, default=None)


def _shapes(tree: Tree) -> str:
    return str(jax.tree.map(jnp.shape, tree))
