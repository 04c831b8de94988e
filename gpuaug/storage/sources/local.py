"""Files on mounted filesystems. Each system call gives up the GIL, so these make few."""

from __future__ import annotations

import errno
import os
import stat

from gpuaug.storage.failures import IsADevice, check_size, cut_short
from gpuaug.storage.sources import Folder, Status

# Without O_NONBLOCK, opening a named pipe waits for a writer for ever.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class LeftUnread(Exception):
    def __init__(self, status: Status) -> None:
        self.status = status


def read(
    name: str, is_stamped: bool = False, large: int = 0, signatures: tuple[bytes, ...] = ()
) -> tuple[bytes, str]:
    """A file of over `large` bytes that starts with one of `signatures` raises `LeftUnread`."""
    descriptor = os.open(name, _FLAGS)
    try:
        # Taken first, so that a file that changes meanwhile looks stale rather than fresh.
        found = _require_file(os.fstat(descriptor))
        if signatures and found.st_size > large:
            if os.read(descriptor, 8).startswith(signatures):
                raise LeftUnread(Status(found.st_size, _stamp(found)))
            os.lseek(descriptor, 0, os.SEEK_SET)
        check_size(size := found.st_size)
        # Asking for one byte more shows that the file ends here, with no second call.
        data = os.read(descriptor, size + 1)
        if len(data) != size:
            data = _read_rest(descriptor, data, size)
        return data, _stamp(found) if is_stamped else ""
    finally:
        os.close(descriptor)


def _read_rest(descriptor: int, start: bytes, size: int) -> bytes:
    parts, total = [start], len(start)
    while part := os.read(descriptor, max(size - total, 1 << 20)):
        parts.append(part)
        check_size(total := total + len(part))
    if total < size:
        raise cut_short(total, size)
    return b"".join(parts)


def read_range(name: str, start: int, count: int) -> bytes:
    # The smallest buffer reads nothing ahead, and still completes short reads.
    with open(name, "rb", buffering=2) as file:
        file.seek(start)
        return file.read(count)


def read_ranges(name: str, ranges: list[tuple[int, int]]) -> list[bytes]:
    """Each start and count, with one opening."""
    found = []
    with open(name, "rb", buffering=2, opener=lambda path, _: os.open(path, _FLAGS)) as file:
        for start, count in ranges:
            file.seek(start)
            found.append(file.read(count))
    return found


def status(name: str) -> Status:
    found = _require_file(os.stat(name))
    return Status(found.st_size, _stamp(found))


def _stamp(found: os.stat_result) -> str:
    # Not the inode, which a mounted drive numbers afresh at each mount.
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def _require_file(found: os.stat_result) -> os.stat_result:
    if not stat.S_ISREG(found.st_mode):
        raise IsADirectoryError if stat.S_ISDIR(found.st_mode) else IsADevice
    return found


def folder(name: str) -> Folder:
    found = os.stat(name)
    listing = Folder([], [], (found.st_dev, found.st_ino) if found.st_ino else name)
    with os.scandir(name) as entries:
        for entry in entries:
            if _is_folder(entry):
                listing.folders.append(entry.name)
            # A broken link is listed, so that reading it names it and no sample goes missing.
            elif entry.is_symlink() or entry.is_file():
                listing.files.append(entry.name)
    return listing


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR):
            return False
        raise
