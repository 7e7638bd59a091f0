"""The leaves of a model's pytree: weights, which are trained; buffers, which are other arrays; and settings."""

import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from rnn_jax.trees import Tree, is_array, is_inexact


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Setting:
    """A leaf that is no array, such as an activation function, as a part of the tree's structure."""

    value: object
    kind: type  # since 1 == 1.0 == True


def as_arrays(model: Tree) -> Tree:
    """The same tree with its settings hidden, so that JAX can trace it. `as_model` undoes this.

    A Python float is a weight, but within an Equinox module it is a setting, as it is for Equinox.
    """

    def hide(leaf: Tree) -> Tree:
        return leaf if is_array(leaf) else _Setting(leaf, type(leaf))

    def convert(node: Tree) -> Tree:
        return np.asarray(node, jnp.result_type(node)) if type(node) in (float, complex) else jax.tree.map(hide, node)

    variables = [id(v) for v in jax.tree.leaves(model, is_leaf=_is_variable) if _is_variable(v)]
    if len(set(variables)) < len(variables):
        raise ValueError(
            "the NNX model uses one variable in two places, and as a pytree it would become two: pass the state from "
            "nnx.split(model), and call nnx.merge in the loss function"
        )
    return jax.tree.map(convert, model, is_leaf=lambda node: _is_instance(node, "equinox", "Module"))


def as_model(params: Tree) -> Tree:
    """The tree as its owner made it."""
    return jax.tree.map(lambda v: v.value if _is_setting(v) else v, params, is_leaf=_is_setting)


def weights_of(params: Tree) -> Tree:
    """The tree with None for all that is not trained."""
    flags = iter(_trained(params))
    return jax.tree.map(lambda v: v if not _is_setting(v) and next(flags) else None, params, is_leaf=_is_setting)


def count_parameters(params: Tree) -> int:
    """The number of scalars that `train` would train.

    Args:
        params: any pytree.
    """
    return sum(leaf.size for leaf in jax.tree.leaves(weights_of(as_arrays(params))))


def buffers_of(params: Tree) -> list[jax.Array]:
    """Integers, random keys and running statistics."""
    return [v for v, trained in zip(jax.tree.leaves(params), _trained(params), strict=True) if not trained]


def joined(like: Tree, weights: Tree, buffers: list[jax.Array]) -> Tree:
    """A tree like `like`, from its two parts."""
    sources = {True: iter(jax.tree.leaves(weights)), False: iter(buffers)}
    return jax.tree.unflatten(jax.tree.structure(like), [next(sources[trained]) for trained in _trained(like)])


def _trained(params: Tree) -> list[bool]:
    """For each leaf. Flax marks its statistics: linen by their collection, and NNX by their class."""
    flags = []
    for path, node in jax.tree.leaves_with_path(params, is_leaf=_is_variable):
        statistic = jax.tree_util.DictKey("batch_stats") in path
        statistic |= _is_variable(node) and not _is_instance(node, "flax.nnx", "Param")
        flags += [is_inexact(v) and not statistic for v in jax.tree.leaves(node)]
    return flags


def _is_setting(node: object) -> bool:
    return isinstance(node, _Setting)


def _is_variable(node: object) -> bool:
    return _is_instance(node, "flax.nnx", "Variable")


def _is_instance(node: object, library: str, name: str) -> bool:
    """Without importing the library: if nobody has, there is no such object."""
    return isinstance(node, getattr(sys.modules.get(library), name, ()))
