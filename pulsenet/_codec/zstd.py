"""Compress one buffer into another with zstd.

This calls the C library through zstandard's cffi binding. The package's usual classes cannot ask
for Huffman coding with no match search, which is several times faster on exponents, and they
allocate a buffer for every result.
"""

import threading
from typing import Any

from zstandard.backend_cffi import ffi, lib  # type: ignore[attr-defined]

from pulsenet._codec.jit import Array
from pulsenet._errors import BadDataError


class Compressor(threading.local):
    """A zstd compressor with a context for each thread. Parameters are named as in `zstd.h`."""

    def __init__(self, **parameters: int) -> None:
        self._context = ffi.gc(lib.ZSTD_createCCtx(), lib.ZSTD_freeCCtx)
        for name, value in parameters.items():
            key = getattr(lib, f"ZSTD_c_{name}")
            status = lib.ZSTD_CCtx_setParameter(self._context, key, value)
            assert not lib.ZSTD_isError(status), name

    def compress(self, data: Array, into: Array) -> int | None:
        """Return the frame's length, or None if it does not fit."""
        size: int = lib.ZSTD_compress2(self._context, *_span(into), *_span(data))
        return None if lib.ZSTD_isError(size) else size


class Decompressor(threading.local):
    def __init__(self) -> None:
        self._context = ffi.gc(lib.ZSTD_createDCtx(), lib.ZSTD_freeDCtx)

    def decompress(self, frame: Array, into: Array) -> None:
        """Fill `into` exactly. This allocates nothing, whatever the frame declares."""
        if (
            lib.ZSTD_findFrameCompressedSize(*_span(frame)) != frame.size
            or lib.ZSTD_decompressDCtx(self._context, *_span(into), *_span(frame)) != into.size
        ):
            raise BadDataError("A byte plane is damaged, or is not of its segment's size.")


# The fast strategy skips `targetLength` bytes between tries at a match, and this is a whole block.
HUFFMAN = Compressor(
    strategy=lib.ZSTD_fast,
    targetLength=1 << 17,
    hashLog=6,
    literalCompressionMode=lib.ZSTD_ps_enable,
)
RUNS = Compressor(compressionLevel=1)
TEXT = Compressor(compressionLevel=3)
DECOMPRESSOR = Decompressor()


def _span(data: Array) -> tuple[Any, int]:
    return ffi.from_buffer(data), data.size
