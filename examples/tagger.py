"""A BiLSTM part-of-speech tagger on UD English EWT."""

import jax
import numpy as np
from sources import arguments

import rnn_jax as rnn

options = arguments(__doc__, steps=1500)
rnn.use_all_cores()


def sentences(part):
    for block in (
        rnn.data.read_text(rnn.data.fetch(f"ud-ewt/en_ewt-ud-{part}.conllu", options.data), "utf-8")
        .strip()
        .split("\n\n")
    ):
        yield [(row[1], row[3]) for row in (line.split("\t") for line in block.split("\n")) if row[0].isdigit()]


def features(word):
    """The word, and what is left to go by when it is unknown."""
    shape = "".join("A" if c.isupper() else "a" if c.islower() else "0" if c.isdigit() else "." for c in word[:3])
    return [f"word {word.lower()}", f"end {word[-3:].lower()}", f"end2 {word[-2:].lower()}", f"shape {shape}"]


parts = {part: list(sentences(part)) for part in ("train", "dev", "test")}
known = rnn.data.Vocabulary(("<unk>", *sorted({f for s in parts["train"] for word, _ in s for f in features(word)})))
tags = sorted({tag for sentence in parts["train"] for _, tag in sentence})
train, dev, test = (
    rnn.data.Buckets(
        [
            {"inputs": np.int32([known.ids(features(w)) for w, _ in s]), "targets": [tags.index(t) for _, t in s]}
            for s in part
        ],
        32,
    )
    for part in parts.values()
)
embedding, tagger = (
    rnn.Embedding(64, table_init=rnn.initializers.Gaussian(0.1)),
    rnn.Tagger(rnn.Bidirectional(rnn.LSTM(96)), len(tags), dropout=0.3),
)


def embed(params, batch):
    return batch | {"inputs": embedding(params["embedding"], batch["inputs"]).sum(-2)}


def loss(params, batch, key):
    hidden = jax.random.bernoulli(jax.random.fold_in(key, 9), np.array([0.2, 0.05, 0, 0]), batch["inputs"].shape)
    return tagger.loss(params, embed(params, batch | {"inputs": batch["inputs"] * ~hidden}), key)


def accuracy(params, batch):
    return tagger.accuracy(params, embed(params, batch))


key = jax.random.key(0)
params = tagger.init(key, 64) | {"embedding": embedding.init(key, len(known))}
settings = rnn.TrainSettings(steps=options.steps, lr=0.01)
trained = rnn.train(loss, params, train, settings, validate=lambda p: 1 - rnn.evaluate(accuracy, p, dev))
print(f"test accuracy {rnn.evaluate(accuracy, trained.best_params, test):.2%}")
