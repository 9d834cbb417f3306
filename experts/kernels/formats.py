"""How each of ggml's quantised types unpacks. Nothing else about a type is special.

An unpacker sees one block of several rows at once, a row in each lane, in the file's own layout.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from experts.kernels.simd.isa import TAKES_UNSIGNED_BYTES, look_up
from experts.kernels.simd.ops import filled, high_half, low_half
from experts.kernels.simd.values import F32, I8, I32, Value, where

# words(offset, count): that many 32-bit words of the block, a multiple of four.
Words = Callable[[int, int], list[Value]]


class Group(NamedTuple):
    """Consecutive weights that share a scale: weight = scale * (quant - zero) + offset."""

    # Four unsigned bytes in each lane of each.
    quants: Iterable[Value]
    scale: Value
    offset: Value | None = None


@dataclass(frozen=True)
class Format:
    unpack: Callable[[Words], Iterator[Group]]
    block_values: int
    block_bytes: int
    group_values: int
    largest: int
    # None for a type with offsets.
    zero: int | None


def _bits(word: Value, first: int, count: int, to: int = 0) -> Value:
    """In each of the four bytes, moves `count` bits from `first` to `to`, and clears the rest."""
    return (word >> (first - to) if first >= to else word << (to - first)) & (0x01010101 * (2**count - 1) << to)


def _byte(words: Sequence[Value], index: int) -> Value:
    return ((words[index // 4] >> 8 * (index % 4)) & 0xFF).to(F32)


def _signed_byte(words: Sequence[Value], index: int) -> Value:
    return (words[index // 4] >> 8 * (index % 4)).to(I8).to(I32).to(F32)


def _nibbles(words: Sequence[Value]) -> list[Value]:
    """The low nibbles come first, then the high ones."""
    return [_bits(word, shift, 4) for shift in (0, 4) for word in words]


def _with_fifth_bits(quants: Sequence[Value], fifth: Value) -> list[Value]:
    # The product moves bits 0 to 3 to bit 4 of bytes 0 to 3.
    return [quant | (((fifth >> 4 * i) & 0xF) * 0x02040810 & 0x10101010) for i, quant in enumerate(quants)]


def _q8_0(words: Words) -> Iterator[Group]:
    yield Group([word ^ 0x80808080 for word in words(2, 8)], low_half(words(0, 4)[0]))


def _q4_0(words: Words) -> Iterator[Group]:
    yield Group(_nibbles(words(2, 4)), low_half(words(0, 4)[0]))


def _q5_0(words: Words) -> Iterator[Group]:
    head = words(0, 4)
    yield Group(_with_fifth_bits(_nibbles(words(6, 4)), head[0] >> 16 | head[1] << 16), low_half(head[0]))


def _q5_1(words: Words) -> Iterator[Group]:
    head = words(0, 4)
    yield Group(_with_fifth_bits(_nibbles(words(8, 4)), head[1]), low_half(head[0]), high_half(head[0]))


_FP4_DOUBLED = [12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
_IQ4_LEVELS = [128 + level for level in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)]


def _mxfp4(words: Words) -> Iterator[Group]:
    exponent = words(0, 4)[0] & 0xFF
    # 2 ** (exponent - 128). Its two smallest values are subnormal, which would be slow and add nothing.
    scale = where(exponent > 1, (exponent - 1) << 23, filled(0, I32)).view(F32)
    yield Group([look_up(_FP4_DOUBLED, nibbles) for nibbles in _nibbles(words(1, 4))], scale)


def _iq4_nl(words: Words) -> Iterator[Group]:
    yield Group([look_up(_IQ4_LEVELS, nibbles) for nibbles in _nibbles(words(2, 4))], low_half(words(0, 4)[0]))


def _iq4_xs(words: Words) -> Iterator[Group]:
    head, low_bits = words(0, 4)[:2]
    step = low_half(head)
    for group in range(8):
        scale = (low_bits >> 4 * group) & 0xF | ((head >> (16 + 2 * group)) & 3) << 4
        quants = [look_up(_IQ4_LEVELS, nibbles) for nibbles in _nibbles(words(8 + 16 * group, 4))]
        yield Group(quants, step * (scale - 32).to(F32))


def _k_groups(words: Words, quants_at: int, fifth_bits: Sequence[Value] = ()) -> Iterator[Group]:
    head, first, second, third = words(0, 4)
    scales = [_bits(first, 0, 6), _bits(third, 0, 4) | _bits(first, 6, 2, to=4)]
    minima = [_bits(second, 0, 6), _bits(third, 4, 4) | _bits(second, 6, 2, to=4)]
    step, minimum_step = low_half(head), -high_half(head)
    for group in range(8):
        if group % 2 == 0:
            packed = words(quants_at + 16 * group, 8)
        # Where a byte may be that large, high nibbles stay in place, and their scale makes up for it exactly.
        raised = 4 * (group % 2) if TAKES_UNSIGNED_BYTES and not fifth_bits else 0
        quants = [_bits(word, 4 * (group % 2), 4, to=raised) for word in packed]
        if fifth_bits:
            quants = [quant | _bits(high, group, 1, to=4) for quant, high in zip(quants, fifth_bits, strict=True)]
        yield Group(quants, step * 0.5**raised * _byte(scales, group), minimum_step * _byte(minima, group))


def _q4_k(words: Words) -> Iterator[Group]:
    return _k_groups(words, 16)


def _q5_k(words: Words) -> Iterator[Group]:
    return _k_groups(words, 48, words(16, 8))


def _q6_k(words: Words) -> Iterator[Group]:
    scales, step = words(192, 4), high_half(words(194, 4)[3])
    for half in range(2):
        low, high = words(64 * half, 16), words(128 + 32 * half, 8)
        for group in range(8):
            quants = [
                _bits(low[i % 16], 4 * (i // 16), 4) | _bits(high[i % 8], 2 * (i // 8), 2, to=4)
                for i in range(4 * group, 4 * group + 4)
            ]
            yield Group(quants, step * _signed_byte(scales, 8 * half + group))


def _two_bit_groups(words: Words, quants_at: int) -> Iterator[list[Value]]:
    for half in range(2):
        packed = words(quants_at + 32 * half, 8)
        for group in range(8):
            yield [_bits(word, 2 * (group // 2), 2) for word in packed[4 * (group % 2) :][:4]]


def _q3_k(words: Words) -> Iterator[Group]:
    third_bits, tail = words(0, 8), words(94, 4)
    first, second, top = (tail[i] >> 16 | tail[i + 1] << 16 for i in range(3))
    scales = [low | _bits(top, 2 * i, 2, to=4) for i, low in enumerate(_nibbles([first, second]))]
    step = high_half(tail[3])
    for group, low in enumerate(_two_bit_groups(words, 32)):
        quants = [quant | _bits(third_bits[4 * (group % 2) + i], group // 2, 1, to=2) for i, quant in enumerate(low)]
        yield Group(quants, step * (_byte(scales, group) - 32))


def _q2_k(words: Words) -> Iterator[Group]:
    nibbles, steps = _nibbles(words(0, 4)), words(68, 4)[3]
    step, minimum_step = low_half(steps), -high_half(steps)
    for group, quants in enumerate(_two_bit_groups(words, 16)):
        yield Group(quants, step * _byte(nibbles, group), minimum_step * _byte(nibbles, 16 + group))


FORMATS = {
    "Q8_0": Format(_q8_0, block_values=32, block_bytes=34, group_values=32, largest=255, zero=128),
    "Q4_0": Format(_q4_0, block_values=32, block_bytes=18, group_values=32, largest=15, zero=8),
    "Q5_0": Format(_q5_0, block_values=32, block_bytes=22, group_values=32, largest=31, zero=16),
    "Q5_1": Format(_q5_1, block_values=32, block_bytes=24, group_values=32, largest=31, zero=None),
    "MXFP4": Format(_mxfp4, block_values=32, block_bytes=17, group_values=32, largest=24, zero=12),
    "IQ4_NL": Format(_iq4_nl, block_values=32, block_bytes=18, group_values=32, largest=255, zero=128),
    "IQ4_XS": Format(_iq4_xs, block_values=256, block_bytes=136, group_values=32, largest=255, zero=128),
    "Q2_K": Format(_q2_k, block_values=256, block_bytes=84, group_values=16, largest=3, zero=None),
    "Q3_K": Format(_q3_k, block_values=256, block_bytes=110, group_values=16, largest=7, zero=4),
    "Q4_K": Format(_q4_k, block_values=256, block_bytes=144, group_values=32, largest=15, zero=None),
    "Q5_K": Format(_q5_k, block_values=256, block_bytes=176, group_values=32, largest=31, zero=None),
    "Q6_K": Format(_q6_k, block_values=256, block_bytes=210, group_values=16, largest=63, zero=32),
}
