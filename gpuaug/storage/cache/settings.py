"""The loader's `cache` argument."""

from __future__ import annotations

import numbers
import os
import re
from dataclasses import dataclass

from gpuaug._redaction import redact

Budget = int | float | str | bool | None

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Cache:
    """Which caches a loader uses, and how much each may hold.

    A budget is a size such as `"8GB"` or `"512MiB"`, a number of bytes, or `True` for the default.

    Args:
        dir: The folder of the disk cache. Giving it turns that cache on.
        disk: The budget for local copies of the files.
        ram: The budget for decoded pixels in host memory.
        device: The budget for decoded pixels on the loader's device. With `ram` too, the card
            fills first.
        max_side: Shrinks decoded images so that neither side is longer. Masks, boxes and points
            stay right. Without `ram` or `device`, it turns the RAM cache on.
        quality: From 1 to 100. The RAM and disk caches then hold photographs as JPEG of that
            quality, and all else exactly, compressed. Alone, it turns the RAM cache on.
    """

    dir: str | os.PathLike[str] | None = None
    disk: Budget = None
    ram: Budget = None
    device: Budget = None
    max_side: int | None = None
    quality: int | None = None

    def __post_init__(self) -> None:
        if self.dir is not None:
            _check_folder(self.dir)
        for name in ("disk", "ram", "device"):
            if is_on(budget := getattr(self, name)) and budget is not True:
                parse_size(budget, f"Cache({name}=...)")
        side, quality = self.max_side, self.quality
        if side is not None and not (_is_whole(side) and side >= 1):
            raise ValueError(f"Cache(max_side={side!r}) must be a whole number of pixels above 0.")
        if quality is not None and not (_is_whole(quality) and 1 <= quality <= 100):
            raise ValueError(f"Cache(quality={quality!r}) must be a whole number from 1 to 100.")


def _is_whole(number: object) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)


def _check_folder(folder: object) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"Cache(dir={folder!r}) must be the path of a folder.")
    if not os.fspath(folder) or "://" in os.fspath(folder):
        raise ValueError(redact(f"Cache(dir={folder!r}) must be a folder on a local disk."))


def is_on(budget: Budget) -> bool:
    return budget is not None and budget is not False


def uses_disk(cache: Cache) -> bool:
    return is_on(cache.disk) or (cache.dir is not None and cache.disk is None)


def bytes_in(budget: Budget) -> int | None:
    """The budget in bytes, or None where it asks for the default."""
    return None if isinstance(budget, bool | None) else parse_size(budget, "A cache's budget")


def parse_size(size: object, what: str) -> int:
    """Bytes in a size such as "8GB" (powers of 1000) or "8GiB" (powers of 1024)."""
    count = -1.0
    if isinstance(size, numbers.Real):
        count = float(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = float(number) * (1024 if binary else 1000) ** power
    # 0.5 was probably meant as a share of the memory, or as gigabytes.
    if not 0 <= count < 2**63 or (count < 1000 and not count.is_integer()):
        raise ValueError(f"{what} takes a size such as '8GB' or a number of bytes, not {size!r}.")
    return round(count)


def format_size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} bytes"


def as_cache(cache: Cache | str | None) -> Cache | None:
    """Check a loader's `cache` argument and spell it out, touching nothing."""
    if cache is None or cache is False:
        return None
    if isinstance(cache, Cache):
        return cache
    named = {"ram": Cache(ram=True), "device": Cache(device=True), "disk": Cache(disk=True)}
    if isinstance(cache, str) and cache in named:
        return named[cache]
    raise (ValueError if isinstance(cache, str) else TypeError)(
        f"cache={redact(repr(cache))} must be None, 'ram', 'device', 'disk' or a gpuaug.Cache. "
        "For a folder or a size, pass Cache(dir=...) or Cache(ram='8GB')."
    )
