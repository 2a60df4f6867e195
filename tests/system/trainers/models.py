"""Tiny random language models, in sizes that two ranks cannot share evenly."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import core_model_loading as loading

SIZES = {
    "vocab_size": 31,
    "hidden_size": 16,
    "intermediate_size": 21,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": None,
}


def dense(**sizes):
    config = transformers.Qwen3Config(**{**SIZES, "tie_word_embeddings": True, **sizes})
    return transformers.Qwen3ForCausalLM(config)


def experts():
    config = transformers.Qwen3MoeConfig(
        **SIZES, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=5
    )
    return transformers.Qwen3MoeForCausalLM(config)


def rearranged():
    """As if loaded from files with a fused, a transposed and an interleaved tensor."""
    model = dense()
    model._weight_conversions = [
        loading.WeightConverter(
            "gate_up.weight", ["gate_proj.weight", "up_proj.weight"], [loading.Chunk(0)]
        ),
        loading.WeightConverter("down_t.weight", "down_proj.weight", [loading.Transpose(0, 1)]),
        loading.WeightConverter("q_mixed.weight", "q_proj.weight", [loading.Interleave(0)]),
        loading.WeightRenaming("^body.norm", "model.norm"),
    ]
    return model


def tokenizer():
    tokens = ["<pad>", "<eos>", *string.ascii_lowercase, " ", ":", "?"]
    core = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, "?"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def with_lora(model, **options):
    """The adapter is random, since a new one changes nothing."""
    import peft

    options = {"target_modules": ["q_proj", "o_proj"], "r": 3, **options}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model
