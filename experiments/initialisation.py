"""Which starting weights keep the gradient stable, which speed up early learning, and which state to start from?"""

import jax
import numpy as np
from language import Corpus, gradient_by_lag
from render import Plot
from study import Study

import rnn_jax as rnn
from rnn_jax.initializers import Gaussian, He, Identity, Orthogonal, SpectralRadius

study = Study(__doc__)
text, STEPS = Corpus(study), 50
MATRICES = {
    "orthogonal": Orthogonal(),
    "identity": Identity(),
    "0.9 x identity": Identity(0.9),
    "Gaussian 0.1": Gaussian(0.1),
}
MATRICES |= {f"radius {radius}": SpectralRadius(radius) for radius in (0.5, 1.0, 1.5, 3.0)}
RATE = 0.016  # the LSTM's best, in optimisers.py


@study.part
def recurrent_matrix():
    batch = text.sequences(STEPS)
    plain = {activation: text.model(rnn.RNN(text.width, activation)) for activation in ("tanh", "relu")}
    for name, draw in study.each(MATRICES):
        runs = []
        for seed in study.seeds:
            params = text.init(plain["tanh"], seed)
            params["layer"]["w_h"] = draw(jax.random.key(100 + seed), (text.width, text.width))
            curves = {a: np.asarray(gradient_by_lag(m.layer, params, batch).state.h) for a, m in plain.items()}
            runs.append(
                {"radius": np.abs(np.linalg.eigvals(params["layer"]["w_h"])).max(), "curve": curves["tanh"]}
                | {f"factor a step, {activation}": rnn.decay_rate(curve) for activation, curve in curves.items()}
                | {"trained loss, tanh": text.loss(text.fit(plain["tanh"], seed, params=params, lr=0.004))}
            )
        study.row("recurrent matrix", {"start": name}, runs)
        study.line(
            Plot("An untrained tanh RNN", "lag", "norm of dL/dh", "y"),
            name,
            range(1, STEPS + 1),
            [run["curve"] for run in runs],
        )


@study.part
def early_learning():
    """One change at a time, from forget bias 0, a uniform readout and a zero output bias."""
    model = text.model(rnn.LSTM(text.width))
    for change in study.each(["none", "forget bias 1", "He readout", "label prior"]):
        runs = []
        for seed in study.seeds:
            start = text.model(rnn.LSTM(text.width, forget_bias=float(change == "forget bias 1")))
            params = text.init(start, seed, prior=change == "label prior")
            if change == "He readout":
                params["readout"]["w"] = He()(jax.random.key(100 + seed), params["readout"]["w"].T.shape).T
            run = text.fit(model, seed, params=params, lr=RATE)
            losses = run.history["loss"]
            runs.append(
                {
                    "steps 1-10": losses[:10].mean(),
                    "steps 1-100": losses[:100].mean(),
                    "test, at 600": text.loss(run),
                    "curve": losses[:100],
                }
            )
        study.row("early learning", {"change": change}, runs)
        study.line(
            Plot("Early learning", "step", "training loss", "x"),
            change,
            np.arange(len(runs[0]["curve"])) + 1,
            [run["curve"] for run in runs],
        )


@study.part
def initial_state():
    """Each model is trained and tested with the same kind of start. A carried state has read 32 characters."""
    model, batch = text.model(rnn.LSTM(text.width)), text.sequences(64, rows=1536)

    def from_random_state(params, batch, key):
        return model.loss(params, batch, rnn.random_state(model.layer, key, batch["inputs"].shape[1:]))

    for start in study.each(["zero", "random", "carried"]):
        curves = []
        for seed in study.seeds:
            loss = from_random_state if start == "random" else None
            params = text.fit(model, seed, loss=loss, carry=start == "carried", lr=RATE).params
            state = {
                "zero": None,
                "random": rnn.random_state(model.layer, jax.random.key(seed), batch["inputs"].shape[1:]),
                "carried": model.logits(params, batch["inputs"][:32])[0],
            }[start]
            logits = model.logits(params, batch["inputs"][32:], state)[1]
            curves.append(np.asarray(rnn.losses.cross_entropy(logits, batch["targets"][32:], reduce="none")).mean(1))
        study.row(
            "initial state",
            {"state": start},
            [{"step 1": c[0], "steps 2-8": c[1:8].mean(), "steps 9-32": c[8:].mean()} for c in curves],
        )
        study.line(Plot("The initial state", "step in the window", "test loss"), start, range(1, 33), curves)


study.run()
