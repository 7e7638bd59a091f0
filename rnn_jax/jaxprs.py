"""Running a traced program one equation at a time, and recognising one by what it computes."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax import Array
from jax.core import Atom, ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters import partial_eval
from jax.tree_util import PyTreeDef

from rnn_jax import trees
from rnn_jax.trees import Tree

type Apply = Callable[[JaxprEqn, list[Array]], list[Array]]

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def traced(function: Callable, *args: Tree) -> tuple[Jaxpr, PyTreeDef]:
    """The function's jaxpr, traced afresh, and the structure of its results."""
    jaxpr, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    return jaxpr, jax.tree.structure(shapes)


def aval_of(atom: Atom) -> ShapedArray:
    """JAX declares only the base class, which has no shape."""
    return cast(ShapedArray, atom.aval)


def bind(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def inlined(jaxpr: Jaxpr, args: Sequence[Array], apply: Apply = bind) -> list[Array]:
    """`interpret` for a whole jaxpr."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))
    return interpret(jaxpr.eqns, known, jaxpr.outvars, apply)


def interpret(
    eqns: Iterable[JaxprEqn], values: dict[Var, Array], results: Sequence[Atom], apply: Apply = bind
) -> list[Array]:
    """Add each equation's results to `values`, and read `results`. `apply` also gets those within a `jit`."""

    def read(atom: Atom) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in eqns:
        operands = [read(atom) for atom in eqn.invars]
        found = inlined(eqn.params["jaxpr"], operands, apply) if eqn.primitive.name == "jit" else apply(eqn, operands)
        values.update(zip(eqn.outvars, found, strict=True))
    return [read(atom) for atom in results]


class _Same:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def content(value: object, derivatives: int = 0) -> object:
    """A hashable that is equal for two jaxprs, or their parameters, only if they compute the same.

    Custom derivative rules are Python functions, so they are traced and compared too, to the order of `derivatives`.
    """
    if value is None or isinstance(value, int | str):
        return type(value), value
    if isinstance(value, tuple | list):
        return type(value), *(content(v, derivatives) for v in value)
    if isinstance(value, Mapping):
        return tuple((name, content(v, derivatives)) for name, v in value.items())
    if isinstance(value, Jaxpr):
        return _of_jaxpr(value, derivatives), content(list(value.consts))
    if isinstance(value, Array):
        return _Same(value)
    if isinstance(value, float | complex | np.generic) or (hasattr(value, "__array__") and hasattr(value, "ndim")):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("rnn_jax.") and _compares(value):
        return type(value), *(content(getattr(value, f.name), derivatives) for f in dataclasses.fields(value))
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return value


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """At every depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def used_inputs(function: Callable, first: Tree, *others: Tree) -> Tree:
    """For each leaf of the first argument, whether the function's results depend on it."""
    leaves, structure = jax.tree.flatten(first)
    jaxpr, _ = traced(function, first, *others)
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return jax.tree.unflatten(structure, used[len(used) - len(jax.tree.leaves((first, others))) :][: len(leaves)])


def _compares(value: object) -> bool:
    return type(value).__eq__ is not object.__eq__


def _of_jaxpr(jaxpr: Jaxpr, derivatives: int) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    places: dict[Var, Hashable] = {var: k for k, var in enumerate(inputs)}

    def name(atom: Atom) -> Hashable:
        return (atom.aval, content(atom.val)) if isinstance(atom, Literal) else places[atom]

    parts: list[object] = [var.aval for var in inputs]
    for eqn in jaxpr.eqns:
        custom = eqn.primitive.name in _CUSTOM_DERIVATIVES
        params = (eqn.params["call_jaxpr"], derivatives and _derivative(eqn)) if custom else eqn.params
        parts.append((eqn.primitive, content(params, max(0, derivatives - custom)), *map(name, eqn.invars)))
        places.update({var: (len(parts), k) for k, var in enumerate(eqn.outvars)})
    return *parts, *map(name, jaxpr.outvars)


def _derivative(eqn: JaxprEqn) -> object:
    def pulled_back(*args: Array) -> list[Array]:
        fixed, params = eqn.params["num_consts"], eqn.primitive.get_bind_params(eqn.params)
        results, pull_back = jax.vjp(
            lambda *rest: trees.inexact_leaves(eqn.primitive.bind(*args[:fixed], *rest, **params)), *args[fixed:]
        )
        return trees.inexact_leaves(pull_back(results))

    try:
        return jax.make_jaxpr(pulled_back)(*trees.structs([v.aval for v in eqn.invars]))
    except Exception:  # a rule that the program may never use; it then matches no other
        return object()
