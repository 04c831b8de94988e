"""NumPy's .npy files, of two or three axes. Pickled objects are never loaded."""

from __future__ import annotations

import io
import math
from functools import lru_cache

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs import ranges, raster
from gpuaug.codecs.raster import Raster, truncated
from gpuaug.codecs.types import Encoded, Header, Window

SIGNATURES = (b"\x93NUMPY",)


def read_header(data: Encoded, channel_axis: int | None) -> Header:
    shape, _, dtype, _ = _layout(data)
    if len(shape) not in (2, 3):
        raise BadSample(f"the array has shape {shape}. Save it as (H, W) or (H, W, C).")
    is_first = channel_axis == 0 and len(shape) == 3
    height, width, channels = (*shape[1:], shape[0]) if is_first else (*shape, 1)[:3]
    header = Header("NPY", height, width, channels, raster.working_dtype(dtype))
    if channel_axis is None and raster.may_be_reversed(height, width, channels):
        return header._replace(doubt=raster.axis_doubt(shape, "(H, W, C)"))
    return header._replace(channel_axis=0) if is_first else header


def decode(data: Encoded, header: Header, window: Window, reduce: int) -> Raster:
    shape, fortran_order, dtype, start = _layout(data)
    if start + math.prod(shape) * dtype.itemsize > len(data):
        raise truncated("NPY")
    left, top, right, bottom = window
    index = [slice(top, bottom), slice(left, right)]
    if len(shape) == 3:
        index.insert(0 if header.channel_axis == 0 else 2, slice(None))
    if fortran_order:
        samples = ranges.subarray(data, start, shape[::-1], dtype, index[::-1]).T
    else:
        samples = ranges.subarray(data, start, shape, dtype, index)
    samples = samples.transpose(1, 2, 0) if header.channel_axis == 0 else np.atleast_3d(samples)
    return Raster(samples, left=left, top=top)


def salvage(data: bytes, header: Header) -> Raster:
    shape, _, dtype, start = _layout(data)
    padded = data.ljust(start + math.prod(shape) * dtype.itemsize, b"\0")
    return decode(padded, header, (0, 0, header.width, header.height), 1)


def _layout(data: Encoded) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """The shape, whether it is in Fortran's order, the dtype, and where the values start."""
    head = ranges.first_bytes(data, 12)
    length_end = 10 if head[6:7] == b"\1" else 12
    start = length_end + int.from_bytes(head[8:length_end], "little")
    if start > len(data):
        raise truncated("NPY")
    return (*_parse(ranges.first_bytes(data, start)), start)


@lru_cache(maxsize=256)  # NumPy's parser is slow, and a dataset's files mostly share one header.
@raster.verdict_on("NPY")
def _parse(preamble: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(preamble)
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)
