"""A loader's way to its files."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from gpuaug.storage.settings import Cache, as_cache
from gpuaug.storage.sources import read_bytes
from gpuaug.storage.types import Opened, Reading, Source

if TYPE_CHECKING:
    import torch


class Counters(NamedTuple):
    files_read: int = 0
    bytes_read: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    retries: int = 0
    cached_bytes: int = 0


def open_now(source: Source, reading: Reading) -> Opened:
    from gpuaug.storage.opened import EncodedImage

    if isinstance(source, str):
        return EncodedImage(source, read_bytes(source), reading)
    return EncodedImage(f"<{len(source)} encoded bytes>", source, reading)


class Request:
    def __init__(self, source: Source, reading: Reading) -> None:
        self.source = source
        self.reading = reading

    def open(self) -> Opened:
        return open_now(self.source, self.reading)

    def cancel(self) -> None:
        pass


class Store:
    wanted_ahead = 0

    def __init__(
        self, cache: Cache | str | None = None, device: torch.device | None = None
    ) -> None:
        self.cache = as_cache(cache)

    def request(self, source: Source, reading: Reading) -> Request:
        return Request(source, reading)

    def counters(self) -> Counters:
        return Counters()

    def rest(self) -> None:
        pass

    def close(self) -> None:
        pass
