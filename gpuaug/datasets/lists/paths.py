"""Turns the paths written in a list into ones that can be read on this machine."""

from __future__ import annotations

import os
import re

from gpuaug._errors import BadSample
from gpuaug.datasets.findings import shown
from gpuaug.datasets.reading import files
from gpuaug.storage import exists

_DRIVE = re.compile(r"[A-Za-z]:/")


class Locator:
    """Looks for the first path of each kind, and takes the others to lie where that one does."""

    def __init__(self, *roots: str) -> None:
        self._roots = roots
        self._root: str | None = None
        self._leading_slash_is_root: bool | None = None
        self._foreign_folder: str | None = None

    @property
    def root(self) -> str:
        return self._root or self._roots[0]

    def is_file(self, written: str) -> bool:
        path = written.replace("\\", "/")
        if not path or "://" in path or len(path.encode(errors="replace")) > 255:
            return False
        places = (files.join(root, path) for root in self._roots)
        return any(_is_there(place) and not os.path.isdir(place) for place in places)

    def locate(self, written: str) -> str:
        if "://" in written:
            return written
        path = written.replace("\\", "/")
        if path[0] == "/":
            if self._leading_slash_is_root is None:
                self._leading_slash_is_root = not _is_there(path) and self.is_file(path[1:])
            if not self._leading_slash_is_root:
                return path
            path = path[1:]
        elif _DRIVE.match(path) and os.name != "nt":
            path = self._moved_from_windows(path)
        elif path.startswith("~/"):
            return os.path.expanduser(path)
        if self._root is None:
            found = (root for root in self._roots if _is_there(files.join(root, path)))
            self._root = next(found, self._roots[0]) if self._roots[1:] else self._roots[0]
        return files.join(self._root, path)

    def _moved_from_windows(self, path: str) -> str:
        if self._foreign_folder is None:
            cuts = (match.end() for match in re.finditer("/", path[:1000]))
            self._foreign_folder = next((path[:at] for at in cuts if self.is_file(path[at:])), None)
        if self._foreign_folder is None or not path.startswith(self._foreign_folder):
            raise BadSample(
                f"{shown(path)} is on a Windows drive, and was not found under {self.root!r}. "
                "Give the folder that holds these files here, or make the paths relative."
            )
        return path[len(self._foreign_folder) :]


def _is_there(path: str) -> bool:
    try:
        return exists(path)
    except (BadSample, UnicodeError):  # A guess at a name. Reading the real one reports faults.
        return False
