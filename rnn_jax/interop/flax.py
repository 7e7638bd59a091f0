"""Flax's cells coming in."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from rnn_jax.bptt.protocols import Layer
from rnn_jax.cells.base import BuiltInCell
from rnn_jax.cells.gru import GRU
from rnn_jax.cells.lstm import LSTM
from rnn_jax.cells.rnn import RNN
from rnn_jax.interop.packing import pack, refuse, warn_of_layout
from rnn_jax.layers.bidirectional import Bidirectional
from rnn_jax.trees import Tree

if TYPE_CHECKING:
    from flax import linen, nnx

type FlaxModule = linen.Module | nnx.Module

# For each class, the dense layers that read x and those that read h, in our gate order.
_LSTM_PARTS = (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho"))
LINEN_PARTS = {
    "LSTMCell": _LSTM_PARTS,
    "OptimizedLSTMCell": _LSTM_PARTS,
    "GRUCell": (("ir", "iz", "in"), ("hr", "hz", "hn")),
    "SimpleCell": (("i",), ("h",)),
}
NNX_PARTS = dict.fromkeys(LINEN_PARTS, (("dense_i",), ("dense_h",))) | {
    "LSTMCell": (("ii", "if_", "ig", "io"), _LSTM_PARTS[1])
}


def from_flax(module: FlaxModule, variables: Tree = None) -> tuple[Layer, Tree]:
    """The layer that computes the same as a Flax module, with a copy of its weights.

    Flax's LSTM state is `(c, h)`; ours has the fields `h` and `c`.

    Args:
        module: a `SimpleCell`, `LSTMCell`, `OptimizedLSTMCell` or `GRUCell`, an `RNN`, or an NNX `Bidirectional`.
        variables: what a linen module's `init` returned, which it needs. An NNX module holds its own.

    Returns:
        The layer, which takes [time, batch, features], and its parameters.
    """
    imported = _import(module, variables)
    if not getattr(module, "time_major", True):
        warn_of_layout("Flax")
    return imported


def _import(module: FlaxModule, variables: Tree = None) -> tuple[Layer, Tree]:
    name = type(module).__name__
    library = type(module).__module__.split(".")[:2]
    if library[0] != "flax" or name not in (*LINEN_PARTS, "RNN", *["Bidirectional"] * (library[1] == "nnx")):
        raise TypeError(f"expected a Flax RNN, an NNX Bidirectional or one of {', '.join(LINEN_PARTS)}, got {name}")
    if library[1] == "linen" and variables is None:
        raise TypeError("a linen module holds no weights: pass the variables that its init returned")
    if name == "Bidirectional":
        (cell, forward), (other, backward) = (_import(half.cell) for half in (module.forward_rnn, module.backward_rnn))
        joined = module.merge_fn(np.zeros((1, 1)), np.ones((1, 1)))
        refuse(
            "Flax", {"does not concatenate": not np.array_equal(joined, [[0, 1]]), "has unlike halves": cell != other}
        )
        return Bidirectional(cell), (forward, backward)
    if name == "RNN":
        refuse("Flax", {"runs in reverse": module.reverse})
        return _import(module.cell, variables)
    if variables is None:
        from flax import nnx

        return _cell(module, nnx.to_pure_dict(nnx.state(module, nnx.Param)), NNX_PARTS[name])
    from flax.linen import meta

    found = dict(_holders(meta.unbox(variables.get("params", variables)), {*sum(LINEN_PARTS[name], ())}))
    if len(found) != 1:
        places = f"several, at {' and '.join(found)}" if found else "none"
        raise ValueError(
            f"expected the variables of one {name}, and these hold {places}: pass that cell's part of them"
        )
    (weights,) = found.values()
    return _cell(module, weights, LINEN_PARTS[name])


def _holders(tree: Tree, names: set[str], path: str = "") -> Iterator[tuple[str, Tree]]:
    """A cell that is made inside `@nn.compact` has its weights beside the RNN's, and not within them."""
    if isinstance(tree, Mapping) and set(tree) == names:
        yield path, tree
    elif isinstance(tree, Mapping):
        for name, inner in tree.items():
            yield from _holders(inner, names, f"{path}[{name!r}]")


def _cell(module: FlaxModule, weights: Tree, parts: tuple[tuple[str, ...], ...]) -> tuple[BuiltInCell, Tree]:
    def joined(names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
        kernels = [np.asarray(weights[name]["kernel"]) for name in names]
        biases = [weights[name].get("bias") for name in names]
        filled = [np.zeros_like(k[0]) if b is None else b for k, b in zip(kernels, biases, strict=True)]
        return np.concatenate(kernels, -1), np.concatenate(filled)

    (w_x, b_x), (w_h, b_h) = map(joined, parts)
    name = type(module).__name__
    activation = {jax.nn.tanh: "tanh", jax.nn.relu: "relu"}.get(module.activation_fn)
    start = getattr(module, "carry_init", None)
    reasons = {
        "has another activation": activation not in (("tanh", "relu") if name == "SimpleCell" else ("tanh",)),
        "has another gate function": getattr(module, "gate_fn", jax.nn.sigmoid) is not jax.nn.sigmoid,
        "has a residual connection": getattr(module, "residual", False),
        "starts from a state other than zeros (carry_init)": start is not None
        and np.any(start(jax.random.key(0), (2, len(w_h)), np.float32)),
    }
    refuse("Flax", reasons)
    cell: BuiltInCell
    if name == "SimpleCell":
        cell = RNN(len(w_h), "relu" if activation == "relu" else "tanh")
    else:
        cell = GRU(len(w_h)) if name == "GRUCell" else LSTM(len(w_h))
    return cell, pack(cell, w_x, w_h, b_x, b_h)
