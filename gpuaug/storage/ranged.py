"""Large TIFF and .npy files, which stay in storage until it is known what part is needed."""

from __future__ import annotations

import contextlib
import io
import re
import time
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from gpuaug._errors import BadSample, Misuse, StorageFailure
from gpuaug.codecs.formats import WINDOWED_SIGNATURES
from gpuaug.codecs.limits import limits
from gpuaug.codecs.types import Encoded, Span
from gpuaug.storage.failures import Pause, check_size, cut_short, persist
from gpuaug.storage.sources import Place, Status, Volume, local
from gpuaug.storage.sources.archives import Archive
from gpuaug.storage.sources.reading import _at, read_bytes

LARGE_BYTES = 4 << 20
_BATCH_BYTES = 8 << 20
_MOST_BYTES_UNASKED = 64 << 20
# The widest gap that is cheaper to read than to skip, and the unit in which headers are read.
_LOCAL_GAP, _LOCAL_BLOCK = 16 << 10, 512
_REMOTE_GAP, _REMOTE_BLOCK = 256 << 10, 64 << 10
_MOST_IDLE_QUESTIONS = 64
_WINDOWED_NAME = re.compile(r"\.(?:tiff?|btf|tf8|npy)(?:\?|$)", re.IGNORECASE)


@dataclass(slots=True)
class Usage:
    """What a loader has learnt of its large files. Threads share it with no lock."""

    bytes_read: int = 0
    share: float = 0.0
    """A running mean of how much of a file is needed."""
    idle_questions: int = 0
    """How many remote files in a row were asked for their size to no purpose."""


def changed(name: str | None = None) -> BadSample:
    return BadSample("the file changed while it was in use. Load it again.", name)


def bytes_held(data: Encoded) -> int:
    return len(data) if isinstance(data, bytes) else len(getattr(data, "whole", b""))


def fingerprint(data: Encoded, decoded_bytes: int) -> Hashable:
    """Equal for the same bytes. A file is read for it only if that many bytes are to be kept."""
    if isinstance(data, bytes) or len(data) <= min(3 * decoded_bytes, limits.max_file_bytes):
        return len(data), zlib.crc32(bytes(data))
    return object()


def is_worth_copying(data: Encoded, usage: Usage) -> bool:
    """A disk cache reads its copy whole each time, which would dwarf a crop of a huge file."""
    is_cheap = len(data) <= _MOST_BYTES_UNASKED or usage.share > 0.5
    return is_cheap and len(data) <= limits.max_file_bytes


def read_or_open(
    source: str, pause: Pause = time.sleep, usage: Usage | None = None, is_stamped: bool = False
) -> tuple[Encoded, str]:
    """As `read_stamped`, but a large file that can be read in parts is only opened."""

    def attempt(place: Place, name: str) -> tuple[bytes, str] | _Extent:
        if place is not local:
            return _locate(place, name, usage or Usage()) or place.read(name, is_stamped)
        try:
            return local.read(name, is_stamped, LARGE_BYTES, WINDOWED_SIGNATURES)
        except local.LeftUnread as left:
            return _Extent(local, name, left.status, 0, left.status.size)

    found = persist(lambda name: _at(attempt, name), source, pause)
    if not isinstance(found, _Extent):
        if usage and usage.idle_questions and len(found[0]) > LARGE_BYTES:
            usage.idle_questions = 0
        return found
    file = RangedFile(source, found, pause, usage or Usage())
    # Where most of each file is needed, the threads that read ahead should be the ones to wait.
    if usage and usage.share > 0.5 and len(file) <= min(_MOST_BYTES_UNASKED, limits.max_file_bytes):
        bytes(file)
    return file, found.version.stamp


@dataclass(slots=True)
class _Extent:
    """Where a file's bytes lie: in all of `name`, or in a part of that archive."""

    volume: Volume
    name: str
    version: Status
    start: int
    size: int
    head: bytes = b""


def _locate(place: Any, name: str, usage: Usage) -> _Extent | None:
    """Looking into a file costs a request here, so only those with a likely name get one."""
    if not _WINDOWED_NAME.search(name):
        return None
    if not isinstance(place, Archive):
        if usage.idle_questions >= _MOST_IDLE_QUESTIONS:
            return None
        usage.idle_questions += 1
    if (status := place.status(name)).size <= LARGE_BYTES:
        return None
    usage.idle_questions = 0
    if not isinstance(place, Archive):
        extent = _Extent(place, name, status, 0, status.size)
    elif stored := place.locate(name):
        extent = _Extent(*stored[:2], place.version, stored[2], status.size)
    else:
        return None
    count = _LOCAL_BLOCK if extent.volume is local else _REMOTE_BLOCK
    with contextlib.suppress(Misuse):  # The server sends only whole files.
        extent.head = extent.volume.read_range(extent.name, extent.start, count)
    is_windowed = len(extent.head) == count and extent.head.startswith(WINDOWED_SIGNATURES)
    return extent if is_windowed else None


