"""Members of tars whose places are known, read a block of neighbours at a time."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Collection
from typing import NamedTuple

from gpuaug._errors import StorageFailure
from gpuaug.storage.failures import check_size, cut_short
from gpuaug.storage.sources import Folder, Located, NoRanges, Status, local
from gpuaug.storage.sources.reading import _volume

BLOCK_BYTES = 4 << 20
WINDOW_BYTES = 256 << 20
"""What the blocks that a shuffle has in use at once should come to."""

_REMOTE_TRUST_SECONDS = 10.0
# Blocks are read for as long as about an eighth of each is then used.
_CREDIT_FOR_HIT, _CREDIT_FOR_MISS = 8.0, 0.25


class Shard(NamedTuple):
    """One version of a tar. It `is_whole` if its server sends no parts of files."""

    name: str
    version: Status
    is_whole: bool = False

    def read_range(self, start: int, count: int) -> bytes:
        volume, name = _volume(self.name)
        count = min(count, self.version.size - start)
        if count <= 0:
            return b""
        if self.is_whole:
            data = volume.read(name)[0][start : start + count]
        else:
            data = volume.read_range(name, start, count)
        if len(data) != count:
            raise cut_short(len(data), count)
        return data


def open_shard(name: str, count: int) -> tuple[Shard, bytes]:
    """The shard as it is now, and its first `count` bytes, or all of it if it `is_whole`."""
    volume, path = _volume(name)
    shard = Shard(name, volume.status(path))
    _trusted_until[shard] = time.monotonic() + _REMOTE_TRUST_SECONDS
    try:
        if shard.version.size or volume is local:
            return shard, shard.read_range(0, count)
    except NoRanges:
        pass
    return shard._replace(is_whole=True), volume.read(path)[0]


class Block(NamedTuple):
    """A part of a shard, in which `members` files are to be read."""

    shard: Shard
    start: int
    size: int
    members: int


class BlockMember(NamedTuple):
    """A `Volume` that holds one file."""

    block: Block
    offset: int
    size: int

    def read(self, name: str, is_stamped: bool = False) -> tuple[bytes, str]:
        check_size(self.size)
        return _cache.read(self) if self.size else b"", self.block.shard.version.stamp

    def read_range(self, name: str, start: int, count: int) -> bytes:
        if self.block.shard.is_whole:
            raise NoRanges("the server cannot send a part of a file. Download the shard first.")
        return _read_unchanged(self.block.shard, self.offset + start, min(count, self.size - start))

    def status(self, name: str) -> Status:
        return Status(self.size, self.block.shard.version.stamp)

    def folder(self, name: str) -> Folder:
        raise NotADirectoryError


class _Held:
    def __init__(self) -> None:
        self.data, self.lock, self.served = b"", threading.Lock(), set[int]()


class _BlockCache:
    """Holds a block until each of its members has been read, or until it is the oldest of too many.

    An order that jumps about would read a block for every member. So reading a block costs credit,
    which using it earns back, and with no credit a member is read alone.
    """

    def __init__(self) -> None:
        self.held: dict[Block, _Held] = {}
        self._lock, self._spent = threading.Lock(), 0.0

    def read(self, member: BlockMember) -> bytes:
        block, offset, size = member
        with self._lock:
            held = self.held.get(block)
            earned = _CREDIT_FOR_HIT if held else _CREDIT_FOR_MISS
            self._spent = max(0.0, self._spent - earned * block.size / block.members)
            held = held or self._admit(block)
        if held is None:
            return _read_unchanged(block.shard, offset, size)
        with held.lock:
            held.data = held.data or _read_unchanged(block.shard, block.start, block.size)
            held.served.add(offset)
            if len(held.served) == block.members:
                self.held.pop(block, None)
        return held.data[offset - block.start : offset - block.start + size]

    def _admit(self, block: Block) -> _Held | None:
        # Twice the window, since threads do not keep quite to the order.
        room = 2 * max(WINDOW_BYTES, 2 * block.size * block.shard.is_whole)
        if not block.shard.is_whole:
            if block.members == 1 or self._spent + block.size > room:
                return None
            self._spent += block.size
        room -= block.size
        for other in reversed(list(self.held)):
            if (room := room - other.size) < 0:
                self.held.pop(other, None)
        held = self.held[block] = _Held()
        return held


def _read_unchanged(shard: Shard, start: int, count: int) -> bytes:
    volume, name = _volume(shard.name)
    try:
        if volume is not local and time.monotonic() < _trusted_until.get(shard, 0.0):
            return shard.read_range(start, count)
        if volume.status(name) == shard.version:
            _trusted_until[shard] = time.monotonic() + _REMOTE_TRUST_SECONDS
            return shard.read_range(start, count)
    except FileNotFoundError:
        pass
    raise StorageFailure(
        "its shard has changed or gone since the dataset was made. Make the dataset again."
    )


def located(name: str, member: BlockMember) -> str:
    """A name that any layer can read and cache by, as it does any member of an archive."""
    source = Located(f"{member.block.shard.name}/{name}")
    source.place = member
    return source


def keep_for(owner: object, shards: Collection[Shard]) -> None:
    """What a pass that ended early has left of `shards` is freed with the last of their owners."""
    _owned[id(owner)] = shards
    weakref.finalize(owner, _forget, id(owner))


def _forget(owner: int) -> None:
    """It takes no lock, since the garbage collector may call it under any."""
    unused = set(_owned.pop(owner)).difference(*list(_owned.values()))
    for block in list(_cache.held):
        if block.shard in unused:
            _cache.held.pop(block, None)


_owned: dict[int, Collection[Shard]] = {}
_cache = _BlockCache()
_trusted_until: dict[Shard, float] = {}
if hasattr(os, "register_at_fork"):  # A child has none of the threads that may hold its locks.
    os.register_at_fork(after_in_child=lambda: _BlockCache.__init__(_cache))
