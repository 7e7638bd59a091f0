"""Threads that share one call's work.

XLA may start a helper late or never, so no thread waits for another to arrive. All walk through the same stages, claim
tiles, and wait only for tiles that someone has claimed. A helper that claims nothing touches nothing but the job.
"""

import contextlib
import enum
from collections.abc import Iterator

from llvmlite import ir

from rnn_jax.compiler.native.code import I32, I64, PTR, VOID, Code, Value, Variable
from rnn_jax.compiler.native.host import host

WORK = "rnn_jax_work"
LINE = 16  # words between two counters, so that they share no cache line
_SPINS = 2000  # before a waiting thread offers its core to others


class Job(enum.IntEnum):
    """The words of a call's shared memory, which starts as zeros. The last thread to leave frees it."""

    USERS = 0
    ARRIVED = 1
    KERNEL = 2
    TABLE = 3
    ARRAYS = 4
    FINISHED = 5
    TILES_DONE = LINE
    CLAIMS = 2 * LINE  # a line for each tile, with the last stage in which it was claimed


class Team:
    """One thread's view, within a kernel."""

    def __init__(self, code: Code, job: Value, thread: Value, threads: Value) -> None:
        self.code, self.job, self.thread, self.threads = code, job, thread, threads
        self.stage, self.tiles_due = Variable(code.integer(0)), Variable(code.integer(0))

    @contextlib.contextmanager
    def share(self, shared: Value, tiles: Value) -> Iterator[Value]:
        """Run the block for each tile: once among all threads if `shared`, and otherwise on each that gets here."""
        code, done = self.code, self.job.at(Job.TILES_DONE, I64)
        start = Variable(code.integer(0))
        with code.when(shared):
            self.stage.set(self.stage.get() + 1)
            self.tiles_due.set(self.tiles_due.get() + tiles)
            start.set(self.thread * tiles // self.threads)  # its own first: their data is in its cache
        with code.range(start.get(), start.get() + tiles) as turn:
            tile, mine = (turn < tiles).select(turn, turn - tiles), Variable(~shared)
            claim = self.job.at(tile * LINE + Job.CLAIMS, I64)
            with code.when(shared), code.when(claim.acquire() < self.stage.get()):
                mine.set(claim.atomic("max", self.stage.get()) < self.stage.get())
            with code.when(mine.get()):
                yield tile
                with code.when(shared):
                    done.atomic("add", 1)
        with code.when(shared):
            spins = Variable(code.integer(0))
            with code.repeat(lambda: done.acquire() < self.tiles_due.get()):
                spins.set(spins.get() + 1)
                if not host().is_arm:
                    code.call("llvm.x86.sse2.pause", VOID)
                with code.when(spins.get() > _SPINS, likely=False):
                    code.call("sched_yield", I32)


def write_work(module: ir.Module) -> None:
    """What each thread runs."""
    code = Code(module, WORK, [PTR])
    (job,) = code.arguments
    with code.when(job.at(Job.FINISHED, I64).atomic("add", 0).equals(0)), _flushing_denormals(code):
        code.call(job.at(Job.KERNEL, I64).load(PTR), VOID, job, job.at(Job.ARRIVED, I64).atomic("add", 1))
        job.at(Job.FINISHED, I64).atomic("add", 1)
    leave(code, job)
    code.finish()


def leave(code: Code, job: Value) -> None:
    with code.when(job.at(Job.USERS, I64).atomic("sub", 1).equals(1)):
        code.call("free", VOID, job)


@contextlib.contextmanager
def _flushing_denormals(code: Code) -> Iterator[None]:
    """As XLA does. It is set here so that no result depends on which thread computed it."""
    if host().is_arm:
        before = code.call("llvm.aarch64.get.fpcr", I64)
        code.call("llvm.aarch64.set.fpcr", VOID, before | (1 << 24))
        yield
        code.call("llvm.aarch64.set.fpcr", VOID, before)
    else:
        before, flushing = code.allocate(I32), code.allocate(I32)
        code.call("llvm.x86.sse.stmxcsr", VOID, before)
        flushing.store(before.load(I32) | 0x8040)
        code.call("llvm.x86.sse.ldmxcsr", VOID, flushing)
        yield
        code.call("llvm.x86.sse.ldmxcsr", VOID, before)
