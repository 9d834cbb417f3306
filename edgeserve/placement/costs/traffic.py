"""What crosses the link between an engine and a worker. The figures are counts of what ggml RPC sends."""

from dataclasses import dataclass

from edgeserve.engine.records import BATCH_TOKENS
from edgeserve.placement.costs.footprint import CELL_STEP, KV_VALUE_BYTES
from edgeserve.placement.costs.predict import Pace, Time
from edgeserve.placement.nodes import Link
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.records import Shape
from edgeserve.placement.split import Span

# What each round trip costs beside the link's own: two relays, and threads that wake at both ends.
RELAY_SECONDS = 0.4e-3
# For each visit of a batch to a worker.
COMMAND_BYTES = 2000
# For each layer, whenever the shape of a batch changes.
GRAPH_BYTES, EXPERTS_GRAPH_BYTES = 22_000, 9000
# A token's mask and cells, for each position of the context when decoding. In a prompt only its edges are sent.
POSITION_BYTES, EDGE_BYTES = 6, 600


@dataclass(frozen=True)
class Traffic:
    round_trips: float
    size_bytes: float

    def seconds(self, link: Link) -> float:
        return self.round_trips * (link.round_trip_s + RELAY_SECONDS) + self.size_bytes / link.bytes_per_s


def link_pace(link: Link, decode: Traffic, prompt: Traffic) -> Pace:
    """Nothing computes while data is on its way."""
    return Pace(Time({"network": decode.seconds(link)}), Time({"network": prompt.seconds(link)}))


def traffic(shape: Shape, wishes: Wishes, span: Span, used: int) -> tuple[Traffic, Traffic]:
    """For a token that is decoded after `used` tokens, and for one of a prompt of as many."""
    layers, batches = shape.by_layer[span.start : span.stop], -(-used // BATCH_TOKENS) / used
    if span.experts_only:
        visits = sum(bool(layer.expert_bytes) for layer in layers)
        both_ways = 2 * shape.stream_bytes + 4 * (shape.experts + shape.experts_used)
        return (
            Traffic(visits, visits * (both_ways + COMMAND_BYTES)),
            Traffic(visits * batches, visits * (both_ways + (COMMAND_BYTES + EXPERTS_GRAPH_BYTES) * batches)),
        )
    masks = sum(POSITION_BYTES * min(used, group.window or used) for group in shape.attention)
    # Of what the last layer makes of a prompt, only the last token's is needed.
    streams = shape.stream_bytes * (1 if span.stop == shape.layers else 2)
    # To be saved, the keys and the values of a prompt come back a page at a time.
    caches = [cache for layer in layers for cache in layer.attention] if wishes.cache_bytes else []
    saved = sum(cache.kv_values for cache in caches) * KV_VALUE_BYTES[wishes.kv_type]
    graphs = (COMMAND_BYTES + GRAPH_BYTES * len(layers)) * batches
    return (
        Traffic(1, 2 * shape.stream_bytes + masks + COMMAND_BYTES),
        Traffic(batches + 2 * len(caches) / CELL_STEP, streams + EDGE_BYTES * len(shape.attention) + graphs + saved),
    )
