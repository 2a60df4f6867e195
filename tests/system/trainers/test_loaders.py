"""`sync` takes what a model's own loader takes, with the same result."""

import copy
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pulsenet
from system.trainers import models
from system.trainers.architectures import tiny, train
from system.trainers.bits import bits


def rewritten(folder, model, change):
    model.save_pretrained(folder)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
    return folder


def check_syncs_as_it_loads(publisher, subscriber, folder, kind, served=None, **options):
    loaded = kind.from_pretrained(folder, **options)
    publisher.publish(folder)
    subscriber.sync(served := served or train(copy.deepcopy(loaded)))
    assert bits(served) == bits(loaded)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", lambda old: {k.removeprefix("transformer."): v for k, v in old.items()}),
        ("bert", lambda old: {k.replace("Norm.weight", "Norm.gamma"): v for k, v in old.items()}),
        ("qwen3", lambda old: old | {"mtp.fc.weight": torch.ones(2), "v_head.bias": torch.ones(1)}),
    ],
    ids=["no prefix", "old names", "tensors that it passes over"],
)
def test_a_folder_syncs_into_the_model_that_it_loads_as(
    publisher, subscriber, tmp_path, name, change
):
    folder = rewritten(tmp_path, model := tiny(name), change)
    check_syncs_as_it_loads(publisher, subscriber, folder, type(model))


def test_a_part_of_the_model_takes_its_share(publisher, subscriber, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    tiny("llama").save_pretrained(tmp_path / "2_Reference")
    check_syncs_as_it_loads(publisher, subscriber, tmp_path, transformers.AutoModel)


def test_the_head_of_another_task_is_left_alone(publisher, subscriber):
    publisher.publish(trained := tiny("llama"))
    served = transformers.AutoModelForSequenceClassification.from_config(trained.config)
    score = bits(served.score)
    subscriber.sync(served)
    assert bits(served.model) == bits(trained.model) and bits(served.score) == score


def test_experts_sync_into_a_model_that_was_loaded_from_their_other_form(
    publisher, subscriber, tmp_path
):
    models.experts().save_pretrained(tmp_path / "fused", save_original_format=False)
    (model := models.experts()).save_pretrained(tmp_path / "apart")
    served = type(model).from_pretrained(tmp_path / "fused")
    check_syncs_as_it_loads(publisher, subscriber, tmp_path / "apart", type(model), served)


def test_a_tied_version_fills_a_head_that_is_apart(publisher, subscriber, tmp_path):
    (model := models.dense()).save_pretrained(tmp_path)
    served = models.dense(tie_word_embeddings=False)
    check_syncs_as_it_loads(publisher, subscriber, tmp_path, type(model), served)


def test_wider_weights_are_rounded_as_the_loader_rounds_them(publisher, subscriber, tmp_path):
    (model := tiny("glm4_moe")).save_pretrained(tmp_path)
    check_syncs_as_it_loads(publisher, subscriber, tmp_path, type(model), dtype=torch.bfloat16)
    with pytest.raises(pulsenet.UsageError, match="e_score_correction_bias"):
        subscriber.sync(model.bfloat16())


@pytest.mark.parametrize("layers", [1, 3])
def test_a_model_of_another_depth_is_refused(publisher, subscriber, layers):
    publisher.publish(models.dense())
    with pytest.raises(pulsenet.UsageError, match="Give the same model"):
        subscriber.sync(models.dense(num_hidden_layers=layers))


def test_a_missing_head_is_not_left_stale(publisher, subscriber, tmp_path):
    model = models.dense(tie_word_embeddings=False)
    model.model.save_pretrained(tmp_path)
    publisher.publish(tmp_path)
    with pytest.raises(pulsenet.UsageError, match="lm_head"):
        subscriber.sync(model)


def test_a_second_adapter_in_the_folder_is_passed_over(publisher, subscriber, tmp_path):
    plain = models.dense()
    trained, served = (models.with_lora(copy.deepcopy(plain)) for _ in range(2))
    expected = bits(trained)
    trained.add_adapter("ref", trained.peft_config["default"])
    trained.save_pretrained(tmp_path)
    publisher.publish(tmp_path)
    subscriber.sync(served)
    assert bits(served) == expected


def test_a_learned_prompt_is_synced(publisher, subscriber):
    config, plain = (
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        models.dense(),
    )
    trained, served = (peft.get_peft_model(copy.deepcopy(plain), config) for _ in range(2))
    publisher.publish(trained, lora="adapter")
    subscriber.sync(served)
    assert bits(served) == bits(trained)


def test_an_adapter_that_would_act_otherwise_is_refused(publisher, subscriber):
    publisher.publish(models.with_lora(models.dense(), lora_alpha=16), lora="adapter")
    with pytest.raises(pulsenet.UsageError, match="lora_alpha=16"):
        subscriber.sync(models.with_lora(models.dense(), lora_alpha=4))
    (merged := models.with_lora(models.dense(), lora_alpha=16)).merge_adapter()
    with pytest.raises(pulsenet.UsageError, match="unmerge_adapter"):
        subscriber.sync(merged)


def test_a_changed_setting_is_refused_but_the_users_own_is_kept(publisher, subscriber, tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    served = type(model).from_pretrained(tmp_path, rms_norm_eps=0.5)
    publisher.publish(train(model))
    subscriber.sync(served)
    assert (synced := bits(served)) == bits(model)
    model.config.hidden_act = "gelu"
    publisher.publish(train(model))
    with pytest.raises(pulsenet.UsageError, match='hidden_act "gelu" in place of "silu"'):
        subscriber.sync(served)
    assert bits(served) == synced


def test_the_model_stops_at_an_eos_that_a_version_has_changed(publisher, subscriber, tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    served = type(model).from_pretrained(tmp_path)
    served.generation_config.eos_token_id = 7
    for eos, expected in (model.generation_config.eos_token_id, 7), (9, 9):
        model.generation_config.eos_token_id = eos
        publisher.publish(model)
        subscriber.sync(served)
        assert served.generation_config.eos_token_id == expected


def test_a_tokenizer_stays_when_it_is_not_given_again_or_its_folder_goes(
    publisher, current, tmp_path
):
    def arrived():
        return transformers.AutoTokenizer.from_pretrained(current).chat_template

    tiny("llama").save_pretrained(folder := tmp_path / "start")
    (tokenizer := models.tokenizer()).chat_template = "old"
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    publisher.publish(model)
    shutil.rmtree(folder)
    model.config.pad_token_id = 3
    publisher.publish(model)
    assert arrived() == "old"
    tokenizer.chat_template = "new"
    publisher.publish(model, tokenizer=tokenizer)
    publisher.publish(model)
    assert arrived() == "new"
