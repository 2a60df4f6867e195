"""Measure pulsenet's sizes and speeds beside peers and limits, and print Markdown tables.

    python benchmarks/speed [SECTION]... --traces DIR [--scale 0.1] [--plots DIR]

DIR holds traces from trace.py, each in a folder. One must be named 3e-6.
`link` needs root, iproute2 and nftables. Copies on tmpfs need 15 GB of memory.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))  # For the network rig.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nodes import print_table
from speed import cores, link, pages, sizes, streaming, whole_nodes
from speed.section import MAIN_TRACE, Options, Plot

SECTIONS = {
    "sizes": sizes.section,
    "cores": cores.section,
    "dense": cores.dense,
    "tiled": streaming.section,
    "pages": pages.section,
    "nodes": whole_nodes.section,
    "link": link.section,
    "large": whole_nodes.large,
}


def main() -> None:
    listing = "".join(f"\n  {name:9}{run.__doc__}" for name, run in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__ + listing, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="by default all")
    add("--traces", type=Path, required=True, metavar="DIR")
    add("--scale", type=float, default=1, help="shrinks the work, but for the 269 MB model")
    add("--steps", type=int, default=3, help="timed steps, of which the median counts")
    add("--places", nargs="+", choices=["tmpfs", "disk"], default=["tmpfs", "disk"])
    add("--largest", type=float, default=14, metavar="GB", help="for `large`, if the disk allows")
    add("--disk", type=Path, default=Path(tempfile.gettempdir()), help="a folder on a disk")
    add("--tmpfs", type=Path, default=Path("/dev/shm"), help="a folder in memory")
    add("--plots", type=Path, metavar="DIR", help="where to draw; by default nowhere")
    arguments = vars(parser.parse_args())
    names, plots = arguments.pop("sections") or list(SECTIONS), arguments.pop("plots")
    options = Options(**{k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()})
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"There is no section {unknown[0]!r}. Choose from {', '.join(SECTIONS)}.")
    if not 0 < options.scale <= 1 or min(options.steps, options.largest) <= 0:
        parser.error("Every number must be above 0, and --scale at most 1.")
    if missing := [path for path in (options.disk, options.tmpfs) if not path.is_dir()]:
        parser.error(f"{missing[0]} is not a folder. Name one with --disk or --tmpfs.")
    if plots and plots.is_file():
        parser.error(f"{plots} is a file. Name a folder with --plots.")
    if any(options.traces.glob("*.npz")):
        parser.error(f"{options.traces} is one trace. Give --traces the folder that holds it.")
    if not any(options.trace.glob("*.npz")):
        parser.error(
            f"{options.traces} has no trace named {MAIN_TRACE}. Record it: "
            f"python benchmarks/trace.py record {options.trace}"
        )

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in names:
        began = time.monotonic()
        for result in SECTIONS[name](options):
            if not isinstance(result, Plot):
                print(f"**{name}**: {result.caption}\n")
                if rows := result.rows:
                    print_table([tuple(rows[0]), *(tuple(row.values()) for row in rows)])
                print(flush=True)
            elif plots:
                plots.mkdir(parents=True, exist_ok=True)
                (plots / result.file).write_text(result.svg)
        print(f"{name} took {time.monotonic() - began:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
