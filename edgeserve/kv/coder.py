"""The form that llama.cpp's saved state has outside the engine. By default it stays as it is."""

from collections.abc import Callable

from edgeserve.kv.vault import Bytes

# What a page costs this node's cores, however fast the link is: the cipher, and two copies.
HANDLED_BYTES_PER_S = 1e9


class Coder:
    is_lossy = False
    # How far a page's size may be above what its tokens and `ratio` suggest.
    size_margin = 17 / 16
    # From the disk, while those before are restored.
    pages_read_ahead = 64

    @property
    def ratio(self) -> float:
        """How many times smaller pages become."""
        return 1.0

    @property
    def handled_bytes_per_s(self) -> float:
        return HANDLED_BYTES_PER_S

    def pack_page(self, state: Bytes) -> Bytes:
        """The state may be overwritten."""
        return state

    def pack_checkpoint(self, state: Bytes) -> Bytes:
        """The state may be overwritten."""
        return state

    def unpacking_bytes(self, packed: Bytes) -> int:
        """The memory that `unpack` needs."""
        return 0

    def unpack(self, packed: Bytes) -> Bytes | None:
        """None if it is damaged, or of no use here."""
        return packed

    def prepare_for(self, packed: Bytes, fetch_codebook: Callable[[bytes], bytes]) -> None:
        """Gets what a peer's page needs to be unpacked. Safe to call from another thread. May raise OSError."""
