"""Huffman tables that decode several JPEG coefficients with one look-up of the next few bits.

An AC symbol holds a run of zeros and a size, and a DC symbol only a size. That many bits of value
follow the symbol's code. A symbol's advance is how far it moves along the block's 64 places.

Positions are bit addresses: eight times a byte's address, plus the bits of it that are spent. What
reads a block gives the position after it, or `BAD_CODE`. Its loop looks up by `early`, the bits
left from the last load, so as not to wait for the next.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuaug._jit import helper, inlined
from gpuaug.codecs import native
from gpuaug.codecs.native import I64, load8, load16, load32, store8, store16, store32, store64

BAD_CODE = 0
_LAST = 63
INDEX_BITS = 10
_ENTRIES = 1 << INDEX_BITS
_LONGEST_CODE = 16
_SIXTEEN_ZEROS, _END_OF_BLOCK, _TOO_LONG = 0xF0, 64, 255
_DEFINED_SYMBOLS = 17  # Where they start in libjpeg's JHUFF_TBL, after a count for each length.

# A table starts with what finds a long code: by length, where its codes end and what turns one into
# a rank; by rank, the symbols. Then, by the next bits, come a short code's length and symbol, and
# an AC table's two kinds of shortcut.
_LIMITS, _TO_RANK, _SYMBOLS, _CODES = 0, 72, 144, 400
PAIRS = _CODES + 2 * _ENTRIES
SKIPS = PAIRS + 8 * _ENTRIES
DC_TABLE_BYTES, AC_TABLE_BYTES = PAIRS, SKIPS + 4 * _ENTRIES

# Both shortcuts start with the bits and the advance of all their symbols, and the advance before
# the last. A pair goes on with its first symbol, which is empty if there is room for only one. The
# last value may run past the index: it is all the pair's bits, as a number, plus `BIAS`.
BITS, ADVANCE, FIRST_ADVANCE, FIRST_BITS, FIRST_VALUE, BIAS = 0, 1, 2, 3, 4, 6


def _along_the_zigzag(place: int) -> tuple[int, int]:
    row, column = divmod(place, 8)
    return row + column, row if (row + column) % 2 else column


# The byte offset of each coefficient in a block. As in libjpeg, a run past the end lands on the
# last one. So does the 0 that ends a block, which spares a branch. A pair reaches 62 + 16 + 64.
ORDER = np.pad(2 * np.array(sorted(range(64), key=_along_the_zigzag), np.uint8), (0, 80), "edge")


@native.primitive
def peek(builder: Any, position: Any) -> Any:
    """A word whose highest 57 bits, at least, are those from `position` on."""
    word = native.emit_load(builder, builder.lshr(position, I64(3)), I64)
    return builder.shl(builder.bswap(word), builder.and_(position, I64(7)))


@native.primitive
def highest(builder: Any, word: Any, count: Any) -> Any:
    """The highest 1 to 63 bits of `word`, as a positive number."""
    return builder.lshr(word, builder.and_(builder.neg(count), I64(63)))


@inlined
def advance_of(symbol: int) -> int:
    return (symbol >> 4) + 1 if symbol & 15 or symbol == _SIXTEEN_ZEROS else _END_OF_BLOCK


@inlined
def signed(bits: int, size: int) -> int:
    """The value that the lowest `size` bits stand for. It is negative if the first is 0."""
    mask = (1 << size) - 1
    bits &= mask
    return bits if bits > mask >> 1 else bits - mask


@inlined
def look_up(table: int, word: int) -> tuple[int, int]:
    """The length and symbol of the code that `word` starts with; length 0 if there is none."""
    code = load16(table + _CODES + 2 * highest(word, INDEX_BITS))
    if code & 255 <= INDEX_BITS:
        return code & 255, code >> 8
    ahead, length = highest(word, _LONGEST_CODE), INDEX_BITS + 1
    for longer in range(INDEX_BITS + 1, _LONGEST_CODE + 1):
        length += ahead >= load32(table + _LIMITS + 4 * longer)
    if length > _LONGEST_CODE:
        return 0, 0
    rank = (highest(word, length) + load32(table + _TO_RANK + 4 * length)) & 255
    return length, load8(table + _SYMBOLS + rank)


@helper
def build_codes(table: int, definition: int) -> None:
    """Prepare `look_up`, from a JHUFF_TBL that libjpeg has found sound."""
    code = rank = filled = 0
    for length in range(1, _LONGEST_CODE + 1):
        store32(table + _TO_RANK + 4 * length, rank - code)
        for _ in range(load8(definition + length)):
            symbol = load8(definition + _DEFINED_SYMBOLS + rank)
            store8(table + _SYMBOLS + rank, symbol)
            code, rank = code + 1, rank + 1
            while length <= INDEX_BITS and filled < code << (INDEX_BITS - length):
                store16(table + _CODES + 2 * filled, symbol << 8 | length)
                filled += 1
        store32(table + _LIMITS + 4 * length, code << (_LONGEST_CODE - length))
        code <<= 1
    for index in range(filled, _ENTRIES):
        store16(table + _CODES + 2 * index, _TOO_LONG)


@helper
def build_shortcuts(table: int) -> None:
    for index in range(_ENTRIES):
        store64(table + PAIRS + 8 * index, _pair(table, index))
        store32(table + SKIPS + 4 * index, _skip(table, index))


@inlined
def _code_at(table: int, index: int, spent: int) -> tuple[int, int, int]:
    """The end, size and advance of the code after `spent` bits, if it ends by `INDEX_BITS`."""
    code = load16(table + _CODES + 2 * ((index << spent) & (_ENTRIES - 1)))
    return spent + (code & 255), code >> 8 & 15, advance_of(code >> 8)


@inlined
def _pair(table: int, index: int) -> int:
    """Up to two symbols whose codes and signs lie in `index`; 0 if there is none."""
    end, size, advance = _code_at(table, index, 0)
    if end + (size > 0) > INDEX_BITS:
        return 0
    first = 1 << 8 * FIRST_ADVANCE
    if end + size < INDEX_BITS and advance != _END_OF_BLOCK:
        next_end, next_size, next_advance = _code_at(table, index, end + size)
        if next_end + (next_size > 0) <= INDEX_BITS:
            value = signed(index >> (INDEX_BITS - end - size), size) & 0xFFFF
            first = advance << 8 * FIRST_ADVANCE | (end + size) << 8 * FIRST_BITS
            first |= value << 8 * FIRST_VALUE
            end, size, advance = next_end, next_size, advance + next_advance
    known = (index << 16) >> (INDEX_BITS + 16 - end - size)
    return end + size | advance << 8 * ADVANCE | first | (signed(known, size) - known) << 8 * BIAS


@inlined
def _skip(table: int, index: int) -> int:
    """All the symbols whose codes lie in `index`. With none, it seems to start past the block."""
    bits, before, reached = 0, _END_OF_BLOCK, 0
    while bits < INDEX_BITS and reached < _END_OF_BLOCK:
        end, size, advance = _code_at(table, index, bits)
        if end > INDEX_BITS:
            break
        bits, before, reached = end + size, reached, reached + advance
    return bits | reached << 8 * ADVANCE | before << 8 * FIRST_ADVANCE


@inlined
def read_dc(table: int, position: int) -> tuple[int, int]:
    """The position, and the change from the component's last DC coefficient."""
    word = peek(position)
    length, size = look_up(table, word)
    if not length:
        return BAD_CODE, 0
    return position + length + size, signed(highest(word, length + size), size)


