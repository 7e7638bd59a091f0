"""What does clipping do for 600-step windows, and does it or per-step normalisation help a vanishing gradient?"""

import logging

import numpy as np
from language import Corpus
from memory_tasks import CHECK_EVERY, Adding, solve
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
logging.getLogger("rnn_jax").setLevel(logging.ERROR)  # skipped steps are expected here
text, WINDOW = Corpus(study), study.size(600, 20)
LIMITS = {
    "none": ("norm", 0),
    "norm 5": ("norm", 5),
    "norm 3": ("norm", 3),
    "norm 1": ("norm", 1),
    "value 5": ("value", 5),
    "value 0.1": ("value", 0.1),
}
# Each range of rates starts where training without clipping is still stable.
REGIMES = {
    ("tanh", "sgd"): (2.0, 4.0, 8.0),
    ("tanh", "adam"): (0.02, 0.04, 0.08),
    ("relu", "adam"): (0.005, 0.01, 0.02),
}


def spikes(losses):
    """How often the loss jumps to over 1.1 times the median of the 10 steps before."""
    high = np.array([not losses[k] <= 1.1 * np.median(losses[k - 10 : k]) for k in range(10, len(losses))], int)
    return int((np.diff(high, prepend=0) > 0).sum())


@study.part
def stability():
    """A run has diverged if it ends no better than the characters' frequencies alone."""
    counts = text.vocabulary.count(text.training) + 1
    frequencies_loss = -np.log(counts / counts.sum())[text.test].mean()
    for (activation, optimizer), rates in study.each(REGIMES):
        model, regime = text.model(rnn.RNN(text.width, activation)), f"{activation}, {optimizer}"
        for name, (by, limit) in study.each(LIMITS):
            runs = []
            for seed in study.seeds:
                options = {"optimizer": optimizer, "clip_by": by, "clip": limit, "schedule": "constant"}
                fitted = [text.fit(model, seed, lr=lr, batch=4, window=WINDOW, steps=200, **options) for lr in rates]
                losses, finished = [text.loss(run) for run in fitted], [run.history for run in fitted if run.history]
                runs.append(
                    {"diverged, of 3": sum(not loss < frequencies_loss for loss in losses)}
                    | {"spikes": sum(spikes(history["loss"]) for history in finished)}
                    | {"steps clipped, %": 100 * np.mean([history["clipped"].mean() for history in finished] or [0])}
                    | {f"loss, {rate} rate": loss for rate, loss in zip(("low", "middle", "high"), losses, strict=True)}
                    | {"losses": losses}
                )
            study.row("stability", {"RNN": regime, "limit": name}, runs)
            study.line(
                Plot(f"{WINDOW}-step windows: {regime}", "rate", "test loss", "xy"),
                name,
                rates,
                [run["losses"] for run in runs],
            )


@study.part
def vanishing():
    """The adding task, with a tanh RNN that starts with a spectral radius of 0.5."""
    cell = rnn.RNN(study.size(64, 8), recurrent_init=rnn.initializers.SpectralRadius(0.5))
    cures = {
        "no clipping": {"clip": 0},
        "clip the norm to 1": {},
        "and clip at each step": {"rescale": rnn.Rescale("clip", 0.01)},
        "and normalise at each step": {"rescale": rnn.Rescale("normalize", 0.01)},
    }
    lengths = study.size((20, 50, 100), (10,))
    for name, options in study.each(cures):
        by_length = [
            solve(Adding, cell, n, study.seeds, study.size(4000, CHECK_EVERY), 0.003, **options) for n in lengths
        ]
        errors = np.transpose([[run["error"] for run in runs] for runs in by_length])
        study.row(
            "vanishing",
            {"gradient": name},
            [{f"MSE, T = {n}": e for n, e in zip(lengths, run, strict=True)} for run in errors],
        )
        study.line(Plot("Adding, from a vanishing start", "length", "held-out MSE"), name, lengths, errors)


study.run()
