"""For a model that does not fit: which of its quantisations would."""

from bisect import bisect_left
from collections.abc import Sequence

from edgeserve.errors import UserError
from edgeserve.models.outline import Build, Outline
from edgeserve.placement.nodes import Node
from edgeserve.placement.planner import DoesNotFit, make_plan
from edgeserve.placement.records import Wishes
from edgeserve.placement.shape.reading import shape_of
from edgeserve.sizes import describe_bytes


def advise(refusal: DoesNotFit, model: Outline, nodes: Sequence[Node], wishes: Wishes) -> str:
    """The refusal in other words, with the largest build that fits."""
    smaller = [build for build in model.builds() if build.size_bytes < model.header.whole_bytes]
    smaller.sort(key=lambda build: build.size_bytes, reverse=True)
    # Each look may download a header, so this takes as few as it can.
    while smaller:
        try:
            first = bisect_left(smaller, True, key=lambda build: _fits(build, nodes, wishes))
        except _Unreadable as unreadable:
            smaller.remove(unreadable.build)
            continue
        if first == len(smaller):
            return refusal.wording(remark="and no smaller quantisation fits either")
        build = smaller[first]
        size = describe_bytes(build.size_bytes)
        if build.offered:
            return refusal.wording(f"use the quantisation {build.name} ({size}), which fits")
        return refusal.wording(f"look for its {build.name} quantisation (about {size}), which should fit")
    return refusal.wording(remark="and no smaller quantisation of it is known")


class _Unreadable(Exception):
    def __init__(self, build: Build) -> None:
        self.build = build


def _fits(build: Build, nodes: Sequence[Node], wishes: Wishes) -> bool:
    try:
        make_plan(shape_of(build.read_header()), nodes, wishes)
    except DoesNotFit:
        return False
    except UserError:
        raise _Unreadable(build) from None
    return True
