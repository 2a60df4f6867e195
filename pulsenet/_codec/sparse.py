"""Code sparse changes to floats, by the class of the old exponent.

An optimizer step has about the same size for every weight, while an ulp doubles with each
exponent. So the old exponent, which the receiver has, predicts both whether a weight changes and
by how much. A change costs the number of unchanged weights of its class before it, a sign and a
magnitude. All arithmetic is on integers, so the result is exact for any bit pattern.

A segment is coded in parts with a bounded number of changes, which bounds the scratch memory.
The decoder classifies a whole tile of blocks before it places that tile's changes, which spares it
a branch for each change that the CPU would guess wrong.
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
_TILE = 256  # Blocks. Their tables stay in cache, and their counts fit 16 bits.
_SAMPLES = 64
_SMALL = 4096  # Up to this many words, zstd's frames and tables outweigh its speed.
_WIDTHS = 1, 2, 4

_Rule = tuple[int, int, int]  # The shift, mask and floor that give a word's class.
_Changes = tuple[Array, Array, Array]  # For each class: how many, their gaps, and their steps.
_Tile = tuple[Array, Array, Array, Array]  # The two tables of `classify`, and two for a walk.
_RULE = types.UniTuple(INT, 3)
_CHANGES = types.Tuple((writes(4), writes(4, 2), writes(4, 2)))
_TILES = types.Tuple((writes(8), writes(2), types.Array(INT, 2, "C"), writes(4, 2)))


class WordFormat(NamedTuple):
    """A float's width in bytes, and where it keeps its exponent."""

    width: int
    shift: int
    mask: int


class _Scratch(threading.local):
    def __init__(self) -> None:
        gaps, steps = np.empty((2, CLASSES, _ROW), np.uint32)
        self.changes = np.empty(CLASSES, np.uint32), gaps, steps
        masks, seen = _aligned(4 * _TILE, np.uint64), _aligned(_TILE + 1, np.uint16)
        self.tile = masks, seen, np.empty((2, CLASSES), np.int64), np.empty((3, _ROW), np.uint32)
        self.indices = np.empty(_ROW, np.uint32)
        self.stream = np.empty(4 * _ROW, np.uint64)  # No change takes 256 bits.
        self.stream_bytes = self.stream.data.cast("B")


def _aligned(rows: int, dtype: type) -> Array:
    """Zeros, in rows of 32 bytes that are aligned. A split vector is slow to reload."""
    room = np.zeros(32 * rows + 32, np.uint8)
    return room[-room.ctypes.data % 32 :][: 32 * rows].view(dtype)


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
        start, found = _find(old, new, start, rule, changes, _scratch.tile)
        if found:
            pieces.append(_scratch.stream_bytes[: _write_part(changes, stream)].tobytes())
            total += found
    return pieces, total


def decode(
    body: Array, words: Array, word_format: WordFormat, logs: list[Array] | None = None
) -> None:
    """Apply a body. `logs` gets each part's changes, as `index << 32 | step` and in no order."""
    if body.size < 2:
        raise BadDataError("A sparse payload is cut short.")
    rule = word_format.shift, word_format.mask, int(body[0])
    used, start = 1, 0
    while used < body.size:
        used = _read_part(body, used, _scratch.changes, _scratch.indices)
        start = _apply(words, start, rule, _scratch.changes, _scratch.tile, _scratch.stream)
        if logs is not None:
            logs.append(_scratch.stream[: sum(_scratch.changes[0].tolist())].copy())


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


@inline
def _members(masks: Array, block: int, c: int) -> int:
    """The mask of a block's words in class c, from where `classify` puts it."""
    return i64(masks[u64(CLASSES * block + 4 * (c & 3) + (c >> 2))])


@inline
def _search(seen: Array, blocks: int, cells: Array, ranks: Array, count: int) -> None:
    """Move each cell of `seen` down its class's column, to the block that has the word of its rank.

    The binary searches go in step, so that none waits for its own last load.
    """
    while blocks > 1:
        stride = CLASSES * (blocks >> 1)
        for k in range(count):
            cell = i64(cells[k])
            # A shift by 63 would be known for a comparison, and compiled to a branch.
            cells[k] = cell + (stride & i64(seen[u64(cell + stride)]) - i64(ranks[k]) - 1 >> 16)
        blocks -= blocks >> 1


