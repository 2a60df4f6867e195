"""Only changes cross between the host and a device, which is simulated, and no bit goes stale."""

import math

import pytest
import torch
from safetensors.torch import load_file

import pulsenet
from pulsenet._torch import batches, copier, stream, window, writer
from system.trainers import models
from system.trainers.bits import bits
from system.trainers.device import OnDevice, crossing, on_device

BF16 = torch.bfloat16
CHANGE_BYTES, FINGERPRINT_BYTES = 6, 16  # An index and a BF16 value; one segment's check.


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(copier, "WINDOW_BYTES", 2000)


@pytest.fixture
def publisher(node):
    torch.manual_seed(0)
    with pulsenet.Publisher(node, mirror=True) as publisher:
        yield publisher


@pytest.fixture
def trained():
    torch.manual_seed(0)
    return {
        "turned": torch.randn(41, 7, 9).permute(2, 0, 1),
        "b": torch.randn(1501),
        "scalar": torch.tensor(3.0),
        "empty": torch.ones(0, 2),
    }


def train(weights):
    """Changes 14 weights."""
    weights["turned"][4, ::4, 2] += 1
    weights["b"][[0, -1]] += 1
    weights["scalar"] += 1


def arrived(current):
    return bits(load_file(current / "model.safetensors"))


def dense_bytes(weights):
    return 2 * sum(each.numel() for each in weights.values())


def bytes_on_device():
    held = [each.held.untyped_storage() for each in OnDevice.alive.values()]
    return sum({each.data_ptr(): each.nbytes() for each in held}.values())


@pytest.mark.parametrize("has_mirror", [False, True])
@pytest.mark.parametrize("form", [dict, lambda tensors: iter(tensors.items())])
def test_a_publish_moves_only_the_changes(node, current, trained, form, has_mirror):
    there, dense = on_device(trained), dense_bytes(trained)
    with pulsenet.Publisher(node, mirror=has_mirror) as publisher:
        bus = crossing(publisher.publish, form(there), dtype="bf16")
        assert (bus.to_host, bus.to_device) == (dense, 0)
        sums = crossing(publisher.publish, form(there), dtype="bf16").to_host
        assert sums < dense / 5  # They grow as the root of a window, which is tiny here.
        for _ in range(2):
            train(trained)
            bus = crossing(publisher.publish, form(there), dtype="bf16")
            assert bus.to_host == sums + 14 * CHANGE_BYTES
            assert bus.to_device == (0 if has_mirror else dense)
            alone = form is not dict  # A stream's empty tensor has no place in a window.
            assert bus.waits == 2 * math.ceil(dense / copier.WINDOW_BYTES) + alone
            assert arrived(current) == bits(trained, BF16)
        for each in trained.values():
            each.neg_()
        assert crossing(publisher.publish, form(there), dtype="bf16").to_host == dense
        assert arrived(current) == bits(trained, BF16)


def lengthened(items):
    """A stream that starts as the last did, and then needs a new snapshot."""
    return [*items, ("more", OnDevice(torch.ones(1)))]


def miss_one(old, new):
    return (old != new).nonzero().flatten()[1:]


@pytest.mark.parametrize("reorder", [None, list, lengthened])
def test_a_change_that_the_diff_misses_stops_the_publish(
    publisher, current, trained, monkeypatch, reorder
):
    def publish(order=list):
        there = on_device(trained)
        return publisher.publish(iter(order(there.items())) if reorder else there, dtype="bf16")

    last = [publish() for _ in range(2)][-1]
    train(trained)
    trained["b"][5:9] += 1
    with monkeypatch.context() as patch, pytest.raises(pulsenet.PulsenetError, match="add up"):
        patch.setattr(copier, "_differences", miss_one)
        publish(reorder)
    assert publish().version == last.version + 1 and arrived(current) == bits(trained, BF16)


@pytest.mark.parametrize("tamper", [lambda a: a[3:8:4].neg_(), lambda a: a.copy_(a.roll(4))])
def test_a_snapshot_that_parts_from_its_mirror_is_not_signed(publisher, current, tamper):
    trained = {"a": torch.arange(1, 900, dtype=BF16)}
    publisher.publish(on_device(trained))
    tamper(publisher._outbox._snapshot.memory[-400:].view(BF16))
    with pytest.raises(pulsenet.PulsenetError, match="add up"):
        publisher.publish(on_device(trained))
    publisher.publish(on_device(trained))
    assert arrived(current) == bits(trained)


