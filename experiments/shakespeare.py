"""Does our best recipe reach 1.47 nats a character on Tiny Shakespeare, nanoGPT's GPU figure, in under 15 minutes?"""

import time

from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
RECIPE = study.size(
    {"hidden": 384, "steps": 1600, "dropout": 0.15, "lr": 0.012, "weight_decay": 0.2}, {"hidden": 16, "steps": 20}
)


@study.part
def recipe():
    (file,), runs = study.files("tinyshakespeare"), []
    for seed in study.seeds:
        start = time.monotonic()
        run = rnn.train_text(file, rnn.TextSettings(seed=seed, eval_every=RECIPE["steps"] // 10, **RECIPE))
        runs.append(
            {
                "validation loss": run.evaluate()["loss"],
                "minutes": (time.monotonic() - start) / 60,
                "curve": list(run.history.validation.values()),
            }
        )
    study.row(
        "result", {"flags": " ".join(f"--{name.replace('_', '-')} {value}" for name, value in RECIPE.items())}, runs
    )
    study.line(
        Plot("Tiny Shakespeare", "step", "loss on a sample of the validation part"),
        "LSTM",
        list(run.history.validation),
        [run["curve"] for run in runs],
    )


study.run()
