"""Fingerprints of a segment, by which live tensors are compared with a version without reading it.

They show an accident, and are no proof against forgery, so they never leave the host. There are two
kinds, since a GPU cannot run the one that is quickest on a CPU:

- `HOST` is XXH3, of 64 bits.
- `DEVICE` is multilinear. It is the sum, modulo 2**64, of each signed 32-bit word times its key,
  with zeros to fill the last word. Whatever the difference, one choice of keys in 2**32 misses it.
"""

from functools import cache

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from pulsenet._format import limits

HOST, DEVICE = KINDS = "xxh3", "multilinear"


@cache
def keys() -> NDArray[np.int32]:
    """The keys of the multilinear kind. They are fixed, so that a node and its clients agree."""
    return np.frombuffer(blake3(b"pulsenet fingerprint").digest(limits.SEGMENT_BYTES), "<i4")
