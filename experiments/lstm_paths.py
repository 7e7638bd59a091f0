"""Does an LSTM's c carry the long-range gradient and h the short, and where do its forget gates lie?"""

from dataclasses import dataclass

import jax
import numpy as np
from language import Corpus, gradient_by_lag
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
text, STEPS = Corpus(study), 100
LSTM, RNN = rnn.LSTM(text.width), rnn.RNN(text.width)


@dataclass(frozen=True)
class OnePath:
    """The same LSTM going forward. Going back, no gradient passes from step to step through the field `blocked`."""

    blocked: str
    init, initial_state = LSTM.init, LSTM.initial_state

    def step(self, params, state, x):
        held = jax.lax.stop_gradient(getattr(state, self.blocked))
        return LSTM.step(params, state._replace(**{self.blocked: held}), x)


def trained(cell, rate):
    model = text.model(cell)
    _, fitted, _ = text.tuned(lambda seed, lr: text.fit(model, seed, lr=lr, batch=16, window=STEPS, steps=1000), rate)
    return {"at the start": [text.init(model, seed) for seed in study.seeds], "trained": [run.params for run in fitted]}


@study.part
def paths():
    batch, lstms, rnns = text.sequences(STEPS + 1), trained(LSTM, 0.016), trained(RNN, 0.004)
    for stage in lstms:
        layers = {
            "LSTM": LSTM,
            "LSTM, through c alone": OnePath("h"),
            "LSTM, through h alone": OnePath("c"),
            "RNN": RNN,
        }
        for name, layer in layers.items():
            curves = [
                np.asarray(gradient_by_lag(layer, p, batch).input) for p in (rnns if layer is RNN else lstms)[stage]
            ]
            runs = [{f"lag {lag}": np.nan_to_num(c[lag] / c[0]) for lag in (1, 3, 10, 30, STEPS)} for c in curves]
            study.row("paths", {"when": stage, "path": name}, runs)
            study.line(Plot(stage.capitalize(), "lag", "norm of dL/dx", "y"), name, range(STEPS + 1), curves)
        gates = [
            rnn.gate_values(LSTM, p["layer"], p["embedding"][batch["inputs"]])["LSTM"]["forget"] for p in lstms[stage]
        ]
        runs = [
            {
                "mean": f.mean(),
                "below 0.5": (f < 0.5).mean(),
                "0.5 to 0.9": ((f >= 0.5) & (f <= 0.9)).mean(),
                "above 0.9": (f > 0.9).mean(),
            }
            for f in map(np.asarray, gates)
        ]
        study.row("forget gates", {"when": stage}, runs)
        shares = [rnn.summarise_gate("forget", f).histogram for f in gates]
        study.line(
            Plot("Forget gates", "value", "share"), stage, (np.arange(len(shares[0])) + 0.5) / len(shares[0]), shares
        )


study.run()
