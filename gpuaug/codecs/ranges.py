"""Parts of a file, whether its bytes are in memory or still in storage."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from gpuaug.codecs.types import Encoded, Span


def first_bytes(data: Encoded, count: int) -> bytes:
    if isinstance(data, bytes):
        return data[:count]
    with data.stream() as file:
        return file.read(count)


def stream(data: Encoded) -> IO[bytes]:
    return io.BytesIO(data) if isinstance(data, bytes) else data.stream()


def parts(data: Encoded, spans: Sequence[Span]) -> Iterator[bytes]:
    return (
        (data[start:end] for start, end in spans) if isinstance(data, bytes) else data.parts(spans)
    )


def subarray(
    data: Encoded, start: int, shape: Sequence[int], dtype: np.dtype, index: Sequence[slice]
) -> np.ndarray:
    """`array[index]`, of the C-ordered array at `start`. There is a slice for each axis."""
    if isinstance(data, bytes):
        part = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)[tuple(index)]
        return part if part.flags.aligned else part.copy()
    picked = [range(size)[each] for size, each in zip(shape, index, strict=True)]
    # From the last axis outwards, the values lie in one run until an axis is cut.
    starts, run, stride = np.array(start, np.int64), dtype.itemsize, dtype.itemsize
    for size, taken in zip(reversed(shape), reversed(picked), strict=True):
        if run == stride and taken.step == 1:
            starts, run = starts + taken.start * stride, len(taken) * stride
        else:
            starts = np.add.outer(np.array(taken, np.int64) * stride, starts)
        stride *= size
    values = np.empty((starts.size, run), np.uint8)
    spans = [(at, at + run) for at in starts.ravel().tolist()]
    for row, found in zip(values, data.parts(spans), strict=True):
        row.data[:] = found
    return values.view(dtype).reshape([len(taken) for taken in picked])
