"""A transformers or PEFT model arrives as `save_pretrained` would write it."""

import copy
import json
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import pulsenet
from system.trainers import architectures, models
from system.trainers.bits import bits

BF16 = torch.bfloat16
KINDS = models.dense, models.experts, models.rearranged


def weights_in(folder, name="model.safetensors"):
    return bits(load_file(folder / name))


def text_files(folder):
    return {p.name: p.read_bytes() for p in folder.iterdir() if p.suffix != ".safetensors"}


@pytest.mark.parametrize("make", KINDS)
def test_a_model_arrives_as_it_is_saved_and_syncs_back(
    publisher, subscriber, current, tmp_path, make
):
    trained, served = make(), make().to(BF16)
    publisher.publish(make(), dtype="bf16")
    publisher.publish(trained, dtype="bf16")
    trained.to(BF16).save_pretrained(tmp_path)
    assert weights_in(current) == weights_in(tmp_path)
    assert text_files(current) == text_files(tmp_path)
    subscriber.sync(served)
    assert bits(served) == bits(trained)


def test_a_state_dict_syncs_into_a_model_with_other_names_on_disk(publisher, subscriber):
    trained, served = models.experts(), models.experts()
    publisher.publish(trained.state_dict())
    subscriber.sync(served)
    assert bits(served) == bits(trained)


def test_a_wrapped_model_loads_with_its_tokenizer(publisher, current):
    trained, tokenizer = models.experts(), models.tokenizer()
    expected = bits(trained, BF16)
    trained.generation_config.max_new_tokens = 7
    apply_activation_checkpointing(trained, check_fn=lambda m: "Decoder" in type(m).__name__)
    wrapped = torch.compile(torch.nn.DataParallel(trained), backend="eager")
    publisher.publish(wrapped, dtype="bf16", tokenizer=tokenizer)
    loaded = AutoModelForCausalLM.from_pretrained(current)
    assert bits(loaded) == expected
    assert loaded.generation_config.max_new_tokens == 7
    assert AutoTokenizer.from_pretrained(current).get_vocab() == tokenizer.get_vocab()
    assert trained.dtype == torch.float32 and trained.config.architectures is None


@pytest.fixture
def base(tmp_path):
    """In shards, and with files that this transformers would write otherwise."""
    models.dense(vocab_size=4000).to(BF16).save_pretrained(tmp_path, max_shard_size="50kB")
    models.tokenizer().save_pretrained(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=5))
    return tmp_path


@pytest.mark.parametrize("gives_tokenizer", [False, True])
def test_a_model_differs_from_its_base_only_by_training(publisher, current, base, gives_tokenizer):
    publisher.publish(base)
    expected = text_files(current)
    del expected["model.safetensors.index.json"]
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(base) if gives_tokenizer else None
    for step in range(2):
        model.config.use_cache = bool(step)
        model.lm_head.weight.data[step, 0] += 1
        published = publisher.publish(model, dtype="bf16", tokenizer=tokenizer)
        assert published.changed == 1 and published.patch_bytes < published.dense_bytes / 20
        assert text_files(current) == expected


def test_what_the_trainer_changed_replaces_the_original_files(publisher, current, base):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(base)
    publisher.publish(model)
    assert AutoModelForCausalLM.from_pretrained(current).dtype == torch.float32
    tokenizer.add_tokens(["<think>"])
    model.resize_token_embeddings(4001, mean_resizing=False)
    model.generation_config.eos_token_id = [1, 2]
    publisher.publish(model, tokenizer=tokenizer)
    loaded = AutoModelForCausalLM.from_pretrained(current)
    assert bits(loaded) == bits(model) and loaded.generation_config.eos_token_id == [1, 2]
    assert "<think>" in AutoTokenizer.from_pretrained(current).get_vocab()


