"""JPEG files: the header, and the choice of a decoder."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs import pillow
from gpuaug.codecs.raster import UINT8, UINT16, Raster, damaged, exif_orientation, truncated
from gpuaug.codecs.types import Header, Window

Decoder = Callable[[bytes, Header, Window, int], Raster]

SIGNATURES = (b"\xff\xd8\xff",)

_START_OF_SCAN, _EXIF, _ADOBE = 0xDA, 0xE1, 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_LOSSLESS_FRAME = 0xC3
_WITHOUT_LENGTH = frozenset([0x00, 0x01, 0xFF, *range(0xD0, 0xDA)])
# Under this size, building the tables of our Huffman decoder takes longer than they save.
_SMALLEST_HOOKED_BYTES = 5000
_segment = struct.Struct(">BBH").unpack_from
_frame = struct.Struct(">BHHB").unpack_from


def read_header(data: bytes) -> Header:
    try:
        frame, scan, orientation, stored_as_rgb = _walk_segments(data)
        bits, height, width, channels = _frame(data, frame + 4)
        coded_data = scan + 2 + _segment(data, scan)[2]
    except struct.error:
        raise truncated("JPEG") from None
    # Coded data never holds this marker, and a thumbnail's own lies before the scan. With it,
    # neither Huffman decoder reads on to the end of the file, where they would differ.
    if data.rfind(b"\xff\xd9", coded_data) < 0:
        raise truncated("JPEG")
    if channels not in (1, 3, 4) or not 2 <= bits <= 16:
        raise damaged("JPEG", f"it claims {channels} channels of {bits} bits")
    plain = bits == 8 and data[frame + 1] in _HUFFMAN_FRAMES and channels != 4
    if channels == 3 and (stored_as_rgb or data[frame + 10 : frame + 17 : 3] == b"RGB"):
        plain = False
    return Header(
        "JPEG", height, width, channels, UINT16 if bits > 8 else UINT8, orientation, plain
    )


def _walk_segments(data: bytes) -> tuple[int, int, int, bool]:
    """Where the frame and the first scan start, the orientation, and Adobe's word for RGB."""
    position, frame, orientation, stored_as_rgb = 2, 0, 0, False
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
            orientation = exif_orientation(data, position + 10, position + 2 + length)
        elif marker == _ADOBE and data.startswith(b"Adobe", position + 4):
            stored_as_rgb = data.startswith(b"\0", position + 15)
        position += 2 + length
    if not frame:
        raise damaged("JPEG", "it has no frame header")
    return frame, position, orientation or 1, stored_as_rgb


def decode(data: bytes, header: Header, window: Window, reduce: int) -> Raster:
    if not header.plain_jpeg:
        frame = _walk_segments(data)[0]
        if data[frame + 4] != 8 or data[frame + 1] == _LOSSLESS_FRAME:
            return _decode_deep(data, header, bits=data[frame + 4])
    step = 8 if reduce >= 8 else 4 if reduce >= 4 else 2 if reduce >= 2 else 1
    if step > 1:
        left, top, right, bottom = window
        window = left // step, top // step, -(-right // step), -(-bottom // step)
    return _decoder()(data, header, window, step)


def _decode_deep(data: bytes, header: Header, bits: int) -> Raster:
    """A 12-bit or lossless file, scaled to the range of its dtype."""
    import imagecodecs

    samples = imagecodecs.jpeg8_decode(data).reshape(header.height, header.width, header.channels)
    stored, full = 2**bits - 1, np.iinfo(header.dtype).max
    if stored != full:
        samples = ((samples * np.uint32(full) + stored // 2) // stored).astype(header.dtype)
    return Raster(~samples, cmyk=True) if header.channels == 4 else Raster(samples)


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
    from gpuaug.codecs import libjpeg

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
