import jax
import numpy as np
import pytest
from helpers import CELLS, assert_close, random_inputs, random_params, values_and_gradients

import rnn_jax as rnn

RATES = rnn.Dropout(input=0.3, recurrent=0.4, weight=0.2)
KEY = jax.random.key(0)


@pytest.mark.parametrize("name", ["lstm", "gru", "textbook-gru", "conv-lstm"])
def test_recomputation_and_both_gradients_see_the_same_masks(x64, name):
    cell = type(CELLS[name])(**vars(CELLS[name]) | {"dropout": RATES})
    params, xs = random_params(cell), random_inputs(cell, 6, 3)
    dropped = values_and_gradients(cell, params, xs, key=KEY, checkpoint=2)
    assert_close(dropped, values_and_gradients(cell, params, xs, key=KEY, gradient="autodiff"))
    plain = rnn.unroll(CELLS[name], params, xs)[1]
    assert_close(rnn.unroll(cell, params, xs)[1], plain)
    assert not np.allclose(dropped[0][1], plain)


@pytest.mark.parametrize("reset_after", [True, False])
def test_a_gru_state_is_never_scaled(reset_after):
    cell = rnn.GRU(16, reset_after=reset_after, dropout=rnn.Dropout(recurrent=0.7))
    _, ys = rnn.unroll(cell, random_params(cell, scale=2), random_inputs(cell, 50, 4), key=KEY)
    assert np.abs(ys).max() <= 1 + 1e-6


def test_one_mask_for_all_steps_and_another_for_each_row_layer_and_key():
    """With h' = relu(drop(h) + 1), a dropped unit stays at 1 and a kept one grows."""
    cell = rnn.RNN(64, "relu", dropout=rnn.Dropout(recurrent=0.5))
    params = {"w_x": np.zeros((64, 64)), "w_h": np.eye(64), "b": np.ones(64)}
    masks = []
    for seed in (0, 1):
        states, _ = rnn.unroll_states(
            rnn.Stack([cell] * 2), (params,) * 2, np.zeros((5, 2, 64)), key=jax.random.key(seed)
        )
        for state in states:
            kept = np.asarray(state.h[1:] > 1)
            assert (kept == kept[0]).all()
            masks += [tuple(row) for row in kept[0]]
    assert len(set(masks)) == 8


def test_dropout_between_layers_keeps_the_mean():
    stack, identity = rnn.Stack([rnn.Linear(50)] * 2, dropout=0.2), {"w": np.eye(50), "b": np.zeros(50)}
    _, ys = rnn.unroll(stack, (identity,) * 2, np.ones((20, 10, 50)), key=KEY)
    assert np.unique(ys).tolist() == [0, 1.25]
    assert ys.mean() == pytest.approx(1, abs=0.02)
