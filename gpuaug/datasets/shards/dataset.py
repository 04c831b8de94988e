"""Samples in WebDataset's tars, read in place."""

from __future__ import annotations

import fnmatch
import io
import os
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from gpuaug._errors import BadSample
from gpuaug.datasets.base import Transform
from gpuaug.datasets.findings import advise, fault, reading, report, shown
from gpuaug.datasets.packed import Blobs, Texts, position_in
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.text import decoded, parse_json
from gpuaug.datasets.shards import targets
from gpuaug.datasets.shards.index import Index, read_index
from gpuaug.samples.leaves import Image, PixelLeaf
from gpuaug.samples.maps import Mask
from gpuaug.storage import list_files, name_of, read_bytes
from gpuaug.storage.failures import persist
from gpuaug.storage.sources import blocks
from gpuaug.storage.sources.reading import close_idle_connections
from gpuaug.transforms.containers import as_transform

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_NO_SAMPLE = re.compile(r"__[^/]*__(?:/|$)|(?:.*/)?__MACOSX/")
_MOST_SHARDS = 10**6
_AT_ONCE = 8


class Shards(Dataset[dict[str, Any]]):
    """WebDataset's tars, local or remote. A sample is a dict, keyed by its files' extensions.

    `pattern` is `train-{000..099}.tar`, `train-*.tar`, a folder of tars, or a list of such.
    Images are leaves, "mask.png" is a `gpuaug.Mask`, "cls" an int, "txt" text, "json" its value and
    "npy" an array; anything else stays bytes. `transform` takes and returns a sample. `mode` and
    `orient` are those of `gpuaug.Image`. `names[i]` is the name that sample i's files share.

    A shuffling `gpuaug.DataLoader` reads the shards in blocks of some megabytes.
    """

    def __init__(
        self,
        pattern: files.PathLike | Iterable[files.PathLike],
        *,
        transform: Transform | None = None,
        mode: str | None = None,
        orient: bool = True,
    ) -> None:
        self.transform = transform
        if type(transform).__module__.startswith("torchvision."):
            self.transform = as_transform(transform)
        self._image = Image("", mode=mode, orient=orient)
        self._array = Image("", mode=mode, channel_axis=-1)
        patterns = [pattern] if isinstance(pattern, str | os.PathLike) else list(pattern)
        self.shards = [name for each in patterns for name in _shards(each)]
        if not self.shards:
            raise ValueError("Shards takes a pattern, or a list of one or more.")
        self.names, self._labels = Texts(), Blobs()
        # For each sample: its first member and its block. For each member: the rest.
        self._firsts, self._block_of = array("q", [0]), array("q")
        self._offsets, self._sizes, self._kind_of = array("q"), array("q"), array("I")
        self._kinds: list[_Kind] = []
        self._block_list: list[blocks.Block] = []
        self.classes: list[str] = []
        self._read_indices()
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        blocks.keep_for(self, {block.shard for block in self._block_list})

    def _read_indices(self) -> None:
        kinds: dict[tuple[str, str], int] = {}
        indices = files.in_threads(partial(persist, read_index), self.shards, "Indexing", _AT_ONCE)
        try:
            for name, done in zip(self.shards, indices, strict=True):
                with reading(name, "unreadable"):
                    shard, index, base = done.result()
                    self._take_classes(index.notes.get("classes", []))
                    self._add(shard, index, base, kinds)
        finally:
            close_idle_connections()

    def _take_classes(self, classes: list[str]) -> None:
        if any(new != known for new, known in zip(classes, self.classes, strict=False)):
            raise BadSample(
                f"it numbers its classes {shown(classes)}, but the shards before it have "
                f"{shown(self.classes)}. Pack them from one dataset."
            )
        self.classes = max(self.classes, classes, key=len)

    def _add(
        self, shard: blocks.Shard, index: Index, base: int, kinds: dict[tuple[str, str], int]
    ) -> None:
        notes, block = repr((index.notes.get("keys"), index.notes.get("fill"))), None
        for name, members in _samples(index):
            start = base + index.offsets[members[0][1]]
            if block is None or (start - block.start >= blocks.BLOCK_BYTES and not shard.is_whole):
                self._block_list.append(block := blocks.Block(shard, start, 0, 0))
            for ending, at in members:
                if (ending, notes) not in kinds:
                    kinds[ending, notes] = len(self._kinds)
                    self._kinds.append(self._kind(ending, index.notes))
                self._kind_of.append(kinds[ending, notes])
                self._offsets.append(base + index.offsets[at])
                self._sizes.append(index.sizes[at])
                self._labels.append((index.labels[at] or "").encode("latin-1"))
            unread = sum(index.labels[at] is None and index.sizes[at] > 0 for _, at in members)
            size = self._offsets[-1] + self._sizes[-1] - block.start
            block = blocks.Block(shard, block.start, size, block.members + unread)
            self._block_list[-1] = block
            self._block_of.append(len(self._block_list) - 1)
            self._firsts.append(len(self._offsets))
            self.names.append(name)
        if block is None:
            raise BadSample(
                "it holds no sample. Name a sample's files alike, as 001.jpg and 001.cls, or "
                "write shards with `gpuaug pack`."
            )

    def _kind(self, ending: str, notes: dict[str, Any]) -> _Kind:
        # `pack` gives all its images one key, though some may not suit that key's format.
        key = notes.get("keys", {}).get(own := ending.lower(), own)
        if not files.is_image_name(f".{key}") or key.rpartition(".")[2] == "npy":
            return ending, key, None
        if key.partition(".")[0] == "mask":
            return ending, key, Mask("", fill=notes.get("fill", 0))
        return ending, key, self._array if own == "npy" else self._image

    def __len__(self) -> int:
        return len(self._block_of)

    def __getitem__(self, index: int) -> Any:
        at = position_in(self, index)
        name, block, sample = self.names._item(at), self._block_list[self._block_of[at]], {}
        for member in range(self._firsts[at], self._firsts[at + 1]):
            ending, key, like = self._kinds[self._kind_of[member]]
            place = blocks.BlockMember(block, self._offsets[member], self._sizes[member])
            source = blocks.located(f"{name}.{ending}", place)
            if like is not None:
                sample[key] = leaf = like._copy()
                leaf._source = source
            else:
                data = bytes(self._labels._item(member))
                data = data if len(data) == place.size else read_bytes(source)
                sample[key] = _value(key.rpartition(".")[2], data, source)
        return sample if self.transform is None else self.transform(sample)

    def _keys(self, index: int) -> frozenset[str]:
        kinds = self._kind_of[self._firsts[index] : self._firsts[index + 1]]
        return frozenset(self._kinds[kind][1] for kind in kinds)

    def _gpuaug_blocks(self) -> tuple[np.ndarray, int]:
        """Each sample's block, and how many blocks a shuffle may have in use at once."""
        size = sum(block.size for block in self._block_list) / len(self._block_list)
        return np.asarray(self._block_of), max(2, int(blocks.WINDOW_BYTES / max(size, 1)))

    def __repr__(self) -> str:
        more = f" and {len(self.shards) - 1:,} more" if self.shards[1:] else ""
        return f"Shards({name_of(self.shards[0])!r}{more}, {len(self):,} samples)"


