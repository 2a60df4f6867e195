"""The files of a tokenizer or a processor, and whether training has changed it."""

import json
from collections.abc import Iterator, Sized
from typing import Any

from pulsenet._errors import UsageError

_SCALARS = str, int, float, type(None)
_LONGEST_SETTING = 256  # A longer collection is a vocabulary or a cache.
_STAGES = "normalizer", "pre_tokenizer", "post_processor", "decoder"
# Loading and calling a tokenizer leave these in the files that it saves.
_INCIDENTAL = "is_local", "local_files_only", "truncation", "padding"


def check(tokenizer: object) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UsageError(
            f"A {type(tokenizer).__name__} is no tokenizer. Give one from `AutoTokenizer`."
        )


def settings(tokenizer: Any) -> Iterator[object]:
    """All that can be edited in place, without the vocabulary, which is slow to read."""
    yield repr(getattr(tokenizer, "added_tokens_decoder", None))
    backend = getattr(tokenizer, "backend_tokenizer", None)
    yield [repr(getattr(backend, stage, None)) for stage in _STAGES]
    for name, value in getattr(tokenizer, "__dict__", {}).items():
        if isinstance(value, _SCALARS):
            yield name, value
        elif hasattr(value, "save_pretrained"):  # It is a part of a processor.
            yield name, [*settings(value)]
        elif value is not backend and name != "cache" and not _is_long(value):
            yield name, repr(value)


def _is_long(value: object) -> bool:
    return isinstance(value, Sized) and len(value) > _LONGEST_SETTING


def are_same(saved: dict[str, bytes], other: dict[str, bytes]) -> bool:
    """Whether two saves are of the same tokenizer."""
    return saved.keys() == other.keys() and all(
        data == other[name] or (name.endswith(".json") and _essence(data) == _essence(other[name]))
        for name, data in saved.items()
    )


def _essence(data: bytes) -> object:
    parsed = json.loads(data)
    if isinstance(parsed, dict) and ("model" in parsed or "tokenizer_class" in parsed):
        return {key: each for key, each in parsed.items() if key not in _INCIDENTAL}
    return parsed
