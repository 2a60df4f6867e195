import json
import os

import pytest

from allocation import allocating_under
from pulsenet._checkpoint.selection import select
from pulsenet._errors import PulsenetError
from pulsenet._format import limits

INDEX = "model.safetensors.index.json"

# Each holds what is sent, and what is left out.
SAVED = {
    "trainer checkpoint": (
        "config.json generation_config.json model.safetensors tokenizer.json tokenizer.model "
        "vocab.json merges.txt chat_template.jinja additional_chat_templates/tools.jinja",
        "optimizer.pt scheduler.pt scaler.pt rng_state_0.pth trainer_state.json training_args.bin "
        "latest zero_to_fp32.py global_step500/",
    ),
    "trainer output": (
        "README.md config.json model.safetensors",
        "all_results.json train_results.json train_log.txt log.json nohup.out checkpoint-500/ "
        "tmp-checkpoint-600/ checkpoint-best/ final_checkpoint/ ckpt/ global_step20_hf/ epoch_1/ "
        "runs/ wandb/ completions/ lost+found/",
    ),
    "verl actor": (
        "huggingface/config.json huggingface/model.safetensors",
        "fsdp_config.json model_world_size_2_rank_0.pt "
        "optim_world_size_2_rank_0.pt extra_state_rank_0.pt",
    ),
    "lora adapter": (
        "README.md adapter_config.json adapter_model.safetensors",
        "optimizer.safetensors adapter_optimizer.safetensors rank0_optim_states.safetensors",
    ),
    "hub clone": (
        "LICENSE LICENSE-MODEL NOTICE spiece.model model.safetensors qwen.tiktoken "
        "tokenizer.model.v3 2_Dense/model.safetensors",
        ".gitattributes .git/ .cache/ ._model.safetensors pytorch_model.bin model.gguf figure.png "
        "original/ onnx/",
    ),
    "pipeline": (
        "model_index.json scheduler/scheduler_config.json unet/diffusion_pytorch_model.safetensors",
        "unet/diffusion_pytorch_model.bin",
    ),
    "pickled": (
        "config.json pytorch_model.bin value_head.safetensors 2_Dense/pytorch_model.bin",
        "optimizer.bin training_args.bin pytorch_model_fsdp.bin",
    ),
    "both formats": (
        "model.safetensors",
        "pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json",
    ),
    "own heads and stray files": (
        "model.safetensors log_std.safetensors",
        "__pycache__/ head.pkl secrets.py gcp-key.json invite.txt notes.md params.json "
        "license_key.txt LICENSE_KEY notice_internal.txt reward.model rollouts.safetensors",
    ),
    "speech": ("model.safetensors normalizer.json preprocessor_config.json", ""),
    "sentence embeddings": ("model.safetensors modules.json 1_Pooling/config.json", "train.py"),
}


