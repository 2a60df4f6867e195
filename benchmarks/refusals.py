"""The time and memory that it takes to refuse oversized or malformed input.

    python benchmarks/refusals.py [WORD]

Each input goes to a new process: the real command if it is a file, and a node's decoder if it is a
message. Time includes the start of Python, with bytecode as an install has it. Memory is the peak,
less that for the first input of the same reader, which is tiny. WORD keeps only the inputs whose
names have it. Those that are called slowest are built to pass every early check.
"""

import argparse
import compileall
import json
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgpack
import zstandard

from nodes import print_table
from pulsenet import _codec
from pulsenet._format import control, limits, wire
from pulsenet._format.blob import FOOTER
from pulsenet._format.hashing import digest
from pulsenet._format.layout import File, layout_of
from pulsenet._format.manifest import Manifest
from pulsenet._format.patch import MAGIC
from pulsenet._os.blobfile import seal

TARGET_SECONDS, TARGET_BYTES = 1, 100e6
TIMEOUT_SECONDS = 20

# A child's `ru_maxrss` starts from its parent's, so it reports its own peak.
PROBE = """
import atexit, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
atexit.register(lambda: print(open("/proc/self/status").read()))
"""
COMMAND = "from pulsenet_cli.main import main; main()"
DECODE = """
from pulsenet._errors import PulsenetError
from pulsenet._format import control, messages, wire
kinds = wire.News | wire.Hello | wire.Request | control.Publish
try:
    messages.decode_any(open("message", "rb").read(), kinds, "It")
except PulsenetError as error:
    sys.exit(f"Error: {error}")
"""

HEADER = b'{"w":{"dtype":"U8","shape":[4096],"data_offsets":[0,4096]}}'
BASE = Manifest(
    layout_of([File("model.safetensors", 8 + len(HEADER) + 4096, HEADER)]), digest(bytes(4096))
)
ROOM = limits.HEADER_BYTES - 100
MOST = limits.NEW_TENSORS
INDEX_ROOM = limits.MANIFEST_BYTES - 1000

Reader = Callable[[Path, bytes], list[str]]  # Puts the input in a folder, and gives the command.


def checkpoint(folder: Path, data: bytes) -> list[str]:
    (folder / "model.safetensors").write_bytes(data)
    return [COMMAND, "diff", "model.safetensors", "model.safetensors", "-o", "patch"]


def shard_index(folder: Path, data: bytes) -> list[str]:
    (folder / "model.safetensors.index.json").write_bytes(data)
    return shard_names(folder, b"a.safetensors")


def shard_names(folder: Path, data: bytes) -> list[str]:
    for name in data.decode().split():
        (folder / name).touch()
    return [COMMAND, "diff", ".", ".", "-o", "patch"]


def patch_file(folder: Path, data: bytes) -> list[str]:
    checkpoint(folder, framed(HEADER) + bytes(4096))
    (folder / "patch").write_bytes(data)
    return [COMMAND, "apply", "model.safetensors", "patch", "-o", "new"]


def sealed_patch(folder: Path, data: bytes) -> list[str]:
    command = patch_file(folder, data)
    seal(folder / "patch")
    return command


def payload(folder: Path, data: bytes) -> list[str]:
    sizes = zstandard.compress(len(data).to_bytes(4, "little"))
    return sealed_patch(folder, patch(data, sizes=sizes, checks=bytes(4)))


def ticket(folder: Path, data: bytes) -> list[str]:
    (folder / "ticket").write_bytes(data)
    options = "--data-dir", "node", "--listen", "127.0.0.1:0"
    return [COMMAND, "join", "--ticket-file", "ticket", *options]


def message(folder: Path, data: bytes) -> list[str]:
    (folder / "message").write_bytes(data)
    return [DECODE]


def framed(header: bytes) -> bytes:
    return len(header).to_bytes(8, "little") + header


def numbered(entry: bytes, times: int) -> bytes:
    return b"".join(entry % number for number in range(times))


