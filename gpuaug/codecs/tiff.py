"""The first frame of a TIFF file, through tifffile."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import math
import operator
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs import ranges, raster
from gpuaug.codecs.raster import UINT8, Raster, check_size, damaged, levels, truncated
from gpuaug.codecs.types import Encoded, Header, Window

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_UNCOMPRESSED, _FAX_COMPRESSIONS, _JPEG_COMPRESSIONS = 1, (2, 3, 4), (6, 7)
_PREMULTIPLIED_ALPHA = 1
_MOST_BANDS_ACROSS_PAGES = 32
_DESCRIPTION, _XMP = 270, 700
# BitsPerSample, ExtraSamples and SampleFormat. With their defaults, the pixels would be misread.
_SAMPLE_TAGS = {258, 338, 339}
_UNDESCRIBED = (
    "the description of its pages is truncated, damaged or in another file, so only the first is "
    "read. Fetch the file again or, if the pages are its channels, pass channel_axis=0."
)
# From luma and centred chroma to RGB, by ITU-R 601.
_FROM_YCBCR = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


@contextlib.contextmanager
def _first_page(data: Encoded) -> Iterator[Any]:
    # tifffile's objects hold each other, so only closing the stream lets go of the bytes at once.
    with raster.verdict_on("TIFF"), ranges.stream(data) as stream:
        import tifffile

        # An OME file may name other files, which are not to be opened.
        if not (pages := tifffile.TiffFile(stream, _multifile=False).pages):
            raise truncated("TIFF")  # Many writers put the first page's description last.
        yield pages.first


def read_header(data: Encoded, channel_axis: int | None) -> Header:
    with _first_page(data) as page:
        if (lost := _lost_tags(page)) & _SAMPLE_TAGS:
            raise truncated("TIFF")
        _check_layout(page)
        size = int(page.imagelength), int(page.imagewidth), int(page.samplesperpixel)
        dtype, one_bit = raster.working_dtype(page.dtype), page.bitspersample == 1 == size[2]
        header = Header("TIFF", *size, dtype, _orientation(page), one_bit=one_bit)
        if not page.is_final:  # A whole strip or tile is decoded, however small the window.
            check_size(Header("TIFF", 1, 1, math.prod(page.chunks), dtype))
        if _XMP in lost and "Orientation" not in page.tags:
            doubt = "the file is truncated in its XMP, so any orientation that it gave is lost."
            header = header._replace(doubt=doubt)
        header = _across_pages(page, header, channel_axis, _DESCRIPTION in lost)
        if page.photometric == _PALETTE and header.channel_axis is None:
            return header._replace(channels=3, dtype=UINT8, one_bit=False, has_palette=True)
        return header


def _lost_tags(page: Any) -> set[int]:
    """tifffile passes over a tag whose value lies beyond the end of the file."""
    file, form = page.parent.filehandle, page.parent.tiff
    file.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
    if count == len(page.tags):
        return set()
    entries = struct.iter_unpack(
        f"{form.byteorder}H{form.tagsize - 2}x", file.read(count * form.tagsize)
    )
    return {code for (code,) in entries if code not in page.tags}


def _has_lost_pages(page: Any) -> bool:
    """Whether the last page that tifffile finds points to another."""
    file = page.parent.filehandle
    file.seek(page.parent.pages.next_page_offset)
    return file.read(size := page.parent.tiff.offsetsize) != bytes(size)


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


def _across_pages(page: Any, header: Header, channel_axis: int | None, is_cut: bool) -> Header:
    """The first page's header, widened to the channels that lie on other pages.

    tifffile and scikit-image save any (A, B, C) array as A pages of B x C, and note its shape.
    `is_cut` says that the description is lost, which OME's writers put at the very end.
    """
    shape, axes = _stated_shape(page)
    stated = page.parent.imagej_metadata.get("channels", 1) if page.is_imagej else 1
    if stated not in (0, 1, header.channels) and "C" not in axes:
        # No error, since an editor may have kept the description with the one page that it saved.
        doubt = f"the file states {stated} channels, but only a page is read. It may be truncated."
        header = header._replace(doubt=doubt)
    is_undescribed = is_cut or "<OME" in page.description
    if not shape and page.ndim == 2 and (channel_axis is not None or is_undescribed):
        shape = len(page.parent.pages), *page.shape
        header = header._replace(is_cut=_has_lost_pages(page))
        if channel_axis is None:
            return header if shape[0] == 1 or header.is_cut else header._replace(doubt=_UNDESCRIBED)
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
        series = page.parent.series[0]
        if page.is_imagej or series.kind == "ome":
            return series.shape, series.axes
    try:
        stated = json.loads(page.shaped_description)
        shape, axes = tuple(map(int, stated["shape"])), stated.get("axes", "")
    except (TypeError, ValueError, KeyError):
        return (), ""
    return shape[-3:] if not axes and math.prod(shape[:-3]) == 1 else shape, axes


def decode(data: Encoded, header: Header, window: Window, reduce: int) -> Raster:
    with _first_page(data) as page:
        if header.is_cut:
            raise truncated("TIFF")
        _check_is_all_there(data, page)
        is_fax = page.compression in _FAX_COMPRESSIONS
        if header.channel_axis is None and (is_fax or _needs_libtiff(page)):
            check_size(header)
            data, window = bytes(data), (0, 0, header.width, header.height)
        return _decoded(data, page, header, window)._replace(left=window[0], top=window[1])


def _check_is_all_there(data: Encoded, page: Any) -> None:
    if max(map(operator.add, page.dataoffsets, page.databytecounts)) > len(data):
        raise truncated("TIFF")


def _needs_libtiff(page: Any) -> bool:
    return bool(page.is_subsampled and page.compression not in _JPEG_COMPRESSIONS)


def salvage(data: bytes, header: Header) -> Raster:
    """What a cut has taken is zeros."""
    with _first_page(padded := data + bytes(math.prod(header[1:4]) * 8)) as page:
        strips = zip(page.dataoffsets, page.databytecounts, strict=False)
        if page.compression != _UNCOMPRESSED:
            page.databytecounts = tuple(size * (at + size <= len(data)) for at, size in strips)
        if not any(page.databytecounts):
            raise truncated("TIFF")
        return _decoded(padded, page, header, (0, 0, header.width, header.height))


def _decoded(data: Encoded, page: Any, header: Header, window: Window) -> Raster:
    if header.channel_axis is not None:
        return Raster(_from_pages(data, page, header, window))
    if _needs_libtiff(page):
        return Raster(_by_libtiff(bytes(data), page.tags.valueof("Orientation", 1)))
    samples = _stored_samples(data, page, header, window)
    if page.photometric == _PALETTE:
        colours = page.colormap.T  # Some writers put 8-bit levels in its 16-bit entries.
        return Raster(samples[..., :1], (colours >> 8 * int(colours.max() > 255)).astype(UINT8))
    if samples.dtype.kind != "u":
        return Raster(samples)
    inverted = page.photometric == _WHITE_IS_ZERO
    if header.channels == 1 and samples.dtype == UINT8 and (inverted or page.bitspersample < 8):
        return Raster(samples, levels(2**page.bitspersample - 1)[:: -1 if inverted else 1])
    return Raster(_shown(samples, page), cmyk=page.photometric == _CMYK and header.channels == 4)


def _stored_samples(data: Encoded, page: Any, header: Header, window: Window) -> np.ndarray:
    if page.compression in _FAX_COMPRESSIONS:
        bits = _fax_bits(bytes(data), header.orientation) ^ (page.photometric == _WHITE_IS_ZERO)
        samples = bits.reshape(header.height, header.width, -1)
    else:
        samples = _from_page(data, page, window)
    return samples.astype(UINT8) if samples.dtype == bool else samples


def _from_pages(data: Encoded, first: Any, header: Header, window: Window) -> np.ndarray:
    """The (H, W, C) window of an image that has a page for each channel, or for each row."""
    left, top, right, bottom = window
    series, (shape, axes) = first.parent.series[0], _stated_shape(first)
    count = series.size // first.size
    if header.channel_axis == 0:
        # Of several times or slices, the first has every so many pages.
        step = math.prod(shape[axes.index("C") + 1 : -2]) if len(shape) > 3 else 1
        pages, last = slice(0, step * header.channels, step), step * (header.channels - 1)
    else:
        pages, last, window = (
            slice(top, bottom),
            header.height - 1,
            (0, left, header.channels, right),
        )
    if last >= count or series.keyframe.shape != first.shape:
        raise damaged("TIFF", "some of its pages are missing, or differ in size or type")
    if series.dataoffset is not None:  # Only the first page need have a description.
        index = pages, slice(*window[1::2]), slice(*window[::2])
        samples = _raw(data, first, series.dataoffset, (count, *first.shape), index)
    else:
        numbers = range(count)[pages]
        # A page that an OME file lacks, or keeps in another file, is zeros, as in tifffile.
        samples = np.zeros(
            (len(numbers), window[3] - window[1], window[2] - window[0]), first.dtype
        )
        for number in (*numbers, last):
            if (page := series[number]) is not None:
                _check_is_all_there(data, page)
        for plane, number in zip(samples, numbers, strict=True):
            if (page := series[number]) is not None:
                plane[:] = _from_page(data, page, window)[..., 0]
    return np.moveaxis(samples, header.channel_axis or 0, 2)


def _from_page(data: Encoded, page: Any, window: Window) -> np.ndarray:
    """The (H, W, C) window of a page's first slice."""
    left, top, right, bottom = window
    layout = page.keyframe
    if layout.is_final:
        # The axes are separate planes, depth, height, width and interleaved samples.
        index = slice(None), slice(1), slice(top, bottom), slice(left, right), slice(None)
        planes = _raw(data, layout, page.dataoffsets[0], layout.shaped, index)[:, 0]
    else:
        planes = _from_segments(data, page, window)
    return np.moveaxis(planes, 0, 2).reshape(bottom - top, right - left, -1)


