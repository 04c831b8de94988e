"""JPEG files: the header, and the choice of a decoder."""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs import pillow, raster
from gpuaug.codecs.raster import UINT8, UINT16, Damaged, Raster, damaged, truncated
from gpuaug.codecs.types import Header, Window

Decoder = Callable[[bytes, Header, Window, int], Raster]

SIGNATURES = (b"\xff\xd8\xff",)

_START_OF_SCAN, _EXIF, _ADOBE = 0xDA, 0xE1, 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_PROGRESSIVE_FRAME, _LOSSLESS_FRAME = 0xC2, 0xC3
_END = b"\xff\xd9"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_WITHOUT_LENGTH = frozenset([0x00, 0x01, 0xFF, *range(0xD0, 0xDA)])
# Under this size, building the tables of our Huffman decoder takes longer than they save.
_SMALLEST_HOOKED_BYTES = 5000
_segment = struct.Struct(">BBH").unpack_from
_frame = struct.Struct(">BHHB").unpack_from


def read_header(data: bytes, channel_axis: int | None = None) -> Header:
    try:
        frame, scan, orientation, stored_as_rgb = _walk_segments(data)
        bits, height, width, channels = _frame(data, frame + 4)
        coded_data = scan + 2 + _segment(data, scan)[2]
    except struct.error:
        raise truncated("JPEG") from None
    if channels not in (1, 3, 4) or not 2 <= bits <= 16:
        raise damaged("JPEG", f"it claims {channels} channels of {bits} bits")
    plain = bits == 8 and data[frame + 1] in _HUFFMAN_FRAMES and channels != 4
    if channels == 3 and (stored_as_rgb or data[frame + 10 : frame + 17 : 3] == b"RGB"):
        plain = False
    dtype = UINT16 if bits > 8 else UINT8
    # Coded data never holds this marker, and a thumbnail's own lies before the scan. With it,
    # neither Huffman decoder reads on to the end of the file, where they would differ.
    is_cut = data.rfind(_END, coded_data) < 0
    return Header("JPEG", height, width, channels, dtype, orientation, plain, is_cut)


def _walk_segments(data: bytes) -> tuple[int, int, int, bool]:
    """Where the frame and the first scan start, the orientation, and Adobe's word for RGB."""
    position, frame, orientation, xmp, stored_as_rgb = 2, 0, 0, b"", False
    while True:
        lead, marker, length = _segment(data, position)
        if lead != 0xFF or marker in _WITHOUT_LENGTH:  # Padding, which decoders pass over.
            position = data.find(b"\xff", position + 1)
            if position < 0:
                raise truncated("JPEG")
            continue
        if marker == _START_OF_SCAN:
            break
        if marker in _FRAMES:
            frame = frame or position
        elif marker == _EXIF and not orientation and data.startswith(b"Exif\0", position + 4):
            orientation = raster.exif_orientation(data, position + 10, position + 2 + length)
        elif marker == _EXIF and data.startswith(_XMP, position + 4):
            xmp = data[position : position + 2 + length]
        elif marker == _ADOBE and data.startswith(b"Adobe", position + 4):
            stored_as_rgb = data.startswith(b"\0", position + 15)
        position += 2 + length
    if not frame:
        raise damaged("JPEG", "it has no frame header")
    return frame, position, orientation or raster.xmp_orientation(xmp), stored_as_rgb


def decode(data: bytes, header: Header, window: Window, reduce: int) -> Raster:
    if header.is_cut:
        return _decode_cut(data, header, reduce)
    if not header.plain_jpeg and (deep := _decode_if_deep(data, header)):
        return deep
    step = 8 if reduce >= 8 else 4 if reduce >= 4 else 2 if reduce >= 2 else 1
    if step > 1:
        left, top, right, bottom = window
        window = left // step, top // step, -(-right // step), -(-bottom // step)
    return _decoder()(data, header, window, step)


def salvage(data: bytes, header: Header) -> Raster:
    """Pillow and imagecodecs go on past damage, and leave grey what is missing."""
    # A progressive file may be cut within the tables or the header of a later scan.
    last = max(data.rfind(b"\xff\xc4"), data.rfind(b"\xff\xda"))
    if last + 2 + max(2, int.from_bytes(data[last + 2 : last + 4])) > len(data):
        data = data[:last]
    data += _END
    return _decode_if_deep(data, header) or _decode_with_pillow(data, header, (0, 0, 0, 0), 1)


