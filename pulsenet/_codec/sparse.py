"""Code sparse changes to floats, by the class of the old exponent.

An optimizer step has about the same size for every weight, while an ulp doubles with each
exponent. So the old exponent, which the receiver has, predicts both whether a weight changes and
by how much. A change costs the number of unchanged weights of its class before it, a sign and a
magnitude. All arithmetic is on integers, so the result is exact for any bit pattern.

A segment is coded in parts with a bounded number of changes, which bounds the scratch memory.
"""

import threading
from typing import NamedTuple

import numpy as np

from pulsenet._codec.bits import get_near, peek, put, put_near
from pulsenet._codec.jit import INT, Array, i64, inline, kernel, reads, u64, writes
from pulsenet._codec.lists import get_list, put_list
from pulsenet._codec.vectors import (
    BLOCK,
    CLASSES,
    add_members,
    changed_mask,
    classes_below,
    classify,
    count_ones,
    members,
    prefetch,
    trailing_zeros,
    word_bits,
)
from pulsenet._errors import BadDataError

PART_CHANGES = 1 << 15  # A part ends with the block in which it reaches this many.
SAMPLES = 64

_MOST_CHANGES = PART_CHANGES + BLOCK - 1
_ROW = _MOST_CHANGES + 17  # Not a power of two, or the rows would share their cache lines' sets.
_NEVER = (1 << 32) - 1
_WIDTHS = 1, 2, 4


class Layout(NamedTuple):
    """Where a float keeps its exponent."""

    width: int
    shift: int
    mask: int


class _Scratch(threading.local):
    def __init__(self) -> None:
        # For each class: how many changes, then the gap before each and its step.
        self.changes = (
            np.empty(CLASSES, np.uint32),
            np.empty((CLASSES, _ROW), np.uint32),
            np.empty((CLASSES, _ROW), np.uint32),
        )
        self.cursor = np.empty(BLOCK, np.uint8), np.empty((3, CLASSES), np.uint32)
        self.places = np.empty(_ROW, np.uint32)
        self.stream = np.empty(4 * _ROW, np.uint64)  # No change takes 256 bits.
        self.exponents = np.empty(256, np.uint8)


_scratch = _Scratch()


def encode(old: Array, new: Array, layout: Layout) -> tuple[list[bytes], int]:
    """Return the pieces of a payload's body, and the number of changes."""
    scratch, (_, shift, mask) = _scratch, layout
    changes, stream = scratch.changes, scratch.stream
    floor = _choose_floor(old, shift, mask, scratch.exponents)
    pieces, start, total = [bytes((floor,))], 0, 0
    while start < old.size:
        start, found = _find(old, new, start, shift, mask, floor, *changes, *scratch.cursor)
        if found:
            size = _write_part(*changes, stream)
            pieces.append(stream.data.cast("B")[:size].tobytes())
            total += found
    return pieces, total


def decode(body: memoryview, words: Array, layout: Layout) -> None:
    if len(body) < 2:
        raise BadDataError("A sparse payload is cut short.")
    scratch, (_, shift, mask) = _scratch, layout
    changes, stream = scratch.changes, np.frombuffer(body, np.uint8)
    floor, used, start = body[0], 1, 0
    while used < stream.size:
        used = _read_part(stream, used, *changes, scratch.places)
        start = _apply(words, start, shift, mask, floor, *changes, *scratch.cursor)


@inline
def _signed(number: int, bits: int) -> int:
    return i64(number) << 64 - bits >> 64 - bits


@inline
def _nth_one(mask: int, n: int) -> int:
    """The place of the set bit that has n others below it, by a search with no branch."""
    place = 0
    for width in (32, 16, 8, 4, 2, 1):
        place += width & -i64(count_ones(mask & (1 << place + width) - 1) <= n)
    return place


