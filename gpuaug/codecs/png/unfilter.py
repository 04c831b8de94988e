"""Inflates a PNG's rows and undoes their filters, outside the GIL.

A filtered byte depends on the pixels to its left and above, so one row cannot be vectorised along
its length. Instead one vector holds a pixel from each of four rows, and each row trails the one
above it: a wavefront.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuaug._jit import helper, kernel
from gpuaug.codecs import native
from gpuaug.codecs.native import I8, I16, I32, I64, address_of, call, copy, load8, store8

LIBDEFLATE_FUNCTIONS = tuple(
    f"libdeflate_{name}"
    for name in ("crc32", "alloc_decompressor", "zlib_decompress", "free_decompressor")
)
_CRC32, _ALLOCATE, _DECOMPRESS, _FREE = range(4)
_SUCCESS, _OUT_OF_SPACE = 0, 3

_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)
_ROWS, _BYTES_PER_ROW = 4, 4
# Trailing by two pixels rather than one takes the shuffle between rows off the critical path.
_LAG = 2
_STEPS_TO_FILL = _LAG * (_ROWS - 1)
_LINES = 8
PADDING = 64
"""The wavefront reads and writes this far beyond both ends of a row."""
SLACK = 2**17
"""libdeflate gives up less than one stored block (64 KiB) short of the end of its buffer."""

_LANES = ir.VectorType(I16, _ROWS * _BYTES_PER_ROW)
_WORDS = ir.VectorType(I32, _ROWS)
_BYTES = ir.VectorType(I8, _LANES.count)
_HALF_LANES = ir.VectorType(I8, 2 * _LANES.count)
_IDAT, _IEND = np.frombuffer(b"IDATIEND", np.uint32).tolist()


def lines_bytes(row_bytes: int) -> int:
    """The scratch before the filtered rows, which holds the last few unfiltered ones."""
    return _LINES * (row_bytes + 2 * PADDING) + PADDING


class _Wavefront:
    """Emits the steps that unfilter four bytes of every pixel of four rows."""

    def __init__(self, builder: Any, sources: Any, lines: Any, filters: Any, pitch: Any) -> None:
        self.builder, self.sources, self.pitch = builder, sources, pitch
        self.line_above, *self.lines = lines
        kinds = self._words([builder.trunc(kind, I32) for kind in filters])
        rows = [lane // _BYTES_PER_ROW for lane in range(_LANES.count)]
        kinds = builder.trunc(self._shuffle(kinds, kinds, rows), _LANES)
        self.is_paeth = builder.icmp_signed("==", kinds, _LANES(_PAETH))
        # The other filters predict (left * left_weight + above * above_weight) / 2.
        self.left_weight = self._weights(kinds, _SUB)
        self.above_weight = self._weights(kinds, _UP)
        self.left, self.second_left, self.corner = (
            cgutils.alloca_once_value(builder, _LANES(0)) for _ in range(3)
        )

    def step(self, column: Any, rows_begun: int) -> None:
        builder = self.builder
        offsets = [
            builder.mul(builder.sub(column, I64(_LAG * row)), self.pitch) for row in range(_ROWS)
        ]
        left, corner = builder.load(self.left), builder.load(self.corner)
        top = self._load([self.line_above], offsets)
        shifted = [*range(_BYTES_PER_ROW), *range(_LANES.count, 2 * _LANES.count - _BYTES_PER_ROW)]
        above = self._shuffle(top, builder.load(self.second_left), shifted)
        terms = self._load(self.sources, offsets), self._predict(left, above, corner)
        # Adding as bytes wraps with no mask, and keeps LLVM from narrowing on the critical path.
        total = builder.add(*(builder.bitcast(term, _HALF_LANES) for term in terms))
        pixels = builder.bitcast(total, _LANES)
        if rows_begun < _ROWS:  # Left of its first pixel, a row counts as zeros.
            begun = [255 * (lane < rows_begun * _BYTES_PER_ROW) for lane in range(_LANES.count)]
            pixels = builder.and_(pixels, _LANES(begun))
        words = builder.bitcast(builder.trunc(pixels, _BYTES), _WORDS)
        for row, (line, offset) in enumerate(zip(self.lines, offsets, strict=True)):
            word = builder.extract_element(words, I32(row))
            native.emit_store(builder, builder.add(line, offset), word)
        builder.store(left, self.second_left)
        builder.store(pixels, self.left)
        builder.store(above, self.corner)

    def _predict(self, left: Any, above: Any, corner: Any) -> Any:
        builder = self.builder
        ordered = builder.icmp_signed("<", left, above)
        low, high = builder.select(ordered, left, above), builder.select(ordered, above, left)
        # Paeth's three distances reduce to where this falls among `low` and `high`.
        pivot = builder.sub(builder.sub(builder.mul(corner, _LANES(3)), above), left)
        paeth = builder.select(builder.icmp_signed(">", high, pivot), corner, low)
        paeth = builder.select(builder.icmp_signed(">", pivot, low), paeth, high)
        total = builder.add(
            builder.mul(left, self.left_weight), builder.mul(above, self.above_weight)
        )
        return builder.select(self.is_paeth, paeth, builder.lshr(total, _LANES(1)))

    def _weights(self, kinds: Any, whole: int) -> Any:
        builder = self.builder
        half = builder.zext(builder.icmp_signed("==", kinds, _LANES(_AVERAGE)), _LANES)
        return builder.select(builder.icmp_signed("==", kinds, _LANES(whole)), _LANES(2), half)

    def _load(self, rows: list[Any], offsets: list[Any]) -> Any:
        builder = self.builder
        starts = [builder.add(row, offset) for row, offset in zip(rows, offsets, strict=False)]
        words = self._words([native.emit_load(builder, start, I32) for start in starts])
        return builder.zext(builder.bitcast(words, _BYTES), _LANES)

    def _words(self, values: list[Any]) -> Any:
        vector = _WORDS(0)
        for index, value in enumerate(values):
            vector = self.builder.insert_element(vector, value, I32(index))
        return vector

    def _shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


@intrinsic
def _sweep(
    typing_context: Any, sources: Any, lines: Any, filters: Any, pitch: Any, columns: Any, byte: Any
) -> Any:
    """Unfilter `sources` into `lines[1:]`, below `lines[0]`, from `byte` of each pixel on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source_rows, line_rows, kinds = (cgutils.unpack_tuple(builder, a) for a in arguments[:3])
        source_rows = [builder.add(row, arguments[5]) for row in source_rows]
        line_rows = [builder.add(row, arguments[5]) for row in line_rows]
        wavefront = _Wavefront(builder, source_rows, line_rows, kinds, arguments[3])
        for column in range(_STEPS_TO_FILL):
            wavefront.step(I64(column), rows_begun=column // _LAG + 1)
        with cgutils.for_range(builder, arguments[4]) as loop:
            wavefront.step(builder.add(loop.index, I64(_STEPS_TO_FILL)), rows_begun=_ROWS)

    return types.void(sources, lines, filters, types.int64, types.int64, types.int64), emit


@helper
def _line(lines: int, row_bytes: int, row: int) -> int:
    return lines + (row & (_LINES - 1)) * (row_bytes + 2 * PADDING) + PADDING


@helper
def _unfilter_some(rows: int, lines: int, row_bytes: int, pitch: int, y: int, ends: Any) -> int:
    """Unfilter row `y` and perhaps the next three, and say how many."""
    end_byte, end_row = ends
    stride = row_bytes + 1
    source = rows + y * stride + 1
    above, line = _line(lines, row_bytes, y - 1), _line(lines, row_bytes, y)
    if load8(source - 1) == _NONE:
        copy(line, source, end_byte)
        return 1
    if load8(source - 1) == _UP:
        for x in range(end_byte):
            store8(line + x, load8(source + x) + load8(above + x))
        return 1
    last = rows + (end_row - 1) * stride + 1
    second, third = min(source + stride, last), min(source + 2 * stride, last)
    fourth = min(source + 3 * stride, last)
    filters = load8(source - 1), load8(second - 1), load8(third - 1), load8(fourth - 1)
    targets = (
        above,
        line,
        _line(lines, row_bytes, y + 1),
        _line(lines, row_bytes, y + 2),
        _line(lines, row_bytes, y + 3),
    )
    # A wide pixel's later bytes go first, since their stores spill into the next pixel's first.
    for part in range((pitch - 1) // _BYTES_PER_ROW, -1, -1):
        sources = source, second, third, fourth
        _sweep(sources, targets, filters, pitch, end_byte // pitch, part * _BYTES_PER_ROW)
    return min(_ROWS, end_row - y)


@helper
def _unfilter(rows: int, lines: int, out: int, row_bytes: int, pitch: int, window: Any) -> bool:
    left, top, right, bottom = window
    y = 0
    for row in range(bottom):
        kind = load8(rows + row * (row_bytes + 1))
        if kind > _PAETH:
            return False
        if kind <= _SUB and row <= top:  # It needs nothing from the rows above.
            y = row
    for x in range(right):
        store8(_line(lines, row_bytes, y - 1) + x, 0)
    while y < bottom:
        end = y + _unfilter_some(rows, lines, row_bytes, pitch, y, (right, bottom))
        for row in range(max(y, top), end):
            line = _line(lines, row_bytes, row)
            copy(out + (row - top) * (right - left), line + left, right - left)
        y = end
    return True


@kernel
def unfilter(
    scratch: np.ndarray, start: int, out: np.ndarray, row_bytes: int, pitch: int, window: Any
) -> bool:
    """Unfilter the rows at `scratch[start:]`, of `pitch` bytes a pixel; False at an unknown filter.

    `out` receives `window`, whose columns count bytes. The scratch before the rows is overwritten,
    up to `lines_bytes`.
    """
    lines = address_of(scratch)
    return _unfilter(lines + start, lines, address_of(out), row_bytes, pitch, window)


@helper
def _big_endian(at: int) -> int:
    return load8(at) << 24 | load8(at + 1) << 16 | load8(at + 2) << 8 | load8(at + 3)


@helper
def _join_chunks(crc32: int, chunk: int, end: int, joined: int) -> int:
    """Copy the IDAT chunks' contents together, and give their size; -1 if damaged or unended."""
    size = 0
    while chunk + 12 <= end:
        length = _big_endian(chunk)
        if chunk + 12 + length > end:
            break
        if native.load32(chunk + 4) == _IEND:
            return size
        if native.load32(chunk + 4) == _IDAT:
            checksum = call(crc32, (0, chunk + 4, length + 4)) & native.LOW_32_BITS
            if checksum != _big_endian(chunk + 8 + length):
                return -1
            copy(joined + size, chunk + 8, length)
            size += length
        chunk += 12 + length
    return -1


@kernel
def inflate_and_unfilter(
    api: np.ndarray, chunks: np.ndarray, scratch: np.ndarray, out: np.ndarray, layout: Any
) -> bool:
    """As `unfilter`, inflating the rows first; False at any fault.

    `scratch` has room for `SLACK` and `chunks` too. Inflating stops soon after the window's last
    row. The chunks' checksums still cover the rest.
    """
    start, height, row_bytes, pitch, window = layout
    lines, needed = address_of(scratch), window[3] * (row_bytes + 1)
    rows, joined = lines + start, lines + start + needed + SLACK
    size = _join_chunks(api[_CRC32], address_of(chunks), address_of(chunks) + len(chunks), joined)
    decompressor = call(api[_ALLOCATE], ()) if size >= 0 else 0
    if decompressor == 0:
        return False
    # The lines are not yet in use, so they can receive the inflated size.
    arguments = decompressor, joined, size, rows, needed + SLACK, lines
    result = call(api[_DECOMPRESS], arguments) & native.LOW_32_BITS
    call(api[_FREE], (decompressor,))
    total = height * (row_bytes + 1)
    is_whole = result == _SUCCESS and native.load64(lines) >= total
    if not is_whole and not (result == _OUT_OF_SPACE and needed + SLACK < total):
        return False
    return _unfilter(rows, lines, address_of(out), row_bytes, pitch, window)
