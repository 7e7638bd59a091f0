"""Setting a process up for speed on a CPU."""

import ctypes
import os
import platform
import re
from typing import Any

import jax

from rnn_jax import backend

MIN_ROWS_PER_CORE = 8
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # from malloc.h

_shared: list[Any] = []


def shared_cores() -> list[Any]:
    """The devices that `use_all_cores` made."""
    return _shared


def use_all_cores(batch: int = 32, *, spare_threads: bool = True) -> int:
    """Make JAX devices of the CPU's cores, so that `unroll` and `train` split a batch among them where that is faster.

    Call it before anything else uses JAX. On Linux the process then also keeps up to 1 GB of freed memory for reuse.
    A GPU or TPU stays the default device and is not affected. Returns the number of devices that will share a batch.

    Args:
        batch: the usual batch size, which limits the number of devices; further cores share the work inside each
            product. 1 tunes for streaming instead: calls then run on the calling thread.
        spare_threads: before jax 0.12, XLA deadlocks when a loop gets 32 calls ahead of devices that own over half of
            its threads, so it is given more. False is faster on few cores, and safe for a loop that waits for its
            results as it goes, as `rnn.train` does.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    chosen = jax.config.values["jax_num_cpu_devices"]
    if chosen <= 0 and (flag := re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))):
        chosen = int(flag[1])
    count = chosen if chosen > 0 else max(1, min(cores, batch // MIN_ROWS_PER_CORE))
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)  # any change is refused once JAX has started
    except RuntimeError as error:
        if backend.on_cpu() and not _shared and count > jax.local_device_count():
            raise RuntimeError(
                "JAX has already started with one CPU device. Call rnn.use_all_cores() before the first array or key "
                "is made (in a notebook, restart the kernel)."
            ) from error
        return jax.local_device_count()
    jax.config.update("jax_num_cpu_devices", count)
    if batch == 1:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    could_deadlock = count > 1 and cores < 2 * count and jax.__version_info__ < (0, 12)
    devices = _start_jax(threads=2 * count if spare_threads and could_deadlock else None)
    if backend.on_cpu():
        keep_freed_memory()
        _shared[:] = devices
    return len(devices)


def _start_jax(threads: int | None) -> list[Any]:
    """XLA reads its number of threads from the environment as it starts. Child processes should not inherit that."""
    if threads is None or "PJRT_NPROC" in os.environ:
        return jax.local_devices()
    os.environ["PJRT_NPROC"] = str(threads)
    try:
        return jax.local_devices()
    finally:
        del os.environ["PJRT_NPROC"]


def keep_freed_memory() -> None:
    """glibc maps each buffer over 32 MB afresh, and every step pays for its page faults. Reuse the heap instead."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_TOP_PAD, 64 << 20)
