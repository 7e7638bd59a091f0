"""Rounding the operands of a function's products."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from rnn_jax import jaxprs
from rnn_jax.trees import Tree

_PRODUCTS = ("dot_general", "conv_general_dilated")


def with_products_in(dtype: DTypeLike | None, function: Callable) -> Callable:
    """`function`, with the real operands of its matrix products cast to `dtype`. The sums keep their type."""
    if dtype is None:
        return function

    def apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        name = eqn.primitive.name
        if name in _PRODUCTS and jnp.issubdtype(result := jaxprs.aval_of(eqn.outvars[0]).dtype, jnp.floating):
            # JAX cannot transpose a convolution whose result has another type than its operands.
            given = dtype if name == "dot_general" else result
            operands = [jnp.asarray(v, dtype).astype(given) for v in operands]
            eqn = eqn.replace(params={**eqn.params, "preferred_element_type": result})
        return jaxprs.bind(eqn, operands)

    def rounded(*args: Tree) -> Tree:
        jaxpr, structure = jaxprs.traced(function, *args)
        return jax.tree.unflatten(structure, jaxprs.inlined(jaxpr, jax.tree.leaves(args), apply))

    return rounded
