"""Safetensors headers, and the files, layouts and manifests that hold them."""

import json

from library.format import golden
from library.format.samples import HEADER, raw_layout
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._format import dtypes
from pulsenet._format.layout import decode_layout
from pulsenet._format.manifest import decode_manifest
from pulsenet._format.safetensors import build_header, metadata, parse_header
from system.fuzz.files import file_of
from system.fuzz.invariants import check_layout

MIXED = json.dumps(
    {
        "__metadata__": {"format": "pt", "head": "last"},
        "last": {"dtype": "F4", "shape": [2, 4], "data_offsets": [4, 8]},
        "empty": {"dtype": "I64", "shape": [3, 0], "data_offsets": [4, 4]},
        "scalär": {"dtype": "F32", "shape": [], "data_offsets": [0, 4], "unknown": [{}]},
    }
).encode()


def header(data, size):
    tensors, end = parse_header(data, size), 0
    for tensor in tensors:
        assert (tensor.offset, 8 * tensor.size) == (end, tensor.weights * dtypes.BITS[tensor.dtype])
        end += tensor.size
    assert end == size
    rebuilt = parse_header(build_header(tensors, metadata(data)), size)
    assert rebuilt == tensors


def layout(data):
    check_layout(decode_layout(data))


def built_layout(first_name, first_size, name, data, size):
    layout(
        raw_layout((first_name[:2000], first_size, b""), (name[:2000], 8 + len(data) + size, data))
    )


def manifest(data):
    decoded = decode_manifest(data)
    check_layout(decoded.layout)
    assert decoded.encode() == data
    assert len(decoded.hashes) == 32 * decoded.layout.segment_count


def file(data):
    with file_of(data) as path, open_all({"model.safetensors": path}) as descriptors:
        source = Source(descriptors)
        check_layout(source.layout)
        pieces = [source.layout.files[0].prefix]
        for segment in source.layout.segments:
            pieces.append(memoryview(bytearray(segment.size)))
            source.read(segment, pieces[-1])
    assert b"".join(pieces) == data


def built_file(data, weights):
    file(len(data).to_bytes(8, "little") + data + weights)


SEEDS = [
    *((header, data, 8) for data in (HEADER, MIXED)),
    (header, b"{}  ", 0),
    (layout, raw_layout((b"a/b", 5 << 20, b""), (b"c", 16 + len(MIXED), MIXED))),
    (built_layout, b"a/b.json", 2, b"a/c/model.safetensors", MIXED, 8),
    (manifest, golden.MANIFEST),
    (file, len(HEADER).to_bytes(8, "little") + HEADER + b"8 bytes."),
    (built_file, MIXED, b"8 bytes."),
]
