"""A few points of the sweep. `sweep.py` runs them all, and replays any one."""

import os
import random

import pytest

from system.crashes.points import KINDS, points
from system.crashes.scenarios import SCENARIOS

SEED = int(os.environ.get("SEED", "0"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_node_keeps_its_promises_when_a_write_fails(name):
    chance = random.Random(f"{name} {SEED}")
    # A missing sync shows best in what a power loss leaves at the very end.
    sample = [("power", list(points(name, "power", SEED).items())[-1])]
    for kind in chance.sample(list(KINDS), 3):
        if checks := list(points(name, kind, SEED).items()):
            sample.append((kind, chance.choice(checks)))
    for kind, (number, check) in sample:
        print(f"python tests/system/crashes/sweep.py {name}:{kind}:{number} --seed {SEED}")
        check()
