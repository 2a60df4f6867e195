"""Reward against steps and against bytes, for several ways to feed PPO's actors.

    python benchmarks/budget.py [--seeds 12] [--steps 50] [--plot FILE]

It trains the example in examples/ppo. Patches go through the product's own selection and codec, in
this process. Nothing is timed, so a busy machine gives the same figures.
It needs the extra `ppo`.
"""

import argparse
import json
import runpy
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load, save

from line_plots import Axis, Panel, figure
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._format import signing
from pulsenet._format.hashing import digest
from pulsenet._os.pool import unwatched
from pulsenet._store.publication import Offer, publish
from pulsenet._store.replica import Replica
from pulsenet._views.budget.options import check_budget

PPO = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ppo" / "ppo.py"))
CARTS, LONGEST_EPISODE = 32, 500

Weights = dict[str, torch.Tensor]
Send = Callable[[Weights], tuple[Weights, int]]  # What the actors then have, and its bytes.


def full_sync(weights: Weights) -> tuple[Weights, int]:
    return load(file := save(weights)), len(file)


def quantised(weights: Weights) -> tuple[Weights, int]:
    """Every weight at every step, in 8 bits with one scale for each tensor."""
    scales = {name: tensor.abs().max() / 127 for name, tensor in weights.items()}
    bytes_ = {name: (weights[name] / scales[name]).round().to(torch.int8) for name in weights}
    restored = {name: bytes_[name] * scales[name] for name in weights}
    return restored, len(save(bytes_)) + 4 * len(scales)


