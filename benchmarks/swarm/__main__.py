"""Race real nodes against an HTTP star and libtorrent on shaped links, and print Markdown tables.

    python benchmarks/swarm [SCENARIO]... [--trace TRACE] [--peers N] [--mbit RATE]
    python benchmarks/swarm step --patch small --rivals      # pulsenet and the floor alone

It needs root, iproute2, nftables and the `bench` extra. Hosts are network namespaces of its own.
The floor is the measured time of one plain HTTP download over one link. "Busy cores" is the whole
machine's mean over the timed interval: near its number of cores, the links were not the limit.
"""

import argparse
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))  # For the rig.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nodes import print_table
from swarm import catching_up, joining, stepping
from swarm.bench import Options
from swarm.model import PATCHES
from system.namespaces.namespace import obstacle

SYNTHETIC = {
    "step": stepping.step,
    "lossy": stepping.lossy,
    "sites": stepping.sites,
    "priority": stepping.priority,
}
TRACED = {"join": joining.join, "stream": joining.stream, "catch-up": catching_up.catch_up}
SCENARIOS = SYNTHETIC | TRACED
RIVALS = ["http", "libtorrent"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; by default all")
    add("--trace", type=Path, help=f"from trace.py, for {', '.join(TRACED)}")
    add("--peers", type=int, help="in place of the scenario's own number; for sites, in each")
    add("--mbit", type=float, help="each link's rate, in place of the scenario's own")
    add("--patch", dest="patches", nargs="+", choices=PATCHES, default=list(PATCHES))
    add("--steps", type=int, default=3, help="the median one is reported")
    add("--rivals", nargs="*", choices=RIVALS, default=RIVALS)
    add("--congestion", default="cubic", help="TCP's algorithm; cubic is stock Linux's")
    add("--settle", type=float, default=15, help="seconds for nodes to find each other")
    add("--folder", type=Path, help="where the nodes keep their data")
    add("--logs", type=Path, help="a folder in which to keep the nodes' logs")
    arguments = vars(parser.parse_args())
    names, options = arguments.pop("scenarios") or list(SCENARIOS), Options(**arguments)
    for name in names:
        if name not in SCENARIOS:
            parser.error(f"There is no scenario {name!r}.")
        if name in TRACED and not options.trace:
            parser.error(f"{name} needs --trace.")
        if name != "catch-up" and (reason := obstacle()):
            raise SystemExit(reason)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in names:
        for caption, rows in SCENARIOS[name](options):
            print(f"**{name}**: {caption}\n")
            print_table(rows)
            print(flush=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
