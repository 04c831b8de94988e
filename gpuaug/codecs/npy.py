"""NumPy's .npy files, of two or three axes. Pickled objects are never loaded."""

from __future__ import annotations

import io
import math
from functools import lru_cache

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs import raster
from gpuaug.codecs.raster import Raster, truncated
from gpuaug.codecs.types import Header, Window

SIGNATURES = (b"\x93NUMPY",)


def read_header(data: bytes, channel_axis: int | None) -> Header:
    shape, _, dtype, _ = _layout(data)
    if len(shape) not in (2, 3):
        raise BadSample(f"the array has shape {shape}. Save it as (H, W) or (H, W, C).")
    is_first = channel_axis == 0 and len(shape) == 3
    height, width, channels = (*shape[1:], shape[0]) if is_first else (*shape, 1)[:3]
    header = Header("NPY", height, width, channels, raster.working_dtype(dtype))
    if channel_axis is None and raster.may_be_reversed(height, width, channels):
        return header._replace(doubt=raster.axis_doubt(shape, "(H, W, C)"))
    return header._replace(channel_axis=0) if is_first else header


def decode(data: bytes, header: Header, window: Window, reduce: int) -> Raster:
    shape, fortran_order, dtype, start = _layout(data)
    if start + math.prod(shape) * dtype.itemsize > len(data):
        raise truncated("NPY")
    samples = np.frombuffer(data, dtype, math.prod(shape), start)
    if not samples.flags.aligned:
        samples = samples.copy()
    samples = np.atleast_3d(samples.reshape(shape, order="F" if fortran_order else "C"))
    return Raster(samples.transpose(1, 2, 0) if header.channel_axis == 0 else samples)


def salvage(data: bytes, header: Header) -> Raster:
    shape, _, dtype, start = _layout(data)
    padded = data.ljust(start + math.prod(shape) * dtype.itemsize, b"\0")
    return decode(padded, header, (0, 0, header.width, header.height), 1)


def _layout(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """The shape, whether it is in Fortran's order, the dtype, and where the values start."""
    length_end = 10 if data[6:7] == b"\1" else 12
    start = length_end + int.from_bytes(data[8:length_end], "little")
    if start > len(data):
        raise truncated("NPY")
    return (*_parse(data[:start]), start)


@lru_cache(maxsize=256)  # NumPy's parser is slow, and a dataset's files mostly share one header.
@raster.verdict_on("NPY")
def _parse(preamble: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(preamble)
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)
