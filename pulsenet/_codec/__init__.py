"""Turn one segment into a payload and back, bit for bit. See `docs/internals/codec.md`.

Segments are flat byte views of at most 4 MiB, at any address. Every function is thread-safe and
releases the GIL while it works. Threads, hashes and framing belong to the caller.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from pulsenet._codec.jit import Array

__all__ = ["decode", "encode", "multilinear_fingerprint", "pack", "stands_alone", "trace", "warm"]


def pack(data: memoryview, dtype: str | None) -> bytes:
    """Make a payload that stands alone, at most one byte longer than `data`.

    `dtype` is a safetensors name, or None for bytes that are no tensor.
    """
    return _payloads().pack(data, dtype)


def encode(old: memoryview, new: memoryview, dtype: str | None) -> tuple[bytes, int]:
    """Make the payload that turns `old` into `new`, and count the elements whose bits differ.

    The payload is never longer than `pack(new, dtype)`.
    """
    return _payloads().encode(old, new, dtype)


def decode(payload: bytes | memoryview, segment: memoryview) -> None:
    """Turn the old bytes in `segment` into the new ones, or raise `BadDataError`.

    A failure can leave `segment` half changed, and a damaged payload or a wrong base can yield
    wrong bytes with no error. So decode to scratch, and check a hash.
    """
    _payloads().decode(memoryview(payload), segment)


def trace(payload: bytes, segment: memoryview, width: int) -> "tuple[Array, Array, Array]":
    """As `decode`, and return the changed words' rising indices, old bits and new bits."""
    return _payloads().trace(memoryview(payload), segment, width)


def multilinear_fingerprint(segment: memoryview) -> int:
    """The fingerprint of kind `DEVICE`. Few nodes need its kernel, so `warm` leaves that out."""
    return int(import_module("pulsenet._codec.multilinear").fingerprint(segment))


def stands_alone(payload: bytes) -> bool:
    """Whether a payload decodes to the same bytes whatever the segment held, as `pack`'s do."""
    return _payloads().stands_alone(payload)


def warm() -> None:
    """Compile or load every kernel now, so that the first segment does not wait for them."""
    _payloads()


class _Payloads(Protocol):
    def pack(self, data: memoryview, dtype: str | None) -> bytes: ...
    def encode(self, old: memoryview, new: memoryview, dtype: str | None) -> tuple[bytes, int]: ...
    def decode(self, payload: memoryview, segment: memoryview) -> None: ...
    def trace(
        self, payload: memoryview, segment: memoryview, width: int
    ) -> "tuple[Array, Array, Array]": ...
    def stands_alone(self, payload: bytes) -> bool: ...


@cache
def _payloads() -> _Payloads:
    # This imports numba and builds the kernels. Python's import lock holds other threads back.
    return cast(_Payloads, import_module("pulsenet._codec.payloads"))
