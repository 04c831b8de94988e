"""Members of zip and tar archives, read in place.

An archive keeps its index and no descriptor, so threads and forked processes share nothing that
moves.
"""

from __future__ import annotations

import bz2
import functools
import lzma
import os
import posixpath
import struct
import threading
import time
import warnings
import zipfile
import zlib

from gpuaug._errors import GpuaugWarning, Misuse
from gpuaug._redaction import name_of
from gpuaug.storage.failures import check_size, cut_short
from gpuaug.storage.sources import Folder, Status, Volume, local
from gpuaug.storage.sources.archive_index import (
    FOLDER,
    IN_TAR,
    Member,
    clean_name,
    damaged,
    name_encoding,
    read_index,
)

# Asking a server whether the archive has changed would double the requests if done at each read.
_REMOTE_TRUST_SECONDS = 10.0
_ZIP_HEADER = struct.Struct("<4s22xHH")
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class ArchiveWarning(GpuaugWarning):
    """Members of an archive may be missing or misnamed."""


class Archive:
    """One version of an archive: a `Place` whose names are those of its members."""

    def __init__(self, volume: Volume, name: str, status: Status) -> None:
        self._volume = volume
        self._name = name
        self.version = status
        self.trusted_until = 0.0
        if not status.size:
            volume.read_range(name, 0, 1)  # Raises for a server that has neither sizes nor ranges.
        try:
            self._members = read_index(self._read_range, status.size, self._warn)
        except NotADirectoryError:
            if name.lower().endswith((".zip", ".tar")):
                raise damaged("it does not start like a zip or a tar") from None
            raise
        self._encoding = name_encoding()
        self._is_ascii = all(map(str.isascii, self._members))

    def _warn(self, problem: str) -> None:
        warnings.warn(f"{name_of(self._name)}: {problem}", ArchiveWarning, stacklevel=1)

    def has_current_names(self) -> bool:
        return self._is_ascii or self._encoding == name_encoding()

    def _read_range(self, start: int, count: int) -> bytes:
        count = min(count, self.version.size - start)
        if count <= 0 or start < 0:
            return b""
        data = self._volume.read_range(self._name, start, count)
        if len(data) != count:
            raise cut_short(len(data), count)
        return data

    def _member(self, name: str) -> Member:
        member = self._members.get(name) or self._members.get(clean_name(name))
        if member is None or member is FOLDER:
            raise IsADirectoryError if clean_name(name) in self._folders else FileNotFoundError
        return member

    def read(self, name: str, is_stamped: bool = False) -> tuple[bytes, str]:
        member = self._member(name)
        check_size(max(member.size, member.packed_size))
        if member.method == IN_TAR:
            data = self._read_range(member.offset, member.size)
        else:
            data = self._read_zipped(member, name)
        if len(data) != member.size:
            raise damaged("this member is not of its stated size")
        return data, self.version.stamp

    def _read_zipped(self, member: Member, name: str) -> bytes:
        if member.method not in _ZIP_METHODS:
            raise Misuse(
                "this member is encrypted, sparse or compressed in a way that cannot be read in "
                "place. Unpack the archive, or pack it again with `zip -0 -r`."
            )
        # The header's length is in the header, so a generous guess saves a second read.
        guess = _ZIP_HEADER.size + 4 * len(name) + 256
        block = self._read_range(member.offset, guess + member.packed_size)
        if len(block) < _ZIP_HEADER.size or not block.startswith(b"PK\3\4"):
            raise damaged("this member's header is missing")
        start = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(block)[1:])
        packed = block[start : start + member.packed_size]
        if len(packed) < member.packed_size:
            packed = self._read_range(member.offset + start, member.packed_size)
        data = _unpack(packed, member)
        if zlib.crc32(data) != member.crc:
            raise damaged("this member's checksum is wrong")
        return data

    def locate(self, name: str) -> tuple[Volume, str, int] | None:
        """The archive's volume and name, and where a member starts, if it is stored as it is."""
        member = self._member(name)
        start = member.offset
        if member.method == zipfile.ZIP_STORED and member.size == member.packed_size:
            block = self._read_range(start, _ZIP_HEADER.size)
            if len(block) < _ZIP_HEADER.size or not block.startswith(b"PK\3\4"):
                return None
            start += _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(block)[1:])
        elif member.method != IN_TAR:
            return None
        return (
            (self._volume, self._name, start) if start + member.size <= self.version.size else None
        )

    def status(self, name: str) -> Status:
        return Status(self._member(name).size, self.version.stamp)

    def folder(self, name: str) -> Folder:
        if (folder := self._folders.get(clean_name(name))) is None:
            raise NotADirectoryError
        return folder

    @functools.cached_property
    def _folders(self) -> dict[str, Folder]:
        folders = {"": Folder([], [], "")}
        for name, member in self._members.items():
            path, _, file = (name, "", "") if member is FOLDER else name.rpartition("/")
            missing = []
            while path not in folders:
                missing.append(path)
                path = posixpath.dirname(path)
            for below in reversed(missing):
                folders[path].folders.append(posixpath.basename(below))
                folders[path := below] = Folder([], [], below)
            if file:
                folders[path].files.append(file)
        return folders


def _unpack(packed: bytes, member: Member) -> bytes:
    """Never much more than the stated size, whatever the stream would grow to."""
    most = member.size + 1
    try:
        if member.method == zipfile.ZIP_DEFLATED:
            return zlib.decompressobj(-15).decompress(packed, most)
        if member.method == zipfile.ZIP_BZIP2:
            return bz2.BZ2Decompressor().decompress(packed, most)
        if member.method == zipfile.ZIP_LZMA:
            # The same five bytes of properties start a .lzma file, before a size of "unknown".
            stream = packed[4:9] + b"\xff" * 8 + packed[9:]
            unpacker = lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=1 << 30)
            return unpacker.decompress(stream, member.size)
    except (zlib.error, lzma.LZMAError, OSError) as error:
        raise damaged(f"this member does not unpack: {error}") from error
    return packed


indexed: dict[str, Archive] = {}
_indexing: dict[str, threading.Lock] = {}


def open_archive(volume: Volume, name: str) -> Archive:
    """The archive as it is now, indexed again only if it has changed."""
    archive = indexed.get(name)
    if archive is not None and not archive.has_current_names():
        indexed.pop(name, None)
        archive = None
    if archive is not None and time.monotonic() < archive.trusted_until:
        return archive
    try:
        status = volume.status(name)
    except (FileNotFoundError, IsADirectoryError):
        indexed.pop(name, None)
        raise FileNotFoundError from None
    if archive is None or archive.version != status:
        with _indexing.setdefault(name, threading.Lock()):
            archive = indexed.get(name)
            if archive is None or archive.version != status:
                archive = indexed[name] = Archive(volume, name, status)
    if volume is not local:
        archive.trusted_until = time.monotonic() + _REMOTE_TRUST_SECONDS
    return archive


def distrust_archives() -> None:
    """Make the next read of each remote archive check whether it has changed."""
    for archive in list(indexed.values()):
        archive.trusted_until = 0.0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_indexing.clear)
