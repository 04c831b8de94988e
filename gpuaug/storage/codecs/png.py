"""PNG files."""

from __future__ import annotations

import io
import struct

import numpy as np

from gpuaug.storage.codecs import exif, pillow
from gpuaug.storage.codecs.raster import UINT8, UINT16, Raster, damaged, grey_palette, truncated
from gpuaug.storage.types import Header, Window

SIGNATURES = (b"\x89PNG\r\n\x1a\n",)
_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}


def read_header(data: bytes) -> Header:
    if data.rfind(b"\0\0\0\0IEND") < 0:
        raise truncated("PNG")
    width, height, bits, colour = struct.unpack_from(">IIBB", data, 16)
    return Header("PNG", height, width, _CHANNELS[colour], UINT16 if bits == 16 else UINT8)


def decode(data: bytes, header: Header, window: Window | None, reduce: int) -> Raster:
    bits, colour = data[24:26]
    if bits == 16:
        import imagecodecs

        return Raster(np.atleast_3d(imagecodecs.png_decode(data))[..., : header.channels])
    from PIL.PngImagePlugin import PngImageFile

    raster = pillow.to_raster(PngImageFile(io.BytesIO(data)))
    if colour == 0 and bits in (2, 4):
        return Raster(raster.samples >> (8 - bits), grey_palette(bits))
    return raster
