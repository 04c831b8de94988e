"""A faster Huffman decoder, which libjpeg-turbo asks for one MCU (a few blocks) at a time.

It only counts the bits of blocks outside the crop, and serves files of one scan. It fails at a bad
code, at data that ends early or at a misplaced restart marker, and leaves the verdict to a second
decode without it.

In the file, a zero is stuffed after each 0xFF, and any other byte there makes a marker. Copying a
stretch at a time into a window, without the stuffing, lets the decoder load 64 bits with no checks.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuaug._jit import address_for_c, helper, inlined
from gpuaug.codecs import native
from gpuaug.codecs.jpeg import huffman
from gpuaug.codecs.native import I8, I32, call, copy, load8, load32, load64, store16, store64

_MOST_BLOCKS = 10
# The most that an MCU can read: 64 codes a block, of 16 bits with 15 more, and a load's overhang.
_MCU_BYTES = _MOST_BLOCKS * 64 * 31 // 8 + 16
_FULL = 4096 + _MCU_BYTES
_FIRST_RESTART_MARKER = 0xD0

# A stream is these fields, then the window. `_END` is the address after the window's last real
# byte. A damaged MCU reads on from there, into spare room, before `_spend` finds it out.
_POSITION, _END, _AT_MARKER, _NEXT_IN_FILE, _LAST_IN_FILE, _WINDOW = range(0, 48, 8)
_STREAM_BYTES = _WINDOW + _FULL + _MCU_BYTES

# The slot of the function that we replace is private to the library, so later releases go without.
KNOWN_RELEASES = ("2.", "3.")

# A hook is the addresses of `_take_over` and `_decode_mcu`, then where these fields of
# jpeg_decompress_struct lie: arith_code, restart_interval, comps_in_scan, cur_comp_info,
# MCUs_per_row, blocks_in_MCU, MCU_membership and entropy.
_FIELDS_BY_VERSION = {
    62: (316, 368, 432, 440, 472, 480, 484, 592),
    80: (320, 372, 440, 448, 480, 488, 492, 616),
}
_DECODE_MCU, _ARITHMETIC, _RESTART_INTERVAL, _COMPONENT_COUNT, _COMPONENTS = range(8, 48, 8)
_MCUS_PER_ROW, _BLOCKS_IN_MCU, _MEMBERSHIP, _ENTROPY_DECODER = range(48, 80, 8)
# These lie alike in both versions, as do the fields of a jpeg_component_info.
_ERRORS, _MEMORY, _CLIENT_DATA, _SOURCE = 0, 8, 24, 40
_DC_DEFINITIONS, _AC_DEFINITIONS, _WIDEST_SAMPLING = 232, 264, 408
_DC_NUMBER, _AC_NUMBER, _SCALED_SIZE = 20, 24, 36
_ALLOCATE_LARGE, _IMAGE_POOL, _DECODE_MCU_SLOT = 8, 1, 8

# Our own state is these counters, then a DC prediction a component, then a slot a block of the MCU.
_COLUMN, _COLUMNS, _FIRST_WANTED, _LAST_WANTED, _INTERVAL, _TO_GO, _RESTARTS = range(0, 56, 8)
_BLOCKS, _PREDICTIONS, _SLOTS = 56, 64, 96
_DC_TABLE, _AC_TABLE, _PREDICTION, _NEEDS_AC, _SLOT_BYTES = range(0, 40, 8)
_ORDER = _SLOTS + _MOST_BLOCKS * _SLOT_BYTES
_STREAM = _ORDER + len(huffman.ORDER)
_DC_TABLES = _STREAM + _STREAM_BYTES
_AC_TABLES = _DC_TABLES + 4 * huffman.DC_TABLE_BYTES
_STATE_BYTES = _AC_TABLES + 4 * huffman.AC_TABLE_BYTES


def build(version: int) -> np.ndarray:
    """The hook for a version of the library. Its first entry is `_take_over`."""
    functions = address_for_c(_take_over), address_for_c(_decode_mcu)
    return np.array([*functions, *_FIELDS_BY_VERSION[version]], np.int64)


def _take_over(info: int, hook: int, left: int, right: int) -> int:
    """Replace the decoder of a file of one scan. libjpeg has started it, and checked its tables.

    Only the full-size pixels from `left` up to `right` are wanted. An arithmetic-coded file is left
    alone, which the result tells.
    """
    if load32(info + load64(hook + _ARITHMETIC)):
        return False
    allocate = load64(load64(info + _MEMORY) + _ALLOCATE_LARGE)
    state = call(allocate, (info, _IMAGE_POOL, _STATE_BYTES))
    for counter in range(state, state + _SLOTS, 8):
        store64(counter, 0)
    interleaved = load32(info + load64(hook + _COMPONENT_COUNT)) > 1
    mcu_width = 8 * load32(info + _WIDEST_SAMPLING) if interleaved else 8
    interval = load32(info + load64(hook + _RESTART_INTERVAL))
    store64(state + _COLUMNS, load32(info + load64(hook + _MCUS_PER_ROW)))
    store64(state + _FIRST_WANTED, left // mcu_width)
    store64(state + _LAST_WANTED, (right - 1) // mcu_width)
    store64(state + _INTERVAL, interval)
    store64(state + _TO_GO, interval if interval else -1)
    store64(state + _BLOCKS, load32(info + load64(hook + _BLOCKS_IN_MCU)))
    for k in range(len(huffman.ORDER)):
        native.store8(state + _ORDER + k, huffman.ORDER[k])
    _fill_slots(info, hook, state)
    source = load64(info + _SOURCE)
    _begin(state + _STREAM, load64(source), load64(source + 8))
    store64(info + _CLIENT_DATA, state)
    decoder = load64(info + load64(hook + _ENTROPY_DECODER))
    store64(decoder + _DECODE_MCU_SLOT, load64(hook + _DECODE_MCU))
    return True


@inlined
def _fill_slots(info: int, hook: int, state: int) -> None:
    built_dc = built_ac = 0
    for block in range(load64(state + _BLOCKS)):
        member = load32(info + load64(hook + _MEMBERSHIP) + 4 * block)
        component = load64(info + load64(hook + _COMPONENTS) + 8 * member)
        dc, ac = load32(component + _DC_NUMBER), load32(component + _AC_NUMBER)
        dc_table = state + _DC_TABLES + dc * huffman.DC_TABLE_BYTES
        ac_table = state + _AC_TABLES + ac * huffman.AC_TABLE_BYTES
        if not built_dc >> dc & 1:
            huffman.build_codes(dc_table, load64(info + _DC_DEFINITIONS + 8 * dc))
        if not built_ac >> ac & 1:
            huffman.build_codes(ac_table, load64(info + _AC_DEFINITIONS + 8 * ac))
            huffman.build_shortcuts(ac_table)
        built_dc, built_ac = built_dc | 1 << dc, built_ac | 1 << ac
        slot = state + _SLOTS + block * _SLOT_BYTES
        store64(slot + _DC_TABLE, dc_table)
        store64(slot + _AC_TABLE, ac_table)
        store64(slot + _PREDICTION, state + _PREDICTIONS + 8 * member)
        store64(slot + _NEEDS_AC, load32(component + _SCALED_SIZE) > 1)


def _decode_mcu(info: int, targets: int) -> int:
    """Fill the zeroed blocks that `targets` points to. It is 0 in the rows above the crop."""
    state = load64(info + _CLIENT_DATA)
    stream = state + _STREAM
    position = _ready(stream)
    if load64(state + _TO_GO) == 0:
        if not _restart(stream, load64(state + _RESTARTS) & 7):
            return _give_up(info)
        position = _ready(stream)
        store64(state + _RESTARTS, load64(state + _RESTARTS) + 1)
        store64(state + _TO_GO, load64(state + _INTERVAL))
        for prediction in range(state + _PREDICTIONS, state + _SLOTS, 8):
            store64(prediction, 0)
    store64(state + _TO_GO, load64(state + _TO_GO) - 1)
    column = load64(state + _COLUMN)
    store64(state + _COLUMN, column + 1 if column + 1 < load64(state + _COLUMNS) else 0)
    wanted = targets != 0 and load64(state + _FIRST_WANTED) <= column
    wanted &= column <= load64(state + _LAST_WANTED)
    for block in range(load64(state + _BLOCKS)):
        slot = state + _SLOTS + block * _SLOT_BYTES
        position, change = huffman.read_dc(load64(slot + _DC_TABLE), position)
        if position == huffman.BAD_CODE:
            return _give_up(info)
        prediction, table = load64(slot + _PREDICTION), load64(slot + _AC_TABLE)
        store64(prediction, load64(prediction) + change)
        if wanted:
            store16(load64(targets + 8 * block), load64(prediction))
        if wanted and load64(slot + _NEEDS_AC):
            position = huffman.read_ac(table, position, load64(targets + 8 * block), state + _ORDER)
        else:
            position = huffman.skip_ac(table, position)
        if position == huffman.BAD_CODE:
            return _give_up(info)
    return True if _spend(stream, position) else _give_up(info)


@inlined
def _give_up(info: int) -> int:
    """Call libjpeg's `error_exit`, which does not return. Its message is stale, and is dropped."""
    return call(load64(load64(info + _ERRORS)), (info,))


