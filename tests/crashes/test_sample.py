"""A few points of the sweep. `python tests/crashes/sweep.py` runs them all, and replays any one."""

import os
import random

import pytest

from crashes.points import KINDS, points
from crashes.scenarios import SCENARIOS

SEED = int(os.environ.get("SEED", "0"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_node_keeps_its_promises_when_a_write_fails(name, kind):
    checks = list(points(name, kind, SEED).items())
    for number, check in random.Random(f"{name} {kind} {SEED}").sample(checks, bool(checks)):
        print(f"python tests/crashes/sweep.py {name}:{kind}:{number} --seed {SEED}")
        check()
