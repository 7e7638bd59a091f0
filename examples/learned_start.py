"""A cell of one's own, whose initial state is learned: after each reset it must draw a wave that no input describes."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from sources import arguments

import rnn_jax as rnn

options = arguments(__doc__, steps=500)
TIME, BATCH = 40, 16


@dataclass(frozen=True)
class Leaky:
    """h' = h + a (tanh(x W + h U) - h), with a learned rate a for each unit. It has no bias, so zero stays zero."""

    size: int

    def init(self, key, input_size):
        w = jax.random.normal(key, (input_size + self.size, self.size)) / self.size**0.5
        return {"w": w, "rate": jnp.zeros(self.size)}

    def initial_state(self, batch_shape):
        return jnp.zeros((*batch_shape, self.size))

    def step(self, params, h, x):
        h += jax.nn.sigmoid(params["rate"]) * (jnp.tanh(jnp.concatenate([x, h], -1) @ params["w"]) - h)
        return h, h


net = rnn.Stack([Leaky(16), rnn.Linear(1)])


def batches(step):
    reset, steps = np.random.default_rng(step).random((TIME, BATCH)) < 0.1, np.arange(TIME)[:, None]
    since_reset = steps - np.maximum.accumulate(np.where(reset, steps, 0))
    return {"inputs": np.zeros((TIME, BATCH, 1)), "reset": reset, "targets": np.cos(since_reset / 2)[..., None]}


def loss(params, batch):
    start = rnn.broadcast_state(params.get("start", net.initial_state(())), (BATCH,))
    _, ys = rnn.unroll(net, params["net"], batch["inputs"], start, reset=batch["reset"], restart=start)
    return rnn.losses.mse(ys, batch["targets"])


key = jax.random.key(0)
for name, start in {"a zero start": {}, "a learned start": {"start": rnn.random_state(net, key)}}.items():
    trained = rnn.train(
        loss, {"net": net.init(key, 1)} | start, batches, rnn.TrainSettings(steps=options.steps, lr=0.03)
    )
    print(f"{name}: test MSE {rnn.evaluate(loss, trained.params, [batches(10**6)]):.4f}")
