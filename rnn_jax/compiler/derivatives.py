"""Derivatives of a function from arrays to a list of arrays, in those arguments that are `moving`."""

import itertools
from collections.abc import Callable, Sequence

import jax
from jax import Array

from rnn_jax import trees


def partial_jvp(
    function: Callable, args: Sequence[Array], moving: Sequence[bool], tangents: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    of_moving, values = _of_moving(function, args, moving)
    return jax.jvp(of_moving, values, list(tangents))


def partial_vjp(function: Callable, args: Sequence[Array], moving: Sequence[bool]) -> tuple[list[Array], Callable]:
    """The results, and a function from the real and complex ones' cotangents to the moving arguments'."""
    of_moving, values = _of_moving(function, args, moving)
    _, pull_back, results = jax.vjp(
        lambda *vs: (trees.inexact_leaves(found := of_moving(*vs)), found), *values, has_aux=True
    )
    return results, lambda cotangents: list(pull_back(list(cotangents)))


def pulled_back(
    function: Callable, args: Sequence[Array], moving: Sequence[bool], cotangents: Sequence[Array]
) -> list[Array]:
    return partial_vjp(function, args, moving)[1](cotangents)


def _of_moving(function: Callable, args: Sequence[Array], moving: Sequence[bool]) -> tuple[Callable, list[Array]]:
    def of_moving(*values: Array) -> list[Array]:
        given = iter(values)
        return list(function(*(next(given) if moves else arg for arg, moves in zip(args, moving, strict=True))))

    return of_moving, list(itertools.compress(args, moving))
