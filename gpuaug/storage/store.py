"""A loader's way to its files: through the caches, and ahead of need where storage is slow."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuaug._errors import GpuaugWarning, StorageFailure
from gpuaug._redaction import name_of as name_of
from gpuaug.codecs.types import Encoded, Opened, Reading, Source
from gpuaug.storage.cache import compact
from gpuaug.storage.cache.demand import Demand
from gpuaug.storage.cache.disk import COMPACT, DiskCache
from gpuaug.storage.cache.pixels import (
    Candidate,
    CompactCandidate,
    Key,
    PixelCache,
    keeps_pixels,
    key_of,
)
from gpuaug.storage.cache.settings import Cache, as_cache, bytes_in, format_size, uses_disk
from gpuaug.storage.opened import EncodedImage, TiledImage, is_worth_keeping
from gpuaug.storage.ranged import Usage, read_or_open
from gpuaug.storage.read_ahead import ReadAhead, Ticket
from gpuaug.storage.sources.archives import distrust_archives
from gpuaug.storage.sources.reading import read_stamped

# After this many hits in a row, the latency of storage no longer matters.
_HITS_THAT_HIDE_STORAGE = 256
# Threads work on both sides of the step from one image's tiles to the next's.
_TILED_SAMPLES_KEPT = 2


class Counters(NamedTuple):
    """Totals since the store was made.

    `files_read` and `bytes_read` count reads of the sources themselves. With any cache on, each
    file is a hit if some cache had it, and a miss otherwise. `cached_bytes` is the memory that
    this store's entries in RAM and on the device take now.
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


class _CompactName(str):
    """A source, which takes the `variant` of its entry on disk through the queue of reads."""

    source: str
    variant: str


class _Uncompacted(bytes):
    """What is read for a `_CompactName` that has no entry yet: the file, with its `stamp`."""

    stamp: str


class _Reader:
    """Reads through the disk cache, and counts. I/O threads hold this rather than the store."""

    def __init__(self, cache: Cache | None) -> None:
        cache = cache or Cache()
        has_disk, budget = uses_disk(cache), bytes_in(cache.disk)
        self.disk = DiskCache(cache.dir, budget) if has_disk else None
        self.compact = DiskCache(cache.dir, budget, COMPACT) if has_disk and cache.quality else None
        self.has_cache = has_disk or keeps_pixels(cache)
        self.closed = threading.Event()
        self.files = self.size = self.disk_hits = self.retries = 0
        self.usage = Usage()

    def read(self, source: str) -> Encoded:
        # It would open a connection that nobody is left to close.
        if self.closed.is_set():
            raise StorageFailure("the loader was closed before this was read.", name_of(source))
        if self.disk is None:
            data = read_or_open(source, self._pause, self.usage)[0]
        else:
            if isinstance(source, _CompactName):
                data, is_hit = self._read_compact(source.source, source.variant)
            else:
                data, is_hit = self.disk.read(source, self._pause, self.usage)
            if is_hit:
                self.disk_hits += 1
                return data
        size = len(data) if isinstance(data, bytes) else 0  # The others count for themselves.
        self.files += 1
        self.size += size
        return data

    def _read_compact(self, source: str, variant: str) -> tuple[bytes, bool]:
        assert self.disk is not None
        assert self.compact is not None
        if entry := self.compact.find(source, self._pause, variant):
            return entry[0], True
        copy = self.disk.find(source, self._pause)
        data, stamp = copy or read_stamped(source, self._pause)
        file = _Uncompacted(data)
        file.stamp = stamp
        return file, copy is not None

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
        if pixels.quality:
            return self._open_compact(pixels, key, pixels.quality)
        return Candidate(pixels, key, name_of(source), self._bytes())

    def _open_compact(self, pixels: PixelCache, key: Key, quality: int) -> CompactCandidate:
        source, reading, disk = self.source, self.reading, self.store._reader.compact
        name, data, stamp = name_of(source), self._bytes(), None
        if isinstance(data, _Uncompacted):
            stamp, data = data.stamp, bytes(data)
        elif disk is not None and isinstance(source, str):
            entry = compact.CompactImage.from_bytes(name, reading, bytes(data))
            return CompactCandidate(pixels, key, entry, entry.header, lambda: entry)
        image = EncodedImage(name, data, reading)

        def make() -> compact.CompactImage:
            made = compact.compress(image, data, reading, quality, pixels.max_side)
            if disk is not None and stamp is not None:
                variant = compact.variant(reading, quality, pixels.max_side)
                disk.keep(str(source), stamp, made.to_bytes(), variant)
            return made

        header = compact.compact_header(image, reading, pixels.max_side)
        return CompactCandidate(pixels, key, image, header, make)

    def _bytes(self) -> Encoded:
        if not isinstance(self.source, str):
            return self.source
        store, ticket = self.store, self.ticket
        if ticket is not None:
            data = store._ahead.take(ticket)
        elif store._reader.disk is None:
            return store._ahead.read(self.source)
        else:
            data = store._ahead.read(store._name_to_read(self.source, self.reading))
        if (disk := store._reader.disk) is not None:
            store._disk_demand.add(self.reading, len(data), not disk.is_full)
        return data

    def cancel(self) -> None:
        """Free whatever was read, and read no more. It is safe at any time, on any thread."""
        ticket, self.ticket = self.ticket, None
        if ticket is not None and self.store._process == os.getpid():
            self.store._ahead.drop(ticket)


