"""Refusing to carry the state of a layer that reads backwards."""

from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from rnn_jax.errors import InputError
from rnn_jax.layers.bidirectional import BACKWARD_START
from rnn_jax.losses.calling import LossFunction, call_loss
from rnn_jax.trees import Tree
from rnn_jax.weights import as_model

_MAKE_SOMETHING_NEW = ("dot_general", "rnn_jax", "scan")  # their results no longer count as the state itself


def check_carried(loss: LossFunction, params: Tree, batch: Tree, state: Tree) -> None:
    """Follows the state through the traced loss function."""
    if state is not None:
        key = jax.random.key(0)
        traced = jax.make_jaxpr(lambda state: call_loss(loss, as_model(params), batch, state, key).value)(state)
        _follow(traced.jaxpr, [True] * len(jax.tree.leaves(state)))


def _follow(jaxpr: Jaxpr, inputs: list[bool]) -> list[bool]:
    """From which inputs hold the carried state, which outputs do."""
    holding = {var for var, holds in zip(jaxpr.invars[::-1], inputs[::-1], strict=False) if holds}

    def which(atoms: Sequence[Var | Literal]) -> list[bool]:
        return [isinstance(atom, Var) and atom in holding for atom in atoms]

    for eqn in jaxpr.eqns:
        if not any(given := which(eqn.invars)):
            continue
        if eqn.params.get("name") == BACKWARD_START:
            raise InputError(
                "the state that is carried from batch to batch starts a bidirectional layer's backward half. That half "
                "ends at step 0, so its state belongs to no later window: start it afresh"
            )
        inner = [_follow(body, given) for body in jaxprs_in_params(eqn.params) if len(body.invars) == len(given)]
        if eqn.primitive.name not in _MAKE_SOMETHING_NEW:
            results = inner[0] if inner else [True] * len(eqn.outvars)
            holding |= {var for var, holds in zip(eqn.outvars, results, strict=False) if holds}
    return which(jaxpr.outvars)