def _decode_cut(data: bytes, header: Header, reduce: int) -> Raster:
    """The whole of a file with no end marker, if that is all that it has lost."""
    frame, scan = _walk_segments(data)[:2]
    # Other codings, and the other decoders, make up what is missing in silence.
    can_tell = data[frame + 1] in _HUFFMAN_FRAMES and header.dtype == UINT8
    finished = _finished_coefficients(data, scan, data[frame + 1] == _PROGRESSIVE_FRAME)
    if can_tell and _decoder() is not _decode_with_pillow and finished >= 64 * header.channels:
        whole = 0, 0, header.width, header.height
        with contextlib.suppress(Damaged):
            return decode(data + _END, header._replace(is_cut=False), whole, reduce)
    raise truncated("JPEG")


def _finished_coefficients(data: bytes, scan: int, is_progressive: bool) -> int:
    """How many of each channel's 64, in all, the scans from `scan` on give down to the last bit."""
    finished = 0
    while 0 <= scan < len(data) - 4:
        end = scan + 2 + _segment(data, scan)[2]
        first, last, bits = data[end - 3 : end].rjust(3, b"\1") if is_progressive else (0, 63, 0)
        finished += data[scan + 4] * (last - first + 1) * (bits & 15 == 0)
        scan = data.find(b"\xff\xda", end)
    return finished


def _decode_if_deep(data: bytes, header: Header) -> Raster | None:
    """A 12-bit or lossless file."""
    frame = _walk_segments(data)[0]
    if data[frame + 4] == 8 and data[frame + 1] != _LOSSLESS_FRAME:
        return None
    with raster.verdict_on("JPEG"):
        import imagecodecs

        samples = imagecodecs.jpeg8_decode(data).reshape(header[1:4])
    peak, is_cmyk = 2 ** data[frame + 4] - 1, header.channels == 4
    samples = peak - samples if is_cmyk else samples
    return Raster(samples, raster.levels(peak, header.dtype), is_cmyk)


@raster.verdict_on("JPEG")
def _decode_with_pillow(data: bytes, header: Header, window: Window, step: int) -> Raster:
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(io.BytesIO(data))
    if image.size != (header.width, header.height):
        raise damaged("JPEG", "its headers disagree about its size")
    while step > min(image.size):
        step //= 2
    image.draft(None, (header.width // step, header.height // step))
    return pillow.to_raster(image)._replace(step=step)


@cache
def _decoder() -> Decoder:
    """libjpeg-turbo itself where it can be reached and agrees with Pillow, else Pillow."""
    from gpuaug.codecs.jpeg import libjpeg

    for api in libjpeg.candidate_apis():
        plain = partial(libjpeg.decode, api)
        if _agrees_with_pillow(plain):
            hook = libjpeg.hook_for(api)
            if hook is not None and _agrees_with_pillow(hooked := partial(plain, hook=hook)):
                return partial(_decode_hooked_or_plain, hooked, plain)
            return plain
    return _decode_with_pillow


def _decode_hooked_or_plain(
    hooked: Decoder, plain: Decoder, data: bytes, header: Header, window: Window, step: int
) -> Raster:
    if len(data) >= _SMALLEST_HOOKED_BYTES:
        try:
            return hooked(data, header, window, step)
        except BadSample:
            pass  # The library alone tells damage from a harmless oddity, and says what it is.
    return plain(data, header, window, step)


def _agrees_with_pillow(decoder: Decoder) -> bool:
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (64, 48), bytes(range(256)) * 36).save(file, "JPEG")
    data, window = file.getvalue(), (21, 9, 30, 20)
    header = read_header(data)
    expected = _decode_with_pillow(data, header, window, 2).samples[9:20, 21:30]
    try:
        found = decoder(data, header, window, 2)
    except BadSample:
        return False
    left = found.left // 2
    return np.array_equal(found.samples[:, 21 - left : 30 - left], expected)
