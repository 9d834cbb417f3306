import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experts.kernels.operations import Attention
from tests.experts.arrays import Array, launcher, run, stored

# Cache type, key size, value size, and the sizes of query group to try.
SHAPES = [
    ("F16", 64, 64, [2]),
    ("F16", 80, 80, [1]),
    ("Q8_0", 128, 128, [3, 4, 7, 8]),
    ("F16", 256, 256, [5, 16]),
    ("F16", 576, 512, [20]),
]
CELLS = 900


class Scene:
    """Sequences whose cells are scattered over one cache."""

    def __init__(self, seed, shape, tokens, slices, window, softcap, with_sinks):
        rng = np.random.default_rng(seed)
        type_name, key_size, value_size, groups = shape
        self.group, kv_heads = rng.choice(groups), rng.integers(1, 4)
        self.keys, self.key_values = stored(rng.standard_normal((CELLS, kv_heads, key_size)), type_name, (1, 0, 2))
        self.values, self.value_values = stored(
            rng.standard_normal((CELLS, kv_heads, value_size)), type_name, (1, 0, 2)
        )
        self.queries = rng.standard_normal((slices, tokens, kv_heads * self.group, key_size), np.float32)
        self.sinks = rng.normal(0, 3, kv_heads * self.group).astype(np.float32) if with_sinks else None
        self.scale, self.softcap = 3 / np.sqrt(key_size), softcap
        # A prompt is attended in 16-bit integers, whose rounding grows with the root of the head's size.
        self.tolerance = 1e-4 if tokens <= 16 else 2.5e-4 * np.sqrt(key_size)
        lengths = rng.integers(tokens, 700, slices)
        columns = np.arange(-(-lengths.max() // 64) * 64)
        self.cells = np.array([np.where(columns < n, rng.permutation(CELLS)[columns], -1) for n in lengths], np.int32)
        age = (lengths[:, None] - tokens + np.arange(tokens))[:, :, None] - columns
        bias = rng.choice([0, 0, 1]) * rng.standard_normal(age.shape)
        self.mask = np.where((age >= 0) & (age < window), bias, -np.inf).astype(np.float16)

    def expected(self):
        slices, tokens, heads, _ = self.queries.shape
        keys, values = (cache[self.cells].transpose(0, 2, 1, 3) for cache in (self.key_values, self.value_values))

        def times(rows, matrices):
            """The heads of a group share a matrix."""
            grouped = rows.reshape(slices, heads // self.group, self.group * tokens, -1)
            return (grouped @ matrices).reshape(slices, heads, tokens, -1)

        scores = times(self.queries.transpose(0, 2, 1, 3), keys.swapaxes(2, 3)) * self.scale
        scores = self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores
        weights = np.exp(scores + self.mask[:, None])
        totals = weights.sum(axis=3, keepdims=True) + (0 if self.sinks is None else np.exp(self.sinks)[:, None, None])
        return times(weights / np.maximum(totals, 1e-300), values).transpose(0, 2, 1, 3)

    def computed(self, target, threads):
        out = Array(np.full((*self.queries.shape[:3], self.values.ne[0]), np.nan, np.float32))
        operands = Array(self.queries, axes=(0, 2, 1, 3)), self.keys, self.values, Array(self.mask[:, None], "F16")
        sinks, cells = (None if values is None else Array(values) for values in (self.sinks, self.cells))
        run(
            launcher(target, threads).steps(Attention(*operands, out.data, self.scale, self.softcap, sinks, cells)),
            threads,
        )
        return out.values


def scenes(shape, tokens):
    windows, softcaps = st.sampled_from([1000, 130, 1, 0]), st.sampled_from([0.0, 4.0])
    return st.builds(
        Scene, st.integers(0, 2**32), st.just(shape), tokens, st.integers(1, 3), windows, softcaps, st.booleans()
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("tokens", [st.integers(1, 16), st.integers(17, 75)], ids=["decode", "prefill"])
@settings(max_examples=10)
@given(data=st.data(), threads=st.integers(1, 5))
def test_attention_matches_numpy(target, shape, tokens, data, threads):
    scene = data.draw(scenes(shape, tokens))
    np.testing.assert_allclose(scene.computed(target, threads), scene.expected(), rtol=0, atol=scene.tolerance)


@settings(max_examples=25)
@given(st.sampled_from(SHAPES[:3]).flatmap(lambda shape: scenes(shape, st.integers(2, 16))), st.integers(2, 5))
def test_a_token_in_a_small_batch_gets_the_very_bits_that_it_gets_alone(target, scene, threads):
    together = scene.computed(target, threads)
    # Alone, a sliding window's list starts at another cell.
    shift = int(np.argmax(scene.mask[-1, -1] > -np.inf))
    scene.queries, scene.mask = scene.queries[-1:, -1:], np.roll(scene.mask[-1:, -1:], -shift, axis=2)
    scene.cells = np.roll(scene.cells[-1:], -shift, axis=1)
    assert np.array_equal(scene.computed(target, 1)[0, 0], together[-1, -1])


@pytest.mark.parametrize("tokens", [3, 40])
def test_without_a_list_each_column_is_the_cell_of_that_index(target, tokens):
    scene = Scene(1, SHAPES[0], tokens, 1, 1000, 0.0, False)
    scene.cells = np.arange(scene.cells.size)[None]
    expected, scene.cells = scene.expected(), None
    np.testing.assert_allclose(scene.computed(target, 2), expected, rtol=0, atol=scene.tolerance)
