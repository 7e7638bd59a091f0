"""A hash of a Python function, with the functions and plain values that it reads."""

import dataclasses
import functools
import hashlib
import numbers
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from rnn_jax import trees

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), str(Path(__file__).parents[1]))


def code_fingerprint(function: object) -> str:
    """Installed libraries and mutable lists are left out. It also changes with Python's version."""
    return hashlib.sha256("\n".join([sys.version, *_parts(function, {})]).encode(errors="replace")).hexdigest()


def _parts(value: object, seen: dict[int, object]) -> Iterator[str]:
    if value is None or isinstance(value, numbers.Number | str | bytes | Path):
        yield repr(value)
    elif isinstance(value, np.ndarray | jax.Array):
        yield trees.fingerprint(value) if value.dtype != object else ""
    elif id(value) not in seen:
        seen[id(value)] = value
        for inner in _contents(value):
            yield from _parts(inner, seen)


def _contents(value: object) -> list[object]:
    if isinstance(value, tuple | dict):
        return list(value.items() if isinstance(value, dict) else value)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(_LIBRARIES):
        read = [value.__globals__.get(name) for name in _names(value.__code__)]
        enclosed = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *read, *enclosed]
    if isinstance(value, type):
        return [value.__name__, *(v for v in vars(value).values() if isinstance(v, types.FunctionType))]
    if dataclasses.is_dataclass(value):
        return [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]
    return [getattr(value, "__wrapped__", None)]


def _names(code: types.CodeType) -> list[str]:
    inner = [name for v in code.co_consts if isinstance(v, types.CodeType) for name in _names(v)]
    return [*code.co_names, *inner]
