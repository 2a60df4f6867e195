"""Train with TRL's GRPO, through two peers, into a real vLLM under load, and time its pauses.

    VLLM_RIG=.venv-vllm python benchmarks/engine.py [--model ID] [--steps 10] [--lr 3e-6]

It needs the `trl` extra and the rig that `make vllm` installs. A pause runs from the node's call
to pause until the engine has resumed. The ratio comes from an idle engine that is switched to and
fro between the last two steps, with the plug-in and then without.
"""

import argparse
import re
import statistics
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))  # For the rig.

import httpx

import pulsenet
from nodes import Host, comes_true, hosting, print_table, reserved_port
from system.real_vllm.server import PLUG_IN, RIG, Vllm

SWITCHES = 6
CLIENTS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=3e-6)
    options = parser.parse_args()
    if not RIG:
        raise SystemExit("Run `make vllm` once, and set VLLM_RIG=.venv-vllm.")
    with tempfile.TemporaryDirectory() as work, Vllm(Path(work, "vllm.log")) as engine:
        with chain(Path(work), engine.url) as (trainer, peer):
            rows = measure(options, Path(work), trainer, peer, engine)
        print_table([("Figure", "Measured"), *rows])


def measure(
    options: argparse.Namespace, work: Path, trainer: Host, peer: Host, engine: Vllm
) -> list[tuple[str, str]]:
    callback = pulsenet.PublishCallback(trainer.data_dir, fleet=1)
    grpo = grpo_trainer(options, work / "output", callback)
    with pulsenet.Publisher(trainer.data_dir) as publisher:
        publisher.publish(grpo.model, dtype="bf16", tokenizer=grpo.processing_class)
    comes_true(peer.current.exists, 300)
    engine.start(peer.current, *PLUG_IN)
    peer.run("wait", "--ready")
    with load(engine) as answers:
        grpo.train()
    steps = trainer.run("log")["versions"][-options.steps :]
    loaded = pauses(peer)[-options.steps :]

    last = steps[-1]["version"]
    in_place = to_and_fro(trainer, peer, last)
    grpo.model.bfloat16().save_pretrained(work / "final")
    is_equal = engine.holds(work / "final")
    engine.stop()
    engine.start(peer.current)
    peer.run("wait", "--ready")
    reloaded = to_and_fro(trainer, peer, last)

    patched, whole = (statistics.median(s for _, s in each) for each in (in_place, reloaded))
    is_direct = any(each.is_neighbour and each.role == "trainer" for each in peer.status().peers)
    changed = statistics.mean(step["changed"] / step["total"] for step in steps)
    return [
        ("The engine's peer is linked to the trainer", str(is_direct)),
        ("Weights changed in a step, mean", f"{changed:.2%}"),
        ("Steps patched in place", f"{sum(how for how, _ in loaded)} of {options.steps}"),
        ("Requests that failed", f"{answers.count(False)} of {len(answers)}"),
        ("The engine's weights equal the trainer's in BF16", str(is_equal)),
        ("Pause under load, median", f"{statistics.median(s for _, s in loaded):.3f} s"),
        ("Pause in place, idle", f"{patched:.3f} s, {sum(how for how, _ in in_place)} patches"),
        ("Pause for a full reload, idle", f"{whole:.3f} s"),
        ("Full reload / in place", f"{whole / patched:.1f}"),
    ]


@contextmanager
def chain(work: Path, url: str) -> Iterator[tuple[Host, Host]]:
    """The two ends advertise a dead port, so that all passes through the relay between them."""
    with ExitStack() as stack:
        hidden = "--advertise", f"127.0.0.1:{stack.enter_context(reserved_port())}"
        trainer = stack.enter_context(hosting(work / "trainer", "serve", *hidden))
        join = "join", trainer.run("invite")["ticket"], "--peer"
        relay = stack.enter_context(
            hosting(work / "relay", *join, trainer.address(), "--role", "relay")
        )
        own = relay.address(), *hidden, "--engine", f"vllm={url}"
        yield trainer, stack.enter_context(hosting(work / "peer", *join, *own))


def grpo_trainer(options: argparse.Namespace, output: Path, callback: Any) -> Any:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        return [(right in re.findall(r"\d+", text)) - len(text) / 200 for text, right in pairs]

    sums = [{"prompt": f"{a} + {a + 3} =", "answer": str(2 * a + 3)} for a in range(2, 40)]
    config = GRPOConfig(
        str(output),
        max_steps=options.steps,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=8,
        gradient_checkpointing=False,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    )
    dataset = Dataset.from_list(sums)
    return GRPOTrainer(options.model, reward, config, dataset, callbacks=[callback])


@contextmanager
def load(engine: Vllm) -> Iterator[list[bool]]:
    """Keep requests running. Gives, for each, whether it was answered in full."""
    answers, is_over = list[bool](), threading.Event()

    def ask() -> None:
        while not is_over.is_set():
            try:
                choice = engine.complete("The capital of France is", 8)
                answers.append(choice["finish_reason"] == "length")
            except httpx.HTTPError:
                answers.append(False)

    clients = [threading.Thread(target=ask) for _ in range(CLIENTS)]
    for client in clients:
        client.start()
    try:
        yield answers
    finally:
        is_over.set()
        for client in clients:
            client.join()


def to_and_fro(trainer: Host, peer: Host, last: int) -> list[tuple[bool, float]]:
    """It ends on the last step's weights."""
    for version in [last - 1, last] * (SWITCHES // 2):
        peer.run("wait", "--version", trainer.run("rollback", version)["version"])
    return pauses(peer)[-SWITCHES:]


def pauses(peer: Host) -> list[tuple[bool, float]]:
    """For each switch so far, whether it was in place, and its seconds."""
    found = re.findall(r"is served by .*, (\w+).* in ([\d.]+) s", peer.log.read_text())
    return [(how == "patched", float(seconds)) for how, seconds in found]


if __name__ == "__main__":
    main()
