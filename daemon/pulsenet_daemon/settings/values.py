"""Parsers of values, as people type them. `origin` is what an error calls the option."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from pulsenet._errors import UsageError
from pulsenet_daemon.settings.schema import Parser, Syntax
from pulsenet_daemon.settings.units import parse_duration

DEFAULT_PORT = 7857
ENGINE_KINDS = "vllm", "sglang"

_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "off", "0"), False)


def refusal(origin: str, wanted: str, text: str) -> UsageError:
    return UsageError(f"{origin} takes {wanted}, not {text[:80]!r}.")


def parser_of(read: Callable[[str], object]) -> Parser:
    """A parser made from one of the node's own readers or checks, whose errors name no option."""

    def parse(origin: str, text: str) -> object:
        try:
            return read(text) or text
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None

    return parse


def parse_text(origin: str, text: str) -> str:
    return text


def parse_path(origin: str, text: str) -> Path:
    try:
        os.fsencode(text)
        return Path(text).expanduser()
    except UnicodeError:
        raise UsageError(f"This locale cannot spell {origin}. Set LC_ALL=C.UTF-8.") from None
    except RuntimeError:
        raise refusal(origin, "a path whose ~ names a user of this host", text) from None


def parse_switch(origin: str, text: str) -> bool:
    if (value := _SWITCHES.get(text.strip().lower())) is None:
        raise refusal(origin, "true or false", text)
    return value


def one_of(*choices: str) -> Syntax:
    def parse(origin: str, text: str) -> str:
        if (choice := text.strip().lower()) not in choices:
            raise refusal(origin, " or ".join(choices), text)
        return choice

    return Syntax("|".join(choices), parse)


def count_from(least: int) -> Syntax:
    def parse(origin: str, text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,15}", text.strip()) or int(text) < least:
            raise refusal(origin, f"a whole number from {least}", text)
        return int(text)

    return Syntax("N", parse)


def parse_endpoint(origin: str, text: str, usual_port: int = DEFAULT_PORT) -> tuple[str, int]:
    match = re.fullmatch(r"([^/\s]*):([0-9]{1,5})", text.strip())
    if not match or int(match[2]) > 65535:
        raise refusal(origin, f"HOST:PORT, such as 127.0.0.1:{usual_port}", text)
    return match[1].strip("[]") or "0.0.0.0", int(match[2])


def parse_advertised(origin: str, text: str) -> tuple[str, int]:
    from pulsenet_daemon.p2p import addresses

    place = parse_endpoint(origin, text)
    parser_of(lambda _: addresses.endpoint_of(*place))(origin, text)
    return place


def parse_glob(origin: str, text: str) -> str:
    from pulsenet._checkpoint.selection import check_include

    parser_of(check_include)(origin, text)
    return text


def parse_peer(origin: str, text: str) -> str:
    from pulsenet_daemon.p2p import addresses

    parser_of(addresses.check_address)(origin, text)
    return text


def parse_engine_path(origin: str, text: str) -> Path:
    if not text.startswith("/"):
        raise refusal(origin, "the absolute path that the engine sees, such as /weights", text)
    return Path(text)


def parse_engine(origin: str, text: str) -> tuple[str, str]:
    """An engine's kind and its URL, without the `/v1` that OpenAI clients are given."""
    kind, _, url = (part.strip() for part in text.partition("="))
    if "@" in text:  # Not repeated, since it may hold a password.
        raise UsageError(f"{origin} is shown in `status`, so its URL cannot hold a password.")
    if kind.lower() not in ENGINE_KINDS or not url:
        raise refusal(origin, "vllm=URL or sglang=URL, such as vllm=http://127.0.0.1:8000", text)
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not url.isprintable() or re.search(r"[ ?#]|^https?:?/(?!/)", url):
        raise refusal(origin, f"an http or https URL, such as {kind}=http://127.0.0.1:8000", text)
    path = parts.path.rstrip("/").removesuffix("/v1")
    return kind.lower(), f"{parts.scheme}://{parts.netloc.lower()}{path}"


def parse_share(origin: str, text: str) -> float:
    number = text.strip().removesuffix("%")
    try:
        return float(number) / (1 if number == text.strip() else 100)
    except ValueError:
        raise refusal(origin, "a share, such as 0.9 or 90%", text) from None


def parse_top_k(origin: str, text: str) -> float:
    with suppress(UsageError):
        if 0 < (share := parse_share(origin, text)) <= 1:
            return share
    raise refusal(origin, "a share over 0 and at most 1, such as 0.01 or 1%", text)


def parse_threshold(origin: str, text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise refusal(origin, "a number from 0, such as 1e-4", text)


def parse_seconds(origin: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return parse_duration(origin, text)
