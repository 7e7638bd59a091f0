"""Lets `diagnose` see the `unroll` and loss calls inside a user's own loss function.

Those functions ask for the watcher while they are traced. There is none unless a diagnosis is under way.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import jax
from jax import Array

from rnn_jax.trees import Tree


class Watcher(Protocol):
    @property
    def unrolled(self) -> Callable[..., tuple[Tree, Tree]]:
        """Stands in for `unroll`: `unrolled(layer, params, xs, options)`."""

    def scored(
        self, losses: Array, predictions: Array | None, targets: Array, mask: Array | None, classes: int | None
    ) -> Array:
        """Stand in for each target's loss: of `classes` labels, or of real-valued predictions."""


_current: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
watcher = _current.get
# JAX keeps the traces of jitted functions and loop bodies. One made under a watcher may serve no other, nor training.
_trace_key, _serial = jax.make_user_context(None), itertools.count()


@contextmanager
def watched_by(new: Watcher | None) -> Iterator[None]:
    token = _current.set(new)
    try:
        with _trace_key(None if new is None else next(_serial)):
            yield
    finally:
        _current.reset(token)
