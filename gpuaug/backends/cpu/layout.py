"""How the kernels reach pixels: raw memory, short vectors, and the pictures that a pass names.

Kernels take addresses, not arrays, so that one compiled form serves every layout and read-only
flag, and so that indexing has no wrap-around check to stop LLVM from vectorising.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from gpuaug._jit import helper, kernel
from gpuaug.plan.passes import CAPACITY, FILL, FIRST_BORDER, SOURCE, STEP, WINDOW

_QUAD = ir.VectorType(ir.FloatType(), 4)


class _QuadType(types.Type):
    """Four float32 lanes: the channels of one pixel."""


_quad = _QuadType("gpuaug.Quad")


@register_model(_QuadType)
class _QuadModel(models.PrimitiveModel):
    def __init__(self, manager: Any, quad_type: Any) -> None:
        super().__init__(manager, quad_type, _QUAD)


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to values of the type of `like`."""
    result = types.CPointer(like)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, like), emit


@intrinsic
def size_of(_: Any, like: Any) -> Any:
    def emit(*_: Any) -> Any:
        return ir.Constant(ir.IntType(64), like.bitwidth // 8)

    return types.int64(like), emit


@intrinsic
def saturated(_: Any, value: Any, like: Any) -> Any:
    """A float32 as the type of `like`: rounded and clamped for uint8, unchanged for float32."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        value = arguments[0]
        if like == types.float32:
            return value
        value = builder.fadd(value, value.type(0.5))
        for comparison, bound in ((">", value.type(0)), ("<", value.type(255))):
            value = builder.select(builder.fcmp_ordered(comparison, value, bound), value, bound)
        return builder.trunc(builder.fptosi(value, ir.IntType(32)), ir.IntType(8))

    return like(types.float32, like), emit


@intrinsic
def zero_quad(_: Any) -> Any:
    return _quad(), lambda *_: ir.Constant(_QUAD, [0.0] * 4)


@intrinsic
def add_weighted(_: Any, total: Any, address: Any, weight: Any) -> Any:
    """`total` plus `weight` times the four floats at `address`."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        total, address, weight = arguments
        lanes = builder.load(builder.inttoptr(address, _QUAD.as_pointer()), align=4)
        first = builder.insert_element(total, weight, ir.IntType(32)(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 4)([0] * 4))
        product = builder.fmul(lanes, spread, flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])

    return _quad(_quad, types.int64, types.float32), emit


@intrinsic
def store_quad(_: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.inttoptr(arguments[0], _QUAD.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(types.int64, _quad), emit


Packed = Any
"""Inside a kernel, a pass is a bare pointer, which needs no counting of references."""


class Pixels(NamedTuple):
    """Where an image lies in memory. Strides are in bytes."""

    address: int
    height: int
    width: int
    channels: int
    row_stride: int
    pixel_stride: int
    channel_stride: int


def _describe(pixels: np.ndarray, table: np.ndarray, row: int, at: int) -> None:
    """Write an HWC array's `Pixels` into a pass. Python takes ten times as long to find them."""
    table[row, at] = pixels.ctypes.data
    for axis in range(3):
        table[row, at + 1 + axis] = pixels.shape[axis]
        table[row, at + 4 + axis] = pixels.strides[axis]


describe = kernel(_describe, nogil=False)


@helper
def pixels_at(packed: Packed, at: int) -> Pixels:
    return Pixels(
        int(packed[at]), int(packed[at + 1]), int(packed[at + 2]), int(packed[at + 3]),
        int(packed[at + 4]), int(packed[at + 5]), int(packed[at + 6]),
    )  # fmt: skip


@helper
def cut(packed: Packed) -> Pixels:
    """The source's window."""
    address, height, width, channels, row_stride, pixel_stride, plane = pixels_at(packed, SOURCE)
    left, top = int(packed[WINDOW]), int(packed[WINDOW + 1])
    right, bottom = int(packed[WINDOW + 2]), int(packed[WINDOW + 3])
    # From here on, these numbers are trusted with raw memory.
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise AssertionError("a pass's window is outside its pixels")
    address += top * row_stride + left * pixel_stride
    return Pixels(address, bottom - top, right - left, channels, row_stride, pixel_stride, plane)


@helper
def flipped(source: Pixels, packed: Packed) -> Pixels:
    """The whole cut, turned as its steps say. For passes with no filter."""
    address, height, width, channels, row_stride, pixel_stride, channel_stride = source
    if packed[STEP] < 0:
        address += (width - 1) * pixel_stride
        pixel_stride = -pixel_stride
    if packed[STEP + 1] < 0:
        address += (height - 1) * row_stride
        row_stride = -row_stride
    return Pixels(address, height, width, channels, row_stride, pixel_stride, channel_stride)


@helper
def border_at(packed: Packed, number: int) -> int:
    return int(packed[FIRST_BORDER] + number * (FILL + packed[CAPACITY]))
