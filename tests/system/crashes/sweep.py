"""Fail a node at every write of every scenario. A point is named SCENARIO:KIND:NUMBER."""

import argparse
import logging
import os
import sys
from fnmatch import fnmatch
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from system.crashes.points import KINDS, points, recording
from system.crashes.scenarios import SCENARIOS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="*", help="such as 'peer-*' or '*:power'")
    parser.add_argument("--seed", type=int, default=0, help="for torn writes and mixed losses")
    arguments = parser.parse_args()
    names, kinds, number = [*arguments.only.split(":"), "", ""][:3]
    if number:
        logging.basicConfig(level=logging.INFO)
        return points(names, kinds, arguments.seed)[int(number)]()

    logging.disable()
    kinds = [kind for kind in KINDS if fnmatch(kind, kinds or "*")]
    failures = 0
    for name in (name for name in SCENARIOS if fnmatch(name, names)):
        counts = []
        for kind in kinds:
            checks = points(name, kind, arguments.seed)
            counts.append(f"{len(checks)} {kind}")
            failures += sum(fails(name, kind, *each, arguments.seed) for each in checks.items())
        print(f"{name}: {', '.join(counts)}", flush=True)
    print(f"{failures} failed.")
    return bool(failures)


def fails(name, kind, number, check, seed):
    try:
        check()
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        where = recording(name).moments[number].upcoming or "the end"
        print(
            f"FAILED {name}:{kind}:{number} --seed {seed}  # Before {where}: {error!r}", flush=True
        )
        return True
    return False


if __name__ == "__main__":
    if "PYTHONHASHSEED" not in os.environ:  # The order of sets decides the order of some writes.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
