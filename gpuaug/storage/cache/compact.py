"""The entries of `Cache(quality=...)`: photographs as JPEG, and all else exact under zstd.

On disk they are version 2 of the format in docs/storage.md, and must stay readable. The key's text
goes on with a zero byte and `variant`. The data is a 4-byte length, that much JSON, and the pixels:

- `source` has the file's `dtype` and `_KEPT_FIELDS`. A photograph's format is "JPEG".
- `stored` is a `Layout`: the (height, width, channels) and NumPy type before orientation, the
  file's pixels to each stored one along x and y, each strip's rows, and where its bytes end.

A strip is a zstd frame. Pixels of one byte are in it row by row. Wider ones are split into a plane
for each of their bytes, and every byte of the joined planes is less the one before it, modulo 256.
"""

from __future__ import annotations

import itertools
import json
import math
import struct
from typing import NamedTuple

import numpy as np

from gpuaug import codecs
from gpuaug.codecs.limits import limits
from gpuaug.codecs.types import Encoded, Header, Patch, Reading, Window
from gpuaug.storage.cache.shrinking import decode_at, stored_size
from gpuaug.storage.opened import EncodedImage

LONGEST_JPEG_SIDE = 65_500
# Small enough that a crop decodes little else, and large enough to compress well.
_STRIP_BYTES = 1 << 18
_LENGTH = struct.Struct("<I")
_KEPT_FIELDS = (
    "format", "height", "width", "channels", "orientation", "plain_jpeg", "one_bit", "has_palette"
)  # fmt: skip


class Layout(NamedTuple):
    """The stored pixels. They are zstd strips that `ends` delimits, or with none a JPEG."""

    shape: tuple[int, ...]
    dtype: str
    steps: tuple[float, float]
    strip_rows: int = 0
    ends: tuple[int, ...] = ()