@inline
def _blocks_from(start: int, words: Array) -> int:
    return min((words.size - start + BLOCK - 1) // BLOCK, _TILE)


@kernel(*[(reads(width), reads(width), INT, _RULE, _CHANGES, _TILES) for width in _WIDTHS])
def _find(
    old: Array, new: Array, start: int, rule: _Rule, changes: _Changes, tile: _Tile
) -> tuple[int, int]:
    """List one part's changes. Return where the next part starts, and how many there were.

    A word's rank is the number of words of its class before it in the tile.
    """
    counts, gaps, steps = changes
    shift, mask, floor = rule
    masks, seen, rows, _ = tile
    next_rank = rows[0]
    for c in range(CLASSES):
        counts[c] = next_rank[c] = 0
    found = 0
    while start < old.size:
        blocks = _blocks_from(start, old)
        for block in range(blocks):
            at = start + BLOCK * block
            prefetch(old, at)
            prefetch(new, at)
            changed = changed_mask(old, new, at)
            classify(old, at, rule, masks, seen, block)
            found += count_ones(changed)
            while changed:
                lane = trailing_zeros(changed)
                before, after = i64(old[u64(at + lane)]), i64(new[u64(at + lane)])
                c = min(max((before >> shift & mask) - floor, 0), CLASSES - 1)
                earlier = count_ones(_members(masks, block, c) & (1 << lane) - 1)
                rank, n = i64(seen[u64(CLASSES * block + c)]) + earlier, counts[u64(c)]
                gaps[u64(c), n] = rank - next_rank[u64(c)]
                steps[u64(c), n] = _signed(after - before, word_bits(old))
                next_rank[u64(c)], counts[u64(c)] = rank + 1, n + 1
                changed &= changed - 1
            if found >= PART_CHANGES:
                return at + BLOCK, found
        for c in range(CLASSES):
            next_rank[c] -= i64(seen[CLASSES * blocks + c])
        start += BLOCK * blocks
    return start, found


@kernel(*[(writes(width), INT, _RULE, _CHANGES, _TILES, writes(8)) for width in _WIDTHS])
def _apply(
    words: Array, start: int, rule: _Rule, changes: _Changes, tile: _Tile, log: Array
) -> int:
    """Make and log one part's changes, and return where the next part starts."""
    counts, gaps, steps = changes
    masks, seen, rows, lists = tile
    next_rank, done, cells, ranks, due_steps = rows[0], rows[1], lists[0], lists[1], lists[2]
    left, logged, end = 0, 0, start
    for c in range(CLASSES):
        next_rank[c] = done[c] = 0
        left += i64(counts[c])
    while left:
        if start >= words.size:
            raise BadDataError("A sparse payload has more changes than its base has room for.")
        blocks = _blocks_from(start, words)
        for block in range(blocks):
            prefetch(words, start + BLOCK * block)
            classify(words, start + BLOCK * block, rule, masks, seen, block)
        due = 0
        for c in range(CLASSES):
            n, count, after = done[c], i64(counts[c]), next_rank[c]
            total = i64(seen[CLASSES * blocks + c])
            while n < count:
                rank = after + i64(gaps[c, u64(n)])
                if rank >= total:
                    break
                cells[u64(due)], ranks[u64(due)], due_steps[u64(due)] = c, rank, steps[c, u64(n)]
                n, after, due = n + 1, rank + 1, due + 1
            done[c], next_rank[c] = n, after - total
        _search(seen, blocks, cells, ranks, due)
        for k in range(due):
            block, c = i64(cells[k]) // CLASSES, i64(cells[k]) % CLASSES
            lane = _nth_one(_members(masks, block, c), i64(ranks[k]) - i64(seen[cells[k]]))
            cells[k] = BLOCK * block + lane
        for k in range(due):
            i = start + i64(cells[k])
            if i >= words.size:
                raise BadDataError("A sparse payload has a change past the end of its base.")
            words[u64(i)] += due_steps[k]
            log[u64(logged + k)] = i << 32 | i64(due_steps[k])
            end = max(end, (i | BLOCK - 1) + 1)
        left, logged = left - due, logged + due
        start += BLOCK * blocks
    return end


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
