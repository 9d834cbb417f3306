"""Makes attention sparse in the layers whose KV cache grows in our memory, and follows all that touches that cache."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from ctypes import c_int
from functools import partial
from typing import Any

import numpy as np

from experts.ggml import abi, patterns
from experts.ggml.abi import Address, Tensor
from experts.kernels.jobs import BLOCK_CELLS, BLOCK_STEP, DECODE_ROW_PADDING, DECODE_TOKENS, INDEX_BYTES
from experts.kernels.launch import Launcher, Step
from experts.kernels.operations import Attention, KeyIndex
from experts.pages import LARGE_PAGE, untouched
from experts.store.blocks import Blocks, Layer, Pager, Rows

_ATTENTION, _SET_ROWS = abi.OPS.index("FLASH_ATTN_EXT"), abi.OPS.index("SET_ROWS")
_STEP = ctypes.CFUNCTYPE(None, Address, c_int, c_int, Address)


_callbacks = abi.Callbacks()
_CALL = _callbacks.add_vital(lambda action, _: action(), None, ctypes.py_object, Address)


class _Index:
    """One layer's. Rewritten graphs point into it, so it outlasts each context."""

    layer: Layer

    def __init__(
        self, launcher: Launcher, attention: Attention, caches: Sequence[int], cells: int, number: int
    ) -> None:
        """`caches` are counted among the context's. Their names are not unique."""
        self._caches, self._blocks = caches, cells // BLOCK_CELLS
        padded, (key_size, _, kv_heads, _) = self._blocks + -self._blocks % BLOCK_STEP, attention.keys.ne
        self._memory = np.frombuffer(untouched(INDEX_BYTES * key_size * kv_heads * padded), np.uint8)
        self._times = np.zeros((2, padded), np.int64)
        written, measured = self._times
        self.addresses = KeyIndex(padded, self._memory.ctypes.data, written.ctypes.data, measured.ctypes.data, number)
        self.size_bytes, self.cell_bytes = len(self._memory), len(self._memory) // (padded * BLOCK_CELLS)
        self._measuring = launcher.indexing(attention._replace(key_index=self.addresses))

    def begin(self, caches: Sequence[Tensor]) -> Layer:
        """For an empty cache."""
        rows = [Rows(caches[i].data, caches[i].nb[1]) for i in self._caches]
        self._measuring.job.keys, self._times[:] = rows[0].address, 0
        self.layer = Layer(rows, self._times[0, : self._blocks], self._measure)
        return self.layer

    def _measure(self) -> None:
        _STEP(self._measuring.function)(0, 0, 1, ctypes.addressof(self._measuring.job))
        # Their keys may be still to come.
        self._times[1, self.layer.being_written] = 0


