"""Move the same bytes over the same links in the other ways, and set the results side by side."""

from collections.abc import Iterator

from swarm import star
from swarm.bench import Options, Rows, scratch
from swarm.meter import Reading
from system.namespaces.network import Host


def rivals(
    source: Host, peers: list[Host], size: int, options: Options
) -> Iterator[tuple[str, Reading]]:
    if "libtorrent" in options.rivals:
        from swarm import torrent  # Only this needs the `bench` extra.

        with scratch(options) as folder:
            yield torrent.fastest(source, peers, size, folder)
    if "http" in options.rivals:
        yield "HTTP star", star.download(source, peers, size)


def table(readings: dict[str, Reading], size: int, floors: dict[str, float]) -> Rows:
    """Copies are of `size` bytes. On a link they include headers, which add 4.6% to plain TCP."""
    copies = "Copies up the trainer's link", "By `bytes_sent`", "Copies down the busiest link"
    return [("Way", "Seconds", *floors, *copies, "Busy cores")] + [
        (
            name,
            f"{reading.seconds:.2f}",
            *(f"{reading.seconds / floor:.2f}" for floor in floors.values()),
            f"{reading.uploaded / size:.2f}",
            "" if reading.sent is None else f"{reading.sent / size:.2f}",
            f"{max(reading.downloaded) / size:.2f}",
            f"{reading.busy_cores:.2f}",
        )
        for name, reading in readings.items()
    ]