class CompactImage:
    """Its header keeps the source's size and orientation, whatever size is stored.

    With `is_full_scale` it gives just the pixels that the device cache would hold.
    """

    __slots__ = (
        "_jpeg", "_layout", "channels", "data", "dtype", "encoded", "header", "is_full_scale",
        "name",
    )  # fmt: skip
    is_decoded = False

    def __init__(
        self, name: str, header: Header, reading: Reading, layout: Layout, data: bytes
    ) -> None:
        self.name, self.header, self._layout, self.data = name, header, layout, data
        self.channels, self.dtype = codecs.pixel_format(header, reading)
        self._jpeg = None if layout.ends else EncodedImage(name, data, reading)
        self.encoded = self._jpeg.encoded if self._jpeg else None
        self.is_full_scale = False

    @property
    def shrunk_to(self) -> tuple[int, ...]:
        return self._layout.shape[:2]

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        x, y = steps = self._layout.steps
        if self.is_full_scale:
            window, reduce = window if steps == (1, 1) else None, 1
        if steps == (1, 1):
            return self._stored(window, reduce)
        if window is not None:
            left, top, right, bottom = window
            window = int(left / x), int(top / y), math.ceil(right / x), math.ceil(bottom / y)
        part = self._stored(window, max(1, int(reduce / max(steps))))
        return Patch(part.pixels, part.left * x, part.top * y, part.step_x * x, part.step_y * y)

    def _stored(self, window: Window | None, reduce: int) -> Patch:
        if self._jpeg is not None:
            return self._jpeg.patch(window, reduce)
        (height, width, channels), dtype, _, rows, ends = self._layout
        top, bottom = (0, height) if window is None else window[1::2]
        first = min(max(top, 0), height - 1) // rows
        top, bottom = first * rows, min(height, max(first + 1, -(-bottom // rows)) * rows)
        pixels = np.empty((bottom - top, width, channels), dtype)
        for number, row in enumerate(range(0, len(pixels), rows), first):
            strip = memoryview(self.data)[ends[number - 1] if number else 0 : ends[number]]
            _decompress(strip, pixels[row : row + rows])
        return Patch(pixels, 0, top)

    def to_bytes(self) -> bytes:
        source = {name: getattr(self.header, name) for name in _KEPT_FIELDS}
        source["dtype"] = self.header.dtype.str
        described = {"source": source, "stored": self._layout._asdict()}
        text = json.dumps(described, default=np.generic.item).encode()
        return _LENGTH.pack(len(text)) + text + self.data

    @classmethod
    def from_bytes(cls, name: str, reading: Reading, raw: bytes) -> CompactImage:
        start = _LENGTH.size + _LENGTH.unpack_from(raw)[0]
        described = json.loads(raw[_LENGTH.size : start])
        source, stored = described["source"], described["stored"]
        header = Header(**source | {"dtype": np.dtype(source["dtype"])})
        layout = Layout(**stored | {key: tuple(stored[key]) for key in ("shape", "steps", "ends")})
        return cls(name, header, reading, layout, raw[start:])


def variant(reading: Reading, quality: int, max_side: int | None) -> str:
    """All but the source that decides an entry's pixels, for its key on disk."""
    how = reading[:4] if reading.part is None else reading  # Released keys have no `part`.
    # What a lenient run salvaged must not reach a strict one.
    return json.dumps([*how, quality, max_side, limits.lenient], default=np.generic.item)


def _is_photograph(image: EncodedImage, reading: Reading, max_side: int | None) -> bool:
    # One channel read "unchanged" is how label maps are often loaded.
    is_picture = reading.mode in ("RGB", "L") or (reading.mode, image.channels) == ("unchanged", 3)
    is_small = max(stored_size(image.header, max_side)) <= LONGEST_JPEG_SIDE
    return is_picture and is_small and image.dtype == np.uint8 and not image.header.one_bit


def compact_header(image: EncodedImage, reading: Reading, max_side: int | None) -> Header:
    """The header that `compress` will give, which a plan needs before any pixel is decoded."""
    if _is_photograph(image, reading, max_side):
        return image.header._replace(format="JPEG", plain_jpeg=True)
    return image.header


def compress(
    image: EncodedImage, file: Encoded, reading: Reading, quality: int, max_side: int | None
) -> CompactImage:
    """The entry for `image`, which was opened from `file`."""
    import imagecodecs

    size = stored_size(image.header, max_side)
    whole = decode_at(image.patch, image.header, size, reading.mode == "labels")
    pixels = np.ascontiguousarray(whole.pixels)
    as_jpeg = layout = Layout(pixels.shape, pixels.dtype.str, (whole.step_x, whole.step_y))
    if _is_photograph(image, reading, max_side):
        data = bytes(imagecodecs.jpeg8_encode(pixels, quality, subsampling="444"))
    else:
        rows = max(1, _STRIP_BYTES // pixels[0].nbytes)
        strips = [_compressed(pixels[top : top + rows]) for top in range(0, len(pixels), rows)]
        ends = tuple(itertools.accumulate(map(len, strips)))
        data, layout = b"".join(strips), layout._replace(strip_rows=rows, ends=ends)
    if image.header.plain_jpeg and layout.steps == (1, 1) and len(file) <= len(data):
        data, layout = bytes(file), as_jpeg  # Coding it again would lose detail and save nothing.
    return CompactImage(image.name, compact_header(image, reading, max_side), reading, layout, data)


def _bytes_by_pixel(strip: np.ndarray) -> np.ndarray:
    return strip.reshape(-1, strip.shape[2]).view(np.uint8)


def _compressed(strip: np.ndarray) -> bytes:
    """Wide pixels become planes of differences, which repeat where smooth values do not."""
    import imagecodecs

    values = _bytes_by_pixel(strip)
    if values.shape[1] > 1:
        values = imagecodecs.delta_encode(values.T.ravel())
    return bytes(imagecodecs.zstd_encode(values))


def _decompress(data: memoryview, strip: np.ndarray) -> None:
    import imagecodecs

    values = _bytes_by_pixel(strip)
    if values.shape[1] == 1:
        imagecodecs.zstd_decode(data, out=values.reshape(-1).data)
        return
    differences = np.frombuffer(imagecodecs.zstd_decode(data), np.uint8)
    planes = imagecodecs.delta_decode(differences).reshape(values.shape[::-1])
    for byte, plane in enumerate(planes):  # Faster than one copy with a short inner loop.
        values[:, byte] = plane
