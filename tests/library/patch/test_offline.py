import os
import random
import shutil

import numpy as np
import pytest

from checkpoints import Run, files_of, flip_byte, write_safetensors
from pulsenet._checkpoint import output
from pulsenet._checkpoint.source import Source, manifest_of, open_all
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format.dtypes import BITS
from pulsenet._format.layout import File, layout_of
from pulsenet._os.pool import unwatched
from pulsenet._patch import offline
from pulsenet._patch.diff import write_patch

FRAMING = 1000  # More than a patch needs for its index, and far less than any tensor here.


def diff(old, new, patch, watch=lambda _: unwatched):
    return offline.diff(old, new, patch, watch)


def apply(old, patch, new, watch=lambda _: unwatched):
    return offline.apply(old, patch, new, watch)


def noise(seed, shape=(100, 100), dtype="BF16"):
    size = int(np.prod(shape)) * BITS[dtype] // 8
    return dtype, list(shape), random.Random(seed).randbytes(size)


def nudged(tensor, *indices):
    data = bytearray(tensor[2])
    for place in indices:
        data[place] ^= 1
    return *tensor[:2], bytes(data)


def save(folder, files):
    for name, content in files.items():
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            write_safetensors(folder / f"{name}.safetensors", content)
    return folder


def everything_in(folder):
    return set(folder.rglob("*")), files_of(folder)


@pytest.fixture
def round_trip(tmp_path):
    def check(before, after):
        old, new = save(tmp_path / "old", before), save(tmp_path / "new", after)
        made = diff(old, new, tmp_path / "patch")
        assert apply(old, tmp_path / "patch", tmp_path / "out").hash == made.hash
        assert files_of(tmp_path / "out") == files_of(new)
        assert made.patch_bytes == (tmp_path / "patch").stat().st_size
        assert made.dense_bytes == sum(map(len, files_of(new).values()))
        return made

    return check


@pytest.fixture
def step(tmp_path):
    run = Run(tmp_path)
    old, new = run.step(), run.step()
    diff(old, new, tmp_path / "patch")
    return old, new, tmp_path / "patch"


@pytest.mark.parametrize("dtype", BITS)
def test_every_dtype_arrives_bit_for_bit(round_trip, dtype):
    old = noise(0, (4, 1001), dtype)
    made = round_trip({"m": {"w": old}}, {"m": {"w": nudged(old, 0, 48, 960)}})
    assert (made.changed, made.total) == (3, 4004)
    assert made.patch_bytes < FRAMING


@pytest.mark.parametrize(("dtype", "kind"), [("F16", "<f2"), ("F32", "<f4"), ("F64", "<f8")])
def test_nan_payloads_signed_zeros_and_denormals_are_changes_like_any_other(
    round_trip, dtype, kind
):
    tiny = np.finfo(kind).smallest_subnormal
    old = dtype, [6], np.array([np.nan, np.nan, 0.0, -0.0, tiny, np.inf], kind).tobytes()
    new = dtype, [6], np.array([np.nan, np.nan, -0.0, -0.0, -tiny, np.nan], kind).tobytes()
    assert round_trip({"m": {"w": old}}, {"m": {"w": nudged(new, 0)}}).changed == 4


def test_a_tensor_of_many_segments_changes_on_both_sides_of_each_cut(round_trip):
    cut = 4 << 20
    old = noise(0, [cut + 3])
    new = nudged(old, 0, cut - 2, cut, 2 * cut - 2, 2 * cut, 2 * cut + 4)
    made = round_trip({"m": {"w": old}}, {"m": {"w": new}})
    assert made.changed == 6
    assert made.patch_bytes < FRAMING


