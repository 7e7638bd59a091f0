"""How far back does one character's loss reach in a trained RNN, GRU and LSTM? Writes JSON and a plot."""

import argparse
import json
from pathlib import Path

import jax
import numpy as np

import rnn_jax as rnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="a text; by default Python's documentation")
parser.add_argument("--quick", action="store_true")
parser.add_argument("--out", type=Path, default=Path())
options = parser.parse_args()
rnn.use_all_cores()
LENGTH, SHOWN = 200, 100

curves, results = {}, {}
for cell in ("rnn", "gru", "lstm"):
    run = rnn.train_text(
        options.file, rnn.TextSettings(cell=cell, **({"steps": 5, "hidden": 16} if options.quick else {}))
    )
    batch, readout = rnn.data.Windows(run.held_out["validation"], 64, LENGTH)(0), run.params["readout"]

    def measure(params, run=run, batch=batch, readout=readout):
        def loss(hs):
            return rnn.losses.linear_cross_entropy(hs, readout["w"], readout["b"], batch["targets"], reduce="sum")

        return rnn.gradient_by_lag(run.model.layer, params["layer"], params["embedding"][batch["inputs"]], loss)

    results[cell] = {"loss": run.evaluate()["loss"]}
    for field, curve in jax.jit(measure)(run.params).state[0]._asdict().items():
        curves[f"{cell.upper()}: {field}"] = np.asarray(curve[:SHOWN])
        results[cell][field] = {
            "decay_rate": float(rnn.decay_rate(curve[:SHOWN])),
            "horizon": int(rnn.memory_horizon(curve)),
        }

options.out.mkdir(parents=True, exist_ok=True)
(options.out / "gradient-against-lag.json").write_text(json.dumps(results, indent=1) + "\n")
rnn.report.plot_gradient_by_lag(curves).savefig(options.out / "gradient-against-lag.png", dpi=110)
print(json.dumps(results))