class TiledReading(Reading):
    """Equal to the plain reading. It says that the other tiles of `sample` read the file too."""

    sample = -1

    @classmethod
    def of(cls, reading: Reading, sample: int) -> TiledReading:
        tiled = cls(*reading)
        tiled.sample = sample
        return tiled


class _TiledRequest(Request):
    """One request for all the tiles of a file."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.store, request.source, request.reading, request.ticket)
        self._lock = threading.Lock()
        self._image: TiledImage | None = None

    def open(self) -> Opened:
        with self._lock:
            if self._image is not None:
                self._image.is_shared = True
                return self._image
            try:
                opened = super().open()
            finally:
                self.cancel()  # A ticket is good for one read.
            self._image = TiledImage(opened) if is_worth_keeping(opened) else None
            return self._image or opened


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
        self._disk_demand, self._has_warned = Demand(), False
        self._tiled: dict[int, dict[Key, Request]] = {}
        self._tiled_lock = threading.Lock()
        self._process = os.getpid()
        self._release = weakref.finalize(
            self, _release, self._process, self._reader, self._ahead, self._pixels
        )
        self._release.atexit = False
        distrust_archives()

    def request(self, source: Source, reading: Reading) -> Request:
        """Announce a file, in the order of need. This never waits for storage."""
        if not isinstance(reading, TiledReading):
            return self._request(source, reading)
        with self._tiled_lock:
            kept = self._tiled
            files = kept[reading.sample] = kept.pop(reading.sample, {})
            if len(kept) > _TILED_SAMPLES_KEPT:
                del kept[next(iter(kept))]
            if (source, reading) not in files:
                files[source, reading] = _TiledRequest(self._request(source, reading))
            return files[source, reading]

    def _request(self, source: Source, reading: Reading) -> Request:
        if self._latency.is_slow and isinstance(source, str):
            is_cached = self._pixels is not None and (source, reading) in self._pixels.entries
            if not is_cached and self._release.alive:
                ticket = self._ahead.submit(self._name_to_read(source, reading))
                return Request(self, source, reading, ticket)
        return Request(self, source, reading)

    def _name_to_read(self, source: str, reading: Reading) -> str:
        if self._reader.compact is None or self._pixels is None or not self._pixels.quality:
            return source
        name = _CompactName(source)
        name.source = source  # It may be `Located`, which a copy is not.
        name.variant = compact.variant(reading, self._pixels.quality, self._pixels.max_side)
        return name

    @property
    def is_outgrown(self) -> bool:
        """Whether a plain cache has turned a file away, and the user has yet to be told."""
        is_unmet = self._pixels is not None and self._pixels.demand.is_unmet
        return (is_unmet or self._disk_demand.is_unmet) and not self._has_warned

    def warn_outgrown(self, samples: Sequence[Sequence[Reading]], count: int | None) -> None:
        """Give the size of `count` samples like these, each a list of its files' readings."""
        self._has_warned, pixels = True, self._pixels
        remedy = "Pass Cache(quality=95) to keep photographs as JPEG, and masks and depth exactly"
        if pixels is not None and pixels.demand.is_unmet:
            where, demand = f"the cache, which is full at {format_size(pixels.size)}", pixels.demand
            form, remedy = "Decoded", f"{remedy}, in RAM at a fraction of that size"
        else:
            where, demand, form = "the disk cache", self._disk_demand, "As files"
            remedy += " (after `gpuaug cache clear`; JPEGs shrink only with max_side too)"
        size = demand.per_sample(samples)
        if count is None:
            taken = f"each sample takes about {format_size(size)}"
        else:
            taken = f"its {count:,} sample(s) take about {format_size(size * count)}"
        warnings.warn(
            f"The dataset does not fit {where}. {form}, {taken}, so the rest is read again in "
            f"every pass. {remedy}. Or raise the budget.",
            GpuaugWarning,
            stacklevel=5,
        )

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
        self._tiled = {}
        if self._process == os.getpid():
            self._ahead.rest()

    def close(self) -> None:
        """Rest, and let go of the cached pixels. It is safe twice, and never waits long."""
        self._tiled = {}
        self._release()


def _release(process: int, reader: _Reader, ahead: ReadAhead, pixels: PixelCache | None) -> None:
    # A forked worker inherits the locks as they stood, but not the threads that would open them.
    if process != os.getpid():
        return
    reader.closed.set()
    ahead.close()
    if pixels is not None:
        pixels.close()
