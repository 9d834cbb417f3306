"""Entropy-codes a run of small integers, of like size, with zlib's Huffman coder. Pure.

Huffman codes spend at least a bit on a symbol, so a symbol has fields for several numbers. A field of all ones is an
escape: that number follows after the symbols.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int16]
LARGEST = 2**15 - 1

# Shares of numbers that are not zero. Below the first, few are beyond ±1; below the second, runs of zeros are long.
_SMALL, _SPARSE = 0.4, 0.03
_NO_HEADER = -zlib.MAX_WBITS


def encode(numbers: Integers) -> bytes:
    share = np.count_nonzero(numbers) / max(1, len(numbers))
    escape = 2 ** (bits := 2 if share < _SMALL else 4) - 1
    shifted = (numbers + np.int16(escape // 2)).view(np.uint16)
    fields = np.zeros((8 // bits, -(-len(numbers) * bits // 8)), np.uint8)
    np.minimum(shifted, escape, out=fields.ravel()[: len(numbers)], casting="unsafe")
    symbols = np.bitwise_or.reduce(fields << _shifts(bits))
    large = numbers[shifted >= escape]
    # With the sign as the lowest bit, nearly all high bytes are zero.
    low, high = ((large << 1) ^ (large >> 15)).astype("<i2").view(np.uint8).reshape(-1, 2).T.copy()
    # Other repeats are chance, and cost more than they save.
    strategy = zlib.Z_RLE if share < _SPARSE else zlib.Z_HUFFMAN_ONLY
    return bytes([bits]) + _deflate(symbols, strategy) + _deflate(low, zlib.Z_HUFFMAN_ONLY) + _deflate(high, zlib.Z_RLE)


def decode(data: bytes, count: int) -> Integers:
    """Raises ValueError or zlib.error unless it holds that many."""
    if data[:1] not in (b"\2", b"\4"):
        raise ValueError
    escape, symbol_count = 2 ** (bits := data[0]) - 1, -(-count * bits // 8)
    expanded = np.frombuffer(zlib.decompressobj(_NO_HEADER).decompress(data[1:], 3 * count + 1), np.uint8)
    fields = (expanded[:symbol_count].reshape(symbol_count) >> _shifts(bits) & escape).ravel()[:count]
    numbers, escapes = np.subtract(fields, escape // 2, dtype=np.int16), np.flatnonzero(fields == escape)
    low, high = expanded[symbol_count:].reshape(2, len(escapes)).astype(np.int32)
    folded = high << 8 | low
    numbers[escapes] = (folded >> 1) ^ -(folded & 1)
    return numbers


def _shifts(bits: int) -> NDArray[np.uint8]:
    return np.arange(0, 8, bits, dtype=np.uint8)[:, None]


def _deflate(symbols: NDArray[np.uint8], strategy: int) -> bytes:
    """Its blocks end on a byte and leave the stream open, so that others can follow."""
    stream = zlib.compressobj(wbits=_NO_HEADER, memLevel=9, strategy=strategy)
    return stream.compress(symbols.data) + stream.flush(zlib.Z_SYNC_FLUSH)
