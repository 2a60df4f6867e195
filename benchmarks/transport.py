"""Loopback throughput between two processes: the transport beside plain TCP and TLS.

Each moves the same messages with the same framing, with a few requests in flight.

    python benchmarks/transport.py [--megabytes 512] [--message-bytes 4194304] [--passes 3]
"""

import argparse
import datetime
import multiprocessing
import os
import ssl
import statistics
import tempfile
import time
from contextlib import suppress

import trio
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from pulsenet_daemon.listener import listen
from pulsenet_daemon.p2p.host import open_transport
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL

HOST = "127.0.0.1"
BYTES_IN_FLIGHT = 16 << 20
MAX_REQUESTS_IN_FLIGHT = 64
READ_BYTES = 256 << 10


class PlainStream:
    """The transport's framing on a bare trio stream."""

    def __init__(self, stream):
        self._stream = stream

    async def send(self, message):
        await self._stream.send_all(len(message).to_bytes(4) + message)

    async def receive(self, limit):
        return await self._read(int.from_bytes(await self._read(4)))

    async def _read(self, size):
        parts = []
        while size:
            parts.append(await self._stream.receive_some(min(size, READ_BYTES)))
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)


class Handler:
    def __init__(self, attend):
        self.attend = attend

    async def admit(self, stream, own_id, peer_id, dialled):
        pass

    def overhear(self, message):
        return False


def self_signed_context():
    key, name, now = Ed25519PrivateKey.generate(), x509.Name([]), datetime.datetime.now()
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as file:
        file.write(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
        file.write(builder.sign(key, None).public_bytes(pem))
        file.flush()
        context.load_cert_chain(file.name)
    return context


async def serve(message, parent):
    context = self_signed_context()

    async def answer(stream):
        while True:
            await stream.receive(0)
            await stream.send(message)

    async def answer_link(link, _):
        await answer((await link.accept())[1])

    async def answer_tcp(stream):
        with suppress(EOFError, trio.BrokenResourceError):
            await answer(PlainStream(stream))

    async def answer_tls(stream):
        await answer_tcp(trio.SSLStream(stream, context, server_side=True))

    async with (
        open_transport(os.urandom(32), listen(HOST, 0), "", Handler(answer_link)) as transport,
        trio.open_nursery() as nursery,
    ):
        places = {"pulsenet": transport.addresses[0]}
        for name, handler in (("TCP", answer_tcp), ("TLS", answer_tls)):
            listeners = await trio.open_tcp_listeners(0, host=HOST)
            nursery.start_soon(trio.serve_listeners, handler, listeners)
            places[name] = listeners[0].socket.getsockname()[1]
        parent.send(places)


async def fetch(stream, message, count):
    """Give the speed in MB/s."""
    ahead = min(BYTES_IN_FLIGHT // len(message), MAX_REQUESTS_IN_FLIGHT, count)
    began = time.perf_counter()
    for number in range(count + ahead):
        if number >= ahead and await stream.receive(len(message)) != message:
            raise SystemExit("A message arrived changed.")
        if number < count:
            await stream.send(b"")
    return count * len(message) / (time.perf_counter() - began) / 1e6


async def measure(name, place, message, count):
    if name == "pulsenet":
        report, speeds = trio.open_memory_channel(1)

        async def attend(link, _):
            await report.send(await fetch(await link.open(FETCH_PROTOCOL), message, count))

        async with open_transport(os.urandom(32), listen(HOST, 0), "", Handler(attend)) as node:
            await node.dial(place)
            return await speeds.receive()
    async with await trio.open_tcp_stream(HOST, place) as stream:
        if name == "TLS":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            stream = trio.SSLStream(stream, context)
            await stream.do_handshake()
        return await fetch(PlainStream(stream), message, count)


def speeds(megabytes, message_bytes=4 << 20, passes=3):
    """MB/s in each pass, by name."""
    message = os.urandom(message_bytes)
    count = max(1, (megabytes << 20) // len(message))
    spawning = multiprocessing.get_context("spawn")  # The caller may have threads.
    ours, theirs = spawning.Pipe()
    server = spawning.Process(target=trio.run, args=(serve, message, theirs), daemon=True)
    server.start()
    theirs.close()
    try:
        places = ours.recv()
        found = {name: [] for name in places}
        for _ in range(passes):  # Interleaved, so that other load falls on all three alike.
            for name, place in places.items():
                found[name].append(trio.run(measure, name, place, message, count))
        return found
    finally:
        server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--message-bytes", type=int, default=4 << 20)
    parser.add_argument("--passes", type=int, default=3)
    for name, found in speeds(**vars(parser.parse_args())).items():
        spread = f"{min(found):.0f} to {max(found):.0f}"
        print(f"{name:9} {statistics.median(found):5.0f} MB/s  ({spread})")


if __name__ == "__main__":
    main()
