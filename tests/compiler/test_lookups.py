"""A small embedding is folded into the products that read its rows, for any cell."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guarded import needs_native
from helpers import CELLS, UsersLSTM, assert_near, total

import rnn_jax as rnn

IDS, WIDTH = 5, 7
DENSE = {name: cell for name, cell in CELLS.items() if name != "conv-lstm"}


def case(cell, *batch):
    net, rng = rnn.Stack([rnn.Embedding(WIDTH), cell]), np.random.default_rng(0)
    params = jax.tree.map(lambda v: np.float32(v + 0.3 * rng.normal(size=v.shape)), net.init(jax.random.key(0), IDS))
    return net, params, rng.integers(IDS, size=(12, *batch))


def assert_same_as_looking_up_first(net, params, ids, tolerance=1e-4, loop="auto", **options):
    def folded(params):
        return total(rnn.unroll(net, params, ids, net.initial_state(ids.shape[1:]), loop=loop, **options)[1])

    def plain(params):
        rows = params[0]["table"][jnp.where(options.get("mask", True), ids, 0)]
        return total(rnn.unroll(net.layers[1], params[1], rows, gradient="autodiff", **options)[1])

    assert_near(*(jax.jit(jax.value_and_grad(f))(params) for f in (folded, plain)), tolerance)


@pytest.mark.parametrize("cell", DENSE.values(), ids=DENSE)
def test_every_cell_gets_the_same_gradient(cell):
    net, params, ids = case(cell, 3)
    mask, reset = (np.random.default_rng(0).random(ids.shape) < share for share in (0.8, 0.2))
    assert_same_as_looking_up_first(net, params, np.where(mask, ids, 99), mask=mask, reset=reset, truncate=5)


@needs_native
@pytest.mark.parametrize("cell", [rnn.GRU(4), UsersLSTM(4)], ids=["gru", "user"])
@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ((), {"loop": "native"}),
        ((2, 3), {"loop": "native"}),
        ((3,), {"loop": "scan", "checkpoint": 5}),
        ((3,), {"loop": "native", "product_dtype": "bfloat16", "tolerance": 0.05}),
    ],
    ids=["one row", "two batch axes", "scan", "bfloat16"],
)
def test_other_shapes_and_options(cell, batch, options):
    assert_same_as_looking_up_first(*case(cell, *batch), **options)


@pytest.mark.parametrize("cell", [rnn.LSTM(4), UsersLSTM(4)], ids=["lstm", "user"])
def test_no_step_reads_the_embedding_or_sums_into_it(cell):
    plan = rnn.explain(*case(cell, 3)).cells[0]
    assert plan.forward.before == [f"row of [{IDS} x 16]"]
    sums = {name for name in plan.reverse.after if name.startswith("sum") and " x " in name}
    assert sums == {f"sum into [{IDS} x 16]", "sum into [4 x 16]"}


def test_a_large_table_is_read_before_the_loop():
    net = rnn.Stack([rnn.Embedding(WIDTH), rnn.LSTM(4)])
    plan = rnn.explain(net, net.init(jax.random.key(0), 1000), np.zeros((12, 3), int)).cells[0]
    assert plan.forward.before == [f"product with [{WIDTH} x 16]"]


def test_an_id_out_of_range_gives_nan():
    net, params, ids = case(rnn.LSTM(4), 3)
    ids[4, 1] = IDS
    finite = np.isfinite(rnn.unroll(net, params, ids)[1]).all(-1)
    assert finite[:4].all() and finite[:, [0, 2]].all() and not finite[4:, 1].any()
