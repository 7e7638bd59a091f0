"""How fast does the gradient vanish in a 50-step character model, at the start and after training?"""

import numpy as np
from language import Corpus, gradient_by_lag
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
text, STEPS = Corpus(study), 50
CELLS = {
    "tanh": rnn.RNN(text.width),
    "tanh, PyTorch's uniform start": rnn.RNN(text.width, recurrent_init=rnn.initializers.Uniform()),
    "ReLU": rnn.RNN(text.width, "relu"),
    "residual": rnn.ResidualRNN(text.width),
}


def measure(name, cell):
    model, batch = text.model(cell), text.sequences(STEPS)
    _, fitted, _ = text.tuned(lambda seed, lr: text.fit(model, seed, lr=lr, window=STEPS, steps=1000), 0.004)
    stages = {
        "At the start": [text.init(model, seed) for seed in study.seeds],
        "Trained": [run.params for run in fitted],
    }
    for stage, all_params in stages.items():
        curves = [np.asarray(gradient_by_lag(cell, params, batch).state.h) for params in all_params]
        runs = [
            {f"lag {lag}": c[lag - 1] for lag in (1, 10, 30, 50)} | {"factor a step": rnn.decay_rate(c)} for c in curves
        ]
        study.row("norms", {"cell": name, "when": stage.lower()}, runs)
        study.line(Plot(stage, "lag", "norm of dL/dh", "y"), name, range(1, STEPS + 1), curves)


@study.part
def norms():
    for name, cell in study.each(CELLS):
        measure(name, cell)


study.run()
