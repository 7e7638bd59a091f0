"""What needs processes of its own: kill -9, and several hosts."""

import json
import socket
import subprocess
import sys
import time

import numpy as np
from helpers import TEXT

SMALL = ["--hidden", "8", "--window", "8", "--batch", "16", "--dropout", "0.1"]


def test_after_kill_9_the_same_command_ends_bit_for_bit(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)

    def start(out, *flags):
        command = [
            sys.executable,
            "-m",
            "rnn_jax",
            "train",
            "text",
            "text.txt",
            "--steps",
            "60",
            "--out",
            out,
            *SMALL,
            *flags,
        ]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    expected = start("whole").communicate(timeout=200)[0]
    metrics = tmp_path / "killed/metrics.jsonl"
    for lines, delay in ((3, 0.03), (9, 0.0)):  # it saves at every step, so these land inside a save
        process, deadline = start("killed", "--save-every", "0"), time.monotonic() + 200
        while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= lines):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        time.sleep(delay)
        process.kill()
        process.communicate()
    assert start("killed").communicate(timeout=200)[0] == expected
    assert "validation loss" in expected
    assert metrics.read_bytes() == (tmp_path / "whole/metrics.jsonl").read_bytes()


HOST = """
import socket, sys, jax, rnn_jax as rnn
address, count, index, out = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
if count > 1:
    from jax._src.lib import _jax
    gloo = _jax.make_gloo_tcp_collectives  # JAX has no setting for the address that the collectives bind to
    _jax.make_gloo_tcp_collectives = lambda distributed_client: gloo(distributed_client, hostname="127.0.0.1")
    local = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, count, index, **local)
for steps in (10, 20):
    settings = rnn.TextSettings(steps=steps, hidden=8, window=8, batch=5, dropout=0.1, optimizer="adam", eval_every=10)
    rnn.train_text("text.txt", settings, out=out, progress=False)
"""


def test_two_processes_train_save_and_resume_like_one(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    roles = [("1", "0", "one"), ("2", "0", "two"), ("2", "1", "two")]
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, address, *role], cwd=tmp_path) for role in roles]
    try:
        assert [host.wait(240) for host in hosts] == [0, 0, 0]
    finally:
        for host in hosts:
            host.kill()
    one, two = (
        [json.loads(line) for line in (tmp_path / out / "metrics.jsonl").read_text().splitlines()]
        for out in ("one", "two")
    )
    assert len(two) == 20
    np.testing.assert_allclose([r["loss"] for r in two], [r["loss"] for r in one], rtol=1e-4)
    np.testing.assert_allclose(two[-1]["validation_loss"], one[-1]["validation_loss"], rtol=1e-4)
