"""Jaxprs read into one graph, in which equal computations are one node."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.core import Atom, ParamDict, ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive
from jax.typing import ArrayLike

from rnn_jax.compiler.spellings import simpler
from rnn_jax.jaxprs import aval_of, content, traced
from rnn_jax.trees import Tree

type Shaped = jax.Array | jax.ShapeDtypeStruct | ShapedArray | Node

# What each kind of primitive costs decides where it runs and whether its result is saved.
FUNCTIONS = frozenset((
    "exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos", "tan", "asin",
    "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "pow", "sqrt", "rsqrt", "cbrt",
))  # fmt: skip
POINTWISE = FUNCTIONS | {
    "add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "square", "one_minus_square",
    "integer_pow", "floor", "ceil", "round", "is_finite", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not",
    "select_n", "convert_element_type", "real", "imag", "conj", "complex", "fmuladd", "bitcast",
    "shift_right_arithmetic",
}  # fmt: skip
LAYOUT = frozenset((
    "slice", "reshape", "squeeze", "transpose", "rev", "broadcast_in_dim", "tile", "concatenate", "stack", "pad",
))  # fmt: skip
REDUCTIONS = frozenset(("reduce_sum", "reduce_max", "reduce_min"))
PRODUCTS = frozenset(("dot_general", "conv_general_dilated", "gather"))  # a gather is a product with one-hot rows
CHEAP = POINTWISE | LAYOUT | {"result"}

SEVERAL = np.dtype(object)

_CALLS = frozenset(("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"))
_IDENTITIES = frozenset(("stop_gradient", "copy", "name"))


@dataclass(eq=False, repr=False)
class Node:
    """One array. `op` is a primitive's name, "input", "literal", or "result" for one of a primitive's several."""

    op: str
    shape: tuple[int, ...]
    dtype: np.dtype  # SEVERAL for a primitive whose value is a list of results
    varies: bool  # from step to step
    args: tuple[Node, ...] = ()
    params: ParamDict = field(default_factory=dict)
    primitive: Primitive | None = None

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def scalar(self) -> np.number | np.bool | None:
        """The value of every entry, if the node is a constant of one value; otherwise None."""
        if self.op == "broadcast_in_dim":
            return self.args[0].scalar
        if self.op == "convert_element_type" and (value := self.args[0].scalar) is not None:
            return np.asarray(value).astype(self.dtype).flat[0]
        value = self.params["value"] if self.op == "literal" else None
        return value.flat[0] if isinstance(value, np.ndarray) and not value.shape else None

    def compute(self, *values: Tree) -> Tree:
        if self.op == "literal":
            return self.params["value"]
        if self.primitive is None:
            return values[0][self.params["index"]]
        return self.primitive.bind(*values, **self.primitive.get_bind_params(self.params))


def new_input(like: Shaped, varies: bool) -> Node:
    return Node("input", tuple(like.shape), like.dtype, varies)


class Graph:
    """Makes nodes, and hands back the one that it has for a computation that it has seen."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Node] = {}

    def trace(self, function: Callable, *args: Tree) -> Tree:
        """Apply a JAX function to pytrees of nodes."""
        jaxpr, structure = traced(function, *jax.tree.map(lambda node: node.struct, args))
        return jax.tree.unflatten(structure, self._read(jaxpr, jax.tree.leaves(args)))

    def rebuild(
        self, roots: Tree, replace: Callable[[Node, Node], Node], given: dict[Node, Node] | None = None
    ) -> Tree:
        """Copy the pytree `roots` from the inputs up. `replace(old, copy)` says what stands for each node."""
        new = dict(given or {})
        for node in ancestors(jax.tree.leaves(roots), new):
            args = tuple(new[arg] for arg in node.args)
            copy = node if args == node.args else self._node(node.op, node, args, node.params, node.primitive)
            new[node] = replace(node, copy)
        return jax.tree.map(new.__getitem__, roots)

    def _node(
        self, op: str, like: Shaped | None, args: Sequence[Node], params: ParamDict, primitive: Primitive | None
    ) -> Node:
        key = (op, *args, content(params))
        if key not in self._known:
            shape, dtype = ((), SEVERAL) if like is None else (tuple(like.shape), like.dtype)
            self._known[key] = Node(op, shape, dtype, any(arg.varies for arg in args), tuple(args), params, primitive)
        return self._known[key]

    def _literal(self, value: ArrayLike, aval: ShapedArray) -> Node:
        value = value if isinstance(value, jax.Array) else np.array(value, aval.dtype)
        return self._node("literal", aval, (), {"value": value}, None)

    def _read(self, jaxpr: Jaxpr, inputs: Sequence[Node]) -> list[Node]:
        consts = zip(jaxpr.constvars, jaxpr.consts, strict=True)
        nodes = {var: self._literal(value, aval_of(var)) for var, value in consts}
        nodes.update(zip(jaxpr.invars, inputs, strict=True))

        def node_of(atom: Atom) -> Node:
            return self._literal(atom.val, aval_of(atom)) if isinstance(atom, Literal) else nodes[atom]

        for eqn in jaxpr.eqns:
            nodes.update(zip(eqn.outvars, self._apply(eqn, [node_of(atom) for atom in eqn.invars]), strict=True))
        return [node_of(atom) for atom in jaxpr.outvars]

    def _apply(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        name, params, avals = eqn.primitive.name, dict(eqn.params), [aval_of(var) for var in eqn.outvars]
        if name in _CALLS:
            return self._read(params.get("jaxpr") or params["call_jaxpr"], args)
        if name in _IDENTITIES or (name == "convert_element_type" and args[0].dtype == avals[0].dtype):
            return args
        if name == "reshard" and not avals[0].sharding.mesh.explicit_axes:  # JAX adds these under any mesh
            return args
        if (function := simpler(name, params, args, avals[0].shape, _known)) is not None:
            return self.trace(function, *args)
        if name == "bitcast_convert_type" and {str(args[0].dtype), str(avals[0].dtype)} == {"float32", "int32"}:
            name = "bitcast"  # others may change the shape
        if not eqn.primitive.multiple_results:
            return [self._node(name, avals[0], args, params, eqn.primitive)]
        whole = self._node(name, None, args, params, eqn.primitive)
        return [self._node("result", aval, [whole], {"index": k}, None) for k, aval in enumerate(avals)]


def _known(nodes: Sequence[Node]) -> list[ArrayLike] | None:
    if any(node.op == "input" for node in ancestors(nodes)):
        return None
    with jax.core.eval_context():
        return evaluate(nodes, {})


def ancestors(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The roots and what they are computed from, arguments first, short of the nodes in `stop`."""
    order: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            order[node] = None
        elif node not in order and node not in stop:
            pending += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(order)


def frontier(roots: Sequence[Node], stop: Container[Node]) -> list[Node]:
    """The nodes in `stop` that computing the roots would read."""
    read = [*roots, *(arg for node in ancestors(roots, stop) for arg in node.args)]
    return list(dict.fromkeys(node for node in read if node in stop))


def descendants(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The sources, and those of `nodes`, which come arguments first, that depend on one."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def evaluate(roots: Sequence[Node], known: Mapping[Node, Tree], compute: Callable = Node.compute) -> list[Tree]:
    """The roots' values, from those that are known."""
    values = dict(known)
    for node in ancestors(roots, values):
        values[node] = compute(node, *(values[arg] for arg in node.args))
    return [values[root] for root in roots]
