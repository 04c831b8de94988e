"""A scan's coded data, as plain bits.

In the file, a zero is stuffed after each 0xFF, and any other byte there makes a marker. Copying a
stretch at a time into a window, without the stuffing, lets a decoder load 64 bits with no checks.
Positions are bit addresses: eight times a byte's address, plus the bits of it that are spent.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuaug._jit import helper, inlined
from gpuaug.codecs.native import I8, I32, I64, copy, emit_load, load8, load64, store64

MOST_BLOCKS = 10
# The most that an MCU can read: 64 codes a block, of 16 bits with 15 more, and a load's overhang.
_MCU_BYTES = MOST_BLOCKS * 64 * 31 // 8 + 16
_FULL = 4096 + _MCU_BYTES
_FIRST_RESTART_MARKER = 0xD0

# A stream is these fields, then the window. `_END` is the address after the window's last real
# byte. A damaged MCU reads on from there, into spare room, before `spend` finds it out.
_POSITION, _END, _AT_MARKER, _NEXT_IN_FILE, _LAST_IN_FILE, _WINDOW = range(0, 48, 8)
STREAM_BYTES = _WINDOW + _FULL + _MCU_BYTES


@intrinsic
def peek(_: Any, position: Any) -> Any:
    """A word whose highest 57 bits, at least, are those from `position` on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = emit_load(builder, builder.lshr(arguments[0], I64(3)), I64)
        return builder.shl(builder.bswap(word), builder.and_(arguments[0], I64(7)))

    return types.int64(types.int64), emit


@intrinsic
def highest(_: Any, word: Any, count: Any) -> Any:
    """The highest 1 to 63 bits of `word`, as a positive number."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.lshr(arguments[0], builder.and_(builder.neg(arguments[1]), I64(63)))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _find_ff(_: Any, start: Any, count: Any) -> Any:
    """The address of the first 0xFF among `count` bytes, or 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(I8.as_pointer(), [I8.as_pointer(), I32, I64])
        memchr = cgutils.get_or_insert_function(builder.module, kind, "memchr")
        start = builder.inttoptr(arguments[0], I8.as_pointer())
        return builder.ptrtoint(builder.call(memchr, [start, I32(0xFF), arguments[1]]), I64)

    return types.int64(types.int64, types.int64), emit


@inlined
def begin(stream: int, start: int, count: int) -> None:
    """Read from the `count` bytes of a file at `start`."""
    store64(stream + _POSITION, 8 * (stream + _WINDOW))
    store64(stream + _END, stream + _WINDOW)
    store64(stream + _AT_MARKER, False)
    store64(stream + _NEXT_IN_FILE, start)
    store64(stream + _LAST_IN_FILE, start + count - 1)


@inlined
def ready(stream: int) -> int:
    """The position, with the bits of a whole MCU after it, or all up to a marker."""
    unspent = load64(stream + _END) - (load64(stream + _POSITION) >> 3)
    if unspent < _MCU_BYTES and not load64(stream + _AT_MARKER):
        _refill(stream, unspent)
    return load64(stream + _POSITION)


@inlined
def spend(stream: int, position: int) -> bool:
    """Move on to `position`, and tell whether the bits before it were all real."""
    store64(stream + _POSITION, position)
    return position <= 8 * load64(stream + _END)


@inlined
def restart(stream: int, number: int) -> bool:
    """Pass restart marker `number`, if nothing but a last byte's padding lies before it."""
    marker, end = load64(stream + _NEXT_IN_FILE), 8 * load64(stream + _END)
    if marker >= load64(stream + _LAST_IN_FILE) or end - load64(stream + _POSITION) >= 8:
        return False
    store64(stream + _POSITION, end)
    store64(stream + _AT_MARKER, False)
    store64(stream + _NEXT_IN_FILE, marker + 2)
    return load8(marker + 1) == _FIRST_RESTART_MARKER + number


@helper
def _refill(stream: int, unspent: int) -> None:
    position, source = load64(stream + _POSITION), load64(stream + _NEXT_IN_FILE)
    # The file's last byte is never data, since each 0xFF is read with the byte after it.
    last = load64(stream + _LAST_IN_FILE)
    copy(stream + _WINDOW, position >> 3, unspent)
    target, full = stream + _WINDOW + unspent, stream + _WINDOW + _FULL
    at_marker = source >= last
    while target < full and not at_marker:
        count = min(full - target, last - source)
        ff = _find_ff(source, count)
        stuffed = ff != 0 and load8(ff + 1) == 0
        if ff:
            count = ff - source + stuffed
        copy(target, source, count)
        target, source = target + count, source + count + stuffed
        at_marker = source >= last or (ff != 0 and not stuffed)
    store64(stream + _POSITION, 8 * (stream + _WINDOW) + (position & 7))
    store64(stream + _END, target)
    store64(stream + _AT_MARKER, at_marker)
    store64(stream + _NEXT_IN_FILE, source)
