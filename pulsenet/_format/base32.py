"""Bytes as one checked word of letters and digits, which survives being pasted."""

import base64

from pulsenet._format.hashing import digest

_CHECKSUM_BYTES = 4
# What chat windows, editors and shells put around and inside a long string.
_WRAPPING = "\"'`\u2018\u2019\u201c\u201d\ufeff\u200b"


def spell(prefix: str, body: bytes) -> str:
    """Spell bytes in letters and digits alone, so that a double click selects them all."""
    checked = body + digest(body)[:_CHECKSUM_BYTES]
    return prefix + base64.b32encode(checked).decode().rstrip("=").lower()


def unwrapped(text: str) -> str:
    return "".join(c for c in text.lower() if not c.isspace() and c not in _WRAPPING)


def read_spelled(prefix: str, word: str) -> bytes | None:
    """The bytes that `spell` wrote, or None if the word is mistyped or cut short."""
    letters = word.removeprefix(prefix).upper()
    try:
        body = base64.b32decode(letters + "=" * (-len(letters) % 8))[:-_CHECKSUM_BYTES]
    except ValueError:
        return None
    return body if spell(prefix, body) == word else None
