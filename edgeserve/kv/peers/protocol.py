"""What nodes say about pages. The engine imports it, so it needs only the standard library."""

import struct
from dataclasses import dataclass, field

# Takes pages' hints. Gives two SIZEs for each: of the page and of its checkpoint, 0 for what is not there.
FIND = "/pages/find"
# Takes pages' digests. Gives for each a SIZE, that many bytes and then, unless it was 0, the page's hint.
# Zeros in place of the hint say that the holder found the page damaged.
FETCH = "/pages/fetch"
# Takes the digest by which a lossy page names its codebook. Gives that codebook.
CODEBOOK = "/pages/codebook"
SIZE = struct.Struct("<Q")
MOST_PAGES = 16384


@dataclass(frozen=True)
class Credentials:
    """This node's, in PEM."""

    key: str = field(repr=False)
    certificate: str

    def key_as_pem(self) -> str:
        return self.key


@dataclass(frozen=True)
class Source:
    """A peer that has the same model and engine."""

    node: str
    address: tuple[str, int]
    certificate: str
    bytes_per_s: float
    round_trip_s: float


@dataclass(frozen=True)
class Sources:
    """All that an engine needs to reach them by itself, which spares each page two copies. It never leaves the node."""

    model_digest: str
    peers: tuple[Source, ...]
    credentials: Credentials
    # A private folder.
    scratch: str
