"""Loops of the form h' = a * h + b, with a and b free of the carries, and how they run in parallel over time.

Several carries may mix, entry by entry: h_i' = sum_j a_ij * h_j + b_i. A complex carry counts as its two parts. A mask
or a reset selects between two such maps, which gives another. The reverse of such a loop is one too.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnn_jax import trees
from rnn_jax.compiler.graph import CHEAP, PRODUCTS, REDUCTIONS, Node, ancestors, descendants
from rnn_jax.compiler.loop import Loop

OFFSET = -1

Form = dict[int, Array]  # a value as a sum: the factor of each real carry, by its place, and the OFFSET


class Affine(NamedTuple):
    """One step's map of the carries, or many steps' with time first. An absent a_ij is zero."""

    a: dict[tuple[int, int], Array]
    b: list[Array]


def runs_in_parallel(loop: Loop, asked: str) -> bool:
    """Only on request: `lax.associative_scan` does about twice the work, and on a CPU it was measured to lose."""
    return asked == "parallel" and is_linear(loop)


def is_linear(loop: Loop) -> bool:
    """Also, all else in the body must be fit to run for many steps at once."""
    carries = loop.inputs.carries
    if len({node.struct for node in carries}) != 1 or not trees.is_inexact(carries[0]):
        return False
    if any(node.varies and node.args and node.op not in _AT_ONCE for node in loop.nodes):
        return False
    recurrence = _recurrence(loop)

    def keeps_the_form(node: Node) -> bool:
        carried = [arg in recurrence for arg in node.args]
        match node.op:
            case "mul":
                return sum(carried) == 1
            case "div":
                return not carried[1]
            case "select_n":
                return node.args[0].dtype == bool and len(node.args) == 3
        return node.op == "input" or node.op in _OPERATIONS

    like = carries[0]
    dtypes = (like.dtype, jnp.finfo(like.dtype).dtype)
    return all(node.shape == like.shape and node.dtype in dtypes and keeps_the_form(node) for node in recurrence)


_AT_ONCE = CHEAP | PRODUCTS | REDUCTIONS | {"scatter-add"}


def _recurrence(loop: Loop) -> dict[Node, None]:
    """The nodes between the carries and their next values, arguments first."""
    nodes = ancestors(loop.results.carries)
    carried = descendants(loop.inputs.carries, nodes)
    return dict.fromkeys(node for node in nodes if node in carried)


def terms(loop: Loop) -> list[Node]:
    """What a and b are made of."""
    recurrence = _recurrence(loop)
    read = [*loop.results.carries, *(arg for node in recurrence for arg in node.args)]
    return list(dict.fromkeys(_unstretched(node)[0] for node in read if node not in recurrence))


def _unstretched(node: Node) -> tuple[Node, Callable[[Array], Array]]:
    """A factor that the rows share stays one row, which spares most of the work on a."""
    if node.op != "broadcast_in_dim":
        return node, lambda v: v
    sizes = dict(zip(node.params["broadcast_dimensions"], node.args[0].shape, strict=True))
    return node.args[0], lambda v: jnp.reshape(v, [sizes.get(axis, 1) for axis in range(len(node.shape))])


def one_step(loop: Loop, values: Sequence[Array]) -> Affine:
    """From the values of `terms(loop)` at that step."""
    known, carries = dict(zip(terms(loop), values, strict=True)), loop.inputs.carries
    like = carries[0]
    zero, one = (jnp.full((1,) * len(like.shape), value, jnp.finfo(like.dtype).dtype) for value in (0, 1))
    units = [one, 1j * one] if trees.is_complex(like) else [one]
    forms: dict[Node, Form] = {carry: dict(enumerate(units, k * len(units))) for k, carry in enumerate(carries)}

    def form_of(node: Node) -> Form:
        source, reshape = _unstretched(node)
        return forms[node] if node in forms else {OFFSET: reshape(known[source])}

    for node in _recurrence(loop):
        if node.args:
            args = [form_of(arg) for arg in node.args]
            # A factor or a condition acts on each part of the other arguments.
            whole = [arg not in forms and node.op in ("mul", "div") for arg in node.args]
            whole[0] |= node.op == "select_n"
            places = sorted({k for form, is_whole in zip(args, whole, strict=True) if not is_whole for k in form})
            forms[node] = {
                k: _OPERATIONS[node.op](*(f[OFFSET] if w else f.get(k, zero) for f, w in zip(args, whole, strict=True)))
                for k in places
            }

    parts = (jnp.real, jnp.imag)[: len(units)]
    rows = [jax.tree.map(part, form_of(node)) for node in loop.results.carries for part in parts]
    a = {(i, j): factor for i, row in enumerate(rows) for j, factor in row.items() if j != OFFSET}
    shape = jnp.broadcast_shapes(zero.shape, *(factor.shape for factor in a.values()))
    for k, i, j in itertools.product(range(len(rows)), repeat=3):  # the entries that many steps together can have
        if (i, k) in a and (k, j) in a:
            a.setdefault((i, j), zero)
    return Affine(
        {place: jnp.broadcast_to(factor, shape) for place, factor in a.items()},
        [jnp.broadcast_to(row.get(OFFSET, zero), like.shape) for row in rows],
    )


_OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "neg": jnp.negative,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "real": jnp.real,
    "imag": jnp.imag,
    "conj": jnp.conj,
    "complex": lambda re, im: lax.complex(*jnp.broadcast_arrays(re, im)),
    "select_n": lambda which, otherwise, chosen: jnp.where(which, chosen, otherwise),
}


def solve(steps: Affine, first: Sequence[Array], reverse: bool) -> tuple[list[Array], list[Array]]:
    """The carries that enter each step, and those that leave the loop."""
    is_complex = trees.is_complex(first[0])
    parts = [part for v in first for part in ((v.real, v.imag) if is_complex else (v,))]
    start = Affine({place: jnp.zeros_like(v[0]) for place, v in steps.a.items()}, parts)
    steps = jax.tree.map(lambda v, vs: jnp.concatenate([vs, v[None]] if reverse else [v[None], vs]), start, steps)
    carries = lax.associative_scan(_composed, steps, reverse).b
    carries = [lax.complex(*pair) for pair in itertools.batched(carries, 2, strict=True)] if is_complex else carries
    return [v[1:] if reverse else v[:-1] for v in carries], [v[0 if reverse else -1] for v in carries]


def _composed(earlier: Affine, later: Affine) -> Affine:
    """a2 (a1 h + b1) + b2 = (a2 a1) h + (a2 b1 + b2)"""
    a, b = trees.zeros_like(later.a), list(later.b)
    for (i, k), factor in later.a.items():
        b[i] += _times(factor, earlier.b[k])
        for j in (j for row, j in earlier.a if row == k):
            a[i, j] += _times(factor, earlier.a[k, j])
    return Affine(a, b)


def _times(factor: Array, v: Array) -> Array:
    """A reset's factor of 0 must drop even a NaN, and a product of factors that overflows must leave a 0 as it is."""
    return jnp.where((factor == 0) | ((v == 0) & ~jnp.isnan(factor)), 0, factor * v)
