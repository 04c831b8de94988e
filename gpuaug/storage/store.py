"""A loader's way to its files: through the caches, and ahead of need where storage is slow."""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuaug._errors import StorageFailure
from gpuaug._redaction import name_of as name_of
from gpuaug.codecs.types import Encoded, Opened, Reading, Source
from gpuaug.storage.cache.disk import DiskCache
from gpuaug.storage.cache.pixels import Candidate, PixelCache, keeps_pixels, key_of
from gpuaug.storage.cache.settings import Cache, as_cache, bytes_in, is_on
from gpuaug.storage.opened import EncodedImage
from gpuaug.storage.ranged import Usage, read_or_open
from gpuaug.storage.read_ahead import ReadAhead, Ticket
from gpuaug.storage.sources.archives import distrust_archives

# After this many hits in a row, the latency of storage no longer matters.
_HITS_THAT_HIDE_STORAGE = 256


class Counters(NamedTuple):
    """Totals since the store was made.

    `files_read` and `bytes_read` count reads of the sources themselves. With any cache on, each
    file is a hit if some cache had it, and a miss otherwise. `cached_bytes` is the memory that
    this store's decoded pixels take now.
    """

    files_read: int = 0
    bytes_read: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    retries: int = 0
    cached_bytes: int = 0


def open_now(source: Source, reading: Reading) -> Opened:
    """Open a source on this thread, with no cache."""
    data = read_or_open(source)[0] if isinstance(source, str) else source
    return EncodedImage(name_of(source), data, reading)


class _Reader:
    """Reads through the disk cache, and counts. I/O threads hold this rather than the store."""

    def __init__(self, cache: Cache | None) -> None:
        cache = cache or Cache()
        has_disk = is_on(cache.disk) or (cache.dir is not None and cache.disk is None)
        self._disk = DiskCache(cache.dir, bytes_in(cache.disk)) if has_disk else None
        self.has_cache = has_disk or keeps_pixels(cache)
        self.closed = threading.Event()
        self.files = self.size = self.disk_hits = self.retries = 0
        self.usage = Usage()

    def read(self, source: str) -> Encoded:
        # It would open a connection that nobody is left to close.
        if self.closed.is_set():
            raise StorageFailure("the loader was closed before this was read.", name_of(source))
        if self._disk is None:
            data = read_or_open(source, self._pause, self.usage)[0]
        else:
            data, is_hit = self._disk.read(source, self._pause, self.usage)
            if is_hit:
                self.disk_hits += 1
                return data
        size = len(data) if isinstance(data, bytes) else 0  # The others count for themselves.
        self.files += 1
        self.size += size
        return data

    def _pause(self, seconds: float) -> bool:
        self.retries += 1
        return self.closed.wait(seconds)


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """A file that will be needed soon."""

    store: Store
    source: Source
    reading: Reading
    ticket: Ticket | None = None

    def open(self) -> Opened:
        """Wait for the file, or read it here if no thread has begun to."""
        store, source = self.store, self.source
        pixels = store._pixels
        if pixels is None:
            return EncodedImage(name_of(source), self._bytes(), self.reading)
        key = key_of(source, self.reading)
        entry = pixels.entries.get(key)
        if entry is not None:
            store._pixel_hits += 1
            if self.ticket is not None:
                self.cancel()
            return entry
        store._hits_at_last_miss = store._pixel_hits
        if not isinstance(source, str):
            store._encoded_misses += 1
        return Candidate(pixels, key, name_of(source), self._bytes())

    def _bytes(self) -> Encoded:
        if not isinstance(self.source, str):
            return self.source
        ticket, ahead = self.ticket, self.store._ahead
        return ahead.read(self.source) if ticket is None else ahead.take(ticket)

    def cancel(self) -> None:
        """Free whatever was read, and read no more. It is safe at any time, on any thread."""
        ticket, self.ticket = self.ticket, None
        if ticket is not None and self.store._process == os.getpid():
            self.store._ahead.drop(ticket)


class Store:
    """One loader's reads and caches. `device` is where a device cache keeps its pixels."""

    def __init__(
        self, cache: Cache | str | None = None, device: torch.device | None = None
    ) -> None:
        cache = as_cache(cache)
        self._reader = _Reader(cache)
        self._ahead = ReadAhead(self._reader.read)
        self._latency = self._ahead.latency
        self._pixels = PixelCache(cache, device) if cache and keeps_pixels(cache) else None
        self._pixel_hits = self._hits_at_last_miss = self._encoded_misses = 0
        self._process = os.getpid()
        self._release = weakref.finalize(
            self, _release, self._process, self._reader, self._ahead, self._pixels
        )
        self._release.atexit = False
        distrust_archives()

    def request(self, source: Source, reading: Reading) -> Request:
        """Announce a file, in the order of need. This never waits for storage."""
        if self._latency.is_slow and isinstance(source, str):
            is_cached = self._pixels is not None and (source, reading) in self._pixels.entries
            if not is_cached and self._release.alive:
                return Request(self, source, reading, self._ahead.submit(source))
        return Request(self, source, reading)

    @property
    def reads_ahead(self) -> bool:
        """Whether a request gains anything by being made before its file is needed."""
        return self._latency.is_slow

    @property
    def wanted_ahead(self) -> int:
        """How many files to keep requested to hide the present latency: 0 where it is low."""
        latency = self._latency
        is_hidden = self._pixel_hits - self._hits_at_last_miss > _HITS_THAT_HIDE_STORAGE
        # Beyond those in flight, as many again are read and waiting, to ride out a slow one.
        return 2 * latency.depth if latency.is_known and latency.is_slow and not is_hidden else 0

    def counters(self) -> Counters:
        reader = self._reader
        return Counters(
            files_read=reader.files,
            bytes_read=reader.size + reader.usage.bytes_read,
            cache_hits=self._pixel_hits + reader.disk_hits,
            cache_misses=reader.files + self._encoded_misses if reader.has_cache else 0,
            retries=reader.retries,
            cached_bytes=self._pixels.size if self._pixels else 0,
        )

    def rest(self) -> None:
        """End the I/O threads and idle connections, and keep the caches."""
        if self._process == os.getpid():
            self._ahead.rest()

    def close(self) -> None:
        """Rest, and let go of the cached pixels. It is safe twice, and never waits long."""
        self._release()


def _release(process: int, reader: _Reader, ahead: ReadAhead, pixels: PixelCache | None) -> None:
    # A forked worker inherits the locks as they stood, but not the threads that would open them.
    if process != os.getpid():
        return
    reader.closed.set()
    ahead.close()
    if pixels is not None:
        pixels.close()
