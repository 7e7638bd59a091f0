"""An encoder-decoder with attention that rewrites dates as YYYY-MM-DD."""

from datetime import date, timedelta

import jax
import numpy as np
from matplotlib.figure import Figure
from sources import arguments

import rnn_jax as rnn

options = arguments(__doc__, steps=800)
rnn.use_all_cores()
FORMS = ["%d %B %Y", "%B %d, %Y", "%A %d %b %Y", "%d.%m.%Y", "%a, %b %d %Y"]
letters = rnn.data.Vocabulary.build("".join(map(chr, range(32, 127))))


def examples(seed, count, held_out=False):
    """Every eleventh day of a century is held out."""
    rng = np.random.default_rng(seed)
    numbers = 11 * rng.integers(3320, size=count) + (0 if held_out else rng.integers(1, 11, count))
    days = [date(1950, 1, 1) + timedelta(int(number)) for number in numbers]
    inputs, mask = rnn.data.pad([letters.encode(day.strftime(FORMS[rng.integers(len(FORMS))])) for day in days], 22)
    return {
        "inputs": inputs,
        "mask": mask,
        "targets": rnn.data.pad([letters.encode(day.isoformat()) for day in days])[0],
    }


def batches(step):
    return examples(step, 64) | {"teacher_forcing": np.float32(0.8 - 0.3 * step / options.steps)}


model = rnn.EncoderDecoder(rnn.Bidirectional(rnn.GRU(32)), rnn.GRU(64), len(letters), len(letters))
params = rnn.train(
    model.loss, model.init(jax.random.key(0)), batches, rnn.TrainSettings(steps=options.steps, lr=0.01)
).params
test = examples(10**6, 2000, held_out=True)
decoded = model.decode(params, test["inputs"], 10, test["mask"])
print(f"{np.mean((decoded.tokens == test['targets']).all(0)):.2%} of held-out dates are exact")

row = test["mask"].sum(0).argmax()
source, result = letters.decode(test["inputs"][test["mask"][:, row], row]), letters.decode(decoded.tokens[:, row])
figure = Figure((5.5, 2.9), layout="constrained")
axes = figure.add_subplot()
axes.imshow(decoded.attention[:, row, : len(source)], cmap="Blues")
axes.set(xticks=range(len(source)), xticklabels=list(source), yticks=range(10), yticklabels=list(result))
figure.savefig(options.pictures / "date-attention.png")
