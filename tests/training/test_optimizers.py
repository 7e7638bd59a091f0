import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close

import rnn_jax as rnn
from rnn_jax.training.optimizers import make_schedule


@pytest.mark.parametrize(
    ("gradient", "expected"),
    [([3e20, 4e20], [0.6, 0.8]), ([1.5e38, 2e38], [0.6, 0.8]), ([0.3, 0.4], [0.3, 0.4]), ([0, 0], [0, 0])],
)
def test_clipping(gradient, expected):
    clipped, _ = jax.jit(rnn.clip_by_global_norm(1.0).update)([jnp.float32(g) for g in gradient], ())
    np.testing.assert_allclose(clipped, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "make"),
    [
        ({"optimizer": "sgd", "clip_by": "value"}, lambda optim, p: optim.SGD(p, 0.1)),
        ({"optimizer": "momentum"}, lambda optim, p: optim.SGD(p, 0.1, 0.9)),
        ({"optimizer": "nesterov", "beta1": 0.5}, lambda optim, p: optim.SGD(p, 0.1, 0.5, nesterov=True)),
        ({"optimizer": "adam", "beta1": 0.7}, lambda optim, p: optim.Adam(p, 0.1, (0.7, 0.99))),
        ({"optimizer": "adamw"}, lambda optim, p: optim.AdamW(p, 0.1, (0.9, 0.99), weight_decay=0.1)),
    ],
)
def test_optimisers_match_pytorch(x64, options, make):
    torch = pytest.importorskip("torch")
    chain = rnn.make_optimizer(rnn.TrainSettings(lr=0.1, clip=1.0, schedule="constant", **options))
    params = np.random.default_rng(0).normal(size=(3, 2))
    state, theirs = chain.init(params), torch.tensor(params, requires_grad=True)
    optimizer = make(torch.optim, [theirs])
    for _ in range(5):
        updates, state = chain.update(params**3, state, params)
        params, theirs.grad = optax.apply_updates(params, updates), theirs.detach() ** 3
        (torch.nn.utils.clip_grad_value_ if "clip_by" in options else torch.nn.utils.clip_grad_norm_)([theirs], 1.0)
        optimizer.step()
    assert_close(params, theirs.detach(), 1e-5)


def test_schedules():
    def rates(steps, **options):
        return [float(make_schedule(rnn.TrainSettings(lr=1.0, steps=110, **options))(step)) for step in steps]

    assert rates([0, 10, 60, 110], warmup=10) == pytest.approx([1 / 11, 1, 0.505, 0.01], rel=1e-4)
    assert rates([0, 29, 30, 39, 40], schedule="step", decay_every=10, decay_after=20) == [1, 1, 0.5, 0.5, 0.25]
    assert rates([0, 100], schedule="constant") == [1, 1]


@pytest.mark.parametrize(
    "options", [{"lr": 0}, {"lr": float("nan")}, {"steps": 0}, {"optimizer": "lion"}, {"beta1": 1}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(rnn.InputError, match=next(iter(options))):
        rnn.TrainSettings(**options)
