"""What `sync` writes, and what it says when it cannot finish."""

import mmap
import multiprocessing
import os
import pkgutil
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.multiprocessing.reductions import StorageWeakRef

import pulsenet
from checkpoints import flip_byte
from pulsenet._checkpoint.folder import Folder
from system.trainers import models
from system.trainers.bits import bits
from system.trainers.device import on_device


def test_only_the_weights_that_differ_are_written(publisher, subscriber, tmp_path):
    """A page of a private mapping stops following its file once anything is written to it."""
    pages = torch.zeros(4, mmap.PAGESIZE // 4)
    (path := tmp_path / "zeros").write_bytes(bytes(pages.nbytes))
    served = torch.from_file(str(path), shared=False, size=pages.numel()).view(pages.shape)
    publisher.publish({"a": pages})
    subscriber.sync({"a": served})
    pages[2, 5] = -0.0
    publisher.publish({"a": pages})
    subscriber.sync({"a": served})
    assert bits({"a": served}) == bits({"a": pages})
    with path.open("r+b") as file:
        file.write(torch.ones_like(pages).numpy().tobytes())
    assert served[:, 0].tolist() == [1, 1, 0, 1]


@pytest.fixture
def loaded(monkeypatch):
    """The tensors of which a segment has been read from the version's folder."""
    names, read = [], Folder.read

    def note(folder, segment, buffer):
        names.extend([segment.tensor.name] if segment.tensor else [])
        read(folder, segment, buffer)

    monkeypatch.setattr(Folder, "read", note)
    return names


def nudge(tensors):
    for each in tensors.values():
        each.detach().view(-1)[torch.randint(each.numel(), (3,))] += 1


@pytest.mark.parametrize("place", [lambda model: model, on_device], ids=["host", "device"])
@pytest.mark.parametrize("make", [models.dense, models.experts])
def test_a_model_takes_steps_without_reading_the_version(
    publisher, subscriber, loaded, make, place
):
    learner, served = make(), make()
    tensors = served.state_dict()
    publisher.publish(learner)
    subscriber.sync(place(served))
    loaded.clear()
    for steps in 1, 0, 3:
        for _ in range(steps):
            nudge(learner.state_dict())
            publisher.publish(learner)
        subscriber.sync(served)
        assert bits(tensors) == bits(learner.state_dict()) and not loaded


def stepped(model):
    model[0].weight.grad = torch.ones(8, 8)
    torch.optim.SGD(model.parameters(), lr=1).step()


TAMPERING = {
    "data": lambda model: model[0].weight.data[3, 3:4].neg_(),
    "numpy": lambda model: model[0].weight.detach().numpy().fill(0),
    "optimizer": stepped,
    "state": lambda model: model.load_state_dict({"0.weight": torch.ones(8, 8)}, strict=False),
    "new memory": lambda model: setattr(model[0].weight, "data", torch.ones(8, 8).T),
    "below BF16": lambda model: model[0].weight.data.view(torch.int32)[0, :1].add_(1),
}


@pytest.mark.parametrize("tamper", TAMPERING.values(), ids=TAMPERING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_behind_its_back_is_undone(publisher, subscriber, loaded, tamper, dtype):
    served = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    trained = {name: torch.randn_like(each).to(dtype) for name, each in served.state_dict().items()}
    publisher.publish(trained)
    subscriber.sync(served)
    for is_new in False, True:
        tamper(served)
        if is_new:
            for each in trained.values():
                each.view(-1)[-1] += 1
            publisher.publish(trained)
        loaded.clear()
        subscriber.sync(served)
        assert bits(served.state_dict()) == bits(trained, torch.float32) and loaded == ["0.weight"]


@pytest.mark.parametrize("place", [dict, on_device], ids=["host", "device"])
def test_a_damaged_delta_gives_no_wrong_bits(publisher, subscriber, current, loaded, place):
    """It is damaged in each field, then cut short, and then gone."""
    trained, served = {"a": torch.zeros(100).bfloat16()}, {"a": torch.zeros(100).bfloat16()}
    publisher.publish(trained)
    subscriber.sync(place(served))
    flips = [partial(flip_byte, offset=at) for at in (16, 20, 32, 39, 48, 51, 64)]
    for damage in *flips, partial(os.truncate, length=60), os.unlink:
        trained["a"][7] += 1
        publisher.publish(trained)
        delta = max(
            current.resolve().parent.glob("*.delta"), key=lambda path: path.stat().st_mtime_ns
        )
        damage(delta)
        loaded.clear()
        subscriber.sync(place(served))
        assert bits(served) == bits(trained) and loaded == ["a"]


def test_nothing_of_the_model_is_kept(publisher, subscriber):
    publisher.publish({"a": torch.ones(1000)})
    subscriber.sync(served := {"a": torch.zeros(1000)})
    storage = StorageWeakRef(served.pop("a").untyped_storage())
    assert storage.expired()


def test_versions_may_be_skipped_into_a_tensor_of_any_strides(publisher, subscriber):
    trained = {"a": torch.randn(3, 701, 503)}  # A segment ends inside a row.
    served = {"a": torch.zeros(503, 3, 1402).permute(1, 2, 0)[:, ::2]}
    publisher.publish(trained)
    first = subscriber.sync(served)
    for step in range(3):
        trained["a"][step, ::7] += 1
        publisher.publish(trained)
    assert subscriber.sync(served) == first + 3
    assert served["a"].equal(trained["a"])


def test_a_head_that_differs_is_not_lost_in_a_tie(publisher, subscriber):
    tied = dict.fromkeys(("embed", "head"), torch.zeros(3))
    publisher.publish({"embed": torch.ones(3), "head": torch.ones(3)})
    subscriber.sync(tied)
    publisher.publish({"embed": torch.full((3,), 2.0), "head": torch.ones(3)})
    with pytest.raises(pulsenet.UsageError, match="differ in the version and are tied here"):
        subscriber.sync(tied)
    assert tied["embed"].tolist() == [1, 1, 1]


def test_a_checkpoint_saved_from_a_wrapped_model_fits_the_bare_one(publisher, subscriber, tmp_path):
    save_file({"module._orig_mod.a": torch.ones(2)}, tmp_path / "model.safetensors")
    publisher.publish(tmp_path)
    subscriber.sync(served := {"a": torch.zeros(2)})
    assert served["a"].tolist() == [1, 1]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError, PermissionError])
