"""A JAX primitive whose rules are the methods of its parameter."""

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from rnn_jax import trees
from rnn_jax.compiler.derivatives import partial_jvp, pulled_back

type Moved = tuple[Sequence[Array], Sequence[Array | None]]  # results, and their tangents


class Operation(abc.ABC):
    """A function from arrays to a list of arrays, with its own derivative, transpose, batching or lowering.

    By default the derivative is that of `differentiable`, and `vmap` maps each rule. Each rule gives operations in
    turn, so what they compute is traced only for lowering, where `shard_map` has no types to check.
    """

    @abc.abstractmethod
    def compute(self, *args: Array) -> Sequence[Array]: ...

    @abc.abstractmethod
    def result_structs(self) -> Sequence[jax.ShapeDtypeStruct]: ...

    def __call__(self, *args: ArrayLike) -> list[Array]:
        return _primitive.bind(*trees.varying_alike(args), operation=self)

    def __repr__(self) -> str:
        return type(self).__name__

    def differentiable(self, *args: Array) -> Sequence[Array]:
        """The same results, in a form that JAX can differentiate."""
        return self.compute(*args)

    def lowered(self, context: mlir.LoweringRuleContext) -> Callable[..., Sequence[Array]]:
        """What to compile, now that the platform is known."""
        return self.compute

    def jvp(self, args: Sequence[Array], tangents: Sequence[Array | None]) -> Moved:
        """None stands for a zero tangent, here and in `transpose`."""
        return self(*args), _Pushed(self, tuple(t is not None for t in tangents))(
            *args, *(t for t in tangents if t is not None)
        )

    def transpose(self, args: Sequence[Array | None], cotangents: Sequence[Array]) -> Sequence[Array | None]:
        """The cotangents of the linear arguments, which are given as None."""
        raise NotImplementedError(f"{self} is not linear")

    def batch(self, args: Sequence[Array], mapped: tuple[bool, ...], size: int) -> Sequence[Array]:
        """The mapped arguments have the new axis first, and so do all results."""
        return _Mapped(self, mapped, size)(*args)


@dataclass(frozen=True, repr=False)
class _Pushed(Operation):
    """From an operation's arguments and the moving ones' tangents, its results' tangents."""

    inner: Operation
    moving: tuple[bool, ...]

    def result_structs(self) -> Sequence[jax.ShapeDtypeStruct]:
        return self.inner.result_structs()

    def compute(self, *args: Array) -> list[Array]:
        results, moved = partial_jvp(
            self.inner.differentiable, args[: len(self.moving)], self.moving, args[len(self.moving) :]
        )
        return [t if trees.is_inexact(v) else v for v, t in zip(results, moved, strict=True)]

    def transpose(self, args: Sequence[Array | None], cotangents: Sequence[Array]) -> list[Array | None]:
        given = [arg for arg in args[: len(self.moving)] if arg is not None]  # it is linear only in the tangents
        structs = tuple(trees.structs(list(itertools.compress(given, self.moving))))
        inexact = [d for d, v in zip(cotangents, self.result_structs(), strict=True) if trees.is_inexact(v)]
        return [*[None] * len(given), *_Pulled(self.inner, self.moving, structs)(*given, *inexact)]


@dataclass(frozen=True, repr=False)
class _Pulled(Operation):
    """From an operation's arguments and its real and complex results' cotangents, the moving arguments' cotangents."""

    inner: Operation
    moving: tuple[bool, ...]
    structs: tuple[jax.ShapeDtypeStruct, ...]

    def result_structs(self) -> Sequence[jax.ShapeDtypeStruct]:
        return self.structs

    def compute(self, *args: Array) -> list[Array]:
        return pulled_back(self.inner.differentiable, args[: len(self.moving)], self.moving, args[len(self.moving) :])


@dataclass(frozen=True, repr=False)
class _Mapped(Operation):
    inner: Operation
    mapped: tuple[bool, ...]
    size: int

    def _vmap(self, function: Callable, *in_axes: int | list[int | None] | None) -> Callable:
        return jax.vmap(function, in_axes, axis_size=self.size)

    @property
    def _axes(self) -> list[int | None]:
        return [0 if mapped else None for mapped in self.mapped]

    def result_structs(self) -> list[jax.ShapeDtypeStruct]:
        return [v.update(shape=(self.size, *v.shape)) for v in self.inner.result_structs()]

    def compute(self, *args: Array) -> Sequence[Array]:
        return self._vmap(self.inner.compute, *self._axes)(*args)

    def jvp(self, args: Sequence[Array], tangents: Sequence[Array | None]) -> Moved:
        return self._vmap(self.inner.jvp, self._axes, self._axes)(list(args), list(tangents))

    def transpose(self, args: Sequence[Array | None], cotangents: Sequence[Array]) -> list[Array | None]:
        each = self._vmap(self.inner.transpose, self._axes, 0)(list(args), cotangents)
        return [d if d is None or mapped else d.sum(0) for d, mapped in zip(each, self.mapped, strict=True)]


_primitive = Primitive("rnn_jax")
_primitive.multiple_results = True


@_primitive.def_impl
def _run_eagerly(*args: Array, operation: Operation) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, operation=operation))(*args)


@_primitive.def_abstract_eval
def _avals(*avals: ShapedArray, operation: Operation) -> list[ShapedArray]:
    # Inside `shard_map` the results vary over the same axes as the arguments.
    sharding = avals[0].sharding.update(spec=PartitionSpec())
    return [
        avals[0].update(shape=v.shape, dtype=v.dtype, weak_type=False, sharding=sharding)
        for v in operation.result_structs()
    ]


def _lower(context: mlir.LoweringRuleContext, *args: mlir.ir.Value, operation: Operation) -> Sequence[mlir.ir.Value]:
    plain = [ShapedArray(v.shape, v.dtype) for v in trees.structs(list(context.avals_in))]
    return mlir.lower_fun(operation.lowered(context))(context.replace(avals_in=plain), *args)


def _jvp(
    args: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, operation: Operation
) -> tuple[Sequence[Array], list[Array | ad.Zero]]:
    given = [None if isinstance(t, ad.Zero) or not trees.is_inexact(t) else t for t in tangents]
    results, moved = operation.jvp(args, given)
    zeros = [ad.Zero(jax.typeof(v).to_tangent_aval()) for v in results]
    return results, [zero if t is None or not trees.is_inexact(t) else t for zero, t in zip(zeros, moved, strict=True)]


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *args: Array | ad.UndefinedPrimal, operation: Operation
) -> list[Array | None]:
    known = [None if isinstance(arg, ad.UndefinedPrimal) else arg for arg in args]
    results = operation.transpose(known, [ad.instantiate_zeros(d) for d in cotangents])
    return [d if arg is None else None for d, arg in zip(results, known, strict=True)]


class _Axis(Protocol):
    """JAX does not export its `AxisData`."""

    size: int


def _batch(
    axis: _Axis, args: Sequence[Array], axes: Sequence[int | None], *, operation: Operation
) -> tuple[list[Array], Sequence[int | None]]:
    mapped = tuple(k is not None for k in axes)
    if not any(mapped):
        return (results := operation(*args)), [None] * len(results)
    args = [v if k is None else jnp.moveaxis(v, k, 0) for v, k in zip(args, axes, strict=True)]
    results = list(operation.batch(args, mapped, axis.size))
    return results, [0] * len(results)


mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
