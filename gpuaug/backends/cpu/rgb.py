"""Warps eight pixels of uint8 RGB at a time, in LLVM's portable vectors.

Left to itself, the compiler vectorises none of this, since each pixel comes from its own address.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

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
