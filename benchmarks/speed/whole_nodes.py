"""A step through whole nodes, from `publish` to a verified peer."""

import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

from speed.limits import blake3_pass
from speed.models import (
    Model,
    Shapes,
    shapes_of_7b,
    start_like_the_paper,
)
from speed.pair import Step, on_loopback
from speed.section import Options, Results, Row, Table, size

COPIES_ON_DISK = 6.5  # The checkpoint, and two working copies and an anchor on each node.
SHARE_OF_FREE_SPACE = 0.8


class Run(NamedTuple):
    label: Row
    size: int
    step: Step
    hashing: float
    peaks: dict[str, int]


def section(options: Options) -> Results:
    """From publish to a verified peer at 269 MB and 3 GB, with memory and phases."""
    yield from _tables(both_sizes(options), _usual_method(options))


def large(options: Options) -> Results:
    """Whole nodes on disk at 14 GB, or at the largest size that fits."""
    wanted, free = 1e9 * options.largest * options.scale, shutil.disk_usage(options.disk).free
    fitting = min(wanted, SHARE_OF_FREE_SPACE * free / COPIES_ON_DISK)
    if fitting < wanted:
        yield Table(
            f"two nodes at {size(wanted)} and their checkpoint need "
            f"{size(COPIES_ON_DISK * wanted)} of disk, and {size(free)} is free. So they run at "
            f"{size(fitting)}, and only the codec runs at 14 GB, in `tiled`.",
            [],
        )
    run = _measure(shapes_of_7b(fitting), "disk", options._replace(steps=1), options.disk)
    yield from _tables([run], "in one step. The checkpoint is on disk")


def both_sizes(options: Options) -> list[Run]:
    return [run(place, options) for run in (real, at_3_gb) for place in options.places]


@cache
def real(place: str, options: Options) -> Run:
    return _measure(None, place, options)


@cache
def at_3_gb(place: str, options: Options) -> Run:
    return _measure(shapes_of_7b(3e9 * options.scale), place, options)


def _measure(
    shapes: Shapes | None, place: str, options: Options, saved_in: Path | None = None
) -> Run:
    model = Model(options.trace, start_like_the_paper(options.trace, 1 + options.steps), shapes)
    with on_loopback(model, place, options, saved_in) as pair:
        pair.publish()
        pair.step()  # From now on, each node has a retired copy to write over.
        steps = sorted((pair.step() for _ in range(options.steps)), key=lambda step: step.seconds)
        peaks = {name: node.peak_bytes() for name, node in pair.nodes.items()}
    label = {"Model": f"{size(model.size)}, {'tiled' if shapes else 'real'}", "Copies on": place}
    return Run(label, model.size, steps[len(steps) // 2], blake3_pass(model), peaks)


def _usual_method(options: Options) -> str:
    return f"the median of {options.steps} steps. The checkpoint is on tmpfs"


def _tables(runs: list[Run], method: str) -> Results:
    yield Table(
        f"from `publish` to a verified peer on loopback, {method}, and the stores are on disk. "
        "The steps are the trace's nearest to the paper's share of changes, and early ones have "
        "small patches. A pass is one core's BLAKE3 over the model. Memory is the peak since "
        "the start.",
        [
            label
            | {
                "Changed": f"{step.share_changed:.2%}",
                "`patch_bytes`": f"{step.patch_bytes:,}",
                "Received / that": f"{step.received / step.patch_bytes:.3f}",
                "Seconds": f"{step.seconds:.2f}",
                "A pass": f"{hashing:.3f}",
                "Passes": f"{step.seconds / hashing:.1f}",
                **{f"{name}'s memory": size(peak) for name, peak in peaks.items()},
            }
            for label, _, step, hashing, peaks in runs
        ],
    )
    phases = dict.fromkeys(phase for run in runs for phase in run.step.phases)
    yield Table(
        "the same steps by phase, in seconds. The writeback is a `sync` after the step.",
        [
            label
            | {phase: f"{step.phases.get(phase, 0):.2f}" for phase in phases}
            | {
                "CPU: trainer, peer": ", ".join(f"{spent:.2f}" for spent in step.cpu),
                "Writeback": f"{step.writeback:.2f}",
            }
            for label, _, step, *_ in runs
        ],
    )
