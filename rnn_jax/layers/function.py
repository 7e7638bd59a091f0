"""A plain function as a layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import jax
from jax import Array

from rnn_jax.bptt.protocols import Call, Layer, Result, Sequential
from rnn_jax.cells.protocols import Stepping
from rnn_jax.layers.pointwise import Pointwise
from rnn_jax.trees import Tree, is_array, keep


@dataclass(frozen=True)
class Function(Pointwise):
    """It is shown one step at a time, [*batch, features], so it cannot mix steps. Its parameters are `()`."""

    function: Callable[[Tree], Tree]

    def init(self, key: Array, input_size: int) -> tuple[()]:
        return ()

    def __call__(self, params: Tree, x: Tree) -> Tree:
        return self.function(x)

    def run_sequence(self, params: Tree, xs: Tree, call: Call) -> Result:
        mask = call.timeline.mask
        return Result((), keep(mask, jax.vmap(lambda x: self.function(x))(keep(mask, xs))))


def as_layer(member: Layer | Callable[[Tree], Tree]) -> Layer:
    """A function becomes a `Function`."""
    if isinstance(member, type):
        raise TypeError(f"a stack takes layers and functions, but {member.__name__} is a class: make one of it")
    if isinstance(member, Stepping | Sequential):
        return cast(Layer, member)
    if not callable(member):
        raise TypeError(f"a stack takes layers and functions, got {member!r}")
    if {"init", "parameters"} & set(dir(member)) or any(
        map(is_array, jax.tree.leaves(member))
    ):  # Flax, PyTorch, Equinox
        raise TypeError(
            f"this {type(member).__name__} has weights, which a stack would never train: call it on the stack's outputs"
        )
    return Function(member)
