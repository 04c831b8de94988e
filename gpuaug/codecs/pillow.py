"""PIL images, and the formats that Pillow decodes: WebP, AVIF, BMP, GIF and a few more."""

from __future__ import annotations

import contextlib
import importlib
import io
import math
import re
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuaug._errors import BadSample, Misuse
from gpuaug.codecs import modes, raster
from gpuaug.codecs.raster import FLOAT32, UINT8, UINT16, Damaged, Raster, truncated, verdict_on
from gpuaug.codecs.types import Header, Reading, Window

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# A closed list, since others of Pillow's plugins start programs or accept nearly any bytes.
_PLUGINS = ("WebP", "Avif", "Bmp", "Gif", "Ppm", "Jpeg2K", "Tga", "Pcx", "Ico", "Qoi", "Sgi", "Sun")
# TGA has no signature, but few files have its kinds of palette, image and pixel in these places.
_is_tga = re.compile(rb"(?s).(\0[\2\3\x0a\x0b]|\x01[\1\2\x09\x0a]).{13}[\1\x08\x10\x18\x20]").match
_netpbm_header = re.compile(rb"P([2356])(?:(?:\s|#.*\n)++(\d+)){3}\s").match
_CODESTREAM = b"\xff\x4f\xff\x51"
_RENUMBERED = (
    "the mask is a GIF of greys, read as palette indices, which differ from file to file. For the "
    "grey levels, pass Mask(..., remap={(v, v, v): v for v in range(256)}), or a threshold."
)

_CHANNELS = {"1": 1, "L": 1, "I": 1, "I;16": 1, "F": 1, "LA": 2, "RGBA": 4, "CMYK": 4}
# In these formats, mode "I" never holds more than 16 bits.
_DEEP_DTYPES: dict[str, np.dtype] = {"I": UINT16, "I;16": UINT16, "F": FLOAT32}
_PLAINER_MODE = {"La": "LA", "RGBa": "RGBA", "RGBX": "RGB"}


def from_pil(image: Image, reading: Reading) -> np.ndarray:
    """A PIL image's (H, W, C) pixels, by the rules for files."""
    try:
        if reading.mode != "unchanged" and image.mode in ("YCbCr", "HSV", "LAB"):
            image = image.convert("RGB")
        stored = to_raster(image)
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        if not isinstance(verdict := raster.explained("image", error), Damaged):
            raise verdict from None
        raise BadSample(
            f"the PIL image cannot be loaded ({error}). Check that its file is sound and open."
        ) from error
    return modes.convert(stored.samples, reading, stored.palette, stored.cmyk)


def pil_orientation(image: Image) -> int:
    """The EXIF orientation that the pixels of `from_pil` still need."""
    if image.format == "TIFF":  # Pillow turns these upright itself as it loads them.
        return 1
    try:
        return raster.valid_orientation(image.getexif().get(raster.ORIENTATION_TAG))
    except MemoryError:
        raise
    except Exception:  # Viewers show a picture with unreadable EXIF as it is stored.
        return 1


def png_orientation(chunks: bytes) -> int:
    """From the text chunks in the start of a PNG file."""
    from PIL import Image, PngImagePlugin

    with contextlib.suppress(Damaged), verdict_on("PNG"):
        holder = Image.Image()  # The file's own `getexif` would decode it.
        holder.info = PngImagePlugin.PngImageFile(io.BytesIO(chunks)).info
        return pil_orientation(holder)
    return 1


def palette_doubt(image: Image) -> str:
    """Pillow and others save a grey GIF with only the greys that it uses, and so renumber them."""
    greys = bytes(image.palette.palette) if image.format == "GIF" and image.palette else b""
    return _RENUMBERED if greys and greys[::3] == greys[1::3] == greys[2::3] else ""


def to_raster(image: Image) -> Raster:
    if image.mode in _PLAINER_MODE:
        image = image.convert(_PLAINER_MODE[image.mode])
    samples = np.asarray(image)
    if samples.ndim == 2:
        samples = samples[..., None]
    if image.mode == "1":  # Pillow's True is the byte 255, which NumPy does not expect.
        return Raster(samples.view(UINT8) != 0)
    if image.mode in ("P", "PA"):
        return Raster(samples[..., :1], raster.colour_palette(bytes(image.getpalette("RGB") or ())))
    return Raster(samples, cmyk=image.mode == "CMYK")


