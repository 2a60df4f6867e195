import random

import msgspec
import pytest

from library.format.samples import record
from pulsenet._format.blob import Blob
from pulsenet._format.holdings import MANIFEST, MERGED, PATCH, SEGMENTS, Part, Span, holdings_of
from pulsenet._store import planner
from pulsenet._store.planner import Kind, Start, Supply

OWN_COPY, OWN_ANCHOR, SEED, REMOTE_ANCHOR, REMOTE_COPY = Kind
DENSE = 1_000_000


def history(patch_sizes):
    """Newest first. A size of None is a version without a patch."""
    patches = (size and Blob(bytes(32), size, 4 << 20) for size in patch_sizes)
    return [
        record(v, patch=patch, dense_bytes=DENSE, anchor=True) for v, patch in enumerate(patches, 1)
    ][::-1]


def plan(records, lowest, supply, share=1):
    by_version = {each.version: each for each in records}
    return planner.plan(by_version.get, lowest, max(by_version), supply, share)


def has(copy=None, anchors=(), patches=(), merged=()):
    holdings = holdings_of([copy] if copy else [], anchors, patches)
    return msgspec.structs.replace(holdings, merged=tuple(Span(*each) for each in merged))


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


def offering(*spans):
    return [ALL, has(merged=spans)]


SHORTCUTS = {
    "a merged patch": (Supply(has(2), offering((2, 10, 300_000))), OWN_COPY, [2, 10]),
    "patches on both sides of one": (
        (Supply(has(2), offering((3, 9, 200_000))), OWN_COPY, [2, 3, 9, 10])
    ),
    "two in a row": (Supply(has(2), offering((2, 6, 9), (6, 10, 9))), OWN_COPY, [2, 6, 10]),
    "patches that are smaller": (Supply(has(8), offering((8, 10, 300_000))), OWN_COPY, [8, 9, 10]),
    "its own, for nothing": (Supply(has(8, merged=[(8, 10, DENSE)]), [ALL]), OWN_COPY, [8, 10]),
    "none from another base": (Supply(has(8), offering((7, 10, 9))), OWN_COPY, [8, 9, 10]),
    "none that leads backwards": (Supply(has(10), offering((10, 10, 0))), OWN_COPY, [10]),
    "none that failed": (
        Supply(has(8), offering((8, 10, 9)), failed={Part(MERGED, 10, 8)}),
        OWN_COPY,
        [8, 9, 10],
    ),
    "a seed": (Supply(has(), offering((1, 10, 300_000)), seed=1), SEED, [1, 10]),
    "no seed that costs more": (Supply(has(), [ALL], seed=1), REMOTE_ANCHOR, [8, 9, 10]),
    "a patch that is coming": (Supply(has(9), coming={Part(PATCH, 10)}), OWN_COPY, [9, 10]),
    "an anchor that is coming": (Supply(has(), coming={Part(SEGMENTS, 10)}), REMOTE_ANCHOR, [10]),
    "no mere manifest": (Supply(has(9), coming={Part(MANIFEST, 10)}), OWN_COPY, [9]),
}


@pytest.mark.parametrize("case", SHORTCUTS)
def test_merged_patches_seeds_and_unfinished_downloads_are_used_where_they_help(case):
    supply, kind, versions = SHORTCUTS[case]
    route = plan(TEN, 5, supply)
    assert route.start.kind is kind
    assert [route.start.version, *(step.version for step in route.steps)] == versions


def test_a_seed_alone_needs_no_record_of_its_version():
    recent, merged = TEN[:3], has(merged=[(1, 10, 300_000)])
    assert plan(recent, 1, Supply(has(), [merged], seed=1)).start == (SEED, 1)
    assert plan(recent, 1, Supply(has(anchors=[1]), [merged])) is None


def test_an_anchor_that_all_keep_is_preferred_to_a_newer_one_that_few_do():
    records = [msgspec.structs.replace(each, anchor=each.version == 8) for each in TEN]
    route = plan(records, 10, Supply(has(), [ALL, has(None, [9])]))
    assert route.start == (REMOTE_ANCHOR, 8)


def test_a_few_bad_segments_are_fetched_rather_than_a_whole_patch():
    supply = Supply(has(None, [9]), [ALL])
    assert plan(TEN, 10, supply, share=1).start.kind is OWN_ANCHOR
    assert plan(TEN, 10, supply, share=0.01).start.kind is REMOTE_COPY


