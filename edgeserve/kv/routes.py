"""Decides what a request takes from sequences in the engine and from stored pages. The rest is computed. Pure."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from edgeserve.kv.pages import Chain, Page


class Layout(Enum):
    # Any range of tokens has KV of its own.
    RANGES = auto()
    # So do some layers. Recurrent or sliding-window state exists only as of the last token.
    CHECKPOINTS = auto()
    # A sequence can be saved only whole. Its checkpoints hold everything.
    SNAPSHOTS = auto()


class Offer(NamedTuple):
    """A sequence in the engine whose first `tokens` are the request's."""

    slot: int
    tokens: int
    # Whether those are all that it has, and nobody is using it. Then its state can be carried on.
    can_continue: bool


class Route(NamedTuple):
    taken: Offer | None = None
    # In order. With the layout RANGES there may be gaps between them; with the others, the last is a checkpoint.
    stored: Sequence[Page] = ()
    reused_tokens: int = 0
    # How far the text is known at all. If that is further, texts part there, and it deserves a checkpoint.
    known_tokens: int = 0


class Costs(NamedTuple):
    # Of a page by its name; None if it is not stored.
    restore_seconds: Callable[[bytes], float | None]
    # Of the tokens from one position to another.
    compute_seconds: Callable[[int, int], float]


def find_route(chain: Chain, layout: Layout, offers: Sequence[Offer], costs: Costs) -> Route:
    # The last token is always computed, for its logits.
    usable = len(chain) - 1
    offers = [Offer(slot, min(tokens, usable), whole and tokens <= usable) for slot, tokens, whole in offers if tokens]
    best = max(offers, key=lambda offer: (offer.tokens, offer.can_continue), default=None)
    if layout is Layout.RANGES:
        return _over_ranges(chain, best, usable, costs)
    continued = max((offer for offer in offers if offer.can_continue), key=lambda offer: offer.tokens, default=None)
    route = Route(continued, (), continued.tokens if continued else 0)
    return _to_a_checkpoint(chain, layout, route, best, costs)


def _over_ranges(chain: Chain, taken: Offer | None, usable: int, costs: Costs) -> Route:
    live = taken.tokens if taken else 0
    stored = [page for page in chain.pages[chain.pages_within(live) :] if costs.restore_seconds(page.name) is not None]
    last = chain.pages_within(stored[-1].end if stored else live)
    stored += [page for page in chain.beginnings(last) if costs.restore_seconds(page.name) is not None][:1]
    worthwhile, reused = [], live
    for page in stored:
        start, end = max(page.start, live), min(page.end, usable)
        if start < end and (costs.restore_seconds(page.name) or 0) < costs.compute_seconds(start, end):
            worthwhile.append(page)
            reused += end - start
    return Route(taken, worthwhile, reused, reused)


def _to_a_checkpoint(chain: Chain, layout: Layout, route: Route, offer: Offer | None, costs: Costs) -> Route:
    """The route that saves the most time over this one."""
    paged, known = layout is Layout.CHECKPOINTS, offer.tokens if offer else 0
    live = known if paged else len(chain)

    def seconds(page: Page) -> float | None:
        return 0.0 if page.end <= live else costs.restore_seconds(page.name)

    reachable = next((index for index, page in enumerate(chain.pages) if seconds(page) is None), len(chain.pages))
    lead, lead_seconds = chain.pages[:reachable], [0.0]
    for page in lead:
        lead_seconds.append(lead_seconds[-1] + (seconds(page) or 0))
    # The pages inside which an earlier text may have stopped.
    stops = {reachable}
    if paged:
        known = max(known, lead[-1].end if lead else 0)
    else:
        kept = [page.end for page in lead if costs.restore_seconds(page.checkpoint.name) is not None]
        stops.add(chain.pages_within(max(kept, default=0)))
    start, most_saved = route.reused_tokens, 0.0
    for index, page in [*enumerate(lead), *((stop, page) for stop in stops for page in chain.beginnings(stop))]:
        own, state = seconds(page), costs.restore_seconds(page.checkpoint.name)
        if own is None or state is None or not start < page.end < len(chain):
            continue
        if (saved := costs.compute_seconds(start, page.end) - lead_seconds[index] - own - state) > most_saved:
            pages = [part for part in (*lead[:index], page) if part.end > live]
            taken = Offer(offer.slot, min(live, page.end), False) if offer and paged else None
            last = page.checkpoint if paged else page.checkpoint._replace(start=0)
            route, most_saved = Route(taken, [*pages, last], page.end), saved
    return route._replace(known_tokens=known)
