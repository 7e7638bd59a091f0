"""Sharded batches, and programs for accelerators."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import (
    CELLS,
    DEEP,
    assert_close,
    both_methods,
    random_inputs,
    random_params,
    total,
    values_and_gradients,
)
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import rnn_jax as rnn
from rnn_jax.diagnostics.timing import saved_bytes

some_layers = pytest.mark.parametrize("layer", [DEEP, CELLS["user"]], ids=["deep", "user"])
MASK = np.random.default_rng(0).random((5, 8)) < 0.8


@both_methods
@some_layers
def test_inside_shard_map(x64, layer, gradient):
    params, xs = random_params(layer), random_inputs(layer, 5, 8)

    @jax.shard_map(
        mesh=jax.make_mesh((4,), ("rows",), (AxisType.Auto,)),
        in_specs=(P(), P(None, "rows"), P(None, "rows")),
        out_specs=P(),
    )
    def loss(params, xs, mask):
        return jax.lax.psum(total(rnn.unroll(layer, params, xs, mask=mask, gradient=gradient)), "rows")

    assert_close(jax.jit(jax.grad(loss))(params, xs, MASK), values_and_gradients(layer, params, xs, mask=MASK)[1][0])


@both_methods
@some_layers
def test_on_a_mesh_with_explicit_axes(x64, layer, gradient):
    params, xs = random_params(layer), random_inputs(layer, 5, 8)
    expected = values_and_gradients(layer, params, xs, {"mask": MASK})
    mesh = jax.make_mesh((4,), ("rows",))
    xs, mask = jax.device_put((xs, MASK), NamedSharding(mesh, P(None, "rows")))
    assert_close(rnn.unroll(layer, params, xs, mask=mask, gradient=gradient), expected[0])
    with jax.set_mesh(mesh):
        assert_close(values_and_gradients(layer, params, xs, {"mask": mask}, gradient=gradient), expected)


def test_use_all_cores_splits_an_odd_batch_and_survives_a_loop_that_never_waits():
    script = """
import rnn_jax as rnn, sys
assert "jax" not in sys.modules
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
assert rnn.use_all_cores() == rnn.use_all_cores() == 2
net, xs = rnn.Stack([rnn.LSTM(128)] * 2), np.random.default_rng(0).normal(size=(60, 9, 3))
params = jax.jit(net.init, static_argnums=1)(jax.random.key(0), 3)
gradient = jax.jit(jax.grad(lambda p, xs: rnn.unroll(net, p, xs)[1].sum()))
shared, alone = gradient(params, xs)[0]["b"], [gradient(params, xs[:, k : k + 3])[0]["b"] for k in (0, 3, 6)]
assert len(shared.devices()) == 2 and len(alone[0].devices()) == 1
np.testing.assert_allclose(shared, np.sum(alone, 0), atol=1e-2, rtol=1e-3)
step = jax.jit(lambda params: jax.tree.map(lambda p, g: p - 1e-9 * g, params, gradient(params, xs)))
for _ in range(100):
    params = step(params)
jax.block_until_ready(params)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)


@pytest.mark.parametrize("cell", [rnn.RNN(64), rnn.GRU(64), rnn.LSTM(64)], ids=["rnn", "gru", "lstm"])
def test_memory_saved_for_the_backward_pass(cell, request):
    if isinstance(cell, rnn.GRU) and jax.__version_info__ >= (0, 11):
        request.applymarker(pytest.mark.xfail(reason="autodiff saves 7 floats a unit there, so our 4 are 0.58 of it"))
    params, xs = random_params(cell, 32), jax.ShapeDtypeStruct((4096, 16, 32), np.float32)
    autodiff = saved_bytes(cell, params, xs, gradient="autodiff")
    assert saved_bytes(cell, params, xs) <= 0.55 * autodiff
    assert 0 < saved_bytes(cell, params, xs, checkpoint=64) <= 0.05 * autodiff
