"""An image file whose header is known, and whose pixels are decoded when they are asked for."""

from __future__ import annotations

import threading
import weakref

import numpy as np

from gpuaug import codecs
from gpuaug._errors import BadSample, warn_once
from gpuaug.codecs.formats import WINDOWED_FORMATS, doubt
from gpuaug.codecs.limits import limits
from gpuaug.codecs.types import Encoded, Header, Opened, Patch, Reading, Window

_MOST_PIXELS_KEPT = 2**22


class EncodedImage:
    """A file, read and decoded as far as each call of `patch` needs."""

    __slots__ = ("_data", "_reading", "channels", "dtype", "encoded", "header", "name")
    is_decoded = False

    def __init__(self, name: str, data: Encoded, reading: Reading) -> None:
        self.name = name
        # A backend's own decoder would not say which files have lost pixels.
        self.encoded = data if isinstance(data, bytes) and not limits.lenient else None
        self._data = data
        self._reading = reading
        try:
            if isinstance(data, bytes):
                self.header: Header = codecs.read_header(data, reading.channel_axis)
            else:
                with data.in_use(for_pixels=False):
                    self.header = codecs.read_header(data, reading.channel_axis)
            channels, dtype = codecs.pixel_format(self.header, reading)
        except BadSample as error:
            error.source = name
            raise
        self.channels: int = channels
        self.dtype: np.dtype = dtype
        if self.header.doubt and (said := doubt(self.header, reading)):
            warn_once(f"{name}: {said}", key=f"doubt about {self.header.format}")

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        data = self._data
        try:
            if isinstance(data, bytes):
                return codecs.decode(data, self.header, self._reading, window, reduce, self.name)
            with data.in_use(for_pixels=True):
                return codecs.decode(data, self.header, self._reading, window, reduce, self.name)
        except BadSample as error:
            error.source = self.name
            raise


class DecodedOnce:
    """A file that several readers need. The first decodes `window`, which covers all they ask."""

    encoded: bytes | None = None

    def __init__(self, opened: Opened, window: Window | None = None, reduce: int = 1) -> None:
        self.name, self.header = opened.name, opened.header
        self.channels, self.dtype = opened.channels, opened.dtype
        self._opened, self._wanted, self._lock = opened, (window, reduce), threading.Lock()
        self._patch: Patch | None = None
        self.is_decoded = False

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        with self._lock:
            if self._patch is None:
                self._patch, self.is_decoded = self._opened.patch(*self._wanted), True
            return self._patch


class TiledImage(DecodedOnce):
    """It is decoded whole only if several tiles need it. Their pixels are the same either way."""

    is_shared = False

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        return super().patch() if self.is_shared else self._opened.patch(window)


_kept: weakref.WeakValueDictionary[int, Opened] = weakref.WeakValueDictionary()


def kept_whole(opened: Opened) -> Opened:
    """`opened`, for those who will ask for pixels again, unless it is better read by windows."""
    # By identity, so that each view of a sample finds what another has decoded.
    return _kept.setdefault(id(opened), DecodedOnce(opened)) if is_worth_keeping(opened) else opened


def is_worth_keeping(opened: Opened) -> bool:
    header = opened.header
    is_huge = header.format in WINDOWED_FORMATS and header.height * header.width > _MOST_PIXELS_KEPT
    return not (opened.is_decoded or is_huge)
