"""The mean loss and metrics over held-out batches."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Literal, overload

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from rnn_jax.backend import compiled
from rnn_jax.losses import Loss
from rnn_jax.losses.calling import LossFunction, call_loss, checked_metrics
from rnn_jax.training.carrying import check_carried
from rnn_jax.training.parallel import choose_mesh, time_and_rows
from rnn_jax.trees import Tree, snapshot
from rnn_jax.weights import as_arrays, as_model

type Validate = Callable[[Tree], float | Mapping[str, Tree]]


@overload
def evaluate(loss: LossFunction, params: Tree, batches: Iterable[Tree], state: Tree = None) -> float: ...
@overload
def evaluate(
    loss: LossFunction, params: Tree, batches: Iterable[Tree], state: Tree = None, *, metrics: Literal[True]
) -> dict[str, float]: ...
def evaluate(
    loss: LossFunction, params: Tree, batches: Iterable[Tree], state: Tree = None, *, metrics: bool = False
) -> float | dict[str, float]:
    """The mean loss, weighted by `Loss.count`, without dropout.

    Args:
        loss: as for `train`.
        params: those to score.
        batches: any iterable of them.
        state: is carried through the batches. It may be a function of the batch shape, like `model.initial_state`.
        metrics: return a dict of "loss" and the means of the loss's metrics, as `validate` may.
    """
    params = as_arrays(params)
    batches, results, score = iter(batches), [], compiled(_score, loss)
    if (first := next(batches, None)) is None:
        raise ValueError("there are no batches to evaluate")
    state = state(time_and_rows(first)[1:]) if callable(state) else state
    in_training = not jax.sharding.get_abstract_mesh().empty
    if not in_training:
        params = jax.device_get(params)
    with nullcontext() if in_training else jax.set_mesh(choose_mesh(None)):
        params, state = jax.device_put((params, jax.device_get(state)), P())
        for batch in itertools.chain([first], batches):
            value, state, count, reported = score(params, snapshot(batch), state)
            results.append((1 if count is None else count, {"loss": value} | (reported if metrics else {})))
            jax.block_until_ready(results[-4:-3])  # keeps the queue of batches short
    counted = [(float(count), figures) for count, figures in jax.device_get(results) if count]
    if not counted:
        raise ValueError("there is nothing to evaluate: the batches are wholly masked")
    counts, rows = zip(*counted, strict=True)
    means = {name: float(np.average([float(row[name]) for row in rows], weights=counts)) for name in rows[0]}
    return means if metrics else means["loss"]


def validation_record(validate: Validate, params: Tree) -> dict[str, Tree]:
    """What an evaluation adds to its step's record."""
    result = validate(as_model(params))
    if not isinstance(result, Mapping):
        return {"validation_loss": float(result)}
    if "loss" not in result:
        raise ValueError(f'the dict from validate needs a "loss", where lower is better; it has {list(result)}')
    metrics = {name: float(result[name]) for name in checked_metrics({k: v for k, v in result.items() if k != "loss"})}
    return {"validation_loss": float(result["loss"])} | ({"validation_metrics": metrics} if metrics else {})


def _score(loss: LossFunction, params: Tree, batch: Tree, state: Tree) -> Loss:
    check_carried(loss, params, batch, state)
    # The state leaves as it came, replicated, so that the second batch needs no compilation of its own.
    return jax.lax.with_sharding_constraint(call_loss(loss, as_model(params), batch, state, None), P())
