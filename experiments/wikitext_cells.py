"""How do an RNN, an LSTM and a GRU compare on WikiText-2, in size, perplexity and speed?"""

import time

import jax
import numpy as np
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__, full="train at the claimed sizes, which wants a GPU")
CELLS = {"rnn": rnn.RNN, "lstm": rnn.LSTM, "gru": rnn.GRU}
# The claim gives counts and no architecture. Three tied layers of 424 units come within 2% of all three counts.
FULL = {"hidden": 424, "layers": 3, "dropout": 0.4, "steps": 30_000}
SMALL = {"hidden": 128, "layers": 2, "dropout": 0.1, "steps": 3060}
SIZE = study.size(FULL if study.options.full else SMALL, {"hidden": 8, "layers": 1, "steps": 4})
BATCH, WINDOW, WORDS = 64, 32, 33_278


def train(cell, **changes):
    training, validation, test = study.files("wikitext-2")
    recipe = {"unit": "word", "tied": True, "batch": BATCH, "window": WINDOW, "beta1": 0.9, "warmup": None}
    settings = rnn.TextSettings(cell=cell, **recipe | SIZE | changes)
    return rnn.train_text(training, settings, validation=validation, test=test)


def compare(cell):
    """The rate is chosen by the validation loss of short runs on the 2,000 commonest words."""
    rates = study.size((0.003, 0.006, 0.012, 0.024), (0.01,))
    trials = {
        lr: train(cell, lr=lr, steps=SIZE["steps"] // 8 + 1, max_vocabulary=2000).evaluate()["loss"] for lr in rates
    }
    study.row("rates", {"cell": cell.upper()}, [{f"loss at {lr}": loss for lr, loss in trials.items()}])
    start, lr = time.monotonic(), min(trials, key=trials.get)
    run = train(cell, lr=lr, eval_every=SIZE["steps"] // 12 + 1)
    figures = {f"{part} perplexity": run.evaluate(part=part)["perplexity"] for part in ("validation", "test")}
    figures |= {
        "million parameters": rnn.count_parameters(run.params) / 1e6,
        "minutes": (time.monotonic() - start) / 60,
    }
    study.row("quality", {"cell": cell.upper(), "rate": lr}, [figures])
    steps, losses = zip(*run.history.validation.items(), strict=True)
    study.line(Plot("WikiText-2", "step", "validation perplexity", "y"), cell.upper(), steps, [np.exp(losses)])


@study.part
def plain():
    compare("rnn")


@study.part
def lstm():
    compare("lstm")


@study.part
def gru():
    compare("gru")


@study.part
def speed():
    """Whole updates at the claimed sizes, the cells taking turns. Run it on an idle machine."""
    width, words, batch, window = study.size((FULL["hidden"], WORDS, 20, 35), (8, 50, 4, 4))
    windows = rnn.data.Windows(np.random.default_rng(0).integers(words, size=100_000), batch, window)
    runs = {cell: [] for cell, _ in study.each(CELLS)}
    for seed in study.seeds:
        for cell in runs:
            model = rnn.LanguageModel(words, rnn.Stack([CELLS[cell](width)] * FULL["layers"]), width, tied=True)
            params, stamps = model.init(jax.random.key(seed)), []
            rnn.train(
                model.loss,
                params,
                windows,
                rnn.TrainSettings(steps=20),
                callback=lambda _, stamps=stamps: stamps.append(time.monotonic()),
                progress=False,
            )
            rate = 1 / np.median(np.diff(stamps[2:12]))  # the last records arrive together
            runs[cell].append({"million parameters": rnn.count_parameters(params) / 1e6, "steps a second": rate})
    for cell, figures in runs.items():
        study.row("speed", {"cell": cell.upper()}, figures)


study.run("wikitext_cells_full" if study.options.full else None)