class RangedFile:
    """One version of a file. It holds no descriptor and no mapping, so nothing needs closing."""

    def __init__(self, source: str, extent: _Extent, pause: Pause, usage: Usage) -> None:
        self._source, self._extent, self._pause, self._usage = source, extent, pause, usage
        self._gap = _LOCAL_GAP if extent.volume is local else _REMOTE_GAP
        self._block_size = _LOCAL_BLOCK if extent.volume is local else _REMOTE_BLOCK
        self._blocks = {0: extent.head} if extent.head else {}
        self._failure: BadSample | None = None
        self._needed = 0
        self.whole = b""
        usage.bytes_read += len(extent.head)

    def __len__(self) -> int:
        return self._extent.size

    def __bytes__(self) -> bytes:
        self._needed = len(self)
        if not self.whole:
            whole = read_bytes(self._source, self._pause)
            self._usage.bytes_read += len(whole)
            persist(self._check_version, self._source, self._pause)
            self.whole = whole
        return self.whole

    def stream(self) -> IO[bytes]:
        return io.BytesIO(self.whole) if self.whole else io.BufferedReader(_Stream(self), 1)

    def parts(self, spans: Sequence[Span]) -> Iterator[bytes]:
        for batch in self._batches(spans):
            joined = [(group[0][0], group[-1][1]) for group in batch]
            self._needed += sum(end - start for start, end in joined)
            for group, found in zip(batch, self._read(joined), strict=True):
                first = group[0][0]
                yield from (found[start - first : end - first] for start, end in group)

    def _batches(self, spans: Sequence[Span]) -> Iterator[list[list[Span]]]:
        """Groups of spans that are worth one read, as many at a time as memory should hold."""
        batch: list[list[Span]] = []
        size = last = 0
        for start, end in spans:
            if batch and 0 <= start - last <= self._gap:
                batch[-1].append((start, end))
                size += end - last
            else:
                batch.append([(start, end)])
                size += end - start
            last = end
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def described(self, start: int, end: int) -> bytes:
        """A part of the file's description, which is kept since it is parsed more than once."""
        unit, blocks = self._block_size, self._blocks
        starts = range(start - start % unit, end, unit)
        if missing := [at for at in starts if at not in blocks]:
            (found,) = self._read([(first := missing[0], min(missing[-1] + unit, len(self)))])
            blocks.update({at: found[at - first : at - first + unit] for at in missing})
        return b"".join(blocks[at] for at in starts)[start % unit :][: end - start]

    def _read(self, spans: list[Span]) -> list[bytes]:
        if self.whole:
            return [self.whole[start:end] for start, end in spans]
        try:
            return persist(lambda _: self._attempt(spans), self._source, self._pause)
        except BadSample as error:
            self._failure = error
            raise

    def _attempt(self, spans: list[Span]) -> list[bytes]:
        volume, name = self._extent.volume, self._extent.name
        ranges = [(self._extent.start + start, end - start) for start, end in spans]
        check_size(wanted := sum(count for _, count in ranges))
        if volume is local:
            found = local.read_ranges(name, ranges)
        else:
            found = [volume.read_range(name, *each) for each in ranges]
        self._usage.bytes_read += (received := sum(map(len, found)))
        if received != wanted:
            self._check_version(name)
            raise cut_short(received, wanted)
        return found

    def _check_version(self, _: str) -> None:
        if self._extent.volume.status(self._extent.name) != self._extent.version:
            raise changed()

    @contextlib.contextmanager
    def in_use(self, for_pixels: bool) -> Iterator[None]:
        self._needed, self._failure = 0, None
        try:
            yield
        except Exception:
            self._blame_storage(True)
            raise
        self._blame_storage(for_pixels)
        if for_pixels:
            self._usage.share += (min(1, self._needed / len(self)) - self._usage.share) / 4

    def _blame_storage(self, checks_version: bool) -> None:
        """A parser takes a failed read for damage, or even passes over it."""
        is_storage = isinstance(self._failure, StorageFailure)
        if checks_version and not is_storage and not self.whole:
            persist(self._check_version, self._source, self._pause)
        try:
            if self._failure is not None:
                raise self._failure
        finally:
            self._failure = None  # Its traceback holds this file.


class _Stream(io.RawIOBase):
    def __init__(self, file: RangedFile) -> None:
        self._file: RangedFile | None = file
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, len(self._file or ()))[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + len(buffer), len(self._file or ()))
        if self._file is None or not 0 <= self._at < end:
            return 0
        count = end - self._at
        buffer[:count], self._at = self._file.described(self._at, end), end
        return count

    def close(self) -> None:
        self._file = None
        super().close()
