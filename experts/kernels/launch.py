"""Turns an operation on arrays in memory into the steps that compute it. Knows nothing of ggml's graphs."""

import ctypes
import math
from typing import NamedTuple

from experts.kernels import jobs
from experts.kernels.jobs import AttentionJob, ProductJob, RowsJob
from experts.kernels.library import Library
from experts.kernels.operations import Attention, Norm, Operation, Product, Sort
from experts.pages import untouched

# Enough tasks that threads of unequal speed still finish together.
_TASKS_PER_THREAD = 4
# Work on this many values takes one thread about as long as it takes several to meet and to exchange them.
LIGHT_VALUES = 1 << 14
# What a task adds to should stay in its core's L2 cache.
_TASK_BYTES = 256 << 10
# So should the inputs that each tile of weights meets, as long as that leaves enough to be worth unpacking it for.
_BUNDLE_BYTES, _LEAST_BUNDLE_TILES = 512 << 10, 12
# Without it, all slabs of one input would fall into the same sets of the cache and evict each other.
_STAGGER_BYTES = 83 * 64
_HeadShape = tuple[str, int, str, int]


class Step(NamedTuple):
    function: int
    job: ctypes.Structure
    # Whether it is too little work to be worth sharing among threads.
    light: bool
    # Held so that the scratch memory outlives the job that points into it.
    memory: object
    name: str = ""


