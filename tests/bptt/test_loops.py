"""Which loop runs, what `explain` says of it, and that the choice changes no result."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guarded import needs_native
from helpers import (
    CELLS,
    UsersLSTM,
    assert_near,
    floats,
    random_inputs,
    random_params,
    total,
    values_and_gradients,
)

import rnn_jax as rnn
from rnn_jax.compiler.native import arithmetic, host, xla
from rnn_jax.training.parallel import choose_mesh

pytestmark = needs_native
DENSE = {name: cell for name, cell in CELLS.items() if "conv" not in name}
MASK, RESET = (np.random.default_rng(0).random((7, 3)) < share for share in (0.8, 0.2))


def float32_case(cell, *leading):
    return random_params(cell), np.float32(random_inputs(cell, *(leading or (7, 3))))


def kernels_in(function, *args):
    return jax.jit(function).lower(*args).as_text().count(f"@{xla.TARGET}")


@dataclasses.dataclass(frozen=True)
class Twisted(UsersLSTM):
    twist: object = None

    def step(self, params, state, x):
        (h, c), _ = super().step(params, state, x)
        return (self.twist(h), c), h


@pytest.mark.parametrize("cell", DENSE.values(), ids=DENSE)
def test_every_option_runs_natively(cell):
    if hasattr(cell, "dropout"):
        cell = dataclasses.replace(cell, dropout=rnn.Dropout(0.2, 0.3, 0.2))
    params, xs = float32_case(cell)
    options = {"mask": MASK, "reset": RESET, "truncate": 3, "key": jax.random.key(0), "rescale": rnn.Rescale("clip")}

    def results(**method):
        def flow(params):
            return rnn.gradient_flow(cell, params, xs, total, **options, **method)

        probed = isinstance(cell, rnn.LSTM | type(CELLS["user"]))  # the probe is the same for every cell
        return values_and_gradients(cell, params, xs, **options, **method), probed and jax.jit(flow)(params)

    assert_near(results(loop="native"), results(gradient="autodiff"), 1e-4)


@pytest.mark.parametrize("cell", DENSE.values(), ids=DENSE)
def test_every_option_runs_natively_under_the_mesh_of_training(cell):
    params, xs = float32_case(cell)
    options = {"mask": MASK, "reset": RESET, "truncate": 3, "key": jax.random.key(0), "rescale": rnn.Rescale("clip")}
    with jax.set_mesh(choose_mesh(None)):
        assert kernels_in(jax.grad(lambda p: total(rnn.unroll(cell, p, xs, **options))), params) == 2


def test_masked_training_runs_natively_and_learns_what_autodiff_does():
    cell = rnn.GRU(4)
    params, xs = float32_case(cell)

    def trained(**method):
        def loss(params, batch):
            return total(rnn.unroll(cell, params, batch["xs"], mask=batch["mask"], **method))

        return rnn.train(loss, params, lambda _: {"xs": xs, "mask": MASK}, rnn.TrainSettings(steps=3)).params

    assert_near(trained(loop="native"), trained(gradient="autodiff"), 1e-4)


def test_options_go_by_name_or_in_order_and_a_misspelt_one_is_refused():
    cell = rnn.GRU(4)
    params, xs = float32_case(cell)

    def gradient(*in_order, **named):
        return jax.grad(lambda p: total(rnn.unroll(cell, p, xs, *in_order, **named)))(params)

    by_name = gradient(mask=MASK, reset=RESET, gradient="autodiff", truncate=2)
    assert_near(gradient(None, MASK, RESET, "autodiff", 2), by_name, 1e-6)
    with pytest.raises(TypeError, match="each once"):
        gradient(None, MASK, mask=MASK)
    for function in (rnn.unroll, rnn.explain, rnn.unroll_states, rnn.gate_values):
        with pytest.raises(TypeError, match="no option 'trunkate'"):
            function(cell, params, xs, trunkate=2)


def test_native_is_the_default_and_the_scan_can_be_asked_for():
    net = rnn.Stack([rnn.Bidirectional(rnn.LSTM(3)), UsersLSTM(2)])
    params, xs = float32_case(net)
    for loop, kernels in (("auto", 6), ("scan", 0)):
        assert kernels_in(jax.grad(lambda p, loop=loop: total(rnn.unroll(net, p, xs, loop=loop))), params) == kernels
        assert rnn.explain(net, params, xs, loop=loop).loop == ("native" if kernels else "scan")
    with pytest.raises(ValueError, match='loop must be "auto", "scan", "native" or "parallel", got \'fast\''):
        rnn.unroll(net, params, xs, loop="fast")


@pytest.mark.parametrize(
    ("twist", "reason"),
    [
        (lambda h: h - h.mean(0), "`reduce_sum` mixes the rows"),
        (lambda h: h[::-1], "`rev` mixes the rows"),
        (lambda h: h.T, "mixes the rows"),
        (lambda h: h.reshape(9)[:, None].reshape(3, 3) @ h, "mixes the rows"),
        (lambda h: jnp.roll(h, 1, 0), "mixes the rows"),
        (lambda h: jnp.sort(h), "it uses `sort`"),
        (lambda h: jax.lax.cond(h[0, 0] > 0, jnp.sin, jnp.cos, h), "mixes the rows"),
        (lambda h: h.astype(jnp.float16).astype(h.dtype), "it computes in float16"),
        (lambda h: (jax.debug.callback(lambda _: None, h), h)[1], "side effects"),
    ],
)
def test_anything_else_gets_the_scan_and_a_reason(twist, reason):
    """There are as many rows as units, so shapes alone cannot tell the axes apart."""
    cell = Twisted(3, twist)
    params, xs = float32_case(cell)
    explanation = rnn.explain(cell, params, xs)
    assert explanation.loop == "scan" and reason in str(explanation)
    with pytest.raises(ValueError, match=re.escape(reason)):
        rnn.unroll(cell, params, xs, loop="native")
    assert_near(*(values_and_gradients(cell, params, xs, gradient=g) for g in ("manual", "autodiff")), 1e-3)


@pytest.mark.parametrize(
    ("where", "name", "value", "reason"),
    [
        (host, "TRIED", set(), "has not been tried"),
        (xla, "KNOWN_VERSIONS", [], "calling convention"),
    ],
)
def test_an_unknown_platform_gets_the_scan(where, name, value, reason, monkeypatch):
    monkeypatch.setattr(where, name, value)
    params, xs = float32_case(cell := UsersLSTM(2))
    assert reason in str(rnn.explain(cell, params, xs))
    assert not kernels_in(lambda p: rnn.unroll(cell, p, xs), params)


def test_explain_shows_what_left_the_loop():
    params, xs = float32_case(cell := UsersLSTM(5))
    (plan,) = rnn.explain(cell, params, xs).cells
    assert plan.forward.before == ["product with [3 x 20]"]
    assert sorted(plan.forward.during) == ["logistic (3 times)", "product with [5 x 20]", "tanh (2 times)"]
    assert sorted(plan.reverse.during) == ["product with [5 x 20]", "tanh"]
    assert sorted(plan.reverse.after) == ["product with [3 x 20]", "sum into [20]", "sum into [8 x 20]"]
    assert "saves 300 bytes a step" in str(rnn.explain(cell, params, xs))
    assert rnn.explain(cell, params, xs, checkpoint=4).cells[0].saved_bytes == 2 * 3 * 5 * 4 // 4
    assert "autodiff" in str(rnn.explain(cell, params, xs, gradient="autodiff"))
    with jax.enable_x64(True):
        assert "float64" in str(rnn.explain(cell, jax.tree.map(np.float64, params), xs))


@pytest.mark.parametrize("cell", [rnn.GRU(3), CELLS["user"]], ids=["gru", "user"])
def test_transformations_of_the_native_loop(cell):
    params, xs = float32_case(cell)
    ensemble, batches = jax.tree.map(lambda p: np.stack([p, -p]), params), np.stack([xs, 2 * xs])

    def results(**method):
        def outputs(params, xs):
            return rnn.unroll(cell, params, xs, reset=RESET, **method)[1]

        gradient = jax.grad(lambda *args: total(outputs(*args)), (0, 1))
        return (
            jax.vmap(gradient)(ensemble, batches),
            jax.vmap(jax.vmap(gradient, (0, None)), (None, 0))(ensemble, batches),
            jax.grad(lambda p: total(jax.vmap(outputs, (None, 0))(p, batches)))(params),
            jax.grad(lambda ps: total(jax.vmap(outputs, (0, None))(ps, xs)))(ensemble),
            jax.jvp(outputs, (params, xs), (params, xs)),
            jax.jacfwd(outputs)(params, xs),
            jax.jacrev(lambda xs: outputs(params, xs)[-1, 0])(xs),
            jax.jvp(gradient, (params, xs), (params, xs)),
            jax.grad(lambda p: total(jax.jvp(lambda xs: outputs(p, xs), (xs,), (xs,))))(params),
        )

    assert_near(jax.jit(lambda: results(loop="native"))(), jax.jit(lambda: results(gradient="autodiff"))(), 1e-4)


def test_an_exported_program_holds_no_machine_code():
    params, xs = float32_case(cell := rnn.LSTM(3))
    gradient = jax.jit(jax.grad(lambda params, xs: total(rnn.unroll(cell, params, xs))))
    expected = gradient(params, xs)
    for shape in (xs.shape, jax.export.symbolic_shape("t, b, 3")):
        exported = jax.export.export(gradient)(params, jax.ShapeDtypeStruct(shape, xs.dtype))
        assert xla.TARGET not in exported.mlir_module()
        assert_near(exported.call(params, xs), expected, 1e-5)


def test_an_id_out_of_range_reads_and_writes_no_row():
    cell, ids = rnn.RNN(4), np.int32([[0, 3, -1, 2**31 - 1]])
    results = [values_and_gradients(cell, random_params(cell), ids, gradient=g) for g in ("manual", "autodiff")]
    for found, expected in zip(*map(floats, results), strict=True):
        np.testing.assert_allclose(found, expected, 1e-5)
    assert np.isfinite(results[0][1][0]["w_x"]).all() and np.isnan(results[0][0][1][0, 1:]).all()


def test_the_gradient_check_runs_the_native_loop(monkeypatch):
    params, xs = float32_case(cell := Twisted(2, jnp.sin))
    assert rnn.check_gradients(cell, params, xs, samples=1)
    monkeypatch.setitem(arithmetic.FUNCTIONS, "cos", arithmetic.FUNCTIONS["sin"])
    check = rnn.check_gradients(cell, params, xs, samples=1)
    assert not check and all(row.manual_error < 1e-9 for row in check.rows)
