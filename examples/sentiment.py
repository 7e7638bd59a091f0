"""Sentence sentiment (SST-2), without pretrained vectors."""

import jax
import numpy as np
from sources import arguments

import rnn_jax as rnn

options = arguments(__doc__, steps=1500)
rnn.use_all_cores()

parts = [
    rnn.data.read_text(rnn.data.fetch(f"sst2/stsa.binary.{p}", options.data), "latin-1").strip().split("\n")
    for p in ("train", "dev", "test")
]
words = rnn.data.Vocabulary.build(" ".join(line[2:] for line in parts[0]), "word")
train, dev, test = (
    rnn.data.Buckets([{"inputs": np.int32(words.encode(line[2:])), "targets": int(line[0])} for line in part], 32)
    for part in parts
)
embedding = rnn.Embedding(64, table_init=rnn.initializers.Gaussian(0.02))
model = rnn.Classifier(rnn.Stack([embedding, rnn.Bidirectional(rnn.GRU(48))], dropout=0.6), 2, "mean", dropout=0.5)


def batches(step):
    """Two words in five become unknown, so that no single one can be relied on."""
    batch = train(step)
    return batch | {"inputs": batch["inputs"] * (np.random.default_rng(step).random(batch["inputs"].shape) > 0.4)}


settings = rnn.TrainSettings(steps=options.steps, lr=0.003, eval_every=100)
params = model.init(jax.random.key(0), len(words))
trained = rnn.train(model.loss, params, batches, settings, validate=lambda p: 1 - rnn.evaluate(model.accuracy, p, dev))
print(f"test accuracy {rnn.evaluate(model.accuracy, trained.best_params, test):.1%}")