def test_what_changes_in_place_between_steps_is_not_left_stale(publisher, current):
    model, tokenizer = models.dense(vocab_size=40), models.tokenizer()
    for change in (
        lambda: None,
        lambda: tokenizer.add_tokens(["<think>"]),
        lambda: setattr(tokenizer, "chat_template", "{{ messages }}"),
        lambda: setattr(tokenizer, "eos_token", "<think>"),
        lambda: setattr(model.generation_config, "eos_token_id", [1, 31]),
    ):
        change()
        publisher.publish(model, tokenizer=tokenizer)
        loaded = AutoTokenizer.from_pretrained(current)
        assert loaded.get_vocab() == tokenizer.get_vocab()
        assert loaded.chat_template == tokenizer.chat_template
        assert loaded.eos_token == tokenizer.eos_token
    assert json.loads((current / "generation_config.json").read_text())["eos_token_id"] == [1, 31]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (models.dense, {}),
        (lambda: models.dense().to(BF16), {"use_dora": True}),
        (
            lambda: models.dense(attention_bias=True),
            {"lora_bias": True, "target_modules": ["q_proj"]},
        ),
        (models.dense, {"modules_to_save": ["lm_head"]}),
        (models.experts, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_is_merged_without_touching_the_trainer(publisher, current, make, options):
    trained = models.with_lora(make(), **options)
    before = bits(trained)
    publisher.publish(trained, dtype="bf16")
    assert publisher.publish(trained, dtype="bf16").changed == 0
    assert bits(trained) == before
    merged = copy.deepcopy(trained).merge_and_unload()
    assert bits(AutoModelForCausalLM.from_pretrained(current)) == bits(merged, BF16)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_on_a_tied_head_leaves_the_embedding_alone(publisher, current):
    trained = models.with_lora(models.dense(), target_modules=["lm_head"])
    publisher.publish(trained)
    loaded, tokens = AutoModelForCausalLM.from_pretrained(current), torch.arange(9)[None]
    assert not loaded.config.tie_word_embeddings
    torch.testing.assert_close(loaded(tokens).logits, trained(tokens).logits)


def test_an_adapter_arrives_as_peft_saves_it(publisher, subscriber, current, tmp_path):
    plain = models.dense()
    trained, served = (models.with_lora(copy.deepcopy(plain)) for _ in range(2))
    publisher.publish(trained, lora="adapter")
    trained.save_pretrained(tmp_path)
    name = "adapter_model.safetensors"
    assert weights_in(current, name) == weights_in(tmp_path, name)
    assert bits(peft.PeftModel.from_pretrained(plain, current)) == bits(trained)
    subscriber.sync(served)
    assert bits(served) == bits(trained)


def test_what_cannot_be_merged_names_the_way_out(publisher):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(pulsenet.UsageError, match="lora='adapter'"):
        publisher.publish(peft.get_peft_model(models.dense(), config))


@pytest.mark.parametrize("lora", ["merged", "adapter"])
def test_syncing_the_other_form_of_lora_names_the_way_out(publisher, subscriber, lora):
    publisher.publish(models.with_lora(models.dense()), lora=lora)
    other = models.dense() if lora == "adapter" else models.with_lora(models.dense())
    with pytest.raises(pulsenet.UsageError, match="A PEFT model takes a version published with"):
        subscriber.sync(other)


def test_a_changed_eos_reaches_every_config(publisher, current, tmp_path):
    (model := architectures.tiny("gemma3")).save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    model.config.text_config.eos_token_id = model.generation_config.eos_token_id = 7
    publisher.publish(model)
    arrived = type(model).from_pretrained(current)
    assert arrived.config.text_config.eos_token_id == arrived.generation_config.eos_token_id == 7


def test_a_model_that_cannot_be_read_names_the_cause(publisher, monkeypatch):
    (model := models.dense()).model.norm.to("meta")
    with pytest.raises(pulsenet.UsageError, match="offloaded or never loaded"):
        publisher.publish(model)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(pulsenet.UsageError, match=r"from transformers 4\.57\.1"):
        publisher.publish(models.dense())
