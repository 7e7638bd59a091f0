"""JAX's pointwise primitives on vectors, with XLA's results for NaN, infinity and division by zero."""

import math
import operator
from collections.abc import Callable

from jax import lax

from rnn_jax.compiler.native.code import F32, I32, Value, vector
from rnn_jax.compiler.native.functions import FUNCTIONS, to_bfloat16
from rnn_jax.compiler.native.host import host
from rnn_jax.compiler.native.rows import Expr


def _safe_divisor(x: Value, y: Value) -> Value:
    return (y.equals(0) | (y.equals(-1) & x.equals(-(2**31)))).select(y.like(1), y)


def _maximum(x: Value, y: Value) -> Value:
    return ((x > y) | x.differs(x)).select(x, y)


def _minimum(x: Value, y: Value) -> Value:
    return ((x < y) | x.differs(x)).select(x, y)


OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": Value.differs,
    "max": _maximum,
    "min": _minimum,
    "div": lambda x, y: x / y if x.is_float else y.equals(0).select(-1, x // _safe_divisor(x, y)),
    "rem": lambda x, y: x % y if x.is_float else y.equals(0).select(x, x % _safe_divisor(x, y)),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "fmuladd": Value.fma,
    "bitcast": lambda x: x.cast("bitcast", I32 if x.is_float else F32),
    "shift_right_arithmetic": lambda x, bits: x >> (bits < 0).select(31, bits.at_most(31)),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (-x).fma(x, 1.0),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "is_finite": lambda x: abs(x) < math.inf,
    "select_n": lambda which, otherwise, chosen=None: otherwise if chosen is None else which.select(chosen, otherwise),
}


def apply(e: Expr, *args: Value) -> Value:
    x = args[0]
    if e.op in FUNCTIONS:
        return FUNCTIONS[e.op](*args)
    if e.op == "convert_element_type":
        return _convert(x, e)
    if e.op == "round":
        return x.intrinsic("roundeven" if e.detail == lax.RoundingMethod.TO_NEAREST_EVEN else "round")
    # A product may fuse with a sum, as in XLA; not so inside the functions, whose roundings are planned.
    x.code.float_flags = ("contract",)
    result = _power(x, e.number) if e.op == "integer_pow" else OPERATIONS[e.op](*args)
    x.code.float_flags = ()
    return result


def _power(x: Value, n: int) -> Value:
    if n < 0:
        return 1 / _power(x, -n)
    if n < 2:
        return x if n else x.like(1.0)
    return x * _power(x, n - 1) if n % 2 else _power(x * x, n // 2)


def _convert(x: Value, e: Expr) -> Value:
    match e.args[0].kind, e.kind:
        case "bool", "int" | "float":
            x = x.cast("zext", I32) if e.kind == "int" else x.cast("uitofp", F32)
        case "int" | "float", "bool":
            x = x.differs(0)
        case "int", "float":
            x = x.cast("sitofp", F32)
        case "float", "int":
            x = x.code.call(f"llvm.fptosi.sat.v{host().lanes}i32.v{host().lanes}f32", vector(I32), x)
    return to_bfloat16(x) if e.detail == "bfloat16" else x
