"""Products with the rows of a small table E, which are cheaper on the table than on the rows that were looked up.

forward:  E[ids] W = (E W)[ids]
reverse:  E[ids]^T d = E^T S  and  add_rows(ids, d W^T) = S W^T,  where S = add_rows(ids, d)
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from rnn_jax.compiler.graph import Graph, Node
from rnn_jax.compiler.loop import Loop
from rnn_jax.compiler.rewrites import weight_axes


def worth_folding(table_shape: tuple[int, ...], lookups: int) -> bool:
    """The table must have fewer rows than are looked up, and few enough that E W stays in the cache."""
    return len(table_shape) == 2 and table_shape[0] <= min(lookups / 2, 3 * table_shape[1])


def folding_products(graph: Graph, length: int) -> Callable[[Node, Node], Node]:
    """The forward rule, for `Graph.rebuild`."""

    def replace(_: Node, node: Node) -> Node:
        axes = weight_axes(node)
        if axes is None or axes[:2] != (0, len(node.shape) - 1) or not _is_lookup(rows := _exact(node.args[0]), length):
            return node

        def folded(table: Array, ids: Array, matrix: Array) -> Array:
            numbers = {"dimension_numbers": (((1,), (axes[2],)), ((), ()))}
            table = lax.dot_general_p.bind(table.astype(node.args[0].dtype), matrix, **node.params | numbers)
            return lax.gather_p.bind(table, ids, **rows.params | {"slice_sizes": (1, table.shape[1])})

        return graph.trace(folded, *rows.args, node.args[1])

    return replace


def folding_weight_gradients(graph: Graph, length: int) -> Callable[[Node, Node], Node]:
    """E[ids]^T d = E^T S, for the terms of a sum over time."""

    def replace(_: Node, node: Node) -> Node:
        if node.op != "dot_general" or len(node.shape) != 2 or node.params["dimension_numbers"][1][0]:
            return node
        left, right = map(_summed_rows, node.args, node.params["dimension_numbers"][0], strict=True)
        if left is None or right is None or left.shape[:-1] != right.shape[:-1]:
            return node
        if any(_is_lookup(part, length) for part in _parts(left)):
            return in_parts(node, left, right)
        if any(_is_lookup(part, length) for part in _parts(right)):
            return graph.trace(jnp.transpose, in_parts(node, right, left))
        return node

    def in_parts(product: Node, x: Node, d: Node) -> Node:
        """[a, b]^T d has a^T d above b^T d."""
        rows, like = tuple(range(len(d.shape) - 1)), product.params

        def plain(v: Array, d: Array) -> Array:
            v, d = (u.astype(product.args[0].dtype) for u in (v, d))
            return lax.dot_general_p.bind(v, d, **like | {"dimension_numbers": ((rows, rows), ((), ()))})

        def folded(mode: lax.GatherScatterMode, table: Array, ids: Array, d: Array) -> Array:
            sums = _add_rows(len(table), mode, ids, d.astype(product.dtype))
            return lax.dot_general(table.astype(product.dtype), sums, (((0,), (0,)), ((), ())), like["precision"])

        blocks = [
            graph.trace(functools.partial(folded, part.params["mode"]), *part.args, d)
            if _is_lookup(part, length)
            else graph.trace(plain, part, d)
            for part in _parts(x)
        ]
        return graph.trace(jnp.concatenate, blocks)

    return replace


def fold_table_gradients(loop: Loop) -> Loop:
    """add_rows(ids, d W^T) = S W^T"""

    def replace(_: Node, node: Node) -> Node:
        if node.op != "scatter-add" or node.args[0].scalar != 0:
            return node
        ids, product = node.args[1:]
        axes = weight_axes(product)
        if (
            axes is None
            or axes[:2] != (0, len(product.shape) - 1)
            or product.shape != (*ids.shape[:-1], node.shape[-1])
        ):
            return node
        if node.params["dimension_numbers"] != _by_rows(ids.shape) or not _pays(node.shape, ids, loop.length):
            return node

        def folded(ids: Array, d: Array, matrix: Array) -> Array:
            sums = _add_rows(node.shape[0], node.params["mode"], ids, d.astype(node.dtype))
            numbers = (((1,), (axes[2],)), ((), ()))
            return lax.dot_general(sums, matrix.astype(node.dtype), numbers, product.params["precision"])

        return loop.graph.trace(folded, ids, _exact(product.args[0]), product.args[1])

    return dataclasses.replace(loop, results=loop.results._replace(sums=loop.graph.rebuild(loop.results.sums, replace)))


def _exact(node: Node) -> Node:
    """The value before `product_dtype` rounded it."""
    rounds = node.op == "convert_element_type" and all(
        jnp.issubdtype(v.dtype, jnp.floating) for v in (node, *node.args)
    )
    return node.args[0] if rounds else node


def _summed_rows(factor: Node, axes: Sequence[int]) -> Node | None:
    """The array [*batch, n] behind a factor, if its product adds up all its rows."""
    node = _exact(factor)
    if node.op == "transpose" and tuple(node.params["permutation"]) == (1, 0) and tuple(axes) == (1,):
        node = _exact(node.args[0])
    elif tuple(axes) != tuple(range(len(node.shape) - 1)):
        return None
    if node.op == "reshape" and node.args[0].shape[-1:] == node.shape[-1:] and node.params["dimensions"] is None:
        node = node.args[0]
    return node if node.varies else None


def _parts(node: Node) -> Sequence[Node]:
    side_by_side = node.op == "concatenate" and node.params["dimension"] == len(node.shape) - 1
    return node.args if side_by_side and all(part.varies for part in node.args) else [node]


def _is_lookup(node: Node, length: int) -> bool:
    if node.op != "gather" or node.args[0].varies or not node.varies:
        return False
    (table, ids), fill = node.args, node.params["fill_value"]
    whole_rows = node.params["dimension_numbers"] == lax.GatherDimensionNumbers((len(ids.shape) - 1,), (0,), (0,))
    whole_rows &= node.shape == (*ids.shape[:-1], table.shape[-1])
    return (
        whole_rows and (fill is None or not abs(fill) > 0) and _pays(table.shape, ids, length)
    )  # 0 W = 0, NaN W = NaN


def _pays(table_shape: tuple[int, ...], ids: Node, length: int) -> bool:
    return worth_folding(table_shape, length * math.prod(ids.shape))


def _by_rows(ids_shape: tuple[int, ...]) -> lax.ScatterDimensionNumbers:
    return lax.ScatterDimensionNumbers((len(ids_shape) - 1,), (0,), (0,))


def _add_rows(count: int, mode: lax.GatherScatterMode, ids: Array, rows: Array) -> Array:
    return lax.scatter_add(jnp.zeros((count, rows.shape[-1]), rows.dtype), ids, rows, _by_rows(ids.shape), mode=mode)