def save(folder, names):
    """A name that ends in a slash is a folder with weights in it."""
    for name in names.split():
        path = folder / (name + "model.safetensors" * name.endswith("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return folder


def shards(*numbers, of, stem="model"):
    return " ".join(f"{stem}-{number:05}-of-{of}.safetensors" for number in numbers)


def write_index(folder, names):
    weight_map = {f"w{number}": name for number, name in enumerate(names.split())}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.mark.parametrize("kind", SAVED)
def test_what_inference_needs_is_taken_and_the_rest_is_named(tmp_path, kind):
    sent, left_out = SAVED[kind]
    selection = select(save(tmp_path, f"{sent} {left_out}"))
    assert selection.files == {name: tmp_path / name for name in sent.split()}
    assert sorted(selection.left_out) == sorted(left_out.split())


def test_code_goes_only_if_a_config_names_it_or_such_code_imports_it(tmp_path):
    save(tmp_path, "model.safetensors layers.py secrets.py")
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoModel": "modeling_own.Model"}}')
    (tmp_path / "modeling_own.py").write_text("from .layers import Block")
    selection = select(tmp_path)
    assert {"modeling_own.py", "layers.py"} < selection.files.keys()
    assert selection.left_out == ["secrets.py"]


def test_a_whole_model_sends_only_the_subfolders_that_it_uses(tmp_path):
    save(tmp_path, "model.safetensors critic/ backup/ speech_tokenizer/ vae/ 2_Dense/")
    (tmp_path / "config.json").write_text('{"model_type": "own", "decoder": "vae"}')
    assert select(tmp_path).left_out == ["backup/", "critic/"]


def test_include_sends_what_no_loader_reads(tmp_path):
    save(tmp_path, "model.safetensors prompts/a.txt prompts/.env notes.txt key.json")
    selection = select(tmp_path, ["prompts", "*.txt"])
    assert [*selection.files] == ["model.safetensors", "notes.txt", "prompts/a.txt"]
    assert selection.left_out == ["key.json"]
    with pytest.raises(PulsenetError, match="no pattern for files in the checkpoint"):
        select(tmp_path, ["../*"])


def test_a_lone_file_is_taken_without_its_neighbours(tmp_path):
    path = save(tmp_path, "policy.safetensors config.json") / "policy.safetensors"
    assert select(path) == ({"policy.safetensors": path}, [])


def test_a_hub_snapshot_goes_by_the_names_of_its_links(tmp_path):
    save(tmp_path, "blobs/1a blobs/2b")
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to("../../blobs/1a")
    (snapshot / "config.json").symlink_to("../../blobs/2b")
    assert list(select(snapshot).files) == ["config.json", "model.safetensors"]

    (tmp_path / "blobs/2b").unlink()
    with pytest.raises(PulsenetError, match=r"config\.json links to a file that is gone"):
        select(snapshot)


def test_a_linked_folder_and_a_pipe_are_left_out(tmp_path):
    (save(tmp_path, "model.safetensors") / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe.txt")
    assert select(tmp_path).left_out == ["loop/", "pipe.txt"]


@pytest.mark.parametrize(
    ("names", "indexed"),
    [
        (shards(1, 2, of="00002"), False),
        (shards(0, 1, of="00002"), False),
        (shards(1, 2, of="000002"), False),
        (shards(1, 3, of="00004"), True),
        ("model-1-of-2.safetensors experts/model-2-of-2.safetensors", True),
    ],
)
def test_a_whole_set_of_shards_is_taken_however_it_is_numbered(tmp_path, names, indexed):
    save(tmp_path, names)
    if indexed:
        write_index(tmp_path, names)
    assert select(tmp_path).files.keys() - {INDEX} == set(names.split())


@pytest.mark.parametrize(
    ("names", "indexed", "missing"),
    [
        (shards(1, 3, of="00003"), "", "model-00002-of-00003.safetensors. Wait"),
        ("pytorch_model-00001-of-00002.bin", "", "pytorch_model-00002-of-00002.bin"),
        (shards(2, of="000003"), "", "model-00001-of-000003.safetensors and 1 more"),
        ("a.safetensors", "a.safetensors b.safetensors", "b.safetensors"),
        (
            "a.safetensors " + shards(1, of="00002", stem="vision/model"),
            "a.safetensors",
            "vision/model-00002-of-00002",
        ),
    ],
)
def test_a_missing_shard_is_named(tmp_path, names, indexed, missing):
    save(tmp_path, names)
    if indexed:
        write_index(tmp_path, indexed)
    with pytest.raises(PulsenetError, match=f"lacks the shard {missing}"):
        select(tmp_path)


def test_an_index_names_shards_in_its_own_folder(tmp_path):
    write_index(save(tmp_path, "encoder/a.safetensors") / "encoder", "a.safetensors")
    assert list(select(tmp_path).files) == ["encoder/a.safetensors", f"encoder/{INDEX}"]


@pytest.mark.parametrize("text", [b"", b"{}", b"[]", b'{"weight_map": []}', b"\xff"])
def test_a_broken_index_is_refused(tmp_path, text):
    (save(tmp_path, "model.safetensors") / INDEX).write_bytes(text)
    with pytest.raises(PulsenetError, match="not JSON with a weight_map"):
        select(tmp_path)


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        ("", "Give the folder that the trainer saved"),
        ("config.json optimizer.pt policy.pt", "policy.pt is in another format.*Publisher.publish"),
        ("model.Q4.gguf", "is GGUF"),
        ("tf_model.h5", "tf_model.h5 is in another format.*save_file"),
        (".metadata __0_0.distcp", r"\(DCP\)"),
        ("latest global_step5/mp_rank_00_model_states.pt", "DeepSpeed.*zero_to_fp32.py"),
        ("actor/model_world_size_2_rank_0.pt", "verl.model_merger"),
        ("checkpoint-5/pytorch_model.bin", "such as checkpoint-5/"),
        ("checkpoint-500/ checkpoint-1000/ training_args.bin", "such as checkpoint-1000/"),
        (
            "global_step_9/actor/huggingface/ global_step_10/critic/huggingface/ "
            "global_step_10/actor/huggingface/",
            "such as global_step_10/actor/huggingface/",
        ),
        ("blobs/1a refs/main snapshots/abc/", "such as snapshots/abc/"),
    ],
)
def test_a_folder_without_weights_is_refused_with_a_way_in(tmp_path, names, advice):
    with pytest.raises(PulsenetError, match=rf"has no \.safetensors file.*{advice}"):
        select(save(tmp_path, names))


@pytest.mark.parametrize(
    ("name", "fault"), [("gone", "does not exist"), ("model.pt", "is not a.*Publisher")]
)
def test_a_path_that_is_no_checkpoint_is_refused(tmp_path, name, fault):
    with pytest.raises(PulsenetError, match=fault):
        select(save(tmp_path, "model.pt") / name)


def test_only_files_that_are_sent_count_against_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FILES", 2)
    select(save(tmp_path, "model.safetensors config.json b.pt"))
    with pytest.raises(PulsenetError, match="over the limit of 2 files"):
        select(save(tmp_path, "vocab.json"))


@pytest.mark.parametrize(
    ("names", "indexed"),
    [(shards(1, of="999999"), ""), ("a.safetensors", shards(*range(5000), of="05000"))],
    ids=["by name", "by index"],
)
def test_more_shards_than_a_version_may_have_are_not_looked_for(tmp_path, names, indexed):
    write_index(save(tmp_path, names), indexed)
    with pytest.raises(PulsenetError, match="over the limit of 4,096 files"):
        select(tmp_path)


def test_missing_shards_are_listed_one_series_at_a_time(tmp_path):
    save(tmp_path, " ".join(shards(1, of="04000", stem=stem) for stem in range(50)))
    with allocating_under(3 << 20), pytest.raises(PulsenetError, match="lacks the shard 0-00002"):
        select(tmp_path)


def test_the_rest_of_an_index_costs_no_memory(tmp_path):
    text = json.dumps({"metadata": [[]] * 200_000, "weight_map": {"w": "model.safetensors"}})
    (save(tmp_path, "model.safetensors") / INDEX).write_text(text)
    with allocating_under(2 * len(text)):
        assert INDEX in select(tmp_path).files


def test_an_index_left_behind_by_a_merge_is_no_missing_shard(tmp_path):
    (tmp_path / "model.safetensors").touch()
    index = '{"weight_map": {"w": "model-00001-of-00002.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    assert "model.safetensors" in select(tmp_path).files
