"""Takes a name, as an exporter wrote it, to the one file that it can mean on this machine."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote

from gpuaug._errors import BadSample
from gpuaug.datasets.findings import shown
from gpuaug.datasets.reading import files
from gpuaug.storage import exists
from gpuaug.storage.sources.reading import is_remote

# Where a name starts from: a protocol, a drive, a top folder, the parent, or else a given folder.
_ORIGIN = re.compile(r"[\w+.-]+://|[A-Za-z]:/|/(?:[^/]*/)?|\.\./|")
_MOST_PARTS = 20


class Match(NamedTuple):
    """`path` is what is left of a name without its `prefix`, below `folder`."""

    path: str
    prefix: str
    folder: str

    @property
    def dropped(self) -> str:
        """The folders that were in the name, and are not in the path."""
        return self.prefix.strip("./")


class Resolver:
    """Looks in `folders`, in order. With `copies`, a URL means its local copy, if there is one.

    A list may have millions of names, so only the first with each prefix is looked for.
    """

    def __init__(self, *folders: str, copies: bool = False) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._copies = copies and not is_remote(folders[0])
        self._most_misses = 2 if is_remote(folders[0]) else 20
        self._misses: Counter[str] = Counter()
        self._known: dict[str, Match] = {}
        self._claims: dict[str, str] = {}
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._served_ending = ""
        self._has_folder = functools.cache(found)

    @property
    def root(self) -> str:
        """The folder in which the relative names were found."""
        matches = (match for match in self._known.values() if match.path.startswith(match.folder))
        return next((match.folder for match in matches), self._folders[0])

    def resolve(self, written: str) -> str:
        """The image's path. That of a missing one is kept, for reading it to report."""
        if "://" not in written:
            name = written.replace("\\", "/")
            # Label Studio writes the paths of its own server, escaped as in a URL.
            is_escaped = name.startswith("/") and "%" in name and not self.search(name)
            return self.claim(self._match(unquote(name) if is_escaped else name), written)
        if self._copies and "::" not in written and not written.startswith("file:"):
            address, mark, query = written.partition("?")
            match = self._match(unquote(address))
            if match.prefix and found(match.path):
                return self.claim(match._replace(prefix=match.prefix + mark + query), written)
        return written

    def claim(self, match: Match, written: str) -> str:
        """The path, unless a name from another folder was shortened to it too."""
        if match.dropped and self._claims.setdefault(match.path, match.dropped) != match.dropped:
            raise BadSample(
                f"{shown(written)} and a name from {shown(self._claims[match.path])} both lead to "
                f"{shown(match.path)}. Give the folder that holds both, or mend the paths."
            )
        return match.path

    def _match(self, name: str) -> Match:
        name = os.path.expanduser(name) if name.startswith("~/") else name
        origin = _origin(name)
        match = self._known.get(origin) or next(
            (self._known[name[:cut]] for cut in _cuts(name) if name[:cut] in self._known), None
        )
        if match is None and self._misses[origin[:1]] < self._most_misses:
            match = self.search(name)
            self._misses[origin[:1]] = 0 if match else self._misses[origin[:1]] + 1
            if match:
                self._known[match.prefix or origin] = match
        if match is None and origin[1:] == ":/" and os.name != "nt":
            raise BadSample(
                f"{shown(name)} is on a Windows drive, and was not found under {shown(self.root)}. "
                "Give the folder that holds these files here, or make the paths relative."
            )
        _, prefix, folder = match or ("", "", self._folders[0])
        path = files.join(folder, name[len(prefix) :])
        if not (files.has_picture_ending(path) or "://" in name[len(prefix) :]):
            path = self._listed(path) or path + self._served_ending
        return Match(path, prefix, folder)

    def search(self, name: str, find: Callable[[str], str | None] | None = None) -> Match | None:
        """The longest end of `name` that `find` takes to a path, by default that of an image."""
        for cut in _cuts(name) if "://" in name else [0, *_cuts(name)]:
            for folder in self._folders if name[cut:] else ():
                if path := (find or self._image)(files.join(folder, name[cut:])):
                    return Match(path, name[:cut], folder)
            if self._is_missing(name[cut:], is_whole=cut == 0):
                break
        return None

    def _is_missing(self, name: str, is_whole: bool) -> bool:
        """Whether a file's own folder is here, in which case a namesake must not stand in."""
        inner = name.rpartition("/")[0]
        places = [files.join(folder, inner) for folder in self._folders]
        beside = files.join(files.parent(self._folders[0]), inner)
        if is_whole and inner != posixpath.basename(self._folders[0]):
            places.append(beside)  # As val/1.jpg is, when the folder is train.
        return bool(inner) and not _origin(name) and any(map(self._has_folder, places))

    def is_file(self, written: str) -> bool:
        """Whether a file has just this name, in one of the folders."""
        places = (files.join(folder, written.replace("\\", "/")) for folder in self._folders)
        is_path = bool(written) and "://" not in written
        return is_path and any(found(place) and not os.path.isdir(place) for place in places)

    def _image(self, path: str) -> str | None:
        if files.has_picture_ending(path):
            return found(path)
        if (listed := self._listed(path)) or self._listing(files.parent(path)):
            return listed
        # A web server need not list its folders. All are taken to end as the first file does.
        endings = [self._served_ending] if self._served_ending else ["", *files.IMAGE_ENDINGS]
        for ending in endings if path.startswith(("http://", "https://")) else ():
            if found(path + ending):
                self._served_ending = ending
                return path + ending
        return None

    def _listed(self, path: str) -> str | None:
        """The file of that name, or the image whose name lacks only its extension."""
        name = path.rpartition("/")[2]
        names = self._listing(files.parent(path)).get(name, [])
        if name in names:
            return path
        names = list(filter(files.is_image_name, names)) or names
        if len(names) > 1:
            raise BadSample(f"{shown(name)} may be any of {names}. Write its extension.")
        return path.removesuffix(name) + names[0] if names else None

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            for name in files.own_files(folder):
                listing.setdefault(files.without_picture_ending(name), []).append(name)
        return self._listings[folder]


def found(path: str) -> str | None:
    try:
        return path if exists(path) else None
    except (BadSample, UnicodeError):  # A guess at a name. Reading the real one reports faults.
        return None


def _origin(name: str) -> str:
    match = _ORIGIN.match(name)
    assert match is not None
    return match[0]


def _cuts(name: str) -> list[int]:
    """Where each prefix ends, from the shortest."""
    return [slash.end() for slash in re.finditer("/+", name)][-_MOST_PARTS:]
