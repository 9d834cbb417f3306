"""The operations that our kernels compute, on arrays in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from experts.kernels.jobs import Activation


class Array(Protocol):
    """Sizes and strides in ggml's order: the innermost of four dimensions first."""

    @property
    def data(self) -> int: ...
    @property
    def type_name(self) -> str: ...
    @property
    def ne(self) -> Sequence[int]: ...
    @property
    def nb(self) -> Sequence[int]: ...


class Matrices(NamedTuple):
    """`rows` rows of weights for each expert, from `first_row` on, and the biases of the same rows."""

    weights: Array
    rows: int
    bias: Array | None = None
    first_row: int = 0
    # The address of a list of where each expert's matrix is, if not in `weights`. 0 in it means "not there yet".
    table: int = 0

    @property
    def address(self) -> int:
        """With a table, counted from the entry."""
        return (0 if self.table else self.weights.data) + self.first_row * self.weights.nb[1]

    @property
    def bias_address(self) -> int:
        return self.bias.data + 4 * self.first_row if self.bias else 0


class Gate(NamedTuple):
    matrices: Matrices
    activation: Activation
    alpha: float = 1.0
    limit: float = math.inf
    up_shift: float = 0.0


class Supplier(NamedTuple):
    """The addresses through which a product deals with whoever fills its tables."""

    # wait(the address of an entry) returns once the entry is filled.
    wait: int = 0
    # routed(the job's address) is called after routing if the integer at `always` is not 0, or an expert is absent
    # from any of the layer's tables, which lie one after another.
    routed: int = 0
    # look_ahead(layer) follows if that integer is not 0, while the other threads have begun to compute.
    look_ahead: int = 0
    always: int = 0
    tables: int = 0
    table_count: int = 0
    layer: int = 0
    # A 64-bit count for each expert, of the tokens that it took.
    use: int = 0


class Dot(NamedTuple):
    """ggml's arithmetic for a type: the addresses of its from_float and vec_dot, and the size of an encoded row."""

    encode: int
    multiply: int
    encoded_bytes: int


class Product(NamedTuple):
    """See `products`. Inputs are [column, token], or [column, slot, token] beside `ids`, which are [slot, token]."""

    matrices: Matrices
    inputs: Array
    out: int
    ids: Array | None = None
    gate: Gate | None = None
    # [1, slot, token]: makes the product a mix.
    shares: Array | None = None
    supplier: Supplier = Supplier()
    # Used in place of our own kernel.
    dot: Dot | None = None


class KeyIndex(NamedTuple):
    """Addresses that last as long as a layer's cache. See `key_index`."""

    blocks: int
    key_index: int
    # A 64-bit time for each block: when it was last written, and when it had been by the time it was last measured.
    written: int
    measured: int
    # So that each layer draws other cells.
    layer: int = 0


class Attention(NamedTuple):
    """The operands of ggml's flash attention. With an index it is sparse, and cells must be listed in rising order."""

    queries: Array
    keys: Array
    values: Array
    mask: Array
    out: int
    scale: float
    softcap: float = 0.0
    sinks: Array | None = None
    cells: Array | None = None
    key_index: KeyIndex | None = None


class Norm(NamedTuple):
    """The RMS norm of each row, times a row of weights."""

    inputs: Array
    out: int
    weights: Array
    epsilon: float


class Sort(NamedTuple):
    """Each row's indices, from its largest value to its smallest."""

    inputs: Array
    out: int


Operation = Product | Attention | Norm | Sort
