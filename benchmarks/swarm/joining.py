"""Scenarios in which peers fetch a real checkpoint from nothing.

The peers start, and find each other, before the trainer has published. The clock runs from the end
of publishing until all have verified it, so Python's start-up is no part of the time.
"""

import time
from pathlib import Path

from swarm import race, star
from swarm.bench import Options, Tables, bench, shape
from swarm.fleet import running_fleet
from swarm.meter import Reading, cruising
from system.namespaces.network import Host

METHOD = "Running peers are timed from the end of the first publish until all have verified it."


def join(options: Options) -> Tables:
    mbit, checkpoint = options.mbit or 25, options.trace / "base"
    with bench(options) as (network, _):
        trainer, *peers = (network.host() for _ in range(1 + (options.peers or 8)))
        shape([trainer, *peers], mbit)
        alone, size = _join(trainer, peers[:1], checkpoint, options)
        readings = {
            "Floor": star.download(trainer, peers[:1], size),
            "pulsenet, one peer": alone,
            "pulsenet": _join(trainer, peers, checkpoint, options)[0],
            **dict(race.rivals(trainer, peers, size, options)),
        }
    floors = {"Floors": readings["Floor"].seconds, "Against one peer": alone.seconds}
    yield (
        f"{len(peers)} peers fetch a real checkpoint, which is {size:,} bytes to a lone peer, on "
        f"{mbit:g} Mbit/s links with {options.congestion}. {METHOD} "
        "Target: at most 1.5 against one peer.",
        race.table(readings, size, floors),
    )


def stream(options: Options) -> Tables:
    mbit = options.mbit or 200
    with bench(options) as (network, _):
        trainer, peer = network.host(), network.host(0.1)
        shape([trainer, peer], mbit)
        with running_fleet(trainer, [peer], options) as fleet:
            ours = cruising(peer.link, lambda: fleet.first_version(options.trace / "base"))
            size = fleet.peers[peer].run("status")["bytes_received"]
        plain = cruising(peer.link, lambda: star.download(trainer, [peer], size))
    rows = [
        (
            name,
            f"{rate / mbit / 1e6:.1%}",
            f"{reading.seconds:.2f}",
            f"{8 * size / reading.seconds / mbit / 1e6:.1%}",
            f"{reading.busy_cores:.2f}",
        )
        for name, (reading, rate) in {"pulsenet": ours, "HTTP": plain}.items()
    ]
    yield (
        f"one peer fetches {size:,} bytes over {mbit:g} Mbit/s at a 100 ms round trip, with "
        f"{options.congestion}. {METHOD} While downloading counts whole frames on the peer's link, "
        "from 10% of the bytes to 90%; its target is 85%. Overall counts the payload alone, over "
        "the whole time.",
        [("Way", "While downloading", "Seconds", "Overall", "Busy cores"), *rows],
    )


def _join(
    trainer: Host, peers: list[Host], checkpoint: Path, options: Options
) -> tuple[Reading, int]:
    """Also give the bytes that the first peer received."""
    with running_fleet(trainer, peers, options) as fleet:
        time.sleep(options.settle if len(peers) > 1 else 0)
        reading = fleet.first_version(checkpoint)
        reading.sent = fleet.trainer.run("status")["bytes_sent"]
        return reading, fleet.peers[peers[0]].run("status")["bytes_received"]
