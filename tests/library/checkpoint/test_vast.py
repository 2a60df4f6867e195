"""Vast input is refused in little memory, and only new input meets the lower limits."""

import json
import random
import weakref

import msgspec
import pytest

from allocation import allocating_under
from pulsenet._checkpoint import batches
from pulsenet._checkpoint.absences import Architecture, missing
from pulsenet._checkpoint.rivals import check_layout
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import Source, manifest_of, open_all
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import limits
from pulsenet._format.layout import decode_layout
from pulsenet._format.manifest import decode_manifest
from pulsenet._os.pool import unwatched
from pulsenet._patch import offline
from pulsenet._patch.diff import write_patch
from pulsenet._views.source import SourceView, open_checkpoint

COUNT = 10_000


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(limits, "SMALL_LAYOUT_BYTES", 0)


def entry(start, size=1, **changes):
    return {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]} | changes


def save(folder, count, extra=(), data=None, **style):
    header = json.dumps({f"w{n}": entry(n) for n in range(count)} | dict(extra), **style).encode()
    folder.mkdir(exist_ok=True)
    path = folder / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(data or count))
    return path


def published(path):
    with open_checkpoint(path, None, unwatched) as view:
        return view.layout


@pytest.mark.parametrize("indent", [None, 1])
def test_batches_add_up_to_the_map_wherever_its_text_looks_like_a_gap(monkeypatch, indent):
    monkeypatch.setattr(batches, "_LEAST_BYTES", 16)
    cuts = 0
    for seed in range(200):
        rng = random.Random(seed)
        words = ["".join(rng.choices('},"\\ aé', k=rng.randrange(6))) for _ in range(60)]
        whole = {a: {b: {}, c: a} for a, b, c in zip(*[iter(words)] * 3, strict=True)}
        text = json.dumps(whole, indent=indent, ensure_ascii=False).encode()

        def read(at, size, text=text):
            return text[at : at + size]

        parts = [*batches.batches(read, len(text), msgspec.json.decode, b"}")]
        assert [item for part in parts for item in part.items()] == [*whole.items()], seed
        cuts += len(parts) - 1
    assert cuts > 100


@pytest.mark.parametrize(
    ("extra", "data", "fault"),
    [
        ({}, COUNT - 1, "is truncated"),
        ({}, COUNT + 1, "trailing bytes"),
        ({"z": entry(5)}, COUNT, "offset 5 overlaps"),
        ({"z": entry(COUNT + 1)}, COUNT + 2, "follows a gap"),
        ({"z": entry(COUNT, dtype="F128")}, COUNT + 1, "unknown dtype"),
        ({"z": entry(COUNT, shape=[2])}, COUNT + 1, "do not fit"),
        ({"z": entry(COUNT, shape=[1] * 65)}, COUNT + 1, "malformed"),
        ({"z": {"dtype": "U8"}}, COUNT, "malformed"),
        ({"z": None}, COUNT, "malformed"),
    ],
)
def test_a_fault_at_the_end_of_a_header_is_found_without_loading_it(tmp_path, extra, data, fault):
    path = save(tmp_path, COUNT, extra, data)
    with allocating_under(2_000_000), pytest.raises(BadDataError, match=fault):
        published(path)


@pytest.mark.parametrize("metadata", [None, {"dtype": "half", "shape": "round", "a": "},"}])
@pytest.mark.parametrize("style", [{"indent": 2}, {"sort_keys": True}])
def test_any_sound_header_passes(tmp_path, metadata, style):
    extra = {"__metadata__": metadata, "empty": entry(7, 0), "one": entry(2000, shape=[])}
    assert len(published(save(tmp_path, 2000, extra, 2001, **style)).tensors) == 2002


def test_the_limit_on_tensors_is_for_all_files_together(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "NEW_TENSORS", 6)
    with open_all({f"{name}.safetensors": save(tmp_path, 3) for name in "abc"}) as descriptors:
        with pytest.raises(BadDataError, match="over the limit of 6 tensors"):
            SourceView(descriptors, None)
        del descriptors["c.safetensors"]
        assert len(SourceView(descriptors, None).layout.tensors) == 6


@pytest.mark.parametrize("limit", ["NEW_TENSORS", "NEW_ENTRY_BYTES", "NEW_INDEX_BYTES"])
def test_what_is_too_vast_to_be_new_still_opens_from_a_manifest_or_a_patch(
    tmp_path, monkeypatch, limit
):
    monkeypatch.setattr(limits, limit, 2)
    old, new, patch = tmp_path / "old", tmp_path / "new", tmp_path / "patch"
    for folder, count in (old, 3), (new, 4):
        save(folder, count, {"__metadata__": {"notes": "a" * 100_000}})
        (folder / "model.safetensors.index.json").write_text(
            '{"weight_map": {"w0": "model.safetensors"}}'
        )
    names = [path.name for path in old.iterdir()]
    with open_all({n: old / n for n in names}) as a, open_all({n: new / n for n in names}) as b:
        before = Source(a)
        base = manifest_of(before.layout, before.read_hashed, unwatched)
        made = write_patch(base, before.read, Source(b), patch, unwatched).manifest

    with pytest.raises(PulsenetError, match="the limit of"):
        offline.diff(old, new, tmp_path / "other", lambda _: unwatched)
    assert offline.apply(old, patch, tmp_path / "out", lambda _: unwatched).hash == made.state.hex()
    assert len(decode_manifest(made.encode()).layout.tensors) == 4


def test_an_index_takes_little_more_than_its_bytes(tmp_path):
    save(tmp_path, 1)
    shards = {f"w{n}": "model.safetensors" for n in range(50_000)} | {"z": "gone.safetensors"}
    size = (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": shards})
    )
    with allocating_under(2 * size), pytest.raises(PulsenetError, match="lacks the shard gone"):
        select(tmp_path)


def test_a_large_layout_is_shared_while_it_is_used_and_then_let_go(tmp_path):
    base, layout = (published(save(tmp_path, count, {"gone": entry(0, 0)})) for count in (9, 2))
    check_layout(layout)
    assert missing(base, layout, Architecture()) is missing(base, layout, Architecture())
    assert decode_layout(bytes(bytearray(layout.encoded))) is layout
    held = weakref.ref(layout)
    del layout
    assert held() is None
