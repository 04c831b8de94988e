"""Tells a file's format by its content, and hands it to that format's module."""

from __future__ import annotations

import contextlib
import math
import warnings
import zlib

from gpuaug._errors import BadSample, GpuaugWarning, warn_once
from gpuaug.codecs import jpeg, modes, npy, pillow, png, ranges, tiff
from gpuaug.codecs.limits import limits
from gpuaug.codecs.raster import Damaged, Raster, check_size, check_window
from gpuaug.codecs.types import Encoded, Header, Patch, Reading, Window

_OWN_MODULES = {"JPEG": jpeg, "PNG": png, "TIFF": tiff, "NPY": npy}
_ALL_OR_NOTHING = ("WEBP", "AVIF", "JPEG2000", "ICO", "QOI")
WINDOWED_FORMATS = ("TIFF", "NPY")
WINDOWED_SIGNATURES = tiff.SIGNATURES + npy.SIGNATURES
# Beyond this, float32 cannot tell one pixel's place from the next.
_LONGEST_WINDOWED_SIDE = 2**24
_MOST_PIXELS_CHECKED = 2**22


def read_header(data: Encoded, channel_axis: int | None = None) -> Header:
    """Describe an image without decoding it. An empty or oversized one is an error."""
    start = data if isinstance(data, bytes) else ranges.first_bytes(data, 8)
    for codec in _OWN_MODULES.values():
        if start.startswith(codec.SIGNATURES):
            header = codec.read_header(data, channel_axis)
            break
    else:
        header = pillow.read_header(start)
    if header is None:
        raise BadSample(_describe_unknown(start))
    # A file that is decoded by windows is held to the limits by each of those.
    is_windowed = header.format in WINDOWED_FORMATS and min(header[1:4]) > 0
    if not is_windowed or max(header[1:4]) > _LONGEST_WINDOWED_SIDE:
        check_size(header)
    return header


def doubt(header: Header, reading: Reading) -> str:
    """How the file may be meant otherwise than `reading` takes it, if at all."""
    return header.doubt if header.format != "GIF" or modes.takes_indices(reading) else ""


def decode(
    data: Encoded,
    header: Header,
    reading: Reading,
    window: Window | None = None,
    reduce: int = 1,
    name: str = "<encoded bytes>",
) -> Patch:
    """Pixels that cover at least `window`, coarser than stored by at most `reduce`."""
    if reading.mode == "labels":
        reduce = 1
        is_large = (
            header.format in WINDOWED_FORMATS
            and header.height * header.width > _MOST_PIXELS_CHECKED
        )
        may_be_invalid = (
            reading.remap is not None or header.channels > 1 or header.dtype.kind == "f"
        )
        if may_be_invalid and not is_large:
            window = None  # Whether a mask is valid must not depend on the crop that was drawn.
        if header.format == "JPEG" and reading.threshold is None:
            warn_once(
                "A mask is stored as JPEG, whose compression invents ids along edges. Save masks "
                "as PNG or, if they have two classes, pass Mask(..., threshold=127)."
            )
    window = _inside(window, header)
    if header.format in WINDOWED_FORMATS:
        check_window(header, window)
        if not isinstance(data, bytes) and _is_all_of(data, header, window):
            data = bytes(data)  # In one read, which also checks the sum of a zip's member.
    try:
        raster = _OWN_MODULES.get(header.format, pillow).decode(data, header, window, reduce)
    except Damaged as error:
        raster = _salvaged(data, header, error, name)
    try:
        pixels = modes.convert(raster.samples, reading, raster.palette, raster.cmyk)
    except modes.ShapesInAlpha:
        if raster.samples.shape[:2] == header[1:3]:
            raise
        return decode(data, header, reading, name=name)  # The rest may have other colours.
    return Patch(pixels, raster.left, raster.top, raster.step, raster.step)


