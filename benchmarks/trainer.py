"""What publishing costs a trainer, each figure as a ratio within this run.

    python benchmarks/trainer.py [--model NAME_OR_FOLDER] [--gigabytes GB] [--folder DIR]
                                 [--trace TRACE]

The model is held in FP32 and published in BF16, as TRL does. The rows on the number of tensors use
synthetic weights, of --gigabytes in BF16. Everything runs on the CPU. With a trace from trace.py,
it also counts the bytes that its last step moves to and from a simulated GPU.
"""

import argparse
import ctypes
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))  # For the RL run.

from trace import advance, last_step, weights_at

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import pulsenet
from nodes import TIMEOUT_SECONDS, print_table, running
from system.trainers import device, equality
from system.trainers.bits import bits

REPEATS = 5
Row = tuple[str, ...]


def load(name: str) -> torch.nn.Module:
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def blocked(node: Path, weights: Callable[[], object]) -> tuple[float, float]:
    """For how long the first publish blocks, and the median of the later ones."""
    times, futures = [], []
    with pulsenet.Publisher(node) as publisher:
        for _ in range(1 + REPEATS):
            times.append(
                seconds(
                    lambda: futures.append(publisher.publish(weights(), dtype="bf16", block=False))
                )
            )
            futures[-1].result()
    return times[0], statistics.median(times[1:])


def saving(model: torch.nn.Module, folder: Path) -> float:
    times = []
    for _ in range(REPEATS):
        times.append(seconds(lambda: model.save_pretrained(folder)))
        shutil.rmtree(folder)
    return statistics.median(times)


def timed(figure: str, own: float, other: float, target: str) -> Row:
    return figure, f"{1000 * own:.0f} ms", f"{1000 * other:.0f} ms", f"{own / other:.2f}", target


def blocking_rows(node: Path, name: str, folder: Path) -> list[Row]:
    model, rows = load(name), []
    for dtype in torch.float32, torch.bfloat16:
        saved, (first, later) = saving(model.to(dtype), folder), blocked(node, lambda: model)
        figure = f"Blocked, against save_pretrained, from {dtype}"
        rows += (
            timed(figure, later, saved, "0.5"),
            timed("The same, the first time", first, saved, ""),
        )
    return rows


def client_times(node: Path, count: int, size: int) -> dict[str, float]:
    trained = {f"layers.{n}.weight": torch.randn(size) for n in range(count)}
    first, later = blocked(node, lambda: trained)
    streamed = blocked(node, lambda: iter(trained.items()))[1]
    served, times = {name: each.bfloat16() for name, each in trained.items()}, []
    with pulsenet.Subscriber(node) as subscriber:
        for _ in range(REPEATS):
            for each in served.values():
                each[::200] += 1
            times.append(seconds(lambda: subscriber.sync(served)))
    return {
        "Blocked": later,
        "Blocked the first time": first,
        "Blocked, from a generator": streamed,
        "A sync of 0.5% of the weights": statistics.median(times),
    }


def count_rows(node: Path, gigabytes: float) -> list[Row]:
    weights = int(gigabytes * 1e9 / 2) // 18_000
    few, many = client_times(node, 300, 60 * weights), client_times(node, 18_000, weights)
    return [
        timed(f"{what}: 18,000 tensors against 300, {gigabytes} GB", many[what], few[what], "2")
        for what in few
    ]


def device_rows(node: Path, trace: Path) -> list[Row]:
    last = last_step(trace)
    weights = weights_at(trace, last - 1)
    trained = {k: torch.from_numpy(each).view(torch.bfloat16) for k, each in weights.items()}
    served = {name: torch.zeros_like(each) for name, each in trained.items()}
    with (
        pulsenet.Publisher(node, mirror=True) as publisher,
        pulsenet.Subscriber(node) as subscriber,
    ):
        for steps in range(0), range(last, last + 1):
            advance(weights, trace, steps)
            sent = device.crossing(publisher.publish, device.on_device(trained)).to_host
            got = device.crossing(subscriber.sync, device.on_device(served)).to_device
    if bits(served) != bits(trained):
        raise SystemExit("The weights differ after crossing the simulated device.")
    dense = sum(each.nbytes for each in trained.values())
    return [
        (figure, f"{size / 1e6:.1f} MB", f"{dense / 1e6:.0f} MB", f"{size / dense:.3f}", "")
        for figure, size in (
            ("Moved from a simulated GPU by a publish with a mirror, against the model", sent),
            ("Moved to it by a sync", got),
        )
    ]


