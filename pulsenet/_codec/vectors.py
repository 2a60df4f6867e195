"""The machine operations that numba lacks, as generic LLVM that compiles for any CPU.

A block is 64 words, so that one fact about each of them fits a 64-bit mask. No load here reaches
outside its array: what lies past the end reads as zeros.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pulsenet._codec.jit import INT, intrinsic

BLOCK = 64
CLASSES = 16

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_ROW = ir.VectorType(_I64, 4)
_PREFETCH_BYTES = 2048


@intrinsic
def word_bits(_: Any, words: Any) -> Any:
    """The width of an array's words, as a constant that the optimizer can see."""
    return INT(words), lambda *_: _I64(words.dtype.bitwidth)


@intrinsic
def like(_: Any, words: Any, number: Any) -> Any:
    """Cut a number to an array's words. numba widens all arithmetic, which slows vector loops."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.cast(builder, args[1], number, words.dtype)

    return words.dtype(words, number), emit


@intrinsic
def rotate_left(_: Any, word: Any, bits: Any) -> Any:
    """Rotate by more than none and less than all of a word's bits."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        left = builder.trunc(args[1], args[0].type)
        right = builder.sub(left.type(word.bitwidth), left)
        return builder.or_(builder.shl(args[0], left), builder.lshr(args[0], right))

    return word(word, INT), emit


@intrinsic
def count_ones(_: Any, mask: Any) -> Any:
    return INT(INT), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def trailing_zeros(_: Any, mask: Any) -> Any:
    return INT(INT), lambda _, builder, __, args: builder.cttz(args[0], cgutils.false_bit)


@intrinsic
def bit_length(_: Any, number: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.sub(_I64(64), builder.ctlz(args[0], cgutils.false_bit))

    return INT(INT), emit


@intrinsic
def eight_bytes(_: Any, data: Any, start: Any) -> Any:
    """The little-endian integer at any offset in a byte array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(_load(context, builder, data, args[0], args[1], 8), _I64)

    return INT(data, INT), emit


@intrinsic
def changed_mask(_: Any, old: Any, new: Any, start: Any) -> Any:
    """Which words of a block differ."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        before = _load(context, builder, old, args[0], args[2], BLOCK)
        after = _load(context, builder, new, args[1], args[2], BLOCK)
        return builder.bitcast(builder.icmp_unsigned("!=", before, after), _I64)

    return INT(old, new, INT), emit


@intrinsic
def prefetch(_: Any, words: Any, start: Any) -> Any:
    """Ask for a block well ahead, as the CPU stops guessing at each page. This cannot fault."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        data = context.make_array(words)(context, builder, args[0]).data
        here = builder.bitcast(builder.gep(data, [args[1]]), _I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [here.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(words.dtype.bitwidth // 8):
            ahead = builder.gep(here, [_I64(_PREFETCH_BYTES + 64 * line)])
            builder.call(function, [ahead, _I32(0), _I32(3), _I32(1)])

    return types.void(words, INT), emit


@intrinsic
def classify(_: Any, words: Any, start: Any, rule: Any, masks: Any, seen: Any, row: Any) -> Any:
    """Sort a block's words into classes, and note the result in a row of two tables.

    The class is `(word >> shift & mask) - floor`, clamped, and `rule` holds those three numbers.
    The row of `masks` gets each class's members, in the order 0, 4, 8, 12, 1, 5, and so on. The
    next row of `seen` gets this row's counts plus the block's, in the classes' own order.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        block = _load(context, builder, words, args[0], args[1], BLOCK)
        shift, mask, floor = cgutils.unpack_tuple(builder, args[2])
        lanes = ir.VectorType(_I8, BLOCK)
        shifted = builder.lshr(block, _splat(builder, shift, block.type))
        exponents = builder.and_(builder.trunc(shifted, lanes), _splat(builder, mask, lanes))
        lowest, top = _splat(builder, floor, lanes), lanes(CLASSES - 1)
        raised = builder.select(builder.icmp_unsigned(">", exponents, lowest), exponents, lowest)
        above = builder.sub(raised, lowest)
        classes = builder.select(builder.icmp_unsigned("<", above, top), above, top)

        # One mask for each bit of the class number gives all the classes' masks at once.
        planes = {}
        for bit in (8, 4, 2, 1):
            has_bit = builder.icmp_unsigned("!=", builder.and_(classes, lanes(bit)), lanes(0))
            planes[bit] = _splat(builder, builder.bitcast(has_bit, _I64), _ROW)

        # Lane j counts the classes from 4j on, each in 16 bits, so that a row is one vector.
        kind = ir.FunctionType(_ROW, [_ROW])
        ones = cgutils.get_or_insert_function(builder.module, kind, "llvm.ctpop.v4i64")
        totals = builder.load(_row(context, builder, seen, args[4], args[5]), align=1)
        first = _row(context, builder, masks, args[3], builder.mul(args[5], _I64(4)))
        for field in range(4):
            members = _ROW(-1)
            for bit, plane in planes.items():
                flips = _ROW([0 if 4 * lane + field & bit else -1 for lane in range(4)])
                members = builder.and_(members, builder.xor(plane, flips))
            builder.store(members, builder.gep(first, [_I64(field)]), align=1)
            counts = builder.shl(builder.call(ones, [members]), _ROW(16 * field))
            totals = builder.add(totals, counts)
        following = builder.add(args[5], _I64(1))
        builder.store(totals, _row(context, builder, seen, args[4], following), align=1)

    return types.void(words, INT, rule, masks, seen, INT), emit


def _load(context: Any, builder: Any, kind: Any, value: Any, start: Any, lanes: int) -> Any:
    """Load a vector at an offset that is not negative, padded with zeros past the end."""
    array = context.make_array(kind)(context, builder, value)
    vector = ir.VectorType(ir.IntType(kind.dtype.bitwidth), lanes)
    source, left = builder.gep(array.data, [start]), builder.sub(array.nitems, start)
    result, padded = cgutils.alloca_once(builder, vector), cgutils.alloca_once(builder, vector)
    with builder.if_else(builder.icmp_signed(">=", left, _I64(lanes)), likely=True) as (fits, tail):
        with fits:
            builder.store(builder.load(builder.bitcast(source, result.type), align=1), result)
        with tail:
            builder.store(vector(None), padded)
            with builder.if_then(builder.icmp_signed(">", left, _I64(0))):
                cgutils.raw_memcpy(builder, padded, source, left, kind.dtype.bitwidth // 8)
            builder.store(builder.load(padded), result)
    return builder.load(result)


def _row(context: Any, builder: Any, kind: Any, value: Any, row: Any) -> Any:
    """Point into a scratch array that is taken as vectors of 32 bytes."""
    data = context.make_array(kind)(context, builder, value).data
    return builder.gep(builder.bitcast(data, _ROW.as_pointer()), [row])


def _splat(builder: Any, number: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), builder.trunc(number, vector.element), _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, vector.count)(None))
