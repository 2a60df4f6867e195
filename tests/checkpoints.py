"""Synthetic checkpoints, written with none of pulsenet's code."""

import json
from pathlib import Path

import numpy as np


def write_safetensors(path, tensors):
    """`tensors` maps each name to its dtype, shape and bytes."""
    header, offset = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [offset, offset + len(data)],
        }
        offset += len(data)
    encoded = json.dumps(header).encode()
    body = b"".join(data for _, _, data in tensors.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + body)


def files_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def flip_byte(path, offset=None):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2 if offset is None else offset)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 0xFF]))


class Run:
    """A stand-in for training: each step moves a share of the restless weights by one ulp."""

    def __init__(self, folder, sizes=(60_000, 40_000, 5_001), seed=0, share=0.01, restless=1):
        self.folder, self.steps, self.random = folder, 0, np.random.default_rng(seed)
        self.share, self._restless = share, restless
        floats = (self.random.normal(0, 0.02, size).astype(np.float32) for size in sizes)
        self.weights = [(each.view(np.uint32) >> 16).astype(np.uint16) for each in floats]

    def step(self):
        """Save the next checkpoint, in two shards, and return its folder."""
        self.steps += 1
        for weights in self.weights:
            restless = weights[:: round(1 / self._restless)]
            restless[self.random.random(restless.size) < self.share] ^= 1
        folder = self.folder / f"step-{self.steps}"
        tensors = [
            (f"layer.{number}", ("BF16", [weights.size], weights.tobytes()))
            for number, weights in enumerate(self.weights)
        ]
        write_safetensors(folder / "model-00001-of-00002.safetensors", dict(tensors[:1]))
        write_safetensors(folder / "model-00002-of-00002.safetensors", dict(tensors[1:]))
        (folder / "config.json").write_text('{"model_type": "synthetic"}')
        return folder