def _is_all_of(data: Encoded, header: Header, window: Window) -> bool:
    """Whether the window is the whole image, in a file that holds little else."""
    size = math.prod(header[1:4]) * header.dtype.itemsize
    return window == _inside(None, header) and len(data) <= min(3 * size, limits.max_file_bytes)


def _salvaged(data: Encoded, header: Header, error: Damaged, name: str) -> Raster:
    """What is left of a file, if `limits.lenient` allows."""
    if header.format in _ALL_OR_NOTHING:
        raise error
    if not limits.lenient:
        remedy = "To load what can still be read, set gpuaug.limits.lenient = True."
        raise Damaged(f"{error.problem} {remedy}") from error.__cause__
    check_size(header)
    try:
        raster = _OWN_MODULES.get(header.format, pillow).salvage(bytes(data), header)
    except Damaged:
        raise error from error.__cause__
    said = f"{name}: {error.problem} It is loaded as it is, since gpuaug.limits.lenient is set."
    warnings.warn(said, GpuaugWarning, stacklevel=1)
    return raster


def _inside(window: Window | None, header: Header) -> Window:
    """At least one pixel, and none outside the image: the compiled decoders rely on it."""
    if window is None:
        return 0, 0, header.width, header.height
    left, top, right, bottom = map(int, window)
    left, top = min(max(left, 0), header.width - 1), min(max(top, 0), header.height - 1)
    return (
        left,
        top,
        min(max(right, left + 1), header.width),
        min(max(bottom, top + 1), header.height),
    )


def _describe_unknown(data: bytes) -> str:
    if not data:
        return "the file is empty. Fetch it again, or remove it."
    text = data[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "the file is a Git LFS pointer, not an image. Run `git lfs pull` to fetch the image."
    if text.startswith(b"<") and b"<svg" in text and b"<html" not in text:
        return "the file is an SVG drawing. Render it to PNG first."
    if text.startswith((b"<", b'{"')):
        kind = "an HTML or XML page" if text.startswith(b"<") else "JSON text"
        return f"the file is {kind}, not an image, as after a failed download. Fetch it again."
    if data.startswith(b"\0\5\26\7"):
        return "the file is macOS metadata (a `._` file), not an image. Leave such files out."
    head = data
    with contextlib.suppress(zlib.error):  # NIfTI files are mostly gzipped.
        head = zlib.decompressobj(wbits=31).decompress(data, 352)
    for offset, marks, kind, array in _READ_ELSEWHERE:
        if head.startswith(marks, offset):
            return f"the file is {kind}, which gpuaug does not decode. Use gpuaug.Image({array})."
    for offset, signatures, kind in _UNSUPPORTED:
        if data.startswith(signatures, offset):
            return f"the file is {kind}, which gpuaug does not decode. Convert it to JPEG or PNG."
    return (
        f"the file is not an image in a known format: it starts with {data[:12]!r}. Check the "
        "path, or convert it to JPEG, PNG, TIFF, WebP, AVIF, BMP, GIF or .npy."
    )


_NIFTI = "a NIfTI volume", "nibabel.load(path).get_fdata()[:, :, z]"
_READ_ELSEWHERE = (
    (0, (b"v/1\x01",), "an OpenEXR image", 'OpenEXR.File(path).channels()["RGB"].pixels'),
    (128, (b"DICM",), "a DICOM image", "pydicom.dcmread(path).pixel_array"),
    (344, (b"n+1\0", b"ni1\0"), *_NIFTI),
    (4, (b"n+2\0", b"ni2\0"), *_NIFTI),
)
_UNSUPPORTED = (
    (4, (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1"), "a HEIC image"),
    (4, (b"ftyp",), "a video"),
    (0, (b"\xff\x0a", b"\0\0\0\x0cJXL "), "a JPEG XL image"),
    (0, (b"%PDF",), "a PDF document"),
    (0, (b"PK\3\4",), "a zip or .npz archive"),
    (0, (b"\x1f\x8b",), "gzip data"),
)
