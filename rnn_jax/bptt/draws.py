"""A key for each step. What a step draws from it is drawn before the loop and enters as data, like dropout's masks.

So the loop holds no random bits and can be machine code, and the way back sees the same numbers.
"""

import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from rnn_jax.cells.base import is_built_in
from rnn_jax.cells.protocols import Stepping
from rnn_jax.trees import Tree


def takes_keys(cell: Stepping) -> bool:
    """Whether its step names `key`, and may use it."""
    if is_built_in(cell):
        return cell.is_noisy
    key = inspect.signature(cell.step).parameters.get("key")
    if key is not None and key.default is key.empty:
        raise TypeError(f"{type(cell).__name__}.step must also run without a key, as in evaluation: write key=None")
    return key is not None


def step_keys(key: Array, length: int) -> tuple[Array, Array]:
    """One for each step, and another for the cell's dropout."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(length)), jax.random.fold_in(key, 2**31 - 1)


def separate_draws(function: Callable, key: Tree, *args: Tree) -> tuple[Callable, Callable]:
    """`draw` and `rest`, such that `rest(draw(key), *args)` is `function(key, *args)`.

    `draw` gives a list of arrays, and does all the work that depends on nothing but the key.
    """
    nested, shapes = jax.make_jaxpr(function, return_shape=True)(key, *args)
    closed = jax.make_jaxpr(lambda *vs: _inlined(nested, vs))(*jax.tree.leaves((key, args)))
    jaxpr = closed.jaxpr
    (key_var, *arg_vars), drawn, bound = jaxpr.invars, {jaxpr.invars[0]}, {*jaxpr.invars[1:], *jaxpr.constvars}
    early, late = [], []
    for eqn in jaxpr.eqns:
        if eqn.effects or not bound.isdisjoint(_variables(eqn.invars)):
            bound.update(eqn.outvars)
        else:
            early.append(eqn)
            if not drawn.isdisjoint(_variables(eqn.invars)):
                drawn.update(eqn.outvars)
                continue
        late.append(eqn)  # a constant serves both
    read = _variables([*(atom for eqn in late for atom in eqn.invars), *jaxpr.outvars])
    passed = [var for var in dict.fromkeys(read) if var in drawn]

    def draw(key: Array) -> list[Array]:
        return _evaluate(early, {key_var: key}, passed)

    def rest(draws: Sequence[Array], *args: Tree) -> Tree:
        values = [*closed.consts, *draws, *jax.tree.leaves(args)]
        known = dict(zip([*jaxpr.constvars, *passed, *arg_vars], values, strict=True))
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(late, known, jaxpr.outvars))

    return draw, rest


def _variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _inlined(closed: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    """`jax.random`'s samplers are jitted, and may take a rate that depends on the state along with the key."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))
    return _evaluate(jaxpr.eqns, known, jaxpr.outvars)


def _evaluate(eqns: Sequence[JaxprEqn], values: dict[Var, Array], results: Sequence[Var | Literal]) -> list[Array]:
    def read(atom: Var | Literal) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in eqns:
        operands, primitive = [read(atom) for atom in eqn.invars], eqn.primitive
        if primitive.name == "jit":
            found = _inlined(eqn.params["jaxpr"], operands)
        else:
            found = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
            found = found if primitive.multiple_results else [found]
        values.update(zip(eqn.outvars, found, strict=True))
    return [read(atom) for atom in results]
