"""libtorrent, given its best chance.

Before the clock starts, the torrent is hashed, every peer has its metadata, and the peers are all
connected to each other. Each way of running it is tried, and the fastest counts.
"""

import os
import tempfile
import time
from hashlib import sha1
from itertools import combinations, product
from pathlib import Path
from typing import Any

import libtorrent

from nodes import TIMEOUT_SECONDS
from swarm.meter import Reading, metered
from system.namespaces.network import Host

PORT = 6881
PIECES = 256  # Or fewer, because 16 KiB is the least. Small pieces are passed on sooner.
MESHING_SECONDS = 3
SETTINGS = {
    "enable_dht": False,
    "enable_lsd": False,
    "enable_upnp": False,
    "enable_natpmp": False,
    "dht_bootstrap_nodes": "",
    "tick_interval": 100,
    "connection_speed": 500,
    "min_reconnect_time": 1,
    # With the defaults, many peers commit to asking the seed for the same pieces.
    "max_out_request_queue": 4,
    "whole_pieces_threshold": 0,
    "close_redundant_connections": False,
}


def fastest(source: Host, peers: list[Host], size: int, folder: Path) -> tuple[str, Reading]:
    torrent = _make_torrent(folder, size)
    results: dict[str, Reading] = {}
    for super_seeding, transport in product([False, True], ["uTP", "TCP"]):
        limit = min((each.seconds for each in results.values()), default=TIMEOUT_SECONDS)
        if reading := _spread(source, peers, torrent, folder, super_seeding, transport, limit):
            results[f"libtorrent, {transport}{', super-seeding' * super_seeding}"] = reading
    return min(results.items(), key=lambda result: result[1].seconds)


def _make_torrent(folder: Path, size: int) -> bytes:
    data, piece = os.urandom(size), 1 << max(14, (size // PIECES).bit_length() - 1)
    (folder / "payload").write_bytes(data)
    hashes = b"".join(sha1(data[at : at + piece]).digest() for at in range(0, size, piece))
    info = {"name": "payload", "length": size, "piece length": piece, "pieces": hashes}
    return libtorrent.bencode({"info": info})


def _spread(
    source: Host,
    peers: list[Host],
    torrent: bytes,
    folder: Path,
    super_seeding: bool,
    transport: str,
    limit: float,
) -> Reading | None:
    """Give up after `limit` seconds."""
    flags, sessions = libtorrent.torrent_flags, []

    def add(host: Host, path: Path, extra_flags: int = 0) -> Any:
        settings = SETTINGS | {"listen_interfaces": f"{host.address}:{PORT}"}
        for way, kind in product(["incoming", "outgoing"], ["TCP", "uTP"]):
            settings[f"enable_{way}_{kind.lower()}"] = kind == transport
        with host.inside():  # Its threads start here, and so stay here.
            sessions.append(libtorrent.session(settings))
        parameters = libtorrent.load_torrent_buffer(torrent)
        parameters.save_path, parameters.flags = str(path), extra_flags
        return sessions[-1].add_torrent(parameters)

    with tempfile.TemporaryDirectory(dir=folder) as copies:
        try:
            seed = add(source, folder, flags.seed_mode | flags.super_seeding * super_seeding)
            handles = {peer: add(peer, Path(copies, peer.address)) for peer in peers}
            time.sleep(0.5)
            for one, other in combinations(peers, 2):
                handles[one].connect_peer((other.address, PORT))
            time.sleep(MESHING_SECONDS)
            with metered(source, peers) as reading:
                deadline = time.monotonic() + limit
                for peer in peers:
                    seed.connect_peer((peer.address, PORT))
                for handle in handles.values():
                    while not handle.status(0).is_seeding:
                        if time.monotonic() > deadline:
                            return None
                        time.sleep(0.02)
            return reading
        finally:
            sessions.clear()