@kernel(*[(reads(width), INT, INT, writes(1)) for width in _WIDTHS])
def _choose_floor(old: Array, shift: int, mask: int, tally: Array) -> int:
    """Start the top class at a high exponent of a small sample."""
    for exponent in range(mask + 1):
        tally[exponent] = 0
    samples = min(SAMPLES, old.size)
    for i in range(samples):
        tally[old[i * (old.size // samples - 1 | 1)] >> shift & mask] += 1
    top, above = mask, 0
    while top >= CLASSES and 8 * (above + i64(tally[top])) <= samples:
        top, above = top - 1, above + i64(tally[top])
    return top - (CLASSES - 1)


_CHANGES = writes(4), writes(4, 2), writes(4, 2)
_CURSOR = writes(1), writes(4, 2)


@kernel(*[(reads(width), reads(width), *[INT] * 4, *_CHANGES, *_CURSOR) for width in _WIDTHS])
def _find(
    old: Array,
    new: Array,
    start: int,
    shift: int,
    mask: int,
    floor: int,
    counts: Array,
    gaps: Array,
    steps: Array,
    classes: Array,
    cursor: Array,
) -> tuple[int, int]:
    """List one part's changes. Return where the next part starts, and how many there were."""
    seen, next_rank = cursor[0], cursor[1]
    for c in range(CLASSES):
        counts[c] = seen[c] = next_rank[c] = 0
    found = 0
    while start < old.size and found < PART_CHANGES:
        prefetch(old, start)
        prefetch(new, start)
        classify(old, start, shift, mask, floor, classes)
        changed = changed_mask(old, new, start)
        while changed:
            lane = trailing_zeros(changed)
            i, c = u64(start + lane), classes[u64(lane)]
            rank = i64(seen[c]) + count_ones(members(classes, c) & (1 << lane) - 1)
            gaps[c, counts[c]] = rank - next_rank[c]
            steps[c, counts[c]] = _signed(new[i] - old[i], word_bits(old))
            next_rank[c] = rank + 1
            counts[c] += 1
            found += 1
            changed &= changed - 1
        add_members(seen, classes)
        start += BLOCK
    return start, found


@kernel(*[(writes(width), *[INT] * 4, *_CHANGES, *_CURSOR) for width in _WIDTHS])
def _apply(
    words: Array,
    start: int,
    shift: int,
    mask: int,
    floor: int,
    counts: Array,
    gaps: Array,
    steps: Array,
    classes: Array,
    cursor: Array,
) -> int:
    """Make one part's changes, and return where the next part starts."""
    seen, next_rank, done = cursor[0], cursor[1], cursor[2]
    left = 0
    for c in range(CLASSES):
        seen[c] = done[c] = 0
        next_rank[c] = gaps[c, 0] if counts[c] else _NEVER
        left += i64(counts[c])
    while left:
        if start >= words.size:
            raise BadDataError("A sparse payload has more changes than its base has room for.")
        prefetch(words, start)
        classify(words, start, shift, mask, floor, classes)
        add_members(seen, classes)
        due = classes_below(next_rank, seen)
        while due:
            c = u64(trailing_zeros(due))
            lanes = members(classes, c)
            rank, end = i64(next_rank[c]), i64(seen[c])
            i = start + _nth_one(lanes, rank - end + count_ones(lanes))
            if i >= words.size:
                raise BadDataError("A sparse payload has a change past the end of its base.")
            words[u64(i)] += steps[c, done[c]]
            done[c] += 1
            left -= 1
            rank = min(rank + 1 + i64(gaps[c, done[c]]), _NEVER) if done[c] < counts[c] else _NEVER
            next_rank[c] = rank
            due &= due - (rank >= end)
        start += BLOCK
    return start


@kernel((*_CHANGES, writes(8)))
def _write_part(counts: Array, gaps: Array, steps: Array, stream: Array) -> int:
    """Code the listed changes, and spoil the lists. Return the length in bytes."""
    stream[0] = 0
    at = count = gap_scale = step_scale = zeros = i64(0)
    for c in range(CLASSES - 1, -1, -1):
        at = put_near(stream, at, i64(counts[c]), count, count // 4 + 1)
        count = i64(counts[c])
        if not count:
            continue
        at, gap_scale = put_list(stream, at, gaps[c, :count], max(gap_scale - 3, 0))
        row, any_bits = steps[c, :count], 0
        for i in range(count):
            any_bits |= i64(row[i])
        at = put_near(stream, at, trailing_zeros(any_bits), zeros, 1)
        zeros = trailing_zeros(any_bits)
        for i in range(count):
            step = _signed(row[i], 32)
            at = put(stream, at, i64(step < 0), 1)
            row[i] = (abs(step) >> zeros) - 1
        at, step_scale = put_list(stream, at, row, step_scale + 1)
    return at + 7 >> 3


@kernel((reads(1), INT, *_CHANGES, writes(4)))
def _read_part(
    stream: Array, used: int, counts: Array, gaps: Array, steps: Array, places: Array
) -> int:
    """List the changes of the part after `used` bytes, and return the bytes used up to its end."""
    at = 8 * used
    total = count = gap_scale = step_scale = zeros = i64(0)
    for c in range(CLASSES - 1, -1, -1):
        count, at = get_near(stream, at, count, count // 4 + 1, _MOST_CHANGES - total)
        counts[c] = count
        if not count:
            continue
        total += count
        at, gap_scale = get_list(stream, at, gaps[c, :count], max(gap_scale - 3, 0), places)
        zeros, signs = get_near(stream, at, zeros, 1, 31)
        row = steps[c, :count]
        at, step_scale = get_list(stream, signs + count, row, step_scale + 1, places)
        for i in range(count):
            row[i] = (i64(row[i]) + 1 << zeros) * (1 - 2 * (peek(stream, signs + i) & 1))
    used = at + 7 >> 3
    if used > stream.size:
        raise BadDataError("A sparse payload is cut short.")
    if used < stream.size and total < PART_CHANGES:
        raise BadDataError("A sparse payload goes on after its last part.")
    return used
