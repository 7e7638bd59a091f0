"""XLA's calling convention: the one handler that it calls, and the kernels that the handler finds by their hash.

The structs are those of jaxlib's `xla/ffi/api/c_api.h`, as far as they are used.
"""

import ctypes
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array
from llvmlite import ir

from rnn_jax.compiler.native import host
from rnn_jax.compiler.native.code import BYTE, I32, I64, PTR, VOID, Code, Integer, Value, Variable
from rnn_jax.compiler.native.packing import PACK, write_pack
from rnn_jax.compiler.native.products import MULTIPLY, write_multiply
from rnn_jax.compiler.native.rows import Unsupported
from rnn_jax.compiler.native.team import LINE, WORK, Job, leave, write_work

TARGET = "rnn_jax_loop"
KERNEL = "kernel"  # each kernel module's function: (job, thread) -> void
KNOWN_VERSIONS = [(0, 6)]  # of XLA's interface: jax 0.12.2
HEADER = 4  # words that start a call's table: two of the kernel's hash, the threads, and the most tiles in a stage

# Byte offsets in XLA_FFI_CallFrame, XLA_FFI_Api and the small structs.
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS, _ATTRIBUTES, _FRAME_SIZE = 8, 16, 24, 56, 96, 160, 168
_LIST_ITEMS = 16  # from a list's length to its items
_MAJOR, _MINOR, _CREATE_ERROR, _SCHEDULE, _API_SIZE = 32, 36, 48, 136, 144
_BUFFER_DATA, _ARRAY_SIZE, _ARRAY_DATA = 24, 8, 16
_EXTENSION_KIND, _METADATA, _METADATA_SIZE, _INTERNAL_ERROR = 8, 24, 36, 13


class _Entry(ctypes.Structure):
    _fields_ = (("hash", ctypes.c_int64 * 2), ("code", ctypes.c_void_p), ("older", ctypes.c_void_p))


_newest = ctypes.c_void_p()  # the handler follows the entries from here
_entries: dict[tuple[int, ...], _Entry] = {}


@functools.cache
def interface_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text("utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


def check_interface() -> None:
    if interface_version() not in KNOWN_VERSIONS:
        raise Unsupported(f"jax {jax.__version__} has a calling convention that this release does not know")


def register(module: ir.Module) -> tuple[int, ...]:
    """Compile a kernel unless it is known, and return its hash."""
    text = str(module)
    name = tuple(np.frombuffer(hashlib.sha256(text.encode()).digest()[:16], np.int64).tolist())
    with host.lock:
        if name not in _entries:
            start()
            entry = _entries[name] = _Entry(name, *host.load(text, KERNEL), _newest.value)
            _newest.value = ctypes.addressof(entry)
    return name


def call(table: Sequence[int], arguments: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]) -> Sequence[Array]:
    return jax.ffi.ffi_call(TARGET, results)(*arguments, table=np.array(table, np.int64))


@functools.cache
def start() -> Callable[[int], int | None]:
    """Compile what all kernels share, and give XLA the handler, which this returns."""
    module = ir.Module()
    for write in (write_multiply, write_pack, write_work, _write_handler):
        write(module)
    address, *_ = host.load(str(module), TARGET, MULTIPLY, PACK, WORK)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    return handler


def _field(struct: Value, offset: int, kind: ir.Type = PTR) -> Value:
    return struct.at(offset, BYTE).load(kind)


def _ask(api: Value, function: int, size: int, *fields: Integer) -> Value:
    """Each of XLA's functions takes a struct: its size, no extension, and then the fields."""
    struct = api.code.allocate(I64, 2 + len(fields))
    for index, value in enumerate((size, 0, *fields)):
        struct.at(index, I64).store(value)
    return api.code.call(_field(api, function), PTR, struct)


def _fail(code: Code, api: Value, message: str) -> None:
    text = bytearray(message.encode() + b"\0")
    symbol = ir.GlobalVariable(code.module, ir.ArrayType(BYTE, len(text)), code.module.get_unique_name("message"))
    symbol.initializer = ir.Constant(symbol.value_type, text)
    code.finish(_ask(api, _CREATE_ERROR, 28, code.address_of(symbol), _INTERNAL_ERROR))


