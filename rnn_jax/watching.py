"""Lets `diagnose` see the `unroll` and loss calls inside a user's own loss function.

Those functions ask for the watcher while they are traced. There is none unless a diagnosis is under way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol


class Watcher(Protocol):
    def unrolled(self, layer: Any, params: Any, xs: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """Stand in for `unroll`."""

    def scored(self, predictions: Any, targets: Any, mask: Any, classes: int | None) -> None:
        """Note a loss: of `classes` labels, or of real-valued predictions."""


_current: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
watcher = _current.get


@contextmanager
def watched_by(new: Watcher | None) -> Iterator[None]:
    token = _current.set(new)
    try:
        yield
    finally:
        _current.reset(token)
