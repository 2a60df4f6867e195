"""Whether a running engine can take a version, or was built for another model.

A reload takes tensors only, and an engine may accept ones that do not fit. But a config is saved
anew by every library, so only a setting that both sides have, and that shapes the model, counts.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from pulsenet._format.hashing import digest
from pulsenet._format.messages import Message
from pulsenet._format.safetensors import Tensor
from pulsenet._wording import listed

Config = Mapping[str, Any]

_HARMLESS = re.compile(
    r"_.*|.*(_token_id|_version|dropout.*|_loss_coef)|(torch_)?dtype|architectures|use_cache"
    r"|initializer_range|gradient_checkpointing|output_\w+|return_dict|id2label|label2id"
)
_ROPE = "rope_scaling", "rope_parameters"
# An engine's own config has been through its overrides, which leave these alone.
_STRUCTURE = re.compile(
    r"(.*\.)?(model_type|(hidden|vocab|(moe_)?intermediate)_size|head_dim"
    r"|num_(hidden_layers|attention_heads|key_value_heads|experts))"
)


class Build(Message, frozen=True):
    """What an engine is built from, and keeps until it restarts."""

    settings: dict[str, str]  # Values in JSON, by their dotted paths.
    tensors: bytes | None = None  # A hash of the names and shapes.


def build_of(config: Config, tensors: Iterable[Tensor]) -> Build:
    # Some savers write these and some do not, and engines pass over them.
    optional = ("inv_freq", "lm_head.weight") if config.get("tie_word_embeddings") else "inv_freq"
    shapes = sorted((t.name, t.shape) for t in tensors if not t.name.endswith(optional))
    return Build(dict(_settings(config)), digest(msgspec.json.encode(shapes)))


def structure_of(config: Config) -> Build:
    """Return the build that an engine's reported config shows, whatever its overrides."""
    return Build({key: value for key, value in _settings(config) if _STRUCTURE.fullmatch(key)})


def misfit(running: Build, wanted: Build) -> str | None:
    """Describe what the version has that the engine cannot take, if anything."""
    changed = [
        f"{key} {value:.40} in place of {running.settings[key]:.40}"
        for key, value in wanted.settings.items()
        if running.settings.get(key, value) != value
    ]
    if changed:
        return f"another config ({listed(changed, most=2)})"
    if running.tensors and running.tensors != wanted.tensors:
        return "other tensors, by name or shape"
    return None


def _settings(config: Config, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in _with_one_rope(config).items():
        if _HARMLESS.fullmatch(key):
            continue
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        elif value is not None:  # A library fills in its default.
            is_whole = isinstance(value, float) and value.is_integer()
            yield prefix + key, msgspec.json.encode(int(value) if is_whole else value).decode()


def _with_one_rope(config: Config) -> Config:
    """Return the config with RoPE in one spelling, since transformers 4 and 5 differ."""
    if not config.keys() & {"rope_theta", *_ROPE}:
        return config
    rope = {"rope_theta": config.get("rope_theta")}
    for key in _ROPE:
        rope |= config[key] if isinstance(config.get(key), dict) else {}
    kind, theta = rope.pop("rope_type", rope.pop("type", "default")), rope.pop("rope_theta")
    rest = {key: value for key, value in config.items() if key not in ("rope_theta", *_ROPE)}
    return rest | {"rope": rope | {"type": kind, "theta": theta}}
