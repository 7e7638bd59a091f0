"""From settings to a recurrent layer."""

import dataclasses
import importlib
import typing
from collections.abc import Callable

from rnn_jax.bptt.hooks import Rescale
from rnn_jax.bptt.options import MethodOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.cells.base import BuiltInCell, Dropout
from rnn_jax.cells.ctrnn import CTRNN
from rnn_jax.cells.gru import GRU
from rnn_jax.cells.layer_norm_lstm import LayerNormLSTM
from rnn_jax.cells.lru import LRU
from rnn_jax.cells.lstm import LSTM
from rnn_jax.cells.min_gru import MinGRU
from rnn_jax.cells.protocols import Cell
from rnn_jax.cells.residual_rnn import ResidualRNN
from rnn_jax.cells.rnn import RNN
from rnn_jax.cells.slstm import SLSTM
from rnn_jax.errors import InputError
from rnn_jax.layers.feed_forward import FeedForward
from rnn_jax.layers.stack import Stack
from rnn_jax.tasks.settings import NetworkSettings

CELLS: dict[str, type[BuiltInCell]] = {
    "lstm": LSTM, "gru": GRU, "rnn": RNN, "ln-lstm": LayerNormLSTM, "residual-rnn": ResidualRNN,
    "mingru": MinGRU, "lru": LRU, "slstm": SLSTM, "ctrnn": CTRNN,
}  # fmt: skip
LINEAR = ("mingru", "lru")  # in their state: each is followed by a `FeedForward`, and has no recurrent matrix
# A row or a token is one unit of time, and data changes from each to the next.
OPTIONS: dict[str, dict[str, object]] = {"ctrnn": {"dt": 1.0, "tau": (1.2, 10.0)}}


def build_layer(settings: NetworkSettings) -> Stack:
    make: Callable[..., Layer] = import_cell(settings.cell) if ":" in settings.cell else CELLS[settings.cell]
    asked: dict[str, object] = {
        "activation": settings.activation,
        "chrono": settings.chrono,
        "recurrent_dropout": settings.recurrent_dropout,
    }
    asked = {name: value for name, value in asked.items() if value and value != "tanh"}
    fields = {field.name for field in dataclasses.fields(CELLS[settings.cell])} if settings.cell in CELLS else set()
    fields -= {"dropout"} if settings.cell in LINEAR else set()
    if unused := [name for name in asked if name.removeprefix("recurrent_") not in fields]:
        raise InputError(f"--{unused[0].replace('_', '-')} does not apply to the cell {settings.cell}")
    if asked.pop("recurrent_dropout", None):
        asked["dropout"] = Dropout(recurrent=settings.recurrent_dropout)
    cell = make(settings.hidden, **OPTIONS.get(settings.cell, {}), **asked)
    if missing := sorted(typing.get_protocol_members(Cell) - set(dir(cell))):
        raise InputError(f"{settings.cell} is not a cell: it lacks the method {', '.join(missing)}")
    block: list[Layer] = [cell, FeedForward(settings.hidden)] if settings.cell in LINEAR else [cell]
    return Stack(block * settings.layers, dropout=settings.dropout)


def import_cell(name: str) -> Callable[[int], Layer]:
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"cannot load the cell {name}: {error}. Give module:Class, such as my_cells:MyCell") from error


def unroll_options(settings: NetworkSettings) -> MethodOptions:
    return {
        "gradient": settings.gradient,
        "checkpoint": settings.checkpoint,
        "rescale": None if settings.rescale == "none" else Rescale(settings.rescale, settings.rescale_norm),
        "product_dtype": None if settings.products == "float32" else settings.products,
    }
