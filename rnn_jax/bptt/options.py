"""`unroll`'s options, each declared here alone. A `Literal`'s first value is its default; any other's is None."""

import dataclasses
import numbers
import typing
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict, Unpack, cast

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from rnn_jax.bptt.hooks import Rescale
from rnn_jax.trees import Flags, Tree


class MethodOptions(TypedDict, total=False):
    """The options of `unroll` that decide what is compiled."""

    gradient: Literal["manual", "autodiff"]
    """`"manual"`, the default, is the engine's reverse loop. `"autodiff"` is `jax.grad` through a plain `lax.scan`."""
    truncate: int | None
    """With k, the state enters steps k, 2k, ... through `stop_gradient`. This saves no memory."""
    checkpoint: int | None
    """With k, keep every k-th state and recompute the rest going back. The gradient is the same."""
    rescale: Rescale | None
    """Clip or normalise the state's gradient at every step. The result is no longer the true gradient."""
    product_dtype: DTypeLike | None
    """Such as `"bfloat16"`, for the operands of a cell's products. States and sums keep their dtype."""
    loop: Literal["auto", "scan", "native", "parallel"]
    """`"native"` is machine code for the CPU, or an error naming what prevents it. `"scan"` is `lax.scan`. `"auto"`,
    the default, is the first where it is possible. `"parallel"` runs each linear recurrence as `lax.associative_scan`.
    """
    loop_unroll: int | None
    """Steps in one pass of the scan, as `lax.scan`'s `unroll`. It changes only the speed."""


class EpisodeOptions(MethodOptions, total=False):
    """With the resets: what a model passes on to `unroll`, when it supplies the mask and the key itself."""

    reset: Flags | None
    """bool [time, *batch]. True restarts the state before that step, and before its mask. No gradient crosses."""
    restart: Tree
    """The state that a reset restarts from; by default `cell.initial_state`."""


class SequenceOptions(EpisodeOptions, total=False):
    """All of `unroll`'s options but the state."""

    mask: Flags | None
    """bool [time, *batch]. A False step keeps the state and outputs zeros. Its input may hold NaN."""
    key: Array | None
    """Switches dropout and noise on. A `step` that names `key` gets `jax.random.fold_in(key, t)` at step t."""


class UnrollOptions(SequenceOptions, total=False):
    """All of `unroll`'s options."""

    state: Tree
    """The state before step 0, each leaf [*batch, ...]; by default `cell.initial_state`. A bare array may stand for a
    state of one field, and then comes back as one.
    """


_HINTS = typing.get_type_hints(MethodOptions)
_CHOICES = {name: typing.get_args(hint) for name, hint in _HINTS.items() if typing.get_origin(hint) is Literal}
_DEFAULTS = dict.fromkeys(_HINTS) | {name: choices[0] for name, choices in _CHOICES.items()}
_INTERVALS = [name for name, hint in _HINTS.items() if hint == int | None]
_ARRAYS = sorted(UnrollOptions.__optional_keys__ - set(_HINTS))


@dataclass(frozen=True)
class Method:
    """All the `MethodOptions`, checked, as a value that compiled code can be looked up by."""

    values: tuple[Hashable, ...]
    record: bool = False  # return what each cell saw
    observer: Callable | None = None  # is shown each cell's work as it is traced, for `explain`

    @property
    def options(self) -> MethodOptions:
        return cast(MethodOptions, dict(zip(_DEFAULTS, self.values, strict=True)))

    def but(self, **changes: Unpack[MethodOptions]) -> Method:
        return dataclasses.replace(self, values=tuple((self.options | changes).values()))


def separated(options: Mapping[str, object]) -> tuple[Method, UnrollOptions]:
    """What is compiled in, and what is passed as arrays. Each has all its options, given or not."""
    if unknown := options.keys() - UnrollOptions.__optional_keys__:
        raise TypeError(f"unroll has no option {min(unknown)!r}; it has {', '.join([*_ARRAYS, *_DEFAULTS])}")
    chosen = {name: options.get(name, default) for name, default in _DEFAULTS.items()}
    for name, (*others, last) in _CHOICES.items():
        if chosen[name] not in (*others, last):
            listed = ", ".join(f'"{choice}"' for choice in others)
            raise ValueError(f'{name} must be {listed} or "{last}", got {chosen[name]!r}')
    for name in _INTERVALS:
        if (v := chosen[name]) is not None and (isinstance(v, bool) or not isinstance(v, numbers.Integral) or v < 1):
            raise ValueError(f"{name} must be None or a whole number of steps, at least 1, got {v!r}")
    if chosen["product_dtype"] is not None:
        chosen["product_dtype"] = jnp.dtype(cast(DTypeLike, chosen["product_dtype"]))
    arrays = {name: options.get(name) for name in _ARRAYS}
    arrays |= {name: jnp.asarray(v) for name in ("mask", "reset") if isinstance(v := arrays[name], list | tuple)}
    return Method(tuple(chosen.values())), cast(UnrollOptions, arrays)