class Deltas:
    """The difference between two of the trainer's steps, which the actors add to what they have."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._last, self._actors = dtype, {}, {}

    def __call__(self, weights: Weights) -> tuple[Weights, int]:
        last, self._last = self._last, weights
        if not last:
            self._actors, size = full_sync(weights)
            return self._actors, size
        deltas = {name: (weights[name] - last[name]).to(self._dtype) for name in weights}
        self._actors = {name: self._actors[name] + deltas[name].float() for name in weights}
        return self._actors, len(save(deltas))


class Patches:
    """The store of a trainer's node, whose copy is what each patch decodes to, as a peer's is."""

    def __init__(self, folder: Path, **budget: object) -> None:
        home, self._secret = Path(tempfile.mkdtemp(dir=folder)), signing.new_secret()
        (home / "weights").mkdir()
        channel = signing.public_key(self._secret)
        self._replica = Replica(home, home / "weights", channel, keeps_base=True)
        self._path, self._budget = home / "model.safetensors", check_budget(**budget)
        self.fills: list[float] = []  # Of the byte budget, whenever more was waiting.

    def __call__(self, weights: Weights) -> tuple[Weights, int]:
        self._path.write_bytes(save(weights))
        with open_all({self._path.name: self._path}) as descriptors:
            offer = Offer(Source(descriptors), None, {}, budget=self._budget)
            record = publish(self._replica, self._secret, offer, None, unwatched).record
        if record.residual and self._budget.max_patch_bytes:
            self.fills.append(record.patch_bytes / self._budget.max_patch_bytes)
        received = self._replica.current.folder.files[self._path.name].read_bytes()
        return load(received), record.patch_bytes


def methods(folder: Path) -> dict[str, Callable[[], Send]]:
    patches = partial(Patches, folder)
    return {
        "Full sync": lambda: full_sync,
        "Lossless patches": patches,
        "8-bit sync": lambda: quantised,
        "FP32 deltas": partial(Deltas, torch.float32),
        "BF16 deltas": partial(Deltas, torch.bfloat16),
        "--threshold 0.01": partial(patches, threshold=0.01),
        "--top-k 0.05": partial(patches, top_k=0.05),
        **{
            f"--max-patch-bytes {size}": partial(patches, max_patch_bytes=size)
            for size in (1500, 700, 400)
        },
    }


class Run(NamedTuple):
    rewards: list[float]  # After each step, the mean of the latest episodes.
    sent: list[int]
    final: float  # The mean of fresh episodes, with the weights that the actors ended on.
    error: list[float]  # After each sync, the actors' worst weight against the trainer's.
    differing: float  # The share of weights whose bits differ at the end.
    fills: list[float]
    learned: str  # The hash of the trainer's last weights.


def train(send: Send, seed: int, steps: int) -> Run:
    learner, actor = PPO["Learner"](steps, seed), PPO["Actor"](CARTS, seed)
    rewards, sent, error = [], [], []
    for step in range(steps + 1):
        weights = {name: each.clone() for name, each in learner.policy.state_dict().items()}
        received, size = send(weights)
        actor.policy.load_state_dict(received)
        ours, theirs = (torch.cat([w[n].ravel() for n in weights]) for w in (weights, received))
        sent.append(size)
        error.append(float((ours - theirs).abs().max()))
        if step < steps:
            learner.learn([actor.act()])
            rewards.append(float(np.mean(actor.rewards)))
    differing = float((ours.view(torch.int32) != theirs.view(torch.int32)).float().mean())
    fills, learned = getattr(send, "fills", []), digest(save(weights)).hex()
    return Run(rewards, sent, evaluate(received, seed), error, differing, fills, learned)


def evaluate(weights: Weights, seed: int) -> float:
    """Only each cart's first episode counts, or short ones would count more often."""
    actor = PPO["Actor"](100, seed + 1_000_000)
    actor.policy.load_state_dict(weights)
    rollouts = range(-(-LONGEST_EPISODE // PPO["STEPS_PER_ROLLOUT"]))
    counts = torch.cat([actor.act().counts for _ in rollouts])
    return float(counts.cumprod(dim=0).sum(dim=0).float().mean())


def report(results: dict[str, list[Run]]) -> None:
    def spread(values: list[float]) -> str:
        return f"{np.mean(values):.0f} ({min(values):.0f} to {max(values):.0f})"

    full = results["Full sync"]
    print("| Method | Bytes | Final reward | Of full sync | Reward in training | Worst weight |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, runs in results.items():
        share = sum(sum(run.sent) for run in runs) / sum(sum(run.sent) for run in full)
        kept = sum(run.final for run in runs) / sum(run.final for run in full)
        print(
            f"| {name} | {share:.1%} | {spread([run.final for run in runs])} | {kept:.1%} "
            f"| {spread([np.mean(run.rewards) for run in runs])} "
            f"| {max(run.error[-1] for run in runs):.2g} |"
        )
    pairs = zip(results["Lossless patches"], full, strict=True)
    same = sum((a.rewards, a.final, a.learned) == (b.rewards, b.final, b.learned) for a, b in pairs)
    print(f"\nLossless patches give full sync's rewards and bits in {same} of {len(full)} seeds.")
    for name, runs in results.items():
        if fills := [fill for run in runs for fill in run.fills]:
            print(f"{name}: {len(fills)} patches fill {min(fills):.1%} to {max(fills):.1%}.")
        if name.endswith("deltas"):
            early, late = (np.mean([run.error[step] for run in runs]) for step in (1, -1))
            differing = np.mean([run.differing for run in runs])
            print(f"{name}: drift from {early:.2g} to {late:.2g}, in {differing:.1%} of weights.")


def plot(results: dict[str, list[Run]]) -> str:
    reward = Axis("Reward of the latest episodes")
    by_steps = Axis("Steps")
    by_bytes = Axis("kB sent to each actor", is_logarithmic=True, ticks=(3, 10, 30, 100, 300, 1000))
    panels = []
    for is_budget in False, True:
        lines: tuple[dict, dict] = {}, {}
        for name, runs in results.items():
            if name.startswith("--") == is_budget or name == "Full sync":
                rewards = np.mean([run.rewards for run in runs], axis=0)
                kilobytes = np.mean([np.cumsum(run.sent[:-1]) for run in runs], axis=0) / 1000
                lines[0][name] = dict(enumerate(rewards, 1))
                lines[1][name] = dict(zip(kilobytes, rewards, strict=True))
        panels += Panel(by_steps, reward, lines[0]), Panel(by_bytes, reward, lines[1])
    return figure("PPO on CartPole: without a budget (above), and with one (below)", panels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--plot", type=Path, help="An SVG file to write.")
    parser.add_argument("--keep", type=Path, help="A JSON file of finished runs, to go on from.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    kept = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    results: dict[str, list[Run]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options.seeds):
            for name, method in methods(Path(folder)).items():
                if (key := f"{name}, seed {seed}, {options.steps} steps") not in kept:
                    kept[key] = train(method(), seed, options.steps)
                    print(f"{key}: {kept[key].final:.0f}", file=sys.stderr)
                results.setdefault(name, []).append(Run(*kept[key]))
                if options.keep:
                    options.keep.write_text(json.dumps(kept))
    report(results)
    if options.plot:
        options.plot.write_text(plot(results))


if __name__ == "__main__":
    main()
