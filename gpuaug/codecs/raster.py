"""What every format's decoder gives back, and the checks and errors that they share."""

from __future__ import annotations

import struct
from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.limits import limits
from gpuaug.codecs.types import Header

UINT8, UINT16, FLOAT32 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32)
ORIENTATION_TAG = 0x0112
_SHORT, _LONG, _ENTRY_BYTES = 3, 4, 12


class Raster(NamedTuple):
    """(H, W, C) samples as the file holds them, before a mode gives them a meaning.

    With a `palette`, of one or three columns, the samples are its row numbers. `cmyk` marks inks.
    `left`, `top` and `step` place the samples in the image, as in a `Patch`.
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


def grey_palette(bits: int) -> np.ndarray:
    """The 8-bit levels of a grey of fewer bits, whose own values are a mask's ids."""
    return np.linspace(0, 255, 2**bits).round().astype(UINT8)[:, None]


def flat(samples: np.ndarray) -> np.ndarray:
    """One read-only axis, so that a kernel is compiled for a single type of array."""
    view = samples.ravel().view()
    view.flags.writeable = False
    return view


@cache
def lookups() -> ModuleType:
    """The compiled look-ups, imported late because Numba is slow to load."""
    from gpuaug.codecs import lookup

    return lookup


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which pixels stored as `dtype` are handed on."""
    if dtype.kind in "ui":
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.kind in "fb":
        return FLOAT32 if dtype.kind == "f" else UINT8
    raise BadSample(f"its values are of type {dtype}. Convert them to integers or floats.")


def exif_orientation(data: bytes, start: int, end: int) -> int:
    """1 to 8, from the TIFF structure in `data[start:end]`; 1 if it is missing or unreadable."""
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
    return 1


def valid_orientation(value: object) -> int:
    return int(value) if isinstance(value, int) and 1 <= value <= 8 else 1


def check_size(header: Header) -> None:
    """Refuse an image that is empty or over the limits, before any memory is taken for it."""
    name, height, width, channels, dtype = header[:5]
    if height < 1 or width < 1 or channels < 1:
        raise damaged(name, f"it claims {width} x {height} pixels of {channels} channels")
    if height * width > limits.max_pixels:
        raise limits._exceeded("max_pixels", f"the image claims {width:,} x {height:,} pixels")
    if (size := height * width * channels * dtype.itemsize) > limits.max_decoded_bytes:
        raise limits._exceeded("max_decoded_bytes", f"the image would decode to {size:,} bytes")


def damaged(format_name: str, reason: object) -> BadSample:
    return BadSample(
        f"the {format_name} file is damaged ({reason}). Replace it with a sound copy, or remove it."
    )


def truncated(format_name: str) -> BadSample:
    return BadSample(
        f"the {format_name} file is truncated, as after an interrupted copy or download. "
        "Fetch it again, or remove it."
    )
