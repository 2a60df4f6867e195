"""What a budget sends, judged with plain numpy from the files that a real store ends up with."""

import numpy as np
import pytest
from safetensors import deserialize

from allocation import allocating_under
from checkpoints import write_safetensors
from library.format.samples import CHANNEL, SECRET
from pulsenet import PulsenetError
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._os import pool
from pulsenet._store.publication import Offer, publish
from pulsenet._store.replica import Replica
from pulsenet._views.budget import residual
from pulsenet._views.budget.options import check_budget

FILE = "model.safetensors"
# numpy has no BF16, so here it is held as its bits.
DTYPES = {"F16": "f2", "F32": "f4", "F64": "f8", "BF16": "u2", "I32": "i4"}


def stored(values, dtype):
    if dtype == "BF16":
        return (values.astype("f4").view("u4") >> 16).astype("u2")
    return values.astype(DTYPES[dtype])


def floats(array):
    return ((array.astype("u4") << 16).view("f4") if array.dtype == "u2" else array).astype("f8")


def differs(one, other):
    return one.view(f"u{one.itemsize}") != other.view(f"u{one.itemsize}")


class Trainer:
    def __init__(self, folder):
        (folder / "weights").mkdir()
        self.replica = Replica(folder, folder / "weights", CHANNEL, keeps_base=True)
        self.path, self.random = folder / FILE, np.random.default_rng(0)

    def publish(self, tensors, **budget):
        """Return the record. `self.sent` is what peers then have."""
        names = {np.dtype(code): name for name, code in DTYPES.items()}
        saved = {k: (names[v.dtype], [*v.shape], v.tobytes()) for k, v in tensors.items()}
        write_safetensors(self.path, saved)
        with open_all({FILE: self.path}) as descriptors:
            offer = Offer(Source(descriptors), None, {}, budget=check_budget(**budget))
            return publish(self.replica, SECRET, offer, None, pool.unwatched).record

    @property
    def sent(self):
        tensors = deserialize(self.replica.current.folder.files[FILE].read_bytes())
        return {name: np.frombuffer(t["data"], DTYPES[t["dtype"]]) for name, t in tensors}

    def walk(self, steps, dtype="F32", sizes=(3000, 1, 0, 900, 40)):
        """A dense run. It publishes the first state, and yields the others."""
        weights = [self.random.normal(0, 1, size) for size in sizes]
        for step in range(steps + 1):
            weights = [each + self.random.normal(0, 0.02, each.size) for each in weights]
            tensors = {f"layer.{n}": stored(each, dtype) for n, each in enumerate(weights)}
            if step:
                yield tensors
            else:
                self.publish(tensors)


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    return Trainer(tmp_path)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(residual, "_PIECE", 700)


def joined(tensors):
    return np.concatenate([tensors[name] for name in sorted(tensors)])


@pytest.mark.parametrize("dtype", residual.DTYPES)
@pytest.mark.parametrize(
    "budget",
    [
        {"top_k": 0.05},
        {"max_patch_bytes": 900},
        {"threshold": 0.03},
        {"threshold": 0.03, "top_k": 0.05},
    ],
    ids=str,
)
def test_a_weight_is_old_or_new_and_the_record_counts_it(trainer, small_pieces, dtype, budget):
    for tensors in trainer.walk(4, dtype):
        old, new = joined(trainer.sent), joined(tensors)
        record, sent = trainer.publish(tensors, **budget), joined(trainer.sent)
        is_sent, is_held = differs(sent, old), differs(sent, new)
        sizes = abs(floats(new) - floats(old))
        assert not (is_sent & is_held).any()
        assert (record.changed, record.residual) == (is_sent.sum(), is_held.sum())
        assert (record.exact, record.residual_max) == (False, sizes[is_held].max())
        if "top_k" in budget:
            assert record.changed == int(0.05 * record.total)
        if "threshold" in budget:
            assert sizes[is_sent].min() > 0.03
        if budget == {"threshold": 0.03}:
            assert record.residual_max <= 0.03
    record = trainer.publish(tensors)
    assert (record.exact, record.residual, record.residual_max) == (True, 0, 0)
    assert not differs(joined(trainer.sent), new).any()


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_a_patch_fills_its_byte_budget_and_never_passes_it(trainer, dtype):
    for tensors in trainer.walk(15, dtype, sizes=(50_000, *[300] * 8)):
        limit = int(np.exp(trainer.random.uniform(np.log(350), np.log(15_000))))
        record = trainer.publish(tensors, max_patch_bytes=limit)
        assert record.residual and 0.85 * limit <= record.patch_bytes <= limit


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_whole_patch_is_sent_only_if_its_last_byte_fits(trainer, tmp_path_factory, lacking):
    twin = Trainer(tmp_path_factory.mktemp("twin"))
    (same,), (tensors,) = twin.walk(1), trainer.walk(1)
    limit = twin.publish(same).patch_bytes - lacking
    record = trainer.publish(tensors, max_patch_bytes=limit)
    assert record.patch_bytes <= limit and record.exact == (not lacking)


