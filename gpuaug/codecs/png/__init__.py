"""PNG files of every depth and colour type, interlaced or not."""

from __future__ import annotations

import itertools
import struct
import threading
import zlib
from functools import cache
from types import ModuleType

import numpy as np

from gpuaug.codecs import pillow, raster
from gpuaug.codecs.raster import UINT8, UINT16, Raster, damaged, truncated
from gpuaug.codecs.types import Header, Window

SIGNATURES = (b"\x89PNG\r\n\x1a\n",)

_GREY, _PALETTE = 0, 3
_LAST_FILTER = 4
_CORRUPT = "its compressed data is corrupt"
_SAMPLES = {_GREY: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}
_KINDS = frozenset(
    [(colour, bits) for colour in _SAMPLES for bits in (8, 16) if (colour, bits) != (_PALETTE, 16)]
    + [(colour, bits) for colour in (_GREY, _PALETTE) for bits in (1, 2, 4)]
)
# The left, top, column step and row step of each pass, in a plain file and in an interlaced one.
_ONE_PASS = ((0, 0, 1, 1),)
_ADAM7 = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTING_KEYWORDS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")
_AFTER_HEADER = 33
_CHUNK_OVERHEAD = 12
_LARGEST_KEPT_SCRATCH = 64 * 2**20
_chunk = struct.Struct(">I4s").unpack_from
_image_header = struct.Struct(">4sIIBBHBI").unpack_from
_per_thread = threading.local()


def read_header(data: bytes, channel_axis: int | None) -> Header:
    if len(data) < _AFTER_HEADER:
        raise truncated("PNG")
    name, width, height, bits, colour, methods, interlace, checksum = _image_header(data, 12)
    if name != b"IHDR" or zlib.crc32(data[12:29]) != checksum:
        raise damaged("PNG", "its header fails its checksum")
    if (colour, bits) not in _KINDS or methods or interlace > 1:
        raise damaged("PNG", "its header describes no kind of PNG")
    channels = 3 if colour == _PALETTE else _SAMPLES[colour]
    dtype, one_bit = UINT16 if bits == 16 else UINT8, bits == 1 == channels
    layout = "PNG", height, width, channels, dtype, _orientation(data)
    return Header(*layout, one_bit=one_bit, has_palette=colour == _PALETTE)


