"""Tiny random models of many architectures, each with inputs that reach all of its towers."""

import torch
import transformers

from system.trainers import models

_SMALL = {
    32: "hidden_size d_model n_embd emb_dim word_embed_proj_dim out_hidden_size embed_dim",
    24: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp",
    8: "head_dim d_kv moe_intermediate_size shared_expert_intermediate_size rotary_dim state_size "
    "linear_key_head_dim linear_value_head_dim kv_lora_rank q_lora_rank v_head_dim num_mel_bins",
    4: "num_attention_heads num_heads n_head encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts qk_rope_head_dim qk_nope_head_dim patch_size "
    "linear_num_value_heads",
    2: "num_hidden_layers num_layers n_layer encoder_layers decoder_layers num_key_value_heads "
    "num_experts_per_tok depth linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace eos_token_id",
    0: "pad_token_id bos_token_id decoder_start_token_id",
    16: "image_size num_position_embeddings max_source_positions",
    64: "vocab_size",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CAUSAL, _SEQ2SEQ, _VISION = "CausalLM", "Seq2SeqLM", "ImageTextToText"

# Each has its task and the settings that it needs beyond the sizes.
ARCHITECTURES = {
    **dict.fromkeys(
        "llama mistral qwen2 qwen3 gemma2 gemma3_text phi3 olmo2 granite smollm3 cohere "  # noqa: SIM905
        "starcoder2 gpt2 gpt_neox gptj opt bloom "
        "mixtral qwen2_moe qwen3_moe olmoe glm4_moe granitemoe gpt_oss".split(),
        (_CAUSAL, {}),
    ),
    "deepseek_v3": (_CAUSAL, {"num_key_value_heads": 4, "head_dim": 4}),
    "qwen3_next": (_CAUSAL, _HYBRID),
    "mamba": (_CAUSAL, {}),
    "lfm2": (_CAUSAL, {"layer_types": ["conv", "full_attention"]}),
    "t5": (_SEQ2SEQ, {"decoder_start_token_id": 0}),
    "bart": (_SEQ2SEQ, {}),
    "whisper": ("SpeechSeq2Seq", {"suppress_tokens": None, "begin_suppress_tokens": None}),
    "bert": ("MaskedLM", {}),
    "llava": (_VISION, {"image_token_index": 63}),
    "gemma3": (_VISION, {"image_token_index": 63, "mm_tokens_per_image": 16}),
    "qwen3_5": (_VISION, {"text_config": _HYBRID}),
}


def loader(name):
    return getattr(transformers, f"AutoModelFor{ARCHITECTURES[name][0]}")


def tiny(name):
    config = _shrunk(transformers.AutoConfig.for_model(name), ARCHITECTURES[name][1])
    return loader(name).from_config(config).eval()


def _shrunk(config, settings):
    own = {key: _SIZES[key] for key in config.to_dict().keys() & _SIZES.keys()}
    for key in config.sub_configs:
        own[key] = _shrunk(getattr(config, key), settings.get(key, {}))
    return type(config)(**(settings | own | {k: settings[k] for k in settings.keys() & _SIZES}))


def tokenizer():
    made = models.tokenizer()
    made.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"
    return made


@torch.no_grad()
def logits(model):
    tokens, config = torch.arange(2, 30)[None], model.config
    inputs = {"input_ids": tokens}
    if config.model_type == "whisper":
        inputs = {"input_features": torch.linspace(0, 1, 256, dtype=model.dtype).view(1, 8, 32)}
    if config.model_type in ("llava", "gemma3"):
        tokens[0, :16] = 63
        inputs["pixel_values"] = torch.linspace(0, 1, 768, dtype=model.dtype).view(1, 3, 16, 16)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return model.eval()(**inputs).logits


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    return model