@pytest.mark.parametrize("failing", "ab")
def test_a_half_updated_model_is_called_so(publisher, subscriber, monkeypatch, fault, failing):
    def read_or_fail(folder, segment, buffer, read=Folder.read_checked):
        if segment.tensor.name == failing:
            raise fault
        return read(folder, segment, buffer)

    # Of two dtypes, so that they are written one after the other.
    publisher.publish(trained := {"a": torch.ones(2), "b": torch.ones(2).half()})
    served = {name: torch.zeros_like(each) for name, each in trained.items()}
    with monkeypatch.context() as patch, pytest.raises((fault, pulsenet.PulsenetError)) as raised:
        patch.setattr(Folder, "read_checked", read_or_fail)
        subscriber.sync(served)
    said = f"{raised.value} {getattr(raised.value, '__notes__', '')}"
    assert ("half updated" in said) == bool(served["a"].any()) == (failing == "b")
    subscriber.sync(served)
    assert bits(served) == bits(trained)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("during", ["pulsenet._os.files.read_into", "pulsenet._os.lease.hold"])
def test_a_child_forked_during_sync_has_nothing_of_the_version(
    publisher, subscriber, current, monkeypatch, during
):
    """The fork comes from another thread, while the file or the lease is open."""
    real, workers, forked = pkgutil.resolve_name(during), [], threading.Event()
    context = multiprocessing.get_context("fork")
    started, done = context.Event(), context.Event()

    def fork():
        workers[0].start()
        forked.set()

    def fork_meanwhile(*arguments):
        result = real(*arguments)
        if not workers:
            workers.append(context.Process(target=lambda: (started.set(), done.wait(60))))
            threading.Thread(target=fork).start()
            forked.wait(0.2)
        return result

    def opened(pid):
        links = Path(f"/proc/{pid}/fd").iterdir()
        return {os.path.realpath(link).replace(str(pid), "") for link in links}

    publisher.publish({"a": torch.ones(3)})
    before = opened(os.getpid())
    monkeypatch.setattr(during, fork_meanwhile)
    subscriber.sync({"a": torch.zeros(3)})
    try:
        assert started.wait(60)
        new = opened(workers[0].pid) - before
        assert [each for each in new if "socket" in each or str(current.parent) in each] == []
    finally:
        done.set()
        forked.wait(60)
        workers[0].join()
