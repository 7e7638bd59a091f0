"""Spoken digits: a deep BiLSTM, and a one-way GRU that streams."""

import time

import jax
import numpy as np
from scipy import signal
from scipy.io import wavfile
from sources import arguments, spoken_digits

import rnn_jax as rnn

options = arguments(__doc__, steps=1200)
rnn.use_all_cores()
BANDS, FRAMES = 24, 64

# Triangular filters, evenly spaced on the mel scale up to 4 kHz.
edges = 700 * np.expm1(np.linspace(0, np.log1p(4000 / 700), BANDS + 2))
filters = np.stack([np.interp(np.linspace(0, 4000, 129), edges[k : k + 3], [0, 1, 0]) for k in range(BANDS)])


def frames(path):
    """Log energies every 20 ms. No frame depends on a later one."""
    power = signal.spectrogram(wavfile.read(path)[1].astype(float), window="hann", nperseg=256, noverlap=96)[2]
    return np.float32(np.log(filters @ power + 1e-2).T[:FRAMES] / 4 - 2)


paths = spoken_digits(options.data)
inputs, mask = rnn.data.pad([frames(path) for path in paths], FRAMES)
digits, is_test = np.array([int(p.name[0]) for p in paths]), np.array([int(p.stem.split("_")[2]) < 5 for p in paths])


def rows(chosen):
    return {"inputs": inputs[:, chosen], "mask": mask[:, chosen], "targets": digits[chosen]}


def batches(step):
    """With random loudness, noise and dropped frames."""
    rng = np.random.default_rng(step)
    batch = rows(rng.choice(np.flatnonzero(~is_test), 32))
    noise = 0.3 * rng.normal(size=(1, 32, 1)) + 0.1 * rng.normal(size=batch["inputs"].shape)
    return batch | {
        "inputs": batch["inputs"] + np.float32(noise),
        "mask": batch["mask"] & (rng.random((FRAMES, 32)) > 0.15),
    }


models = {
    "BiLSTM": rnn.Classifier(rnn.Stack([rnn.Bidirectional(rnn.LSTM(64))] * 2, dropout=0.2), 10, "mean", dropout=0.2),
    "one-way GRU": rnn.Classifier(rnn.GRU(128), 10, "last", dropout=0.2),
}
for name, model in models.items():
    settings = rnn.TrainSettings(steps=options.steps, lr=0.01, clip=1.0)
    params = rnn.train(model.loss, model.init(jax.random.key(0), BANDS), batches, settings).params
    print(f"{name}: test accuracy {rnn.evaluate(model.accuracy, params, [rows(is_test)]):.1%}")

stream, times = rnn.Stream(rnn.Stack([model.layer, rnn.Linear(10)]), (params["layer"], params["readout"])), []
for frame in np.tile(inputs[:, 0], (20, 1)):
    start = time.perf_counter()
    np.asarray(stream(frame))
    times.append(time.perf_counter() - start)
print(f"streaming: {1e6 * np.median(times):.0f} microseconds a frame")
