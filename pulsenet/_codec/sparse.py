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
from numba import types

from pulsenet._codec.bits import get_near, peek, put, put_near
from pulsenet._codec.jit import INT, Array, i64, inline, kernel, reads, u64, writes
from pulsenet._codec.lists import get_list, put_list
from pulsenet._codec.vectors import (
    BLOCK,
    CLASSES,
    changed_mask,
    classes_below,
    classify,
    count_ones,
    prefetch,
    trailing_zeros,
    word_bits,
)
from pulsenet._errors import BadDataError

PART_CHANGES = 1 << 15  # A part ends with the block in which it reaches this many.

_MOST_CHANGES = PART_CHANGES + BLOCK - 1
_ROW = _MOST_CHANGES + 17  # Not a power of two, or the rows would compete for the same cache sets.
_NEVER = 1 << 62
_SAMPLES = 64
_SMALL = 4096  # Up to this many words, zstd's frames and tables outweigh its speed.
_WIDTHS = 1, 2, 4

_Rule = tuple[int, int, int]  # The shift, mask and floor that give a word's class.
_Changes = tuple[Array, Array, Array]  # For each class: how many, their gaps, and their steps.
_RULE = types.UniTuple(INT, 3)
_CHANGES = types.Tuple((writes(4), writes(4, 2), writes(4, 2)))
_TABLE = types.Array(INT, 2, "C")


class WordFormat(NamedTuple):
    """A float's width in bytes, and where it keeps its exponent."""

    width: int
    shift: int
    mask: int


class _Scratch(threading.local):
    def __init__(self) -> None:
        gaps, steps = np.empty((2, CLASSES, _ROW), np.uint32)
        self.changes = np.empty(CLASSES, np.uint32), gaps, steps
        self.table = _aligned_table(4)  # Where a walk through the words stands in each class.
        self.indices = np.empty(_ROW, np.uint32)
        self.stream = np.empty(4 * _ROW, np.uint64)  # No change takes 256 bits.
        self.stream_bytes = self.stream.data.cast("B")


