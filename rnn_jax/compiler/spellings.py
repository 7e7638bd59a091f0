"""Primitives said with simpler ones, so that the rest of the compiler has fewer to know."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ParamDict

if TYPE_CHECKING:
    from rnn_jax.compiler.graph import Node


def simpler(
    name: str, params: ParamDict, args: Sequence[Node], shape: tuple[int, ...], known: Callable
) -> Callable | None:
    """A function of the same arguments that gives a list of the results, or None if the primitive stays.

    `shape` is the first result's. `known(arguments)` gives their values, or None if one depends on an input.
    """
    match name:
        case "add_any":
            return lambda a, b: [lax.add(a, b)]
        case "polynomial" if len(args) > 2:
            return lambda x, *terms: [functools.reduce(lambda total, a: lax.fmuladd(total, x, a), terms[::-1])]
        case "split":
            spans = list(itertools.pairwise(itertools.accumulate(map(int, params["sizes"]), initial=0)))
            return lambda v: [lax.slice_in_dim(v, *span, axis=params["axis"]) for span in spans]
        case "unstack":
            return lambda v: [lax.index_in_dim(v, k, params["axis"], False) for k in range(v.shape[params["axis"]])]
        case "concatenate" if any(v.size for v in args) and not all(v.size for v in args):
            return lambda *vs: [lax.concatenate([v for v in vs if v.size], params["dimension"])]
        case "pad" if not args[0].size:
            return lambda v, fill: [jnp.broadcast_to(fill, shape)]
        case "dynamic_slice" if (starts := known(args[1:])) is not None:  # as in v[..., -1]
            return functools.partial(_slice, _spans(starts, shape, args[0].shape))
        case "dynamic_update_slice" if args[0].scalar == 0 and (starts := known(args[2:])) is not None:
            return functools.partial(_pad, _spans(starts, args[1].shape, args[0].shape))
        case "dynamic_slice" if not args[0].varies and shape == (1, *args[0].shape[1:]):  # table[id], without a batch
            return _take_row
        case "dynamic_update_slice" if args[0].scalar == 0 and args[1].shape == (1, *shape[1:]):
            return _add_row
    return None


def _take_row(table: Array, index: Array, *_: Array) -> list[Array]:
    numbers = lax.GatherDimensionNumbers(tuple(range(table.ndim - 1)), (0,), (0,))
    return [lax.gather(table, index[None], numbers, (1, *table.shape[1:]), mode="clip")[None]]


def _add_row(zeros: Array, row: Array, index: Array, *_: Array) -> list[Array]:
    numbers = lax.ScatterDimensionNumbers(tuple(range(zeros.ndim - 1)), (0,), (0,))
    return [lax.scatter_add(zeros, index[None], row.squeeze(0), numbers, mode="clip")]


def _spans(starts: Sequence[Array], sizes: Sequence[int], shape: Sequence[int]) -> list[tuple[int, int]]:
    """A window that would reach outside is moved in."""
    firsts = [min(max(int(start), 0), whole - size) for start, size, whole in zip(starts, sizes, shape, strict=True)]
    return [(first, first + size) for first, size in zip(firsts, sizes, strict=True)]


def _slice(spans: list[tuple[int, int]], v: Array, *_: Array) -> list[Array]:
    return [lax.slice(v, [start for start, _ in spans], [stop for _, stop in spans])]


def _pad(spans: list[tuple[int, int]], zeros: Array, v: Array, *_: Array) -> list[Array]:
    widths = [(start, size - stop, 0) for (start, stop), size in zip(spans, zeros.shape, strict=True)]
    return [lax.pad(v, jnp.zeros((), v.dtype), widths)]