A, B, C, EMPTY = noise(1), noise(2), noise(3, [10]), noise(0, [0, 4])
TWO = {"m": {"a": A, "b": B}}
CHANGES = {
    "nothing": (TWO, TWO, 0),
    "scalar": ({"m": {"s": noise(1, [])}}, {"m": {"s": noise(2, [])}}, 1),
    "empty tensors": ({"m": {"e": EMPTY, "a": A}}, {"m": {"a": A, "e": EMPTY, "f": EMPTY}}, 0),
    "no segment at all": ({"m": {}}, {"m": {"e": EMPTY}}, 0),
    "first segment": ({"m": {}}, {"m": {"c": C}}, 10),
    "split": (TWO, {"1": {"b": nudged(B, 0)}, "2": {"a": nudged(A, 0)}}, 2),
    "merged": ({"1": {"b": B}, "2": {"a": A}}, {"m": {"a": nudged(A, 0), "b": B}}, 1),
    "added": (TWO, {"m": {"c": C, "a": A, "b": B}}, 10),
    "removed": (TWO, {"m": {"b": nudged(B, 0)}}, 1),
    "renamed": (TWO, {"m": {"x": B, "y": A}}, 0),
    "untied": ({"m": {"a": A}}, {"m": {"a": A, "head": A}}, 0),
    "reshaped": (TWO, {"m": {"a": nudged(("BF16", [10_000], A[2]), 0), "b": B}}, 1),
    "resized": (TWO, {"m": {"a": C, "b": B}}, 10),
    "retyped": ({"m": {"c": C}}, {"m": {"c": noise(4, [5], "F32")}}, 5),
    "one name in two files": (
        {"actor/m": {"w": A}, "critic/m": {"w": B}},
        {"actor/m": {"w": nudged(A, 0)}, "critic/m": {"w": nudged(B, 0), "e": EMPTY}},
        2,
    ),
    "other files": (
        TWO | {"config.json": b"[1]", "vocab.json": b"[2]", "merges.txt": b"x"},
        TWO | {"config.json": b"[3]", "vocab.json": b"[2, 2]", "LICENSE": b""},
        0,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_structure_arrives_and_costs_only_what_is_new(round_trip, change):
    before, after, changed = CHANGES[change]
    made = round_trip(before, after)
    assert made.changed == changed
    assert made.patch_bytes < FRAMING


def test_lone_files_give_a_lone_file_whatever_their_names(tmp_path):
    save(tmp_path, {"old": {"a": A}, "copy": {"a": A}, "new": {"a": B}})
    diff(tmp_path / "old.safetensors", tmp_path / "new.safetensors", tmp_path / "patch")
    apply(tmp_path / "copy.safetensors", tmp_path / "patch", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == (tmp_path / "new.safetensors").read_bytes()


def test_links_arrive_as_files_and_training_state_is_left_out(tmp_path, step):
    old, new, patch = step
    snapshot = shutil.copytree(new, tmp_path / "snapshot", copy_function=os.symlink)
    (snapshot / "optimizer.pt").write_bytes(b"moments")
    assert diff(old, snapshot, patch).left_out == ["optimizer.pt"]
    apply(old, patch, tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(new)
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())


def test_an_empty_folder_is_filled_rather_than_replaced(tmp_path, step):
    old, new, patch = step
    (out := tmp_path / "out").mkdir()
    inode = out.stat().st_ino
    apply(old, patch, out)
    assert sorted(os.listdir(out)) == sorted(os.listdir(new))  # noqa: PTH208
    assert (out.stat().st_ino, files_of(out)) == (inode, files_of(new))


FAULTS = {
    "wrong base: it has the hash": lambda old, new, patch: flip_byte(old / "config.json"),
    "already is the result": lambda old, new, patch: shutil.copytree(new, old, dirs_exist_ok=True),
    "lacks the shard": lambda old, new, patch: min(old.glob("model*")).unlink(),
    "is truncated": lambda old, new, patch: os.truncate(min(old.glob("model*")), 500),
    "patch is damaged": lambda old, new, patch: flip_byte(patch),
    "cut short": lambda old, new, patch: os.truncate(patch, 500),
    "is not a patch": lambda old, new, patch: shutil.copy(old / "config.json", patch),
    "does not exist": lambda old, new, patch: patch.unlink(),
    "already exists": lambda old, new, patch: shutil.copytree(old, old.parent / "deep/out"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_apply_names_bad_input_and_writes_nothing(tmp_path, step, fault):
    FAULTS[fault](*step)
    before = everything_in(tmp_path)
    with pytest.raises(PulsenetError, match=fault):
        apply(step[0], step[2], tmp_path / "deep/out")
    assert everything_in(tmp_path) == before


def test_apply_does_not_replace_a_link_that_leads_nowhere(tmp_path, step):
    (tmp_path / "out").symlink_to("gone")
    with pytest.raises(PulsenetError, match="already exists"):
        apply(step[0], step[2], tmp_path / "out")


def damaging(folder, when):
    """A watcher that writes to a checkpoint just as an activity starts."""
    shard = min(folder.glob("model*"))
    os.utime(shard, (1, 1))

    def watch(activity):
        if activity == when:
            flip_byte(shard)
        return unwatched

    return watch


def test_a_base_that_changes_during_apply_is_named_and_leaves_nothing(tmp_path, step):
    old, _, patch = step
    before = set(tmp_path.rglob("*"))
    with pytest.raises(PulsenetError, match="changed while it was read"):
        apply(old, patch, tmp_path / "out", damaging(old, "Applying"))
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("side", [0, 1], ids=["old", "new"])
def test_a_checkpoint_that_changes_during_diff_leaves_the_earlier_patch(tmp_path, step, side):
    before = set(tmp_path.rglob("*")), step[2].read_bytes()
    with pytest.raises(PulsenetError, match="changed while it was read"):
        diff(*step, damaging(step[side], "Comparing"))
    assert (set(tmp_path.rglob("*")), step[2].read_bytes()) == before


def test_diff_never_overwrites_what_is_not_a_patch(tmp_path, step):
    old, new, _ = step
    before = everything_in(tmp_path)
    with pytest.raises(PulsenetError, match="exists and is not a patch"):
        diff(old, new, min(new.glob("model*")))
    assert everything_in(tmp_path) == before


def test_an_output_ends_at_the_first_segment_that_cannot_be_made(tmp_path):
    layout, tried = layout_of([File("huge.txt", 1000 << 22, b"")]), []

    def make(segment, buffer):
        tried.append(segment)
        raise BadDataError("It is bad.")

    with pytest.raises(BadDataError):
        output.write_checkpoint(tmp_path / "out", layout, b"", make, unwatched)
    assert len(tried) < 20


@pytest.mark.parametrize(
    ("taken", "passed_over"),
    [
        ("train_config.json eval.txt dataset_info.json samples/a.md", "trainer_state.json"),
        ("rollouts.json rollout-3.txt replay_buffer.json", "logs/a.txt train_log.txt .a.json"),
        ("notes.md", "vocab_log.txt LICENSE-MODEL a.tokenizer"),  # Today the last two are taken.
    ],
)
def test_a_patch_from_the_first_release_finds_the_files_that_it_was_made_from(
    tmp_path, taken, passed_over
):
    old, new, patch = tmp_path / "old", tmp_path / "new", tmp_path / "patch"
    names = ["model.safetensors", *taken.split()]
    for folder, weights in (old, A), (new, B):
        for path in (folder / name for name in names + passed_over.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_safetensors(path, {"a": weights})
    with open_all({n: old / n for n in names}) as a, open_all({n: new / n for n in names}) as b:
        before = Source(a)
        base = manifest_of(before.layout, before.read_hashed, unwatched)
        write_patch(base, before.read, Source(b), patch, unwatched)

    apply(old, patch, tmp_path / "out")
    assert files_of(tmp_path / "out") == {name: (new / name).read_bytes() for name in names}
