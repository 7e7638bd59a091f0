"""What the engine asks of layers that take whole sequences, and what it hands to them."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax.bptt.options import Method
from rnn_jax.cells.protocols import Cell, Shaped, Stepping
from rnn_jax.trees import Tree


class Timeline(NamedTuple):
    """Flags for each step; None where none is set."""

    mask: Array | None = None  # [time, *batch]: the step counts
    reset: Array | None = None  # [time, *batch]: the state restarts before the step
    cut: Array | None = None  # [time]: the state enters the step through stop_gradient

    def reversed(self) -> Timeline:
        """The same borders read from the end: the one before step t + 1 is now met before step t."""

        def borders(flags: Array) -> Array:
            return jnp.concatenate([jnp.zeros_like(flags[:1]), flags[:0:-1]])

        return Timeline(None if self.mask is None else self.mask[::-1], *jax.tree.map(borders, (self.reset, self.cut)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Call:
    """All that one layer needs for one sequence, besides its parameters and inputs."""

    state: Tree
    restart: Tree  # like the state; None without resets
    probe: Tree  # like the state, each leaf [time, *batch], or None: its "gradient" is the norm of the state's
    timeline: Timeline
    key: Array | None
    batch_shape: tuple[int, ...] = field(metadata={"static": True})
    method: Method = field(metadata={"static": True})
    batch_is_guessed: bool = field(default=False, metadata={"static": True})  # from the inputs alone

    def part(self, index: int) -> Call:
        """The call for one member of a layer whose state is a tuple."""
        state, restart, probe = (None if v is None else v[index] for v in (self.state, self.restart, self.probe))
        key = None if self.key is None else jax.random.fold_in(self.key, index)
        return dataclasses.replace(self, state=state, restart=restart, probe=probe, key=key)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Record:
    """What one cell saw. The sequences are in the order in which it read them."""

    params: Tree
    xs: Tree
    entering: Tree  # the state that each step read
    states: Tree  # the state after each step
    timeline: Timeline
    cell: Stepping = field(metadata={"static": True})
    batch_shape: tuple[int, ...] = field(metadata={"static": True})
    backward: bool = field(default=False, metadata={"static": True})

    def in_forward_order(self, sequence: Tree) -> Tree:
        return jax.tree.map(lambda v: v[::-1], sequence) if self.backward else sequence


def is_record(node: object) -> bool:
    return isinstance(node, Record)


class Result(NamedTuple):
    state: Tree
    ys: Tree
    records: Tree = ()  # nested like the state, a Record for each cell, when `Method.record` is set


@runtime_checkable
class Sequential(Protocol):
    """What works on whole sequences, and passes its cells to `run_layer`."""

    def initial_state(self, batch_shape: tuple[int, ...], /) -> Tree: ...

    def run_sequence(self, params: Tree, xs: Tree, call: Call, /) -> Result:
        """Internal. The engine calls it in place of a loop over `step`."""


type Runnable = Stepping | Sequential
type Layer = Cell  # it may also be `Sequential`, and the engine then hands it whole sequences


def input_shape(layer: Runnable, input_size: int) -> tuple[int, ...]:
    """The shape of one row's input at one step. No axes means an integer id."""
    return layer.input_shape(input_size) if isinstance(layer, Shaped) else (input_size,)