class Launcher:
    """Its steps share scratch memory, so those of two operations must not run at the same time."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library, self.threads = library, threads
        self._memory = (ctypes.c_char * 0)()
        # The most scratch memory that its steps can have touched.
        self.scratch_bytes = self._outgrown_bytes = 0
        # Every graph needs these two. If they cannot be compiled, it is better known now than inside a batch.
        library.address("prepare", "products"), library.address("solo", "solo")

    def steps(self, operation: Operation) -> list[Step]:
        if isinstance(operation, Product):
            return self._product(operation)
        return self._attention(operation) if isinstance(operation, Attention) else self._rows(operation)

    def _product(self, product: Product) -> list[Step]:
        weights, inputs, ids, rows = product.matrices.weights, product.inputs, product.ids, product.matrices.rows
        job = ProductJob(row_by_row=bool(product.dot), rows=rows, columns=weights.ne[0])
        job.encode, job.multiply, job.slab_bytes = product.dot or self._arithmetic(weights.type_name)
        for name, value in zip(product.supplier._fields, product.supplier, strict=True):
            setattr(job, name, value)
        job.weights, job.weight_table = product.matrices.address, product.matrices.table
        job.row_stride, job.expert_stride, job.experts = weights.nb[1], weights.nb[2], weights.ne[2]
        job.inputs, job.out = inputs.data, product.out
        if ids:
            job.ids, job.ids_stride, job.slots, job.tokens = ids.data, ids.nb[1], ids.ne[0], ids.ne[1]
            job.input_slot_stride, job.input_token_stride = inputs.nb[1], inputs.nb[2]
        else:
            job.slots, job.tokens, job.input_token_stride = 1, inputs.ne[1], inputs.nb[1]
        if bias := product.matrices.bias:
            job.bias, job.bias_stride = product.matrices.bias_address, bias.nb[1]
        if gate := product.gate:
            job.gates, job.gate_table = gate.matrices.address, gate.matrices.table
            job.gate_bias = gate.matrices.bias_address
            job.activation, job.alpha, job.limit, job.up_shift = gate[1:]
        tile_rows, tokens = self.library.target.tile_rows, job.tokens
        second = 4 * tile_rows * jobs.BUNDLE_TOKENS
        if shares := product.shares:
            job.shares, job.shares_stride = shares.data, shares.nb[2]
            # In a large batch, tiles that share a task read each expert's inputs from the same core's cache.
            even = rows // (tile_rows * self.threads * _TASKS_PER_THREAD) if tokens > jobs.DECODE_TOKENS else 1
            job.task_tiles = max(1, even)
            second = 4 * tile_rows * tokens * job.task_tiles
        input_slots = inputs.ne[1] if ids else 1
        job.slab_stride = tokens * input_slots * job.slab_bytes + _STAGGER_BYTES
        slots, slabs = tokens * job.slots, 1 if product.dot else -(-job.columns // jobs.SLAB)
        cached = _BUNDLE_BYTES // (slabs * job.slab_bytes * self.library.target.tile_tokens)
        job.bundle_tokens = min(jobs.BUNDLE_TOKENS, max(_LEAST_BUNDLE_TILES, cached) * self.library.target.tile_tokens)
        self._reserve(
            job,
            expert_ends=8 * (job.experts + 1),
            bundles=ctypes.sizeof(jobs.Bundle) * slots,
            order=8 * slots,
            sources=8 * slots,
            sorted_shares=4 * slots,
            private=tile_rows * (jobs.PANEL_BYTES_PER_ROW + 4 * jobs.BUNDLE_TOKENS) + second,
            encoded=slabs * job.slab_stride,
            **{"origins": 8 * slots} if input_slots > 1 else {},
        )
        encoded = tokens * input_slots * job.columns
        # A single tile, such as a small router, is a single task.
        multiplied = encoded if rows <= tile_rows and not ids else math.inf
        sizes = {"prepare": encoded, "mix" if shares else "project": multiplied}
        return self._steps(job, {"route": 0, **sizes} if job.origins else sizes, "products")

    def _arithmetic(self, type_name: str) -> tuple[int, int, int]:
        quantised = type_name in jobs.QUANTISED_TYPES
        family = ("quantised" if quantised else "unquantised", type_name)
        slab_bytes = jobs.QUANTISED_SLAB_BYTES if quantised else jobs.FLOAT_SLAB_BYTES
        return self.library.address("encode", *family), self.library.address("multiply", *family), slab_bytes

    def solo(self, function: int, first_argument: int, second_argument: int, condition: int = 0) -> Step:
        """With the address of a 64-bit `condition`, the function is called only while that is not 0."""
        job = jobs.SoloJob(function, first_argument, second_argument, condition)
        return self._steps(job, {"solo": math.inf}, "solo")[0]

    def _rows(self, operation: Norm | Sort) -> list[Step]:
        inputs = operation.inputs
        job = RowsJob(inputs.data, inputs.ne[1], inputs.nb[1], inputs.nb[2], inputs.ne[1] * inputs.ne[2], inputs.ne[0])
        job.out = operation.out
        if isinstance(operation, Norm):
            job.weights, job.epsilon = operation.weights.data, operation.epsilon
            return self._steps(job, {"normalise": job.rows * job.columns}, "rows")
        self._reserve(job, private=8 * job.columns)
        return self._steps(job, {"sort": job.rows * job.columns**2 // 16}, "rows")

    def _attention(self, attention: Attention) -> list[Step]:
        queries, keys, values, mask = attention[:4]
        job = _job_on_keys(attention)
        job.out, job.scale, job.softcap = attention.out, attention.scale, attention.softcap
        job.queries, (_, job.tokens, job.heads, job.slices) = queries.data, queries.ne
        _, job.query_token_stride, job.query_head_stride, job.query_slice_stride = queries.nb
        job.values, job.value_stride, job.value_head_stride = values.data, values.nb[1], values.nb[2]
        job.mask, job.columns, job.mask_stride, job.mask_slice_stride = mask.data, mask.ne[0], mask.nb[1], mask.nb[3]
        job.sinks = attention.sinks.data if attention.sinks else 0
        job.cells = attention.cells.data if attention.cells else 0
        shape = (keys.type_name, keys.ne[0], values.type_name, values.ne[0])
        return self._prefill(job, shape) if job.tokens > jobs.DECODE_TOKENS else self._decode(job, shape)

    def indexing(self, attention: Attention) -> Step:
        """Only brings its index up to date, as a sparse attention's own steps also do."""
        keys, job = attention.keys, _job_on_keys(attention)
        return self._steps(job, {"index": 0}, "key_index", keys.type_name, keys.ne[0])[0]

    def _prefill(self, job: AttentionJob, shape: _HeadShape) -> list[Step]:
        _, key_size, _, value_size = shape
        tokens, target = job.tokens * job.slices, self.library.target
        even = tokens * job.heads // (self.threads * 2 * _TASKS_PER_THREAD)
        cached = _TASK_BYTES // (2 * key_size + 4 * value_size)
        job.task_queries = max(64, min(even, cached, jobs.PREFILL_QUERIES) // 64 * 64)
        private, summaries = jobs.prefill_memory(key_size, value_size).end, _summaries_bytes(job)
        if job.key_index:
            bands = -(-job.tokens * job.heads // job.kv_heads // (target.lanes * target.query_vectors))
            private = max(private, 12 * job.blocks + jobs.SCORED_QUERIES * (4 * job.blocks + 8 * key_size))
            self._reserve(job, private, summaries=summaries, worth=4 * job.blocks * job.slices * job.kv_heads * bands)
            job.gain = jobs.PROMPT_GAIN
            steps = self._index(job, shape) + self._steps(job, {"estimate": math.inf}, "selection", key_size)
        else:
            self._reserve(job, private, summaries=summaries)
            steps = self._steps(job, {"prepare": tokens * job.columns}, "prefill_attention", *shape)
        return steps + self._steps(job, {"attend": math.inf}, "prefill_attention", *shape)

    def _decode(self, job: AttentionJob, shape: _HeadShape) -> list[Step]:
        _, key_size, _, value_size = shape
        group, tokens, chunks = job.heads // job.kv_heads, job.tokens * job.slices, -(-job.columns // jobs.DECODE_CHUNK)
        tile_queries = min(group, 4) if group != 3 else 4
        job.padded_group = -(-group // tile_queries) * tile_queries
        rows, padding = job.kv_heads * job.padded_group, jobs.DECODE_ROW_PADDING
        # With all heads in one task the cache is read in memory order, but a short one must be split to be shared.
        # Heads that read the same rows are parted only where threads would otherwise idle.
        even = rows * tokens * chunks // self.threads
        most = max(tile_queries, min(even, job.padded_group), even // _TASKS_PER_THREAD)
        job.task_rows = max(n for n in range(tile_queries, min(rows, most) + 1, tile_queries) if rows % n == 0)
        private, steps = 4 * rows * (jobs.DECODE_CHUNK + padding), []
        memory = {
            "visible_counts": 8 * tokens,
            "scaled": 4 * tokens * rows * key_size,
            "visible": 4 * tokens * (job.columns + padding),
            "biases": 4 * tokens * (job.columns + padding),
            "partials": 4 * tokens * chunks * rows * (value_size + padding),
        }
        if job.key_index:
            self._reserve(
                job, max(private, self._sampling_bytes(job, key_size)), **memory, **self._notes(job, key_size)
            )
            job.gain, tile = jobs.DECODE_GAIN / math.sqrt(job.heads), math.gcd(group, jobs.SCORED_QUERIES)
            work = {"judge": (tokens - 1) * job.columns, "score": math.inf, "draw": math.inf}
            steps = self._index(job, shape) + self._steps(job, work, "sampling", key_size, tile)
        else:
            self._reserve(job, private, **memory)
        sizes = {"prepare": tokens * job.columns, "attend": math.inf, "merge": tokens * chunks * rows * value_size}
        return steps + self._steps(job, sizes, "decode_attention", *shape, tile_queries)

    def _index(self, job: AttentionJob, shape: _HeadShape) -> list[Step]:
        return self._steps(job, {"index": job.slices * job.tokens * job.columns}, "key_index", *shape[:2])

    def _sampling_bytes(self, job: AttentionJob, key_size: int) -> int:
        """For each thread: enough for any of its steps."""
        vectors = jobs.SCORED_QUERIES * (jobs.BLOCK_CELLS + key_size) + 3 * job.heads
        return 12 * job.blocks + 4 * self.library.target.lanes * vectors

    def _notes(self, job: AttentionJob, key_size: int) -> dict[str, int]:
        tokens, lanes = job.tokens * job.slices, self.library.target.lanes
        for_a_block = {
            "worth": 4,
            "notes": jobs.NOTE_BYTES * job.heads,
            "partial_sums": 8 * -(-job.heads // lanes),
            "key_biases": 4 * jobs.BLOCK_CELLS,
        }
        sizes = {name: size * tokens * job.blocks for name, size in for_a_block.items()}
        return sizes | {"summaries": _summaries_bytes(job), "factors": 8 * key_size * job.heads * tokens}

    def _steps(self, job: ctypes.Structure, sizes: dict[str, float], module: str, *arguments: object) -> list[Step]:
        """`sizes` has each step's name, and about how many values it handles."""
        address = self.library.address
        return [
            Step(address(name, module, *arguments), job, size <= LIGHT_VALUES, self._memory, name)
            for name, size in sizes.items()
        ]

    def _reserve(self, job: ctypes.Structure, private: int, **sizes: int) -> None:
        """Points the job's fields of these names at scratch memory. `private` is the size for each thread."""
        job.threads, job.private_stride = self.threads, _aligned(private)
        sizes = {"counters": self.threads * jobs.COUNTER_BYTES, "private": self.threads * job.private_stride, **sizes}
        needed = sum(map(_aligned, sizes.values()))
        if needed > len(self._memory):
            # Pages cost nothing until they are touched, so growing ahead is free.
            self._memory = (ctypes.c_char * (2 * needed)).from_buffer(untouched(2 * needed))
            self._outgrown_bytes = self.scratch_bytes
        self.scratch_bytes = max(self.scratch_bytes, self._outgrown_bytes + needed)
        address = ctypes.addressof(self._memory)
        for name, size in sizes.items():
            setattr(job, name, address)
            address += _aligned(size)


def _job_on_keys(attention: Attention) -> AttentionJob:
    keys, index = attention.keys, attention.key_index._asdict() if attention.key_index else {}
    return AttentionJob(keys=keys.data, key_stride=keys.nb[1], key_head_stride=keys.nb[2], kv_heads=keys.ne[2], **index)


def _summaries_bytes(job: AttentionJob) -> int:
    return 4 * job.slices * job.tokens * job.columns // jobs.PREFILL_KEYS


def _aligned(size: int) -> int:
    return (size + 127) & -128
