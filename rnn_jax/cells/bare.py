"""A bare array may stand for a state of one field."""

from collections.abc import Callable

import jax

from rnn_jax.trees import Tree


def wrapped(state: Tree, like: Tree) -> Tree:
    """`state` with the structure of `like`, if it differs only by bare arrays. Otherwise it stays as it is."""
    given: Tree = jax.tree.structure(state)
    wanted = jax.tree.structure(like)
    if given == wanted:
        return state
    try:
        parts = given.flatten_up_to(like)
    except ValueError:
        return state
    fits = all(len(jax.tree.leaves(part)) == 1 for part in parts)
    return jax.tree.unflatten(wanted, jax.tree.leaves(state)) if fits else state


def in_form_of(given: Tree) -> Callable[[Tree], Tree]:
    """The way back, so that a state comes out as it went in and can be a scan's carry."""
    return lambda state: (
        state if given is None else jax.tree.unflatten(jax.tree.structure(given), jax.tree.leaves(state))
    )