def tensors(times: int, shape: bytes = b"[7168,2048]") -> bytes:
    """With names so long that the most tensors nearly fill the room. It lacks the closing brace."""
    name = b"language_model.model.layers.%d.block_sparse_moe.experts.w3.weight_scale"
    entry = b'"%s":{"dtype":"U8","shape":%s,"data_offsets":[%%d,%%d]},' % (name, shape)
    size = math.prod(json.loads(shape))
    return b"{" + b"".join(entry % (n, n * size, (n + 1) * size) for n in range(times))[:-1]


def weight_map(shards: Iterable[bytes]) -> bytes:
    name = b'"language_model.model.layers.%d.block_sparse_moe.experts.w3.weight_scale": "%s"'
    return b'{"weight_map":{%s}}' % b",\n    ".join(name % each for each in enumerate(shards))


def in_layout(header: bytes) -> bytes:
    return zstandard.compress(struct.pack("<HQI", 1, 8 + len(header), len(header)) + b"a" + header)


def patch(payloads: bytes = b"", **fields: object) -> bytes:
    usual = {"format": 1, "base": BASE.state, "target": bytes(32), "checks": b""}
    index = msgpack.packb(usual | {"sizes": zstandard.compress(bytes(4))} | fields)
    return indexed(index, payloads)


def indexed(index: bytes, payloads: bytes = b"") -> bytes:
    return MAGIC + payloads + index + len(index).to_bytes(4, "little")


def layout(names: Iterable[bytes], size: int = 0) -> bytes:
    entries = (struct.pack("<HQI", len(name), size, 0) + name for name in names)
    return zstandard.compress(b"".join(entries))


def zeros(size: int) -> bytes:
    return zstandard.compress(bytes(size))


def array(length: int) -> bytes:
    return b"\xdd" + length.to_bytes(4, "big")


def empty_lists(size: int) -> bytes:
    return b"\x81\xa1a" + array(size - 8) + b"\x90" * (size - 8)


def nested_lengths(size: int) -> bytes:
    """Each array claims as many items as the message has bytes."""
    return (b"\x81\xa1a" + array(size) * 1000).ljust(size, b"\xc1")


def tiny_chunks(chunks: int) -> bytes:
    data = MAGIC.ljust(chunks)
    return data + bytes(32 * chunks) + FOOTER.pack(chunks, 1)


def plane(frame: bytes) -> bytes:
    return b"\x10" + len(frame).to_bytes(3, "little") + frame


