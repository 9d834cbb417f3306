"""The ways to fill a node's GPUs: the trunk and the context of as many layers as fit, and then experts. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from edgeserve.engine.gpu_records import BATCH_TOKENS, GpuPlan, GpuShare
from edgeserve.placement.costs.footprint import buffer_bytes, kv_bytes
from edgeserve.placement.costs.gpu_speed import empty_slot_bytes, fed_sizes
from edgeserve.placement.costs.layout import lay_out
from edgeserve.placement.costs.parts import lone_layer
from edgeserve.placement.costs.predict import SpeedModel
from edgeserve.placement.nodes import Gpu
from edgeserve.placement.records import Wishes

# Of a GPU's room for experts, for whole layers. The rest is its cache.
WHOLE_SHARES = (0, 0.5, 1)
# Up to 32 tokens, llama.cpp uses its cache.
STREAM_TOKENS = (33, 48, 64, 96, 128, 192, 256, 384, 512, 768, BATCH_TOKENS, 2 * BATCH_TOKENS)
# What ggml takes to align tensors, and to merge a cache's results with the CPU's.
SLACK_BYTES = 16 << 20
# A cache that is smaller than the experts of this many tokens gains nothing.
LEAST_CACHED_TOKENS = 2
# Some misses must be uploaded, or the cache would never change. A very small share is not worth the CPU's turns.
CPU_SHARE_STEP, LEAST_CPU_SHARE, MOST_CPU_SHARE = 0.05, 0.1, 0.9
# What a unified GPU holds cannot give way at once, so some spare RAM is left to the expert store, which can.
FIXED_RAM_SHARE = 0.85


class Filler:
    """For the layers that `model.shape` has on this node."""

    def __init__(self, model: SpeedModel, wishes: Wishes, context: int) -> None:
        self._model, self._shape, self._node = model, model.shape, model.node
        self._wishes, self._context = wishes, context
        self._gpus = {gpu.name: gpu for gpu in model.node.gpus}
        self._layers = [index for index, layer in enumerate(model.shape.by_layer) if layer.trunk_bytes]

    def plans(self, is_split: bool) -> Iterator[GpuPlan]:
        """Their `stream_tokens` say only whether they stream. Beside workers, one GPU has all layers here, or none."""
        fastest = sorted(self._gpus.values(), key=lambda gpu: (-gpu.rate.weight_bytes_per_s, gpu.name))
        teams: list[tuple[Gpu, ...]] = [(max(fastest, key=lambda gpu: gpu.memory_bytes),)]
        teams += [] if is_split else [tuple(fastest[count::-1]) for count in range(len(fastest))]
        # Streaming costs the same for any batch, so a larger one may be worth its memory.
        modes = [(BATCH_TOKENS, False), (BATCH_TOKENS, True), *[(2 * BATCH_TOKENS, True)] * (not is_split)]
        for team, (batch_tokens, streams) in product(dict.fromkeys(teams), modes):
            frame = self._frame(team, batch_tokens, streams)
            if frame.shares and not (is_split and len(frame.shares[0].layers) < len(self._layers)):
                for loaded in dict.fromkeys(self._with_whole_layers(frame, part) for part in WHOLE_SHARES):
                    yield from self._completed(loaded, streams)

    def variations(self, running: GpuPlan) -> Iterator[GpuPlan]:
        """Those that load like it."""
        for streams in (False, True):
            yield from self._completed(running, streams)

    def with_threshold(self, plan: GpuPlan) -> GpuPlan:
        """From the least batch that is faster streamed."""
        if plan.stream_tokens is None:
            return plan
        model = replace(self._model, gpu=plan)
        paying = (n for n in STREAM_TOKENS if model.products(n, True).seconds < model.products(n, False).seconds)
        return replace(plan, stream_tokens=min(next(paying, plan.batch_tokens), plan.batch_tokens))

    def _frame(self, team: Sequence[Gpu], batch_tokens: int, streams: bool) -> GpuPlan:
        """The last layers go to the last GPU. Each gets them in proportion to its room, and the CPU the first few."""
        shape, wishes = self._shape, replace(self._wishes, batch_tokens=batch_tokens)
        kv = {layer: kv_bytes(lone_layer(shape, layer, False), wishes, self._context) for layer in set(shape.by_layer)}
        left = [(index, shape.by_layer[index].trunk_bytes, kv[shape.by_layer[index]]) for index in self._layers]
        head = shape.trunk_bytes - shape.embedding_bytes - sum(trunk for _, trunk, _ in left)
        working, heads = self._working_bytes(batch_tokens, streams), [*[0] * (len(team) - 1), head]
        rooms = [gpu.memory_bytes - gpu.driver_bytes - working - head for gpu, head in zip(team, heads, strict=True)]
        fullness = sum(trunk + context for _, trunk, context in left) / max(1, sum(rooms))
        shares: list[GpuShare] = []
        for gpu, room, trunk in reversed(list(zip(team, rooms, heads, strict=True))):
            layers, context, taken = [], 0, 0
            while left and taken + sum(left[-1][1:]) <= room and (gpu is team[0] or taken < room * fullness):
                index, layer_trunk, layer_context = left.pop()
                layers.append(index)
                trunk, context, taken = (
                    trunk + layer_trunk,
                    context + layer_context,
                    taken + layer_trunk + layer_context,
                )
            if not layers:
                return GpuPlan()
            share = GpuShare(gpu.name, tuple(layers[::-1]), driver_bytes=gpu.driver_bytes, unified=gpu.unified)
            shares.insert(0, replace(share, trunk_bytes=trunk, context_bytes=context, working_bytes=working))
        return GpuPlan(tuple(shares), batch_tokens=batch_tokens, pinned=all(gpu.pins for gpu in team))

    def _working_bytes(self, batch_tokens: int, streams: bool) -> int:
        """A streamed layer's tensors arrive one at a time, and the largest has up to two thirds of its weights."""
        shape, wishes = self._shape, replace(self._wishes, batch_tokens=batch_tokens)
        staging = max(layer.expert_bytes or layer.trunk_bytes for layer in shape.by_layer) * 2 // 3 if streams else 0
        # CUDA attends to a quantised cache through a 16-bit copy of one layer's.
        widest = max((group.kv_values for layer in shape.by_layer for group in layer.attention), default=0)
        unpacked = 0 if wishes.kv_type == "f16" else 2 * widest * self._context
        return buffer_bytes(shape, wishes, self._context) + staging + unpacked + SLACK_BYTES

    def _with_whole_layers(self, frame: GpuPlan, part: float) -> GpuPlan:
        shares, spare_ram = [], self._spare_ram(frame)
        for share in frame.shares:
            room, whole, size = self._room(share), [], 0
            room = min(room, spare_ram) if share.unified else room
            for index in reversed(share.layers):
                if 0 < (layer_bytes := self._shape.by_layer[index].expert_bytes) <= room * part - size:
                    whole.append(index)
                    size += layer_bytes
            spare_ram -= size * share.unified
            shares.append(replace(share, expert_layers=tuple(whole[::-1]), expert_bytes=size))
        return replace(frame, shares=tuple(shares))

    def _spare_ram(self, frame: GpuPlan) -> int:
        if not any(share.unified for share in frame.shares):
            return 0
        floor = lay_out(self._shape, self._node, self._wishes, self._context, self._context, frame).least_bytes
        return int((self._node.cpu.memory_bytes - floor) * FIXED_RAM_SHARE)

    def _room(self, share: GpuShare) -> int:
        return self._gpus[share.name].memory_bytes - share.needed_bytes

    def _completed(self, loaded: GpuPlan, streams: bool) -> Iterator[GpuPlan]:
        """With no cache, and with the largest."""
        working = self._working_bytes(loaded.batch_tokens, streams)
        shares = tuple(replace(share, working_bytes=working, cache_bytes=0) for share in loaded.shares)
        if min(map(self._room, shares)) < 0:
            return
        yield (
            plan := replace(loaded, shares=shares, cpu_share=0.0, stream_tokens=STREAM_TOKENS[0] if streams else None)
        )
        if any(sizes := self._cache_sizes(shares)):
            cached = (replace(share, cache_bytes=size) for share, size in zip(shares, sizes, strict=True))
            yield (plan := replace(plan, shares=tuple(cached)))
            if cpu_share := self._cpu_share(plan):
                yield replace(plan, cpu_share=cpu_share)

    def _cache_sizes(self, shares: Sequence[GpuShare]) -> list[int]:
        """llama.cpp takes one size, and divides it by the layers of those GPUs that have experts in RAM."""
        shape, fed = self._shape, [sum(fed_sizes(self._shape, share)) for share in shares]
        # In unified memory it would only hold a second copy.
        if not any(fed) or any(share.unified for share in shares):
            return []
        weights = [
            bool(size) * (len(share.layers) + (share is shares[-1])) for share, size in zip(shares, fed, strict=True)
        ]
        takers = [(share, size, weight) for share, size, weight in zip(shares, fed, weights, strict=True) if weight]
        fitting = min(self._room(share) // weight for share, _, weight in takers)
        each = min(fitting, max((size + empty_slot_bytes(shape)) // weight for _, size, weight in takers))
        least = LEAST_CACHED_TOKENS * shape.experts_used / shape.experts
        is_useful = all(each * weight >= size * least + empty_slot_bytes(shape) for _, size, weight in takers)
        return [each * weight for weight in weights] if is_useful else []

    def _cpu_share(self, plan: GpuPlan) -> float:
        """At which the bus and the cores finish together."""
        uploads = [self._gpus[share.name].upload_bytes_per_s for share in plan.shares if share.cache_bytes]
        bus, cores = min(uploads) / self._node.corrections.upload, self._model.misses_per_s
        share = round(round(cores / (bus + cores) / CPU_SHARE_STEP) * CPU_SHARE_STEP, 2)
        return min(share, MOST_CPU_SHARE) if share >= LEAST_CPU_SHARE else 0.0
