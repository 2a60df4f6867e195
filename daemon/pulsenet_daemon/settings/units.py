"""Sizes, rates and durations, as people type them."""

import re

from pulsenet._errors import UsageError

_LEAST_RATE = 10_000  # Bytes a second. Below it, neighbours would take a reply to have stalled.
_LEAST_SIZE = 100_000  # A smaller number is most likely one of GB, with the unit forgotten.
_LONGEST_SECONDS = 100 * 365 * 86_400

_GAP = r"(?u:\s)*"  # A copy from a web page has a no-break space before its unit.
_NUMBER = r"(\d{1,15}(?:\.\d{1,9})?|\.\d{1,9})"
_RATE = re.compile(
    rf"{_NUMBER}{_GAP}(?:((?i:[kmgt]))(i?))?(?:(B|(?i:bytes?))|(b|(?i:bits?)))(?i:/s|ps)?", re.ASCII
)
_SIZE = re.compile(rf"{_NUMBER}{_GAP}(?:([kmgt])(i?))?(?:b|bytes?)?", re.ASCII | re.IGNORECASE)
_EITHER = re.compile(r"[kmgt]i?b(?!it|yte|ps)")  # As in "25mb/s", typed for bits and for bytes.
_SPAN = re.compile(rf"{_NUMBER}{_GAP}([a-z]+){_GAP}", re.ASCII)
_SECONDS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        7 * 86_400: "w week weeks",
        365 * 86_400: "y year years",
    }.items()
    for name in names.split()
}


def parse_size(option: str, text: str, least: int = _LEAST_SIZE) -> int:
    """A size in bytes. Nobody measures a disk in bits, so `20gb` and `20G` are taken too."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise UsageError(f"{option} takes a size, such as 60GB or 500MiB, not {text[:80]!r}.")
    if (size := round(_scaled(*match.groups()))) < least:
        raise UsageError(f"{option} of {text!r} is only {size:,} bytes. Give a unit, as in 60GB.")
    return size


def parse_rate(option: str, text: str) -> float:
    """A rate in bytes a second. A unit is required, since bits and bytes are equally likely."""
    if not (match := _RATE.fullmatch(text.strip())) or _EITHER.search(text):
        raise UsageError(
            f"{option} takes a rate in bits or bytes, such as 200Mbit or 25MB/s, not {text[:80]!r}."
        )
    number, prefix, is_binary, _, in_bits = match.groups()
    rate = _scaled(number, prefix, is_binary) / (8 if in_bits else 1)
    if rate < _LEAST_RATE:
        raise UsageError(f"{option} must be at least 10 kB/s, which {text!r} is not. Raise it.")
    return rate


def parse_duration(option: str, text: str) -> int:
    """A duration in seconds. Parts add up, as in `1h30m`."""
    spelled = text.strip().lower()
    spans = _SPAN.findall(spelled) if len(spelled) < 80 and not _SPAN.sub("", spelled) else []
    may_mean_months = re.search(r"\dM(?![A-Za-z])", text)
    if not spans or may_mean_months or not all(unit in _SECONDS for _, unit in spans):
        raise UsageError(f"{option} takes a duration, such as 30d, 12h or 90m, not {text[:80]!r}.")
    seconds = round(sum(float(number) * _SECONDS[unit] for number, unit in spans))
    if not 1 <= seconds <= _LONGEST_SECONDS:
        raise UsageError(f"{option} must be from a second to 100 years, which {text!r} is not.")
    return seconds


def _scaled(number: str, prefix: str | None, is_binary: str | None) -> float:
    base = 1024.0 if is_binary else 1000.0
    return float(number) * base ** " kmgt".index((prefix or " ").lower())
