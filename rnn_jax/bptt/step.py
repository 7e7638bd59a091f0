"""A cell's step as a traced program, and its way back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr
from jax.typing import DTypeLike

from rnn_jax import trees
from rnn_jax.bptt.draws import separate_draws
from rnn_jax.bptt.sequence import Noise
from rnn_jax.cells.arrays import take_rows, take_rows_backward
from rnn_jax.cells.base import RECURRENT_MASK, BuiltInCell, is_built_in
from rnn_jax.cells.protocols import Stepping
from rnn_jax.compiler.derivatives import partial_vjp
from rnn_jax.compiler.precision import with_products_in
from rnn_jax.jaxprs import equations
from rnn_jax.trees import Tree

Params = tuple[
    list[Array], Tree
]  # the arrays that the step closes over, and (any table that x indexes, the parameters)


@dataclass(frozen=True)
class Step:
    """Traced once, so that a later change to the cell cannot reach a derivative that is taken later."""

    jaxpr: Jaxpr
    results: jax.tree_util.PyTreeDef  # the structure of (state, y)
    built_in: BuiltInCell | None  # the cell, if it has a hand-written backward step
    product_dtype: DTypeLike | None
    precision: str | None  # JAX's default for products, as it was

    @classmethod
    def trace(
        cls, cell: Stepping, product_dtype: DTypeLike | None, params: Tree, mask: Tree, state: Tree, x: Tree, key: Tree
    ) -> tuple[Step, list[Array], Callable]:
        """Also returns the arrays that the step closes over, and the function from a step's key to its draws."""

        def whole(key: Array | None, params: Tree, mask: Array | None, state: Tree, x: Tree) -> Tree:
            table, own = params
            return cell.step(_with_mask(own, mask), state, _input(table, x), **({} if key is None else {"key": key}))

        draw, rest = (lambda _: None, whole) if key is None else separate_draws(whole, key, params, mask, state, x)

        def step(params: Tree, noise: Noise, state: Tree, x: Tree) -> Tree:
            return rest(noise.draws, params, noise.mask, state, x)

        noise = Noise(mask, None if key is None else jax.eval_shape(draw, key))
        closed, result = jax.make_jaxpr(step, return_shape=True)(params, noise, state, x)
        _check_result(cell, state, result)
        if mask is not None:
            _check_mask_is_used(cell, closed.jaxpr, len(jax.tree.leaves(params)))
        precision = jax.config.values["jax_default_matmul_precision"]
        built_in = cell if is_built_in(cell) else None
        traced = cls(closed.jaxpr, jax.tree.structure(tuple(result)), built_in, product_dtype, precision)
        return traced, [jnp.asarray(v) for v in closed.consts], draw

    def __call__(self, params: Params, noise: Noise, state: Tree, x: Tree) -> tuple[Tree, Tree]:
        return with_products_in(self.product_dtype, self._exact)(params, noise, state, x)

    def mapped(self, params: Params, noise: Noise, state: Tree, x: Tree) -> Step:
        """For rows that have another axis in front."""
        function = jax.vmap(self._exact, (None, 0, 0, 0))
        closed = jax.make_jaxpr(function)(*trees.structs((params, noise, state, x)))
        jaxpr = closed.jaxpr.replace(
            constvars=closed.jaxpr.invars[: len(params[0])], invars=closed.jaxpr.invars[len(params[0]) :]
        )
        return Step(jaxpr, self.results, self.built_in, self.product_dtype, self.precision)

    @property
    def obstacle(self) -> str | None:
        """What keeps the compiler from reordering, repeating or dropping its operations."""
        if self.jaxpr.effects or any(_names_an_axis(eqn.params) for eqn in equations(self.jaxpr)):
            return "the step has side effects, or communicates along a named axis"
        return None

    def there_and_back(
        self,
        moving: Sequence[bool],
        inputs: tuple[Params, Noise, Tree, Tree],
        settle: Callable,
        d_after: Tree,
        dy: Tree,
    ) -> tuple[tuple[Tree, Tree], tuple[Params, Noise, Tree, Tree]]:
        """The step's results, and the gradients of its `inputs`, with a leaf for each of theirs.

        `moving` says which leaves need a gradient; the others get a zero that nothing reads. `settle` gives the state
        that the loop goes on with, from the step's own.
        """

        def by_hand(cell: BuiltInCell) -> Tree:
            (_, (table, params)), noise, state, x = inputs
            new, y = self._exact(*inputs)
            params, d = _with_mask(params, noise.mask), cell.gradient_after(d_after, dy)
            with jax.default_matmul_precision(self.precision):
                d_params, d_state, dx = cell.backward(params, state, _input(table, x), settle(new), d)
            d_table, dx = (None, dx) if table is None or dx is None else (take_rows_backward(table, x, dx), None)
            (captured, (_, unused)), d_noise, _, no_dx = trees.zeros_like(inputs)
            return (new, y), ((captured, (d_table, unused | d_params)), d_noise, d_state, no_dx if dx is None else dx)

        def by_vjp() -> Tree:
            leaves, structure = jax.tree.flatten(inputs)
            results, pull_back = partial_vjp(
                lambda *vs: jax.tree.leaves(self._exact(*jax.tree.unflatten(structure, vs))), leaves, moving
            )
            cotangents = zip(jax.tree.leaves((d_after, dy)), results, strict=True)
            found = iter(pull_back(d for d, v in cotangents if trees.is_inexact(v)))
            dense = [next(found) if moves else jnp.zeros(v.shape) for v, moves in zip(leaves, moving, strict=True)]
            return self.results.unflatten(results), jax.tree.unflatten(structure, dense)

        return with_products_in(
            self.product_dtype, functools.partial(by_hand, self.built_in) if self.built_in else by_vjp
        )()

    def _exact(self, params: Params, noise: Noise, state: Tree, x: Tree) -> tuple[Tree, Tree]:
        results = jax.core.eval_jaxpr(self.jaxpr, params[0], *jax.tree.leaves((params[1], noise, state, x)))
        return self.results.unflatten(map(jnp.asarray, results))


def _input(table: Array | None, x: Tree) -> Tree:
    return x if table is None else take_rows(table, x)


def _with_mask(params: Tree, mask: Array | None) -> Tree:
    return params if mask is None else params | {RECURRENT_MASK: mask}


def _names_an_axis(params: Tree) -> bool:
    return "axis_name" in params or any(isinstance(axis, str) for axis in params.get("axes") or ())


def _check_result(cell: Stepping, state: Tree, result: Tree) -> None:
    def describe(tree: Tree) -> Tree:
        return jax.tree.map(lambda v: f"{v.dtype}{list(v.shape)}", tree)

    if not (isinstance(result, tuple | list) and len(result) == 2 and describe(result[0]) == describe(state)):
        raise TypeError(
            f"{type(cell).__name__}.step must return (state, y) with a state like the one it was given, "
            f"{describe(state)}; it returned {describe(result)}"
        )


def _check_mask_is_used(cell: Stepping, jaxpr: Jaxpr, place: int) -> None:
    if not any(atom is jaxpr.invars[place] for eqn in jaxpr.eqns for atom in eqn.invars):
        raise TypeError(
            f"{type(cell).__name__} has recurrent dropout, but its step does not apply the mask: write "
            'self.recurrent(params, h) for h @ params["w_h"]'
        )
