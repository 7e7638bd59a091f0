"""Does the small LSTM of Zaremba, Sutskever and Vinyals (2014) reach its 114.5 test perplexity on Penn Treebank?"""

import functools
import time

import jax
import numpy as np
from language import score
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
WIDTH, WINDOW, BATCH, EPOCHS = study.size(200, 16), 20, 20, study.size(13, 2)


@study.part
def small_lstm():
    start = time.monotonic()
    vocabulary, training, validation, test = study.tokens("ptb", "word")
    windows = rnn.data.Windows(training, BATCH, WINDOW)
    epoch = windows.steps_per_epoch
    model = rnn.LanguageModel(len(vocabulary), rnn.Stack([rnn.LSTM(WIDTH)] * 2), WIDTH)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    params = jax.tree.map(lambda p: rng.uniform(-0.1, 0.1, p.shape).astype(p.dtype), shapes)

    def summed_over_time(params, batch, state):
        loss = model.loss(params, batch, state)
        return loss._replace(value=loss.value * WINDOW)

    # Four epochs at a rate of 1; each later epoch has half the rate of the one before.
    settings = rnn.TrainSettings(
        steps=EPOCHS * epoch,
        optimizer="sgd",
        lr=1,
        clip=5,
        schedule="step",
        decay_after=3 * epoch,
        decay_every=epoch,
        eval_every=epoch,
    )
    trained = rnn.train(
        summed_over_time,
        params,
        windows,
        settings,
        state=model.initial_state((BATCH,)),
        validate=functools.partial(score, model, validation),
    )
    curve = np.exp(list(trained.history.validation.values()))
    figures = {"validation perplexity": curve[-1], "test perplexity": np.exp(score(model, test, trained.params))}
    study.row("result", {"model": f"2 x {WIDTH} LSTM"}, [figures | {"minutes": (time.monotonic() - start) / 60}])
    study.line(Plot("Penn Treebank", "epoch", "validation perplexity"), "LSTM", range(1, EPOCHS + 1), [curve])


study.run()