@pytest.mark.parametrize("own", [has(9), has(9, [1], range(2, 10))], ids=["copy", "and anchor"])
def test_a_step_does_not_read_the_whole_history(own):
    read = set()
    planner.plan(lambda version: read.add(version) or TEN[-version], 10, 10, Supply(own, [ALL]))
    assert read <= {8, 9, 10}


def random_supply(draw):
    def some(chance):
        return [version for version in range(1, 9) if draw.random() < chance]

    def holdings(patch_chance):
        ends = (sorted(draw.sample(range(1, 9), 2)) for _ in some(0.15))
        merged = [(*each, draw.choice([500, 150_000, 900_000])) for each in ends]
        return has(draw.choice([None, *some(0.1)]), some(0.1), some(patch_chance), merged)

    own, other = holdings(0.3), holdings(0.5)
    coming = {Part(PATCH, v) for v in some(0.2)} | {Part(SEGMENTS, v) for v in some(0.05)}
    failed = {Part(PATCH, v) for v in some(0.05)} | {Start(k, v) for k in Kind for v in some(0.1)}
    failed |= {span.part for span in own.merged + other.merged if draw.random() < 0.1}
    return Supply(own, [other], coming, draw.choice([None, *some(0.1)]), failed)


def every_route(records, supply):
    """Each as its cost, start, steps and last version."""
    own, (other,) = supply.own, supply.neighbours
    steps = [
        (r.version - 1, Part(PATCH, r.version), r.patch.stored_size) for r in records if r.patch
    ]
    steps += [(span.base, span.part, span.size) for span in own.merged + other.merged]
    steps = [
        (base, part, 0 if own.has(part) else size)
        for base, part, size in steps
        if (own.has(part) or other.has(part) or part in supply.coming) and part not in supply.failed
    ]
    lost = [each.base for each in supply.failed if isinstance(each, Part)]
    steps = [step for step in steps if step[1].kind == PATCH or lost.count(step[0]) < 2]
    begun = [part.version for part in supply.coming if part.kind == SEGMENTS]
    routes = [
        (download, Start(kind, version), (), version)
        for kind, versions, download in (
            (OWN_COPY, own.copies, 0),
            (OWN_ANCHOR, own.anchors, 0),
            (SEED, filter(None, [supply.seed]), 0),
            (REMOTE_ANCHOR, [*other.anchors, *begun], planner.PACKED_SHARE * DENSE),
            (REMOTE_COPY, other.copies, DENSE),
        )
        for version in versions
        if Start(kind, version) not in supply.failed
    ]
    for cost, start, taken, end in routes:
        onward = ((part, size) for base, part, size in steps if base == end)
        routes += [(cost + size, start, (*taken, part), part.version) for part, size in onward]
    return routes


def test_the_plan_is_as_good_as_a_search_of_every_route():
    draw, used = random.Random(0), set()
    for _ in range(1000):
        records = history(draw.choices([None, 1000, 200_000, 700_000], [1, 4, 4, 1], k=8))
        supply, lowest = random_supply(draw), draw.randint(1, 8)
        route, routes = plan(records, lowest, supply), every_route(records, supply)
        newest = max((end for *_, end in routes), default=0)
        assert bool(route) == (newest >= lowest)
        if route:
            assert route.cost == min(cost for cost, *_, end in routes if end == newest)
            assert (route.cost, route.start, route.steps, route.target.version) in routes
            assert route.target.version == newest
            used |= {route.start.kind, *(step.kind for step in route.steps)}
    assert used == {*Kind, PATCH, MERGED}


@pytest.mark.parametrize(
    ("undoing", "coming", "missed", "aimed"),
    [
        ({}, [], None, None),
        ({}, [3], None, 3),
        ({}, [], 3, 2),
        ({"restores": 1}, [3], None, None),
        ({"restores": 1}, [3, 4], None, 4),
        ({"restores": 1}, [], 3, 4),
        ({"since": 4}, [], 3, 4),
    ],
)
def test_a_slow_link_settles_for_no_version_that_has_been_undone(undoing, coming, missed, aimed):
    dense = history([None] + [600_000] * 4)
    records = [msgspec.structs.replace(each, patch_bytes=600_000) for each in dense]
    records[1] = msgspec.structs.replace(records[1], **undoing)  # It is version 4.
    supply = Supply(has(1), [has(5, [2, 3, 4, 5])], {Part(SEGMENTS, v) for v in coming})
    assert planner.aim(records, 2, supply, missed) == aimed
