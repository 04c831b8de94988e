"""Encoded bytes to pixels. A file's fault is a `BadSample`, whose `source` the caller fills in."""

from gpuaug.codecs.formats import decode, read_header
from gpuaug.codecs.modes import convert, pixel_format
from gpuaug.codecs.pillow import from_pil, pil_orientation

__all__ = ["convert", "decode", "from_pil", "pil_orientation", "pixel_format", "read_header"]