_Kind = tuple[str, str, PixelLeaf | None]
"""What follows the dot in a file's name, its key in a sample, and any leaf to copy for it."""


def _value(extension: str, data: bytes, source: str) -> Any:
    try:
        if extension == "cls":
            return int(data)
        if extension == "txt":
            return data.decode()
        if extension == "json":
            return targets.restored(parse_json(decoded(data), dict), name_of(source))
        return np.load(io.BytesIO(data)) if extension == "npy" else data
    except BadSample as error:
        error.source = name_of(source)
        raise
    except (ValueError, TypeError, LookupError, EOFError) as error:
        kind = {"cls": "a whole number", "txt": "UTF-8 text", "npy": "a plain array"}
        raise fault(
            f"it should hold {kind.get(extension, 'what `gpuaug pack` wrote')}, but starts with "
            f"{shown(data[:24])}. Mend it, and write its shard again.",
            source,
        ) from error


def _samples(index: Index) -> Iterator[tuple[str, list[tuple[str, int]]]]:
    """Each run of files that share a name, with their endings and their places in `index`."""
    name, unique, members = "", "", list[tuple[str, int]]()
    seen: dict[str, set[str]] = {}
    for at, member in enumerate(index.names):
        parts = _MEMBER.fullmatch(member)
        if parts is None or _NO_SAMPLE.match(member):
            continue
        if parts[1] != name:
            if members:
                yield unique, members
            name, members = parts[1], []
            # Some writers do repeat a name, but then for the same kinds of file.
            if name in seen and parts[2].lower() not in seen[name]:
                raise BadSample(
                    f"its member {shown(member)} lies apart from the other files of that name. "
                    "Make the shard again, with `tar --sort=name`."
                )
            unique = f"{name}@{at}" if name in seen else name  # Caches go by the name.
            seen[name] = set()
        if parts[2].lower() in seen[name]:
            raise BadSample(
                f"it holds {shown(member)} twice. Give each sample a name of its own, with no dot "
                "in it, and write the shard again."
            )
        seen[name].add(parts[2].lower())
        members.append((parts[2], at))
    if members:
        yield unique, members