@inlined
def read_ac(table: int, position: int, block: int, order: int) -> int:
    word = early = peek(position)
    k = 0
    while k < _LAST:
        pair = table + PAIRS + 8 * highest(early, INDEX_BITS)
        bits = load8(pair + BITS)
        if bits:
            first = k + load8(pair + FIRST_ADVANCE)
            store16(block + load8(order + first), load16(pair + FIRST_VALUE))
            if first >= _LAST and load8(pair + FIRST_BITS):  # The rest belongs to the next block.
                return position + load8(pair + FIRST_BITS)
            k += load8(pair + ADVANCE)
            value = highest(word, bits) + load16(pair + BIAS)
        else:
            length, symbol = look_up(table, word)
            if not length:
                return BAD_CODE
            bits, k = length + (symbol & 15), k + advance_of(symbol)
            value = signed(highest(word, bits), symbol & 15)
        store16(block + load8(order + k), value)
        position += bits
        early, word = word << bits, peek(position)
    return position


@inlined
def skip_ac(table: int, position: int) -> int:
    word = early = peek(position)
    k = 0
    while k < _LAST:
        skip = table + SKIPS + 4 * highest(early, INDEX_BITS)
        if k + load8(skip + FIRST_ADVANCE) < _LAST:
            bits, k = load8(skip + BITS), k + load8(skip + ADVANCE)
        else:
            length, symbol = look_up(table, word)
            if not length:
                return BAD_CODE
            bits, k = length + (symbol & 15), k + advance_of(symbol)
        position += bits
        early, word = word << bits, peek(position)
    return position
