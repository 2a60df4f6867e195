"""The config, generation config and tokenizer that go with a transformers model.

What training has not changed is sent as the files that the model was loaded from. So it matches
the same model as `--base` or `--seed`, and an engine with an older transformers can read it.
"""

import copy
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pulsenet._errors import UsageError
from pulsenet._torch.names import DTYPE_NAMES
from pulsenet._torch.weights import Weights
from pulsenet._views.cast.rules import corrected_config

Files = dict[str, bytes]

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|vocab|special_tokens_map|added_tokens|tekken)\.json|(vocab|merges)\.txt"
    r"|chat_template\.(jinja|json)|.*\.(model(\.v\d+\w*)?|tiktoken|spm)"
)
_PROCESSOR = re.compile(r"\w*processor_config\.json")
# What may change within one tokenizer. Its whole vocabulary takes too long to read at every step.
_EDITABLE = "added_tokens_decoder", "special_tokens_map", "chat_template"
# Trainers and loaders set these for their own use.
_INCIDENTAL = re.compile(
    r"_.*|use_cache|(torch_)?dtype|transformers_version|architectures|(pad|bos|eos)_token_id"
    r"|output_router_logits|distributed_config"
)


def outline(weights: Weights, tokenizer: Any) -> object:
    """A cheap summary of what the files are made from, so that they are remade only on a change."""
    config = getattr(weights.model, "config", None)
    generation = getattr(weights.model, "generation_config", None)
    configs = _essence(config), _essence(generation), generation and _stops(generation)
    layers = tokenizer, getattr(tokenizer, "tokenizer", None)  # A processor has one inside.
    editable = [repr(getattr(each, name, None)) for each in layers for name in _EDITABLE]
    return weights.adapter_config, configs, tokenizer, editable


def metadata_files(weights: Weights, tokenizer: Any, cast: str | None) -> Files:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UsageError(
            f"A {type(tokenizer).__name__} is no tokenizer. Give one from `AutoTokenizer`."
        )
    model, files = weights.model, Files()
    origin = None if model is None else _origin(model)
    if weights.adapter_config:
        files["adapter_config.json"] = weights.adapter_config
    if model is not None:
        files |= _read(origin, _PROCESSOR) | _config(weights, origin)
        files[_CONFIG] = corrected_config(files[_CONFIG], cast or DTYPE_NAMES[model.dtype])
        if generation := getattr(model, "generation_config", None):
            files[_GENERATION] = _generation_config(generation, origin)
    if tokenizer is None or _is_same_tokenizer(tokenizer, origin):
        return files | _read(origin, _TOKENIZER)
    return files | _saved(tokenizer)


def _origin(model: Any) -> Path | None:
    """The folder that the model was loaded from, if it is still on this host."""
    from huggingface_hub import try_to_load_from_cache

    name, revision = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
    if name and Path(name, _CONFIG).is_file():
        return Path(name)
    with suppress(ValueError):  # It is no name on the Hub.
        if isinstance(cached := try_to_load_from_cache(name, _CONFIG, revision=revision), str):
            return Path(cached).parent
    return None


def _config(weights: Weights, origin: Path | None) -> Files:
    model, config = weights.model, copy.deepcopy(weights.model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    if getattr(config, "tie_word_embeddings", False) and not weights.ties:
        config.tie_word_embeddings = not _has_own_head(weights)
    if hasattr(config, "use_cache"):
        config.use_cache = True  # The Trainer turns it off.
    code = _read(origin, re.compile(r"\w+\.py")) if hasattr(config, "auto_map") else {}
    loaded = _loaded(config, origin)
    is_same = loaded and loaded.architectures == config.architectures
    if origin and is_same and _essence(loaded) == _essence(config):
        return code | {_CONFIG: (origin / _CONFIG).read_bytes()}
    return code | _saved(config)


def _has_own_head(weights: Weights) -> bool:
    """Whether a tied head has its own values, as after LoRA. Tying it again would lose them."""
    tied = getattr(weights.model, "_tied_weights_keys", None) or ()
    return any(name in weights.tensors for name in tied)


def _generation_config(config: Any, origin: Path | None) -> bytes:
    loaded = _loaded(config, origin) if origin and (origin / _GENERATION).is_file() else None
    if (
        origin
        and loaded
        and (_essence(loaded), _stops(loaded)) == (_essence(config), _stops(config))
    ):
        return (origin / _GENERATION).read_bytes()
    return str(config.to_json_string(use_diff=True, keys_to_pop=["compile_config"])).encode()


def _stops(config: Any) -> set[int]:
    stops = config.eos_token_id
    return set(stops) if isinstance(stops, list) else {stops}


def _is_same_tokenizer(tokenizer: Any, origin: Path | None) -> bool:
    def essence(each: Any) -> object:
        return each.get_vocab(), each.chat_template, each.special_tokens_map

    is_comparable = hasattr(tokenizer, "get_vocab") and _read(origin, _TOKENIZER)
    loaded = _loaded(tokenizer, origin) if is_comparable else None
    return loaded is not None and essence(loaded) == essence(tokenizer)


def _essence(value: Any) -> Any:
    value = value.to_dict() if hasattr(value, "to_dict") else value
    if not isinstance(value, dict):
        return value
    return {k: _essence(each) for k, each in value.items() if not _INCIDENTAL.fullmatch(str(k))}


def _loaded(like: Any, origin: Path | None) -> Any:
    with suppress(Exception):  # What cannot be read back is saved afresh.
        return origin and type(like).from_pretrained(origin, local_files_only=True)
    return None


def _saved(thing: Any) -> Files:
    with TemporaryDirectory() as folder:
        thing.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _read(folder: Path | None, wanted: re.Pattern[str]) -> Files:
    paths = folder.iterdir() if folder else ()
    return {p.name: p.read_bytes() for p in paths if wanted.fullmatch(p.name) and p.is_file()}
