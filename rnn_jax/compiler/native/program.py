"""A loop as a program for one row: where its values come from, and what it adds up over rows and steps."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rnn_jax.compiler.graph import Graph, Node
from rnn_jax.compiler.native.rows import Expr, Row, Source
from rnn_jax.compiler.phases import Phase


@dataclass(eq=False)
class Given(Source):
    """An array that XLA hands over. What depends on constants alone, it computes first."""

    node: Node
    per_step: bool = False
    per_row: bool = False
    first: Given | None = None  # for a sequence that is read one step late, what stands before it


@dataclass(eq=False)
class Carry(Source):
    first: Given


class Matrix(NamedTuple):
    """A view of a constant, with strides in entries."""

    array: Given
    offset: int
    shape: tuple[int, int]
    strides: tuple[int, int]
    rounded: bool  # to bfloat16
    in_pairs: bool = False  # so is what it multiplies, and the processor takes two terms at once


@dataclass(eq=False)
class Product(Source):
    operand: Row
    matrix: Matrix
    phase: Phase


@dataclass(eq=False)
class Reduction(Source):
    op: str  # "add", "max" or "min"
    operand: Row


@dataclass(eq=False)
class Neighbours(Source):
    """A value that other rows of the same image read. A load's argument says how many rows ahead."""

    operand: Row


@dataclass(eq=False)
class Sum:
    """[height, right's width]: the sum of left^T right. An index stands for its one-hot row, and None for a 1."""

    left: Row | Expr | None
    right: Row
    height: int
    in_pairs: bool = False  # as for a `Matrix`


class Program(NamedTuple):
    carries: list[tuple[Carry, Row]]  # each with its next value
    outputs: list[Row]
    sums: dict[Node, tuple[list[Sum], Callable[[Array], Array]]]  # the function makes the node's of them, stacked
    pixels: int  # rows that must stay together


def matrices(
    graph: Graph, node: Node, groups: Sequence[int], rows: Sequence[int], given: Callable[[Node], Given]
) -> list[Matrix]:
    """One for each index of the `groups` axes; the axes that are left are the columns.

    Transposes and slices are left to the packing of the matrix, which has to copy it anyway.
    """
    columns = other_axes(node.shape, (*groups, *rows))
    sizes = [math.prod(node.shape[axis] for axis in axes) for axes in (groups, rows, columns)]
    base, offset, strides = _view(node)
    steps = [_merged_stride(node.shape, strides, axes) for axes in (groups, rows, columns)]
    if None in steps or 1 not in steps[1:]:
        base = graph.trace(lambda v: v.transpose(*groups, *rows, *columns).reshape(-1), node)
        offset, steps = 0, [sizes[1] * sizes[2], sizes[2], 1]
    group_step, row_step, column_step = (step or 0 for step in steps)
    shape, rounded = (sizes[1], sizes[2]), node.dtype == jnp.bfloat16
    return [
        Matrix(given(base), offset + k * group_step, shape, (row_step, column_step), rounded) for k in range(sizes[0])
    ]


def other_axes(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in axes]


def _view(node: Node) -> tuple[Node, int, list[int]]:
    if node.op == "convert_element_type" and (node.args[0].dtype, node.dtype) == (jnp.float32, jnp.bfloat16):
        return _view(node.args[0])
    if node.op == "transpose":
        base, offset, strides = _view(node.args[0])
        return base, offset, [strides[axis] for axis in node.params["permutation"]]
    if node.op == "slice" and not set(node.params["strides"] or ()) - {1}:
        base, offset, strides = _view(node.args[0])
        return base, offset + int(sum(map(math.prod, zip(node.params["start_indices"], strides, strict=True)))), strides
    return node, 0, [math.prod(node.shape[axis + 1 :]) for axis in range(len(node.shape))]


def _merged_stride(shape: Sequence[int], strides: Sequence[int], axes: Sequence[int]) -> int | None:
    """The stride of the axes taken as one, or None if they have none."""
    axes = [axis for axis in axes if shape[axis] > 1]
    if any(strides[a] != strides[b] * shape[b] for a, b in itertools.pairwise(axes)):
        return None
    return strides[axes[-1]] if axes else 1
