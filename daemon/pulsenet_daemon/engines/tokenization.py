"""How a model's files make an engine tokenize, render a chat and stop.

Each library saves a tokenizer in its own way, so the files are read for what they mean.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from pulsenet._checkpoint.roles import CONFIG, GENERATION, TEMPLATE, VOCABULARY, settings_in
from pulsenet._format.hashing import digest
from pulsenet._format.messages import Message

Files = Mapping[str, bytes]

_TOKENIZER, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_SPECIAL, _ADDED = "special_tokens_map.json", "added_tokens.json"
_TEMPLATES = "chat template"  # An aspect of every tokenizer.


class Tokenization(Message, frozen=True):
    aspects: dict[str, str] = msgspec.field(default_factory=dict)  # Hashed. Some may be unknown.
    added: dict[str, int] | None = None  # The ids of the tokens beside the vocabulary.
    pad: str | None = None
    stops: dict[str, frozenset[int]] = msgspec.field(default_factory=dict)  # From the configs.
    eos: int | None = None  # The tokenizer's, at which an engine stops too.


def is_relevant(name: str) -> bool:
    return name in (CONFIG, GENERATION) or bool(
        VOCABULARY.fullmatch(name) or TEMPLATE.fullmatch(name)
    )


def tokenization_of(files: Files) -> Tokenization:
    # An engine could not start from files of another form, so they say nothing.
    with suppress(TypeError, AttributeError, KeyError, ValueError, RecursionError):
        return _read(files)
    return Tokenization()


def change(running: Tokenization, wanted: Tokenization) -> str | None:
    """Name the first thing that differs, of those that both describe."""
    for aspect, value in wanted.aspects.items():
        if running.aspects.get(aspect, value) != value:
            return f"another {aspect.partition(':')[0]}"
    for kind in running.stops.keys() & wanted.stops.keys():
        old, new = _with_eos(kind, running, wanted), _with_eos(kind, wanted, running)
        if old and new and old != new:
            return "another EOS token"
    if running.added is not None and wanted.added is not None:
        changed = {token for token, _ in running.added.items() ^ wanted.added.items()}
        if changed := changed - {running.pad, wanted.pad}:
            return f"other added tokens, such as {min(changed)!r:.40}"
    return None


def completed(known: Tokenization, more: Tokenization) -> Tokenization:
    """`known`, with what only `more` describes."""
    tokens = more if known.added is None else known
    return Tokenization(
        more.aspects | known.aspects,
        tokens.added,
        tokens.pad,
        more.stops | known.stops,
        more.eos if known.eos is None else known.eos,
    )


def _with_eos(kind: str, own: Tokenization, other: Tokenization) -> frozenset[int]:
    """The ids that end an answer. A side without a tokenizer is taken to have the other's."""
    eos = own.eos if _TEMPLATES in own.aspects else other.eos
    return own.stops[kind] | ({eos} if eos is not None else set())


def _read(files: Files) -> Tokenization:
    def read(name: str) -> dict[str, Any]:
        return settings_in(files.get(name, b""))

    core, settings = read(_TOKENIZER), read(_SETTINGS)
    special = settings if "added_tokens_decoder" in settings else settings | read(_SPECIAL)
    bos, eos, pad = (_content(special.get(f"{kind}_token")) for kind in ("bos", "eos", "pad"))
    vocabulary = core.get("model", {}).get("vocab") or read("vocab.json")
    ids = (
        vocabulary
        if isinstance(vocabulary, dict)
        else {p: n for n, (p, _) in enumerate(vocabulary)}
    )
    added = read(_ADDED) | {each["content"]: each["id"] for each in core.get("added_tokens", ())}
    added |= {t["content"]: int(n) for n, t in settings.get("added_tokens_decoder", {}).items()}
    aspects = dict(_vocabulary(files, core, settings, ids))
    if has_tokenizer := bool(aspects):
        aspects |= {_TEMPLATES: _templates(files, settings)}
    # A token that is not named is the default of the tokenizer's class.
    aspects |= {key: each for key, each in (("BOS token", bos), ("EOS token", eos)) if each}
    hashes = {
        key: digest(json.dumps(each, sort_keys=True).encode()) for key, each in aspects.items()
    }
    own = {token: number for token, number in added.items() if token not in ids}
    return Tokenization(
        {key: each.hex()[:32] for key, each in hashes.items()},
        own if has_tokenizer and core else None,
        pad,
        _stops(read(CONFIG), read(GENERATION)),
        (ids | added).get(eos),
    )


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _vocabulary(
    files: Files, core: dict[str, Any], settings: dict[str, Any], ids: dict[str, int]
) -> Iterator[tuple[str, object]]:
    if ids:
        yield "vocabulary", ids
    if not core:
        others = set(filter(VOCABULARY.fullmatch, files)) - {
            _SETTINGS,
            _SPECIAL,
            _ADDED,
            "vocab.json",
        }
        yield from ((f"vocabulary: {name}", digest(files[name]).hex()) for name in sorted(others))
        return
    merges = core["model"].get("merges", ())
    yield (
        "vocabulary: merges",
        [each if isinstance(each, str) else " ".join(each) for each in merges],
    )
    # transformers 5 builds these steps anew as it loads, so only two of its own saves compare.
    steps = [_plain(core.get(step)) for step in ("normalizer", "pre_tokenizer", "post_processor")]
    yield f"way to split text: {settings.get('backend')}", steps


def _plain(step: Any) -> Any:
    """A step of a tokenizer, without the options that are off or only move offsets."""
    if isinstance(step, dict):
        return {key: _plain(each) for key, each in step.items() if each and key != "trim_offsets"}
    return [*map(_plain, step)] if isinstance(step, list) else step


def _templates(files: Files, settings: dict[str, Any]) -> dict[str, str]:
    """Each chat template by its name, from the place where a loader looks first."""
    own = {
        name.partition("/")[2].removesuffix(".jinja") or "default": text.decode()
        for name, text in files.items()
        if TEMPLATE.fullmatch(name) and name.endswith(".jinja")
    }
    inline = (settings_in(files.get("chat_template.json", b"")) or settings).get("chat_template")
    listed = [{"name": "default", "template": inline}] if isinstance(inline, str) else inline or ()
    found = own or {each["name"]: each["template"] for each in listed}
    # Jinja reads all line ends alike, and drops the last.
    return {name: text.replace("\r\n", "\n").removesuffix("\n") for name, text in found.items()}


def _stops(config: dict[str, Any], generation: dict[str, Any]) -> dict[str, frozenset[int]]:
    """The ids that end an answer: vLLM takes them from the first file, and SGLang from all."""
    own, later = _ids({**(config.get("text_config") or {}), **config}), _ids(generation)
    kinds = {"first": later if generation else own, "all": own | later}
    return kinds if config or generation else {}


def _ids(settings: dict[str, Any]) -> frozenset[int]:
    ids = settings.get("eos_token_id")
    return frozenset(n for n in (ids if isinstance(ids, list) else [ids]) if isinstance(n, int))
