"""The speed benchmark's shortcuts give what real files would."""

import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoints import write_safetensors
from pulsenet._os.pool import unwatched
from pulsenet._patch import offline

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SHAPES = {"wide": (7, 3584), "bias": (512,), "tall": (900, 64)}  # Over eight tiles.


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.delitem(sys.modules, "trace", raising=False)  # Python has one of that name.
    random = np.random.default_rng(0)
    weights = random.integers(0x3A00, 0x3E00, 10_000, np.uint16)
    (tmp_path / "base").mkdir()
    tensors = {"w": ("BF16", [100, 100], weights.tobytes())}
    write_safetensors(tmp_path / "base" / "model.safetensors", tensors)
    where = np.flatnonzero(random.random(weights.size) < 0.02)
    np.savez(tmp_path / "0001.npz", **{"w:i": where, "w:v": weights[where] + 1})
    return tmp_path


def test_a_streamed_step_weighs_what_the_same_step_in_files_does(trace):
    from trace import tensors

    from baselines import paper_bytes, paper_bytes_of
    from speed import patches, streaming
    from speed.models import Model

    models = [Model(trace, step, SHAPES) for step in (0, 1)]
    files = [trace / "old.safetensors", trace / "new.safetensors"]
    for model, file in zip(models, files, strict=True):
        model.save(file)
    expected = offline.diff(*files, trace / "from-files", lambda _: unwatched)

    old, new = (patches.Checkpoint(model.tile, SHAPES) for model in models)
    made = patches.diff(old.manifest(), old, new, trace / "streamed")
    patches.apply(old.manifest(), old, trace / "streamed", made.manifest)
    assert (made.patch.stored_size, made.changed) == (expected.patch_bytes, expected.changed)
    assert made.manifest.state.hex() == expected.hash
    changes = streaming.tiled_changes(*(model.tile for model in models), SHAPES)
    assert paper_bytes_of(changes) == paper_bytes(*map(tensors, files))