def _aligned_table(rows: int) -> Array:
    """A cache-aligned table with a column for each class. A split vector is slow to reload."""
    room = np.empty(rows * CLASSES + 8, np.int64)
    return room[-room.ctypes.data % 64 // 8 :][: rows * CLASSES].reshape(rows, CLASSES)


_scratch = _Scratch()


def encode(old: Array, new: Array, word_format: WordFormat) -> tuple[list[bytes], int] | None:
    """Return the pieces of a payload's body and the number of changes, unless they are dense."""
    changes, stream = _scratch.changes, _scratch.stream
    floor, dense = _survey(old, new, word_format.shift, word_format.mask, _scratch.indices)
    if dense:
        return None
    rule = word_format.shift, word_format.mask, floor
    pieces, start, total = [bytes((floor,))], 0, 0
    while start < old.size:
        start, found = _find(old, new, start, rule, changes, _scratch.table)
        if found:
            pieces.append(_scratch.stream_bytes[: _write_part(changes, stream)].tobytes())
            total += found
    return pieces, total


def decode(body: Array, words: Array, word_format: WordFormat) -> None:
    if body.size < 2:
        raise BadDataError("A sparse payload is cut short.")
    rule = word_format.shift, word_format.mask, int(body[0])
    used, start = 1, 0
    while used < body.size:
        used = _read_part(body, used, _scratch.changes, _scratch.indices)
        start = _apply(words, start, rule, _scratch.changes, _scratch.table)


@inline
def _signed(number: int, bits: int) -> int:
    return i64(number) << 64 - bits >> 64 - bits


@inline
def _nth_one(mask: int, n: int) -> int:
    """The index of the set bit that has n others below it, by a branchless binary search."""
    index = 0
    for width in (32, 16, 8, 4, 2, 1):
        index += width & -i64(count_ones(mask & (1 << index + width) - 1) <= n)
    return index


@kernel(*[(reads(width), reads(width), INT, INT, writes(4)) for width in _WIDTHS])
def _survey(old: Array, new: Array, shift: int, mask: int, tally: Array) -> tuple[int, bool]:
    """From a sample, choose the floor of the classes, and say whether the changes are dense."""
    for exponent in range(mask + 1):
        tally[exponent] = 0
    samples, changed = min(_SAMPLES, old.size), 0
    for n in range(samples):
        i = n * (old.size // samples - 1 | 1)  # An odd stride does not keep to a few columns.
        tally[old[i] >> shift & mask] += 1
        changed += old[i] != new[i]
    top, above = mask, 0  # The top class takes at least an eighth of the words.
    while top >= CLASSES and 8 * (above + i64(tally[top])) <= samples:
        top, above = top - 1, above + i64(tally[top])
    # When nearly everything changes, byte planes are nearly as small, and much faster.
    return top - (CLASSES - 1), old.size > _SMALL and 4 * changed > 3 * samples


@kernel(*[(reads(width), reads(width), INT, _RULE, _CHANGES, _TABLE) for width in _WIDTHS])
def _find(
    old: Array, new: Array, start: int, rule: _Rule, changes: _Changes, table: Array
) -> tuple[int, int]:
    """List one part's changes. Return where the next part starts, and how many there were.

    A word's rank is the number of words of its class before it in the part.
    """
    counts, gaps, steps = changes
    shift, mask, floor = rule
    members, seen, next_rank = table[0], table[1], table[2]
    for c in range(CLASSES):
        counts[c] = seen[c] = next_rank[c] = 0
    found = 0
    while start < old.size and found < PART_CHANGES:
        prefetch(old, start)
        prefetch(new, start)
        changed = changed_mask(old, new, start)
        classify(old, start, rule, members, seen)
        while changed:
            lane = trailing_zeros(changed)
            before, after = i64(old[u64(start + lane)]), i64(new[u64(start + lane)])
            c = u64(min(max((before >> shift & mask) - floor, 0), CLASSES - 1))
            rank, n = seen[c] - count_ones(members[c] & -1 << lane), counts[c]
            gaps[c, n] = rank - next_rank[c]
            steps[c, n] = _signed(after - before, word_bits(old))
            next_rank[c], counts[c] = rank + 1, n + 1
            found += 1
            changed &= changed - 1
        start += BLOCK
    return start, found


@kernel(*[(writes(width), INT, _RULE, _CHANGES, _TABLE) for width in _WIDTHS])
def _apply(words: Array, start: int, rule: _Rule, changes: _Changes, table: Array) -> int:
    """Make one part's changes, and return where the next part starts."""
    counts, gaps, steps = changes
    members, seen, next_rank, done = table[0], table[1], table[2], table[3]
    left = 0
    for c in range(CLASSES):
        seen[c] = done[c] = 0
        next_rank[c] = gaps[c, 0] if counts[c] else _NEVER
        left += i64(counts[c])
    while left:
        if start >= words.size:
            raise BadDataError("A sparse payload has more changes than its base has room for.")
        prefetch(words, start)
        classify(words, start, rule, members, seen)
        due = classes_below(next_rank, seen)
        while due:
            c = u64(trailing_zeros(due))
            rank, n = next_rank[c], done[c]
            i = start + _nth_one(members[c], rank - seen[c] + count_ones(members[c]))
            if i >= words.size:
                raise BadDataError("A sparse payload has a change past the end of its base.")
            words[u64(i)] += steps[c, u64(n)]
            rank = rank + 1 + i64(gaps[c, u64(n + 1)]) if n + 1 < counts[c] else _NEVER
            next_rank[c], done[c] = rank, n + 1
            left -= 1
            due &= due - (rank >= seen[c])  # The class stays due if its next change is here too.
        start += BLOCK
    return start


@kernel((_CHANGES, writes(8)))
def _write_part(changes: _Changes, stream: Array) -> int:
    """Code the listed changes, overwriting the lists. Return the length in bytes."""
    counts, gaps, steps = changes
    stream[0] = 0
    at = count = gap_scale = step_scale = zeros = i64(0)
    for c in range(CLASSES - 1, -1, -1):
        at = put_near(stream, at, i64(counts[c]), count, count // 4 + 1)
        count = i64(counts[c])
        if not count:
            continue
        at, gap_scale = put_list(stream, at, gaps[c, :count], max(gap_scale - 2, 0))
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


@kernel((reads(1), INT, _CHANGES, writes(4)))
def _read_part(stream: Array, used: int, changes: _Changes, indices: Array) -> int:
    """List the changes of the part after `used` bytes, and return the bytes used up to its end."""
    counts, gaps, steps = changes
    at = 8 * used
    total = count = gap_scale = step_scale = zeros = i64(0)
    for c in range(CLASSES - 1, -1, -1):
        count, at = get_near(stream, at, count, count // 4 + 1, _MOST_CHANGES - total)
        counts[c] = count
        if not count:
            continue
        total += count
        at, gap_scale = get_list(stream, at, gaps[c, :count], max(gap_scale - 2, 0), indices)
        zeros, signs = get_near(stream, at, zeros, 1, 31)
        row = steps[c, :count]
        at, step_scale = get_list(stream, signs + count, row, step_scale + 1, indices)
        for i in range(count):
            row[i] = (i64(row[i]) + 1 << zeros) * (1 - 2 * (peek(stream, signs + i) & 1))
    used = at + 7 >> 3
    if used > stream.size:
        raise BadDataError("A sparse payload is cut short.")
    if used < stream.size and total < PART_CHANGES:
        raise BadDataError("A sparse payload goes on after its last part.")
    return used
