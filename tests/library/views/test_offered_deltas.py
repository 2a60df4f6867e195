"""A node makes a sharded trainer's file from its deltas, and pulls whatever they do not give."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from checkpoints import flip_byte, write_safetensors
from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.socket_file import answer_pulls
from pulsenet._checkpoint.source import Source, manifest_of, open_all
from pulsenet._errors import BadDataError
from pulsenet._format.changeset import Changeset, checksum
from pulsenet._format.delta import MAGIC, Delta
from pulsenet._os.pool import unwatched
from pulsenet._views.base import open_base
from pulsenet._views.deltas import Offered
from pulsenet._views.source import SourceView

MODEL, NAME, DRAFT = "model.safetensors", "model.layers.0.w", "mtp.fc.weight"
OLD, CARRIED = np.arange(20_000, dtype="<u2"), np.full(8, 7, "<u2")
INDICES = np.array([3, 19_999], "<u4")
NEW = OLD ^ np.isin(OLD, INDICES)
DELTA = Delta(NAME, 0, INDICES, OLD[INDICES], NEW[INDICES])


def saved(folder, tensors):
    described = {name: ("BF16", [len(each)], each.tobytes()) for name, each in tensors.items()}
    write_safetensors(folder / MODEL, described)
    (folder / "config.json").write_text(json.dumps({"model_type": "a", "num_hidden_layers": 1}))
    return folder


@pytest.fixture
def published(tmp_path):
    """The version before, which is also the node's --base."""
    with open_all(select(saved(tmp_path / "old", {DRAFT: CARRIED, NAME: OLD})).files) as files:
        source = Source(files)
        return Folder(tmp_path / "old", manifest_of(source.layout, source.read_hashed, unwatched))


def changeset(published, delta=DELTA, **fields):
    sums = np.array([checksum(NEW.data.cast("B"), 4)], np.uint64)
    right = Changeset(published.manifest.state, 4, sums, np.array([False]))
    return right._replace(**fields).encode() + MAGIC + delta.encode()


def offer(published, data):
    """Check the tensors that the node reads. Return whether it pulled any, and its mismatches."""
    step, pulls = saved(published.path.with_name("new"), {NAME: NEW}), []
    (path := step.with_name("changeset")).write_bytes(data)
    file = (step / MODEL).read_bytes()

    def read(offset, buffer):
        buffer[:] = file[offset : offset + len(buffer)]
        pulls.append(offset + len(buffer))

    with ExitStack() as held:
        client, node = map(held.enter_context, socket.socketpair())
        held.enter_context(ThreadPoolExecutor(1)).submit(answer_pulls, client, len(file), read)
        held.callback(node.shutdown, socket.SHUT_RDWR)
        offered = Offered(held.enter_context(path.open()).fileno(), published)
        base = held.enter_context(open_base(published.path, ()))
        view, found = SourceView({MODEL: node.fileno()}, "BF16", base, offered=offered), {}
        for segment in view.layout.segments:
            view.read(segment, buffer := memoryview(bytearray(segment.size)))
            found[segment.tensor and segment.tensor.name] = bytes(buffer)
    assert (found[NAME], found[DRAFT]) == (NEW.tobytes(), CARRIED.tobytes())
    return max(pulls) > len(file) - NEW.nbytes, view.deltas.mismatches


def test_deltas_spare_the_pull_even_where_the_base_adds_tensors(published):
    assert offer(published, changeset(published)) == (False, set())


@pytest.mark.parametrize("fields", [{"base": bytes(32)}, {"replaced": np.array([True])}])
def test_what_the_deltas_do_not_cover_is_pulled(published, fields):
    assert offer(published, changeset(published, **fields)) == (True, set())


@pytest.mark.parametrize(
    "fault",
    [
        {"tensor": "another"},
        {"indices": INDICES[::-1].copy()},
        {"indices": INDICES + 1},
        {"new": NEW[INDICES] ^ 0x8000},
    ],
)
def test_a_wrong_delta_is_named_and_its_segment_is_pulled(published, fault):
    assert offer(published, changeset(published, DELTA._replace(**fault))) == (True, {NAME})


def test_damage_to_the_working_copy_stays_out_of_the_next_version(published):
    flip_byte(published.path / MODEL)
    assert offer(published, changeset(published))[0]


def test_a_malformed_changeset_is_refused(published):
    right, two = changeset(published), {"checksums": np.zeros(2), "replaced": np.zeros(2)}
    for data in (
        b"",
        right[:45],
        right[:-9],
        changeset(published, word=3),
        changeset(published, **two),
    ):
        with pytest.raises(BadDataError, match="list of changes"):
            offer(published, data)


@pytest.mark.parametrize("word", [1, 2, 4])
def test_the_checksum_is_the_polynomial_that_it_says(word):
    data = np.random.default_rng(0).bytes(20_004)
    words = np.frombuffer(data, f"<u{word}").tolist()
    expected = sum(each * pow(0x9E3779B97F4A7C15, n, 2**64) for n, each in enumerate(words))
    assert checksum(memoryview(data), word) == expected % 2**64
