"""Run real nodes on loopback for thousands of versions, under faults, and print Markdown tables.

    python benchmarks/soak [--versions 2000] [--peers 3] [--seed 1] [--keep DIR]

The trainer and the peers are killed at random, and files in any node's working copies and store
are damaged. One more peer, the steady one, is never killed, and a visitor links to it at each step.
The exit status is 1 if a promise is broken, or a log has a traceback.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))  # For the checkpoints.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nodes import print_table
from pulsenet import PulsenetError
from soak.training import Soak
from soak.vitals import reconnects, startup_seconds, vitals

EARLY_VERSION = 200
MOST_GROWTH = 1.1
REST_SECONDS = 12  # Until idle threads have ended, and restarted peers have linked.


def measure(soak: Soak, versions: int) -> list[tuple[str, ...]]:
    columns = [("", "Resident memory", "Descriptors", "Threads", "Disk", "A peer's start-up")]
    resident = []
    for version in min(EARLY_VERSION, versions // 2), versions:
        soak.train_to(version)
        soak.converge()
        time.sleep(REST_SECONDS)
        used, startup = vitals(soak.steady), startup_seconds(soak.peers[0])
        resident.append(used.resident_bytes)
        columns.append(
            (
                f"Version {soak.version:,}",
                f"{used.resident_bytes / 1e6:.1f} MB ({resident[-1] / resident[0]:.1%})",
                str(used.descriptors),
                str(used.threads),
                f"{used.disk_bytes / 1e6:.1f} MB",
                f"{startup:.2f} s",
            )
        )
    if resident[-1] > MOST_GROWTH * resident[0]:
        soak.ledger.broken.append(f"The steady node's memory grew by over {MOST_GROWTH - 1:.0%}.")
    return list(zip(*columns, strict=True))


def totals(soak: Soak, seconds: float) -> list[tuple[str, ...]]:
    def listed(counts: Counter[str]) -> str:
        return ", ".join(f"{count} of {name}" for name, count in sorted(counts.items())) or "0"

    checked = sum((reader.checked for reader in soak.readers), Counter[int]())
    return [
        ("Figure", "Measured"),
        ("Versions", f"{soak.version:,}, in {seconds:.0f} s"),
        ("Kills", listed(soak.faults.kills)),
        ("Corruptions", listed(soak.faults.damages)),
        ("Reconnects to the steady node", f"{reconnects(soak.steady):,}"),
        ("Versions checked", f"{len(checked):,}, in {checked.total():,} reads"),
        ("Wrong", str(sum(reader.wrong for reader in soak.readers))),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--versions", type=int, default=2000)
    parser.add_argument("--peers", type=int, default=3, help="beside the steady one")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder, to keep the nodes' data and logs")
    arguments = parser.parse_args()
    if arguments.versions < 2 or arguments.peers < 1:
        parser.error("It takes at least two versions and one peer.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()), "soak")
        folder.mkdir(parents=True)
        soak, began = Soak(folder.resolve(), arguments.peers, arguments.seed, stack), time.time()
        broken = soak.ledger.broken
        try:
            print_table(measure(soak, arguments.versions))
            print()
        except (PulsenetError, TimeoutError) as error:
            broken.append(f"It stopped at version {soak.version}: {error!r}")
        print_table(totals(soak, time.time() - began))
        for host in soak.hosts:
            _, traceback, rest = host.log.read_text().partition("Traceback")
            if traceback:
                broken.append(f"The log of {host.name} has a {traceback}{rest[:3000]}")
    sys.exit("\n".join(broken) or None)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
