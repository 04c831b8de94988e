"""The caches in RAM and on the device. A full cache keeps what it has, and evicts nothing."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from gpuaug._errors import BadSample
from gpuaug.codecs.raster import is_within_limits
from gpuaug.codecs.types import Encoded, Header, Opened, Patch, Reading, Source, Window
from gpuaug.storage.cache.compact import CompactImage
from gpuaug.storage.cache.demand import Demand
from gpuaug.storage.cache.settings import Cache, bytes_in, is_on, uses_disk
from gpuaug.storage.cache.shrinking import decode_at, stored_size
from gpuaug.storage.cache.tiers import DEVICE_DTYPES, HOST, Account, Tier
from gpuaug.storage.opened import EncodedImage
from gpuaug.storage.ranged import fingerprint

Key = tuple[Source, Reading]

# An entry's Python objects, which outweigh the pixels of a thumbnail.
ENTRY_OVERHEAD = 1024


class CachedImage:
    """Decoded pixels, charged to an account for as long as anyone holds them."""

    __slots__ = ("__weakref__", "_patch", "account", "channels", "dtype", "header", "name", "size")

    encoded: bytes | None = None
    is_decoded = True

    def __init__(self, image: Opened, patch: Patch, account: Account, size: int) -> None:
        self.account, self.size, self._patch = account, size, patch
        self.name, self.header = image.name, image.header
        self.channels, self.dtype = image.channels, image.dtype

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        return self._patch

    def __del__(self) -> None:
        self.account.freed.append(self.size)


class CachedCompact:
    """A compact image, charged likewise."""

    __slots__ = ("_image", "account", "size")

    def __init__(self, image: CompactImage, account: Account, size: int) -> None:
        self._image, self.account, self.size = image, account, size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._image, name)

    def __del__(self) -> None:
        self.account.freed.append(self.size)


# Loaders share pixels only when they have read the same bytes, so none is served stale ones.
_in_any_loader: weakref.WeakValueDictionary[Hashable, CachedImage] = weakref.WeakValueDictionary()


def key_of(source: Source, reading: Reading) -> Key:
    return (source if isinstance(source, str) else hashlib.sha256(source).digest()), reading


def keeps_pixels(cache: Cache) -> bool:
    return is_on(cache.ram) or is_on(cache.device) or bool(cache.max_side or cache.quality)


class PixelCache:
    """One loader's images in memory. `entries` may be read from any thread with no lock."""

    def __init__(self, cache: Cache, device: torch.device | None) -> None:
        self.entries: dict[Key, Opened] = {}
        self.max_side, self.quality = cache.max_side, cache.quality
        self.demand = Demand()
        self._closed = False
        ram, card = bytes_in(cache.ram), bytes_in(cache.device)
        on_card = is_on(cache.device) and device is not None and device.type == "cuda"
        self._card = Tier(device, card) if on_card and device is not None else None
        if not on_card and card is not None:
            ram = max(card, ram or 0)
        is_asked_for = is_on(cache.ram) or is_on(cache.device)
        is_implied = cache.ram is None and (cache.max_side or not uses_disk(cache))
        self._host = Tier(HOST, 0 if cache.quality and not (is_asked_for or is_implied) else ram)
        self._overflows_to_host = is_on(cache.ram) or not on_card

    @property
    def size(self) -> int:
        return self._host.used + (self._card.used if self._card else 0)

    def _tiers(self, dtype: np.dtype) -> list[Tier]:
        """Where decoded pixels may lie. With a quality, RAM is for compact images alone."""
        host = [] if self.quality else [self._host]
        if self._card is None or dtype not in DEVICE_DTYPES:
            return host
        return [self._card, *host] if self._overflows_to_host else [self._card]

    def has_room(self, size: int, dtype: np.dtype) -> bool:
        return any(tier.has_room(size + ENTRY_OVERHEAD) for tier in self._tiers(dtype))

    def borrow(self, key: Key, identity: Hashable, dtype: np.dtype) -> Patch | None:
        """The pixels that another loader decoded from the same bytes, if there are any."""
        for tier in self._tiers(dtype):
            entry = _in_any_loader.get((identity, tier.device))
            if entry is not None:
                if key not in self.entries and tier.reserve(entry.size, is_shared=True):
                    self._keep(key, entry, tier)
                return entry.patch()
        return None

    def admit(self, key: Key, identity: Hashable, image: Opened, patch: Patch) -> Patch:
        """Keep the pixels if they fit, and return them as they are kept."""
        pixels = np.asarray(patch.pixels)
        size = pixels.nbytes + ENTRY_OVERHEAD
        if key[1].mode == "labels" and pixels.dtype.kind != "f":
            patch = patch._replace(id_range=(int(pixels.min()), int(pixels.max())))
        for tier in self._tiers(pixels.dtype):
            if self._closed or key in self.entries or not tier.reserve(size):
                continue
            try:
                kept = patch._replace(pixels=tier.place(pixels))
            except (MemoryError, RuntimeError) as error:
                tier.give_up(size)
                if isinstance(error, RuntimeError) and "out of memory" not in str(error):
                    raise
                continue
            entry = CachedImage(image, kept, tier.account, size)
            if self._keep(key, entry, tier):
                _in_any_loader[identity, tier.device] = entry
            return kept
        return patch

    def admit_compact(self, key: Key, image: CompactImage) -> Opened:
        """Keep it decoded on the card, or else as it is in RAM, and return what is to be used."""
        dtype = _likely_dtype(image, key[1])
        if self._card is not None:
            # Otherwise a batch would depend on which of its files the card had room for.
            image.encoded, image.is_full_scale = None, True
            if self.has_room(_decoded_bytes(image, dtype, self.max_side), dtype):
                self.admit(key, object(), image, image.patch())
        size, host = len(image.data) + ENTRY_OVERHEAD, self._host
        is_wanted = self._overflows_to_host or dtype not in DEVICE_DTYPES
        if is_wanted and not self._closed and key not in self.entries and host.reserve(size):
            self._keep(key, CachedCompact(image, host.account, size), host)
        return self.entries.get(key, image)

    def _keep(self, key: Key, entry: CachedImage | CachedCompact, tier: Tier) -> bool:
        with tier.account.lock:
            # Two threads may have decoded the same file at once.
            is_second = key in self.entries
            self.entries.setdefault(key, entry)
            if is_second:
                tier.used -= entry.size
        if self._closed:
            self.entries.clear()
        return not is_second

    def close(self) -> None:
        self._closed = True
        self.entries.clear()
        for tier in filter(None, (self._card, self._host)):
            tier.close()


