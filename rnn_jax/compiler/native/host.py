"""The processor that this process runs on, and turning LLVM modules into code for it."""

import functools
import os
import platform
import sys
import threading
from typing import NamedTuple

import llvmlite.binding as llvm

from rnn_jax.compiler.native.rows import Unsupported

TRIED = {("linux", "x86_64"), ("linux", "aarch64")}  # the platforms on which the tests have run
WIDTH_VARIABLE = "RNN_JAX_LANES"  # narrower vectors than the processor's own, to test them

lock = threading.RLock()  # LLVM's context serves one thread at a time
_engines: list[llvm.ExecutionEngine] = []  # never freed: an executable may call their code at any time


class Host(NamedTuple):
    name: str
    cpu: str
    features: str
    lanes: int  # floats in a vector
    tile_rows: int  # a product's sums fill tile_rows x tile_vectors registers
    tile_vectors: int
    multiplies_pairs: bool = False  # of bfloat16 numbers

    @property
    def is_arm(self) -> bool:
        return "+neon" in self.features


def check_platform(asked: bool) -> None:
    """On a platform that has not been tried, machine code runs only if it is `asked` for."""
    if os.name != "posix" or not (asked or (sys.platform, platform.machine()) in TRIED):
        raise Unsupported(f"machine code has not been tried on {sys.platform} with {platform.machine()}")
    host()


@functools.cache
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, lanes = llvm.get_host_cpu_name(), int(os.environ.get(WIDTH_VARIABLE) or 16)
    if platform.machine() in ("aarch64", "arm64"):
        return Host("NEON", cpu, "+neon", 4, 6, 4)
    found = llvm.get_host_cpu_features() if platform.machine() == "x86_64" else llvm.FeatureMap()
    if not (found.get("avx2") and found.get("fma")):
        raise Unsupported("the processor has neither AVX2 with FMA nor NEON")
    if lanes >= 16 and all(found.get(f"avx512{part}") for part in ("f", "vl", "dq", "bw")):
        return Host("AVX-512", cpu, found.flatten(), 16, 6, 4, bool(found.get("avx512bf16")))
    if lanes >= 8:
        return Host("AVX2", "x86-64-v3", "", 8, 6, 2)
    return Host("128-bit vectors", cpu, found.flatten(), 4, 6, 4)


def load(text: str, *names: str) -> list[int]:
    """Compile a module, and return the addresses of the named functions. Later modules may call them."""
    with lock:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            host().cpu, host().features, opt=2, jit=True
        )
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The loops are written as they should run, so a few clean-ups are all that they need.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines.append(engine)
        addresses = [engine.get_function_address(name) for name in names]
        for name, address in zip(names, addresses, strict=True):
            llvm.add_symbol(name, address)
        return addresses
