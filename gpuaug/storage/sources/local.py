"""Files on mounted filesystems. Each system call gives up the GIL, so these make few."""

from __future__ import annotations

import errno
import os
import stat

from gpuaug._errors import BadSample
from gpuaug.storage.failures import check_size, cut_short
from gpuaug.storage.sources.places import Folder, Status

# Without O_NONBLOCK, opening a named pipe waits for a writer for ever.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def read(name: str) -> bytes:
    descriptor = os.open(name, _FLAGS)
    try:
        found = os.fstat(descriptor)
        _require_file(found)
        check_size(size := found.st_size)
        # Asking for one byte more shows that the file ends here, with no second call.
        data = os.read(descriptor, size + 1)
        return data if len(data) == size else _read_rest(descriptor, data, size)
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


def read_stamped(name: str) -> tuple[bytes, str]:
    # In this order, a file that changes meanwhile looks stale rather than fresh.
    stamp = status(name).stamp
    return read(name), stamp


def read_range(name: str, start: int, count: int) -> bytes:
    with open(name, "rb", buffering=0) as file:
        file.seek(start)
        data = file.read(count)
        while len(data) < count and (more := file.read(count - len(data))):
            data += more
    return data


def status(name: str) -> Status:
    found = os.stat(name)
    _require_file(found)
    # Not the inode, which a mounted drive numbers afresh at each mount.
    return Status(found.st_size, f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}")


def _require_file(found: os.stat_result) -> None:
    if stat.S_ISDIR(found.st_mode):
        raise IsADirectoryError
    if not stat.S_ISREG(found.st_mode):
        raise BadSample("this is a pipe or a device, not a file. Save the data to a file first.")


def exists(name: str) -> bool:
    os.stat(name)
    return True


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
