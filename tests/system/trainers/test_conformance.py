"""What arrives must load as the library's own save does. `make conformance` runs every case."""

import shutil

import peft
import pytest
import torch
import transformers

import pulsenet
from system.commands.shell import Shell
from system.trainers import architectures
from system.trainers.architectures import ARCHITECTURES, loader, logits, tiny, train
from system.trainers.bits import bits

CHAT = [{"role": "user", "content": "a cab?"}]
ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "all linear": {"target_modules": "all-linear"},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "tokens": {"trainable_token_indices": [3, 5]},
    "resized": {},
}


def cases(names, quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.conformance) for n in names]


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def load(name, folder):
    model, report = loader(name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def reading(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False)
    return chat, tokenizer(chat)["input_ids"], tokenizer.eos_token_id


def check_same(arrived, reference):
    assert bits(arrived) == bits(reference)
    assert torch.equal(logits(arrived), logits(reference))


@pytest.mark.parametrize("name", cases(ARCHITECTURES, quick=("gpt2", "glm4_moe", "llava")))
def test_a_model_arrives_as_its_own_save_by_every_way(name, tmp_path):
    torch.manual_seed(0)
    base = save(tmp_path / "base", tiny(name), architectures.tokenizer())
    model, served = load(name, base), load(name, base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.eos_token, tokenizer.chat_template = "?", "chat:" + tokenizer.chat_template
    current = tmp_path / "trainer/weights/current"

    def by_watch(folder):
        (folder / "STABLE").touch()
        shutil.copytree(folder, tmp_path / "staged")
        (tmp_path / "staged").rename(tmp_path / "output/checkpoint-1")

    with Shell(tmp_path) as shell:
        (tmp_path / "output").mkdir()
        shell.start("trainer", "serve", "--base", base, "--watch", "output")
        subscriber = pulsenet.Subscriber(tmp_path / "trainer")
        subscriber.wait(1, timeout=60)
        with pulsenet.Publisher(tmp_path / "trainer") as publisher:
            ways = (
                by_watch,
                publisher.publish,
                lambda _: publisher.publish(model, tokenizer=tokenizer),
            )
            for version, send in enumerate(ways, 2):
                send(own := save(tmp_path / f"own-{version}", train(model), tokenizer))
                subscriber.wait(version, timeout=60)
                check_same(load(name, current), reference := load(name, own))
                assert reading(current) == reading(own) != reading(base)
                subscriber.sync(served)
                check_same(served, reference)


@pytest.mark.parametrize("name", cases(ARCHITECTURES, quick=("glm4_moe",)))
def test_a_cast_gives_what_loading_in_bf16_gives(name, publisher, subscriber, current, tmp_path):
    model = train(tiny(name))
    reference = loader(name).from_pretrained(save(tmp_path, model), dtype=torch.bfloat16)
    served = loader(name).from_pretrained(
        save(tmp_path / "other", tiny(name)), dtype=torch.bfloat16
    )
    publisher.publish(model, dtype="bf16")
    check_same(load(name, current), reference)
    subscriber.sync(served)
    check_same(served, reference)


@pytest.mark.parametrize("name", cases(("llama", "gemma2"), quick=("gemma2",)))
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_arrives_as_its_own_save(name, kind, publisher, subscriber, current, tmp_path):
    def base():
        model = load(name, tmp_path / "base")
        if kind == "resized":
            model.resize_token_embeddings(70, mean_resizing=False)
        return model

    def adapted():
        options = {"task_type": "CAUSAL_LM", "r": 3, "target_modules": ["q_proj"], **ADAPTERS[kind]}
        return train(peft.get_peft_model(base(), peft.LoraConfig(**options)))

    save(tmp_path / "base", tiny(name))
    model = adapted()
    reference = peft.PeftModel.from_pretrained(base(), own := save(tmp_path / "own", model))
    for weights, options in (model, {"lora": "adapter"}), (own, {}):
        publisher.publish(weights, **options)
        check_same(peft.PeftModel.from_pretrained(base(), current), reference)
        subscriber.sync(served := adapted())
        check_same(served, reference)
    publisher.publish(model)
    torch.testing.assert_close(logits(load(name, current)), logits(model), atol=1e-4, rtol=1e-4)
