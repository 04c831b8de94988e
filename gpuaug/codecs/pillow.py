"""PIL images, and the formats that Pillow decodes: WebP, AVIF, BMP, GIF and a few more."""

from __future__ import annotations

import importlib
import io
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs import modes, raster
from gpuaug.codecs.raster import FLOAT32, UINT8, UINT16, Raster, damaged, truncated
from gpuaug.codecs.types import Header, Reading, Window

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# A closed list, since others of Pillow's plugins start programs or accept nearly any bytes.
_PLUGINS = ("WebP", "Avif", "Bmp", "Gif", "Ppm", "Jpeg2K")
_FORMATS = ("WEBP", "AVIF", "BMP", "GIF", "PPM", "JPEG2000")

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
    except Exception:  # Viewers show a picture with unreadable EXIF as it is stored.
        return 1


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


def read_header(data: bytes) -> Header | None:
    """None if the data is in none of these formats."""
    image = _open(data)
    if image is None:
        return None
    channels, dtype = _CHANNELS.get(image.mode, 3), _DEEP_DTYPES.get(image.mode, UINT8)
    name, orientation, one_bit = str(image.format), pil_orientation(image), image.mode == "1"
    return Header(name, image.height, image.width, channels, dtype, orientation, one_bit=one_bit)


def decode(data: bytes, header: Header, window: Window, reduce: int) -> Raster:
    image = _open(data)
    assert image is not None
    stored = to_raster(image)
    if stored.samples.shape[:2] != (header.height, header.width):
        raise damaged(header.format, "its headers disagree about its size")
    return Raster(stored.samples.astype(UINT16)) if image.mode == "I" else stored


def _open(data: bytes) -> ImageFile | None:
    """As `PIL.Image.open`, but for its limit on pixels: gpuaug has its own."""
    if data.startswith(b"WEBP", 8) and int.from_bytes(data[4:8], "little") + 8 > len(data):
        raise truncated("WEBP")
    if data.startswith(b"ftyp", 4) and b"avi" not in data[8:64]:  # Pillow takes some HEIC for AVIF.
        return None
    for factory, accepts in _openers():
        # A string in place of True says that this build of Pillow lacks the codec.
        if accepts(data[:16]) is True:
            return factory(io.BytesIO(data), "")
    return None


@cache
def _openers() -> list[Any]:
    from PIL import Image

    for plugin in _PLUGINS:
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
    return [Image.OPEN[name] for name in _FORMATS if name in Image.OPEN]
