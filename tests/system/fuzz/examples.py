"""Messages made from their declared types, so that a new kind or field is fuzzed unasked."""

from typing import get_args

import msgpack
from msgspec import inspect

from pulsenet._format import messages


def encoded_examples(kinds):
    """One message of each kind in a union, with every field filled in."""
    infos = map(inspect.type_info, get_args(kinds) or [kinds])
    return [msgpack.packb({"format": messages.FORMAT, **_example(info)}) for info in infos]


def _example(info):
    match info:
        case inspect.StructType(array_like=True):
            return [_example(field.type) for field in info.fields]
        case inspect.StructType():
            tag = {info.tag_field: info.tag} if info.tag else {}
            return tag | {field.encode_name: _example(field.type) for field in info.fields}
        case inspect.UnionType():
            return _example(info.types[0])
        case inspect.LiteralType():
            return info.values[0]
        case inspect.TupleType():
            return list(map(_example, info.item_types))
        case inspect.CollectionType():
            return [_example(info.item_type)]
        case inspect.DictType():
            return {_example(info.key_type): _example(info.value_type)}
        case inspect.BytesType():
            return b"b" * (info.min_length or 1)
        case inspect.StrType():
            return "s" * (info.min_length or 1)
        case inspect.IntType() | inspect.FloatType():
            return info.ge or 1
        case inspect.BoolType():
            return True
    raise NotImplementedError(f"Add an example of {info}.")
