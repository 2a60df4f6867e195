"""Folders that would load as another model than the trainer's are never signed."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from checkpoints import write_safetensors
from pulsenet._checkpoint import steady
from pulsenet._checkpoint.rivals import check_layout
from pulsenet._checkpoint.selection import select
from pulsenet._errors import PulsenetError
from pulsenet._os.pool import scratch, unwatched
from pulsenet._views.source import open_checkpoint

ONE = {"w": ("U8", [4], b"1234")}


def test_an_old_file_beside_newer_shards_is_refused_by_both_names(tmp_path):
    for name in "model", "model-00001-of-00001":
        write_safetensors(tmp_path / f"{name}.safetensors", ONE)
    both = pytest.raises(PulsenetError, match=r"00001\.safetensors and model\.safetensors are two")
    with open_checkpoint(tmp_path, None, unwatched) as source, both:
        check_layout(source.layout)


@pytest.mark.parametrize("value", [1, 2])
def test_a_newer_pickle_is_refused_unless_it_has_the_same_weights(tmp_path, value):
    save_file({"w": torch.ones(3)}, tmp_path / "model.safetensors")
    os.utime(tmp_path / "model.safetensors", (1, 1))
    torch.save({"w": torch.ones(3) * value}, tmp_path / "pytorch_model.bin")
    if value == 1:
        assert [*select(tmp_path).files] == ["model.safetensors"]
    else:
        with pytest.raises(PulsenetError, match=r"pytorch_model\.bin are two saves"):
            select(tmp_path)


def test_a_write_through_a_memory_map_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(steady, "_QUIET_SECONDS", 0)
    write_safetensors(path := tmp_path / "model.safetensors", ONE)
    mapped = np.memmap(path)
    mapped[-1] = 0  # Only a page's first write moves the file's time.
    with open_checkpoint(tmp_path, None, unwatched) as source:
        for segment in source.layout.segments:
            source.read(segment, scratch(segment.size))
        source.check_unchanged()
        mapped[-1] = 1
        with pytest.raises(PulsenetError, match="changed"):
            source.check_unchanged()


def test_shards_of_two_counts_are_one_save_if_their_tensors_differ(tmp_path):
    for name in "00001-of-00001", "00002-of-00002":
        write_safetensors(tmp_path / f"model-{name}.safetensors", {name: ONE["w"]})
    shards = {path.name: path.name for path in tmp_path.iterdir()}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with open_checkpoint(tmp_path, None, unwatched) as source:
        check_layout(source.layout)
        assert len(source.layout.tensors) == 2


def test_an_adapter_that_is_older_than_the_model_beside_it_is_refused(tmp_path):
    for name in "model", "adapter_model":
        write_safetensors(tmp_path / f"{name}.safetensors", ONE)
    assert len(select(tmp_path).files) == 2
    os.utime(tmp_path / "adapter_model.safetensors", (1, 1))
    with pytest.raises(PulsenetError, match=r"adapter_model\.safetensors and model\.safetensors"):
        select(tmp_path)
