"""The first frame of a TIFF file, through tifffile."""

from __future__ import annotations

import contextlib
import io
import json
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs import raster
from gpuaug.codecs.raster import UINT8, Raster, check_size, damaged, levels, truncated
from gpuaug.codecs.types import Header, Window

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_UNCOMPRESSED, _FAX_COMPRESSIONS, _JPEG_COMPRESSIONS = 1, (2, 3, 4), (6, 7)
_PREMULTIPLIED_ALPHA = 1
_MOST_BANDS_ACROSS_PAGES = 32
# From luma and centred chroma to RGB, by ITU-R 601.
_FROM_YCBCR = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


@contextlib.contextmanager
def _first_page(data: bytes) -> Iterator[Any]:
    # tifffile's objects hold each other, so only closing the stream lets go of the bytes at once.
    with raster.verdict_on("TIFF"), io.BytesIO(data) as stream:
        import tifffile

        # An OME file may name other files, which are not to be opened.
        if not (pages := tifffile.TiffFile(stream, _multifile=False).pages):
            raise truncated("TIFF")  # Many writers put the first page's description last.
        yield pages.first


def read_header(data: bytes, channel_axis: int | None) -> Header:
    with _first_page(data) as page:
        _check_layout(page)
        size = int(page.imagelength), int(page.imagewidth), int(page.samplesperpixel)
        dtype, one_bit = raster.working_dtype(page.dtype), page.bitspersample == 1 == size[2]
        header = Header("TIFF", *size, dtype, _orientation(page), one_bit=one_bit)
        # Decoding allocates every slice of a volume, and a whole tile however small the image.
        check_size(Header("TIFF", *size[:2], size[2] * int(page.imagedepth), dtype))
        check_size(Header("TIFF", 1, 1, math.prod(page.chunks), dtype))
        header = _across_pages(page, header, channel_axis)
        if page.photometric == _PALETTE and header.channel_axis is None:
            return header._replace(channels=3, dtype=UINT8, one_bit=False)
        return header


def _orientation(page: Any) -> int:
    stated, xmp = page.tags.valueof("Orientation"), page.tags.valueof("XMP")
    if stated is None and isinstance(xmp, bytes):
        return raster.xmp_orientation(xmp)
    return raster.valid_orientation(stated)


def _check_layout(page: Any) -> None:
    if page.dtype is None:
        raise damaged("TIFF", f"its samples of {page.bitspersample} bits have no known type")
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR):
        space = getattr(page.photometric, "name", page.photometric)
        raise BadSample(f"the TIFF file is in the colour space {space}. Convert it to RGB.")
    # tifffile would show zeros for the strips that are not listed.
    if min(len(page.dataoffsets), len(page.databytecounts)) < math.prod(page.chunked):
        raise damaged("TIFF", "some of its strips or tiles are missing")


def _across_pages(page: Any, header: Header, channel_axis: int | None) -> Header:
    """The first page's header, widened to the channels that lie on other pages.

    tifffile and scikit-image save any (A, B, C) array as A pages of B x C, and note its shape.
    """
    shape, axes = _stated_shape(page)
    if not shape and channel_axis is not None:
        shape = len(page.parent.pages), *page.shape
    if shape[-2:] != page.shape or math.prod(shape[:-2]) == 1:
        return header
    if "C" in axes[:-2]:
        return header._replace(channels=shape[axes.index("C")], channel_axis=0)
    if len(shape) > 3:
        return header
    height, width, bands = shape
    is_few = not axes and bands <= _MOST_BANDS_ACROSS_PAGES and bands < min(height, width)
    if channel_axis == 0:
        return header._replace(channels=shape[0], channel_axis=0)
    if channel_axis == -1 or is_few or axes in ("YXC", "YXS"):
        return header._replace(height=height, width=width, channels=bands, channel_axis=-1)
    doubt = raster.axis_doubt(shape, "frames, of which the first is taken")
    return header if axes else header._replace(doubt=doubt)


