"""The paper's experiment: the share of time spent computing, against the link's bandwidth."""

from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from trace import WEIGHTS_FILE
from typing import NamedTuple

import numpy as np

from baselines import paper_bytes
from line_plots import Axis, Panel, figure
from pulsenet._os.pool import WORKERS
from speed import streaming, whole_nodes
from speed.models import PAPER_BYTES, Model, cut, recorded
from speed.section import Options, Plot, Results, Row, Table, scratch, size
from speed.utilisation import COMPUTE_SECONDS, FRAMING, Sync, share_computing
from swarm import star
from swarm.fleet import Fleet
from system.namespaces.namespace import obstacle
from system.namespaces.network import Network

OURS, PAPER, FULL = "pulsenet", "The paper's codec", "Full sync"
RATES = 0.02e9, 0.05e9, 0.1e9, 0.2e9, 1e9, 10e9, 20e9  # At 7B, in bits a second.
PAPERS_PATCH_BYTES = 108e6
LONGEST_SECONDS = 13
UNSHAPED_STEPS = 3


class Point(NamedTuple):
    method: str
    rate: float  # At 7B.
    scaled_rate: float
    sync: Sync
    seconds: float


def section(options: Options) -> Results:
    """The paper's experiment over a shaped link, and its projection to 7B and 70B."""
    points = [] if (reason := obstacle()) else list(_measure(options))
    yield Table(
        f"nothing is measured on a link. {reason}"
        if reason
        else "one of the real trace's last steps at each rate, between two namespaces, with "
        "no added delay. The link is the 7B one, scaled by the models' sizes. pulsenet is timed "
        "from `publish` until the trainer hears that the peer has verified it. The others are an "
        "HTTP download of their bytes, with no time for coding. The model is `seconds = CPU + 8 * "
        f"{FRAMING:.3f} * bytes / rate`, where CPU is pulsenet's median step on the unshaped link. "
        f"The share is `{COMPUTE_SECONDS} / ({COMPUTE_SECONDS} + seconds)`: nothing computes. "
        "Two things make pulsenet's share higher than at 7B: its CPU time is the small model's, "
        "and these steps may change fewer weights than the paper's. The projection has neither.",
        [_measured_row(point) for point in sorted(points)],
    )
    at_7b = _at_7b(options)
    projections = {"7B": at_7b, "70B": {name: sync.times(10) for name, sync in at_7b.items()}}
    yield Table(
        f"projected by that model, with {COMPUTE_SECONDS} s of compute at both sizes, and none "
        "during a sync. The paper's bytes are its own figure, and ours are those of `tiled`. CPU "
        f"is the median step of the largest model in `nodes` on {options.places[0]}, in proportion "
        "to the size.",
        [
            _projected_row(model, name, sync)
            for model, syncs in projections.items()
            for name, sync in syncs.items()
        ],
    )
    yield Plot("link.svg", _plot(points, projections))


def _measure(options: Options) -> Iterator[Point]:
    steps = 1 + UNSHAPED_STEPS + len(RATES)
    model = Model(options.trace, len(recorded(options.trace, steps)) - steps)
    with (
        scratch(options.tmpfs) as saved,
        scratch(getattr(options, options.places[0])) as folder,
        Network() as network,
        ExitStack() as cleanup,
    ):
        trainer, peer = network.host(), network.host()
        fleet = Fleet(trainer, folder, folder, cleanup)
        fleet.join([peer])

        def step() -> tuple[float, int]:
            model.advance()
            model.save(saved / WEIGHTS_FILE)
            reading, patch_bytes = fleet.step(saved)
            return reading.seconds, patch_bytes

        model.save(saved / WEIGHTS_FILE)
        fleet.first_version(saved)
        step()  # From now on, each node has a retired copy to write over.
        cpu_seconds = median(step()[0] for _ in range(UNSHAPED_STEPS))
        for rate in RATES:
            scaled, old = rate * model.size / PAPER_BYTES, model.tile.copy()
            peer.link.shape(up=scaled, down=scaled)
            seconds, patch_bytes = step()
            yield Point(OURS, rate, scaled, Sync(patch_bytes, cpu_seconds), seconds)
            paper = paper_bytes(cut(old, model.shapes), cut(model.tile, model.shapes))
            for method, sent in (PAPER, paper), (FULL, model.size):
                if Sync(sent).seconds(scaled) < LONGEST_SECONDS:
                    seconds = star.download(trainer, [peer], sent).seconds
                    yield Point(method, rate, scaled, Sync(sent), seconds)


def _at_7b(options: Options) -> dict[str, Sync]:
    streamed = streaming.stream(PAPER_BYTES * options.scale, options)
    nodes = whole_nodes.at_3_gb(options.places[0], options)
    patch_bytes = streamed.patch_bytes * PAPER_BYTES / streamed.size
    cpu_seconds = nodes.step.seconds * PAPER_BYTES / nodes.size
    return {
        FULL: Sync(PAPER_BYTES),
        PAPER: Sync(PAPERS_PATCH_BYTES),
        OURS: Sync(patch_bytes),
        f"{OURS}, with CPU time on {WORKERS} cores": Sync(patch_bytes, cpu_seconds),
    }


def _measured_row(point: Point) -> Row:
    modelled = point.sync.seconds(point.scaled_rate)
    return {
        "Method": point.method,
        "Gbit/s at 7B": f"{point.rate / 1e9:g}",
        "Mbit/s here": f"{point.scaled_rate / 1e6:.3g}",
        "Bytes": f"{point.sync.size:,}",
        "Seconds": f"{point.seconds:.2f}",
        "The model's": f"{modelled:.2f}",
        "Computing": f"{share_computing(point.seconds):.1%}",
        "The model's share": f"{share_computing(modelled):.1%}",
    }


def _projected_row(model: str, name: str, sync: Sync) -> Row:
    rate, best = sync.rate_for(0.9), share_computing(sync.cpu_seconds)
    return {
        "Model": model,
        "Method": name,
        "A step": size(sync.size),
        "CPU": f"{sync.cpu_seconds:.1f} s" if sync.cpu_seconds else "Not counted",
        "Gbit/s for 90%": f"{rate / 1e9:.3g}" if rate else f"None: {best:.0%} at most",
        **{
            f"At {each / 1e9:g} Gbit/s": f"{share_computing(sync.seconds(each)):.1%}"
            for each in (0.05e9, 0.2e9, 1e9)
        },
    }


def _plot(points: list[Point], projections: dict[str, dict[str, Sync]]) -> str:
    def panel(title: str, lines: dict[str, dict[float, float]]) -> Panel:
        x = Axis(title, lambda rate: f"{rate / 1e9:g}", True, [10.0**n for n in range(7, 12)])
        y = Axis("Computing", "{:.0%}".format, ticks=[0, 0.25, 0.5, 0.75, 0.9, 1])
        return Panel(x, y, lines)

    def curve(sync: Sync) -> dict[float, float]:
        return {rate: share_computing(sync.seconds(rate)) for rate in np.logspace(7, 11, 41)}

    panels = [
        panel(f"Gbit/s, projected at {model}", {name: curve(sync) for name, sync in syncs.items()})
        for model, syncs in projections.items()
    ]
    measured: dict[str, dict[float, float]] = {}
    for point in points:
        measured.setdefault(point.method, {})[point.rate] = share_computing(point.seconds)
    if measured:
        panels.append(panel("Gbit/s at 7B, measured on a scaled link", measured))
    return figure("The share of time spent computing", panels)
