"""The caches of decoded pixels. A full cache keeps what it has, and nothing is ever evicted."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Hashable

import numpy as np
import torch

from gpuaug.codecs.raster import is_within_limits
from gpuaug.codecs.types import Encoded, Header, Opened, Patch, Reading, Source, Window
from gpuaug.storage.cache.settings import Cache, bytes_in, is_on
from gpuaug.storage.cache.tiers import DEVICE_DTYPES, HOST, Account, Tier
from gpuaug.storage.opened import EncodedImage
from gpuaug.storage.ranged import fingerprint

Key = tuple[Source, Reading]

# An entry's Python objects, which outweigh the pixels of a thumbnail.
ENTRY_OVERHEAD = 1024
# A reduced-scale decode filters poorly, so the antialiased resize is left at least this factor.
_LEFT_TO_RESIZE = 1.5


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


# Loaders share pixels only when they have read the same bytes, so none is served stale ones.
_in_any_loader: weakref.WeakValueDictionary[Hashable, CachedImage] = weakref.WeakValueDictionary()


def key_of(source: Source, reading: Reading) -> Key:
    return (source if isinstance(source, str) else hashlib.sha256(source).digest()), reading


def keeps_pixels(cache: Cache) -> bool:
    return is_on(cache.ram) or is_on(cache.device) or cache.max_side is not None


class PixelCache:
    """One loader's decoded images. `entries` may be read from any thread with no lock."""

    def __init__(self, cache: Cache, device: torch.device | None) -> None:
        self.entries: dict[Key, CachedImage] = {}
        self.max_side = cache.max_side
        self._closed = False
        ram, card = bytes_in(cache.ram), bytes_in(cache.device)
        on_card = is_on(cache.device) and device is not None and device.type == "cuda"
        self._card = Tier(device, card) if on_card and device is not None else None
        if not on_card and card is not None:
            ram = max(card, ram or 0)
        self._host = Tier(HOST, ram)
        self._overflows_to_host = is_on(cache.ram) or not on_card

    @property
    def size(self) -> int:
        return self._host.used + (self._card.used if self._card else 0)

    def _tiers(self, dtype: np.dtype) -> list[Tier]:
        if self._card is None or dtype not in DEVICE_DTYPES:
            return [self._host]
        return [self._card, self._host] if self._overflows_to_host else [self._card]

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

    def _keep(self, key: Key, entry: CachedImage, tier: Tier) -> bool:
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
        size = _stored_size(self.header, cache.max_side)
        is_labels = key[1].mode == "labels"
        # Labels show their type only once decoded, and nearly always fit a byte.
        dtype = np.dtype(np.uint8) if is_labels else self.dtype
        has_room = cache.has_room(size[0] * size[1] * self.channels * dtype.itemsize, dtype)
        has_room = has_room and is_within_limits(self.header)
        needed = size[0] * size[1] * self.channels * self.dtype.itemsize
        identity = key, size, fingerprint(self._bytes, needed * has_room)
        whole = cache.borrow(key, identity, dtype)
        if whole is None:
            if not has_room and size == (self.header.height, self.header.width):
                return super().patch(window)
            whole = cache.admit(key, identity, self, self._decode_at(size, is_labels))
        self._whole = whole
        return whole

    def _decode_at(self, size: tuple[int, int], is_labels: bool) -> Patch:
        header = self.header
        if size == (header.height, header.width):
            return super().patch()
        factor = max(header.height, header.width) / max(size) / _LEFT_TO_RESIZE
        reduce = 1 if is_labels else next((r for r in (8, 4, 2) if r <= factor), 1)
        whole = super().patch(None, reduce)
        pixels = np.asarray(whole.pixels)
        return whole._replace(
            pixels=_nearest(pixels, size) if is_labels else _antialiased(pixels, size),
            step_x=whole.step_x * pixels.shape[1] / size[1],
            step_y=whole.step_y * pixels.shape[0] / size[0],
        )


def _stored_size(header: Header, max_side: int | None) -> tuple[int, int]:
    height, width = header.height, header.width
    if max_side is None or max(height, width) <= max_side:
        return height, width
    scale = max_side / max(height, width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def _nearest(labels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(labels.shape, size, strict=False)
    )
    return labels.take(rows, axis=0).take(columns, axis=1)


def _antialiased(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    working = np.uint8 if pixels.dtype == np.uint8 else np.result_type(pixels.dtype, np.float32)
    batch = torch.from_numpy(np.require(pixels, working, ["C", "W"]))[None].permute(0, 3, 1, 2)
    small = torch.nn.functional.interpolate(batch, size, mode="bilinear", antialias=True)
    result = small[0].permute(1, 2, 0).numpy()
    if pixels.dtype.kind != "f" and result.dtype.kind == "f":
        result = np.rint(result)
    return np.array(result, pixels.dtype, order="C")