@verdict_on("image")
def read_header(data: bytes) -> Header | None:
    """None if the data is in none of these formats."""
    if (image := _open(data)) is None:
        return None
    channels, dtype = _CHANNELS.get(image.mode, 3), _DEEP_DTYPES.get(image.mode, UINT8)
    if image.format == "JPEG2000" and channels == 1 and _jpeg2000_bits(data, channels) > 8:
        dtype = UINT16
    layout = str(image.format), image.height, image.width, channels, dtype, pil_orientation(image)
    is_one_bit, has_palette = image.mode == "1", image.mode in ("P", "PA")
    return Header(*layout, one_bit=is_one_bit, doubt=palette_doubt(image), has_palette=has_palette)


def decode(data: bytes, header: Header, window: Window, reduce: int) -> Raster:
    with verdict_on(header.format):
        return _unscaled(data, header) or _checked(_open(data), header)


def salvage(data: bytes, header: Header) -> Raster:
    """The rows that Pillow had decoded when it failed, if there are any."""
    with verdict_on(header.format):
        image: Any = _open(data)
        with contextlib.suppress(Damaged), verdict_on(header.format):
            image.load()
        image.tile = []
        if (stored := _checked(image, header)).samples.any():
            return stored
    raise truncated(header.format)


def _checked(image: Any, header: Header) -> Raster:
    stored = to_raster(image)
    if stored.samples.shape[:2] != (header.height, header.width):
        raise raster.damaged(header.format, "its headers disagree about its size")
    return Raster(stored.samples.astype(UINT16)) if image.mode == "I" else stored


def _unscaled(data: bytes, header: Header) -> Raster | None:
    """The stored samples of a file that Pillow would rescale."""
    full, shape = 255 if header.dtype == UINT8 else 65535, header[1:4]
    peak = 2 ** _jpeg2000_bits(data, header.channels) - 1 if header.format == "JPEG2000" else 0
    if peak not in (0, full):
        import imagecodecs

        samples = imagecodecs.jpeg2k_decode(data)
    elif (found := _netpbm_header(data)) and (peak := int(found[2])) != full:
        dtype, count = ">u2" if peak > 255 else "u1", math.prod(shape)
        if found[1] in b"56":
            samples = np.frombuffer(data, dtype, count, found.end())
        else:
            samples = np.array(re.sub(rb"#.*", b"", data[found.end() :]).split()[:count], dtype)
    else:
        return None
    return Raster(samples.reshape(shape), raster.levels(peak, header.dtype))


def _jpeg2000_bits(data: bytes, channels: int) -> int:
    """0 unless the file stores that many channels, all of full size and of one unsigned type."""
    start = data.index(_CODESTREAM) + 40
    bits = data[start + 2] + 1
    is_plain = data.startswith(bytes([0, channels, *[bits - 1, 1, 1] * channels]), start)
    return bits if is_plain and bits <= 16 else 0


def _open(data: bytes) -> ImageFile | None:
    """As `PIL.Image.open`, but for its limit on pixels: gpuaug has its own."""
    if data.startswith(b"WEBP", 8) and int.from_bytes(data[4:8], "little") + 8 > len(data):
        raise truncated("WEBP")
    if data.startswith(b"ftyp", 4) and b"avi" not in data[8:64]:  # Pillow takes some HEIC for AVIF.
        return None
    for factory, accepts in _openers() if data else ():
        if isinstance(answer := (accepts or _is_tga)(data[:18]), str):
            raise Misuse(
                f"Pillow was built without {factory.format}, the format of this file. Install "
                "PyPI's build, with `pip install --force-reinstall pillow`."
            )
        if answer:
            return factory(io.BytesIO(data), "")
    return None


@cache
def _openers() -> list[Any]:
    from PIL import Image

    for plugin in _PLUGINS:
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
    return [Image.OPEN[name.upper().replace("2K", "2000")] for name in (*_PLUGINS, "Dib")]
