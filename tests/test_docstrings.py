"""Every public function, class and method explains itself and each of its parameters."""

import dataclasses
import inspect
import re
import typing

import pytest

import rnn_jax as rnn
from rnn_jax.diagnostics.diagnose import Diagnosis
from rnn_jax.diagnostics.history import History


def public(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public(value) if inspect.ismodule(value) else [value]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("rnn_jax.")


def is_method(value):
    return is_ours(value) and (inspect.isfunction(value) or inspect.ismethod(value))


def methods(cls):
    """Each with those that it overrides, whose docstrings hold for it too."""
    for name in dir(cls):
        owners = [base for base in cls.__mro__ if is_ours(base) and name in vars(base)]
        if owners and (name == "__call__" or name[0] != "_") and is_method(getattr(cls, name)):
            yield [getattr(owner, name) for owner in owners]


def explained(name, sources):
    """Under `Args:` or `Attributes:`, or by a docstring after the field."""
    in_arguments = any(re.search(rf"^\s+\**{name}: \S", source.__doc__ or "", re.MULTILINE) for source in sources)
    classes = [inspect.getsource(source) for source in sources if inspect.isclass(source)]
    return in_arguments or any(re.search(rf'^    {name}: .*\n    """', text, re.MULTILINE) for text in classes)


def parameters(value):
    if typing.is_typeddict(value):
        return []  # its fields are checked by the test of the options
    if typing.is_protocol(value) or (inspect.isclass(value) and value.__init__ is ValueError.__init__):
        return []
    return [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]


def gaps(value):
    sources = [base for base in value.__mro__ if is_ours(base)] if inspect.isclass(value) else [value]
    generated = dataclasses.is_dataclass(value) and value.__doc__.startswith(f"{value.__name__}(")
    found = ["summary"] * (generated or not value.__doc__)
    found += [name for name in parameters(value) if not explained(name, sources)]
    for versions in methods(value) if inspect.isclass(value) else ():
        summary = next((version.__doc__ for version in versions if version.__doc__), "")
        if not summary.startswith("Internal."):
            lacking = [name for name in parameters(versions[0]) if not explained(name, versions)]
            found += [f"{versions[-1].__qualname__}: {name}" for name in ["summary"] * (not summary) + lacking]
    return found


@pytest.mark.parametrize("value", [*public(rnn), Diagnosis, History], ids=lambda value: value.__name__)
def test_each_parameter_is_explained(value):
    assert gaps(value) == []
