"""Contenders in processes of their own, checked against each other and then timed in turn."""

import importlib
import importlib.util
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

# For each contender: its process, its module, and the package that it needs.
CONTENDERS = {
    "ours": ("all cores", "ours", "jax"),
    "ours, no spare threads": ("tight", "ours", "jax"),
    "autodiff": ("all cores", "ours", "jax"),
    "flax, split": ("all cores", "peer_flax", "flax"),
    "ours, 1 device": ("plain", "ours", "jax"),
    "flax": ("plain", "peer_flax", "flax"),
    "torch": ("torch", "peer_torch", "torch"),
    "torch, our heap": ("heap", "peer_torch", "torch"),
}
_jobs = {}


class Job(NamedTuple):
    run: Callable  # blocks until the result is ready
    check: Callable = lambda result: []  # numbers that all contenders must agree on
    compile_seconds: float | None = None
    saved_share: float | None = None

    def time(self, seconds):
        samples, end = [], time.perf_counter() + seconds
        while not samples or time.perf_counter() < end:
            start = time.perf_counter()
            self.run()
            samples.append(time.perf_counter() - start)
        return samples


def compiled_job(function, *args):
    """`function` returns the arrays to check and anything else. Its arguments wait where it wants them."""
    import jax

    start = time.perf_counter()
    compiled = jax.jit(function, keep_unused=True).lower(*args).compile()
    seconds = time.perf_counter() - start
    args = jax.device_put(args, compiled.input_shardings[0])
    return Job(
        lambda: jax.block_until_ready(compiled(*args)),
        lambda result: [float(np.linalg.norm(np.asarray(v, np.float64))) for v in result[0]],
        seconds,
    )


def _set_up(process):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share one accelerator
    if process in ("all cores", "tight"):
        importlib.import_module("rnn_jax").use_all_cores(spare_threads=process != "tight")
    if process == "one row":
        importlib.import_module("rnn_jax").use_all_cores(batch=1)
    if process == "heap":
        importlib.import_module("rnn_jax.bptt.cpu").keep_freed_memory()


def _prepare(case, name):
    job = _jobs[name] = importlib.import_module(CONTENDERS[name][1]).prepare(case, name)
    if job is None:
        return None
    check = job.check(job.run())
    job.run()
    return check, {"compile_seconds": job.compile_seconds, "saved_share": job.saved_share}


def _time(name, seconds):
    return _jobs[name].time(seconds)


class Arena:
    def __init__(self, rounds, seconds):
        self.rounds, self.seconds, self.processes, self.streaming = rounds, seconds, {}, False
        self.absent = {package for *_, package in CONTENDERS.values() if not importlib.util.find_spec(package)}
        for package in self.absent:
            print(f"{package} is not installed, so it is left out.", file=sys.stderr)

    def call(self, name, function, *args):
        process = "one row" if self.streaming and "torch" not in name else CONTENDERS[name][0]
        if process not in self.processes:
            self.processes[process] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (process,))
        return self.processes[process].submit(function, *args).result()

    def race(self, case, names):
        """By contender: the median in milliseconds, and the interquartile range over the median."""
        self.streaming = case.work == "stream"
        prepared = {n: self.call(n, _prepare, case, n) for n in names if CONTENDERS[n][2] not in self.absent}
        prepared = {name: value for name, value in prepared.items() if value}
        for name, (check, _) in prepared.items():
            tolerance = 0.03 if case.variant == "bfloat16" else 2e-3
            np.testing.assert_allclose(check, prepared["ours"][0], tolerance, err_msg=f"{name} disagrees on {case}")
        samples = {name: [] for name in prepared}
        for _ in range(self.rounds):
            for name in prepared:
                samples[name] += self.call(name, _time, name, self.seconds)
                time.sleep(0.01)  # until its threads stop spinning
        results = {}
        for name, values in samples.items():
            low, median, high = statistics.quantiles(values, n=4, method="inclusive")
            extras = {key: round(value, 3) for key, value in prepared[name][1].items() if value is not None}
            results[name] = {"ms": round(1e3 * median, 3), "spread": round((high - low) / median, 2)} | extras
        return results
