import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experts.kernels.jobs import BLOCK_CELLS, EXACT_BLOCKS, EXACT_PROMPT_TOKENS, INDEX_BYTES, RECENT_BLOCKS
from experts.kernels.operations import Attention, KeyIndex
from tests.experts.arrays import Array, launcher, run, stored

BLOCKS, KV_HEADS, GROUP, SIZE = 160, 2, 2, 64
CELLS = BLOCKS * BLOCK_CELLS


class Haystack:
    """One text among another's cells. All queries of a KV head look for one key, which lies at `needle`."""

    def __init__(self, seed, tokens, length=4000, type_name="F16"):
        rng = np.random.default_rng(seed)
        start, gap = rng.integers(0, 300, 2)
        cells = start + np.arange(length) + gap * (np.arange(length) > length // 3)
        self.needle = cells[rng.integers(200, length - 500)]
        self.own = cells
        wanted = rng.standard_normal((KV_HEADS, SIZE))
        keys = rng.normal(0, 0.1, (CELLS, KV_HEADS, SIZE))
        keys[self.needle] = wanted
        self.keys, self.key_values = stored(keys, type_name, (1, 0, 2))
        self.values, self.value_values = stored(rng.standard_normal(keys.shape), type_name, (1, 0, 2))
        noise = rng.normal(0, 0.1, (1, tokens, KV_HEADS * GROUP, SIZE))
        self.queries = (np.repeat(wanted, GROUP, axis=0) + noise).astype(np.float32)
        columns = np.arange(-(-length // 64) * 64)
        self.cells = np.where(columns < length, np.resize(cells, len(columns)), -1).astype(np.int32)[None]
        ages = length - tokens + np.arange(tokens)[:, None] - columns
        self.mask = np.where(ages >= 0, 0, -np.inf).astype(np.float16)[None]
        self.bounds = Array(np.zeros(INDEX_BYTES * SIZE * KV_HEADS * BLOCKS, np.uint8))
        self.written, self.measured = Array(np.arange(1, BLOCKS + 1)), Array(np.zeros(BLOCKS, np.int64))

    def computed(self, target, threads=1, sparse=True):
        out = Array(np.full(self.queries.shape, np.nan, np.float32))
        operands = Array(self.queries, axes=(0, 2, 1, 3)), self.keys, self.values, Array(self.mask[:, None], "F16")
        index = KeyIndex(BLOCKS, self.bounds.data, self.written.data, self.measured.data) if sparse else None
        cells = Array(self.cells)
        run(launcher(target, threads).steps(Attention(*operands, out.data, 1, 0, None, cells, index)), threads)
        return out.values

    def reads(self, target, block):
        """For each token: whether its result hangs on that block's values."""
        values = self.values.values.reshape(BLOCKS, -1)
        kept, values[block] = values[block].copy(), 60000
        after, values[block] = self.computed(target)[0], kept
        return (after != self.unspoilt).any(axis=(1, 2))

    def blocks_read(self, target):
        """By the first token, which is made less sure of the needle, so that every block has some weight."""
        self.queries *= 0.3
        self.unspoilt = self.computed(target)[0]
        return {block for block in np.unique(self.own // BLOCK_CELLS) if self.reads(target, block)[0]}


@pytest.mark.parametrize("type_name", ["F16", "Q8_0"])
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32), tokens=st.sampled_from([1, 5, 17, 70]), threads=st.integers(1, 3))
def test_the_key_that_matters_is_found(target, type_name, seed, tokens, threads):
    haystack = Haystack(seed, tokens, type_name=type_name)
    expected = np.repeat(haystack.value_values[haystack.needle], GROUP, axis=0)
    np.testing.assert_allclose(haystack.computed(target, threads)[0], [expected] * tokens, atol=0.01)


def test_a_token_reads_little_but_the_needle_the_first_the_last_written_and_broken_blocks(target):
    haystack = Haystack(1, 1)
    # As when a text goes on in cells that another has freed.
    haystack.written.values[:] = np.roll(haystack.written.values, 70)
    blocks, counts = np.unique(haystack.own // BLOCK_CELLS, return_counts=True)
    by_age = sorted(blocks[counts == BLOCK_CELLS], key=haystack.written.values.__getitem__)
    needed = {haystack.needle // BLOCK_CELLS, by_age[0], *by_age[-RECENT_BLOCKS:], *blocks[counts < BLOCK_CELLS]}
    read = haystack.blocks_read(target)
    # The last tile of the mask has up to two whole blocks, and any block has a small chance.
    assert needed <= read and len(read - needed) < 10


def test_a_prompt_leaves_most_tiles_out_but_for_its_last_tokens(target):
    haystack = Haystack(2, 64)
    read = haystack.blocks_read(target)
    assert haystack.needle // BLOCK_CELLS in read and len(read) < 30
    unread = min(set(haystack.own // BLOCK_CELLS) - read)
    assert haystack.reads(target, unread)[-EXACT_PROMPT_TOKENS:].all()


def test_the_keys_that_are_drawn_count_for_those_left_out(target):
    haystack = Haystack(5, 1)
    # The needle has about half of the attention, and the others share the rest evenly.
    haystack.queries *= 0.13
    haystack.values.values[:], haystack.values.values[haystack.needle] = 1, 0
    exact = haystack.computed(target, sparse=False)
    assert 0.1 < exact.mean() < 0.9
    assert 0 < abs(haystack.computed(target) - exact).max() < 0.05


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_short_text_is_attended_exactly(target, tokens):
    haystack = Haystack(3, tokens, EXACT_BLOCKS * BLOCK_CELLS)
    haystack.queries *= 0.05
    assert np.array_equal(haystack.computed(target), haystack.computed(target, sparse=False))


def test_the_result_depends_on_no_other_text_nor_on_the_batch(target):
    haystack = Haystack(4, 9)
    # So that many blocks are near the threshold.
    haystack.queries *= 0.4
    together = haystack.computed(target, 3)
    assert not np.array_equal(together, haystack.computed(target, sparse=False))
    others = np.setdiff1d(np.arange(CELLS), haystack.own)
    haystack.keys.values[others] = 9
    haystack.written.values[:] += BLOCKS
    haystack.queries, haystack.mask = haystack.queries[:, 3:4], haystack.mask[:, 3:4]
    assert np.array_equal(haystack.computed(target)[0, 0], together[0, 3])
