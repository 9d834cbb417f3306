import re
from collections import Counter

import pytest

from edgeserve.errors import UserError
from edgeserve.models.verify import corpus
from edgeserve.models.verify.haystacks import Wanted, lay_out
from edgeserve.models.verify.needles import DEPTHS


def haystacks(wanted, *texts):
    """The facts' tokens are bytes, and the texts' are larger numbers."""
    return lay_out([list(text) for text in texts], wanted, [0], lambda text: list(text.encode()))


def test_each_answer_stands_once_at_its_depth_and_counts_only_if_all_of_it_is_guessed():
    (haystack,) = haystacks(Wanted(50_000, 100, 10**6), b"." * 60_000)
    text = bytes(haystack.tokens)
    assert haystack.scored == range(50_000, 50_100)
    assert Counter(depth for depth, _ in haystack.answers) == dict.fromkeys(DEPTHS, 4)
    for depth, places in haystack.answers:
        stated, asked = re.finditer(text[: places.stop].rpartition(b"\n")[2], text)
        assert abs(stated.start() / 50_000 - depth) < 0.1 and asked.start() > 50_100
    guesses = haystack.tokens[50_000:]
    first, second, third = (places for _, places in haystack.answers[:3])
    for place in (first[0], second[-1], third[0] - 1, third[-1] + 1):
        guesses[place - 50_000] = 1
    assert [is_found for _, is_found in haystack.found(guesses)] == [False] * 2 + [True] * 18


def test_texts_are_read_in_turn_and_once_and_the_scored_tokens_go_on_with_them():
    laid_out = haystacks(Wanted(768, 1100, 2048), range(1000, 2000), range(5000, 9000))
    assert [len(one.scored) for one in laid_out] == [256] * 4 + [76]
    read = [[token for token in one.tokens[: one.scored.stop] if token > 255] for one in laid_out]
    assert read[0][0] == 1000 and read[1][0] == 5000 and read[2][0] == read[1][-1] + 1
    assert all(tokens == list(range(tokens[0], tokens[-1] + 1)) for tokens in read)
    assert len(haystacks(Wanted(768, 1100, 2048), range(1000, 2000))) == 1
    with pytest.raises(UserError, match="only 500 tokens"):
        haystacks(Wanted(768, 1100, 2048), range(1000, 1500))


def test_the_context_gives_way_within_the_models_limit():
    (haystack,) = haystacks(Wanted(8192, 500, 8192), b"." * 9000)
    assert len(haystack.tokens) == 8192 and len(haystack.scored) == 500


def test_the_long_texts_do_not_repeat_themselves():
    for text in corpus.long_texts():
        words = text.split()
        runs = [tuple(words[start : start + 24]) for start in range(len(words) - 24)]
        assert len(text) > 200_000 and len(set(runs)) > 0.95 * len(runs)