def _shards(given: files.PathLike) -> Iterator[str]:
    pattern, is_folder = files.as_name(given), os.fsdecode(given).endswith("/")
    if pattern.startswith("pipe:"):
        raise fault("Shards runs no commands. Give the URL itself, such as s3://...", pattern)
    for name in dict.fromkeys(_expanded(pattern)):
        folder, _, last = name.rpartition("/")
        is_bare_url = "://" in name and "." not in last
        if "://" in name and "?" in name:  # A query may hold slashes and stars.
            yield name
        elif "*" in last:
            yield from _matching(folder or ("/" if name[0] == "/" else "."), last)
        elif is_folder or is_bare_url or os.path.isdir(os.path.expanduser(name)):
            yield from _all_in(name)
        else:
            yield name


def _expanded(pattern: str) -> Iterator[str]:
    braces = _BRACES.search(pattern)
    if braces is None:
        yield pattern
        return
    first, last, listed = braces.groups()
    if listed is None:
        low, high = sorted((int(first), int(last)))
        if high - low >= _MOST_SHARDS:
            raise fault(f"this names over {_MOST_SHARDS:,} shards. Check its numbers.", pattern)
        is_padded = any(len(end) > 1 and end[0] == "0" for end in (first, last))
        width = max(len(first), len(last)) * is_padded
        numbers = range(low, high + 1)[:: 1 if low == int(first) else -1]
    for choice in listed.split(",") if listed else (str(n).zfill(width) for n in numbers):
        yield from _expanded(pattern[: braces.start()] + choice + pattern[braces.end() :])


def _matching(folder: str, wildcard: str) -> list[str]:
    own = takewhile(lambda name: "/" not in name, list_files(folder))
    names = [name for name in fnmatch.filter(own, wildcard) if not name.startswith(".")]
    if not names:
        problem = f"no file here matches {wildcard!r}. Check the pattern, or run `gpuaug pack`."
        raise fault(problem, folder)
    return [files.join(folder, name) for name in names]


def splits_in(*patterns: str) -> dict[str, list[str]]:
    """The shards, by their names without the numbers. Braces say themselves which are meant."""
    splits: dict[str, list[str]] = {}
    for name in chain(*map(_shards, patterns)):
        splits.setdefault(_split_of(name), []).append(name)
    for names in () if "{" in "".join(patterns) else splits.values():
        numbers = {int(found[1]) for name in names if (found := re.search(r"(\d+)\.tar$", name))}
        if gaps := sorted({number + 1 for number in numbers} - numbers)[:-1]:
            problem = f"the numbers of these shards skip {shown(gaps)}. Fetch any that are missing."
            report("unreadable", names[:1], problem)
    return splits


def _split_of(shard: str) -> str:
    return re.sub(r"[-_]?\d*\.tar(\?.*)?$", "", shard).rpartition("/")[2]


def _all_in(folder: str) -> list[str]:
    names = _matching(folder, "*.tar")
    sets = set(map(_split_of, names))
    if len(sets) > 1 and any(name.lower().startswith(files.SPLITS) for name in sets):
        problem = f"this mixes the splits {sorted(sets)}. Name one, as in 'train-*.tar'."
        advise(problem, folder)
    return names
