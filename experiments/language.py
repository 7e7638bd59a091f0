"""The small language models that several experiments train."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np

import rnn_jax as rnn


class Fitted(NamedTuple):
    model: rnn.LanguageModel
    params: dict  # at the lowest validation loss if that was followed, else the last; None if the run diverged
    history: object


class Corpus:
    """Tiny Shakespeare's characters by default, with the halves of its last tenth as validation and test parts."""

    def __init__(self, study, name="tinyshakespeare", unit="char", max_size=None, training_size=None):
        self.study, self.width = study, study.size(128, 8)
        self.vocabulary, training, *held_out = study.tokens(name, unit, max_size)
        self.training = training[:training_size]
        self.validation, self.test = held_out if len(held_out) == 2 else np.array_split(held_out[0], 2)

    def model(self, layer, **options):
        return rnn.LanguageModel(len(self.vocabulary), layer, **{"embedding_size": self.width} | options)

    def init(self, model, seed, prior=True):
        return initialise(model, jax.random.key(seed), tuple(self.vocabulary.count(self.training)) if prior else None)

    def fit(self, model, seed, *, params=None, loss=None, carry=True, batch=32, window=32, steps=600, **settings):
        """Adam under a cosine schedule, unless `settings` say otherwise. The seed also shifts the text."""
        settings = rnn.TrainSettings(steps=self.study.size(steps, 4), seed=seed, **settings)
        windows = rnn.data.Windows(np.roll(self.training, 1009 * seed), batch, window)
        try:
            trained = rnn.train(
                loss or model.loss,
                self.init(model, seed) if params is None else params,
                windows,
                settings,
                state=model.initial_state((batch,)) if carry else None,
                validate=functools.partial(score, model, self.validation[:32_769]) if settings.eval_every else None,
                progress=False,
            )
        except rnn.Diverged:
            return Fitted(model, None, None)
        return Fitted(model, trained.best_params, trained.history)

    def loss(self, fitted, part="test"):
        return math.inf if fitted.params is None else score(fitted.model, getattr(self, part), fitted.params)

    def tuned(self, fit, start):
        """From `fit(seed, rate)`: the best rate, each seed's run at it, and the validation loss of each rate tried.

        The rate is doubled or halved from `start` until, on the first seed, both of its neighbours are worse.
        """
        first, losses, best = functools.cache(functools.partial(fit, 0)), {}, start
        while untried := [r for r in self.study.size((best, best / 2, best * 2), (start,)) if r not in losses]:
            losses |= {rate: np.nan_to_num(self.loss(first(rate), "validation"), nan=np.inf) for rate in untried}
            best = min(losses, key=losses.get)
        return best, [first(best), *(fit(seed, best) for seed in self.study.seeds[1:])], dict(sorted(losses.items()))

    def sequences(self, length, rows=256):
        return rnn.data.Windows(self.test, self.study.size(rows, 4), length)(0)


def score(model, tokens, params):
    return rnn.evaluate(model.loss, params, rnn.data.evaluation_windows(tokens), model.initial_state)


@functools.partial(jax.jit, static_argnums=(0, 2))
def initialise(model, key, counts):
    return model.init(key, counts)


@functools.partial(jax.jit, static_argnums=0)
def gradient_by_lag(layer, params, batch):
    """The gradient of the last token's loss. Entry k of a state's curve is the state k + 1 steps before that output."""

    def loss(hs):
        readout = params["readout"]
        return rnn.losses.linear_cross_entropy(hs[-1], readout["w"], readout["b"], batch["targets"][-1], reduce="sum")

    return rnn.gradient_by_lag(layer, params["layer"], params["embedding"][batch["inputs"]], loss, passes=1)
