"""Samples one output row into float32 planes, scaled and offset per channel.

`row` is the address of the first plane, and `gains` that of the float32 scales, then offsets.

uint8 RGB is warped eight pixels at a time, in LLVM's portable vectors. Left to itself, the
compiler vectorises none of that, since each pixel comes from its own address.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuaug._jit import helper, inlined
from gpuaug.backends.cpu.borders import mapped
from gpuaug.backends.cpu.layout import Packed, Pixels, pointer, size_of
from gpuaug.plan import passes
from gpuaug.plan.geometry import FAR
from gpuaug.plan.passes import CEILING, EDGE_MODE, MATRIX, NEAREST_BIAS, SAMPLING
from gpuaug.plan.steps import ONE, clamped

_U8, _F32 = np.uint8(0), np.float32(0)


@helper
def copy_rgb(source: Pixels, y: int, row: int, plane_stride: int, gains: int) -> None:
    """For interleaved uint8 RGB, which may be flipped."""
    gain, width = pointer(gains, _F32), source.width
    r, g = pointer(row, _F32), pointer(row + plane_stride, _F32)
    b = pointer(row + 2 * plane_stride, _F32)
    sr, sg, sb, r0, g0, b0 = gain[0], gain[1], gain[2], gain[3], gain[4], gain[5]
    pixels = pointer(source.address + y * source.row_stride, _U8)
    if source.pixel_stride > 0:
        for x in range(width):
            r[x] = np.float32(pixels[3 * x]) * sr + r0
            g[x] = np.float32(pixels[3 * x + 1]) * sg + g0
            b[x] = np.float32(pixels[3 * x + 2]) * sb + b0
    else:
        for x in range(width):
            r[x] = np.float32(pixels[-3 * x]) * sr + r0
            g[x] = np.float32(pixels[1 - 3 * x]) * sg + g0
            b[x] = np.float32(pixels[2 - 3 * x]) * sb + b0


@helper
def warp_rgb(
    source: Pixels,
    packed: Packed,
    start: int,
    stop: int,
    y: int,
    row: int,
    plane_stride: int,
    gains: int,
    table: int,
) -> None:
    """At least the pixels from `start` to `stop` of an affine warp of interleaved uint8 RGB."""
    nearest = packed[SAMPLING] == passes.NEAREST
    shift = NEAREST_BIAS if nearest else -0.5
    du, dv = packed[MATRIX], packed[MATRIX + 3]
    u = 0.5 * du + packed[MATRIX + 1] * (y + 0.5) + packed[MATRIX + 2] + shift
    v = 0.5 * dv + packed[MATRIX + 4] * (y + 0.5) + packed[MATRIX + 5] + shift
    pixels = source.address, source.row_stride, source.width, source.height
    gain, step = pointer(gains, _F32), (np.float32(du), np.float32(dv))
    colour = gain[0], gain[1], gain[2], gain[3], gain[4], gain[5]
    blocks, last = (stop - start + LANES - 1) // LANES, max(stop - LANES, 0)
    # Two loops, since as one its chain of dependent steps is too long for the processor to overlap.
    for block in range(blocks):
        x = min(start + block * LANES, last)  # The last block overlaps the one before it.
        first = np.float32(u + du * x), np.float32(v + dv * x)
        locate_eight(pixels, first, step, nearest, table + block * ENTRY_BYTES)
    for block in range(blocks):
        at = row + 4 * min(start + block * LANES, last)
        planes = at, at + plane_stride, at + 2 * plane_stride
        blend_eight(pixels, table + block * ENTRY_BYTES, colour, planes)


@helper
def copy_any(source: Pixels, y: int, row: int, plane_stride: int, gains: int, like: Any) -> None:
    gain, step = pointer(gains, _F32), source.pixel_stride // size_of(like)
    for channel in range(source.channels):
        start = source.address + y * source.row_stride + channel * source.channel_stride
        pixels, plane = pointer(start, like), pointer(row + channel * plane_stride, _F32)
        scale, offset = gain[channel], gain[source.channels + channel]
        for x in range(source.width):
            plane[x] = np.float32(pixels[x * step]) * scale + offset


@helper
def warp_any(
    source: Pixels,
    packed: Packed,
    start: int,
    stop: int,
    y: int,
    row: int,
    plane_stride: int,
    gains: int,
    like: Any,
) -> None:
    """Any matrix, interpolation, edge and channel count."""
    gain, sampling, edge = pointer(gains, _F32), int(packed[SAMPLING]), int(packed[EDGE_MODE])
    if sampling == passes.BICUBIC:
        return _warp_bicubic(source, packed, start, stop, y, row, plane_stride, gain, like)
    if sampling == passes.BILINEAR and edge == passes.EDGE:
        return _warp_bilinear(source, packed, start, stop, y, row, plane_stride, gain, like)
    blends = sampling == passes.BILINEAR
    shift = -0.5 if blends else NEAREST_BIAS
    for x in range(start, stop):
        u, v = mapped(packed, MATRIX, x, y)
        u, v = min(max(u + shift, -FAR), FAR), min(max(v + shift, -FAR), FAR)
        left, top = math.floor(u), math.floor(v)
        across, down = np.float32((u - left) * blends), np.float32((v - top) * blends)
        first = folded(left, source.width, edge) * source.pixel_stride
        second = folded(left + 1, source.width, edge) * source.pixel_stride
        above = source.address + folded(top, source.height, edge) * source.row_stride
        below = source.address + folded(top + 1, source.height, edge) * source.row_stride
        for channel in range(source.channels):
            a, b = (
                first + channel * source.channel_stride,
                second + channel * source.channel_stride,
            )
            upper = _between(pointer(above + a, like)[0], pointer(above + b, like)[0], across)
            lower = _between(pointer(below + a, like)[0], pointer(below + b, like)[0], across)
            value = _between(upper, lower, down) * gain[channel] + gain[source.channels + channel]
            pointer(row + channel * plane_stride, _F32)[x] = value


@helper
def _warp_bilinear(
    source: Pixels, packed: Packed, start: int, stop: int, y: int, row: int, plane_stride: int,
    gain: Any, like: Any,
) -> None:  # fmt: skip
    """The usual case of `warp_any`, which follows a colour step in every policy."""
    for x in range(start, stop):
        u, v = mapped(packed, MATRIX, x, y)
        u, v = min(max(u - 0.5, 0.0), source.width - 1), min(max(v - 0.5, 0.0), source.height - 1)
        across, down = np.float32(u - int(u)), np.float32(v - int(v))
        # A neighbour of no weight is not read: it may be a NaN, or lie outside.
        right, below = source.pixel_stride * (across > 0), source.row_stride * (down > 0)
        at = source.address + int(v) * source.row_stride + int(u) * source.pixel_stride
        for channel in range(source.channels):
            upper = _between(pointer(at, like)[0], pointer(at + right, like)[0], across)
            lower = _between(
                pointer(at + below, like)[0], pointer(at + below + right, like)[0], across
            )
            value = _between(upper, lower, down) * gain[channel] + gain[source.channels + channel]
            pointer(row + channel * plane_stride, _F32)[x] = value
            at += source.channel_stride


@helper
def _between(first: Any, second: Any, share: Any) -> Any:
    blend = np.float32(first) * (np.float32(1) - share) + np.float32(second) * share
    return blend if share > 0 else np.float32(first)


@helper
def _warp_bicubic(
    source: Pixels, packed: Packed, start: int, stop: int, y: int, row: int, plane_stride: int,
    gain: Any, like: Any,
) -> None:  # fmt: skip
    """Its sixteen taps are written out, since loops over them take several times as long."""
    edge, ceiling = int(packed[EDGE_MODE]), np.float32(packed[CEILING])
    for x in range(start, stop):
        u, v = mapped(packed, MATRIX, x, y)
        columns, across = _cubic_taps(u, source.width, edge, source.pixel_stride)
        rows, down = _cubic_taps(v, source.height, edge, source.row_stride)
        for channel in range(source.channels):
            at = source.address + channel * source.channel_stride
            lines = (
                _cubic(at + rows[0], columns, across, like),
                _cubic(at + rows[1], columns, across, like),
                _cubic(at + rows[2], columns, across, like),
                _cubic(at + rows[3], columns, across, like),
            )
            total = clamped(_dot(lines, down), ceiling) if ceiling else _dot(lines, down)
            value = total * gain[channel] + gain[source.channels + channel]
            pointer(row + channel * plane_stride, _F32)[x] = value


@inlined
def _cubic_taps(position: float, count: int, edge: int, stride: int) -> tuple[Any, Any]:
    """The offsets and weights of the cubic of torch's `grid_sample`."""
    position = min(max(position - 0.5, -FAR), FAR)
    at = math.floor(position)
    t, s = np.float32(position - at), np.float32(1 - (position - at))
    if t == 0:  # A neighbouring NaN must not spread through no weight.
        centre, share = folded(at, count, edge) * stride, np.float32(0.25)
        return (centre, centre, centre, centre), (share, share, share, share)
    a, b, c = np.float32(-0.75), np.float32(1.25), np.float32(2.25)
    weights = a * t * s * s, (b * t - c) * t * t + ONE, (b * s - c) * s * s + ONE, a * s * t * t
    if 0 < at < count - 2:
        return ((at - 1) * stride, at * stride, (at + 1) * stride, (at + 2) * stride), weights
    return (
        folded(at - 1, count, edge) * stride, folded(at, count, edge) * stride,
        folded(at + 1, count, edge) * stride, folded(at + 2, count, edge) * stride,
    ), weights  # fmt: skip


