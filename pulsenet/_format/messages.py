"""Typed msgpack maps, for everything that is signed, sent or stored with named fields.

A fleet is upgraded host by host. So every message carries the format's version, and a reader
ignores a key that it does not know unless the message lists it under `requires`.
"""

from functools import cache
from typing import Annotated, Any, TypeVar, cast, get_args

import msgpack
import msgspec

from pulsenet._errors import BadDataError, NewerFormatError

FORMAT = 1

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """A message. Subclasses declare their fields, which are checked when decoded."""


class Tagged(Message, frozen=True, tag=str.lower):
    """One of several messages that may arrive at a point, told apart by the key `type`."""


class _Preamble(Message, frozen=True):
    format: int
    requires: Annotated[tuple[str, ...], msgspec.Meta(max_length=64)] = ()
    type: str | None = None


M = TypeVar("M", bound=Message)


def encode(message: Message) -> bytes:
    fields = msgspec.to_builtins(message, builtin_types=(bytes,))
    return cast(bytes, msgpack.packb({"format": FORMAT, **fields}))


def decode(data: bytes, kind: type[M], what: str) -> M:
    """Decode and check a message. `what` names it in an error, as a sentence's subject."""
    return cast(M, decode_any(data, kind, what))


def decode_any(data: bytes, kinds: Any, what: str, *, skip_unknown: bool = False) -> Any:
    """As `decode`, for a union of tagged messages. One that is skipped gives None."""
    try:
        # This pass builds nothing else, and proves every length that the next one allocates for.
        preamble = _decoder(_Preamble).decode(data)
        if skip_unknown and preamble.type and preamble.type not in _tags(kinds):
            return None
        if preamble.format > FORMAT:
            raise NewerFormatError(what)
        message = _decoder(kinds).decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadDataError(f"{what} is malformed ({error!s:.200}).") from error
    if not set(preamble.requires) <= set(message.__struct_encode_fields__):
        raise NewerFormatError(what)
    return message


@cache
def _decoder(kinds: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kinds)


@cache
def _tags(kinds: Any) -> set[str]:
    return {kind.__struct_config__.tag for kind in get_args(kinds)}
