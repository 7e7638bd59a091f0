"""What a cell is: three methods, and some that it may add. A class need not name these to count."""

from typing import Protocol, runtime_checkable

from jax import Array

from rnn_jax.trees import Tree


@runtime_checkable
class Stepping(Protocol):
    """What the engine needs of a cell."""

    def initial_state(self, batch_shape: tuple[int, ...], /) -> Tree:
        """The state before a sequence, each leaf [*batch, ...].

        Args:
            batch_shape: the shape `*batch`, which may be `()`.
        """

    def step(self, params: Tree, state: Tree, x: Tree, /) -> tuple[Tree, Tree]:
        """The next state and the output. With a further parameter `key=None`, it gets a fresh key at each step.

        Args:
            params: as from `init`.
            state: the state before the step.
            x: one step's input, [*batch, features].
        """


class Cell(Stepping, Protocol):
    """One step of mathematics, which holds no arrays. Any class with these methods is a cell."""

    def init(self, key: Array, input_size: int, /) -> Tree:
        """Fresh parameters.

        Args:
            key: a JAX random key.
            input_size: the width of the input.
        """


@runtime_checkable
class Shaped(Protocol):
    """A layer whose input, for one row, is not one feature axis."""

    def input_shape(self, input_size: int, /) -> tuple[int, ...]:
        """The shape of one row's input at one step. `()` means an integer id.

        Args:
            input_size: as given to `init`.
        """


@runtime_checkable
class Gated(Protocol):
    """A cell whose gates the diagnostics can read."""

    def gates(self, params: Tree, state: Tree, x: Tree, /) -> dict[str, Array]:
        """One step's gates by name, each [*batch, H].

        Args:
            params: as from `init`.
            state: the state before the step.
            x: the step's input, [*batch, features].
        """


@runtime_checkable
class Recurrent(Protocol):
    """A cell whose spectral radius the diagnostics can measure."""

    def recurrent_matrix(self, params: Tree, /) -> Array | None:
        """The square matrix [H, H] that takes the state to the next step's candidate.

        Args:
            params: as from `init`.
        """
