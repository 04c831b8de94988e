"""URLs of any protocol that fsspec knows."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator
from typing import Any

from gpuaug._errors import BadSample, Misuse
from gpuaug._redaction import redact
from gpuaug.storage.failures import check_size, cut_short
from gpuaug.storage.sources import Folder, Status

# What is read of a file on S3 before its size is held against the limit.
_FIRST_RANGE = 64 << 20
# Each filesystem has its own words for these.
_STAMP_FIELDS = (
    *("ETag", "etag", "generation", "md5Hash", "blob_id", "sha"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify", "created"),
)


@contextlib.contextmanager
def _filesystem(url: str) -> Iterator[tuple[Any, str]]:
    from fsspec.core import url_to_fs

    try:
        try:
            found = url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise Misuse(
                f"fsspec cannot open this kind of URL ({redact(str(error))}). Check its spelling, "
                "and install the package for its protocol, such as s3fs or gcsfs."
            ) from None
        yield found
    except FileNotFoundError as error:
        # Over HTTP, fsspec takes any failure for absence, which would let the sample be skipped.
        cause = error.__cause__ if "http://" in url or "https://" in url else None
        if cause is None or (status := getattr(cause, "status", 0)) in (404, 410):
            raise
        kind = PermissionError if status in (401, 403, 407) else OSError
        raise kind(f"{type(cause).__name__}: {cause}") from cause
    except (OSError, BadSample, MemoryError):
        raise
    except Exception as error:  # Cloud clients raise their own types for a failed request.
        raise OSError(f"{type(error).__name__}: {error}") from error


def read(name: str, is_stamped: bool = False) -> tuple[bytes, str]:
    with _filesystem(name) as (filesystem, path):
        found = _status(filesystem, path) if is_stamped else None
        data = b""
        if "s3" in filesystem.protocol:
            # s3fs asks for a file's size before reading it, but not before reading a range. An
            # empty file has no range and a folder is not found, which the status will tell.
            with contextlib.suppress(OSError):
                data = filesystem.cat_file(path, start=0, end=_FIRST_RANGE)
        if not 0 < len(data) < _FIRST_RANGE:
            found = found or _status(filesystem, path)
            check_size(found.size)
            if not data:
                data = bytes(filesystem.cat_file(path))
            elif len(data) < found.size:
                data += filesystem.cat_file(path, start=len(data))
    if found and len(data) < found.size:
        raise cut_short(len(data), found.size)
    check_size(len(data))
    return data, found.stamp if found else ""


def read_range(name: str, start: int, count: int) -> bytes:
    with _filesystem(name) as (filesystem, path):
        return bytes(filesystem.cat_file(path, start=start, end=start + count))


def status(name: str) -> Status:
    with _filesystem(name) as (filesystem, path):
        return _status(filesystem, path)


def _status(filesystem: Any, path: str) -> Status:
    # fsspec would answer from an earlier listing, which may predate a change.
    filesystem.invalidate_cache(path)
    info = filesystem.info(path)
    if info.get("type") == "directory":
        raise IsADirectoryError
    size = info.get("size") or 0
    marks = [str(info[field]) for field in _STAMP_FIELDS if info.get(field)]
    return Status(size, " ".join([str(size), *marks]) if marks else "")


def folder(name: str) -> Folder:
    listing = Folder([], [], name)
    with _filesystem(name) as (filesystem, path):
        if filesystem.info(path).get("type") != "directory":
            raise NotADirectoryError
        for entry in filesystem.ls(path, detail=True):
            # Object stores list a folder's own marker among its contents.
            if entry["name"].strip("/") != path.strip("/"):
                names = listing.folders if entry["type"] == "directory" else listing.files
                names.append(posixpath.basename(entry["name"].rstrip("/")))
    return listing
