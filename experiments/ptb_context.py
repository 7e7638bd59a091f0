"""How much of its context does a word model use, and what does it lose when the cue is over 20 words back?

A cued word is one outside the 200 commonest that last occurred at most 100 words earlier; that occurrence is its cue.
"""

import functools

import jax
import numpy as np
from language import Corpus
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
text = Corpus(study, "ptb", "word", max_size=5000)
COMMON, CONTEXT, ROWS = study.size(200, 10), 128, study.size(512, 16)
CONTEXTS, DISTANCES = (1, 2, 4, 8, 16, 32, 64, 128), {"1 to 20": (1, 20), "21 to 100": (21, 100)}


@functools.partial(jax.jit, static_argnums=0)
def score_last(model, params, inputs, mask, targets):
    _, hs = rnn.unroll(model.layer, params["layer"], params["embedding"][inputs], mask=mask)
    logits = hs[-1] @ params["embedding"].T + params["readout"]["b"]
    rank = (logits > jax.numpy.take_along_axis(logits, targets[:, None], 1)).sum(1)
    return rnn.losses.cross_entropy(logits, targets, reduce="none"), rank


def predict(run, places, context=CONTEXT, hidden_cues=None):
    """The loss and the rank of the test words at `places`, each from a zero state and the words before it."""
    inputs = text.test[places + np.arange(-CONTEXT, 0)[:, None]].astype(np.int32)
    targets = text.test[places].astype(np.int32)
    if hidden_cues is not None:  # every earlier occurrence becomes another row's word, which is about as rare
        inputs = np.where(inputs == targets, hidden_cues, inputs)
    mask = np.broadcast_to(np.arange(CONTEXT)[:, None] >= CONTEXT - context, inputs.shape)
    blocks = [slice(start, start + ROWS) for start in range(0, len(places), ROWS)]
    return np.concatenate([score_last(run.model, run.params, inputs[:, b], mask[:, b], targets[b]) for b in blocks], 1)


def cue_distances():
    last_seen, distances = {}, np.zeros(len(text.test), int)
    for place, word in enumerate(text.test.tolist()):
        if word >= COMMON and word in last_seen and place >= CONTEXT:
            distances[place] = place - last_seen[word]
        last_seen[word] = place
    return distances


@study.part
def context():
    rng, distances = np.random.default_rng(0), cue_distances()
    anywhere = rng.integers(CONTEXT, len(text.test), 8 * ROWS)
    for name, (cell, lr) in study.each({"RNN": (rnn.RNN, 0.004), "LSTM": (rnn.LSTM, 0.016)}):
        model = text.model(cell(text.width), tied=True)
        fitted = [
            text.fit(model, seed, lr=lr, optimizer="adamw", batch=16, window=CONTEXT, steps=900) for seed in study.seeds
        ]
        curves = [[predict(run, anywhere, context)[0].mean() for context in CONTEXTS] for run in fitted]
        study.line(Plot("Penn Treebank", "words of context", "test loss", "x"), name, CONTEXTS, curves)
        study.row(
            "context",
            {"cell": name},
            [
                {f"{k} words": loss for k, loss in zip(CONTEXTS, curve, strict=True) if k in (2, 8, 16, 32, 128)}
                for curve in curves
            ],
        )
        for label, (near, far) in DISTANCES.items():
            places = np.flatnonzero((distances >= near) & (distances <= far))
            others, runs = rng.permutation(text.test[places]).astype(np.int32), []
            for run in fitted:
                (loss, rank), (uncued_loss, _) = predict(run, places), predict(run, places, hidden_cues=others)
                runs.append(
                    {
                        "top 1, %": 100 * np.mean(rank < 1),
                        "top 10, %": 100 * np.mean(rank < 10),
                        "nats gained from the cue": np.mean(uncued_loss - loss),
                    }
                )
            study.row("cues", {"cell": name, "cue's distance": label, "words": len(places)}, runs)


study.run()
