"""What a base adds to a checkpoint, and what a cast keeps because of it."""

import json
from contextlib import nullcontext

import pytest

from checkpoints import write_safetensors
from pulsenet import PulsenetError
from pulsenet._checkpoint.roles import supplement
from pulsenet._checkpoint.seed import Seed
from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import open_all
from pulsenet._os.pool import unwatched
from pulsenet._views.base import open_base
from pulsenet._views.source import SourceView

LAYERS = "model.layers.0.w", "model.layers.1.w", "model.norm.weight"
BASE_FILES = {"config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"}


def saved(folder, dtypes):
    tensors = {
        name: (dtype, [8], bytes(32 if dtype == "F32" else 16)) for name, dtype in dtypes.items()
    }
    write_safetensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps({"model_type": "a", "num_hidden_layers": 2}))
    return folder


def published(folder, base=None, dtype=None):
    with open_base(base, ()) as opened, open_all(select(folder).files) as descriptors:
        return {t.name: t.dtype for t in SourceView(descriptors, dtype, opened).layout.tensors}


@pytest.mark.parametrize(
    ("own", "added"),
    [
        (["model.safetensors"], BASE_FILES),
        (["model.safetensors", "tokenizer_config.json"], {"config.json"}),
        (["adapter_model.safetensors"], BASE_FILES - {"config.json"}),
    ],
)
def test_files_that_belong_together_come_from_one_source(own, added):
    assert set(supplement(own, [*BASE_FILES, "model.safetensors"])) == added


@pytest.mark.parametrize(
    ("name", "is_carried"),
    [
        ("mtp.fc.weight", True),
        ("model.layers.2.eh_proj.weight", True),
        ("visual.blocks.0.w", True),
        ("lm_head.weight", False),
        ("model.layers.1.mlp.w", False),
    ],
)
def test_only_what_the_trainer_never_loaded_is_carried(tmp_path, name, is_carried):
    base = saved(tmp_path / "base", dict.fromkeys([*LAYERS, name], "BF16"))
    step = saved(tmp_path / "step", dict.fromkeys(LAYERS, "BF16"))
    assert (name in published(step, base)) == is_carried


def test_a_cast_keeps_what_the_checkpoint_or_its_base_has_in_fp32_on_purpose(tmp_path):
    mixed = dict.fromkeys(LAYERS, "BF16") | {"model.layers.0.A_log": "F32"}
    base, masters = (
        saved(tmp_path / "base", mixed),
        saved(tmp_path / "step", dict.fromkeys(mixed, "F32")),
    )
    assert published(base, dtype="BF16") == published(masters, base, "BF16") == mixed
    assert published(masters, dtype="BF16") == dict.fromkeys(mixed, "BF16")


def test_an_adapter_gets_nothing_of_the_bases_model(tmp_path):
    base = saved(tmp_path / "base", dict.fromkeys([*LAYERS, "mtp.fc.weight"], "BF16"))
    write_safetensors(tmp_path / "step/adapter_model.safetensors", {"a": ("U8", [1], b"1")})
    assert published(tmp_path / "step", base) == {"a": "U8"}


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        (LAYERS, None),
        (LAYERS[1:], "lacks model.layers.0.w"),
        ([f"base_model.model.{name}" for name in LAYERS], "start with 'base_model.model.'"),
        ([f"model.{name}" for name in LAYERS], None),
        ([f"a.{name}" for name in LAYERS], None),
        ([f"former.{name}" for name in LAYERS], "start with 'former.'"),
    ],
)
def test_a_checkpoint_of_the_bases_architecture_needs_its_tensors(tmp_path, names, fault):
    base = saved(tmp_path / "base", dict.fromkeys([*LAYERS, "cls.bias"], "BF16"))
    step = saved(tmp_path / "step", dict.fromkeys(names, "BF16"))
    outcome = pytest.raises(PulsenetError, match=fault) if fault else nullcontext()
    with open_base(base, ()) as opened, open_all(select(step).files) as descriptors, outcome:
        opened.check_complete(SourceView(descriptors, None, opened))


def test_the_base_never_undoes_the_training_of_a_tensor(tmp_path):
    tower = "visual.blocks.0.w"
    base = saved(tmp_path / "base", dict.fromkeys([*LAYERS, tower], "BF16"))
    step = saved(tmp_path / "step", dict.fromkeys(LAYERS, "BF16"))
    write_safetensors(tmp_path / "last/model.safetensors", {tower: ("BF16", [8], b"1" * 16)})
    with open_base(base, ()) as opened, open_all(select(step).files) as descriptors:
        view = SourceView(descriptors, None, opened)
        view.check_not_undone(Seed(base, unwatched).manifest, {tower})
        with pytest.raises(PulsenetError, match="has been trained"):
            view.check_not_undone(Seed(tmp_path / "last", unwatched).manifest, {tower})
