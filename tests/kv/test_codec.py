"""The codec's parts, on arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeserve.kv import shelf
from edgeserve.kv.codec import integers
from edgeserve.kv.codec.rope import NO_ROPE, PROBED_POSITIONS, learn_rope


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.just(0) | st.integers(-9, 9) | st.integers(-integers.LARGEST, integers.LARGEST)))
def test_integers_come_back(numbers):
    assert integers.decode(integers.encode(np.array(numbers, np.int16)), len(numbers)).tolist() == numbers


@pytest.mark.parametrize("spread", [0.2, 0.3, 0.5, 1, 4])
def test_integers_take_little_more_than_their_entropy(spread):
    numbers = np.rint(np.random.default_rng(0).normal(0, spread, 100_000)).astype(np.int16)
    shares = np.unique(numbers, return_counts=True)[1] / len(numbers)
    coded = integers.encode(numbers)
    assert 8 * len(coded) / len(numbers) < -(shares * np.log2(shares)).sum() + 0.07
    assert np.array_equal(integers.decode(coded, len(numbers)), numbers)
    with pytest.raises(ValueError):
        integers.decode(coded, len(numbers) + 4)


@pytest.mark.parametrize(
    ("first", "second"),
    [(range(0, 64, 2), range(1, 64, 2)), (range(32), range(32, 64)), (range(16), range(16, 32))],
    ids=["neighbours", "halves", "partial"],
)
def test_a_rotation_is_learnt_from_lone_tokens(first, second):
    heads = np.random.default_rng(0).standard_normal((4, 2, 64))

    def keys_at(position):
        points = (heads[..., first] + 1j * heads[..., second]) * np.exp(
            1j * position * np.geomspace(1, 1e-5, len(first))
        )
        keys = heads.copy()
        keys[..., first], keys[..., second] = points.real, points.imag
        return keys.reshape(4, -1).astype(np.float16).astype(np.float32)

    rope = learn_rope({position: keys_at(position) for position in PROBED_POSITIONS})
    assert np.abs(rope.turned(keys_at(30_001), np.full(4, -30_001, np.int32)) - keys_at(0)).max() < 0.02
    means = rope.mean_of_pairs(np.arange(128, dtype=np.float32))
    assert means[first[1]] == means[second[1]] == (first[1] + second[1]) / 2
    assert learn_rope(dict.fromkeys(PROBED_POSITIONS, keys_at(0))) is NO_ROPE


def test_the_shelf_is_bounded_and_drops_what_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESERVE_HOME", str(tmp_path))
    monkeypatch.setattr(shelf, "_MOST_CODEBOOKS", 2)
    books = shelf.Shelf()
    books.add(b"one")
    digest = shelf.digest_of(b"one")
    assert books.read(digest) == b"one"
    books.path(digest).write_bytes(b"two")
    assert books.read(digest) is None and not books.path(digest).exists()
    for data in (b"a", b"b", b"c"):
        books.add(data)
    assert len(list(tmp_path.glob("codebooks/*"))) == 2
