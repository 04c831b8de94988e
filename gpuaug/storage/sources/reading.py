"""Files by name: paths, URLs and members of archives."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar
from urllib.parse import unquote

from gpuaug._errors import BadSample
from gpuaug._redaction import name_of
from gpuaug.codecs.limits import limits
from gpuaug.storage.failures import IsADevice, Pause, persist
from gpuaug.storage.sources import Located, Place, Volume, archives, local, remote

T = TypeVar("T")

_CHAINED = re.compile(r"(?:zip|tar)://(.*?)::(.+)", re.DOTALL)
_ARCHIVE_END = re.compile(r"\.(?:zip|tar|tgz|tar\.\w{2,3})(?:\?[^/]*)?(?=/|$)", re.IGNORECASE)
_ABSENT = (FileNotFoundError, NotADirectoryError)


def read_bytes(source: str, pause: Pause = time.sleep) -> bytes:
    """The contents of a path, a URL or a member of a zip or tar archive.

    A member is named `data.zip/cats/1.jpg` or `zip://cats/1.jpg::data.zip`. Passing errors are
    retried for a few seconds, and a lasting one raises `StorageFailure`. A file that is missing,
    is no file or is too large raises `BadSample`.
    """
    return persist(_read, os.fspath(source), pause)[0]


def read_stamped(source: str, pause: Pause = time.sleep) -> tuple[bytes, str]:
    """The contents, and the stamp that `read_stamp` gives until they change."""
    return persist(_read_stamped, source, pause)


def read_stamp(source: str, pause: Pause = time.sleep) -> str:
    """Text that changes when the file does. It is empty where storage cannot tell."""
    return persist(_status, source, pause).stamp


def exists(source: str) -> bool:
    """Whether this names a file or a folder. Failing storage raises, rather than saying no."""
    return persist(_exists, os.fspath(source))


def list_files(root: str) -> Iterator[str]:
    """Every file below a folder, URL or archive, so that `f"{root}/{file}"` can be read.

    The order depends on the names alone. Links are followed, but for those that lead back up.
    """
    root = os.fspath(root)
    pending: list[tuple[str, tuple[Hashable, ...]]] = [("", ())]
    while pending:
        prefix, above = pending.pop()
        name = f"{root.removesuffix('/')}/{prefix[:-1]}" if prefix else root
        folder = persist(_folder, name)
        if folder.identity in above:
            continue
        if len(above) > limits.max_nesting:
            raise BadSample(
                f"folders nest more than {limits.max_nesting} deep. Remove the link that loops, "
                "or raise gpuaug.limits.max_nesting.",
                name_of(name),
            )
        for file in sorted(folder.files):
            yield prefix + file
        above += (folder.identity,)
        pending += [(f"{prefix}{child}/", above) for child in sorted(folder.folders, reverse=True)]


def list_folders(root: str) -> list[str]:
    """The names of the folders directly in a folder, URL or archive, sorted, empty ones too."""
    return sorted(persist(_folder, os.fspath(root)).folders)


def is_remote(source: str) -> bool:
    chained = _CHAINED.fullmatch(source)
    return _volume(chained[2] if chained else source)[0] is not local


def is_archive(source: str) -> bool:
    """Whether this names a whole archive, going by its extension."""
    if "?" not in source or not is_remote(source):
        return any(match.end() == len(source) for match in _ARCHIVE_END.finditer(source))
    return persist(lambda url: _split_at_archive(*_volume(url)), source) == (source, "")


def absolute(source: str) -> str:
    """A name for the same file that does not depend on the working folder."""
    if chained := _CHAINED.fullmatch(source):
        return source[: chained.start(2)] + absolute(chained[2])
    volume, name = _volume(source)
    if volume is not local:
        return source
    # Dropping ".." would name another file where it follows a link.
    return os.path.join(os.getcwd(), name) if ".." in name else os.path.abspath(name)


def close_idle_connections() -> None:
    if client := sys.modules.get("gpuaug.storage.sources.web"):
        # Another thread may be halfway through importing it, with nothing open yet.
        getattr(client, "close_idle_connections", tuple)()


def _volume(source: str) -> tuple[Volume, str]:
    if "\0" in source:
        raise BadSample("the name holds a NUL character. Pass encoded images as bytes, not text.")
    if "://" not in source:
        is_home = source.startswith("~") and not os.path.lexists(source.partition("/")[0])
        return local, os.path.expanduser(source) if is_home else source
    if source.startswith("file://"):
        # fsspec takes the rest literally, while `Path.as_uri` quotes it.
        path = source.removeprefix("file://")
        return local, unquote(path) if "%" in path and not os.path.lexists(path) else path
    if source[:8].lower().startswith(("http://", "https://")):
        options = getattr(sys.modules.get("fsspec.config"), "conf", {})
        if not (options.get("http") or options.get("https")):
            from gpuaug.storage.sources import web

            return web, source
    return remote, source


def _at(action: Callable[[Place, str], T], source: str) -> T:
    """Do `action` where the source lies. A path is tried as it stands before any archive in it."""
    if isinstance(source, Located):
        return action(source.place, source)
    if "::" in source and (chained := _CHAINED.fullmatch(source)):
        volume, name = _volume(chained[2])
        # A name that is joined to the whole URL lands after the archive's.
        archive, rest = _split_at_archive(volume, name) or (name, "")
        return action(archives.open_archive(volume, archive), f"{chained[1]}/{rest}".strip("/"))
    volume, name = _volume(source)
    split = None if volume is local else _split_at_archive(volume, name)
    # Asking a server for each member as if it were a file would double the requests, and after
    # a query it could bring the whole archive.
    if not (split and split[1] and (split[0] in archives.indexed or "?" in split[0])):
        try:
            return action(volume, name)
        except PermissionError:  # Object stores refuse what they do not have.
            if not split:
                raise
        except _ABSENT:
            split = split or _split_at_archive(volume, name)
            if split is None:
                raise
    return action(archives.open_archive(volume, split[0]), split[1])


def _split_at_archive(volume: Volume, name: str) -> tuple[str, str] | None:
    """The leading part of `name` that may be an archive, and the rest."""
    ends = [match.end() for match in _ARCHIVE_END.finditer(name)]
    if has_query := volume is not local and bool(ends) and "?" in name[: ends[0]]:
        ends = [ends[0] + slash.start() for slash in re.finditer("/|$", name[ends[0] :])]
    for end in ends:
        if name[:end] in archives.indexed:
            return name[:end], name[end + 1 :]
    if volume is not local:
        if not ends:
            return None
        end = _first_granted(volume, name, ends) if has_query else ends[-1]
        return name[:end], name[end + 1 :]
    path = name
    while not os.path.exists(path) and path != (parent := os.path.dirname(path)):
        path = parent
    return (path, name[len(path) + 1 :]) if os.path.isfile(path) else None


def _first_granted(volume: Volume, name: str, ends: list[int]) -> int:
    """Where a query ends. A signature may hold slashes, so only the server can tell."""
    for end in ends[:-1]:
        with contextlib.suppress(PermissionError, FileNotFoundError, BadSample):
            volume.status(name[:end])
            return end
    return ends[-1]


_read = functools.partial(_at, lambda place, name: place.read(name))
_read_stamped = functools.partial(_at, lambda place, name: place.read(name, True))
_status = functools.partial(_at, lambda place, name: place.status(name))
_folder = functools.partial(_at, lambda place, name: place.folder(name))


def _exists(source: str) -> bool:
    try:
        _status(source)
    except _ABSENT:
        return False
    except (IsADirectoryError, IsADevice):
        pass
    return True