def _orientation(data: bytes) -> int:
    position, orientation, texts = _AFTER_HEADER, 0, b""
    while position + 8 <= len(data):
        length, name = _chunk(data, position)
        stride = length + _CHUNK_OVERHEAD
        if name == b"IDAT":
            # Encoders write hundreds of equal chunks, so leap to the last but one if it is there.
            leap = position + ((len(data) - position) // stride - 1) * stride
            if leap > position and data.startswith(data[position : position + 8], leap):
                position = leap
        elif name == b"eXIf":
            start = position + (14 if data.startswith(b"Exif", position + 8) else 8)
            orientation = raster.exif_orientation(data, start, position + 8 + length)
        elif name in _TEXTS and data.startswith(_ORIENTING_KEYWORDS, position + 8):
            texts += data[position : position + stride]
        elif name == b"IEND" or not name.isalpha():
            break
        position += stride
    if orientation or not texts:
        return orientation or 1
    return pillow.png_orientation(data[:_AFTER_HEADER] + texts + b"\0\0\0\0IDAT")


def decode(data: bytes, header: Header, window: Window, reduce: int) -> Raster:
    bits, colour, interlaced = data[24], data[25], data[28]
    pixel_bits, palette = bits * _SAMPLES[colour], _palette(data, strict=True)
    if not interlaced and (libdeflate := _libdeflate()) is not None:
        left, top, right, bottom = window
        left -= left % (8 // min(pixel_bits, 8))
        byte_window = left * pixel_bits // 8, top, _whole_bytes(right * pixel_bits), bottom
        rows = _by_libdeflate(libdeflate, data, header, pixel_bits, byte_window)
        if rows is not None:
            return Raster(_samples(rows, right - left, bits), palette, False, left, top)
    return Raster(_by_zlib(data, header, strict=True), palette)


def salvage(data: bytes, header: Header) -> Raster:
    """Checksums are ignored, and missing rows are zeros."""
    return Raster(_by_zlib(data, header, strict=False), _palette(data, strict=False))


def _palette(data: bytes, strict: bool) -> np.ndarray | None:
    bits, colour = data[24], data[25]
    if colour == _PALETTE:
        return raster.colour_palette(_contents(data, b"PLTE", b"IDAT", strict)[0])
    return raster.levels(2**bits - 1) if bits < 8 else None


def _by_libdeflate(
    api: np.ndarray, data: bytes, header: Header, pixel_bits: int, window: Window
) -> np.ndarray | None:
    """The bytes in `window` of a file that is not interlaced; None at any fault."""
    kernels, (left, top, right, bottom) = _kernels(), window
    row_bytes, pitch = _whole_bytes(header.width * pixel_bits), _whole_bytes(pixel_bits)
    out = np.empty((bottom - top, right - left), UINT8)
    start = kernels.lines_bytes(row_bytes)
    scratch = _scratch(start + bottom * (row_bytes + 1) + kernels.SLACK + len(data))
    chunks = np.frombuffer(data, UINT8, -1, _AFTER_HEADER)
    layout = start, header.height, row_bytes, pitch, window
    return out if kernels.inflate_and_unfilter(api, chunks, scratch, out, layout) else None


def _by_zlib(data: bytes, header: Header, strict: bool) -> np.ndarray:
    """The whole of any file, or an error that says what is wrong with it."""
    kernels, grids = _kernels(), _ADAM7 if data[28] else _ONE_PASS
    bits, pixel_bits = data[24], data[24] * _SAMPLES[data[25]]
    samples = np.empty((header.height, header.width, pixel_bits // bits), header.dtype)
    passes = [samples[top::down, left::across] for left, top, across, down in grids]
    passes = [part for part in passes if part.size]
    widths = [_whole_bytes(part.shape[1] * pixel_bits) for part in passes]
    sizes = [len(part) * (row_bytes + 1) for part, row_bytes in zip(passes, widths, strict=True)]
    start, total = kernels.lines_bytes(max(widths)), sum(sizes)
    scratch = _scratch(start + total + kernels.PADDING)
    scratch[start : start + total] = np.frombuffer(_inflated(data, total, strict), UINT8, total)
    for part, row_bytes, size in zip(passes, widths, sizes, strict=True):
        rows, window = np.empty((len(part), row_bytes), UINT8), (0, 0, row_bytes, len(part))
        filters = scratch[start : start + size : row_bytes + 1]
        filters *= strict | (filters <= _LAST_FILTER)
        if not kernels.unfilter(scratch, start, rows, row_bytes, _whole_bytes(pixel_bits), window):
            raise damaged("PNG", "a row has an unknown filter")
        part[:] = _samples(rows, part.shape[1], bits)
        start += size
    return samples


def _samples(rows: np.ndarray, width: int, bits: int) -> np.ndarray:
    if bits >= 8:
        return (rows if bits == 8 else rows.view(">u2")).reshape(len(rows), width, -1)
    if bits == 1:
        return np.unpackbits(rows, axis=1, count=width)[..., None]
    samples, per_byte = np.empty((len(rows), width, 1), UINT8), 8 // bits
    for place in range(per_byte):
        part = samples[:, place::per_byte, 0]
        part[:] = rows[:, : part.shape[1]] >> (8 - bits * (place + 1)) & (2**bits - 1)
    return samples


def _inflated(data: bytes, size: int, strict: bool) -> bytearray:
    """The file's filtered rows, which take `size` bytes. The stream may lack its own ending."""
    packed = b"".join(_contents(data, b"IDAT", b"IEND", strict))
    stream, rows, most = zlib.decompressobj(), bytearray(), size + _kernels().SLACK
    # A fault takes the output of its piece with it, so the checksum at the end goes by itself.
    cuts = [0] if strict else [*range(0, len(packed) - 4, 64), max(len(packed) - 4, 0)]
    try:
        for start, end in itertools.pairwise([*cuts, len(packed)]):
            if len(rows) < most and not stream.eof:
                rows += stream.decompress(packed[start:end], most - len(rows))
    except zlib.error:
        if strict:
            raise damaged("PNG", _CORRUPT) from None
    if len(rows) < size and (strict or not rows):
        reason = "it holds fewer rows than it claims" if stream.eof else _CORRUPT
        raise _incomplete(data, reason)
    return rows.ljust(size, b"\0")


def _contents(data: bytes, wanted: bytes, until: bytes, strict: bool) -> list[bytes]:
    """The contents of each chunk of one name, checked as far as the file goes."""
    position, found = _AFTER_HEADER, []
    while position + 8 <= len(data) and (chunk := _chunk(data, position))[1] != until:
        end = position + 8 + chunk[0]
        if chunk[1] == wanted:
            found.append(data[position + 8 : end])
            checksum = zlib.crc32(found[-1], zlib.crc32(wanted)).to_bytes(4)
            if strict and not checksum.startswith(data[end : end + 4]):
                raise damaged("PNG", "a chunk fails its checksum")
        elif not chunk[1].isalpha():
            break
        position = end + 4
    if not found:
        raise _incomplete(data, f"it has no {'pixels' if wanted == b'IDAT' else 'PLTE chunk'}")
    return found


def _incomplete(data: bytes, reason: str) -> Exception:
    return damaged("PNG", reason) if b"\0\0\0\0IEND" in data else truncated("PNG")


def _scratch(size: int) -> np.ndarray:
    """This thread's working memory. Fresh megabytes would cost a page fault every 4 KiB."""
    scratch = getattr(_per_thread, "scratch", None)
    if scratch is None or len(scratch) < size:
        scratch = np.empty(size + size // 4, UINT8)
        if size <= _LARGEST_KEPT_SCRATCH:
            _per_thread.scratch = scratch
    return scratch


def _whole_bytes(bits: int) -> int:
    return (bits + 7) // 8


@cache
def _kernels() -> ModuleType:
    from gpuaug.codecs.png import unfilter

    return unfilter


@cache
def _libdeflate() -> np.ndarray | None:
    """The addresses of libdeflate's functions, where imagecodecs brings it as a shared library."""
    try:
        from imagecodecs import _deflate
    except ImportError:
        return None
    from gpuaug.codecs.native import addresses

    functions = addresses(_deflate.__file__, _kernels().LIBDEFLATE_FUNCTIONS)
    return None if functions is None else np.array(functions, np.int64)
