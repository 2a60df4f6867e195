"""The codec's speed in memory, with hashing, against BLAKE3, a copy and zstd."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from trace import last_step
from typing import NamedTuple

import numpy as np
import zstandard
from blake3 import blake3

from baselines import ZSTD_LEVEL
from pulsenet import _codec
from pulsenet._format.layout import Segment
from pulsenet._os.pool import for_each, unwatched
from speed import patches
from speed.limits import seconds
from speed.models import Model, Shapes, Words, dense_steps, expert_shapes
from speed.section import MAIN_TRACE, Options, Results, Table, scratch, size

STEP, RUNS = 25, 5
HASH, COPY, DIFF, APPLY, PACK, UNPACK = "BLAKE3", "Memory copy", "Diff", "Apply", "Pack", "Unpack"
ZSTD, UNZSTD = "zstd", "unzstd"


class Timing(NamedTuple):
    speed: float  # In GB/s of weights.
    output: int  # Bytes.


def section(options: Options) -> Results:
    """Diff and apply in memory, on one core and on two."""
    step = min(STEP, last_step(options.trace))
    one, two = (_on_cores(count, _real, options.trace, step) for count in (1, 2))
    yield Table(
        f"step {step} of {MAIN_TRACE} in memory, in GB/s of weights, the best of {RUNS}. Diff and "
        "apply include hashing the new weights. Pack and unpack are an anchor's, and hash too. "
        "Reading, writing and the publisher's checks of its base and its patch are left out.",
        [
            {
                "Work": job,
                "One core": f"{one[job].speed:.2f}",
                "Of BLAKE3's": f"{one[job].speed / one[HASH].speed:.2f}",
                "Two cores": f"{two[job].speed:.2f}",
                "Two / one": f"{two[job].speed / one[job].speed:.2f}",
            }
            for job in one
        ],
    )


def dense(options: Options) -> Results:
    """A step that changes every weight, against an anchor and a full copy with zstd."""
    rows = []
    for name, (old, new) in dense_steps(Model(options.trace, 0).tile).items():
        shapes, jobs = expert_shapes(new.size, 8), [DIFF, APPLY, PACK, ZSTD, UNZSTD]
        found = _on_cores(1, time_jobs, old, new, shapes, jobs)
        before, after = patches.Checkpoint(old, shapes), patches.Checkpoint(new, shapes)
        with scratch(options.tmpfs) as folder:
            made = patches.diff(before.manifest(), before, after, folder / "patch")
        anchor = found[PACK].output + len(made.manifest.encode())
        rows.append(
            {
                "Step": name,
                "`patch_bytes` / anchor": f"{made.patch.stored_size / anchor:.4f}",
                "/ full copy with zstd": f"{made.patch.stored_size / found[ZSTD].output:.3f}",
                **{job: f"{found[job].speed:.2f}" for job in (DIFF, ZSTD, APPLY, UNZSTD)},
            }
        )
    yield Table(
        f"synthetic steps on {size(new.nbytes)} of real weights. Speeds are one core's, in GB/s of "
        f"weights, the best of {RUNS}. Diff and apply include hashing; zstd, at level "
        f"{ZSTD_LEVEL}, does not.",
        rows,
    )


def time_jobs(old: Words, new: Words, shapes: Shapes, names: list[str]) -> dict[str, Timing]:
    """Jobs take turns, so that other load falls on all alike. Each follows what it undoes."""
    segments = patches.Checkpoint(new, shapes).layout.segments
    replica, payloads = old.copy(), dict[int, bytes]()

    def part(words: Words, segment: Segment) -> memoryview:
        return words.view("u1").data[segment.offset - segments[0].offset :][: segment.size]

    def keep(segment: Segment, payload: bytes) -> int:
        payloads[segment.number] = payload
        return len(payload)

    def diff(segment: Segment) -> int:
        blake3(after := part(new, segment)).digest()
        return keep(segment, _codec.encode(part(old, segment), after, segment.dtype)[0])

    def pack(segment: Segment) -> int:
        blake3(after := part(new, segment)).digest()
        return keep(segment, _codec.pack(after, segment.dtype))

    def decode(segment: Segment) -> int:
        _codec.decode(payloads[segment.number], buffer := part(replica, segment))
        blake3(buffer).digest()
        return segment.size

    def copy(segment: Segment) -> int:
        np.copyto(np.asarray(part(replica, segment)), part(new, segment))
        return segment.size

    def unzstd(segment: Segment) -> int:
        reader = zstandard.ZstdDecompressor().stream_reader(payloads[segment.number])
        return reader.readinto(part(replica, segment))

    jobs: dict[str, Callable[[Segment], int]] = {
        HASH: lambda segment: len(blake3(part(new, segment)).digest()),
        COPY: copy,
        DIFF: diff,
        APPLY: decode,
        PACK: pack,
        UNPACK: decode,
        ZSTD: lambda segment: keep(segment, zstandard.compress(part(new, segment), ZSTD_LEVEL)),
        UNZSTD: unzstd,
    }

    def run(name: str) -> Timing:
        replica[:], outputs = old, list[int]()
        spent = seconds(lambda: for_each(segments, jobs[name], unwatched, outputs.append))
        if name in (COPY, APPLY, UNPACK, UNZSTD) and not np.array_equal(replica, new):
            raise SystemExit(f"{name} did not give the new weights.")
        return Timing(new.nbytes / spent / 1e9, sum(outputs))

    _codec.warm()
    runs = [{name: run(name) for name in names} for _ in range(RUNS)]
    return {name: max(each[name] for each in runs) for name in names}


def _real(trace: Path, step: int) -> dict[str, Timing]:
    model = Model(trace, step - 1)
    old = model.tile.copy()
    model.advance()
    return time_jobs(old, model.tile, model.shapes, [HASH, COPY, DIFF, APPLY, PACK, UNPACK])


def _on_cores(count: int, work: Callable, *arguments: object) -> dict[str, Timing]:
    """In a new process, since pulsenet counts its cores when it is imported."""
    allowed = os.sched_getaffinity(0)
    if len(allowed) < count:
        raise SystemExit(f"This section needs {count} cores. Name the other sections.")
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(work, *arguments).result()
    finally:
        os.sched_setaffinity(0, allowed)
