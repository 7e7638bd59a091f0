"""Does unmasked padding harm a model, and does a loss on every step train it better than a loss on the last?"""

import functools

import jax
import numpy as np
from language import Corpus
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
WORDS, BATCH, LENGTH = 5000, 64, 56  # the longest sentence has 56 words
NET = rnn.Stack(
    [rnn.Embedding(32, table_init=rnn.initializers.Gaussian(0.1)), rnn.LSTM(study.size(64, 8)), rnn.Linear(2)]
)


@functools.cache
def sentences():
    """SST-2's training, validation and test parts, padded at the end with the id 0, which no word has."""
    if study.quick:
        parts = [[f"{k % 2} {'a ' * (k % 7)}{('bad', 'good')[k % 2]}" for k in range(128)]] * 3
    else:
        files = [rnn.data.fetch(f"sst2/stsa.binary.{part}", study.options.data) for part in ("train", "dev", "test")]
        parts = [rnn.data.read_text(file).strip().split("\n") for file in files]
    vocabulary = rnn.data.Vocabulary.build(" ".join(line[2:] for line in parts[0]), "word", WORDS - 1)
    padded = [
        rnn.data.pad([vocabulary.ids(line.split()[1:]).astype(np.int32) + 1 for line in part], LENGTH) for part in parts
    ]
    return [
        {"inputs": ids, "mask": mask, "targets": np.array([int(line[0]) for line in part])}
        for (ids, mask), part in zip(padded, parts, strict=True)
    ]


def loss(params, batch, masked, reduce):
    mask = batch["mask"] if masked else None
    logits = rnn.unroll(NET, params, batch["inputs"], mask=mask)[1]
    return rnn.losses.cross_entropy(logits, jax.numpy.broadcast_to(batch["targets"], logits.shape[:-1]), mask, reduce)


def accuracy(params, batch, masked, extra=0):
    """Of the answer at the last step: with a mask, the last word's; without, the last padding step's."""
    inputs, mask = (np.pad(batch[name], [(0, extra), (0, 0)]) for name in ("inputs", "mask"))
    logits = np.asarray(rnn.unroll(NET, params, inputs, mask=mask if masked else None)[1])
    last = mask.sum(0) - 1 if masked else -1
    return 100 * np.mean(logits[last, np.arange(mask.shape[1])].argmax(-1) == batch["targets"])


def fit(seed, lr, masked, reduce):
    training, validation, _ = sentences()

    def batches(step):
        rows = np.random.default_rng([seed, step]).integers(len(training["targets"]), size=BATCH)
        return {name: v[..., rows] for name, v in training.items()}

    settings = rnn.TrainSettings(steps=study.size(600, 4), lr=lr, seed=seed, eval_every=study.size(25, 2))
    return rnn.train(
        functools.partial(loss, masked=masked, reduce=reduce),
        NET.init(jax.random.key(seed), WORDS),
        batches,
        settings,
        validate=lambda params: 100 - accuracy(params, validation, masked),
        progress=False,
    )


@study.part
def sentiment():
    test = sentences()[2]
    for masked, reduce in study.each([(True, "last"), (True, "mean"), (False, "last"), (False, "mean")]):
        trials = {lr: fit(0, lr, masked, reduce) for lr in study.size((0.003, 0.01, 0.03), (0.01,))}
        lr = min(trials, key=lambda lr, trials=trials: min(trials[lr].history.validation.values()))
        fitted = [trials[lr], *(fit(seed, lr, masked, reduce) for seed in study.seeds[1:])]
        labels = {
            "padding": "masked" if masked else "unmasked",
            "loss on": "the last step" if reduce == "last" else "every step",
        }
        runs = [
            {
                "test accuracy, %": accuracy(run.best_params, test, masked),
                "with 200 more padding steps": accuracy(run.best_params, test, masked, 200),
            }
            for run in fitted
        ]
        study.row("sentiment", labels | {"rate": lr}, runs)
        curves = [100 - np.array(list(run.history.validation.values())) for run in fitted]
        study.line(
            Plot("SST-2", "step", "validation accuracy, %"),
            ", ".join(labels.values()),
            list(fitted[0].history.validation),
            curves,
        )


@study.part
def characters():
    text = Corpus(study)
    model = text.model(rnn.LSTM(text.width))
    for label, reduce in study.each({"every step": "mean", "the last step": "last"}):

        def reduced(params, batch, state, reduce=reduce):
            state, logits = model.logits(params, batch["inputs"], state)
            return rnn.Loss(rnn.losses.cross_entropy(logits, batch["targets"], reduce=reduce), state)

        lr, fitted, _ = text.tuned(
            lambda seed, lr, reduced=reduced: text.fit(model, seed, loss=reduced, lr=lr),
            0.016 if reduce == "mean" else 0.008,
        )
        study.row("characters", {"loss on": label, "rate": lr}, [{"test loss": text.loss(run)} for run in fitted])


study.run()
