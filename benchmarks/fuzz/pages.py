"""A page file gives the page that was written or nothing, and a peer's page is taken apart or refused.

An input is a byte that says which of three layers it is for, and then that layer's bytes.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import numpy as np

from edgeserve.kv.codec import packing
from edgeserve.kv.pages import NAME_BYTES, Page
from edgeserve.kv.state import has_cells_of
from edgeserve.kv.vault import Bytes, Damaged, Vault, room_for_pieces, size_on_disk

PAGE = Page(5, 7, bytes(NAME_BYTES))
# As llama.cpp saves two cells of one layer in f16, and then one cell of recurrent state in f32.
STATE = b"".join(
    [
        struct.pack("<14i", 0, 0, 1, 2, 5, 1, 0, 6, 1, 0, 0, 1, 0, 0),
        2 * (struct.pack("<iQ", 1, 64) + np.arange(64, dtype="<f2").tobytes()),
        struct.pack("<5i", 1, 6, 0, 0, 1),
        2 * (struct.pack("<iQ", 0, 128) + np.arange(32, dtype="<f4").tobytes()),
    ]
)
# The engine refuses a page for which it has no room.
MOST_STATE_BYTES = 10**8
_ROOM = room_for_pieces()


def seeds() -> Iterator[bytes]:
    _vault().write(PAGE.name, _array(STATE))
    [file] = _vault().folder.iterdir()
    yield b"\0" + file.read_bytes()
    yield b"\1" + STATE
    yield from (b"\2" + pack(_array(STATE))[:-4].tobytes() for pack in (packing.pack_checkpoint, packing.pack_exactly))


def check(data: bytes) -> None:
    (_check_file, _check_state, _check_packed)[sum(data[:1]) % 3](data[1:])


def _check_file(data: bytes) -> None:
    (_vault().folder / f"{PAGE.name.hex()}.page").write_bytes(data)
    page = _vault().read(PAGE.name, len(data))
    assert page is None or page.tobytes() == STATE
    with suppress(Damaged):
        assert b"".join(map(bytes, _vault().pieces(PAGE.name, max(1, len(data) - size_on_disk(0)), _ROOM))) == STATE


def _check_state(data: bytes) -> None:
    has_cells_of(PAGE, _array(data))
    if data:
        packed = packing.pack_checkpoint(_array(data))
        assert len(packing.unpack(packed, packing.head_of(packed), None)) == len(data)


def _check_packed(data: bytes) -> None:
    """With the right checksum, which no fuzzer would find."""
    packed = _array(data + struct.pack("<I", zlib.crc32(data)))
    with suppress(Damaged):
        if (head := packing.head_of(packed)).state_bytes <= MOST_STATE_BYTES:
            has_cells_of(PAGE, packing.unpack(packed, head, None))


def _array(data: bytes) -> Bytes:
    return np.frombuffer(bytearray(data), np.uint8)


_vault = cache(Vault)