def test_a_stream_that_changes_its_form_loses_no_change(publisher, current, monkeypatch):
    """Its last step shows that `a` is no longer to stay in FP32, once that is in the snapshot."""
    monkeypatch.setattr(stream, "MASTER_LEAD", 10)
    trained = {name: torch.ones(900, dtype=BF16) for name in "xy"} | {"a": torch.ones(99)}
    for step in range(4):
        if step == 3:
            trained["b"] = torch.ones(2000)
        for each in trained.values():
            each[step] += 1
        publisher.publish(iter(on_device(trained).items()), dtype="bf16")
    assert arrived(current) == bits(trained, BF16)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_sync_moves_only_the_changes(publisher, subscriber, trained, dtype):
    served = {name: torch.zeros_like(each, dtype=dtype) for name, each in trained.items()}
    there = on_device(served)
    for steps, changes in (0, None), (1, 14), (0, 0), (3, 3 * 14):
        for _ in range(steps):
            publisher.publish(trained, dtype="bf16")
            train(trained)
        publisher.publish(trained, dtype="bf16")
        bus = crossing(subscriber.sync, there)
        assert bits(served) == bits({k: each.to(BF16) for k, each in trained.items()}, dtype)
        if changes is not None:  # Two of the three tensors have an odd count, which is padded.
            assert bus.to_device == changes * CHANGE_BYTES + steps * 2 * 4
            assert bus.to_host == 3 * FINGERPRINT_BYTES


@pytest.mark.parametrize("make", [models.dense, models.experts, models.rearranged])
def test_a_model_moves_only_its_changes(publisher, make, monkeypatch):
    monkeypatch.setattr(copier, "WINDOW_BYTES", 1 << 20)
    learner = make()
    trained = learner.state_dict()
    on_device(learner)
    for step in range(2):
        for each in trained.values():
            each.view(-1)[step] += 1
        bus = crossing(publisher.publish, learner, dtype="bf16")
    assert bus.to_host < dense_bytes(trained) / 10


def test_random_steps_arrive_bit_for_bit_wherever_the_tensors_are(publisher, subscriber, current):
    """Tensors move on and off the device, and both ends are written to behind the scenes."""
    dtypes = [torch.int8, torch.float8_e4m3fn, torch.int16, torch.int16, torch.int32, torch.int64]
    trained, served = (
        {f"t{n}": torch.zeros(301, 3 + n).to(dtype).T for n, dtype in enumerate(dtypes)}
        for _ in range(2)
    )

    def disturb(tensors, chance):
        for each in tensors.values():
            if torch.rand(()) < chance:  # Few values, so that earlier ones come back.
                each.T.view(torch.uint8)[::100, :2] = torch.randint(2, (4, 2))

    def placed(tensors):
        return {k: OnDevice(each) if torch.rand(()) < 0.9 else each for k, each in tensors.items()}

    for step in range(24):
        disturb(trained, 0.8), disturb(served, 0.2)
        given = placed(trained)
        publisher.publish(given if step < 12 else iter(given.items()))
        assert arrived(current) == bits(trained)
        subscriber.sync(placed(served))
        assert bits(served) == bits(trained)


@pytest.mark.parametrize("form", [dict, lambda tensors: iter(tensors.items())])
def test_a_step_taken_from_the_host_is_not_forgotten(publisher, current, form):
    zeros = {"a": torch.zeros(50)}
    for given in on_device(zeros), on_device(zeros), {"a": torch.ones(50)}, on_device(zeros):
        publisher.publish(form(given))
    assert arrived(current) == bits(zeros)


@pytest.mark.parametrize("dtype", [torch.uint8, BF16, torch.float64])
def test_a_device_and_the_node_agree_on_fingerprints(publisher, subscriber, monkeypatch, dtype):
    """The sizes end inside a word, and after several segments, of which two share a batch."""
    monkeypatch.setattr(batches, "DEVICE_BYTES", 8 << 20)
    sizes = 1, 2, 3, 5, (13 << 20) // dtype.itemsize + 1
    trained = {f"t{size}": torch.arange(size).remainder(251).to(dtype) for size in sizes}
    served = {name: torch.zeros_like(each) for name, each in trained.items()}
    for _ in range(2):
        for each in trained.values():
            each[::100_000] += 1
        publisher.publish(trained)
        bus = crossing(subscriber.sync, on_device(served))
        monkeypatch.setattr(writer.Writer, "_load", None)
    assert bits(served) == bits(trained) and bus.waits == 4 + 3 + 1


def test_a_sign_of_zero_is_a_change(publisher, subscriber):
    trained, served = {"a": torch.zeros(50)}, {"a": torch.zeros(50)}
    for value in 0.0, -0.0:
        trained["a"][7] = value
        publisher.publish(on_device(trained))
        subscriber.sync(on_device(served))
    assert bits(served) == bits(trained)


def interrupt(*_):
    raise KeyboardInterrupt