class Candidate(EncodedImage):
    """A file on its first way through a cache. Its pixels are the same, admitted or not."""

    def __init__(self, cache: PixelCache, key: Key, name: str, data: Encoded) -> None:
        super().__init__(name, data, key[1])
        self.encoded = None  # A backend that decoded it by itself would pass the cache by.
        self._cache, self._key, self._bytes = cache, key, data
        self._whole: Patch | None = None

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        if self._whole is not None:
            return self._whole
        cache, key = self._cache, self._key
        size, dtype = stored_size(self.header, cache.max_side), _likely_dtype(self, key[1])
        needed = _decoded_bytes(self, dtype, cache.max_side)
        has_room = cache.has_room(needed, dtype) and is_within_limits(self.header)
        identity = key, size, fingerprint(self._bytes, needed * has_room)
        whole = cache.borrow(key, identity, dtype)
        if whole is None:
            if not has_room and size == (self.header.height, self.header.width):
                cache.demand.add(key[1], needed + ENTRY_OVERHEAD, is_kept=False)
                return super().patch(window)
            whole = decode_at(super().patch, self.header, size, key[1].mode == "labels")
            whole = cache.admit(key, identity, self, whole)
        cache.demand.add(key[1], whole.pixels.nbytes + ENTRY_OVERHEAD, key in cache.entries)
        self._whole = whole
        return whole


class CompactCandidate:
    """A file on its way into the compact cache. It is read from its entry, admitted or not.

    The entry is made at the first need of it, on a thread that renders: a batch's files are all
    opened on one thread.
    """

    is_decoded = False

    def __init__(
        self,
        cache: PixelCache,
        key: Key,
        image: Opened,
        header: Header,
        make: Callable[[], CompactImage],
    ) -> None:
        self.name, self.header = image.name, header
        self.channels, self.dtype = image.channels, image.dtype
        self._cache, self._key, self._make = cache, key, make
        self._made: Opened | None = None
        self.shrunk_to = stored_size(header, cache.max_side)

    def _entry(self) -> Opened:
        if self._made is None:
            self._made = self._cache.admit_compact(self._key, self._make())
        return self._made

    @property
    def encoded(self) -> bytes | None:
        try:
            return self._entry().encoded
        except BadSample:
            return None  # `patch` reports it, where its row alone fails.

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        return self._entry().patch(window, reduce)


def _likely_dtype(image: Opened, reading: Reading) -> np.dtype:
    """Labels show their type only once decoded, and nearly always fit a byte."""
    return np.dtype(np.uint8) if reading.mode == "labels" else image.dtype


def _decoded_bytes(image: Opened, dtype: np.dtype, max_side: int | None) -> int:
    height, width = stored_size(image.header, max_side)
    return height * width * image.channels * dtype.itemsize