@native.primitive
def _find_ff(builder: Any, start: Any, count: Any) -> Any:
    """The address of the first 0xFF among `count` bytes, or 0."""
    arguments = [native.pointer(builder, start), I32(0xFF), count]
    found = native.emit_call(builder, "memchr", I8.as_pointer(), arguments)
    return builder.ptrtoint(found, native.I64)


@inlined
def _begin(stream: int, start: int, count: int) -> None:
    """Read from the `count` bytes of a file at `start`."""
    store64(stream + _POSITION, 8 * (stream + _WINDOW))
    store64(stream + _END, stream + _WINDOW)
    store64(stream + _AT_MARKER, False)
    store64(stream + _NEXT_IN_FILE, start)
    store64(stream + _LAST_IN_FILE, start + count - 1)


@inlined
def _ready(stream: int) -> int:
    """The position, with the bits of a whole MCU after it, or all up to a marker."""
    unspent = load64(stream + _END) - (load64(stream + _POSITION) >> 3)
    if unspent < _MCU_BYTES and not load64(stream + _AT_MARKER):
        _refill(stream, unspent)
    return load64(stream + _POSITION)


@inlined
def _spend(stream: int, position: int) -> bool:
    """Move on to `position`, and tell whether the bits before it were all real."""
    store64(stream + _POSITION, position)
    return position <= 8 * load64(stream + _END)


@inlined
def _restart(stream: int, number: int) -> bool:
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