def test_an_interrupted_publish_leaves_nothing_stale(publisher, current, trained, monkeypatch):
    publisher.publish(there := on_device(trained))
    train(trained)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(copier, "_Found", interrupt)
        publisher.publish(there)
    publisher.publish(there)
    assert arrived(current) == bits(trained)


def test_an_interrupted_sync_says_so_and_is_made_good(publisher, subscriber, trained, monkeypatch):
    served = {name: torch.zeros_like(each) for name, each in trained.items()}
    publisher.publish(trained)
    subscriber.sync(there := on_device(served))
    train(trained)
    publisher.publish(trained)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="half updated"):
        patch.setattr(writer, "put", interrupt)
        subscriber.sync(there)
    subscriber.sync(there)
    assert bits(served) == bits(trained)


@pytest.mark.parametrize(
    "tamper",
    [lambda a: a[3:8:4].neg_(), lambda a: a[:8].copy_(a[:8].roll(4)), lambda a: a[-1:].zero_()],
)
def test_a_sync_undoes_what_a_weaker_hash_would_miss(publisher, subscriber, tamper):
    publisher.publish(trained := {"a": torch.arange(1, 52, dtype=BF16)})
    served = {"a": torch.zeros(51, dtype=BF16)}
    subscriber.sync(there := on_device(served))
    tamper(served["a"])
    subscriber.sync(there)
    assert bits(served) == bits(trained)


def test_small_tensors_share_each_wait_for_the_device(publisher, subscriber, monkeypatch):
    monkeypatch.setattr(copier, "WINDOW_BYTES", 4000)

    def waits(count):
        trained = {f"t{n}": torch.zeros(900 // count) for n in range(count)}
        served = on_device({name: each.clone() for name, each in trained.items()})
        for step in range(2):
            for each in trained.values():
                each[0] = step
            sent, got = (
                crossing(publisher.publish, on_device(trained)),
                crossing(subscriber.sync, served),
            )
        return sent.waits, got.waits

    assert waits(100) == waits(1) == (2, 2)


@pytest.mark.parametrize("options", [{}, {"mirror": True}])
def test_the_device_keeps_one_copy_only_if_asked_and_until_closing(node, current, trained, options):
    there = on_device(trained)
    OnDevice.alive.clear()
    with pulsenet.Publisher(node, **options) as publisher:
        for _ in range(2):
            train(trained)
            publisher.publish(there, dtype="bf16")
        assert bytes_on_device() == bool(options) * dense_bytes(trained)
    assert bytes_on_device() == 0 and arrived(current) == bits(trained, BF16)


def test_a_full_device_gives_its_mirror_up(publisher, current, trained, monkeypatch, caplog):
    room = [OnDevice.clone] * 2

    def clone(tensor):
        if not room:
            raise torch.cuda.OutOfMemoryError
        return room.pop()(tensor)

    monkeypatch.setattr(OnDevice, "clone", clone)
    for _ in range(2):
        train(trained)
        bus = crossing(publisher.publish, on_device(trained), dtype="bf16")
        assert arrived(current) == bits(trained, BF16)
    assert bus.to_device == dense_bytes(trained)
    assert caplog.text.count("no room for a mirror") == 1


def test_a_device_with_no_room_to_compare_moves_the_window_whole(
    publisher, current, trained, monkeypatch
):
    def run_out(*_):
        raise torch.cuda.OutOfMemoryError

    publisher.publish(on_device(trained), dtype="bf16")
    train(trained)
    monkeypatch.setattr(copier, "_differences", run_out)
    assert crossing(publisher.publish, on_device(trained), dtype="bf16").to_host == dense_bytes(
        trained
    )
    assert arrived(current) == bits(trained, BF16)


def test_a_window_waits_for_the_stream_that_filled_it(publisher, monkeypatch):
    """The streams are mocks."""

    class Stream(str):
        def wait_stream(self, other):
            waits.append((self, other))

    def gathered():
        for name in "ab":
            current.append(Stream(name))
            yield name, OnDevice(torch.ones(9))
            current.pop()

    waits, current = [], [Stream("default")]
    monkeypatch.setattr(window, "_current_stream", lambda _: current[-1])
    for _ in range(2):  # The second goes straight into the snapshot.
        publisher.publish(gathered())
    assert waits == [("b", "a"), ("default", "b")]


def test_neither_end_disturbs_a_deterministic_run(publisher, subscriber, trained):
    served = {name: torch.zeros_like(each) for name, each in trained.items()}
    state = torch.get_rng_state()
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(2):
            train(trained)
            publisher.publish(on_device(trained))
            subscriber.sync(on_device(served))
    finally:
        torch.use_deterministic_algorithms(False)
    assert bits(served) == bits(trained) and torch.get_rng_state().equal(state)
