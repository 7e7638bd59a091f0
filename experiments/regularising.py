"""How much perplexity do dropout and a warm-up save a word model that overfits?"""

import functools

import numpy as np
from language import Corpus
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
text = Corpus(study, "ptb", "word", max_size=2000, training_size=100_000)
STEPS, WARMUP = 1000, 100  # ten passes over the text


def fit(seed, lr, dropout, warmup):
    """The run is kept at its lowest validation loss, so the baseline has early stopping."""
    model = text.model(rnn.LSTM(text.width), dropout=dropout)
    return text.fit(model, seed, lr=lr, steps=STEPS, warmup=study.size(warmup, 1), eval_every=study.size(100, 2))


@study.part
def dropout():
    for dropout, warmup in study.each([(0, 0), (0, WARMUP), (0.2, WARMUP), (0.3, 0), (0.3, WARMUP), (0.5, WARMUP)]):
        rate, fitted, _ = text.tuned(
            functools.partial(fit, dropout=dropout, warmup=warmup), 0.008 if dropout else 0.004
        )
        curves = [np.exp(list(run.history.validation.values())) for run in fitted]
        runs = [
            {
                "test perplexity, best step": np.exp(text.loss(run)),
                "validation, best step": curve.min(),
                "validation, last step": curve[-1],
            }
            for run, curve in zip(fitted, curves, strict=True)
        ]
        study.row("dropout", {"dropout": dropout, "warm-up": warmup, "rate": rate}, runs)
        study.line(
            Plot("100,000 words of Penn Treebank", "step", "validation perplexity"),
            f"dropout {dropout}, warm-up {warmup}",
            list(fitted[0].history.validation),
            curves,
        )


study.run()
