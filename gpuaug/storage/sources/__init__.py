"""Where files lie. The modules `local`, `web` and `remote` are each a `Place`, as an archive is."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from gpuaug._errors import Misuse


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

    def read(self, name: str, is_stamped: bool = False) -> tuple[bytes, str]:
        """The contents and their stamp, which may be left empty unless it is asked for."""

    def status(self, name: str) -> Status: ...

    def folder(self, name: str) -> Folder: ...


class Volume(Place, Protocol):
    """A place that can hold archives."""

    def read_range(self, name: str, start: int, count: int) -> bytes: ...


class Located(str):
    """A file's name that knows its `place`, which so need not be searched for."""

    __slots__ = ("place",)
    place: Volume


class NoRanges(Misuse):
    """The server sends only whole files."""
