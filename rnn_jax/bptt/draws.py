"""A key for each step. What a step draws from it is drawn before the loop and enters as data, like dropout's masks.

So the loop holds no random bits and can be machine code, and the way back sees the same numbers.
"""

import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal, Var

from rnn_jax.cells.base import is_built_in
from rnn_jax.cells.protocols import Stepping
from rnn_jax.jaxprs import inlined, interpret, traced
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
    nested, structure = traced(function, key, *args)
    # `jax.random`'s samplers are jitted, and may take a rate that depends on the state along with the key.
    jaxpr, _ = traced(lambda *vs: inlined(nested, vs), *jax.tree.leaves((key, args)))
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
        return interpret(early, {key_var: key}, passed)

    def rest(draws: Sequence[Array], *args: Tree) -> Tree:
        values = [*jaxpr.consts, *draws, *jax.tree.leaves(args)]
        known = dict(zip([*jaxpr.constvars, *passed, *arg_vars], values, strict=True))
        return jax.tree.unflatten(structure, interpret(late, known, jaxpr.outvars))

    return draw, rest


def _variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
