from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgeserve.kv.cells import Cells
from edgeserve.kv.pages import PAGE_TOKENS, Chain
from edgeserve.kv.routes import Costs, Layout, Offer, find_route

MARKER = 0


@st.composite
def texts(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    return rng.integers(0, draw(st.sampled_from([3, 100, 10**5])), draw(st.integers(2, 1500))).tolist()


def chain_of(tokens, root=b"root"):
    return Chain(root, {MARKER}, tokens)


@given(texts(), st.data())
def test_pages_cover_a_text_and_are_named_by_all_before_their_end(tokens, data):
    chain, place = chain_of(tokens), data.draw(st.integers(0, len(tokens) - 1))
    assert all(first.end == second.start for first, second in pairwise(chain.pages))
    assert all(0 < page.end - page.start <= PAGE_TOKENS for page in (*chain.pages, chain.page_to(len(tokens))))
    edited = chain_of([*tokens[:place], tokens[place] + 1, *tokens[place + 1 :]])
    shared = set(chain.pages) & set(edited.pages)
    assert {page for page in chain.pages if page.end < place} <= shared and all(page.end <= place for page in shared)
    assert chain.common_length(edited) == place
    stranger = chain_of(tokens, b"other")
    assert not chain.common_length(stranger) and not set(chain.pages) & set(stranger.pages)


@given(texts(), st.data(), st.sampled_from(Layout))
def test_a_text_that_stopped_anywhere_is_taken_up_there(tokens, data, layout):
    earlier = chain_of(tokens[: data.draw(st.integers(1, len(tokens) - 1))])
    last = earlier.page_to(len(earlier))
    pages = [] if layout is Layout.SNAPSHOTS else [*earlier.pages, last]
    checkpoints = [last, *earlier.pages[-1:]] * (layout is not Layout.RANGES)
    stored = {page.name for page in (*pages, *(page.checkpoint for page in checkpoints))}
    costs = Costs(lambda name: 1e-6 if name in stored else None, lambda start, end: end - start)
    assert find_route(chain_of(tokens), layout, [], costs).reused_tokens == len(earlier)


def test_a_page_is_computed_again_where_that_is_sooner():
    chain = chain_of([1] * 1025)
    # Later tokens cost more, so the two later pages are worth reading from this slow disk.
    route = find_route(chain, Layout.RANGES, [], Costs(lambda _: 512 * 256, lambda a, b: (b - a) * (a + b) / 2))
    assert route.stored == chain.pages[2:]


def test_state_is_never_taken_from_the_middle_of_a_sequence():
    chain, nothing = chain_of([1] * 1025), Costs(lambda _: None, lambda start, end: end - start)
    offers = [Offer(0, 900, can_continue=False), Offer(1, 300, can_continue=True)]
    assert find_route(chain, Layout.RANGES, offers, nothing).taken == offers[0]
    assert find_route(chain, Layout.CHECKPOINTS, offers, nothing).taken == offers[1]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3), st.integers(0, 3), st.integers(0, 20)), max_size=40))
def test_shared_cells_are_counted_once(steps):
    cells, held = Cells(), [[] for _ in range(4)]
    for adds, slot, source, count in steps:
        if adds:
            cells.add(slot, count)
            held[slot] += [object() for _ in range(count)]
        else:
            cells.branch(source, slot, count)
            held[slot] = held[source][:count]
        assert cells.used == len(set().union(*held)) and cells.used_by([0, 1]) == len({*held[0], *held[1]})
