"""A few schedules, and that a seed replays. `run.py` runs many."""

import subprocess
import sys
from pathlib import Path

import pytest

from system.simulation.schedule import simulate


def run(first, schedules):
    options = f"--first={first}", f"--schedules={schedules}", "--verbose"
    command = sys.executable, Path(__file__).with_name("run.py"), *options
    return subprocess.run(command, capture_output=True, text=True, check=False)


def digests(result):
    return [line.split()[-1] for line in result.stdout.splitlines() if "digest" in line]


@pytest.fixture(scope="module")
def ten_schedules():
    return run(first=0, schedules=10)


def test_the_promises_hold_through_schedules_of_faults(ten_schedules):
    assert ten_schedules.returncode == 0, ten_schedules.stderr


def test_a_seed_replays_exactly_in_a_fresh_process(ten_schedules):
    assert len(set(digests(ten_schedules))) == 10
    assert digests(run(first=7, schedules=3)) == digests(ten_schedules)[7:]


def test_a_seed_replays_exactly_in_one_process():
    assert simulate(2) == simulate(2)
