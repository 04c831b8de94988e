"""Where each member of a zip or tar archive lies."""

from __future__ import annotations

import io
import os
import posixpath
import re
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
_ENCODING = "GPUAUG_ARCHIVE_ENCODING"
_SET_ENCODING = (
    f"Set the environment variable {_ENCODING} to the names' encoding: gbk (Chinese), cp932 "
    "(Japanese, Shift-JIS), cp949 (Korean) or cp437 (Western), for example."
)
_GARBLED = f"some names are not UTF-8, and may be garbled, such as {{!r}}. {_SET_ENCODING}"
_PARSING_ERRORS = zipfile.BadZipFile, tarfile.TarError, ValueError, LookupError, NotImplementedError
# Zeros fill a tar's last record, whose size the writer chooses: 10 KiB as a rule.
_MOST_PADDING = 4 << 20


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


def name_encoding() -> str | None:
    """The user's word on names whose archive does not state their encoding."""
    return os.environ.get(_ENCODING) or None


def read_index(read_range: ReadRange, size: int, warn: Callable[[str], None]) -> dict[str, Member]:
    """The archive's entries by name. Raises `NotADirectoryError` if it is no archive."""
    start = read_range(0, 512)
    ranges = RangeFile(read_range, size)
    try:
        with io.BufferedReader(ranges, 1 << 14) as file:
            if start[257:262] == b"ustar":
                return _tar_index(file, warn)
            if start.startswith(b"PK"):
                return _zip_index(file, warn)
    except BadSample:
        raise
    except _PARSING_ERRORS as error:
        if name_encoding() and isinstance(error, UnicodeError | LookupError):
            raise Misuse(f"its names cannot be read ({error}). {_SET_ENCODING}") from None
        # Both libraries can report a failed read as damage.
        raise ranges.failure or damaged(str(error)) from error
    refuse_compressed(start)
    raise NotADirectoryError


def refuse_compressed(start: bytes) -> None:
    if start.startswith(_COMPRESSED):
        raise Misuse(
            "the archive is compressed as a whole, so its members cannot be read in place. Unpack "
            "it, or make a plain tar or a zip of it: `gunzip data.tar.gz` leaves data.tar."
        )


def damaged(detail: str) -> BadSample:
    return BadSample(f"the archive is damaged or incomplete ({detail}). Copy or download it again.")


def _check_count(count: int) -> None:
    if count > limits.max_archive_members:
        raise limits._exceeded("max_archive_members", f"the archive has at least {count:,} members")


def _zip_index(file: IO[bytes], warn: Callable[[str], None]) -> dict[str, Member]:
    members, garbled, encoding = {}, "", name_encoding()
    with zipfile.ZipFile(file, metadata_encoding=encoding) as archive:
        entries = archive.infolist()
    _check_count(len(entries))
    for entry in entries:
        name = entry.filename
        if not (name.isascii() or entry.flag_bits & _UTF8_NAME or encoding):
            try:
                name = name.encode("cp437").decode()  # macOS writes UTF-8 without saying so.
            except UnicodeDecodeError:
                garbled = name
            except UnicodeEncodeError:
                pass  # zipfile found the name in an extra field, in UTF-8.
        method = ENCRYPTED if entry.flag_bits & 1 else entry.compress_type
        member = Member(
            entry.header_offset, entry.file_size, method, entry.compress_size, entry.CRC
        )
        members[clean_name(name)] = FOLDER if name.endswith(("/", "\\")) else member
    if garbled:
        warn(_GARBLED.format(garbled))
    return members


def open_tar(file: IO[bytes]) -> tarfile.TarFile:
    encoding = name_encoding()
    errors = "strict" if encoding else "surrogateescape"
    return tarfile.open(None, "r:", file, encoding=encoding or "utf-8", errors=errors)


def ends_well(file: IO[bytes], archive: tarfile.TarFile) -> bool:
    """tarfile takes a broken header, a gap or a cut for the end, and loses the rest in silence."""
    file.seek(archive.offset)
    rest = file.read(_MOST_PADDING)
    if any(rest[:512]):
        raise damaged(f"no valid header at byte {archive.offset:,}")
    return 512 <= len(rest) < _MOST_PADDING and not rest.strip(b"\0")


def _tar_index(file: IO[bytes], warn: Callable[[str], None]) -> dict[str, Member]:
    members: dict[str, Member] = {}
    links: dict[str, str] = {}
    with open_tar(file) as archive:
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
    if not ends_well(file, archive):
        warn(
            f"the tar may be incomplete: after {len(members):,} entries, it does not end as a tar "
            "should. Copy or download it again, or if nothing is missing, pack it again."
        )
    if garbled := next(filter(re.compile("[\udc80-\udcff]").search, members), None):
        warn(_GARBLED.format(garbled))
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
