"""What every kind of storage offers: the modules `local`, `web` and `remote`, and archives."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, Protocol


class Status(NamedTuple):
    """A file's size, and text that changes when it does: empty where storage offers none."""

    size: int
    stamp: str


class Folder(NamedTuple):
    """The names in one folder, and an identity that every link to the folder shares."""

    files: list[str]
    folders: list[str]
    identity: Hashable


class Place(Protocol):
    """Each call makes one attempt, and reports a failure of storage as an `OSError`."""

    def read(self, name: str) -> bytes: ...

    def read_stamped(self, name: str) -> tuple[bytes, str]: ...

    def status(self, name: str) -> Status: ...

    def exists(self, name: str) -> bool:
        """True for a file or a folder. Otherwise false, or `FileNotFoundError`."""
        ...

    def folder(self, name: str) -> Folder: ...


class Volume(Place, Protocol):
    """A place that can hold archives."""

    def read_range(self, name: str, start: int, count: int) -> bytes: ...