@inlined
def _cubic(address: int, offsets: Any, weights: Any, like: Any) -> Any:
    a, b = pointer(address + offsets[0], like)[0], pointer(address + offsets[1], like)[0]
    c, d = pointer(address + offsets[2], like)[0], pointer(address + offsets[3], like)[0]
    return _dot((np.float32(a), np.float32(b), np.float32(c), np.float32(d)), weights)


@inlined
def _dot(a: Any, b: Any) -> Any:
    return (a[0] * b[0] + a[1] * b[1]) + (a[2] * b[2] + a[3] * b[3])


@helper
def folded(index: int, count: int, edge: int) -> int:
    """The pixel that stands for `index`, which may lie outside range(count)."""
    if 0 <= index < count:
        return index
    if edge == passes.EDGE or count == 1:
        return 0 if index < 0 else count - 1
    if edge == passes.WRAP:
        return index % count
    period = 2 * count - (2 if edge == passes.REFLECT else 0)
    index %= period
    return index if index < count else period - index - (edge == passes.SYMMETRIC)


LANES = 8
ENTRY_BYTES = 12 * LANES
"""For each lane, a byte offset and the shares across and down."""

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)
_FUSABLE = ["contract"]
_SOURCE = types.UniTuple(types.int64, 4)


@intrinsic
def locate_eight(_: Any, source: Any, start: Any, step: Any, nearest: Any, entry: Any) -> Any:
    """Note at the address `entry` where the points `start + lane * step` lie in the source.

    Points are (x, y), with whole numbers at pixel centres. `source` is (address, row stride,
    width, height), at least 2 by 2, with a positive stride.
    """

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        source, start, step, nearest, entry = arguments
        vectors = _Vectors(builder)
        _, stride, width, height = cgutils.unpack_tuple(builder, source)
        (x, y), (dx, dy) = (cgutils.unpack_tuple(builder, pair) for pair in (start, step))
        left, across = vectors.locate(x, dx, width, nearest)
        top, down = vectors.locate(y, dy, height, nearest)
        rows = builder.mul(top, vectors.spread(builder.trunc(stride, _I32)))
        offsets = builder.add(rows, builder.mul(left, _INTS([3] * LANES)))
        for position, values in enumerate((offsets, across, down)):
            builder.store(values, vectors.item(entry, position * LANES, values.type), align=4)
        return context.get_dummy_value()

    pair = types.UniTuple(types.float32, 2)
    return types.none(_SOURCE, pair, pair, types.boolean, types.int64), emit


