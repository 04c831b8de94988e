"""The first page of a TIFF file, through tifffile."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.storage.codecs import exif
from gpuaug.storage.codecs.raster import (
    UINT8,
    UINT16,
    Raster,
    damaged,
    grey_palette,
    truncated,
    working_dtype,
)
from gpuaug.storage.types import Header, Window

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_PREMULTIPLIED_ALPHA = 1


def read_header(data: bytes) -> Header:
    page = _first_page(data)
    if page.dtype is None:
        raise damaged("TIFF", f"its samples of {page.bitspersample} bits have no known type")
    strips = zip(page.dataoffsets, page.databytecounts, strict=False)
    if any(offset + length > len(data) for offset, length in strips):
        raise truncated("TIFF")
    channels, dtype = int(page.samplesperpixel), working_dtype(page.dtype)
    if page.photometric == _PALETTE:
        channels, dtype = 3, UINT8
    orientation = exif.valid_orientation(page.tags.valueof("Orientation"))
    return Header("TIFF", int(page.imagelength), int(page.imagewidth), channels, dtype, orientation)


def decode(data: bytes, header: Header, window: Window | None, reduce: int) -> Raster:
    page = _first_page(data)
    # The axes are separate planes, depth, height, width and interleaved samples.
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = np.moveaxis(planes, 0, 2).reshape(header.height, header.width, -1)
    if samples.dtype == bool:
        samples = samples.astype(UINT8)
    if page.photometric == _PALETTE:
        return Raster(samples[..., :1], (page.colormap.T >> 8).astype(UINT8))
    if page.photometric == _WHITE_IS_ZERO and samples.dtype.kind == "u":
        samples = 2**page.bitspersample - 1 - samples
    if page.bitspersample < 8 and header.channels == 1:
        return Raster(samples, grey_palette(page.bitspersample))
    return Raster(samples, cmyk=page.photometric == _CMYK)


def _first_page(data: bytes) -> Any:
    import tifffile

    return tifffile.TiffFile(io.BytesIO(data)).pages.first
