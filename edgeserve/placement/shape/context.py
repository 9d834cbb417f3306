"""What llama.cpp keeps of a context for a model: keys and values, and recurrent state.

Where a family has a saving that is not known here, the figures come out too large.
"""

from collections.abc import Iterable, Iterator, Set
from dataclasses import replace

from edgeserve.placement.shape.keys import Keys
from edgeserve.placement.shape.records import Attention

# Families whose files need not say which layers have the window: all but one in every so many.
WINDOW_PERIODS = {
    **dict.fromkeys(("gpt-oss", "gemma2"), 2),
    **dict.fromkeys(("afmoe", "cohere2", "exaone-moe", "llama4", "mellum", "olmo2"), 4),
    "gemma3n": 5,
    "gemma3": 6,
}
LLAMA4_WINDOW = 8192
RECURRENT_TENSORS = ("ssm_", "shortconv", "time_mix")
# Bytes for each pair of a batch's token and a context's, as seen in llama.cpp's compute buffers.
MASK_BYTES, INDEXER_BYTES, UNFUSED_BYTES_PER_HEAD = 2, 20, 10
COMPRESSING = ("deepseek4", "deepseek41")


def attention_of(keys: Keys, layer: int, names: Set[str]) -> tuple[Attention, ...]:
    """`names` are those of the layer's tensors, without its prefix."""
    heads = keys.count("attention.head_count", layer)
    kv_heads = keys.count("attention.head_count_kv", layer) if keys.get("attention.head_count_kv") else heads
    if not heads or not kv_heads or (_is_recurrent(names) and "attn_output.weight" not in names):
        return ()
    return summed(_caches(keys, layer, heads, kv_heads))


def summed(caches: Iterable[Attention]) -> tuple[Attention, ...]:
    groups: dict[int | None, list[Attention]] = {}
    for cache in caches:
        groups.setdefault(cache.window, []).append(cache)
    return tuple(
        replace(
            group[-1],
            kv_values=sum(cache.kv_values for cache in group),
            products=sum(cache.products for cache in group),
            score_bytes=max(cache.score_bytes for cache in group),
        )
        for group in groups.values()
    )


def state_bytes_of(keys: Keys, layer: int, names: Set[str]) -> int:
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    inner, state = keys.count("ssm.inner_size"), keys.count("ssm.state_size")
    history = (keys.count("ssm.conv_kernel") or 4) - 1
    if size := keys.count("wkv.head_size"):
        values = width * (size + 2)
    elif size := keys.count("shortconv.l_cache"):
        values = width * (size - 1)
    elif size := keys.count("kda.head_dim"):
        values = heads * size * (size + 3 * history)
    else:
        values = inner * state + history * (inner + 2 * keys.count("ssm.group_count") * state)
    # A compressing layer keeps keys and scores of the tokens that it has yet to merge.
    unmerged = max(16, ratio) if (ratio := _ratio(keys, layer)) else 0
    compressor = 2 * unmerged * (keys.count("attention.key_length") + keys.count("attention.indexer.key_length"))
    return 4 * (values * _is_recurrent(names) + compressor)


def _caches(keys: Keys, layer: int, heads: int, kv_heads: int) -> Iterator[Attention]:
    window = _window(keys, layer)
    key, value = (_head_size(keys, part, heads, window) for part in ("key", "value"))
    products, index = heads * (key + value), keys.count("attention.indexer.key_length")
    if keys.architecture in COMPRESSING:
        yield Attention(key, products, keys.count("attention.sliding_window"), MASK_BYTES, cache_per_request=True)
        if ratio := _ratio(keys, layer):
            yield Attention(-(-(key + index) // ratio), products // ratio, None, INDEXER_BYTES, cache_per_request=True)
        return
    # Latent attention reads its values out of the keys.
    values = kv_heads * (key if keys.count("attention.key_length_mla") else key + value)
    borrows = layer >= keys.layers - keys.count("attention.shared_kv_layers")
    # Without flash attention, every head's scores are written out.
    unfused = keys.architecture == "grok" or keys.count("attention.relative_length")
    yield Attention(
        0 if borrows else values, products, window, UNFUSED_BYTES_PER_HEAD * heads if unfused else MASK_BYTES
    )
    if index:
        # A pooling indexer keeps a gate and a pooled key beside each key.
        yield Attention(index * (3 if keys.count("attention.indexer.kpool") else 1), 0, None, INDEXER_BYTES)


def _ratio(keys: Keys, layer: int) -> int:
    """How many tokens share one entry of the layer's compressed cache. 0 where it has none."""
    return keys.count("attention.compress_ratios", layer) if keys.architecture in COMPRESSING else 0


def _is_recurrent(names: Set[str]) -> bool:
    return any(name.startswith(RECURRENT_TENSORS) for name in names)


def _head_size(keys: Keys, part: str, heads: int, window: int | None) -> int:
    in_window = keys.count(f"attention.{part}_length_swa") if window else 0
    return in_window or keys.count(f"attention.{part}_length") or keys.count("embedding_length") // heads


def _window(keys: Keys, layer: int) -> int | None:
    window, pattern = "attention.sliding_window", "attention.sliding_window_pattern"
    if isinstance(keys.get(pattern), tuple):
        slides = bool(keys.count(pattern, layer))
    else:
        period = WINDOW_PERIODS.get(keys.architecture)
        slides = period is not None and (layer + 1) % (keys.count(pattern) or period) != 0
    size = LLAMA4_WINDOW if keys.architecture == "llama4" and keys.get(window) != 0 else keys.count(window)
    return size if slides and size else None