@intrinsic
def blend_eight(_: Any, source: Any, entry: Any, gains: Any, planes: Any) -> Any:
    """Sample the located points, apply three scales and offsets, and write to three addresses."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vectors, entry = _Vectors(builder), arguments[1]
        address, stride, *_ = cgutils.unpack_tuple(builder, arguments[0])
        gains, planes = (cgutils.unpack_tuple(builder, values) for values in arguments[2:])
        offsets = [builder.load(vectors.item(entry, lane, _I32)) for lane in range(LANES)]
        across, down = (
            builder.load(vectors.item(entry, at * LANES, _FLOATS), align=4) for at in (1, 2)
        )
        # Two pixels are six bytes and a load is eight. The spare two follow the upper pair and
        # precede the lower pair, so that both loads stay between the rows, inside the image.
        upper = vectors.fetch(address, offsets)
        lower = vectors.fetch(builder.add(address, builder.sub(stride, _I64(2))), offsets)
        for channel in range(3):
            a, b = vectors.byte(upper, channel), vectors.byte(upper, channel + 3)
            c, d = vectors.byte(lower, channel + 2), vectors.byte(lower, channel + 5)
            above, below = vectors.blend(a, b, across), vectors.blend(c, d, across)
            scale, offset = vectors.spread(gains[channel]), vectors.spread(gains[3 + channel])
            value = vectors.times_plus(vectors.blend(above, below, down), scale, offset)
            builder.store(value, vectors.item(planes[channel], 0, _FLOATS), align=4)
        return context.get_dummy_value()

    gains, planes = types.UniTuple(types.float32, 6), types.UniTuple(types.int64, 3)
    return types.none(_SOURCE, types.int64, gains, planes), emit


class _Vectors:
    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def item(self, address: Any, words: int, kind: Any) -> Any:
        """A pointer to `kind`, that many four-byte words past `address`."""
        return self._builder.inttoptr(
            self._builder.add(address, _I64(4 * words)), kind.as_pointer()
        )

    def spread(self, value: Any) -> Any:
        first = self._builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _I32(0))
        return self._builder.shuffle_vector(first, first, _INTS([0] * LANES))

    def times_plus(self, a: Any, b: Any, c: Any) -> Any:
        return self._builder.fadd(self._builder.fmul(a, b, flags=_FUSABLE), c, flags=_FUSABLE)

    def blend(self, first: Any, second: Any, share: Any) -> Any:
        return self.times_plus(self._builder.fsub(second, first), share, first)

    def locate(self, start: Any, step: Any, count: Any, nearest: Any) -> tuple[Any, Any]:
        """Along one axis: the first of two neighbouring pixels, and the second's share."""
        builder = self._builder
        last = builder.sub(builder.trunc(count, _I32), _I32(1))
        at = self.times_plus(_FLOATS(list(range(LANES))), self.spread(step), self.spread(start))
        end = self.spread(builder.sitofp(last, ir.FloatType()))
        for comparison, bound in ((">", _FLOATS([0] * LANES)), ("<", end)):
            at = builder.select(builder.fcmp_ordered(comparison, at, bound), at, bound)
        whole, most = builder.fptosi(at, _INTS), self.spread(builder.sub(last, _I32(1)))
        at = builder.select(nearest, builder.sitofp(whole, _FLOATS), at)
        first = builder.select(builder.icmp_signed("<", whole, most), whole, most)
        return first, builder.fsub(at, builder.sitofp(first, _FLOATS))

    def fetch(self, address: Any, offsets: Any) -> tuple[Any, Any]:
        """The eight bytes at each offset, as a vector of their first four and one of their last."""
        builder = self._builder
        words = ir.VectorType(_I64, LANES)(None)
        for lane, offset in enumerate(offsets):
            at = builder.add(address, builder.zext(offset, _I64))
            word = builder.load(builder.inttoptr(at, _I64.as_pointer()), align=1)
            words = builder.insert_element(words, word, _I32(lane))
        halves = builder.bitcast(words, ir.VectorType(_I32, 2 * LANES))
        low, high = (_INTS(list(range(half, 2 * LANES, 2))) for half in (0, 1))
        return builder.shuffle_vector(halves, halves, low), builder.shuffle_vector(
            halves, halves, high
        )

    def byte(self, halves: tuple[Any, Any], position: int) -> Any:
        builder = self._builder
        shifted = builder.lshr(halves[position // 4], _INTS([8 * (position % 4)] * LANES))
        return builder.sitofp(builder.and_(shifted, _INTS([255] * LANES)), _FLOATS)
