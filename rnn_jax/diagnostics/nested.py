"""Calls inside a user's own `jit`, `vmap` or `scan`: the backward pass sends each to the host."""

import dataclasses
import functools
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.protocols import Runnable
from rnn_jax.diagnostics.calls import Scored, Unrolled
from rnn_jax.trees import Tree


class Mailbox:
    def __init__(self, is_open: bool = True) -> None:
        self.is_open = is_open
        self.calls: set[int] = set()  # the places of the `unroll` calls that were traced
        self._received: dict[int, list[Tree]] = defaultdict(list)

    def tap(self, place: int, results: Tree, note: Unrolled | Scored, live: Array) -> Tree:
        """`results`, unchanged. The receipt for the note is the gradient of `live`, so that XLA cannot drop it."""
        self.calls |= {place} if isinstance(note, Unrolled) else set()
        if not self.is_open:
            return results

        @jax.custom_vjp
        def tapped(results: Tree, live: Array, note: Unrolled | Scored) -> Tree:
            return results

        def backward(note: Unrolled | Scored, gradient: Tree) -> tuple[Tree, Array, None]:
            leaves, structure = jax.tree.flatten(jax.lax.stop_gradient(note.with_gradient(gradient)))
            receive = functools.partial(self._receive, place, structure, [jnp.ndim(v) for v in leaves])
            receipt = jax.pure_callback(
                receive, jax.ShapeDtypeStruct((), "float32"), *leaves, vmap_method="expand_dims"
            )
            return gradient, receipt.astype(live.dtype), None

        tapped.defvjp(lambda results, _, note: (results, note), backward)
        return tapped(results, live, jax.lax.stop_gradient(note))

    def _receive(self, place: int, structure: jax.tree_util.PyTreeDef, ranks: list[int], *arrays: Array) -> np.ndarray:
        """Each `vmap` has put an axis in front, of size 1 where an array is shared."""
        leaves = [np.array(v) for v in arrays]
        depth = leaves[0].ndim - ranks[0]
        mapped = np.broadcast_shapes(*(v.shape[:depth] for v in leaves))
        leaves = [np.broadcast_to(v, mapped + v.shape[depth:]) for v in leaves]
        # A scan's backward pass begins with its last turn.
        self._received[place][:0] = [structure.unflatten(v[index] for v in leaves) for index in np.ndindex(mapped)]
        return np.zeros(mapped, np.float32)

    def delivered(self) -> dict[int, list[Tree]]:
        return {place: _as_rows(notes) if place in self.calls else notes for place, notes in self._received.items()}


def _as_rows(calls: list[Unrolled]) -> list[Unrolled]:
    """Turns that share their parameters become the rows of one call. An ensemble's members stay apart."""
    if len(calls) == 1 or not has_rows(calls[0].layer):
        return calls
    groups = defaultdict(list)
    for call in calls:
        groups[trees.fingerprint(call.params)].append(call)
    return [_joined(group) for group in groups.values()]


def _joined(calls: list[Unrolled]) -> Unrolled:
    length, *batch = calls[0].leading

    def join(axis: int, parts: list[Tree]) -> Tree:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis) if batch else np.stack(leaves, axis), *parts)

    axes = {"state": 0, "restart": 0, "mask": 1, "reset": 1}
    return dataclasses.replace(
        calls[0],
        **{name: join(1, [getattr(call, name) for call in calls]) for name in ("xs", "ys", "dys")},
        arrays={name: join(axis, [call.arrays[name] for call in calls]) for name, axis in axes.items()},
        reads_state=np.bool(any(call.reads_state for call in calls)),
        leading=(length, len(calls) * (batch or [1])[0], *batch[1:]),
    )


def has_rows(layer: Runnable) -> bool:
    """Whether every part of the state is kept row by row, as a counter that all rows share is not."""

    def shapes(rows: int) -> list[jax.ShapeDtypeStruct]:
        return jax.tree.leaves(jax.eval_shape(lambda: layer.initial_state((rows,))))

    return all(a.shape[:1] == (2,) and b.shape[:1] == (3,) for a, b in zip(shapes(2), shapes(3), strict=True))
