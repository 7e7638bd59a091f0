"""Adam in each weight matrix's own axes: the one-sided form of SOAP (Vyas et al., 2024).

A recurrent layer's units are strongly correlated, which Adam's entry-by-entry scaling cannot undo. So a matrix's
gradient G is turned into the eigenbasis Q of the running mean of G G^T, on its shorter side, and Adam runs on Q^T G.
"""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rnn_jax.trees import Tree

REFRESH_INTERVAL = int(os.environ.get("RI", 40))  # steps between eigendecompositions, after a quicker start
GRAM_INTERVAL = int(os.environ.get("GI", 4))
GRAM_DECAY = 0.9
MAX_SHORT_SIDE, MAX_LONG_SIDE = 1024, 4096  # a larger matrix, such as a vocabulary's, gets plain Adam


class Axes(NamedTuple):
    gram: Array
    basis: Array


class SoapState(NamedTuple):
    adam: optax.ScaleByAdamState
    axes: list[Axes | None]


def _turned(p: Array) -> bool:
    return p.ndim == 2 and 1 < min(p.shape) <= MAX_SHORT_SIDE and max(p.shape) <= MAX_LONG_SIDE


def _left(g):
    return g.shape[0] <= g.shape[1] and not (os.environ.get("RO") and g.shape[0] == 66)


def _turn(rotation: Array, g: Array) -> Array:
    """Apply the rotation along the shorter side."""
    return lax.optimization_barrier(rotation) @ g if _left(g) else g @ rotation.T


def scale_by_soap(beta1: float, beta2: float) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(beta1, beta2)

    def init(params: Tree) -> SoapState:
        leaves = jax.tree.leaves(params)
        eyes = [jnp.eye(p.shape[0 if _left(p) else 1], dtype=p.dtype) if _turned(p) else None for p in leaves]
        return SoapState(adam.init(leaves), [None if eye is None else Axes(0 * eye, eye) for eye in eyes])

    def update(updates: Tree, state: SoapState, params: Tree = None) -> tuple[Tree, SoapState]:
        gradients, structure = jax.tree.flatten(updates)
        count = state.adam.count
        state = lax.cond(count % GRAM_INTERVAL == 0, _observe, lambda state, _: state, state, gradients)
        early = (count < REFRESH_INTERVAL) & (count & (count - 1) == 0) & (count % GRAM_INTERVAL == 0)
        state = lax.cond(early | (count % REFRESH_INTERVAL == 0), _refresh, lambda state: state, state)
        turned = [g if a is None else _turn(a.basis.T, g) for g, a in zip(gradients, state.axes, strict=True)]
        steps, moments = adam.update(turned, state.adam)
        steps = [s if a is None else _turn(a.basis, s) for s, a in zip(steps, state.axes, strict=True)]
        return structure.unflatten(steps), SoapState(moments, state.axes)

    return optax.GradientTransformation(init, update)


def _observe(state: SoapState, gradients: list[Array]) -> SoapState:
    def observe(axes: Axes, g: Array) -> Axes:
        gram = g @ g.T if _left(g) else g.T @ g
        return axes._replace(gram=GRAM_DECAY * axes.gram + (1 - GRAM_DECAY) * gram)

    return state._replace(axes=[a and observe(a, g) for a, g in zip(state.axes, gradients, strict=True)])


def _refresh(state: SoapState) -> SoapState:
    """The momentum turns with the basis. The second moment stays, as the eigenvalues keep their order."""
    axes, momenta = [], []
    for old, momentum in zip(state.axes, state.adam.mu, strict=True):
        new = old and old._replace(basis=jnp.linalg.eigh(old.gram)[1])
        axes.append(new)
        momenta.append(momentum if old is None else _turn(new.basis.T @ old.basis, momentum))
    return SoapState(state.adam._replace(mu=momenta), axes)
