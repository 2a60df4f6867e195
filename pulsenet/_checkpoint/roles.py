"""What each file of a checkpoint is for, by the names that loaders look for.

The names are those of transformers, PEFT, sentence-transformers, diffusers and vLLM.
"""

import json
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pulsenet._checkpoint.pickles import INDEX, is_pickled
from pulsenet._format.safetensors import SUFFIX

CONFIG, ADAPTER_CONFIG, PIPELINE = "config.json", "adapter_config.json", "modules.json"
GENERATION = "generation_config.json"

VOCABULARY = re.compile(
    r"(tokenizer(\.[\d.]+|_config)?|special_tokens_map|added_tokens|tekken|emoji|byte_maps"
    r"|(entity_|target_)?vocab(-src|-tgt)?|word_(pronunciation|shape))\.json"
    r"|(vocab|merges|dict)\.txt|.*\.(tiktoken|spm|bpe|vocab|codes|tokenizer)"
    r"|.*(token|piece|sp|bpe|vocab|text).*\.model(\.v\d+\w*)?"
)
TEMPLATE = re.compile(r"chat_template\.(jinja2?|json)|additional_chat_templates/[^/]*\.jinja")
PROCESSOR = re.compile(r"((pre|video_pre)?processor|audio_tokenizer)_config\.json")
# They describe the weights that lie beside them, and no others.
OF_WEIGHTS = re.compile(r"((hf_)?quant|quantize|quantization)_config\.json|params\.json")
_SETTINGS = re.compile(r"(generation_)?config\.json")
_OF_PIPELINE = re.compile(
    r"(modules|config_sentence_transformers|(sentence_\w+|router)_config)\.json|\d+_\w+/.*"
)
_OTHERS = re.compile(
    r"(model_index|(adapter|scheduler)_config|normalizer|modelcard)\.json"
    r"|(?i:readme\.md|(licen[cs]e|notice)(\.txt|\.md)?|use_policy\.md)"
    r"|(LICEN[CS]E|NOTICE)[-_](?!.*KEY)[A-Z\d._-]+(\.txt|\.md)?"
)
_READ = VOCABULARY, TEMPLATE, PROCESSOR, OF_WEIGHTS, _SETTINGS, _OF_PIPELINE, _OTHERS
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5,6})(?P<suffix>\.safetensors|\.bin)")
_VARIANT = re.compile(r".*\.(fp16|fp32|bf16|(non_)?ema)(-\d+-of-\d+)?\.safetensors")


def is_read(name: str) -> bool:
    """Whether a loader reads a file of this name, or it is the model card or the licence."""
    return not is_metadata_file(name) or any(kind.fullmatch(name) for kind in _READ)


def is_metadata_file(name: str) -> bool:
    """Whether a file, such as a config or a tokenizer, holds for any weights of its model."""
    return not is_weights(name.removesuffix(INDEX))


def is_weights(name: str) -> bool:
    return name.endswith(SUFFIX) or (is_pickled(name) and not name.endswith(INDEX))


def is_variant(name: str) -> bool:
    """Whether a file has weights that a loader takes only if it is asked to."""
    return bool(_VARIANT.fullmatch(name))


def is_main_shard(name: str) -> bool:
    """Whether a file is of the folder's own model, and not of a variant or a part beside it."""
    return name.endswith(SUFFIX) and "/" not in name and not is_variant(name)


def is_adapter(names: Collection[str]) -> bool:
    """Whether the files are those of a PEFT adapter, with no model beside it."""
    weights = [name for name in names if is_weights(name) and "/" not in name]
    return bool(weights) and all(name.startswith("adapter_model") for name in weights)


def settings_in(text: bytes) -> dict[str, Any]:
    """The settings in a config, or none if a loader could not read it either."""
    with suppress(ValueError, RecursionError):
        # Some configs hold Infinity, which only this parser takes.
        if isinstance(settings := json.loads(text), dict):
            return settings
    return {}


def series_of(name: str) -> tuple[str, str, str] | None:
    """The stem, count and suffix that a shard has in common with the others."""
    shard = _SHARD.fullmatch(name)
    return (shard["stem"], shard["count"], shard["suffix"]) if shard else None


def supplement(own: Collection[str], other: Collection[str]) -> list[str]:
    """The files of `other` that complete a checkpoint which has the files `own`.

    Files that belong together come from one source, or an old one would override a new one.
    """

    def has(kind: re.Pattern[str]) -> bool:
        return any(map(kind.fullmatch, own))

    has_own = {
        VOCABULARY: has(VOCABULARY),
        TEMPLATE: has(VOCABULARY) or has(TEMPLATE),
        PROCESSOR: has(PROCESSOR),
        # Beside an adapter, a config would make a loader look for the whole model.
        **dict.fromkeys((_SETTINGS, OF_WEIGHTS), CONFIG in own or is_adapter(own)),
        _OF_PIPELINE: PIPELINE in own or is_adapter(own),
    }
    folders = {posixpath.dirname(name) for name in own if not is_weights(name)} - {""}

    def is_wanted(name: str) -> bool:
        if name == ADAPTER_CONFIG:
            return is_adapter(own)
        if kinds := [kind for kind in has_own if kind.fullmatch(name)]:
            return not any(has_own[kind] for kind in kinds)
        return is_metadata_file(name) and posixpath.dirname(name) not in folders

    return [name for name in other if name not in own and is_wanted(name)]
