"""The four ranks of test_ranks.py: `four_ranks.py FOLDER SCENE...`. They are forks of one start.

Each scene publishes sparse steps, compares what is signed with the tensors, and counts the bytes
that the kernel says rank 0 has received.
"""

import json
import logging.handlers
import os
import socket
import struct
import sys
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

import pulsenet
from pulsenet._client import connection
from pulsenet._format import control
from pulsenet._torch import copier, shard_map
from system.trainers.bits import bits
from system.trainers.device import OnDevice

FOLDER, COUNT = Path(sys.argv[1]), 4
CURRENT = Path(os.environ["PULSENET_DATA_DIR"], "weights/current")
BYTES_RECEIVED = struct.Struct("128xQ")  # In Linux's `tcp_info`.
NOTES = logging.handlers.BufferingHandler(1000)
FEW, MOST = 0.05, 0.7  # Of the model. Three quarters of it are on the other ranks.


def received():
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        if link.is_socket():
            with socket.fromfd(int(link.name), 0, 0) as each, suppress(OSError):  # If not TCP.
                info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_RECEIVED.size)
                total += BYTES_RECEIVED.unpack(info)[0]
    return total


def on_first(work):
    results = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(results)
    return results[0]


def fsdp2(width=1000):
    model = torch.nn.Sequential(torch.nn.Linear(width, width + 1), torch.nn.Linear(301, 7))
    for module in *model, model:
        fully_shard(module, mesh=init_device_mesh("cpu", (COUNT,)))
    return model.state_dict()


def train(tensors, share=0.01):
    for each in tensors.values():
        own = each._local_tensor if isinstance(each, DTensor) else each
        seeded = torch.Generator().manual_seed(int(torch.randint(1 << 30, ())))  # For replicas.
        own.add_(torch.rand(own.shape, generator=seeded) < share)


def step(publisher, tensors, form=dict, share=0.01, notes=0, **options):
    """Train and publish. Return the share of the model that crossed to rank 0."""
    train(tensors, share)
    expected = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in tensors.items()}
    expected = {
        k: v.bfloat16() if v.is_floating_point() else v.clone() for k, v in expected.items()
    }
    NOTES.flush()
    before = on_first(received)
    future = publisher.publish(form(tensors), dtype="bf16", block=False, **options)
    train(tensors, 0.001)  # It must not show.
    published = future.result()
    crossed = on_first(received) - before
    is_right = on_first(lambda: bits(load_file(CURRENT / "model.safetensors")) == bits(expected))
    assert is_right == published.exact
    assert on_first(lambda: sum("their check" in r.getMessage() for r in NOTES.buffer)) == notes
    return crossed / published.dense_bytes


def streamed(tensors):
    return iter(tensors.items())


def on_devices(tensors):
    moved = {name: each.detach() for name, each in tensors.items()}
    for each in moved.values():
        each._local_tensor = OnDevice(each._local_tensor)
    return moved


def under_a_twentieth_of_an_fsdp2_model_crosses_to_rank_0():
    small, large = fsdp2(), fsdp2(1500)  # Two segments.
    for tensors, form, mirror in (
        (large, dict, False),
        (small, streamed, False),
        (small, on_devices, False),
        (small, on_devices, True),
    ):
        with pulsenet.Publisher(mirror=mirror) as publisher:
            crossed = [step(publisher, tensors, form) for _ in range(3)]
        assert crossed[0] > MOST and max(crossed[1:]) < FEW, crossed


