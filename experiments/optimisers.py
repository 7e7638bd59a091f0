"""Which optimiser, beta1, batch size and schedule train a character model best, each at its own best rate?"""

import numpy as np
from language import Corpus
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
text = Corpus(study)
LSTM = text.model(rnn.LSTM(text.width))


def compare(title, cases):
    """`cases` maps a label to a model, a first rate to try, and settings."""
    for label, (model, start, settings) in study.each(cases):
        rate, fitted, tried = text.tuned(
            lambda seed, lr, model=model, settings=settings: text.fit(model, seed, lr=lr, **settings), start
        )
        runs = [{"test loss": text.loss(run)} for run in fitted]
        if title == "schedule":
            runs = [
                figures | {"last rate over peak": run.history["lr"][-1] / rate}
                for figures, run in zip(runs, fitted, strict=True)
            ]
        study.row(title, {title: label, "best rate": rate}, runs)
        study.line(Plot(f"By {title}", "peak rate", "validation loss", "x"), label, list(tried), [list(tried.values())])


@study.part
def optimiser():
    starts = {"sgd": 4.0, "momentum": 1.0, "nesterov": 1.0, "adam": 0.016}
    cases = {f"{name}, LSTM": (LSTM, start, {"optimizer": name}) for name, start in starts.items()}
    cases |= {"adam, GRU": (text.model(rnn.GRU(text.width)), 0.016, {})}
    compare("optimiser", cases | {"adam, RNN": (text.model(rnn.RNN(text.width)), 0.008, {})})


@study.part
def beta1():
    compare("beta1", {str(beta): (LSTM, 0.016, {"beta1": beta}) for beta in (0.5, 0.7, 0.8, 0.9, 0.95)})


@study.part
def schedule():
    steady = {"schedule": "constant", "warmup": 30}
    cases = {
        "constant": steady,
        "cosine": {},
        "plateau": steady | {"schedule": "plateau", "eval_every": 25, "plateau_patience": 1},
        "norm-driven, clip 5": steady | {"norm_control": True},
        "norm-driven, clip 0.25": steady | {"norm_control": True, "clip": 0.25},
    }
    compare("schedule", {label: (LSTM, 0.016, settings) for label, settings in cases.items()})


@study.part
def batch():
    """At one constant rate. Oscillation is the standard deviation of a loss's changes in the run's second half."""
    sizes, swings = study.size((4, 8, 16, 32, 64, 128), (8,)), []
    for size in sizes:
        runs = []
        for seed in study.seeds:
            run = text.fit(
                LSTM, seed, lr=0.008, schedule="constant", batch=size, steps=400, eval_every=study.size(10, 1)
            )
            losses = {"training": run.history["loss"], "validation": list(run.history.validation.values())}
            runs.append(
                {f"{part} oscillation": np.diff(v[len(v) // 2 :]).std() for part, v in losses.items()}
                | {"test loss": text.loss(run)}
            )
        study.row("batch", {"batch": size}, runs)
        swings.append(runs)
    for part in ("training", "validation"):
        curves = np.transpose([[run[f"{part} oscillation"] for run in runs] for runs in swings])
        study.line(Plot("By batch size", "batch", "oscillation", "xy"), f"{part} loss", sizes, curves)


study.run()
