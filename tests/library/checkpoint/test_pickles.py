import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from pulsenet import PulsenetError
from pulsenet._checkpoint import unpickler
from pulsenet._checkpoint.pickles import open_converted
from pulsenet._checkpoint.selection import select

NAME = "pytorch_model.bin"


def test_pickled_shards_become_safetensors(tmp_path):
    weight = torch.arange(12.0).reshape(3, 4)
    first = {"tied": weight, "too": weight, "turned": weight.T, "column": weight[:1, 1]}
    second = {"half": weight.bfloat16(), "step": torch.tensor(1001), "empty": torch.ones(0)}
    names = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]
    torch.save(first, tmp_path / names[0])
    torch.save(second, tmp_path / names[1], _use_new_zipfile_serialization=False)
    shards = dict.fromkeys(first, names[0]) | dict.fromkeys(second, names[1])
    (tmp_path / f"{NAME}.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text("{}")

    with open_converted(select(tmp_path).files) as descriptors:
        files = {name: os.pread(each, 1 << 20, 0) for name, each in descriptors.items()}
    index = json.loads(files.pop("model.safetensors.index.json"))["weight_map"]
    assert files.pop("config.json") == b"{}"
    assert list(files) == [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for name, tensor in (first | second).items():
        torch.testing.assert_close(load(files[index[name]])[name], tensor, rtol=0, atol=0)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code(tmp_path):
    torch.save({"w": Touches(tmp_path / "ran")}, tmp_path / NAME)
    refusal = pytest.raises(PulsenetError, match=f"^{NAME} is damaged, or holds objects")
    with refusal, open_converted(select(tmp_path / NAME).files):
        pass
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "kept_bytes", "fault"),
    [
        ({"w": torch.ones(99)}, 500, "cut short"),
        ({"w": torch.ones(99)}, 0, "cut short"),
        ([torch.ones(1)], None, "not a state dict"),
        ({"model": {"w": torch.ones(1)}}, None, "'model' is no plain tensor"),
        ({"w": torch.ones(1, device="meta")}, None, "'w' is no plain tensor"),
    ],
)
def test_what_is_no_state_dict_is_refused(tmp_path, content, kept_bytes, fault):
    torch.save(content, path := tmp_path / NAME)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with path.open("rb") as file, pytest.raises(SystemExit, match=fault):
        unpickler.main([NAME, str(file.fileno()), "-1"])


def test_an_old_torch_is_not_trusted(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(SystemExit, match="Upgrade"):
        unpickler.main([NAME, "-1", "-1"])


def test_without_torch_the_message_names_the_way_in(tmp_path, monkeypatch):
    (tmp_path / NAME).touch()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(PulsenetError, match=r"pip install torch.*save_pretrained"):
        select(tmp_path)


def test_the_child_ends_with_a_cancelled_conversion(tmp_path, monkeypatch):
    children, start = [], subprocess.Popen

    def start_sleeper(_, **options):
        children.append(start([sys.executable, "-c", "import time; time.sleep(20)"], **options))
        return children[0]

    def cancel(done, total):
        raise InterruptedError

    (tmp_path / NAME).touch()
    monkeypatch.setattr(subprocess, "Popen", start_sleeper)
    with pytest.raises(InterruptedError), open_converted(select(tmp_path).files, cancel):
        pass
    assert children[0].returncode < 0