def _raw(
    data: Encoded, page: Any, start: int, shape: tuple[int, ...], index: tuple[slice, ...]
) -> np.ndarray:
    if start + math.prod(shape) * page.dtype.itemsize > len(data):
        raise truncated("TIFF")
    stored = page.dtype.newbyteorder(page.parent.byteorder)
    return ranges.subarray(data, start, shape, stored, index).astype(page.dtype, copy=False)


def _from_segments(data: Encoded, page: Any, window: Window) -> np.ndarray:
    """The window of each plane, from the strips or tiles that it touches."""
    left, top, right, bottom = window
    layout = page.keyframe
    planes, depth, height, width, samples = layout.shaped
    rows, columns = layout.rowsperstrip, width
    if layout.is_tiled:
        rows, columns, depth = layout.tilelength, layout.tilewidth, -(-depth // layout.tiledepth)
    down, across = -(-height // rows), -(-width // columns)
    touched = itertools.product(
        range(planes),
        range(top // rows, -(-bottom // rows)),
        range(left // columns, -(-right // columns)),
    )
    numbers = [(plane * depth * down + y) * across + x for plane, y, x in touched]
    starts, sizes = page.dataoffsets, page.databytecounts
    # A sparse file leaves out the tiles that hold nothing.
    stored = sorted((at for at in numbers if starts[at] and sizes[at]), key=starts.__getitem__)
    out = np.empty((planes, bottom - top, right - left, samples), layout.dtype)
    if len(stored) < len(numbers):
        out[:] = layout.nodata
    spans = [(starts[at], starts[at] + sizes[at]) for at in stored]
    for number, encoded in zip(stored, ranges.parts(data, spans), strict=True):
        segment, (plane, _, y, x, _), _ = layout.decode(
            encoded, number, jpegtables=page.jpegtables, jpegheader=layout.jpegheader
        )
        part = segment[0, max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
        out[plane, max(y - top, 0) : y + rows - top, max(x - left, 0) : x + columns - left] = part
    return out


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
        return np.dstack([np.minimum(straight, full).astype(samples.dtype), samples[..., -1]])
    return samples
