"""The settings of a config that shape a model, spelled alike whichever library saved it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

Config = Mapping[str, Any]

_HARMLESS = re.compile(
    r"_.*|.*(_token_id|_version|dropout.*|_loss_coef)|(torch_)?dtype|architectures|use_cache"
    r"|initializer_range|gradient_checkpointing|output_\w+|return_dict|id2label|label2id"
)
_ROPE = "rope_scaling", "rope_parameters"


def changes(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """The settings that both have and that differ, each with its description."""
    return {
        key: f"{key} {value:.40} in place of {old[key]:.40}"
        for key, value in new.items()
        if old.get(key, value) != value
    }


def settings_of(config: Config) -> dict[str, str]:
    """Values in JSON, by their dotted paths."""
    return dict(_settings(config))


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
