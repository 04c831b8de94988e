"""Tells a file's format by its content, and hands it to that format's module."""

from __future__ import annotations

from types import ModuleType

from gpuaug._errors import BadSample, Misuse, warn_once
from gpuaug.codecs import jpeg, modes, npy, pillow, png, tiff
from gpuaug.codecs.raster import check_size, damaged
from gpuaug.codecs.types import Header, Patch, Reading, Window

_OWN_MODULES = {"JPEG": jpeg, "PNG": png, "TIFF": tiff, "NPY": npy}


def read_header(data: bytes) -> Header:
    """Describe an image without decoding it. An empty, truncated or oversized one is an error."""
    codec = _codec_for(data)
    try:
        header = codec.read_header(data)
    except BadSample:
        raise
    except Exception as error:  # Libraries raise every kind of exception at a damaged file.
        name = next((name for name, own in _OWN_MODULES.items() if own is codec), "image")
        raise _explained(name, error) from error
    if header is None:
        raise BadSample(_describe_unknown(data))
    check_size(header)
    return header


def decode(
    data: bytes, header: Header, reading: Reading, window: Window | None = None, reduce: int = 1
) -> Patch:
    """Pixels that cover at least `window`, coarser than stored by at most `reduce`."""
    if reading.mode == "labels":
        reduce = 1
        if reading.remap is not None or header.channels > 1 or header.dtype.kind == "f":
            window = None  # Whether a mask is valid must not depend on the crop that was drawn.
        if header.format == "JPEG" and reading.threshold is None:
            warn_once(
                "A mask is stored as JPEG, whose compression invents ids along edges. Save masks "
                "as PNG or, if they have two classes, pass Mask(..., threshold=127)."
            )
    window = _inside(window, header)
    try:
        raster = _OWN_MODULES.get(header.format, pillow).decode(data, header, window, reduce)
    except (BadSample, MemoryError):
        raise
    except Exception as error:
        raise _explained(header.format, error) from error
    pixels = modes.convert(raster.samples, reading, raster.palette, raster.cmyk)
    return Patch(pixels, raster.left, raster.top, raster.step, raster.step)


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


def _codec_for(data: bytes) -> ModuleType:
    for codec in _OWN_MODULES.values():
        if data.startswith(codec.SIGNATURES):
            return codec
    return pillow


def _explained(format_name: str, error: Exception) -> BadSample:
    if isinstance(error, ImportError):  # The file may be sound, so it must not be skipped.
        return Misuse(
            f"this {format_name} file needs a package that cannot be imported ({error}). "
            "Install gpuaug again, with its dependencies."
        )
    return damaged(format_name, str(error)[:200] or type(error).__name__)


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
    for offset, signatures, kind in _UNSUPPORTED:
        if data.startswith(signatures, offset):
            return f"the file is {kind}, which gpuaug does not decode. Convert it to JPEG or PNG."
    return (
        f"the file is not an image in a known format: it starts with {data[:12]!r}. Check the "
        "path, or convert it to JPEG, PNG, TIFF, WebP, AVIF, BMP, GIF or .npy."
    )


_UNSUPPORTED = (
    (4, (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1"), "a HEIC image"),
    (4, (b"ftyp",), "a video"),
    (0, (b"\xff\x0a", b"\0\0\0\x0cJXL "), "a JPEG XL image"),
    (0, (b"v/1\x01",), "an OpenEXR image"),
    (128, (b"DICM",), "a DICOM image"),
    (0, (b"%PDF",), "a PDF document"),
    (0, (b"PK\3\4",), "a zip or .npz archive"),
    (0, (b"\x1f\x8b",), "gzip data"),
)
