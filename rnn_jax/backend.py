"""Compiling for JAX's default device, and what is known about that device."""

import dataclasses
import functools
import numbers
import os
import types
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import Sharding

from rnn_jax.jaxprs import content
from rnn_jax.trees import Tree

_TRUSTED = ("rnn_jax.", "jax.")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cores() -> int:
    """That this process may use."""
    return os.process_cpu_count() or 1


def matmul_precision() -> str:
    """What float32 products are rounded to."""
    defaults = {"cpu": "float32", "gpu": "TF32 where the card has it", "tpu": "bfloat16"}
    return jax.config.values["jax_default_matmul_precision"] or defaults.get(jax.default_backend(), "default")


def compiled(function: Callable, *static: object, quickly: bool = False) -> Callable:
    """`function` with its first arguments fixed, jitted; `quickly` as by `compiled_quickly`.

    The library's own values are looked up by their hash. A user's cell or function may have changed since it was last
    seen, or read a global that has. It is traced afresh by each callable that this returns, and only its program is
    looked up.
    """
    if is_fixed(static):
        return _jit(function, quickly, *static)
    return compiled_by_content(functools.partial(function, *static), quickly=quickly)


def compiled_by_content(
    function: Callable, donate_first: bool = False, sharding: Sharding | None = None, quickly: bool = False
) -> Callable:
    """Like `jax.jit`, but a function that traces to a program that is already compiled gets that code.

    With `donate_first` a call uses up the buffers of its first argument. `sharding` is that of all results.
    """
    traces: dict[Hashable, tuple[Callable, list[jax.Array], jax.tree_util.PyTreeDef]] = {}

    def call(*args: Tree, **named: Tree) -> Tree:
        leaves, structure = jax.tree.flatten((args, named))
        signature = (structure, jax.sharding.get_abstract_mesh(), *map(jax.typeof, leaves))
        if signature not in traces:
            fresh = jax.make_jaxpr(lambda args, named: function(*args, **named), return_shape=True)
            closed, shapes = fresh(args, named)
            transformed = any(isinstance(v, jax.core.Tracer) for v in [*leaves, *closed.consts])
            program = _Program(content(closed.jaxpr, derivatives=2 * transformed), closed.jaxpr)
            run = _jit_program(
                program, len(jax.tree.leaves(args[0])) if donate_first else 0, sharding, quickly and not transformed
            )
            with jax.ensure_compile_time_eval():
                constants = [v if isinstance(v, jax.Array) else jax.device_put(v) for v in closed.consts]
            traces[signature] = run, constants, jax.tree.structure(shapes)
        run, constants, results = traces[signature]
        return jax.tree.unflatten(results, run(constants, *leaves))

    return call


def compiled_quickly(function: Callable) -> Callable:
    """For a function that runs once, such as `init`. A CPU takes far longer to optimise it than to run it."""
    return jax.jit(function, compiler_options=_options(quickly=True))


def _options(quickly: bool) -> dict[str, int] | None:
    return {"xla_backend_optimization_level": 0} if quickly and on_cpu() else None


def is_fixed(value: object) -> bool:
    """Whether it is a plain value, or is made of nothing but the library's frozen classes and functions."""
    if value is None or isinstance(value, numbers.Number | str | np.dtype):
        return True
    if isinstance(value, tuple):
        return all(map(is_fixed, value))
    if isinstance(value, types.MethodType):
        return is_fixed((value.__self__, value.__func__))
    if isinstance(value, types.FunctionType | type):
        return (value.__module__ or "").startswith(_TRUSTED)
    frozen = dataclasses.is_dataclass(value) and type(value).__hash__ is not None
    return frozen and is_fixed((type(value), *vars(value).values()))


@functools.lru_cache(maxsize=1024, typed=True)
def _jit(function: Callable, quickly: bool, *static: object) -> Callable:
    """Static arguments of `jax.jit` would be hashed again at each call."""
    return jax.jit(functools.partial(function, *static), compiler_options=_options(quickly))


@dataclasses.dataclass(frozen=True)
class _Program:
    content: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _jit_program(program: _Program, donated: int, sharding: Sharding | None, quickly: bool) -> Callable:
    evaluate = functools.partial(jax.core.eval_jaxpr, program.jaxpr)
    return jax.jit(
        evaluate, donate_argnums=range(1, 1 + donated), out_shardings=sharding, compiler_options=_options(quickly)
    )
