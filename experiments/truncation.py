"""How far back must the gradient go, and what memory do short windows and checkpoints save?"""

import functools

import jax
import numpy as np
from language import Corpus
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
text = Corpus(study)
model = text.model(rnn.LSTM(text.width))


@study.part
def windows():
    """Every run sees the same batches with the same carried state. Only `truncate` differs."""
    sizes, losses = study.size((4, 8, 16, 32, 64, 128, 256), (4, 8)), []
    for size in sizes:
        loss = functools.partial(model.loss, truncate=size)
        losses.append(
            [
                text.loss(text.fit(model, seed, loss=loss, lr=0.016, batch=8, window=256, steps=1000))
                for seed in study.seeds
            ]
        )
        study.row("windows", {"window": size}, [{"test loss": value} for value in losses[-1]])
    study.line(
        Plot("Tiny Shakespeare", "steps that the gradient goes back", "test loss", "x"),
        "LSTM",
        sizes,
        np.transpose(losses),
    )


@study.part
def memory():
    """The temporary buffers of one compiled gradient, as XLA reports them for a device. There is no randomness."""
    ways = {
        "one window of 500": (500, {}),
        "500, truncate=100": (500, {"truncate": 100}),
        "five windows of 100, one at a time": (100, {}),
        "500, checkpoint=100": (500, {"checkpoint": 100}),
        "500, checkpoint=20": (500, {"checkpoint": 20}),
    }
    params = text.init(model, 0)

    def megabytes(window, **options):
        gradient = jax.jit(jax.grad(lambda params, batch: model.loss(params, batch, **options).value))
        batch = rnn.data.Windows(text.training, 32, window)(0)
        return gradient.lower(params, batch).compile().memory_analysis().temp_size_in_bytes / 1e6

    for name, (window, options) in study.each(ways):
        study.row(
            "memory",
            {"way": name},
            [{f"{method}, MB": megabytes(window, gradient=method, **options) for method in ("manual", "autodiff")}],
        )


study.run()
