"""Where each member of a zip or tar archive lies."""

from __future__ import annotations

import contextlib
import io
import posixpath
import tarfile
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from gpuaug._errors import BadSample, Misuse
from gpuaug.codecs.limits import limits

ReadRange = Callable[[int, int], bytes]

# Beside zip's own numbers for its compression methods.
IN_TAR, ENCRYPTED, SPARSE = -1, -2, -3

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!")
_UTF8_NAME = 0x800


class Member(NamedTuple):
    """`offset` is that of the data in a tar, and of the member's own header in a zip."""

    offset: int
    size: int
    method: int = IN_TAR
    packed_size: int = 0
    crc: int = 0


# An empty folder shows only by an entry of its own.
FOLDER = Member(-1, 0)


def clean_name(name: str) -> str:
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def read_index(read_range: ReadRange, size: int) -> dict[str, Member]:
    """The archive's entries by name. Raises `NotADirectoryError` if it is no archive."""
    start = read_range(0, 512)
    ranges = RangeFile(read_range, size)
    try:
        with io.BufferedReader(ranges, 1 << 14) as file:
            if start[257:262] == b"ustar":
                return _tar_index(file)
            if start.startswith(b"PK"):
                return _zip_index(file)
    except BadSample:
        raise
    except (zipfile.BadZipFile, tarfile.TarError, ValueError, NotImplementedError) as error:
        # Both libraries can report a failed read as damage.
        raise ranges.failure or damaged(str(error)) from error
    if start.startswith(_COMPRESSED):
        raise Misuse(
            "the archive is compressed as a whole, so its members cannot be read in place. Unpack "
            "it, or make a plain tar or a zip of it: `gunzip data.tar.gz` leaves data.tar."
        )
    raise NotADirectoryError


def damaged(detail: str) -> BadSample:
    return BadSample(f"the archive is damaged or incomplete ({detail}). Copy or download it again.")


def _check_count(count: int) -> None:
    if count > limits.max_archive_members:
        raise limits._exceeded("max_archive_members", f"the archive has at least {count:,} members")


def _zip_index(file: IO[bytes]) -> dict[str, Member]:
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
    _check_count(len(entries))
    return {
        clean_name(_zip_name(entry)): FOLDER
        if entry.filename.endswith(("/", "\\"))
        else Member(
            entry.header_offset,
            entry.file_size,
            ENCRYPTED if entry.flag_bits & 1 else entry.compress_type,
            entry.compress_size,
            entry.CRC,
        )
        for entry in entries
    }


def _zip_name(entry: zipfile.ZipInfo) -> str:
    if not entry.flag_bits & _UTF8_NAME:
        # macOS writes UTF-8 without saying so.
        with contextlib.suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _tar_index(file: IO[bytes]) -> dict[str, Member]:
    members: dict[str, Member] = {}
    links: dict[str, str] = {}
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
        for count, entry in enumerate(archive, 1):
            _check_count(count)
            name = clean_name(entry.name)
            if entry.isreg():
                method = SPARSE if entry.issparse() else IN_TAR
                members[name] = Member(entry.offset_data, entry.size, method)
            elif entry.isdir():
                members[name] = FOLDER
            elif entry.islnk() or entry.issym():
                base = posixpath.dirname(name) if entry.issym() else ""
                links[name] = clean_name(posixpath.join(base, entry.linkname))
        # tarfile takes a broken header for the end, which would lose the rest in silence.
        file.seek(archive.offset)
        if any(file.read(512)):
            raise damaged(f"no valid header at byte {archive.offset:,}")
    for name, target in links.items():
        for _ in range(8):
            target = links.get(target, target)
        if members.get(target, FOLDER) is not FOLDER:
            members[name] = members[target]
    return members


class RangeFile(io.RawIOBase):
    """A file over ranged reads, for the standard library's parsers."""

    def __init__(self, read_range: ReadRange, size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0
        self.failure: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._read_range(self._position, len(buffer))
        except OSError as error:
            self.failure = error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
