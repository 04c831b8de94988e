"""The coefficients of one block. Each function gives the position after them, or `BAD_CODE`.

The loops look up by `early`, the bits left from the last load, so as not to wait for the next.
"""

from __future__ import annotations

import numpy as np

from gpuaug._jit import inlined
from gpuaug.codecs.huffman.bits import highest, peek
from gpuaug.codecs.huffman.tables import (
    ADVANCE,
    BIAS,
    BITS,
    FIRST_ADVANCE,
    FIRST_BITS,
    FIRST_VALUE,
    INDEX_BITS,
    PAIRS,
    SKIPS,
    advance_of,
    look_up,
    signed,
)
from gpuaug.codecs.native import load8, load16, store16

BAD_CODE = 0
_LAST = 63


def _along_the_zigzag(place: int) -> tuple[int, int]:
    row, column = divmod(place, 8)
    return row + column, row if (row + column) % 2 else column


# The byte offset of each coefficient in a block. As in libjpeg, a run past the end lands on the
# last one. So does the 0 that ends a block, which spares a branch. A pair reaches 62 + 16 + 64.
ORDER = np.pad(2 * np.array(sorted(range(64), key=_along_the_zigzag), np.uint8), (0, 80), "edge")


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
