"""Writing LLVM functions with Python's operators and `with` blocks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
from llvmlite import ir

from rnn_jax.compiler.native.host import host

BIT, BYTE, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
F32, F64, VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()

type Integer = Value | int  # known at run time, or now
type Number = Value | float


class _Pointer(ir.Type):
    """An opaque pointer, whichever kind llvmlite is set to write."""

    def _to_string(self) -> str:
        return "ptr"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pointer)

    def __hash__(self) -> int:
        return 0


PTR = _Pointer()


def vector(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, host().lanes)


def _operator(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[[Value, Number], Value]:
    def apply(self: Value, other: Number) -> Value:
        a, b = self.raw, self.like(other).raw
        a, b = (b, a) if swapped else (a, b)
        if self.is_float:
            return Value(self.code, getattr(self.code.builder, on_floats)(a, b, flags=self.code.float_flags))
        return Value(self.code, getattr(self.code.builder, on_integers)(a, b))

    return apply


def _comparison(relation: str) -> Callable[[Value, Number], Value]:
    def compare(self: Value, other: Number) -> Value:
        builder = self.code.builder
        on_floats = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        return Value(
            self.code, (on_floats if self.is_float else builder.icmp_signed)(relation, self.raw, self.like(other).raw)
        )

    return compare


class Value:
    """A number, vector or pointer in the function being written. Python numbers take the other operand's type."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code, self.raw, self.type = code, raw, raw.type
        self.element = getattr(raw.type, "element", raw.type)
        self.is_float = self.element in (F32, F64)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem", "frem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return Value(self.code, self.code.builder.not_(self.raw))

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def like(self, other: Number) -> Value:
        return other if isinstance(other, Value) else self.code.constant(self.type, other)

    def select(self, chosen: Number, otherwise: Number) -> Value:
        known = next((v for v in (chosen, otherwise) if isinstance(v, Value)), None) or self.code.constant(I64, 0)
        return Value(self.code, self.code.builder.select(self.raw, known.like(chosen).raw, known.like(otherwise).raw))

    def at_most(self, limit: Number) -> Value:
        """NaN stays, here and in `at_least`."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Number) -> Value:
        return (self < limit).select(limit, self)

    def intrinsic(self, name: str, *others: Number) -> Value:
        return self.code.call(f"llvm.{name}.{_suffix(self.type)}", self.type, self, *map(self.like, others))

    def fma(self, factor: Number, term: Number) -> Value:
        return self.intrinsic("fma", factor, term)

    def cast(self, instruction: str, element: ir.Type) -> Value:
        target = ir.VectorType(element, self.type.count) if isinstance(self.type, ir.VectorType) else element
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, target))

    def lane(self, index: Integer) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.raw, self.code.integer(index).raw))

    def with_lane(self, index: Integer, value: Value) -> Value:
        return Value(self.code, self.code.builder.insert_element(self.raw, value.raw, self.code.integer(index).raw))

    def shuffle(self, other: Value, order: Sequence[int]) -> Value:
        mask = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, mask))

    def splat(self) -> Value:
        one = self.code.constant(vector(self.type), 0).with_lane(0, self)
        return one.shuffle(one, [0] * host().lanes)

    def at(self, index: Integer, unit: ir.Type = F32) -> Value:
        """The pointer, `index` units further on."""
        if isinstance(index, int) and not index:
            return self
        offset = self.code.integer(index).raw.get_reference()
        return self.code.instruction(PTR, f"getelementptr {unit}, ptr {self.raw.get_reference()}, i64 {offset}")

    def load(self, kind: ir.Type, mask: Value | None = None) -> Value:
        if mask is None:
            return self.code.instruction(kind, f"load {kind}, ptr {self.raw.get_reference()}, align 4")
        four, zeros = self.code.constant(I32, 4), self.code.constant(kind, 0)
        return self.code.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, self, four, mask, zeros)

    def store(self, value: Integer, mask: Value | None = None) -> None:
        value = self.code.integer(value)
        if mask is None:
            self.code.instruction(VOID, f"store {_typed(value)}, ptr {self.raw.get_reference()}, align 4")
        else:
            self.code.call(
                f"llvm.masked.store.{_suffix(value.type)}.p0", VOID, value, self, self.code.constant(I32, 4), mask
            )

    def atomic(self, operation: str, value: Integer) -> Value:
        """Returns what was there before."""
        return self.code.instruction(
            I64, f"atomicrmw {operation} {_typed(self)}, {_typed(self.code.integer(value))} acq_rel"
        )

    def acquire(self, kind: ir.Type = I64) -> Value:
        return self.code.instruction(kind, f"load atomic {kind}, {_typed(self)} acquire, align 8")

    def prefetch(self, write: bool = False) -> None:
        self.code.call("llvm.prefetch.p0", VOID, self, *(self.code.constant(I32, v) for v in (int(write), 3, 1)))


def _suffix(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return {F32: "f32", F64: "f64"}.get(kind, str(kind))


def _typed(value: Value) -> str:
    return f"{value.type} {value.raw.get_reference()}"


class _Written(ir.Instruction):
    """An instruction given as text, for those that take a pointer."""

    def __init__(self, block: ir.Block, kind: ir.Type, text: str) -> None:
        super().__init__(block, kind, "", [])
        self.text = text

    def descr(self, parts: list[str]) -> None:
        parts.append(f"{self.text}\n")


class Variable:
    def __init__(self, start: Value) -> None:
        self.type, self.slot = start.type, start.code.allocate(start.type)
        self.set(start)

    def get(self) -> Value:
        return self.slot.load(self.type)

    def set(self, value: Value) -> None:
        self.slot.store(value)


class Code:
    """One function being written."""

    def __init__(self, module: ir.Module, name: str, arguments: Sequence[ir.Type], result: ir.Type = VOID) -> None:
        self.module, self.function = module, ir.Function(module, ir.FunctionType(result, arguments), name)
        self.function.attributes.add("nounwind")
        entry, body = self.function.append_basic_block(), self.function.append_basic_block()
        self._entry, self.builder = ir.IRBuilder(entry), ir.IRBuilder(body)
        self._entry.position_before(self._entry.branch(body))
        self.arguments = [Value(self, argument) for argument in self.function.args]
        self.float_flags: tuple[str, ...] = ()

    def constant(self, kind: ir.Type, value: float) -> Value:
        """In every lane, for a vector. The only pointer is null."""
        if isinstance(kind, ir.VectorType):
            return Value(self, ir.Constant(kind, [self.constant(kind.element, value).raw] * kind.count))
        if kind in (F32, F64):
            bits = np.float64(np.float32(value) if kind == F32 else value).view(np.uint64)
            return Value(self, ir.FormattedConstant(kind, f"0x{int(bits):016X}"))
        return Value(self, ir.FormattedConstant(kind, "null") if kind == PTR else ir.Constant(kind, int(value)))

    def integer(self, value: Integer) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def instruction(self, kind: ir.Type, text: str, builder: ir.IRBuilder | None = None) -> Value:
        builder = builder or self.builder
        builder._insert(written := _Written(builder.block, kind, text))
        return Value(self, written)

    def allocate(self, kind: ir.Type, count: int = 1) -> Value:
        return self.instruction(PTR, f"alloca {kind}, i32 {count}, align {64 if count > 1 else 8}", self._entry)

    def call(self, function: str | Value, result: ir.Type, *arguments: Integer) -> Value:
        """By name or by address."""
        values = [self.integer(argument) for argument in arguments]
        if isinstance(function, Value):
            callee = function.raw
        elif (callee := self.module.globals.get(function)) is None:
            callee = ir.Function(self.module, ir.FunctionType(result, [v.type for v in values]), function)
        return self.instruction(result, f"call {result} {callee.get_reference()}({', '.join(map(_typed, values))})")

    def address_of(self, symbol: ir.GlobalValue) -> Value:
        return Value(self, ir.FormattedConstant(PTR, symbol.get_reference()))

    def first_lanes(self, count: Value) -> Value:
        """The mask of the lanes below `count`."""
        return Value(self, ir.Constant(vector(I32), list(range(host().lanes)))) < count.cast("trunc", I32).splat()

    def finish(self, result: Value | None = None) -> None:
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.raw)

    def when(self, condition: Value, likely: bool | None = None) -> AbstractContextManager[ir.Block]:
        return self.builder.if_then(condition.raw, likely)

    def either(self, condition: Value) -> AbstractContextManager[tuple[AbstractContextManager, AbstractContextManager]]:
        """Gives the blocks for true and for false."""
        return self.builder.if_else(condition.raw)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, done = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().raw, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(done)

    @contextlib.contextmanager
    def range(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Value]:
        counter = Variable(self.integer(start))
        with self.repeat(lambda: counter.get() < stop):
            yield (index := counter.get())
            counter.set(index + step)

    def cases(self, selector: Value, numbers: Sequence[int]) -> Iterator[int]:
        """Write each case's code in a loop over this."""
        done = self.function.append_basic_block()
        switch = self.builder.switch(selector.raw, done)
        for number in numbers:
            self.builder.position_at_end(self.function.append_basic_block())
            switch.add_case(ir.Constant(I64, number), self.builder.block)
            yield number
            self.builder.branch(done)
        self.builder.position_at_end(done)