INPUTS: dict[Reader, dict[str, Callable[[], bytes]]] = {
    checkpoint: {
        "Checkpoint: junk": lambda: b"junk",
        "Header declared as 2^64 - 1 bytes": lambda: b"\xff" * 8 + b"{}",
        "Header declared at the limit, and absent": lambda: struct.pack(
            "<Q2s", limits.HEADER_BYTES, b"{}"
        ),
        "Header one byte over the limit": lambda: framed(b"{}".ljust(limits.HEADER_BYTES + 1)),
        "Header nested 1,000,000 deep": lambda: framed(b'{"a":' + b"[" * 1_000_000),
        "Header of 140,000 tensors, last brace missing": lambda: framed(tensors(140_000)),
        "Header of 140,000 tensors, file too short": lambda: framed(tensors(140_000) + b"}"),
        "Header of 600,000 tensors, last brace missing": lambda: framed(tensors(MOST)),
        "Header of 600,000 tensors, file too short": lambda: framed(tensors(MOST) + b"}"),
        "Header of 600,001 tensors": lambda: framed(tensors(MOST + 1) + b"}"),
        "Header of 100 MB of spaces, then a fault": lambda: framed(b"{".ljust(ROOM) + b"!"),
        "Header of 8,000,000 keys that are no tensors": lambda: framed(
            b"{" + numbered(b'"%d":0,', 8_000_000) + b'"a":0}'
        ),
        "Header with 50,000,000 dimensions": lambda: framed(
            b'{"a":{"dtype":"U8","data_offsets":[0,0],"shape":[' + b"0," * (ROOM // 2) + b"0]}}"
        ),
        "Header with a name of 100 MB": lambda: framed(
            b'{"%s":{"dtype":"?","shape":[],"data_offsets":[0,0]}}' % (b"a" * ROOM)
        ),
        "Header, slowest: 100 MB of tensors with 64 dimensions": lambda: framed(
            numbered(
                b'"%%d":{"dtype":"U8","data_offsets":[0,0],"shape":[0%s]},' % (b",9" * 63), 540_000
            ).join([b"{", b'"":0}'])
        ),
    },
    shard_index: {
        "Shard index: junk": lambda: b"junk",
        "Shard index one byte over the limit": lambda: bytes(limits.NEW_INDEX_BYTES + 1),
        "Shard index of 72 MB of empty lists": lambda: (
            b'{"a":[' + b"[]," * (limits.NEW_INDEX_BYTES // 3 - 4) + b"[]]}"
        ),
        "Shard index of 600,000 tensors, 4,097th shard last": lambda: weight_map(
            b"model-%05d-of-004096.safetensors" % (n * limits.FILES // (MOST - 1))
            for n in range(MOST)
        ),
    },
    shard_names: {
        "Shards: one of two": lambda: b"a-00001-of-00002.safetensors",
        "Shards: ten that each claim 999,999": lambda: numbered(
            b"%d-00001-of-999999.safetensors ", 10
        ),
        "Shards: 4,097 files": lambda: numbered(b"%d.safetensors ", limits.FILES + 1),
    },
    patch_file: {
        "Patch file: junk": lambda: MAGIC,
        "Patch file declared as 2^63 bytes": lambda: MAGIC + FOOTER.pack(2**63, 4096),
        "Patch file of 524,288 one-byte chunks": lambda: tiny_chunks(limits.CHUNK_LIST_BYTES // 32),
    },
    sealed_patch: {
        "Patch index: junk": lambda: indexed(b"junk"),
        "Patch index declared as 4 GiB": lambda: MAGIC + b"junk" + b"\xff" * 4,
        "Patch index of 16 MiB of empty lists": lambda: indexed(empty_lists(16 << 20)),
        "Patch index of 192 MiB of empty lists": lambda: indexed(empty_lists(INDEX_ROOM)),
        "Patch sizes: zstd bomb at the limit": lambda: patch(sizes=zeros(4 * limits.SEGMENTS)),
        "Patch sizes: zstd bomb of 1 GiB": lambda: patch(sizes=zeros(1 << 30)),
        "Patch layout: zstd bomb of 100 MB": lambda: patch(layout=zeros(ROOM)),
        "Patch layout: zstd bomb of 192 MiB": lambda: patch(layout=zeros(limits.MANIFEST_BYTES)),
        "Patch layout: zstd bomb of 1 GiB": lambda: patch(layout=zeros(1 << 30)),
        "Patch layout of 2,000,000 segments": lambda: patch(
            layout=layout([b"a"], limits.SEGMENTS * limits.SEGMENT_BYTES)
        ),
        "Patch layout and sizes of 2,000,000 segments": lambda: patch(
            layout=layout([b"a"], limits.SEGMENTS * limits.SEGMENT_BYTES),
            sizes=zeros(4 * limits.SEGMENTS),
        ),
        "Patch layout of 2,000,001 segments": lambda: patch(
            layout=layout([b"a"], limits.SEGMENTS * limits.SEGMENT_BYTES + 1)
        ),
        "Patch layout of 4,096 names, 500 folders deep": lambda: patch(
            layout=layout(b"%d" % n + b"/a" * 500 for n in range(limits.FILES))
        ),
        "Patch layout of 4,097 files": lambda: patch(
            layout=layout(b"%04d" % n for n in range(limits.FILES + 1))
        ),
        "Patch, slowest: an index of 192 MiB of bytes": lambda: patch(layout=bytes(INDEX_ROOM)),
        "Patch, slowest: 1,000,000 tensors, file too short": lambda: patch(
            layout=in_layout(
                numbered(b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},', 10**6 - 1).join(
                    [b"{", b'"":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}']
                )
            )
        ),
        "Patch, slowest: 2,000,000 segments, each with a payload": lambda: patch(
            bytes(limits.SEGMENTS),
            layout=layout([b"a"], limits.SEGMENTS * limits.SEGMENT_BYTES),
            sizes=zstandard.compress((b"\1" * limits.SEGMENTS).ljust(4 * limits.SEGMENTS, b"\0")),
            checks=bytes(4 * limits.SEGMENTS),
        ),
    },
    payload: {
        "Payload: junk": lambda: b"\x30junk",
        "Payload: zstd bomb of 100 MB": lambda: plane(zeros(ROOM)),
        "Payload of 4 MiB of sparse codes": lambda: b"\x30" + b"\xff" * limits.SEGMENT_BYTES,
        "Payload one byte over the limit": lambda: bytes(limits.PAYLOAD_BYTES + 1),
    },
    ticket: {
        "Ticket: junk": lambda: b"junk",
        "Ticket at the limit": lambda: b"pulsenet".ljust(limits.TICKET_LENGTH, b"a"),
        "Ticket of 200 MB": lambda: b"pulsenet".ljust(200_000_000, b"a"),
    },
    message: {
        "Message: junk": lambda: b"junk",
        "Message that declares 2^32 - 1 items": lambda: b"\x81\xa8requires" + array(2**32 - 1),
        "Message of 256 KiB, all nesting": lambda: b"\x81\xa1a".ljust(
            limits.MESSAGE_BYTES, b"\x91"
        ),
        "Message of 64 KiB, nested lengths": lambda: nested_lengths(wire.GREETING_BYTES),
        "Message of 256 KiB, nested lengths": lambda: nested_lengths(limits.MESSAGE_BYTES),
        "Message of 5 MiB, nested lengths": lambda: nested_lengths(control.REQUEST_BYTES),
        "Message of 5 MiB of empty lists": lambda: empty_lists(control.REQUEST_BYTES),
    },
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def measure(reader: Reader, data: bytes) -> Cost | None:
    """Gives None unless it ends in time, with an error of pulsenet's own."""
    with tempfile.TemporaryDirectory() as folder:
        code, *arguments = reader(Path(folder), data)
        command = [sys.executable, "-c", PROBE + code, *arguments]
        began, used = time.perf_counter(), cpu_of_children()
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return None
        seconds = time.perf_counter() - began
    if not done.stderr.startswith(b"Error: "):
        return None
    peak = int(re.findall(rb"VmHWM:\s*(\d+)", done.stdout)[0])
    return Cost(seconds, cpu_of_children() - used, 1024 * peak)


def cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def cells(cost: Cost | None, usual: Cost | None) -> tuple[str, ...]:
    if not cost or not usual:
        return "", "", "", f"no: not refused in {TIMEOUT_SECONDS} s"
    added = max(cost.peak_bytes - usual.peak_bytes, 0)
    verdict = "yes" if cost.seconds < TARGET_SECONDS and added < TARGET_BYTES else "no"
    return f"{cost.seconds:.2f} s", f"{cost.cpu_seconds:.2f} s", f"{added / 1e6:.0f} MB", verdict


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("word", nargs="?", default="")
    word = parser.parse_args().word
    _codec.warm()  # So that no input pays for compiling it.
    for package in "pulsenet", "daemon", "cli":
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    rows: list[tuple[str, ...]] = [
        ("Input", "Bytes", "Time", "CPU", "Added memory", "Under 1 s and 100 MB")
    ]
    for reader, inputs in INPUTS.items():
        usual = measure(reader, next(iter(inputs.values()))())
        for name in (name for name in inputs if word in name):
            data = inputs[name]()
            rows.append((name, f"{len(data):,}", *cells(measure(reader, data), usual)))
    print_table(rows)


if __name__ == "__main__":
    main()