def resident(field: str) -> int:
    """It counts shared memory, and the snapshot is mapped in full."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def extra_memory(node: Path, name: str, rank: int, ranks: int, store: Path) -> tuple[int, int]:
    """How far three publishes raise this process's peak, and the size of its shard in BF16."""
    model = load(name)
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
        for layer in (m for m in model.modules() if "DecoderLayer" in type(m).__name__):
            fully_shard(layer)
        fully_shard(model)
    shards = [each.to_local() if ranks > 1 else each for each in model.parameters()]
    for shard in shards:
        shard.data.mul_(1)  # So that what is mapped from the model's file is resident already.
    with pulsenet.Publisher(node) as publisher:
        publisher.publish({"warm-up": torch.ones(1)}, dtype="bf16")  # It imports code.
        ctypes.CDLL(None).malloc_trim(0)  # Or memory that loading freed would hide some.
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        for _ in range(3):
            publisher.publish(model, dtype="bf16", block=False)
    extra = resident("VmHWM") - before
    if ranks > 1:
        dist.destroy_process_group()
    return extra, 2 * sum(shard.numel() for shard in shards)


def memory_rows(node: Path, name: str, ranks: int, store: Path) -> list[Row]:
    rows = []
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(extra_memory, node, name, rank, ranks, store) for rank in range(ranks)]
        for rank, job in enumerate(jobs):
            extra, shard = job.result(TIMEOUT_SECONDS)
            who = f"FSDP2 rank {rank} of {ranks}" if ranks > 1 else "one process"
            sizes = f"{extra / 1e6:.0f} MB", f"{shard / 1e6:.0f} MB", f"{extra / shard:.2f}"
            rows.append((f"Extra memory, against a BF16 shard, {who}", *sizes, "1"))
    return rows


def equality_rows(node: Path, peer: Path, name: str, steps: int) -> list[Row]:
    start = load(name)
    with pulsenet.Publisher(node) as publisher:
        feeds = equality.by_full_copies, equality.through(publisher, pulsenet.Subscriber(peer))
        copied, patched = (equality.train(start, feed, steps, rate=1e-5) for feed in feeds)
    verdicts = (
        "identical" if a == b else "DIFFERENT" for a, b in zip(copied, patched, strict=True)
    )
    return [
        (f"The {what} of {steps} RL steps, against full copies", verdict, "", "", "identical")
        for what, verdict in zip(equality.Run._fields, verdicts, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="For the nodes and for save_pretrained.")
    parser.add_argument("--trace", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as temporary:
        folder, name = Path(temporary), given.model
        with running(folder / "synthetic", "serve") as trainer:
            counts = count_rows(trainer.data_dir, given.gigabytes)
        shutil.rmtree(trainer.data_dir, ignore_errors=True)
        with running(node := folder / "trainer", "serve") as trainer:
            rows = blocking_rows(node, name, folder / "saved") + counts
            rows += device_rows(node, given.trace) if given.trace else []
            for ranks in 1, 2:
                rows += memory_rows(node, name, ranks, folder / "store")
            with running(folder / "peer", "join", trainer.run("invite")["ticket"]) as peer:
                rows += equality_rows(node, peer.data_dir, name, given.steps)
    print_table([("Figure", "pulsenet", "Against", "Ratio", "Target"), *rows])
    if any("DIFFERENT" in row for row in rows):
        raise SystemExit("Training through pulsenet differs from training on full copies.")


if __name__ == "__main__":
    main()