def test_a_budget_that_holds_nothing_back_is_exact(trainer):
    budgets = {"max_patch_bytes": 10**6}, {"top_k": 1}, {"threshold": 1e-30}
    for tensors, budget in zip(trainer.walk(3), budgets, strict=True):
        assert trainer.publish(tensors, **budget).exact
        assert not differs(joined(trainer.sent), joined(tensors)).any()
        assert trainer.publish(tensors, **budget).changed == 0


@pytest.mark.parametrize("budget", [{"top_k": 0.2}, {"max_patch_bytes": 2500}], ids=str)
def test_the_residual_drains_once_the_trainer_rests(trainer, budget):
    (tensors,) = trainer.walk(1)
    records = [trainer.publish(tensors, **budget) for _ in range(7)]
    assert not records[2].exact and records[-1].exact
    assert not differs(joined(trainer.sent), joined(tensors)).any()


def test_a_change_counts_by_its_own_tensors_scale(trainer, small_pieces):
    ones, moves = np.ones(2000, "f4"), np.where(np.arange(2000) % 20, 1.001, 1.1).astype("f4")
    trainer.publish({"large": 1000 * ones, "small": ones / 1000})
    trainer.publish({"large": 1001 * ones, "small": moves / 1000}, top_k=0.03)
    assert (trainer.sent["small"][::20] == (moves / 1000)[::20]).all()


def test_no_weight_starves_beside_larger_changes(trainer, small_pieces):
    """Half are loud at every step. With 800 sent, 80 are swept, so a round takes 50 steps."""
    weights = trainer.random.normal(0, 1, (2, 2000)).astype("f4")
    trainer.publish(dict(zip("ab", weights, strict=True)))
    weights[:, ::2] += 1e-5
    for _ in range(50 + 2):
        weights[:, 1::2] = trainer.random.normal(0, 1, (2, 1000))
        trainer.publish(dict(zip("ab", weights, strict=True)), top_k=0.2)
    assert (joined(trainer.sent)[::2] == weights.ravel()[::2]).all()


def test_what_must_not_wait_arrives_whole(trainer):
    def tensors(step):
        names = "held", "a.norm", "b[0]", "w.weight_scale", f"new.{step}"
        made = {name: trainer.random.normal(0, 1, 50).astype("f4") for name in names}
        made["turned"] = made["held"].reshape((5, 10) if step else (10, 5))
        made["poisoned"] = np.array([np.nan, 1, -np.inf] if step else [1, np.inf, 1], "f4")
        return made | {"counts": np.full(9, step, "i4")}

    trainer.publish(tensors(0))
    record = trainer.publish(new := tensors(1), threshold=100, keep_exact=["*norm", "b[0]"])
    assert [n for n, sent in trainer.sent.items() if sent.tobytes() != new[n].tobytes()] == ["held"]
    assert (record.residual, record.nonfinite) == (50, 2)


def test_extreme_floats_are_held_and_sent_like_any(trainer):
    most = np.finfo("f8").max
    trainer.publish({"huge": np.full(4, most), "zero": np.zeros(4), "gone": np.ones(4)})
    new = {"huge": np.full(4, -most), "zero": -np.zeros(4), "gone": np.zeros(4)}
    records = [trainer.publish(new, top_k=0.25) for _ in range(4)]
    assert [record.residual for record in records] == [9, 6, 3, 0]
    assert records[0].residual_max == most


def test_the_warm_up_is_exact(trainer):
    exact = [trainer.publish(each, top_k=0.1, warm_up=2).exact for each in trainer.walk(4)]
    assert exact == [True, True, False, False]


@pytest.mark.parametrize(
    ("budget", "cause"),
    [
        ({"max_patch_bytes": 50}, r"takes \d+: \d+ for its metadata\."),
        ({"max_patch_bytes": 900, "keep_exact": "*.0"}, r"named as always exact \(layer\.0\), "),
    ],
)
def test_a_budget_that_is_too_small_names_the_cause_and_signs_nothing(trainer, budget, cause):
    (tensors,) = trainer.walk(1)
    with pytest.raises(PulsenetError, match=f"too small.*{cause}") as error:
        trainer.publish(tensors, **budget)
    least = int(str(error.value).split("takes ")[1].split(":")[0].replace(",", ""))
    assert trainer.publish(tensors, **budget | {"max_patch_bytes": least}).version == 2


def test_a_forgotten_cast_is_named_as_what_passes_the_budget(trainer):
    (tensors,) = trainer.walk(1, "BF16")
    masters = {name: floats(each).astype("f4") for name, each in tensors.items()}
    with pytest.raises(PulsenetError, match=r"tensors that were BF16 and are now F32.*--dtype"):
        trainer.publish(masters, max_patch_bytes=900)


def test_a_dense_change_needs_memory_for_no_whole_segment(trainer):
    old, new = (stored(trainer.random.normal(0, 1, 1 << 21), "BF16").data.cast("B") for _ in "on")
    with allocating_under(5 << 20):
        changes = residual.Residual(old, new, "BF16", 0)
        assert changes.graded(scale := changes.scale()).sum() > 2e6
        assert changes.hold_back(residual.Quota(scale, 110, 5000, 5000, 77)).weights > 1e6