def the_changes_of_any_placement_arrive():
    line, grid = init_device_mesh("cpu", (COUNT,)), init_device_mesh("cpu", (2, 2))
    halves = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    tensors = {
        "columns": distribute_tensor(torch.randn(2101, 1003), line, [Shard(1)]),
        "middle": distribute_tensor(torch.zeros(30, 5, 71, dtype=torch.int8), line, [Shard(1)]),
        "wide": distribute_tensor(torch.zeros(333, dtype=torch.int64), line, [Shard(0)]),
        "one row": distribute_tensor(torch.randn(1, 301), line, [Shard(0)]),
        "blocks": distribute_tensor(torch.randn(71, 93), grid, [Shard(1), Shard(0)]),
        "copied": distribute_tensor(torch.randn(71, 93), grid, [Replicate(), Shard(0)]),
        "on half": distribute_tensor(torch.randn(300, 93), halves["shards"], [Shard(0)]),
        "plain": torch.randn(777),
        "empty": torch.ones(0, 2),
    }
    with pulsenet.Publisher() as publisher:
        assert [step(publisher, tensors) < FEW for _ in range(3)] == [False, True, True]


def on_another_base_all_tensors_go():
    def publish_another():
        with pulsenet.Publisher(collective=False) as other:
            other.publish({k: torch.zeros(v.shape) for k, v in tensors.items()}, dtype="bf16")

    def roll_back():
        back = control.Rollback(pulsenet.Subscriber().wait() - 1)
        connection.Client(None).call(back, control.Publication)

    def be_refused():
        bias = tensors["1.bias"]
        with pytest.raises(pulsenet.PulsenetError, match="NaN"):
            publisher.publish(tensors | {"1.bias": bias * torch.nan}, dtype="bf16")

    tensors = fsdp2()
    with pulsenet.Publisher() as publisher:
        step(publisher, tensors)
        for upset in (
            lambda: on_first(publish_another),
            lambda: on_first(roll_back),
            lambda: step(publisher, tensors, top_k=0.001),
            be_refused,
        ):
            upset()
            assert step(publisher, tensors) > MOST and step(publisher, tensors) < FEW
        for share in 0.1, 0.9:
            assert step(publisher, tensors, share=share) > MOST and step(publisher, tensors) < FEW


def a_repeated_step_is_signed_once():
    def lose_the_answer(client, link, request, *rest):
        answer = ask(client, link, request, *rest)
        if isinstance(request, control.Publish) and not request.is_repeat:
            raise pulsenet.NoNodeError("A mock node has stopped.")
        return answer

    tensors, ask = fsdp2(), connection.Client.ask
    with pulsenet.Publisher() as publisher, pytest.MonkeyPatch.context() as patch:
        step(publisher, tensors)
        first = pulsenet.Subscriber().wait()
        patch.setattr(connection.Client, "ask", lose_the_answer)
        assert step(publisher, tensors) < FEW and step(publisher, tensors) < FEW
        assert pulsenet.Subscriber().wait() == first + 2


def a_wrong_delta_is_never_signed():
    def lose_one(changes):
        return copier.Changes(*(each[1:] for each in changes))

    def misplace(changes):
        return changes._replace(new=changes.new[::-1])

    tensors, deltas = fsdp2(), shard_map.ShardMap._deltas
    with pulsenet.Publisher() as publisher:
        step(publisher, tensors)
        for fault in lose_one, misplace:
            with pytest.MonkeyPatch.context() as patch:
                if dist.get_rank() == 2:
                    wrong = lambda own, changes, fault=fault: deltas(own, fault(changes))  # noqa: E731
                    patch.setattr(shard_map.ShardMap, "_deltas", wrong)
                step(publisher, tensors, notes=1)
            assert step(publisher, tensors) < FEW


def run(rank):
    address, outcomes = f"file://{FOLDER}/store", {}
    dist.init_process_group("gloo", address, timedelta(seconds=120), COUNT, rank)
    logging.getLogger("pulsenet").addHandler(NOTES)
    for scene in sys.argv[2:]:
        torch.manual_seed(0)
        try:
            globals()[scene]()
            outcomes[scene] = "passed"
        except BaseException:
            outcomes[scene] = traceback.format_exc()
            return  # The ranks may be out of step.
        finally:
            (FOLDER / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()


torch.multiprocessing.start_processes(run, nprocs=COUNT, start_method="fork")
