"""Local copies of slow files (version 1), or compact entries made from them (version 2).

Both formats are laid out in docs/storage.md, and must stay readable.

Readers take no lock: an entry appears by a rename, and carries its own checksum. Writers take
turns, so the budget holds across processes and a kill leaves at most one partial file.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import shutil
import struct
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gpuaug._errors import BadSample, warn_once
from gpuaug._machine import home
from gpuaug.codecs.types import Encoded
from gpuaug.storage.cache.settings import format_size
from gpuaug.storage.failures import Pause
from gpuaug.storage.ranged import Usage, is_worth_copying, read_or_open
from gpuaug.storage.sources import local
from gpuaug.storage.sources import reading as sources

try:
    import fcntl
except ImportError:  # Windows, where processes may overrun the budget between them.
    fcntl = None  # type: ignore[assignment]

COPIES, COMPACT = VERSIONS = 1, 2
# The magic, the key, a CRC-32 of all that follows the header, and the lengths of stamp and data.
_HEADER = struct.Struct("<8s32sIIQ")
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.entry")
_LEDGER, _PARTIAL = "usage", "incoming.part"
_LEDGER_DIGITS = 20
_LEDGER_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
# Long enough for another process to count a million entries.
_LOCK_SECONDS = 30.0


class DiskCache:
    """One loader's view of a cache folder. Nothing is touched before the first read."""

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        budget: int | None = None,
        version: int = COPIES,
    ) -> None:
        folder = Path(home() if folder is None else folder).expanduser().absolute()
        roots = {number: folder / f"gpuaug-files-v{number}" for number in VERSIONS}
        self.root = roots.pop(version)
        self._other_ledgers = [root / _LEDGER for root in roots.values()]
        self._version, self._magic = version, b"GPUAUG\0" + bytes([version])
        self._budget = budget
        self._writing = threading.Lock()
        self._has_counted = False
        self._is_broken = False
        self._too_large = 1 << 63
        self._checked_urls: set[bytes] = set()
        self.not_kept = 0
        self.is_full = False

    def read(
        self, source: str, pause: Pause = time.sleep, usage: Usage | None = None
    ) -> tuple[Encoded, bool]:
        """The file's bytes, and whether they came from the cache.

        With a loader's `usage`, a large file may be left where it is, to be read by windows.
        """
        if (entry := self.find(source, pause)) is not None:
            return entry[0], True
        data, stamp = read_or_open(source, pause, usage, is_stamped=True)
        if not isinstance(data, bytes) and usage is not None:
            fits = len(data) < min(self._too_large, self._budget or 1 << 63)
            self.is_full |= not fits
            if not (fits and is_worth_copying(data, usage)):
                return data, False
        self.keep(source, stamp, bytes(data))
        return data, False

    def find(self, source: str, pause: Pause, variant: str = "") -> tuple[bytes, str] | None:
        """An entry's data and stamp, unless it is missing, damaged or stale."""
        entry = self._load(key := _key(source, variant))
        if entry is None or key in self._checked_urls:
            return entry
        if not entry[1] or entry[1] != sources.read_stamp(source, pause):
            return None
        self._trust(source, key)
        return entry

    def keep(self, source: str, stamp: str, data: bytes, variant: str = "") -> None:
        if self._save(key := _key(source, variant), stamp, data):
            self._trust(source, key)
        else:
            self.not_kept += 1

    def _trust(self, source: str, key: bytes) -> None:
        # A round trip for each file in each epoch would undo most of the gain.
        if sources.is_remote(source):
            self._checked_urls.add(key)

    def _path(self, key: bytes) -> str:
        name = key.hex()
        return f"{self.root}/{name[:2]}/{name}.entry"

    def _load(self, key: bytes) -> tuple[bytes, str] | None:
        """The data and its stamp, or None for an entry that is missing or damaged."""
        try:
            raw, _ = local.read(self._path(key))
            magic, own_key, crc, stamp_size, size = _HEADER.unpack_from(raw)
        except (OSError, BadSample, struct.error):
            return None
        body = memoryview(raw)[_HEADER.size :]
        expected = self._magic, key, len(body), zlib.crc32(body)
        if (magic, own_key, stamp_size + size, crc) != expected:
            return None
        return bytes(body[stamp_size:]), bytes(body[:stamp_size]).decode(errors="replace")

    def _save(self, key: bytes, stamp: str, data: bytes) -> bool:
        mark = stamp.encode(errors="replace")
        crc = zlib.crc32(data, zlib.crc32(mark))
        head = _HEADER.pack(self._magic, key, crc, len(mark), len(data))
        path = self._path(key)
        if self._is_broken or (len(data) >= self._too_large and not os.path.exists(path)):
            return False
        try:
            with self._turn_to_write() as ledger:
                if not self._reserve(ledger, path, len(head) + len(mark) + len(data)):
                    self._too_large, self.is_full = min(self._too_large, len(data)), True
                    return False
                self._write(path, head + mark, data)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                return False  # It passes, or else the next read reports it.
            self._is_broken = True
            warn_once(
                f"The disk cache in {self.root.parent} takes no more files ({error}). The rest "
                "are read from their source. Free some space, or choose another folder with "
                "Cache(dir=...).",
                key=f"disk cache {self.root}",
            )
            return False
        return True

    @contextlib.contextmanager
    def _turn_to_write(self) -> Iterator[IO[bytes]]:
        """The ledger, with every other writer shut out."""
        with self._writing:
            if self._is_broken:
                raise OSError("an earlier write failed")
            try:
                descriptor = os.open(self.root / _LEDGER, _LEDGER_FLAGS, 0o666)
            except FileNotFoundError:
                self.root.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self.root / _LEDGER, _LEDGER_FLAGS, 0o666)
            with open(descriptor, "r+b", buffering=0) as ledger:
                is_locked = fcntl is not None and _lock(ledger)
                try:
                    yield ledger
                finally:
                    # Closing is not enough: a process forked meanwhile shares the descriptor.
                    if is_locked:
                        fcntl.flock(ledger, fcntl.LOCK_UN)

    def _reserve(self, ledger: IO[bytes], path: str, size: int) -> bool:
        """Enter a new or replaced entry in the ledger, if it fits the budget."""
        growth = size - _size_of(path)
        recorded = ledger.read(_LEDGER_DIGITS)
        is_sound = len(recorded) == _LEDGER_DIGITS and recorded.isdigit()
        used = int(recorded) if is_sound else self.usage()[1]
        # The versions share the budget, though not a lock, so each may overrun it by an entry.
        others = sum(map(_recorded_in, self._other_ledgers))
        # Kills, and entries deleted by hand, leave the ledger too high.
        if is_sound and not self._has_counted and not self._fits(used + others, growth):
            self._has_counted = True
            used = self.usage()[1]
        fits = growth <= 0 or self._fits(used + others, growth)
        ledger.seek(0)
        ledger.write(b"%0*d" % (_LEDGER_DIGITS, max(0, used + growth if fits else used)))
        if others and not fits and self._version == COMPACT:
            warn_once(
                f"The disk cache in {self.root.parent} is full, and {format_size(others)} of it "
                "is plain copies of files. Raise Cache(disk=...), or run `gpuaug cache clear`."
            )
        return fits

    def _fits(self, used: int, growth: int) -> bool:
        return used + growth <= self.budget(used)

    def budget(self, used: int) -> int:
        """The given budget, or half of the space that would be free without the cache."""
        if self._budget is None:
            nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
            self._budget = (shutil.disk_usage(nearest).free + used) // 2
        return self._budget

    def _write(self, path: str, head: bytes, data: bytes) -> None:
        partial = self.root / _PARTIAL
        try:
            with _create(partial) as file:
                file.write(head + data)
            try:
                os.replace(partial, path)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.replace(partial, path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise

    def _entries(self) -> Iterator[os.DirEntry[str]]:
        """Only what this class wrote: plain files of the right name in the right folder."""
        for number in range(256):
            folder = self.root / f"{number:02x}"
            if folder.is_symlink() or not folder.is_dir():
                continue
            with os.scandir(folder) as entries:
                for entry in entries:
                    is_ours = _ENTRY_NAME.fullmatch(entry.name) and entry.name[:2] == folder.name
                    if is_ours and entry.is_file(follow_symlinks=False):
                        yield entry

    def usage(self) -> tuple[int, int]:
        """The number of entries, and their size."""
        sizes = [_size_of(entry.path) for entry in self._entries()]
        return len(sizes), sum(sizes)

    def clear(self) -> tuple[int, int]:
        """Delete the entries, and say what they held. Runs that use them read the sources again."""
        if not self.root.is_dir():
            return 0, 0
        with self._turn_to_write() as ledger:
            held = self.usage()
            ledger.truncate(0)
            for entry in self._entries():
                os.unlink(entry.path)
            (self.root / _PARTIAL).unlink(missing_ok=True)
            for number in range(256):
                with contextlib.suppress(OSError):  # Absent, or holding another's files.
                    (self.root / f"{number:02x}").rmdir()
        return held


def _key(source: str, variant: str) -> bytes:
    name = sources.absolute(source) + (variant and "\0" + variant)
    return hashlib.sha256(name.encode(errors="surrogateescape")).digest()


def _recorded_in(ledger: Path) -> int:
    try:
        return int(ledger.read_bytes())
    except (OSError, ValueError):  # That version is unused, or was cleared.
        return 0


def _size_of(path: str) -> int:
    try:
        return os.lstat(path).st_size
    except FileNotFoundError:
        return 0


def _create(path: Path) -> IO[bytes]:
    """A new file. One that a killed writer left is replaced, and a link is never followed."""
    try:
        return open(path, "xb")
    except FileExistsError:
        path.unlink()
        return open(path, "xb")


def _lock(file: IO[bytes]) -> bool:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.001)
        except OSError:  # A filesystem without locks. Each entry's key and checksum still hold.
            return False
        else:
            return True
    raise TimeoutError("another process has kept it locked")
