"""Train with the callback while its node is killed and hosts come and go, and print a table.

    python benchmarks/training_run.py [--kills 20] [--seed 1] [--fleet 1] [--keep DIR]

A transformers Trainer trains a tiny random model, under `Publisher(serve=True)`. The nodes are real
processes on loopback, with default settings. The exit status is 1 unless each step made exactly one
version, and every host ends on the last weights.
"""

import argparse
import logging
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from random import Random

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))  # For the model.

import pulsenet
from nodes import Host, comes_true, hosting, print_table, reserved_port
from system.trainers import models
from system.trainers.bits import bits

PATIENCE_SECONDS = 120
MOST_STEPS = 5000
FIRST_HOSTS, NEWCOMERS = 2, 2
STEPS_APART = 3


class Faults(transformers.TrainerCallback):
    """Strikes from a thread of its own, and ends the training a few steps after the last kill."""

    def __init__(
        self, publisher: pulsenet.Publisher, join: Callable[[str], Host], seed: int
    ) -> None:
        self._node, self._join, self._random = publisher._node, join, Random(seed)
        self.hosts = [join(f"host-{number}") for number in range(FIRST_HOSTS)]
        self.step, self.is_over, self.counts = 0, threading.Event(), Counter[str]()

    def on_step_end(self, args, state, control, **trainer) -> None:
        self.step = state.global_step
        control.should_training_stop |= self.is_over.is_set()

    def strike(self, kills: int) -> None:
        arrivals = {kills * (number + 1) // (NEWCOMERS + 2) for number in range(NEWCOMERS)}
        try:
            self._gather_hosts()
            for number in range(kills):
                if number == kills - 1:
                    self._gather_hosts()
                elif number in arrivals:
                    self.hosts.append(self._join(f"host-{len(self.hosts)}"))
                else:
                    self._toggle(self._random.choice(self.hosts))
                self._kill_node(is_early=number % 5 == 3)
            self._let_train()
        finally:
            self.is_over.set()

    def _kill_node(self, is_early: bool) -> None:
        if is_early:
            self._await(lambda: self._node._process.poll() is None, "The node was not restarted.")
        else:
            self._let_train()
        time.sleep(self._random.uniform(0, 0.5))
        (process := self._node._process).kill()
        process.wait()
        self.counts["as it started" if is_early else "in training"] += 1

    def _toggle(self, host: Host) -> None:
        running = [each for each in self.hosts if each.process.poll() is None]
        if host not in running:
            host.start()
        elif len(running) > 1:
            host.kill()
            self.counts["hosts"] += 1

    def _gather_hosts(self) -> None:
        for host in self.hosts:
            if host.process.poll() == -signal.SIGKILL:
                host.start()
        for host in self.hosts:
            self._await(lambda host=host: _is_following(host), f"{host.name} is out of touch.")

    def _let_train(self) -> None:
        goal = self.step + STEPS_APART
        self._await(lambda: self.step >= goal, "Training has stalled.")

    def _await(self, condition: Callable[[], object], failure: str) -> None:
        if not comes_true(lambda: self.is_over.is_set() or condition(), PATIENCE_SECONDS):
            sys.exit(failure)
        if self.is_over.is_set():
            sys.exit("Training ended before the faults did.")


def _is_following(host: Host) -> bool:
    status = host.status()
    return bool(status.version) and any(peer.is_neighbour for peer in status.peers)


def train(folder: Path, model: torch.nn.Module, callbacks: list[object]) -> None:
    tokens = torch.randint(2, model.config.vocab_size, (256, 16))
    settings = transformers.TrainingArguments(
        folder, max_steps=MOST_STEPS, save_strategy="no", logging_strategy="no", use_cpu=True
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=callbacks)
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()


def run(folder: Path, arguments: argparse.Namespace, stack: ExitStack) -> list[str]:
    """Print the table, and return what went wrong."""
    model, began = models.dense(hidden_size=128, intermediate_size=1024), time.monotonic()
    serve = "--listen", f"127.0.0.1:{stack.enter_context(reserved_port())}"
    with pulsenet.Publisher(folder / "trainer", serve=serve) as publisher:
        ticket = publisher.invite()

        def join(name: str) -> Host:
            return stack.enter_context(hosting(folder / name, "join", ticket))

        faults = Faults(publisher, join, arguments.seed)
        with ThreadPoolExecutor(1) as pool:
            striking = pool.submit(faults.strike, arguments.kills)
            try:
                callback = pulsenet.PublishCallback(publisher, fleet=arguments.fleet)
                train(folder / "output", model, [faults, callback])
            finally:
                faults.is_over.set()
        striking.result()
        head = pulsenet.Subscriber(folder / "trainer").wait()
        steps = [publisher.lookup(version).step for version in range(1, head + 1)]

    def has_last_weights(host: Host) -> bool:
        if not comes_true(lambda: host.status().version == head, PATIENCE_SECONDS):
            return False
        loaded = transformers.AutoModelForCausalLM.from_pretrained(host.current)
        return bits(loaded) == bits(model, torch.bfloat16)

    behind = [host.name for host in faults.hosts if not has_last_weights(host)]
    counts, hosts = faults.counts, len(faults.hosts)
    print_table(
        [
            ("Figure", "Measured"),
            ("Weights", f"{model.num_parameters():,}"),
            ("Steps", f"{faults.step}, in {time.monotonic() - began:.0f} s"),
            ("Versions, with the untrained one", str(head)),
            ("Kills of the node in training", str(counts["in training"])),
            ("Kills of the node as it started", str(counts["as it started"])),
            ("Kills of hosts", str(counts["hosts"])),
            ("Hosts on the last weights", f"{hosts - len(behind)} of {hosts}"),
        ]
    )
    broken = [f"{name} does not have the last weights." for name in behind]
    if steps != [*range(faults.step + 1)]:
        broken.append(f"The versions have these steps: {steps}")
    return broken


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fleet", type=float, help="the callback's, to train on policy")
    parser.add_argument("--keep", type=Path, help="a new folder, to keep the nodes' data and logs")
    arguments = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.basicConfig(format="%(asctime)s %(message)s")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    with ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        folder.mkdir(parents=True)
        broken = run(folder.resolve(), arguments, stack)
    sys.exit("\n".join(broken) or None)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
