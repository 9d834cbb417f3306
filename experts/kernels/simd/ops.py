"""Vector operations that are the same on every instruction set."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from experts.kernels import targets
from experts.kernels.simd.tracing import traced
from experts.kernels.simd.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    Operand,
    Value,
    alike,
    builder,
    call,
    constant,
    intrinsic,
    shaped,
    shuffle,
    where,
)

TARGET = targets.chosen() or targets.TARGETS[0]
LANES = TARGET.lanes
VECTOR = 4 * LANES  # bytes
CACHE_LINE = 64
LOG2_E = math.log2(math.e)
# Adding it rounds a float to a whole number, which the sum then holds in its lowest bits.
ROUNDER = 1.5 * 2**23
# Within 2e-7 of 2**x for x from -1/2 to 1/2.
_EXP2_SERIES: list[Any] = Chebyshev.interpolate(lambda x: 2**x, 5, [-0.5, 0.5]).convert(kind=Polynomial).coef.tolist()


def _pointer(address: Value, kind: Any) -> Any:
    return builder().inttoptr(address.ir, kind.as_pointer())


def load(address: Value, element: Any = F32, lanes: int | None = LANES) -> Value:
    return Value(builder().load(_pointer(address, shaped(element, lanes)), align=1))


def load_scalar(address: Value, element: Any = F32) -> Value:
    return load(address, element, None)


def store(address: Value, value: Value) -> None:
    builder().store(value.ir, _pointer(address, value.ir.type), align=1)


def filled(number: float, element: Any = F32) -> Value:
    return constant(element, number, LANES)


zero_vector = traced(lambda: filled(0))
clear_vector = traced(lambda at: store(at, filled(0)))


@traced
def prefetch(address: Value) -> None:
    call("llvm.prefetch.p0", ir.VoidType(), _pointer(address, I8), I32(0), I32(3), I32(1))


def prefetch_far(address: Value) -> None:
    """Only into the L2 cache, which can have more lines on their way."""
    call("llvm.prefetch.p0", ir.VoidType(), _pointer(address, I8), I32(0), I32(2), I32(1))


def keep_order() -> None:
    """Emits nothing, but no memory access moves across it. LLVM would gather prefetches into bursts that stall."""
    builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


@traced
def fetch_and_increment(address: Value) -> Value:
    return Value(builder().atomic_rmw("add", _pointer(address, I64), I64(1), "monotonic"))


@traced
def call_address(function: Value, *arguments: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.ir.type for argument in arguments])
    builder().call(_pointer(function, signature), [argument.ir for argument in arguments])


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    operands = alike(left, right, addend)
    return intrinsic("llvm.fma", operands[0], *operands)


def maximum(left: Value, right: Operand) -> Value:
    return where(left > right, left, right)


def minimum(left: Value, right: Operand) -> Value:
    return where(left < right, left, right)


def rounded(value: Value) -> Value:
    return intrinsic("llvm.rint", value, value)


def square_root(value: Value) -> Value:
    return intrinsic("llvm.sqrt", value, value)


def exp2(power: Value) -> Value:
    """For powers up to 126. Exactly 0 below -60: masked scores vanish, and no product is a slow subnormal."""
    shifted = power + ROUNDER
    fraction, result = power - (shifted - ROUNDER), filled(_EXP2_SERIES[-1])
    for coefficient in _EXP2_SERIES[-2::-1]:
        result = fma(result, fraction, coefficient)
    return where(power < -60, 0, (result.view(I32) + (shifted.view(I32) << 23)).view(F32))


def sigmoid(value: Value) -> Value:
    power = value * -LOG2_E
    return 1 / (1 + exp2(where(power > 100, 100, power)))


def tanh(value: Value) -> Value:
    return fma(sigmoid(value * 2), 2, -1)


def low_half(words: Value) -> Value:
    """The 16-bit float in the low half of each 32-bit lane."""
    return words.to(I16).view(F16).to(F32)


def high_half(words: Value) -> Value:
    return low_half(words >> 16)


def reduce_each(vectors: Sequence[Value], join: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Lane i joins all lanes of vector i. The order of the joins does not depend on how many vectors there are."""
    level, bit = list(vectors), 1
    while bit < LANES:
        level += level[-1:] * (len(level) % 2)
        near = [LANES + (lane ^ bit) if lane & bit else lane for lane in range(LANES)]
        far = [LANES + lane if lane & bit else lane ^ bit for lane in range(LANES)]
        level = [join(shuffle(a, b, near), shuffle(a, b, far)) for a, b in zip(level[::2], level[1::2], strict=True)]
        bit *= 2
    return level[0]


def lanes_of(vector: Value, first: int, count: int) -> Value:
    return shuffle(vector, vector, range(first, first + count))


def concatenate(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    left, right = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return shuffle(left, right, range(2 * (left.lanes or 0)))


def _in_each_quad(first: Value, second: Value, picks: Sequence[int]) -> Value:
    """Picks 0 to 3 come from a quad of lanes in `first`, and 4 to 7 from the same quad in `second`."""
    return shuffle(
        first, second, [quad + pick % 4 + pick // 4 * LANES for quad in range(0, LANES, 4) for pick in picks]
    )


def _load_quads(rows: Sequence[Value], offset: Operand, count: int) -> Iterator[Value]:
    """Vectors with four words of each row in turn."""
    if LANES < 16 or count % 8:
        for first in range(0, count, 4):
            yield concatenate([load(row + offset + 4 * first, I32, 4) for row in rows])
        return
    # Half as many loads, and each of those needs its row's address fetched from the stack too.
    for first in range(0, count, 8):
        halves = [load(row + offset + 4 * first, I32, 8) for row in rows]
        for quad in (0, 4):
            picks = [8 * row + quad + word for row in range(4) for word in range(4)]
            yield shuffle(concatenate(halves[:2]), concatenate(halves[2:]), picks)


def load_columns(rows: Sequence[Value], offset: Operand, count: int = 4) -> list[Value]:
    """A transposing load: lane r of vector i is the i-th 32-bit word at `offset` in row r."""
    columns = []
    for a, b, c, d in zip(*(_load_quads(rows[i::4], offset, count) for i in range(4)), strict=True):
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7)):
            ab, cd = _in_each_quad(a, b, picks), _in_each_quad(c, d, picks)
            columns += [_in_each_quad(ab, cd, (0, 1, 4, 5)), _in_each_quad(ab, cd, (2, 3, 6, 7))]
    return columns
