"""Do autodiff and the hand-written reverse scan give the same gradient?"""

import functools

import jax
import numpy as np
from render import Plot
from study import Study

import rnn_jax as rnn

study = Study(__doc__)
LENGTHS, BATCH, INPUTS = study.size((10, 100, 1000), (10,)), 8, 16
CELLS = [
    rnn.RNN(64),
    rnn.GRU(64),
    rnn.ResidualRNN(64),
    rnn.LayerNormLSTM(64),
    rnn.ConvLSTM(4, kernel_size=3, shape=(4, 4)),
    rnn.CausalConv(64),
    rnn.LSTM(64),
]


@functools.partial(jax.jit, static_argnums=(0, 1))
def both_gradients(cell, products, params, xs, weights):
    def loss(params, xs, gradient):
        return (rnn.unroll(cell, params, xs, gradient=gradient, product_dtype=products)[1] * weights).sum()

    return [jax.tree.leaves(jax.grad(loss, (0, 1))(params, xs, gradient)) for gradient in ("manual", "autodiff")]


def difference(cell, precision, length, seed):
    """The largest gap in any parameter's or the inputs' gradient, relative to that gradient's largest entry."""
    rng, dtype = np.random.default_rng(seed), "float64" if precision == "float64" else "float32"
    start = jax.device_get(cell.init(jax.random.key(seed), INPUTS))
    params = jax.tree.map(lambda p: (p + rng.normal(0, 0.02, p.shape)).astype(dtype), start)  # no bias stays zero
    xs, weights = (
        rng.normal(size=(length, BATCH, *cell.input_shape(n))).astype(dtype) for n in (INPUTS, cell.hidden_size)
    )
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
        manual, autodiff = jax.device_get(both_gradients(cell, precision, params, xs, weights))
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(manual, autodiff, strict=True))


@study.part
def differences():
    for precision in ("float64", "float32", "bfloat16"):
        for cell in study.each(CELLS):
            name = type(cell).__name__
            gaps = [[difference(cell, precision, length, seed) for length in LENGTHS] for seed in study.seeds]
            runs = [{f"T = {length}": gap for length, gap in zip(LENGTHS, run, strict=True)} for run in gaps]
            study.row("differences", {"products": precision, "cell": name}, runs)
            study.line(Plot(f"{precision} products", "steps", "worst relative difference", "xy"), name, LENGTHS, gaps)


study.run()
