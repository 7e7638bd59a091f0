"""Masks, resets and directions."""

import jax
import numpy as np
import pytest
from helpers import (
    CELLS,
    DEEP,
    Compilations,
    assert_close,
    both_methods,
    every_cell,
    floats,
    random_inputs,
    random_like,
    random_params,
    total,
    values_and_gradients,
)

import rnn_jax as rnn

LAYERS = CELLS | {"deep": DEEP}


@both_methods
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_masked_steps_are_as_if_removed(x64, layer, gradient):
    """Padding on the right, on the left and in holes, filled with NaN and infinity, and a row of length 0."""
    mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool).T
    params, xs = random_params(layer), random_inputs(layer, 5, 4)
    packed = np.stack([xs[mask[:, row], row] for row in range(3)], 1)
    xs[~mask] = np.nan
    xs[0, 1] = np.inf
    (state, ys), (d_params, dxs, _) = values_and_gradients(layer, params, xs, mask=mask, gradient=gradient)
    (expected_state, expected_ys), (expected_d, expected_dxs, _) = values_and_gradients(
        layer, params, packed, gradient="autodiff"
    )
    assert_close(d_params, expected_d)
    assert_close(jax.tree.map(lambda v: v[:3], state), expected_state)
    assert_close(jax.tree.map(lambda v: v[3], state), layer.initial_state(()))
    for row in range(3):
        assert_close((ys[mask[:, row], row], dxs[mask[:, row], row]), (expected_ys[:, row], expected_dxs[:, row]))
    assert not ys[~mask].any() and not dxs[~mask].any()


@every_cell
def test_an_agent_stepping_with_resets_equals_the_whole_sequence(x64, cell):
    params, xs = random_params(cell), random_inputs(cell, 6, 2)
    reset = np.array([[0, 0, 1, 0, 0, 1], [1, 0, 0, 1, 1, 0]], bool).T
    stream = rnn.Stream(cell, params, (2,))
    stepped = np.stack([stream(x, r) for x, r in zip(xs, reset, strict=True)])
    assert_close((stream.state, stepped), rnn.unroll(cell, params, xs, reset=reset))


@both_methods
@pytest.mark.parametrize("layer", [CELLS["lstm"], CELLS["user"], DEEP], ids=["lstm", "user", "deep"])
def test_a_reset_separates_episodes_in_both_directions(x64, layer, gradient):
    params, xs = random_params(layer), random_inputs(layer, 6, 2)
    reset = np.broadcast_to(np.arange(6)[:, None] == 3, (6, 2))
    ys, pull_back = jax.vjp(lambda xs: rnn.unroll(layer, params, xs, reset=reset, gradient=gradient)[1], xs)
    assert_close(ys, np.concatenate([rnn.unroll(layer, params, part)[1] for part in (xs[:3], xs[3:])]))
    for episode in (np.arange(6) < 3, np.arange(6) >= 3):
        (dxs,) = pull_back(np.ones(ys.shape) * episode[:, None, None])
        assert (np.abs(dxs).sum((1, 2)) > 0).tolist() == episode.tolist()


def test_the_backward_direction_truncates_at_the_same_borders(x64):
    layer = rnn.Bidirectional(CELLS["gru"])
    params, xs = random_params(layer), random_inputs(layer, 8)
    dxs = jax.grad(lambda xs: total(rnn.unroll(layer, params, xs, truncate=3)[1][4]))(xs)
    assert np.flatnonzero(np.abs(dxs).sum(1)).tolist() == [3, 4, 5]


def test_the_backward_state_belongs_to_step_zero(x64):
    cell = CELLS["lstm"]
    params, xs = random_params(rnn.Bidirectional(cell)), random_inputs(cell, 5, 2)
    (forward, backward), ys = rnn.unroll(rnn.Bidirectional(cell), params, xs)
    assert_close(backward, rnn.unroll(cell, params[1], xs[::-1])[0])
    assert_close((forward.h, backward.h), (ys[-1, :, :4], ys[0, :, 4:]))
    states, _ = rnn.unroll_states(rnn.Bidirectional(cell), params, xs)
    assert_close(
        (states[0].c[-1], states[1].c[0], np.concatenate([s.h for s in states], -1)), (forward.c, backward.c, ys)
    )


def test_the_reset_comes_before_the_mask(x64):
    cell = CELLS["lstm"]
    state, restart = (random_like(cell.initial_state((1,)), seed) for seed in (1, 2))
    flags = {"mask": np.array([[False]]), "reset": np.array([[True]])}
    assert_close(
        rnn.unroll(cell, random_params(cell), random_inputs(cell, 1, 1), state, restart=restart, **flags)[0], restart
    )


@pytest.mark.parametrize("residual", [False, True])
def test_a_stack_cut_in_two_or_stepped_equals_the_uncut_run(x64, residual):
    stack = rnn.Stack([CELLS["causal-conv"], CELLS["lstm"], CELLS["user"], rnn.Linear(2)], residual=residual)
    params, xs = random_params(stack), random_inputs(stack, 7, 2)
    stream = rnn.Stream(stack, params, (2,))
    ys = [*stream.feed(xs[:3]), *stream.feed(xs[:0]), *map(stream, xs[3:])]
    assert_close((stream.state, np.stack(ys)), rnn.unroll(stack, params, xs))


def test_a_bidirectional_stack_refuses_to_step():
    with pytest.raises(ValueError, match="whole sequence"):
        DEEP.step(random_params(DEEP), DEEP.initial_state(()), np.zeros(3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": np.ones((2, 5), bool)}, ValueError, r"\(5, 2, 3\).*\(2, 5\)"),
        ({"mask": np.ones((5, 1), bool)}, ValueError, r"\(5, 2, 3\).*\(5, 1\)"),
        ({"mask": np.ones(5, bool)}, ValueError, r"\(5, 3\).*\(5, 2, 3\)"),
        ({"mask": np.ones((5, 2), np.int32)}, TypeError, "int32"),
        ({"reset": np.ones((5, 2), np.float32)}, TypeError, "float32"),
        ({"state": rnn.LSTM(4).initial_state((1,))}, ValueError, r"\(5, 2, 3\).*\(1, 4\)"),
        ({"state": rnn.LSTM(5).initial_state((2,))}, ValueError, r"\(2, 5\).*\(2, 4\)"),
        ({"gradient": "exact"}, ValueError, "exact"),
        ({"truncate": 0}, ValueError, "truncate"),
        ({"checkpoint": 2.5}, ValueError, "checkpoint"),
    ],
)
def test_mistakes_are_named(options, error, message):
    cell = CELLS["lstm"]
    with pytest.raises(error, match=message):
        rnn.unroll(cell, random_params(cell), np.zeros((5, 2, 3)), **options)


def test_the_state_takes_the_parameters_dtype(x64):
    cell = CELLS["lstm"]
    params = jax.tree.map(np.float32, random_params(cell))
    assert {v.dtype for v in floats(rnn.unroll(cell, params, np.zeros((2, 3))))} == {np.dtype(np.float32)}


def test_a_second_call_compiles_nothing():
    params, xs = random_params(rnn.Stack([rnn.GRU(5)])), np.zeros((6, 2, 3), np.float32)
    counts = []
    for lengths in ([6, 2], [1, 4]):
        mask = rnn.length_mask(lengths, 6)
        assert mask.sum(0).tolist() == lengths
        with Compilations() as compilations:
            rnn.unroll(rnn.Stack([rnn.GRU(5)]), params, xs, mask=mask)
        counts.append(compilations.count)
    assert counts[0] > 0 and counts[1] == 0
