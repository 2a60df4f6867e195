import random

import pytest

from format.samples import record
from pulsenet._format.blob import Blob
from pulsenet._format.holdings import PATCH, Part, holdings_of
from pulsenet._rules import planner
from pulsenet._rules.planner import Kind, Start, Supply

OWN_COPY, OWN_ANCHOR, SEED, REMOTE_ANCHOR, REMOTE_COPY = Kind
DENSE = 1_000_000


def history(patch_sizes):
    """Newest first. A size of None is a version without a patch."""
    patches = (size and Blob(bytes(32), size, 4 << 20) for size in patch_sizes)
    return [record(v, patch=patch, dense_bytes=DENSE) for v, patch in enumerate(patches, 1)][::-1]


def plan(records, lowest, supply, share=1):
    by_version = {each.version: each for each in records}
    return planner.plan(by_version.get, lowest, max(by_version), supply, share)


def has(copy=None, anchors=(), patches=()):
    return holdings_of([copy] if copy else [], anchors, patches)


TEN = history([None] + [100_000] * 9)
ALL = has(10, [1, 8], range(2, 11))
ROUTES = {
    "follows the head": (has(9), [ALL], [], (OWN_COPY, 9, 10)),
    "catches up by patches": (has(2), [ALL], [], (OWN_COPY, 2, 10)),
    "takes an anchor when far behind": (has(1), [ALL], [], (REMOTE_ANCHOR, 8, 10)),
    "counts its own patches as free": (has(1, [], [2]), [ALL], [], (OWN_COPY, 1, 10)),
    "joins from the newest anchor": (has(), [ALL], [], (REMOTE_ANCHOR, 8, 10)),
    "joins from a copy with no anchor left": (has(), [has(10)], [], (REMOTE_COPY, 10, 10)),
    "prefers a copy to an old anchor": (
        (has(), [has(10, [1], range(2, 11))], [], (REMOTE_COPY, 10, 10))
    ),
    "combines neighbours": (
        (has(), [has(None, [8]), has(patches=[9]), has(patches=[10])], [], (REMOTE_ANCHOR, 8, 10))
    ),
    "rebuilds alone": (has(None, [8], [9, 10]), [], [], (OWN_ANCHOR, 8, 10)),
    "prefers its copy to its anchor": (has(9, [9]), [ALL], [], (OWN_COPY, 9, 10)),
    "repairs from its anchor": (has(9, [8], [9]), [ALL], [(OWN_COPY, 9)], (OWN_ANCHOR, 8, 10)),
    "goes round a failed patch": (has(9), [ALL], [(PATCH, 10)], (REMOTE_COPY, 10, 10)),
    "goes as far as it can": (has(5), [has(patches=[6, 7, 9, 10])], [], (OWN_COPY, 5, 7)),
    "stays when the next patch is gone": (has(4), [has(patches=range(6, 11))], [], None),
    "never goes backwards": (has(), [has(4, [4])], [], None),
    "has nothing to start from": (has(), [has(patches=range(2, 11))], [], None),
}


@pytest.mark.parametrize("case", ROUTES)
def test_a_node_takes_the_cheapest_way_to_the_newest_version_in_reach(case):
    own, neighbours, failed, expected = ROUTES[case]
    failed = {Part(*item) if item[0] == PATCH else Start(*item) for item in failed}
    route = plan(TEN, 5, Supply(own, neighbours, failed=failed))
    assert (route and (*route.start, route.target.version)) == expected


def test_a_few_bad_segments_are_fetched_rather_than_a_whole_patch():
    supply = Supply(has(None, [9]), [ALL])
    assert plan(TEN, 10, supply, share=1).start.kind is OWN_ANCHOR
    assert plan(TEN, 10, supply, share=0.01).start.kind is REMOTE_COPY


@pytest.mark.parametrize("own", [has(9), has(9, [1], range(2, 10))], ids=["copy", "and anchor"])
def test_a_step_does_not_read_the_whole_history(own):
    read = set()
    planner.plan(lambda version: read.add(version) or TEN[-version], 10, 10, Supply(own, [ALL]))
    assert read <= {8, 9, 10}


def test_the_plan_is_as_good_as_a_search_of_every_route():
    draw = random.Random(0)

    def some(chance):
        return [version for version in range(1, 9) if draw.random() < chance]

    for _ in range(1000):
        records = history(draw.choices([None, 1000, 200_000, 700_000], [1, 4, 4, 1], k=8))[::-1]
        own, other = (holdings_of(some(0.1), some(0.1), some(chance)) for chance in (0.3, 0.7))
        starts = {
            OWN_COPY: (own.copies, 0),
            OWN_ANCHOR: (own.anchors, 0),
            REMOTE_ANCHOR: (other.anchors, 0.67 * DENSE),
            REMOTE_COPY: (other.copies, DENSE),
        }
        lowest, costs = draw.randint(1, 8), {}
        for kind, (versions, download) in starts.items():
            for start in versions:
                costs[kind, start, start] = cost = download
                for step in records[start:]:
                    is_held = own.has(Part(PATCH, step.version))
                    if not step.patch or not (is_held or other.has(Part(PATCH, step.version))):
                        break
                    cost += 0 if is_held else step.patch.stored_size
                    costs[kind, start, step.version] = cost

        route = plan(reversed(records), lowest, Supply(own, [other]))
        newest = max((target for _, _, target in costs), default=0)
        assert bool(route) == (newest >= lowest)
        if route:
            cheapest = min(cost for (_, _, target), cost in costs.items() if target == newest)
            assert costs[*route.start, newest] == cheapest
            versions = range(route.start.version + 1, newest + 1)
            assert list(route.steps) == [Part(PATCH, version) for version in versions]
