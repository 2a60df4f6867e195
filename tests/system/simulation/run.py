"""Run many schedules. With --first SEED --schedules 1 --verbose, tell the story of one."""

import argparse
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[2])

from system.simulation.schedule import simulate  # noqa: E402

PROGRESS_EVERY = 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--verbose", action="store_true", help="show events, logs and digests")
    options = parser.parse_args()

    seeds = range(options.first, options.first + options.schedules)
    began, events, failed = time.perf_counter(), Counter(), []
    with ExitStack() as stack:
        each = map
        if options.jobs > 1 and not options.verbose:  # Two stories would be mixed.
            pool = ProcessPoolExecutor(options.jobs)
            stack.callback(pool.shutdown, cancel_futures=True)
            each = pool.map
        for done, outcome in enumerate(each(partial(simulate, verbose=options.verbose), seeds), 1):
            events += outcome.events
            if options.verbose:
                print(f"Seed {outcome.seed} has the digest {outcome.digest}")
            if outcome.failure:
                failed.append(outcome.seed)
                print(f"Seed {outcome.seed} fails {outcome.failure}", flush=True)
            if done % PROGRESS_EVERY == 0 or done == len(seeds):
                seconds = time.perf_counter() - began
                print(f"{done:,} schedules, {len(failed)} failed, {seconds:.0f} s", flush=True)
    for name, count in sorted(events.items()):
        print(f"{count:9,}  {name}")
    return f"Failing seeds: {' '.join(map(str, failed))}" if failed else 0


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # It orders the node's sets of names.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
