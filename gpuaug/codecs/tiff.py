"""The first page of a TIFF file, through tifffile."""

from __future__ import annotations

import io
import json
import math
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs import raster
from gpuaug.codecs.raster import UINT8, Raster, check_size, damaged, grey_palette, truncated
from gpuaug.codecs.types import Header, Window

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_FAX_COMPRESSIONS, _JPEG_COMPRESSIONS = (2, 3, 4), (6, 7)
_PREMULTIPLIED_ALPHA = 1
_MOST_BANDS_ACROSS_PAGES = 32
# From luma and centred chroma to RGB, by ITU-R 601.
_FROM_YCBCR = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


def read_header(data: bytes) -> Header:
    page = _first_page(data)
    _check_layout(page, len(data))
    height, width, channels = _shape_across_pages(page) or (
        int(page.imagelength),
        int(page.imagewidth),
        int(page.samplesperpixel),
    )
    dtype = raster.working_dtype(page.dtype)
    # Decoding allocates every slice of a volume, and a whole tile however small the image.
    check_size(Header("TIFF", height, width, channels * int(page.imagedepth), dtype))
    check_size(Header("TIFF", 1, 1, math.prod(page.chunks), dtype))
    if page.photometric == _PALETTE:
        channels, dtype = 3, UINT8
    orientation = raster.valid_orientation(page.tags.valueof("Orientation"))
    one_bit = page.bitspersample == 1 == channels
    return Header("TIFF", height, width, channels, dtype, orientation, one_bit=one_bit)


def _check_layout(page: Any, file_size: int) -> None:
    if page.dtype is None:
        raise damaged("TIFF", f"its samples of {page.bitspersample} bits have no known type")
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR):
        space = getattr(page.photometric, "name", page.photometric)
        raise BadSample(f"the TIFF file is in the colour space {space}. Convert it to RGB.")
    # tifffile would show zeros for the strips that are not listed.
    if min(len(page.dataoffsets), len(page.databytecounts)) < math.prod(page.chunked):
        raise damaged("TIFF", "some of its strips or tiles are missing")
    strips = zip(page.dataoffsets, page.databytecounts, strict=False)
    if any(offset + length > file_size for offset, length in strips):
        raise truncated("TIFF")


def _shape_across_pages(page: Any) -> tuple[int, int, int] | None:
    """tifffile and scikit-image save an (H, W, 7) array as H pages of W x 7, and note its shape."""
    try:
        height, width, bands = json.loads(page.shaped_description)["shape"]
    except (TypeError, ValueError, KeyError):
        return None
    few = bands <= _MOST_BANDS_ACROSS_PAGES and bands < min(height, width)
    return (int(height), int(width), int(bands)) if few and page.shape == (width, bands) else None


def decode(data: bytes, header: Header, window: Window, reduce: int) -> Raster:
    page = _first_page(data)
    if shape := _shape_across_pages(page):
        return Raster(page.parent.asarray(maxworkers=1).reshape(shape))
    samples = _stored_samples(data, page, header)
    if page.photometric == _PALETTE:
        colours = page.colormap.T  # Some writers put 8-bit levels in its 16-bit entries.
        return Raster(samples[..., :1], (colours >> 8 * int(colours.max() > 255)).astype(UINT8))
    if samples.dtype.kind != "u":
        return Raster(samples)
    inverted = page.photometric == _WHITE_IS_ZERO
    if header.channels == 1 and samples.dtype == UINT8 and (inverted or page.bitspersample < 8):
        return Raster(samples, grey_palette(page.bitspersample)[:: -1 if inverted else 1])
    return Raster(_shown(samples, page), cmyk=page.photometric == _CMYK and header.channels == 4)


def _stored_samples(data: bytes, page: Any, header: Header) -> np.ndarray:
    if page.compression in _FAX_COMPRESSIONS:
        samples = _fax_bits(data, header.orientation) ^ (page.photometric == _WHITE_IS_ZERO)
    else:
        # The axes are separate planes, depth, height, width and interleaved samples.
        samples = np.moveaxis(page.asarray(squeeze=False, maxworkers=1)[:, 0], 0, 2)
    samples = samples.reshape(header.height, header.width, -1)
    return samples.astype(UINT8) if samples.dtype == bool else samples


def _fax_bits(data: bytes, orientation: int) -> np.ndarray:
    """True where a scan is white. Only the newest imagecodecs reads these, so Pillow does."""
    from PIL.TiffImagePlugin import TiffImageFile

    white = np.asarray(TiffImageFile(io.BytesIO(data))).view(UINT8) != 0
    # Pillow has turned it upright, so turn it back.
    white = white.T if orientation > 4 else white
    rows, columns = orientation in (3, 4, 6, 7), orientation in (2, 3, 7, 8)
    return white[:: -1 if rows else 1, :: -1 if columns else 1]


def _shown(samples: np.ndarray, page: Any) -> np.ndarray:
    """Unsigned samples as a viewer shows them."""
    full = np.iinfo(samples.dtype).max
    if isinstance(page.bitspersample, int) and page.bitspersample < 8:
        samples = grey_palette(page.bitspersample)[samples, 0]
    if page.photometric == _WHITE_IS_ZERO:
        return 2 ** max(page.bitspersample, 8) - 1 - samples
    if page.photometric == _YCBCR and page.compression not in _JPEG_COMPRESSIONS:
        centred = samples - np.array([0, full // 2 + 1, full // 2 + 1], np.float32)
        return (centred @ _FROM_YCBCR).round().clip(0, full).astype(samples.dtype)
    if tuple(page.extrasamples) == (_PREMULTIPLIED_ALPHA,):
        straight = samples[..., :-1] * np.uint64(full) // np.maximum(samples[..., -1:], 1)
        samples[..., :-1] = np.minimum(straight, full)
    return samples


def _first_page(data: bytes) -> Any:
    import tifffile

    return tifffile.TiffFile(io.BytesIO(data)).pages.first