class Sparse(AbstractContextManager["Sparse"]):
    """It learns the layers from the first batch, so one must be computed before any cells are restored."""

    def __init__(self, launcher: Launcher, is_correct: Callable[[Attention], bool], pager: Pager | None) -> None:
        self._launcher, self._is_correct, self.pager = launcher, is_correct, pager
        self.indexes: list[_Index] = []
        self._is_learning = True
        # In the graph that is being rewritten: the layers whose cells each list of rows names.
        self._written_by: dict[int, list[_Index]] = {}
        # Both by where a cache's data lies.
        self._caches: dict[int, Tensor] = {}
        self._index_at: dict[int, _Index] = {}
        self._clock, self._callbacks = 1, abi.Callbacks()

    def following(self, caches: Sequence[Tensor]) -> "Sparse":
        """Those of a new context's tensors that have a row for each cell. Leave before the context is freed."""
        self._caches = {cache.data: cache for cache in caches}
        for buffer in map(abi.Buffer.from_address, {cache.buffer for cache in caches}):
            self._callbacks.wrap(buffer, "get_tensor", self._get, None, *abi.TRANSFER)
            self._callbacks.wrap(buffer, "set_tensor", self._set, None, *abi.TRANSFER)
        for index in self.indexes:
            self._begin(index)
        return self

    def __exit__(self, *_: object) -> None:
        self._caches, self._index_at = {}, {}
        if self.pager:
            self.pager.close()

    def index_bytes(self, cells: int) -> int:
        """While only the first cells have been used."""
        return sum(min(cells * one.cell_bytes + LARGE_PAGE, one.size_bytes) for one in self.indexes)

    def survey(self, nodes: Sequence[Tensor]) -> None:
        """Before a graph is rewritten. A cache is taken on if only our attention reads it."""
        written, foreign, attended = dict[int, int](), set(), []
        for node in nodes:
            touched = {_base(Tensor.from_address(source)) for source in node.src if source} & self._caches.keys()
            if touched and node.op == _SET_ROWS and self._writes_cells(node):
                written[node.data] = node.src[1]
            elif touched and node.op == _ATTENTION and (attention := self._attention(node)):
                attended.append((attention, [*dict.fromkeys([attention.keys.data, attention.values.data])]))
            else:
                foreign |= touched
        if foreign & self._index_at.keys():
            raise RuntimeError("A sparse layer's cache is used in a way that its first batch did not show.")
        for attention, places in attended if self._is_learning else ():
            if written.keys() >= set(places) and foreign.isdisjoint(places) and places[0] not in self._index_at:
                caches, cells = [*map([*self._caches].index, places)], self._caches[places[0]].ne[1]
                self.indexes.append(_Index(self._launcher, attention, caches, cells, len(self.indexes)))
                self._begin(self.indexes[-1])
        # A layer's keys and values go to the same cells, so its first list serves.
        lists = {self._index_at[place]: rows for place, rows in reversed(written.items()) if place in self._index_at}
        self._written_by = {rows: [one for one in lists if lists[one] == rows] for rows in set(lists.values())}

    def steps_before(self, node: Tensor) -> list[Step]:
        """Before one of ggml's own nodes. Python is slow once the caches are cold, so one step serves all layers."""
        if not (node.op == _SET_ROWS and (indexes := self._written_by.pop(node.src[1], None))):
            return []
        cells = _array(ctypes.c_int64, node.source(1).data, node.source(1).ne[0])
        return [self._call(lambda: self._expect_writing(indexes, cells // BLOCK_CELLS))]

    def end_batch(self) -> None:
        self._is_learning = False
        if self.pager:
            self.pager.end_batch()

    def steps(self, attention: Attention) -> list[Step]:
        """Empty for a layer that stays exact."""
        if not (index := self._index_at.get(attention.keys.data)):
            return []
        steps = self._launcher.steps(attention._replace(key_index=index.addresses))
        job: Any = steps[0].job
        if self.pager:
            read = (_chosen_cells if job.tokens <= DECODE_TOKENS else _listed_cells)(job)
            bring = self._call(partial(self._bring_read, index, read), ctypes.addressof(self.pager.absent))
            steps.insert([step.name for step in steps].index("attend"), bring)
        return steps

    def _begin(self, index: _Index) -> None:
        layer = index.begin([*self._caches.values()])
        self._index_at |= {rows.address: index for rows in layer.rows}
        if self.pager:
            self.pager.layers.append(layer)

    def _writes_cells(self, node: Tensor) -> bool:
        cache = self._caches.get(node.data)
        return bool(cache and cache.nb[1] == node.nb[1] and node.source(1).type_name == "I64")

    def _attention(self, node: Tensor) -> Attention | None:
        attention = patterns.attention(node)
        for array in (attention.keys, attention.values) if attention else ():
            if array.data not in self._caches or self._caches[array.data].nb[1] != array.nb[1]:
                return None
        return attention if attention and self._is_correct(attention) else None

    def _call(self, action: Callable[[], None], condition: int = 0) -> Step:
        return self._launcher.solo(_CALL, id(action), 0, condition)._replace(light=True, memory=action)

    def _expect_writing(self, indexes: Sequence[_Index], blocks: Blocks) -> None:
        for index in indexes:
            index.layer.being_written = blocks
            self._note_writing(index.layer, blocks)

    def _note_writing(self, layer: Layer, blocks: Blocks) -> None:
        if self.pager:
            self.pager.bring(layer, blocks)
        layer.written[blocks] = np.arange(self._clock, self._clock + len(blocks))
        self._clock += len(blocks)

    def _bring_read(self, index: _Index, cells: Callable[[], Any]) -> None:
        assert self.pager
        self.pager.bring(index.layer, cells() // BLOCK_CELLS)

    def _get(self, get: Any, buffer: int, tensor: int, data: int, offset: int, size: int) -> None:
        if self.pager and (found := self._blocks_at(Tensor.from_address(tensor), offset, size)):
            self.pager.bring(*found)
        get(buffer, tensor, data, offset, size)

    def _set(self, put: Any, buffer: int, tensor: int, data: int, offset: int, size: int) -> None:
        if found := self._blocks_at(Tensor.from_address(tensor), offset, size):
            self._note_writing(*found)
        put(buffer, tensor, data, offset, size)

    def _blocks_at(self, tensor: Tensor, offset: int, size: int) -> tuple[Layer, Blocks] | None:
        if not (index := self._index_at.get(base := _base(tensor))):
            return None
        start, block_bytes = tensor.data + offset - base, BLOCK_CELLS * self._caches[base].nb[1]
        return index.layer, np.arange(start // block_bytes, -(-(start + size) // block_bytes))


def _base(tensor: Tensor) -> int:
    return Tensor.from_address(tensor.view_src).data if tensor.view_src else tensor.data


def _array(kind: Any, address: int, count: int) -> Any:
    return np.ctypeslib.as_array((kind * count).from_address(address))


def _chosen_cells(job: Any) -> Callable[[], Any]:
    tokens = job.slices * job.tokens
    lists = _array(ctypes.c_int32, job.visible, tokens * (job.columns + DECODE_ROW_PADDING)).reshape(tokens, -1)
    counts = _array(ctypes.c_int64, job.visible_counts, tokens)
    return lambda: np.concatenate([cells[:count] for cells, count in zip(lists, counts, strict=True)])


def _listed_cells(job: Any) -> Callable[[], Any]:
    """Among them, a prompt's heads and lines choose nearly all."""
    cells = _array(ctypes.c_int32, job.cells, job.slices * job.columns) if job.cells else np.arange(job.columns)
    return lambda: cells[cells >= 0]
