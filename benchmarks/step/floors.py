"""The least that each stage takes: flat buffers in one process, with no network, file or proof."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from blake3 import blake3
from safetensors.torch import load_file, save_file

from pulsenet import _codec
from pulsenet._format.limits import SEGMENT_BYTES
from step.chain import Step, now
from step.weights import Masters

_SEGMENT, _WINDOW = SEGMENT_BYTES // 2, 1 << 24  # In weights.
_TRIES = 3


def fastest(work: Callable[[], object]) -> float:
    def seconds() -> float:
        began = now()
        work()
        return now() - began

    return min(seconds() for _ in range(_TRIES))


def measure(options: Namespace) -> Step:
    """Each stage's floor, and as `copy` the time of a whole copy through safetensors."""
    _codec.warm()
    masters = Masters(options)
    for _ in range(options.steps - 1):
        masters.advance()
    served = masters.flat.bfloat16().view(torch.int16)
    old = served.to("cpu", copy=True).numpy()
    new, payloads = np.zeros_like(old), dict[int, tuple[bytes, bytes]]()
    masters.advance()

    def find() -> list[tuple[torch.Tensor, torch.Tensor]]:
        found = []
        for master, mirror in zip(masters.flat.split(_WINDOW), served.split(_WINDOW), strict=True):
            values = master.bfloat16().view(torch.int16)
            indices = (values != mirror).nonzero().flatten()
            found.append((indices.int().cpu(), values[indices].cpu()))
        return found

    def cast() -> None:
        torch.from_numpy(new).view(torch.bfloat16).copy_(masters.flat)

    changes = find()
    indices = np.concatenate([n * _WINDOW + i.long().numpy() for n, (i, _) in enumerate(changes)])
    values = torch.cat([each for _, each in changes]).numpy()

    def publish(start: int) -> None:
        before, after = old[start : start + _SEGMENT], new[start : start + _SEGMENT]
        own = slice(*indices.searchsorted([start, start + _SEGMENT]))
        np.copyto(after, before)
        new[indices[own]] = values[own]
        payload, _ = _codec.encode(_bytes(before), _bytes(after), "BF16")
        payloads[start] = payload, blake3(_bytes(after)).digest()

    def follow(start: int) -> None:
        np.copyto(after := new[start : start + _SEGMENT], old[start : start + _SEGMENT])
        _codec.decode(payloads[start][0], _bytes(after))
        if blake3(_bytes(after)).digest() != payloads[start][1]:
            raise SystemExit("A payload does not give the new weights.")

    def scatter() -> None:
        for window, (where, what) in zip(served.split(_WINDOW), changes, strict=True):
            window.index_put_((where.to(window.device),), what.to(window.device))

    starts = range(0, old.size, _SEGMENT)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        floors = {
            "blocked": fastest(cast if masters.flat.is_cpu else find),
            "signed": fastest(lambda: list(pool.map(publish, starts))),
            "verified": fastest(lambda: list(pool.map(follow, starts))),
            "taken": fastest(scatter),
        }
    return floors | {"all": sum(floors.values()), "copy": _whole_copy(masters, served, options)}


def _whole_copy(masters: Masters, served: torch.Tensor, options: Namespace) -> float:
    sizes = [tensor.numel() for tensor in masters.tensors.values()]
    targets = dict(zip(masters.tensors, served.view(torch.bfloat16).split(sizes), strict=True))
    with tempfile.TemporaryDirectory(dir=options.weights or options.folder) as folder:

        def copy() -> None:
            path = Path(folder, "model.safetensors")
            save_file({name: each.bfloat16() for name, each in masters.tensors.items()}, path)
            for name, tensor in load_file(path).items():
                targets[name].copy_(tensor.flatten())

        return fastest(copy)


def _bytes(words: np.ndarray) -> memoryview:
    return words.data.cast("B")
