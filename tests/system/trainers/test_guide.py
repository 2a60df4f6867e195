"""The examples in docs/guide/trainers.md do what the page says. The one for FSDP2 is in rank.py."""

import subprocess
import sys
from importlib.metadata import packages_distributions, requires

import pytest
import torch
from packaging.requirements import Requirement
from transformers import AutoModelForCausalLM

import pulsenet
from system.commands.shell import Shell
from system.trainers import equality, models
from system.trainers.bits import bits
from system.trainers.grpo import grpo
from system.trainers.guide import example, run_example


@pytest.fixture
def default_node(node, monkeypatch):
    monkeypatch.setenv("PULSENET_DATA_DIR", str(node))


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("guide")) as shell:
        yield shell


def test_a_trl_script_with_its_own_node_leaves_its_last_step_on_a_peer(shell, monkeypatch):
    monkeypatch.chdir(shell.folder)
    monkeypatch.setenv("PULSENET_DATA_DIR", "own")
    monkeypatch.setenv("PULSENET_LISTEN", "127.0.0.1:0")
    trainer = grpo(models.dense(), shell.folder / "run", [])
    train = trainer.train

    def train_and_join_late():
        train()
        shell.start("late", "join", "--ticket-file", "ticket.txt")

    trainer.train = train_and_join_late
    run_example("TRL and the transformers Trainer", trainer=trainer)
    assert not (shell.folder / "own/node.sock").exists()
    assert not (shell.folder / "ticket.txt").stat().st_mode & 0o007
    loaded = AutoModelForCausalLM.from_pretrained(shell.folder / "late/weights/current")
    assert bits(loaded) == bits(trainer.model, torch.bfloat16)


def test_a_plain_loop_feeds_a_subscriber(default_node):
    model, served = models.dense(), models.dense().bfloat16()
    batches = [{"input_ids": each, "labels": each} for each in torch.randint(2, 30, (3, 2, 5))]
    optimizer = torch.optim.AdamW(model.parameters())
    run_example("Your own loop", model=model, batches=batches, optimizer=optimizer)
    assert run_example("Rollouts in your own process", model=served)["step"] == 3
    assert bits(served) == bits(model, torch.bfloat16)


def test_a_run_under_a_budget_ends_on_the_trained_weights(publisher, subscriber, current, tmp_path):
    trainer = grpo(models.dense(), tmp_path, [], max_steps=2)
    run_example("Under a budget", publisher=publisher, trainer=trainer)
    assert not subscriber.lookup(subscriber.wait() - 1).exact
    assert bits(AutoModelForCausalLM.from_pretrained(current)) == bits(
        trainer.model, torch.bfloat16
    )


def test_lora_goes_merged_and_then_as_an_adapter(publisher, current):
    run_example("LoRA", publisher=publisher, peft_model=models.with_lora(models.dense()))
    names = sorted(path.name for path in current.iterdir())
    assert names == ["adapter_config.json", "adapter_model.safetensors"]


def test_training_through_a_peer_equals_training_on_full_copies(publisher, shell):
    shell.start("peer", "join", publisher.invite("equality", expires=3600))
    feeds = (
        equality.by_full_copies,
        equality.through(publisher, pulsenet.Subscriber(shell.folder / "peer")),
        lambda learner, actor: None,
    )
    start = models.dense()
    copied, patched, stale = (equality.train(start, feed, steps=5, rate=3e-2) for feed in feeds)
    assert patched == copied
    assert all(each != other for each, other in zip(stale, copied, strict=True))


_CLIENT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))  # So that none of them can be imported.
from pulsenet import *
assert "torch" not in sys.modules
import torch
sent, received = {"a": torch.randn(9)}, {"a": torch.zeros(9, dtype=torch.bfloat16)}
with Publisher(sys.argv[1]) as publisher:
    version = publisher.publish(sent, dtype="bf16", block=False).result().version
assert Subscriber(sys.argv[1]).sync(received) == version
assert received["a"].equal(sent["a"].bfloat16())
try:
    Publisher(sys.argv[1], serve=["--listen", "127.0.0.1:0"])
except PulsenetError as error:
    print(error)
"""


def test_the_clients_need_only_what_the_guide_installs(node):
    installed = example("Installing only the clients").split("pip install")[-1].lower().split()
    left_out = {Requirement(each).name.lower() for each in requires("pulsenet")}
    left_out -= {*installed, "torch", "pulsenet", "cffi"}  # PyNaCl brings cffi.
    modules = [
        m for m, (owner, *_) in packages_distributions().items() if owner.lower() in left_out
    ]
    assert {"libp2p", "numba", "trio", "transformers"} <= set(modules)
    said = subprocess.check_output([sys.executable, "-c", _CLIENT, node, *modules], timeout=120)
    assert b"Only pulsenet's clients are installed" in said
