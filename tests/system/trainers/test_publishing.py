"""What `publish` makes of tensors, and how it goes on in the background."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import pulsenet
from pulsenet._client import publication
from system.trainers.bits import bits

REFUSED = {"a": torch.tensor([torch.nan, torch.inf, 1])}  # The node has --refuse-nonfinite.


@pytest.fixture
def gate(monkeypatch):
    """No publish reaches the node until this is set."""
    gate, publish = threading.Event(), publication.publish
    monkeypatch.setattr(publication, "publish", lambda *given: gate.wait(60) and publish(*given))
    yield gate
    gate.set()


def snapshots():
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if "pulsenet-snapshot" in str(link.readlink()):
                found[link.stat().st_ino] = link.stat().st_size
    return found


def arrived(current):
    return load_file(current / "model.safetensors")


def test_the_weights_may_change_as_soon_as_the_future_is_returned(publisher, gate, current):
    weights = {"a": torch.ones(5)}
    future = publisher.publish(weights, step=4, block=False)
    weights["a"] += 1
    assert not future.done() and not future.cancel()
    gate.set()
    assert future.result().step == 4 and arrived(current)["a"].tolist() == [1] * 5


def test_a_backlog_waits_and_takes_no_second_copy(publisher, gate):
    gc.collect()
    others, weights = snapshots().keys(), {"a": torch.randn(100_000)}
    first = publisher.publish(weights, dtype="bf16", block=False)
    (own,) = snapshots().keys() - others
    weights["a"][:3] += 1
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(publisher.publish, weights, dtype="bf16", block=False)
        with pytest.raises(TimeoutError):
            second.result(0.2)
        gate.set()
        assert second.result().result().changed == 3
    assert snapshots().keys() - others == {own} and snapshots()[own] == first.result().dense_bytes
    publisher.publish({"b": torch.ones(1)})
    assert own not in snapshots()
    publisher.close()
    assert snapshots().keys() <= others


@pytest.mark.parametrize(
    "call", [lambda p: p.publish({"a": torch.ones(3)}), lambda p: p.wait(), lambda p: p.close()]
)
def test_an_error_that_nobody_looked_at_is_raised_once_by_the_next_call(publisher, call):
    publisher.publish(REFUSED, block=False)
    with pytest.raises(pulsenet.PulsenetError, match=r"before this call failed.*NaN"):
        call(publisher)
    publisher.close()


def test_an_error_that_was_taken_is_not_raised_again(publisher):
    assert "NaN" in str(publisher.publish(REFUSED, block=False).exception())
    assert publisher.publish({"a": torch.ones(3)}).total == 3


def test_closing_leaves_no_thread_to_abort_the_exit(publisher, gate):
    threads = []

    def linger(_):
        threads.append(threading.current_thread())
        time.sleep(0.2)

    publisher.publish({"a": torch.ones(3)}, block=False).add_done_callback(linger)
    gate.set()
    publisher.close()
    assert threads and not threads[0].is_alive()


def test_a_closed_publisher_says_so(publisher):
    publisher.close()
    with pytest.raises(pulsenet.UsageError, match="closed"):
        publisher.publish({"a": torch.ones(3)})


@pytest.mark.parametrize("form", [dict, lambda tensors: iter(tensors.items())])
def test_a_dtype_leaves_integers_and_fp8_scales_alone(publisher, current, form):
    kept = {
        "count": torch.tensor([1001]),
        "up.weight": torch.randn(4).to(torch.float8_e4m3fn),
        "up.weight_scale_inv": torch.rand(2),
    }
    cast = {"norm.weight": torch.randn(70_000)}
    publisher.publish(form(kept | cast), dtype=torch.bfloat16)
    assert bits(arrived(current)) == bits(kept) | bits(cast, torch.bfloat16)


def test_a_folder_is_cast_as_its_tensors_are(publisher, tmp_path):
    save_file(tensors := {"a": torch.randn(9)}, tmp_path / "model.safetensors")
    publisher.publish(tensors, dtype="bf16")
    assert publisher.publish(tmp_path, dtype="bf16", block=False).result().changed == 0


def test_the_plan_follows_the_tensors_from_step_to_step(publisher, subscriber):
    a, b = torch.randn(2, 3), torch.randn(2, 3)
    for other in a, b, b.T.contiguous().T, b.T, b.T.double(), a:
        with torch.inference_mode(other is b):
            publisher.publish(sent := {"a": a, "b": other})
        subscriber.sync(received := {name: torch.ones_like(each) for name, each in sent.items()})
        assert bits(received) == bits(sent)


def test_a_state_dict_loses_its_wrappers_prefixes(publisher, current):
    names = "_orig_mod.module.a._checkpoint_wrapped_module.w", "_orig_mod.module.my_orig_mod.w"
    publisher.publish({name: torch.ones(1) for name in names})
    assert sorted(arrived(current)) == ["a.w", "my_orig_mod.w"]


@pytest.mark.parametrize("mark", ["ds_id", "_fsdp_flattened"])
def test_a_flattened_parameter_is_refused(publisher, mark):
    model = torch.nn.Linear(2, 2)
    setattr(model.weight, mark, 1)
    with pytest.raises(pulsenet.UsageError, match="Use FSDP2"):
        publisher.publish(model)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_real_fsdp1_model_is_refused_before_it_is_gathered(publisher, monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu"))
        for model in layer, torch.nn.Sequential(layer):
            with pytest.raises(pulsenet.UsageError, match="Use FSDP2"):
                publisher.publish(model)
    finally:
        dist.destroy_process_group()


def test_a_stream_refills_its_snapshot_until_its_tensors_change(publisher, current):
    def through_one_buffer(tensors):
        buffer = torch.empty(9)
        for name, each in tensors.items():
            yield name, buffer[: len(each)].copy_(each)

    used = []
    for sizes in "a3 b3", "a3 b3", "b3 a3", "b3 a4", "b3 a4 c1", "b3":
        sent = {name: torch.randn(int(size)) for name, size in sizes.split()}
        publisher.publish(through_one_buffer(sent))
        assert bits(arrived(current)) == bits(sent)
        used.append(publisher._outbox._snapshot)
    assert used[0] is used[1] is not used[2]


def test_a_forked_worker_does_not_close_its_parents_publisher(publisher, monkeypatch):
    publisher.publish({"a": torch.ones(1)}, block=False)
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: 0)
        publisher._at_exit()
    assert publisher.publish({"a": torch.zeros(1)}).changed == 1


def test_a_snapshot_that_a_frozen_node_may_yet_read_is_not_refilled(publisher, monkeypatch):
    def freeze(client, open_files, *_):
        with open_files() as files:
            lent.append(os.fdopen(os.dup(files["model.safetensors"]), "rb"))
        raise pulsenet.WaitTimeoutError("The node does not answer.")

    lent = []
    with monkeypatch.context() as patch, pytest.raises(pulsenet.WaitTimeoutError):
        patch.setattr("pulsenet._client.publication.publish", freeze)
        publisher.publish({"a": torch.zeros(4)})
    publisher.publish({"a": torch.ones(4)})
    with lent[0] as file:
        assert file.read().endswith(bytes(16))
