"""Remembers headers, so that asking for `.shape` does not read each file in every epoch."""

from __future__ import annotations

from gpuaug import codecs
from gpuaug._errors import BadSample
from gpuaug.codecs.types import Header, Opened, Patch, Reading, Source, Window
from gpuaug.storage.opened import EncodedImage
from gpuaug.storage.ranged import changed, read_or_open
from gpuaug.storage.sources.reading import read_stamp
from gpuaug.storage.store import name_of, open_now

# About 40 MB. Once full it keeps what it has, which under shuffling beats evicting.
_MOST_FILES = 100_000

_known: dict[tuple[str, Reading], tuple[str, Header]] = {}


def open_for_header(source: Source, reading: Reading) -> Opened:
    """As `open_now`, but a known and unchanged file is read only if its pixels are asked for."""
    if not isinstance(source, str):
        return open_now(source, reading)
    known = _known.get((source, reading))
    if known is not None and known[0] == read_stamp(source):
        return _Unread(source, reading, known[1])
    data, stamp = read_or_open(source, is_stamped=True)
    opened = EncodedImage(name_of(source), data, reading)
    if stamp and (known is not None or len(_known) < _MOST_FILES):
        _known[source, reading] = stamp, opened.header
    return opened


class _Unread:
    encoded: bytes | None = None
    is_decoded = False

    def __init__(self, source: str, reading: Reading, header: Header) -> None:
        self._source, self._reading = source, reading
        self.name, self.header = name_of(source), header
        try:
            self.channels, self.dtype = codecs.pixel_format(header, reading)
        except BadSample as error:
            error.source = self.name
            raise

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        opened = open_now(self._source, self._reading)
        if opened.header != self.header:
            raise changed(self.name)
        return opened.patch(window, reduce)