def _write_handler(module: ir.Module) -> None:
    code = Code(module, TARGET, [PTR], PTR)
    (frame,), nothing = code.arguments, code.constant(PTR, 0)
    api, (major, minor) = _field(frame, _API), interface_version()
    extension = _field(frame, _EXTENSION)
    with code.when(extension.differs(nothing)), code.when(_field(extension, _EXTENSION_KIND, I32).equals(1)):
        metadata = _field(extension, _METADATA)  # XLA asks for the handler's version and traits
        with code.when(_field(metadata, 0, I64) < _METADATA_SIZE):
            _fail(code, api, "rnn_jax: XLA's handler metadata has an unknown layout")
        words = [code.integer(24), code.integer(0), *(code.constant(I32, v) for v in (major, minor, 0))]
        for offset, value in zip((8, 16, 24, 28, 32), words, strict=True):
            metadata.at(offset, BYTE).store(value)
        code.finish(nothing)
    whole = (_field(frame, 0, I64) >= _FRAME_SIZE) & (_field(api, 0, I64) >= _API_SIZE)
    with code.when(~(whole & _field(api, _MAJOR, I32).equals(major) & _field(api, _MINOR, I32).equals(minor))):
        _fail(code, api, 'rnn_jax: XLA does not match its own header; pass loop="scan"')

    attribute = _field(frame, _ATTRIBUTES).load(PTR)
    table, table_size = _field(attribute, _ARRAY_DATA), _field(attribute, _ARRAY_SIZE, I64)
    *name, threads, tiles = (table.at(index, I64).load(I64) for index in range(HEADER))
    entry = Variable(code.integer(ctypes.addressof(_newest)).cast("inttoptr", PTR).acquire(PTR))

    def is_another() -> Value:
        with code.when(entry.get().equals(nothing)):
            _fail(code, api, 'rnn_jax: this program was lowered in another process; lower it here, or with loop="scan"')
        return _field(entry.get(), 0, I64).differs(name[0]) | _field(entry.get(), 8, I64).differs(name[1])

    with code.repeat(is_another):
        entry.set(_field(entry.get(), _Entry.older.offset))

    # A late helper may outlive the call, so the job holds its own copy of all that a thread reads unasked.
    counts = [_field(frame, offset, I64) for offset in (_ARGUMENTS, _RESULTS)]
    table_start = tiles * LINE + Job.CLAIMS
    job = code.call("calloc", PTR, table_start + table_size + counts[0] + counts[1], 8)
    with code.when(job.equals(nothing)):
        _fail(code, api, "rnn_jax: out of memory")
    own_table, arrays = job.at(table_start, I64), job.at(table_start + table_size, I64)
    code.call("memcpy", PTR, own_table, table, table_size * 8)
    for offset, count, first in zip((_ARGUMENTS, _RESULTS), counts, (code.integer(0), counts[0]), strict=True):
        with code.range(0, count) as index:
            buffer = _field(frame, offset + _LIST_ITEMS).at(index, I64).load(PTR)
            arrays.at(index + first, I64).store(_field(buffer, _BUFFER_DATA))
    kernel = _field(entry.get(), _Entry.code.offset)
    for word, value in ((Job.USERS, threads), (Job.KERNEL, kernel), (Job.TABLE, own_table), (Job.ARRAYS, arrays)):
        job.at(word, I64).store(value)
    with code.range(1, threads):
        error = _ask(api, _SCHEDULE, 40, _field(frame, _CONTEXT), code.address_of(module.globals[WORK]), job)
        with code.when(error.differs(nothing), likely=False):  # there is no pool, and this thread does it all
            _ask(api, _CREATE_ERROR + 16, 24, error)  # destroys it
            leave(code, job)
    code.call(WORK, VOID, job)
    code.finish(nothing)
