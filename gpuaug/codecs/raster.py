"""What every format's decoder gives back, and the checks and errors that they share."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuaug._errors import BadSample, Misuse
from gpuaug.codecs.limits import limits
from gpuaug.codecs.types import Header, Window

UINT8, UINT16, FLOAT32 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32)
ORIENTATION_TAG = 0x0112
_SHORT, _LONG, _ENTRY_BYTES = 3, 4, 12
_XMP_ORIENTATION = re.compile(rb"tiff:Orientation(?:=\"|='|>)(\d)")
# What the libraries say, in exceptions of no special type, when the file is not at fault.
_NO_MEMORY = re.compile("out of memory|insufficient memory|failed to allocate", re.IGNORECASE)
_NO_DECODER = re.compile("not available|not installed|requires the 'imagecodecs'")


class Raster(NamedTuple):
    """(H, W, C) samples as the file holds them, before a mode gives them a meaning.

    With a `palette`, the samples are its row numbers: it has three columns, or one for `levels`.
    `cmyk` marks inks. `left`, `top` and `step` place the samples in the image, as in a `Patch`.
    """

    samples: np.ndarray
    palette: np.ndarray | None = None
    cmyk: bool = False
    left: int = 0
    top: int = 0
    step: int = 1


def colour_palette(triples: bytes) -> np.ndarray:
    """A palette of 256 colours, black where the file gives none."""
    return np.frombuffer(triples[:768].ljust(768, b"\0"), UINT8).reshape(256, 3)


@lru_cache(maxsize=16)
def levels(peak: int, dtype: np.dtype = UINT8) -> np.ndarray:
    """The palette that shows 0 to `peak` in the range of `dtype`. Masks and depths go without."""
    return np.rint(np.arange(peak + 1) / peak * np.iinfo(dtype).max).astype(dtype)[:, None]


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which pixels stored as `dtype` are handed on."""
    if dtype.kind in "ui":
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.kind in "fb":
        return FLOAT32 if dtype.kind == "f" else UINT8
    raise BadSample(f"its values are of type {dtype}. Convert them to integers or floats.")


def exif_orientation(data: bytes, start: int, end: int) -> int:
    """1 to 8, from the TIFF structure in `data[start:end]`; 0 if it is missing or unreadable."""
    order = "<" if data[start : start + 2] == b"II" else ">"
    try:
        directory = start + struct.unpack_from(order + "I", data, start + 4)[0]
        (count,) = struct.unpack_from(order + "H", data, directory)
        first = directory + 2
        for entry in range(first, min(first + count * _ENTRY_BYTES, end - 11), _ENTRY_BYTES):
            tag, kind = struct.unpack_from(order + "HH", data, entry)
            if tag == ORIENTATION_TAG and kind in (_SHORT, _LONG):
                layout = order + ("H" if kind == _SHORT else "I")
                return valid_orientation(struct.unpack_from(layout, data, entry + 8)[0])
    except struct.error:  # Viewers show such a picture as it is stored.
        pass
    return 0


def xmp_orientation(xmp: bytes) -> int:
    """It counts where EXIF gives none, as in Pillow."""
    return valid_orientation(int(found[1])) if (found := _XMP_ORIENTATION.search(xmp)) else 1


def valid_orientation(value: object) -> int:
    return int(value) if isinstance(value, int) and 1 <= value <= 8 else 1


def may_be_reversed(height: int, width: int, channels: int) -> bool:
    """Whether the axis taken for channels could be a side: it is long, and not the odd one out."""
    return channels > 4 and channels >= min(height, width) and not height == width != channels


def axis_doubt(shape: tuple[int, ...], read_as: str) -> str:
    return (
        f"pixels of shape {shape} are read as {read_as}, which may not be meant. Say where the "
        "channels are, with gpuaug.Image(..., channel_axis=0) for (C, H, W) or -1 for (H, W, C)."
    )


def check_size(header: Header) -> None:
    """Refuse an image that is empty or over the limits, before any memory is taken for it."""
    name, height, width, channels, dtype = header[:5]
    if height < 1 or width < 1 or channels < 1:
        raise damaged(name, f"it claims {width} x {height} pixels of {channels} channels")
    if height * width > limits.max_pixels:
        raise limits._exceeded("max_pixels", f"the image claims {width:,} x {height:,} pixels")
    if (size := height * width * channels * dtype.itemsize) > limits.max_decoded_bytes:
        raise limits._exceeded("max_decoded_bytes", f"the image would decode to {size:,} bytes")


def is_within_limits(header: Header) -> bool:
    pixels = header.height * header.width
    size = pixels * header.channels * header.dtype.itemsize
    return pixels <= limits.max_pixels and size <= limits.max_decoded_bytes


def check_window(header: Header, window: Window) -> None:
    """As `check_size`, for a part that is decoded alone."""
    if is_within_limits(header):
        return
    height, width = window[3] - window[1], window[2] - window[0]
    needed = f"{width:,} x {height:,} of the image's pixels are needed at once"
    if height * width > limits.max_pixels:
        error = limits._exceeded("max_pixels", needed)
    elif (
        size := height * width * header.channels * header.dtype.itemsize
    ) > limits.max_decoded_bytes:
        error = limits._exceeded("max_decoded_bytes", f"{needed}, or {size:,} bytes")
    else:
        return
    raise BadSample(f"{error.problem} Or crop the image first: only the crop is decoded.")


class Damaged(BadSample):
    """A decoder's verdict on a file's bytes."""


def explained(format_name: str, error: Exception) -> BaseException:
    """What to raise for a decoding library's exception. Only its verdict on the bytes is damage."""
    for cause in filter(None, (error.__cause__, error)):
        if isinstance(cause, BadSample | MemoryError | Warning) or getattr(cause, "errno", None):
            return cause
        if isinstance(cause, ImportError) or _NO_DECODER.search(str(cause)):
            return Misuse(
                f"this {format_name} file needs a decoder that is missing ({cause}). Install "
                "gpuaug's dependencies again, from PyPI, whose builds have every decoder."
            )
    message = str(error)[:200] or type(error).__name__
    return MemoryError(message) if _NO_MEMORY.search(message) else damaged(format_name, message)


@contextmanager
def verdict_on(format_name: str) -> Iterator[None]:
    """Around a library that raises every kind of exception at a damaged file, and no kernel."""
    try:
        yield
    except Exception as error:
        found = explained(format_name, error)
        raise found from found.__cause__ if found in (error, error.__cause__) else error


def damaged(format_name: str, reason: object) -> Damaged:
    return Damaged(
        f"the {format_name} file is damaged ({reason}). Replace it with a sound copy, or remove it."
    )


def truncated(format_name: str) -> Damaged:
    return Damaged(
        f"the {format_name} file is truncated, as after an interrupted copy or download. "
        "Fetch it again, or remove it."
    )
