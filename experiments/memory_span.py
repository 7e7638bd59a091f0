"""Over how many steps can each cell learn to hold something?"""

import numpy as np
from memory_tasks import CHECK_EVERY, Adding, Copy, solve
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
WIDTH, UPDATES = study.size(64, 8), study.size(3000, CHECK_EVERY)
# Each cell for a length, and the rates to try.
CELLS = {
    "RNN": (lambda length: rnn.RNN(WIDTH), (0.001, 0.003)),
    "LSTM": (lambda length: rnn.LSTM(WIDTH), (0.003, 0.01)),
    "LSTM, chrono": (lambda length: rnn.LSTM(WIDTH, chrono=length), (0.003, 0.01)),
}


def grow(task, lengths):
    """Lengthen the task until most seeds fail. At each length, a seed of its own chooses the rate."""
    title = task.__name__
    for name, (cell, rates) in study.each(CELLS):
        errors = []
        for length in study.size(lengths, lengths[:1]):
            trials = {lr: solve(task, cell(length), length, [99], UPDATES, lr)[0] for lr in rates}
            lr = min(trials, key=lambda lr, trials=trials: (trials[lr]["updates to solve"], trials[lr]["error"]))
            runs = solve(task, cell(length), length, study.seeds, UPDATES, lr)
            study.row(title, {"cell": name, "length": length, "rate": lr}, runs)
            errors.append([run["error"] for run in runs])
            if np.median(errors[-1]) >= task.goal:
                break
        study.line(Plot(title, "length", "held-out error", "x"), name, lengths[: len(errors)], np.transpose(errors))


@study.part
def adding():
    grow(Adding, (10, 25, 50, 100, 200, 400))


@study.part
def copy():
    grow(Copy, (5, 10, 25, 50, 100))


@study.part
def long_adding():
    length = study.size(1200, 20)
    runs = solve(Adding, rnn.LSTM(WIDTH, chrono=length), length, study.seeds, UPDATES, 0.01)
    study.row("Adding", {"cell": "LSTM, chrono", "length": length, "rate": 0.01}, runs)
    for seed, run in enumerate(runs):
        updates = CHECK_EVERY * np.arange(1, len(run["curve"]) + 1)
        study.line(
            Plot(f"Adding, {length} steps", "update", "held-out MSE", "y"), f"seed {seed}", updates, [run["curve"]]
        )


study.run()
