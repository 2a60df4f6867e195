"""Compare weights bit by bit, with none of pulsenet's code and none of its hashes."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor


def read_bf16_safetensors(file: Path) -> dict[str, Tensor]:
    content = memoryview(bytearray(file.read_bytes()))
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(bytes(content[8:header_end]))
    header.pop("__metadata__", None)
    data = content[header_end:]
    return {
        name: torch.frombuffer(data[slice(*entry["data_offsets"])], dtype=torch.bfloat16).reshape(
            entry["shape"]
        )
        for name, entry in header.items()
    }


def differing_tensors(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that only one side has, or that differ in any bit."""
    shared = expected.keys() & actual.keys()
    same = {name for name in shared if torch.equal(_bits(expected[name]), _bits(actual[name]))}
    return sorted((expected.keys() | actual.keys()) - same)


def _bits(tensor: Tensor) -> Tensor:
    # Widening BF16 is exact. Comparing floats instead would miss a flip from 0.0 to -0.0.
    return tensor.detach().float().view(torch.int32)
