"""`Publisher` and `Subscriber`, with real nodes between them."""

import pytest
import torch
from safetensors.torch import load_file

import pulsenet
from checkpoints import files_of
from system.trainers.bits import bits


class Tied(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(50, width), torch.nn.Linear(width, 50)
        self.head.weight = self.embed.weight
        self.register_buffer("count", torch.randint(1 << 40, ()))


@pytest.fixture
def send(pair):
    """Publish, and return once the peer has it."""

    def send(weights, **options):
        with pulsenet.Publisher(pair.folder / "trainer") as publisher:
            published = publisher.publish(weights, **options)
            assert publisher.wait(published.version, timeout=60) == published.version
        return published

    torch.manual_seed(0)
    return send


@pytest.fixture
def subscriber(pair):
    with pulsenet.Subscriber(pair.folder / "peer") as subscriber:
        yield subscriber


def on_disk(pair):
    return load_file(pair.folder / "peer/weights/current/model.safetensors")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_module_is_cast_once_and_synced_in_place(pair, send, subscriber, dtype):
    trained, served = Tied(), Tied().to(dtype)
    address = served.head.weight.data_ptr()
    published = send(trained, step=3, dtype="bf16", labels={"run": "a"})
    assert subscriber.sync(served) == published.version
    assert bits(served.state_dict()) == bits(trained.bfloat16().to(dtype).state_dict())
    assert served.embed.weight.data_ptr() == address
    assert sorted(on_disk(pair)) == ["count", "embed.weight", "head.bias"]
    found = subscriber.lookup(published.version)
    assert (found.step, found.hash, found.labels) == (3, published.hash, {"run": "a"})


def test_awkward_tensors_keep_every_bit(pair, send, subscriber):
    sent = {
        "several segments": torch.randint(-(2**15), 2**15, (2_200_001,))
        .short()
        .view(torch.bfloat16),
        "transposed": torch.randn(3, 5).T,
        "strided": torch.randn(9)[::2],
        "empty": torch.empty(0, 4),
        "scalar": torch.tensor(-0.0, dtype=torch.float64),
        "flags": torch.tensor([True, False, True]),
        "fp8": torch.randn(7).to(torch.float8_e4m3fn),
    }
    send(sent)
    with torch.inference_mode():
        received = {name: torch.ones_like(tensor) for name, tensor in sent.items()}
    subscriber.sync(received)
    assert bits(received) == bits(sent) == bits(on_disk(pair))


def test_a_generator_may_reuse_its_buffer(pair, send):
    buffer = torch.zeros(4)
    send((name, buffer.add_(1)) for name in "ab")
    assert {name: each[0].item() for name, each in on_disk(pair).items()} == {"a": 1, "b": 2}


def test_tied_tensors_fill_untied_ones(send, subscriber):
    trained = Tied()
    send(trained.state_dict())
    untied = {name: torch.zeros_like(tensor) for name, tensor in trained.state_dict().items()}
    subscriber.sync(untied)
    assert bits(untied) == bits(trained.state_dict())


def test_wrappers_leave_no_trace_in_the_names(pair, send, subscriber):
    trained, served = Tied(), Tied()
    send(torch.compile(torch.nn.DataParallel(trained), backend="eager"))
    subscriber.sync(served)
    assert bits(served.state_dict()) == bits(trained.state_dict())
    send(torch.compile(trained, backend="eager").state_dict().items())
    assert sorted(on_disk(pair)) == ["count", "embed.weight", "head.bias"]


def test_sync_undoes_a_change_made_behind_its_back(send, subscriber):
    trained, served = Tied(), Tied()
    send(trained)
    subscriber.sync(served)
    served.head.bias.data += 1
    subscriber.sync(served)
    assert bits(served.state_dict()) == bits(trained.state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tied(width=9), r"\[50, 8\] in the version"),
        (lambda: Tied().bfloat16(), "published dtype or a wider one, or publish with `dtype`"),
        (lambda: torch.nn.Linear(2, 2), "Only here: 'bias', 'weight'"),
    ],
)
def test_another_model_is_refused_untouched(send, subscriber, make, message):
    send(Tied())
    other = make()
    before = bits(other.state_dict())
    with pytest.raises(pulsenet.UsageError, match=message):
        subscriber.sync(other)
    assert bits(other.state_dict()) == before


def test_a_model_of_another_size_draws_a_note(send, caplog):
    send(Tied())
    for width, notes in (8, 0), (9, 1), (9, 0):
        caplog.clear()
        send(Tied(width))
        assert caplog.text.count("Check that it is the same model") == notes


def test_lookup_tells_whether_a_budget_held_changes_back(send, subscriber):
    versions = [send(Tied(), **budget).version for budget in ({}, {"top_k": 0.1}, {})]
    assert [subscriber.lookup(each).exact for each in versions] == [True, False, True]


@pytest.mark.parametrize("handle", [pulsenet.Publisher, pulsenet.Subscriber])
def test_a_model_or_a_ticket_is_not_taken_for_a_data_folder(pair, handle):
    with pytest.raises(pulsenet.UsageError, match="data folder, not a Tied"):
        handle(Tied())
    ticket = pulsenet.Publisher(pair.folder / "trainer").invite()
    with pytest.raises(pulsenet.UsageError, match="pulsenet join") as error:
        handle(ticket)
    assert ticket[:30] not in str(error.value)


def test_a_folder_is_published_as_it_is(pair, send):
    send(folder := pair.training.step())
    assert files_of(pair.folder / "peer/weights/current") == files_of(folder)


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ({}, {}),
        ("", {}),
        (torch.ones(2), {}),
        ({"a": [1.0]}, {}),
        ({"a": torch.ones(2, device="meta")}, {}),
        ({"a": torch.ones(2)}, {"dtype": "int4"}),
        ({"a": torch.ones(2)}, {"step": 1.5}),
        ({"a": torch.ones(2)}, {"lora": "adapter"}),
        ({"a": torch.ones(2)}, {"lora": "both"}),
        ({"a": torch.ones(2)}, {"tokenizer": "a name"}),
        ({"a": torch.ones(2), "_orig_mod.a": torch.ones(2)}, {}),
        ({"a": torch.ones(2)}, {"labels": {"loss": 0.3}}),
    ],
)
def test_bad_arguments_publish_nothing(pair, send, subscriber, weights, options):
    last = send(Tied()).version
    with pytest.raises(pulsenet.UsageError):
        send(weights, **options)
    assert send(Tied()).version == last + 1


def test_waiting_in_vain_raises_a_timeout(subscriber, tmp_path):
    with pytest.raises(TimeoutError, match="This node has"):
        subscriber.wait(10**6, timeout=0.1)
    with pytest.raises(pulsenet.NoNodeError):
        pulsenet.Subscriber(tmp_path).sync(Tied(), timeout=0.1)


@pytest.mark.parametrize("options", [{"fleet": "0.9"}, {"min_peers": 1.5}])
def test_a_wait_for_what_is_no_share_or_count_is_a_usage_error(pair, options):
    publisher = pulsenet.Publisher(pair.folder / "trainer")
    with pytest.raises(pulsenet.UsageError):
        publisher.wait(timeout=1, **options)
