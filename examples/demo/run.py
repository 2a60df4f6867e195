"""Train a policy by RL while inference peers follow it over pulsenet, then compare their bits."""

import argparse
import signal
import sys

import torch

import faults
import pulsenet
import task
from compare import differing_tensors, read_bf16_safetensors
from display import Display
from hosts import Node, Peer
from learning import LEARNING_RATE, Grpo, supervised_start
from policies import Policy, load_policy
from processes import TIMEOUT_SECONDS, DemoError, Processes, supervised

TOY_STEPS, TOY_QUESTIONS_PER_PEER = 48, 10
LLM_STEPS, LLM_QUESTIONS_PER_PEER = 8, 1
FEWEST_STEPS = 4  # Each fault needs a step of its own.


def demo(processes: Processes, display: Display, model_id: str | None, steps: int) -> bool:
    """Return whether every peer ended with the trainer's weights."""
    display.doing("Starting the trainer")
    trainer = Node(processes, "trainer")
    trainer.start("serve", "--role", "trainer")
    policy = load_policy(model_id)
    size = sum(weight.numel() for weight in policy.model.parameters())
    display.event(f"{model_id or 'A toy transformer'}, {size / 1e6:.1f}M weights.", "bold")
    display.event(f"GRPO at a learning rate of {LEARNING_RATE}, on '{task.question()}'.\n", "bold")

    with pulsenet.Publisher(trainer.data_dir) as publisher:
        ticket = trainer.run("invite").strip()
        peers = [Peer(processes, f"peer-{number}") for number in (1, 2, 3)]
        for peer in peers:
            peer.join(ticket)
            peer.start_inference(model_id)
        if not model_id:
            display.doing("Teaching the toy the form of an answer")
            supervised_start(policy)
        per_peer = LLM_QUESTIONS_PER_PEER if model_id else TOY_QUESTIONS_PER_PEER
        version = train(policy, publisher, peers, display, steps, per_peer)
        publisher.wait(version, fleet=1.0, min_peers=len(peers), timeout=TIMEOUT_SECONDS)
    trainer.stop(signal.SIGTERM)
    display.event("The trainer has gone.")

    display.doing("Starting a fourth peer")
    late = Peer(processes, "peer-4")
    late.join(ticket, "--peer", peers[0].status()["addresses"][0])
    late.start_inference(model_id)
    late.run("wait", "--version", version)
    display.event(f"{late.name} has joined, and has version {version} from its peers.", "green")

    display.summary()
    verdicts = [has_same_bits(peer, policy, version, display) for peer in [*peers, late]]
    return all(verdicts)


def train(
    policy: Policy,
    publisher: pulsenet.Publisher,
    peers: list[Peer],
    display: Display,
    steps: int,
    questions_per_peer: int,
) -> int:
    """The RL loop, with faults along the way. Returns the last version."""
    grpo = Grpo(policy)
    published = publisher.publish(policy.model, step=0, dtype="bf16")
    display.first_version(published)
    steady, killed, corrupted = peers
    for step in range(1, steps + 1):
        display.doing(f"Step {step} of {steps}")
        reward = grpo.step(*collect_rollouts(peers, published.version, questions_per_peer))
        published = publisher.publish(policy.model, step=step, dtype="bf16")
        display.step(published, reward)

        if step == steps // 4:
            faults.kill(killed, published.version, display)
            peers = [steady, corrupted]
        elif step == steps // 2:
            faults.restart(killed, published.version, display)
            peers = [steady, killed, corrupted]
        elif step == steps * 3 // 4:
            faults.corrupt(corrupted, published.version, display)
    return published.version


def collect_rollouts(peers: list[Peer], version: int, count: int) -> tuple[list[str], torch.Tensor]:
    """Have all the peers answer `count` questions each, at once, with that version's weights."""
    questions = []
    for peer in peers:
        questions += [task.question() for _ in range(count)]
        peer.ask(version, questions=questions[-count:])
    return questions, torch.cat([torch.tensor(peer.reply(version)["rollouts"]) for peer in peers])


def has_same_bits(peer: Peer, policy: Policy, version: int, display: Display) -> bool:
    memory_dump = peer.processes.folder / "memory.pt"
    peer.ask(version, save_to=str(memory_dump))
    peer.reply(version)
    expected = dict(policy.model.named_parameters())
    on_disk = differing_tensors(expected, read_bf16_safetensors(peer.weights_file()))
    in_memory = differing_tensors(expected, torch.load(memory_dump))
    if on_disk or in_memory:
        display.event(f"{peer.name} DIFFERS on disk in {on_disk}, in memory in {in_memory}.", "red")
        return False
    display.event(f"{peer.name} has the trainer's bits, on disk and in memory.", "green")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="HF_ID", help="a causal LLM to train instead of the toy")
    parser.add_argument("--steps", type=int, help=f"{TOY_STEPS}, or {LLM_STEPS} with --model")
    arguments = parser.parse_args()
    steps = arguments.steps
    if steps is None:
        steps = LLM_STEPS if arguments.model else TOY_STEPS
    if steps < FEWEST_STEPS:
        parser.error(f"--steps must be at least {FEWEST_STEPS}")

    torch.set_num_threads(1)  # Ten processes share this machine.
    try:
        with supervised() as processes, Display() as display:
            if not demo(processes, display, arguments.model, steps):
                raise DemoError("Some peers' weights differ from the trainer's.")
    except (DemoError, pulsenet.PulsenetError, OSError) as error:
        sys.exit(f"\nThe demo failed. {error}")


if __name__ == "__main__":
    main()
