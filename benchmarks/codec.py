"""Measure the segment codec alone on real traces, and print a Markdown table.

    python benchmarks/codec.py TRACE... [--steps 1 25 0:30] [--dtype F16]

A step is N, for the patch from N - 1, or A:B, for a merged one. Sizes are payloads with no
framing. Speeds are one core's CPU time, best of several runs, as a share of BLAKE3's speed on the
same bytes. Diff and apply include hashing the new bytes, so 0.5 means "as fast as the hash".
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from trace import last_step, weights_at

import numpy as np
from blake3 import blake3

from baselines import Tensors, entropy_bytes, paper_bytes
from pulsenet import _codec
from pulsenet._format.limits import SEGMENT_BYTES

# Each dtype's name in torch, and the bits of its mantissa.
VIEWS = {
    "BF16": ("bfloat16", 7),
    "F16": ("float16", 10),
    "F32": ("float32", 23),
    "F8_E4M3": ("float8_e4m3fn", 3),
    "F8_E5M2": ("float8_e5m2", 2),
}


def measure(old: Tensors, new: Tensors, dtype: str, runs: int) -> dict[str, str]:
    before, after = list(segments(old)), list(segments(new))
    payloads, counts = zip(*map(_codec.encode, before, after, [dtype] * len(after)), strict=True)
    anchors = [_codec.pack(segment, dtype) for segment in after]
    replica = [memoryview(bytearray(segment)) for segment in before]

    def diff(i: int) -> None:
        _codec.encode(before[i], after[i], dtype)
        blake3(after[i]).digest()

    def apply(i: int) -> None:
        _codec.decode(payloads[i], replica[i])
        blake3(replica[i]).digest()

    jobs: dict[str, Callable[[int], object]] = {
        "Hash": lambda i: blake3(after[i]).digest(),
        "Apply": apply,
        "Diff": diff,
        "Pack": lambda i: _codec.pack(after[i], dtype),
        "Unpack": lambda i: _codec.decode(anchors[i], replica[i]),
    }
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(runs):
        for copy, segment in zip(replica, before, strict=True):
            copy[:] = segment
        for name, job in jobs.items():
            start = time.thread_time()
            for i in range(len(after)):
                job(i)
            best[name] = min(best[name], time.thread_time() - start)
            if name in ("Apply", "Unpack") and not all(map(np.array_equal, replica, after)):
                raise SystemExit(f"{name} did not give the new weights.")

    size, changed, dense = sum(map(len, payloads)), sum(counts), sum(map(len, after))
    hashing = best.pop("Hash")
    return {
        "Changed": f"{changed / sum(tensor.size for tensor in new.values()):.2%}",
        "Bytes": f"{size:,}",
        "Bits a change": f"{8 * size / max(changed, 1):.2f}",
        "Paper's / ours": f"{paper_bytes(old, new) / size:.2f}",
        "Ours / entropy": f"{size / max(entropy_bytes(old, new, VIEWS[dtype][1]), 1):.3f}",
        "Anchor / dense": f"{sum(map(len, anchors)) / dense:.3f}",
        **{name: f"{hashing / seconds:.2f}" for name, seconds in best.items()},
        "BLAKE3 GB/s": f"{dense / hashing / 1e9:.1f}",
    }


def segments(tensors: Tensors) -> Iterator[memoryview]:
    for tensor in tensors.values():
        data = tensor.reshape(-1).view(np.uint8).data
        for start in range(0, len(data), SEGMENT_BYTES):
            yield data[start : start + SEGMENT_BYTES]


def view(trace: Path, step: int, dtype: str) -> Tensors:
    """The trace's BF16 weights at a step, cast to `dtype`."""
    weights = weights_at(trace, step)
    if dtype == "BF16":
        return weights
    import torch

    cast = {}
    for name, words in weights.items():
        tensor = torch.from_numpy(words).view(torch.bfloat16).to(getattr(torch, VIEWS[dtype][0]))
        cast[name] = tensor.view(torch.uint8).numpy().view(f"u{tensor.itemsize}")
    return cast


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("traces", type=Path, nargs="+", metavar="TRACE")
    parser.add_argument("--steps", nargs="+", help="default: the first and the last")
    parser.add_argument("--dtype", choices=VIEWS, default="BF16")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()

    has_heading = False
    for trace in arguments.traces:
        for step in arguments.steps or ["1", str(last_step(trace))]:
            since, _, until = step.rpartition(":")
            old = view(trace, int(since) if since else int(until) - 1, arguments.dtype)
            new = view(trace, int(until), arguments.dtype)
            row = {"Trace": trace.name, "Step": step}
            row |= measure(old, new, arguments.dtype, arguments.runs)
            if not has_heading:
                print("|", " | ".join(row), "|\n|" + " --- |" * len(row))
                has_heading = True
            print("|", " | ".join(row.values()), "|", flush=True)


if __name__ == "__main__":
    main()
