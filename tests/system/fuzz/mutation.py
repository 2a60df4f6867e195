"""Damage bytes, or one value of the msgpack or JSON that they hold, at any depth."""

import json
from contextlib import suppress

import msgpack

from pulsenet._format import limits

EDGES = [
    *(1 << bits for bits in (0, 6, 7, 8, 15, 16, 31, 32, 62, 63, 64)),
    *(value for name, value in vars(limits).items() if name.isupper()),
    limits.SEGMENTS * limits.SEGMENT_BYTES,
]
ODD_VALUES = [None, True, 0, -1, 1.5, float("nan"), "", "\0", "\ud800", "../a", b"", [], {}, [[]]]
ODD_VALUES += msgpack.ExtType(1, b"a"), msgpack.Timestamp(2**62)
KEYS = "format", "requires", "type", "__metadata__", "unknown", b"bytes", 1
FORMATS = (msgpack.unpackb, msgpack.packb), (json.loads, lambda value: json.dumps(value).encode())
MOST_REPEATED = 20_000  # Characters of a value's repr.


class Mutator:
    def __init__(self, draw, mutate_bytes=None):
        self._draw, self._mutate_bytes = draw, mutate_bytes or self._splice

    def data(self, data):
        if self._draw.random() < 0.6:
            for load, dump in FORMATS:
                with suppress(ValueError, TypeError, OverflowError, RecursionError):
                    return dump(self._value(load(data)))
        return self._draw.choice([self._mutate_bytes, self._mutate_bytes, self._splice])(data)

    def number(self, number):
        near = self._draw.choice([number, number, 2 * number, self._draw.choice(EDGES)])
        return self._draw.choice([near - 1, near, near + 1, self._draw.randrange(256)])

    def _value(self, value):
        draw = self._draw
        if draw.random() < 0.05:
            return draw.choice(ODD_VALUES)
        match value:
            case dict():
                return dict(self._items(list(value.items()), self._entry))
            case [int(start), int(end)] if draw.random() < 0.3:  # Move a range, keeping its length.
                moved = self.number(start)
                return [moved, moved + end - start]
            case list():
                return self._items(value, self._value)
            case bytes():
                return self.data(value)
            case str():
                return self.data(value.encode()).decode(errors="replace")
            case int():
                return self.number(value)
        return draw.choice(ODD_VALUES)

    def _entry(self, entry):
        key, value = entry or (self._draw.choice(KEYS), self._draw.choice([1, ["unknown"]]))
        if self._draw.random() < 0.1:
            return self._value(key), value
        return key, self._value(value)

    def _items(self, items, mutate):
        at = self._draw.randrange(len(items) + 1)
        chosen = items[at : at + 1]
        changed = [mutate(chosen[0] if chosen else None)]
        if self._draw.random() < 0.2:
            changed = self._draw.choice([[], chosen + changed, self._repeated(chosen)])
        return items[:at] + changed + items[at + 1 :]

    def _repeated(self, piece):
        times = self._draw.choice([2, 16, 64, 100, 256, 1024, 16_384]) + self._draw.randrange(2)
        return piece * min(times, MOST_REPEATED // len(repr(piece)))

    def _splice(self, data):
        draw = self._draw
        at, size = draw.randrange(len(data) + 1), draw.choice([1, 1, 2, 4, 8])
        head, piece, tail = data[:at], data[at : at + size], data[at + size :]
        order = draw.choice(["little", "big"])
        number = self.number(int.from_bytes(piece, order)) % 256**size
        # A sparse payload's codes are not aligned to bytes.
        shifted = int.from_bytes(data[at:], "little") >> draw.randint(1, 7)
        return head + draw.choice(
            [
                b"",
                tail,
                number.to_bytes(size, order) + tail,
                draw.randbytes(size) + tail,
                bytes(byte ^ 1 << draw.randrange(8) for byte in piece) + tail,
                self._repeated(piece) + tail,
                shifted.to_bytes(len(data) - at, "little"),
            ]
        )
