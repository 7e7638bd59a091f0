"""Do teacher forcing, a causal convolution or attention make a forecast lag less behind the truth?"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
WIDTH, WINDOW, HORIZON, BATCH = study.size(32, 4), 48, 6, 64
GRU, DELAYS = rnn.GRU(WIDTH), range(2 * HORIZON + 1)


@dataclass(frozen=True)
class Decoder:
    """A cell that forecasts the next change from the previous value: the true one, or its own."""

    attention: bool

    def initial_state(self, batch_shape):
        return GRU.initial_state(batch_shape), jnp.zeros((*batch_shape, 1))

    def step(self, params, state, x):
        hidden, previous = state
        hidden, h = GRU.step(params["decoder"], hidden, previous)
        context = rnn.attend(h, params["memory"], params["memory"])[0] if self.attention else jnp.zeros_like(h)
        y = previous + rnn.Linear(1)(params["head"], jnp.concatenate([h, context], -1))
        return (hidden, jnp.where(x["forced"], x["truth"], y)), y


@dataclass(frozen=True)
class Model:
    forcing: float
    convolution: bool = False
    attention: bool = False

    @property
    def encoder(self):
        return rnn.Stack([rnn.CausalConv(WIDTH, 5)] * self.convolution + [GRU])

    def init(self, key):
        keys = jax.random.split(key, 3)
        return {
            "encoder": self.encoder.init(keys[0], 1),
            "decoder": GRU.init(keys[1], 1),
            "head": rnn.Linear(1).init(keys[2], 2 * WIDTH),
        }

    def predict(self, params, batch, key=None):
        """Without a key the decoder reads only its own forecasts. Each window is centred on its mean."""
        level, shape = batch["inputs"].mean(0), batch["targets"].shape
        past = batch["inputs"] - level
        states, memory = rnn.unroll(self.encoder, params["encoder"], past)
        forced = jnp.zeros(shape, bool) if key is None else jax.random.bernoulli(key, self.forcing, shape)
        steps = {"truth": batch["targets"] - level, "forced": forced}
        return (
            level + rnn.unroll(Decoder(self.attention), params | {"memory": memory}, steps, (states[-1], past[-1]))[1]
        )

    def loss(self, params, batch, key=None):
        return rnn.losses.mse(self.predict(params, batch, key), batch["targets"])


def windows(series, starts):
    return {
        "inputs": series[starts + np.arange(-WINDOW, 0)[:, None], None],
        "targets": series[starts + np.arange(HORIZON)[:, None], None],
    }


def figures(predicted, batch):
    """Of the furthest forecast. Its lag is the delay of the truth that it follows best. Its echo is the share of the
    last known value when it is fitted as a mix of that value and the truth: 1 for a mere repetition, 0 if it is right.
    """
    predicted = np.asarray(predicted)
    furthest, truth, last = (v[-1, :, 0] for v in (predicted, batch["targets"], batch["inputs"]))
    times = np.arange(DELAYS[-1], len(truth))
    correlations = [np.corrcoef(furthest[times], truth[times - delay])[0, 1] for delay in DELAYS]
    return {
        "lag, hours": np.argmax(correlations),
        "echo": np.dot(furthest - truth, last - truth) / np.dot(last - truth, last - truth),
        "test MSE": np.mean((predicted - batch["targets"]) ** 2),
        "curve": correlations,
    }


def measure(column):
    if study.quick:
        values = np.sin(np.arange(14_400) * np.pi / 12)
    else:
        values = rnn.data.read_table(
            rnn.data.fetch("ett/ETTh1.csv", study.options.data), (column.lower(),), ()
        ).columns[column.lower()]
    series = ((values - values[:8640].mean()) / values[:8640].std()).astype(np.float32)
    validation, test = (windows(series, np.arange(start, start + 2880 - HORIZON)) for start in (8640, 11_520))
    models = {f"forcing {chance}": Model(chance) for chance in (1.0, 0.8, 0.5, 0.0)}
    models |= {
        "forcing 1.0, convolution": Model(1.0, convolution=True),
        "forcing 1.0, attention": Model(1.0, attention=True),
    }

    def report(name, runs):
        study.row("lag", {"series": column, "model": name}, runs)
        study.line(
            Plot(f"{column}, {HORIZON} hours ahead", "delay of the truth, hours", "correlation with the forecast"),
            name,
            DELAYS,
            [run["curve"] for run in runs],
        )

    report("repeat the last value", [figures(np.broadcast_to(test["inputs"][-1], test["targets"].shape), test)])
    for name, model in study.each(models):
        runs = []
        for seed in study.seeds:
            trained = rnn.train(
                model.loss,
                model.init(jax.random.key(seed)),
                lambda step, seed=seed: windows(
                    series, np.random.default_rng([seed, step]).integers(WINDOW, 8640 - HORIZON, BATCH)
                ),
                rnn.TrainSettings(steps=study.size(1000, 4), lr=0.01, seed=seed, eval_every=study.size(100, 2)),
                validate=functools.partial(rnn.evaluate, model.loss, batches=[validation]),
                progress=False,
            )
            runs.append(figures(jax.jit(model.predict)(trained.best_params, test), test))
        report(name, runs)


@study.part
def load():
    """A load, with a strong daily cycle."""
    measure("HUFL")


@study.part
def temperature():
    """The oil's temperature, which wanders."""
    measure("OT")


study.run()