def _stated_shape(page: Any) -> tuple[tuple[int, ...], str]:
    """The shape of all the pages, and a letter for each axis, as far as the file gives them."""
    if page.is_imagej or (page.is_ome and page.parent.pages.is_multipage):
        return page.parent.series[0].shape, page.parent.series[0].axes
    try:
        stated = json.loads(page.shaped_description)
        shape, axes = tuple(map(int, stated["shape"])), stated.get("axes", "")
    except (TypeError, ValueError, KeyError):
        return (), ""
    return shape[-3:] if not axes and math.prod(shape[:-3]) == 1 else shape, axes


def decode(data: bytes, header: Header, window: Window, reduce: int) -> Raster:
    with _first_page(data) as page:
        if max(map(operator.add, page.dataoffsets, page.databytecounts)) > len(data):
            raise truncated("TIFF")
        return _decoded(data, page, header)


def salvage(data: bytes, header: Header) -> Raster:
    """What a cut has taken is zeros."""
    with _first_page(data + bytes(math.prod(header[1:4]) * 8)) as page:
        strips = zip(page.dataoffsets, page.databytecounts, strict=False)
        if page.compression != _UNCOMPRESSED:
            page.databytecounts = tuple(size * (at + size <= len(data)) for at, size in strips)
        if not any(page.databytecounts):
            raise truncated("TIFF")
        return _decoded(data, page, header)


def _decoded(data: bytes, page: Any, header: Header) -> Raster:
    if header.channel_axis is not None:
        shape, axes = _stated_shape(page)
        # Of several times or slices, the first has every so many pages.
        step = math.prod(shape[axes.index("C") + 1 : -2]) if len(shape) > 3 else 0
        pages = range(0, step * header.channels, step) if step else None
        samples = page.parent.asarray(pages, series=0, maxworkers=1).reshape(-1, *page.shape)
        return Raster(np.moveaxis(samples, header.channel_axis, 2).reshape(header[1:4]))
    if page.is_subsampled and page.compression not in _JPEG_COMPRESSIONS:
        return Raster(_by_libtiff(data, page.tags.valueof("Orientation", 1)))
    samples = _stored_samples(data, page, header)
    if page.photometric == _PALETTE:
        colours = page.colormap.T  # Some writers put 8-bit levels in its 16-bit entries.
        return Raster(samples[..., :1], (colours >> 8 * int(colours.max() > 255)).astype(UINT8))
    if samples.dtype.kind != "u":
        return Raster(samples)
    inverted = page.photometric == _WHITE_IS_ZERO
    if header.channels == 1 and samples.dtype == UINT8 and (inverted or page.bitspersample < 8):
        return Raster(samples, levels(2**page.bitspersample - 1)[:: -1 if inverted else 1])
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


def _by_libtiff(data: bytes, orientation: int) -> np.ndarray:
    """RGB from subsampled chroma, which tifffile refuses."""
    import imagecodecs

    # libtiff mirrors by the orientation, though it never transposes.
    rgb = imagecodecs.tiff_decode(data, asrgb=True)[..., :3]
    rows, columns = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return rgb[:: -1 if rows else 1, :: -1 if columns else 1]


def _shown(samples: np.ndarray, page: Any) -> np.ndarray:
    """Unsigned samples as a viewer shows them."""
    full = np.iinfo(samples.dtype).max
    if isinstance(page.bitspersample, int) and page.bitspersample < 8:
        samples = levels(2**page.bitspersample - 1)[samples, 0]
    if page.photometric == _WHITE_IS_ZERO:
        return 2 ** max(page.bitspersample, 8) - 1 - samples
    if page.photometric == _YCBCR and page.compression not in _JPEG_COMPRESSIONS:
        centred = samples - np.array([0, full // 2 + 1, full // 2 + 1], np.float32)
        return (centred @ _FROM_YCBCR).round().clip(0, full).astype(samples.dtype)
    if tuple(page.extrasamples) == (_PREMULTIPLIED_ALPHA,):
        straight = samples[..., :-1] * np.uint64(full) // np.maximum(samples[..., -1:], 1)
        samples[..., :-1] = np.minimum(straight, full)
    return samples
