import random
from itertools import combinations, pairwise

import pytest

from pulsenet._format.wire import MOST_HOPS, Way
from pulsenet_daemon.mesh.routes import NEAR_SECONDS, Advert, choose_way, own_way

NEAR, FAR = NEAR_SECONDS / 2, NEAR_SECONDS * 10


class Graph:
    def __init__(self, ids, trainer, links):
        self.trainer, self.trips = trainer, {node: {} for node in ids}
        for (a, b), trip in links.items():
            self.trips[a][b] = self.trips[b][a] = trip
        self.positions = {node: (own_way(node, node == trainer), None) for node in ids}

    def remove(self, node):
        for other in self.trips.pop(node):
            del self.trips[other][node]
        del self.positions[node]

    def settle(self, draw):
        """Some choose at once, so each may act on a way that its neighbour is just leaving."""
        for _ in range(20 * MOST_HOPS):
            chosen = {node: self._choose(node) for node in self.trips if node != self.trainer}
            if chosen.items() <= self.positions.items():
                return
            self.positions |= {
                node: position for node, position in chosen.items() if draw.random() < 0.7
            }
        pytest.fail("The tree does not settle.")

    def path(self, node):
        path = [node]
        while parent := self.positions[path[-1]][1]:
            assert parent not in path
            path.append(parent)
        return path

    def reach(self, node, within):
        found = [node]
        for each in found:
            found += [n for n, trip in self.trips[each].items() if trip < within and n not in found]
        return set(found)

    def far_hops(self, root):
        hops, frontier, far = {}, {root}, 0
        while frontier:
            level = set().union(*(self.reach(node, NEAR_SECONDS) for node in frontier))
            hops |= dict.fromkeys(level, far)
            frontier, far = {n for node in level for n in self.trips[node]} - hops.keys(), far + 1
        return hops

    def _choose(self, node):
        adverts = [
            Advert(other, self.positions[other][0], trip)
            for other, trip in self.trips[node].items()
            if self.positions[other][1] != node
        ]
        return choose_way(node, adverts, self.positions[node][1])


def random_graph(draw):
    ids = [f"{number:02}" for number in draw.sample(range(100), draw.randint(2, 20))]
    sites = {node: draw.randrange(4) for node in ids}
    links = {}
    for a, b in combinations(ids, 2):
        chance, trip = (0.5, NEAR) if sites[a] == sites[b] else (0.12, FAR)
        if draw.random() < chance:
            links[a, b] = trip * draw.uniform(0.5, 1.5)
    return Graph(ids, ids[0], links)


def assert_spans(graph):
    for node, (way, _) in graph.positions.items():
        connected, path = graph.reach(node, within=1), graph.path(node)
        root = graph.trainer if graph.trainer in connected else min(connected)
        site = graph.reach(node, within=NEAR_SECONDS)
        (gateway,) = (each for each in site if graph.positions[each][1] not in site)
        far_hops = graph.far_hops(root)[node]
        assert path[-1] == root
        assert way == Way(root != graph.trainer, root, far_hops, gateway, len(path) - 1)


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_settles_into_a_tree_with_one_gateway_to_a_site_and_outlives_its_roots(seed):
    draw = random.Random(seed)
    graph = random_graph(draw)
    for _ in range(min(len(graph.positions), 3)):
        graph.settle(draw)
        assert_spans(graph)
        graph.remove(min(way for way, _ in graph.positions.values()).root)


def test_a_line_longer_than_the_limit_on_hops_settles_into_two_trees():
    ids = [f"{number:02}" for number in range(MOST_HOPS + 3)]
    graph = Graph(ids, ids[0], dict.fromkeys(pairwise(ids), FAR))
    graph.settle(random.Random(0))
    assert [graph.path(node)[-1] for node in ids[-3:]] == [ids[0], ids[-2], ids[-2]]


@pytest.mark.parametrize(("parent", "chosen"), [(None, "quick"), ("slow", "slow")])
def test_of_equal_ways_a_node_keeps_its_parent_or_else_takes_the_quickest(parent, chosen):
    way = Way(False, "trainer", 1, "other", 1)
    adverts = [Advert("slow", way, 2 * FAR), Advert("quick", way, FAR)]
    assert choose_way("own", adverts, parent)[1] == chosen


def test_a_node_never_follows_a_way_that_leads_back_to_itself():
    echo = Advert("other", Way(False, "own", 0, "own", 1), NEAR)
    assert choose_way("own", [echo], None) == (own_way("own", False), None)
