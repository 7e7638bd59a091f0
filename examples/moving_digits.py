"""A ConvLSTM that predicts the next frame of a bouncing digit."""

import gzip

import jax
import numpy as np
from matplotlib.figure import Figure
from sources import arguments

import rnn_jax as rnn

options = arguments(__doc__, steps=400)
rnn.use_all_cores()
SIDE, FRAMES, WARM_UP = 32, 9, 2

raw = np.frombuffer(
    gzip.decompress(rnn.data.fetch("mnist/t10k-images-idx3-ubyte.gz", options.data).read_bytes()), np.uint8, offset=16
)
digits = raw.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255


def clips(seed, pool, count):
    """[frames, count, 16, 16, 4]: each 2 x 2 block of pixels is one position with four channels."""
    rng, room = np.random.default_rng(seed), SIDE - 14
    travelled = rng.integers(0, room, (count, 2)) + np.arange(FRAMES)[:, None, None] * rng.choice(
        [-2, -1, 1, 2], (count, 2)
    )
    corners, video = room - np.abs(travelled % (2 * room) - room), np.zeros((FRAMES, count, SIDE, SIDE), np.float32)
    for row, digit in enumerate(pool[rng.integers(len(pool), size=count)]):
        for frame, (top, left) in enumerate(corners[:, row]):
            video[frame, row, top : top + 14, left : left + 14] = digit
    return video.reshape(FRAMES, count, 16, 2, 16, 2).swapaxes(3, 4).reshape(FRAMES, count, 16, 16, 4)


net = rnn.Stack([rnn.ConvLSTM(32, shape=(16, 16)), rnn.ConvLSTM(16, shape=(16, 16)), rnn.Linear(4)])


def predict(params, video):
    return rnn.unroll(net, params, 3 * video[:-1])[1][WARM_UP:]


def loss(params, video):
    return rnn.losses.mse(predict(params, video), video[WARM_UP + 1 :])


settings = rnn.TrainSettings(steps=options.steps, lr=0.02, devices=jax.device_count())
params = rnn.train(loss, net.init(jax.random.key(0), 4), lambda step: clips(step, digits[:9000], 8), settings).params
test = clips(10**6, digits[9000:], 128)
repeated = np.mean((test[WARM_UP:-1] - test[WARM_UP + 1 :]) ** 2)
print(f"test MSE {rnn.evaluate(loss, params, [test]):.4f}; repeating the last frame gives {repeated:.4f}")

figure = Figure((7, 2.7), layout="constrained")
shown = {"truth": test[WARM_UP + 1 :, :1], "predicted": np.asarray(predict(params, test[:, :1]))}
for axes, (name, video) in zip(figure.subplots(2), shown.items(), strict=True):
    axes.imshow(
        np.hstack(video.reshape(-1, 16, 16, 2, 2).swapaxes(2, 3).reshape(-1, SIDE, SIDE)), cmap="gray", vmin=0, vmax=1
    )
    axes.set(ylabel=name, xticks=[], yticks=[])
figure.savefig(options.pictures / "moving-digits.png")
