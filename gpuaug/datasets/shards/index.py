"""What a shard holds, and where.

`gpuaug pack` puts an index at the head of each shard. Any other tar is read through once, and its
index is kept on disk in the same form.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import tarfile
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from gpuaug._errors import BadSample
from gpuaug._machine import home
from gpuaug.codecs.limits import limits
from gpuaug.datasets.findings import shown
from gpuaug.storage.failures import check_size
from gpuaug.storage.sources import blocks
from gpuaug.storage.sources.archive_index import (
    RangeFile,
    clean_name,
    damaged,
    ends_well,
    name_encoding,
    open_tar,
    refuse_compressed,
)
from gpuaug.storage.sources.reading import absolute

INDEX_NAME = "__index__"
"""WebDataset's readers pass over a name between double underscores."""
OWNER = "gpuaug"
"""Of the index. A tar that was unpacked and made again has another, and other offsets."""
VERSION = 1
TAR_END = bytes(2 * tarfile.BLOCKSIZE)

_LABELS = (".cls", ".txt", ".json")
_MOST_LABEL_BYTES = 1 << 16
_FIRST_READ = 1 << 16


@dataclass
class Index:
    """A shard's files in order. Offsets count from where the shard's own index ends, if it has one.

    `labels` has the bytes of each small label, as Latin-1, so that making a sample reads nothing.
    `length` is that of all that follows the index. `notes` are what `pack` knew of the dataset.
    """

    names: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    length: int = 0
    version: int = VERSION

    def add(self, name: str, offset: int, size: int, file: IO[bytes]) -> None:
        """`file` stands at the member's first byte."""
        is_label = name.lower().endswith(_LABELS) and size <= _MOST_LABEL_BYTES
        self.names.append(name)
        self.offsets.append(offset)
        self.sizes.append(size)
        self.labels.append(file.read(size).decode("latin-1") if is_label else None)

    def encoded(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()


def padded(size: int) -> int:
    return size + -size % tarfile.BLOCKSIZE


def read_index(name: str) -> tuple[blocks.Shard, Index, int]:
    """A shard, its index, and the byte from which that counts."""
    shard, start = blocks.open_shard(name, _FIRST_READ)

    def read_range(first: int, count: int) -> bytes:
        is_at_hand = min(first + count, shard.version.size) <= len(start) or shard.is_whole
        return start[first : first + count] if is_at_hand else shard.read_range(first, count)

    size = len(start) if shard.is_whole else shard.version.size
    shard = shard._replace(version=shard.version._replace(size=size))
    try:
        head = tarfile.TarInfo.frombuf(start[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        refuse_compressed(start)
        raise damaged(f"it starts with {shown(start[:16])}, which no tar of files does") from None
    if (head.name, head.uname) == (INDEX_NAME, OWNER):
        check_size(head.size)
        index = _parsed(read_range(tarfile.BLOCKSIZE, head.size))
        base = tarfile.BLOCKSIZE + padded(head.size)
        if index is not None and base + index.length == size:
            return shard, index, base
    kept = _kept_at(shard, start)
    with contextlib.suppress(OSError):
        if shard.version.stamp and (index := _parsed(kept.read_bytes())):
            return shard, index, 0
    index = _scanned(RangeFile(read_range, size))
    if shard.version.stamp:
        _keep(kept, index)
    return shard, index, 0


def _parsed(data: bytes) -> Index | None:
    """None if it is damaged, or of another version."""
    try:
        index = Index(**json.loads(data))
        counts = {len(index.names), len(index.offsets), len(index.sizes), len(index.labels)}
    except (ValueError, TypeError, RecursionError):
        return None
    return index if index.version == VERSION and len(counts) == 1 else None


def _scanned(ranges: RangeFile) -> Index:
    index = Index()
    try:
        with io.BufferedReader(ranges, 2 * blocks.BLOCK_BYTES) as file, open_tar(file) as archive:
            for entry in archive:
                _note(index, entry, file)
            if ends_well(file, archive):
                return index
            problem = "it does not end as a tar should"
    except BadSample as error:
        if not error.problem.startswith("the archive is damaged"):
            raise
        problem = "a header is not valid"
    except (tarfile.TarError, ValueError, LookupError) as error:
        if ranges.failure:  # tarfile can report a failed read as damage.
            raise ranges.failure from None
        problem = str(error)
    last = f"at or after its member {shown(index.names[-1])}" if index.names else "at its start"
    raise damaged(f"{last}, {problem}")


def _note(index: Index, entry: tarfile.TarInfo, file: IO[bytes]) -> None:
    name = clean_name(entry.name)
    if entry.isdir():
        return
    if not entry.isreg() or entry.issparse():
        raise BadSample(
            f"its member {shown(name)} is a link or a special file. Make the shard again, with "
            "`tar --dereference --hard-dereference`."
        )
    if (count := len(index.names)) >= limits.max_archive_members:
        raise limits._exceeded("max_archive_members", f"the shard has over {count:,} members")
    file.seek(entry.offset_data)
    if name != INDEX_NAME:
        index.add(name, entry.offset_data, entry.size, file)
        return
    check_size(entry.size)
    if stale := _parsed(file.read(entry.size)):
        index.notes = stale.notes


def _kept_at(shard: blocks.Shard, start: bytes) -> Path:
    identity = ascii((absolute(shard.name), shard.version, name_encoding())).encode()
    key = hashlib.sha256(identity + start[:_FIRST_READ]).hexdigest()
    return home() / f"shards-v{VERSION}" / f"{key}.json"


def _keep(path: Path, index: Index) -> None:
    """It only saves time, so a disk that is full or read-only is no error."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "index").write_bytes(index.encoded())
            os.replace(Path(folder, "index"), path)
