"""Repeat the PULSE paper's study of sparsity on real traces, and time `analyze` against `diff`.

    python benchmarks/sparsity.py study TRACE... [--svg FILE]
    python benchmarks/sparsity.py time OLD_FOLDER NEW_FOLDER [--runs 5]

`study` prints Markdown tables. It counts from the traces alone, with none of pulsenet's code. Runs
are compared over the steps that all of them have, and k steps are a mean over every such window.
The first trace gives the learning rate at which models, k and delays are compared.

`time` takes the best of several runs in one process, so that start-up does not flatter the ratio.
`trace.py checkout` gives a BF16 pair, and `trace.py record --fp32` an FP32 one.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from trace import RUN_FILE, WEIGHTS_FILE, last_step, tensors
from typing import NamedTuple

import numpy as np

from line_plots import Axis, Panel, figure

KS = 1, 2, 4, 8, 16, 30
# The share of weights changed, as the paper has it.
PAPER_BY_K = {"Paper: Qwen 7B": {1: 0.0086, 8: 0.0140, 32: 0.0196}}
PAPER_BY_LR = {"Paper: Qwen 1.5B": {5e-7: 0.0020, 1e-6: 0.0027, 5e-6: 0.0094, 2e-5: 0.04}}


class Run(NamedTuple):
    model: str
    lr: float
    delay: int
    gradients: list[float]  # For each step, the share that is not zero.
    changed: dict[int, list[float]]  # By k, the share of weights changed in each window.


def read_run(trace: Path) -> Run:
    about = json.loads((trace / RUN_FILE).read_text())
    steps, base = len(about["steps"]), tensors(trace / "base" / WEIGHTS_FILE)
    files = [np.load(trace / f"{step:04d}.npz") for step in range(1, steps + 1)]
    counts = {k: np.zeros(steps + 1 - k) for k in KS if k <= steps}
    for name, weights in base.items():
        places = [file[f"{name}:i"] for file in files]
        touched = np.unique(np.concatenate(places))
        states = np.tile(weights.reshape(-1)[touched], (steps + 1, 1))
        for step, (file, where) in enumerate(zip(files, places, strict=True), 1):
            states[step] = states[step - 1]
            states[step, np.searchsorted(touched, where)] = file[f"{name}:v"]
        for k in counts:
            counts[k] += (states[k:] != states[:-k]).sum(1)
    total = sum(weights.size for weights in base.values())
    return Run(
        about["model"].rpartition("/")[2].removesuffix("-Instruct"),
        about["lr"],
        about["delay"],
        [step["gradient_density"] for step in about["steps"]],
        {k: (count / total).tolist() for k, count in counts.items()},
    )


def study(traces: list[Path], svg: Path | None) -> None:
    runs = list(map(read_run, traces))
    shared, usual_lr = min(len(run.gradients) for run in runs), runs[0].lr
    runs.sort(key=lambda run: (run.model, run.delay, run.lr))
    on_policy = [run for run in runs if not run.delay]
    at_usual_lr = [run for run in runs if run.lr == usual_lr]
    plain = [run for run in at_usual_lr if not run.delay]

    print(f"Over the first {shared} steps:\n")
    headings = "Model", "Learning rate", "Delay", "Gradients not zero", "Unchanged", "Range"
    print_table(headings, (step_row(run, shared) for run in runs))
    print(f"Unchanged after k steps, at {short(usual_lr)}:\n")
    print_table(("Model", "Steps", *(f"k = {k}" for k in KS)), map(k_row, plain))
    print(f"By the size of a weight at the start, in {traces[0].name}:\n")
    print_table(("Size", "Share of weights", "Changed in a step"), size_rows(traces[0]))
    if not svg:
        return

    def across(runs: list[Run], setting: str) -> dict[str, dict[float, float]]:
        lines: dict[str, dict[float, float]] = {}
        for run in runs:
            lines.setdefault(run.model, {})[getattr(run, setting)] = fmean(run.changed[1][:shared])
        return lines

    longest = max(plain, key=lambda run: len(run.gradients))
    by_step = {run.model: dict(enumerate(run.changed[1], 1)) for run in plain}
    by_step[f"Gradients of {longest.model}"] = dict(enumerate(longest.gradients, 1))
    by_k = {run.model: {k: fmean(each) for k, each in run.changed.items()} for run in plain}
    delays = sorted({run.delay for run in runs})
    share = Axis("Weights changed", lambda share: f"{100 * share:g}%", is_logarithmic=True)
    ks = Axis("Over k steps", is_logarithmic=True, ticks=[2**power for power in range(6)])
    rates = Axis("Learning rate", short, is_logarithmic=True, ticks=(5e-7, 1e-6, 3e-6, 1e-5, 2e-5))
    panels = [
        Panel(Axis("Step"), share._replace(title="Share"), by_step),
        Panel(ks, share, by_k | PAPER_BY_K),
        Panel(rates, share, across(on_policy, "lr") | PAPER_BY_LR),
        Panel(Axis("Off-policy delay", ticks=delays), share, across(at_usual_lr, "delay")),
    ]
    svg.write_text(figure("Share of BF16 weights changed, and of gradients not zero", panels))


def step_row(run: Run, steps: int) -> list[object]:
    changed = run.changed[1][:steps]
    spread = f"{1 - max(changed):.2%} to {1 - min(changed):.2%}"
    density, unchanged = fmean(run.gradients[:steps]), 1 - fmean(changed)
    return [run.model, short(run.lr), run.delay, f"{density:.2%}", f"{unchanged:.2%}", spread]


def k_row(run: Run) -> list[object]:
    shares = (f"{1 - fmean(run.changed[k]):.2%}" if k in run.changed else "" for k in KS)
    return [run.model, len(run.gradients), *shares]


def size_rows(trace: Path) -> Iterator[list[object]]:
    base, steps = tensors(trace / "base" / WEIGHTS_FILE), range(1, last_step(trace) + 1)
    files = [np.load(trace / f"{step:04d}.npz") for step in steps]
    every, changed = np.zeros((2, 1 << 15))  # By the bits of the magnitude.
    for name, weights in base.items():
        magnitudes = weights.reshape(-1) & 0x7FFF
        places = np.concatenate([file[f"{name}:i"] for file in files])
        every += np.bincount(magnitudes, minlength=every.size)
        changed += np.bincount(magnitudes[places], minlength=every.size) / len(files)
    values = (np.arange(every.size, dtype=np.uint32) << 16).view(np.float32)
    for low, high in pairwise((0, 0.001, 0.01, 0.1, np.inf)):
        within = (low <= values) & (values < high)
        weights, changes = every[within].sum(), changed[within].sum()
        name = f"{low} to {high}" if high < np.inf else f"{low} or more"
        yield [name, f"{weights / every.sum():.1%}", f"{changes / max(weights, 1):.3%}"]


def short(lr: float) -> str:
    return f"{lr:.0e}".replace("e-0", "e-")


def print_table(headings: tuple[str, ...], rows: Iterable[list[object]]) -> None:
    for row in headings, ["---"] * len(headings), *rows:
        print("|", " | ".join(map(str, row)), "|")
    print()


def time_pair(old: Path, new: Path, runs: int) -> None:
    from pulsenet._analysis import series
    from pulsenet._analysis.run import analyze as analyze_run
    from pulsenet._os import pool
    from pulsenet._patch import offline

    def watch(activity: str) -> pool.OnProgress:
        return pool.unwatched

    def diff() -> int:
        with tempfile.TemporaryDirectory() as folder:
            return offline.diff(old, new, Path(folder, "patch"), watch).patch_bytes

    def analyze() -> int:
        opened = series.from_disk([old, new], None, watch, print)
        return analyze_run(opened, watch).saved.steps[0].patch_bytes

    if diff() != analyze():
        raise SystemExit("diff and analyze disagree on the patch's size.")
    best = np.min([(seconds(diff), seconds(analyze)) for _ in range(runs)], axis=0)
    rows = (
        [clock, f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.2f}"]
        for clock, (theirs, ours) in zip(("Wall", "CPU"), best.T, strict=True)
    )
    print_table(("Time", "diff", "analyze", "analyze / diff (at most 2)"), rows)


def seconds(job: Callable[[], object]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    job()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    studying = commands.add_parser("study")
    studying.set_defaults(run=study)
    studying.add_argument("traces", type=Path, nargs="+")
    studying.add_argument("--svg", type=Path)

    timing = commands.add_parser("time")
    timing.set_defaults(run=time_pair)
    timing.add_argument("old", type=Path)
    timing.add_argument("new", type=Path)
    timing.add_argument("--runs", type=int, default=5)

    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
