"""Compiling for JAX's default device, and what is known about that device."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def matmul_precision() -> str:
    """What float32 products are rounded to."""
    defaults = {"cpu": "float32", "gpu": "TF32 where the card has it", "tpu": "bfloat16"}
    return jax.config.values["jax_default_matmul_precision"] or defaults.get(jax.default_backend(), "default")


def compiled(function: Callable, *static: Any) -> Callable:
    """`function` with its first arguments fixed, jitted. An unhashable cell works too, but is compiled anew."""
    try:
        hash(static)
    except TypeError:
        return jax.jit(functools.partial(function, *static))
    return functools.partial(_jit(function, len(static)), *static)


@functools.cache
def _jit(function: Callable, static_count: int) -> Callable:
    return jax.jit(function, static_argnums=tuple(range(static_count)))
