"""A synthetic BF16 model, so small that many nodes on one machine spend little time on hashing."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from checkpoints import write_safetensors

TENSORS, WEIGHTS_EACH = 64, 1 << 18
LABEL = f"a synthetic BF16 model of {TENSORS * WEIGHTS_EACH * 2 / 1e6:.0f} MB"


class Patch(NamedTuple):
    share: float  # Of the weights, which change.
    mbit: float  # A link on which it takes over 5 s, and which two cores can fill for 17 nodes.


PATCHES = {"small": Patch(0.012, 0.6), "large": Patch(0.16, 3)}  # About 400 kB and 4 MB.


class Model:
    def __init__(self, folder: Path) -> None:
        self._folder, self._random = folder, np.random.default_rng(0)
        floats = 0.02 * self._random.standard_normal((TENSORS, WEIGHTS_EACH), np.float32)
        self._weights = (floats.view(np.uint32) >> 16).astype(np.uint16)

    def step(self, share: float) -> Path:
        """Scramble that share of the mantissas, and save the checkpoint over the last."""
        changed = self._random.random(self._weights.shape, np.float32) < share
        self._weights[changed] ^= self._random.integers(1, 128, changed.sum(), np.uint16)
        tensors = {
            f"layer.{number}": ("BF16", [WEIGHTS_EACH], weights.tobytes())
            for number, weights in enumerate(self._weights)
        }
        write_safetensors(self._folder / "model.safetensors", tensors)
        return self._folder
