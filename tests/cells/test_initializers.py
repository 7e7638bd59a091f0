import jax
import numpy as np
import pytest
from scipy.special import softmax

import rnn_jax as rnn
from rnn_jax import initializers as init

KEY = jax.random.key(0)


def test_defaults_are_orthogonal_gates_and_an_open_forget_gate():
    cell = rnn.LSTM(32)
    params = cell.init(KEY, 5)
    gates = cell.gate_weights(params)
    assert list(gates) == ["input", "forget", "candidate", "output"]
    for name, gate in gates.items():
        np.testing.assert_allclose(gate["w_h"].T @ gate["w_h"], np.eye(32), atol=1e-5)
        assert 0.9 < np.abs(gate["w_x"]).max() * 32**0.5 <= 1
        assert (gate["b"] == (name == "forget")).all()
    assert rnn.count_parameters(params) == 4 * 32 * (5 + 32 + 1)


def test_each_weight_takes_its_own_initialiser():
    cell = rnn.RNN(200, input_init=init.He(), recurrent_init=init.Identity(0.9), bias_init=init.Gaussian(0.3))
    params = cell.init(KEY, 50)
    assert params["w_x"].std() == pytest.approx(0.2, rel=0.05)
    assert params["b"].std() == pytest.approx(0.3, rel=0.2)
    np.testing.assert_allclose(params["w_h"], 0.9 * np.eye(200))
    assert hash(cell) == hash(
        rnn.RNN(200, input_init=init.He(), recurrent_init=init.Identity(0.9), bias_init=init.Gaussian(0.3))
    )


@pytest.mark.parametrize("radius", [0.5, 3.0])
def test_spectral_radius(radius):
    matrix = init.SpectralRadius(radius)(KEY, (40, 40))
    assert np.abs(np.linalg.eigvals(matrix)).max() == pytest.approx(radius, rel=1e-4)


def test_chrono_biases_keep_the_state_in_every_gated_cell():
    lstm = rnn.LSTM(100, chrono=500)
    gates = lstm.gate_weights(lstm.init(KEY, 2))
    assert 400 < np.exp(gates["forget"]["b"]).max() <= 499
    np.testing.assert_array_equal(gates["input"]["b"], -gates["forget"]["b"])
    for cell in (rnn.GRU(100, chrono=500), rnn.GRU(100, chrono=500, reset_after=False)):
        assert cell.gates(cell.init(KEY, 2), cell.initial_state(()), np.zeros(2))["forget"].mean() > 0.97


def test_label_prior():
    np.testing.assert_allclose(softmax(init.LabelPrior([9, 89, 0])(KEY, (3,))), np.array([10, 90, 1]) / 101, rtol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: rnn.LSTM(0),
        lambda: rnn.RNN(4, "gelu"),
        lambda: rnn.Dropout(1.0),
        lambda: rnn.ConvLSTM(2, 2, shape=(3, 3)),
    ],
)
def test_bad_arguments_are_named(make):
    with pytest.raises(ValueError, match="got"):
        make()
