"""Layers that treat each step alone. They have the state `()`, and go into a `Stack` like any cell."""

import abc
from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax.bptt.protocols import Call, Result, Sequential
from rnn_jax.cells.arrays import Params, along_rows, take_rows
from rnn_jax.cells.protocols import Cell, Shaped
from rnn_jax.errors import require_range
from rnn_jax.initializers import Constant, Gaussian, Initializer
from rnn_jax.trees import keep, select


class Pointwise(Cell, Sequential):
    @abc.abstractmethod
    def __call__(self, params: Params, x: Array) -> Array:
        """The outputs [..., size].

        Args:
            params: its parameters, as from `init`.
            x: [..., features], or ids [...] for an embedding.
        """

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> tuple[()]:
        return ()

    def step(self, params: Params, state: tuple[()], x: Array) -> tuple[tuple[()], Array]:
        return (), self(params, x)

    def run_sequence(self, params: Params, xs: Array, call: Call) -> Result:
        mask = call.timeline.mask
        return Result((), keep(mask, self(params, keep(mask, xs))))


@dataclass(frozen=True)
class Embedding(Pointwise, Shaped):
    """A vector for each integer id. `init` takes the number of ids as its input size.

    Args:
        size: the width of a vector.
        table_init: draws the table [ids, size].
        padding_id: an id whose vector starts as zeros and gets no gradient.
    """

    size: int
    _: KW_ONLY
    table_init: Initializer = Gaussian(1.0)
    padding_id: int | None = None

    def __post_init__(self) -> None:
        require_range("the embedding's size", self.size, 1)

    def input_shape(self, input_size: int) -> tuple[int, ...]:
        return ()

    def init(self, key: Array, input_size: int) -> Params:
        require_range("padding_id", self.padding_id, 0, input_size)
        table = self.table_init(key, (input_size, self.size), jnp.result_type(float))
        return {"table": table if self.padding_id is None else jnp.asarray(table).at[self.padding_id].set(0)}

    def __call__(self, params: Params, x: Array) -> Array:
        rows = take_rows(self.checked_table(params, x), x)
        return rows if self.padding_id is None else select(x == self.padding_id, jax.lax.stop_gradient(rows), rows)

    def checked_table(self, params: Params, ids: Array) -> Array:
        """Internal. The table, if these are ids."""
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"an embedding takes integer ids, got {ids.dtype}")
        return jnp.asarray(params["table"])


@dataclass(frozen=True)
class Linear(Pointwise):
    """y = x W + b.

    Args:
        size: the width of y.
        weight_init: draws W [inputs, size]; by default uniformly within 1/sqrt(inputs) of 0.
        bias_init: draws b [size].
    """

    size: int
    _: KW_ONLY
    weight_init: Initializer = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    bias_init: Initializer = Constant(0.0)

    def __post_init__(self) -> None:
        require_range("the layer's size", self.size, 1)

    def init(self, key: Array, input_size: int) -> Params:
        weight_key, bias_key = jax.random.split(key)
        dtype = jnp.result_type(float)
        return {
            "w": self.weight_init(weight_key, (input_size, self.size), dtype),
            "b": self.bias_init(bias_key, (self.size,), dtype),
        }

    def __call__(self, params: Params, x: Array) -> Array:
        y = x @ params["w"]
        return y + along_rows(params["b"], y)
