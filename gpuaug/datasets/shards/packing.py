"""Writes a dataset's splits as shards: all of them, or none."""

from __future__ import annotations

import io
import os
import re
import tarfile
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuaug.datasets import pairing
from gpuaug.datasets.base import FileDataset
from gpuaug.datasets.detection import BACKGROUND
from gpuaug.datasets.findings import collecting, fault
from gpuaug.datasets.image_folder import ImageFolder
from gpuaug.datasets.layouts import Part, PlainImages
from gpuaug.datasets.reading import files
from gpuaug.datasets.segmentation import SegmentationFolder
from gpuaug.datasets.shards.encoding import Files, Settings, encode
from gpuaug.datasets.shards.index import INDEX_NAME, OWNER, TAR_END, Index, padded
from gpuaug.datasets.voc import Voc

SHARD_BYTES = 256 << 20
# WebDataset's usual buffer shuffles this many. Above it, an order by class would show in batches.
_MOST_IN_ORDER = 1000
_UNSPLIT = "shard"
_Sample = tuple[str, Files]


class Split(NamedTuple):
    name: str
    dataset: FileDataset
    indices: Sequence[int]


def splits_of(parts: Iterable[Part]) -> list[Split]:
    found: list[Split] = []
    for name, dataset in _numbered_alike(list(parts)):
        inner = {name: range(len(dataset.images))} if name else _inner_splits(dataset)
        for own, indices in inner.items():
            own = _plain(own) or _UNSPLIT
            while own.lower() in (split.name.lower() for split in found):
                own += "_"
            found.append(Split(own, dataset, indices))
    return found


def _numbered_alike(parts: list[Part]) -> Iterator[tuple[str, FileDataset]]:
    """A split that lacks a class would number the others differently."""
    datasets = [build() for _, build in parts]
    sets = [set(dataset.classes) - {BACKGROUND} for dataset in datasets]
    # Folders that share no class with any other split, as in test/unlabelled, stand apart.
    shared = [
        own
        for dataset, own in zip(datasets, sets, strict=True)
        if isinstance(dataset, Voc)
        or (isinstance(dataset, ImageFolder) and sum(bool(own & other) for other in sets) > 1)
    ]
    classes = sorted(set().union(*shared))
    for (name, build), dataset, own in zip(parts, datasets, sets, strict=True):
        yield name, build(classes=classes) if own in shared and len(own) < len(classes) else dataset


def _inner_splits(dataset: FileDataset) -> dict[str, Any]:
    """The samples of each split, in the layouts that read all their splits as one dataset."""
    if not isinstance(dataset, SegmentationFolder | Voc | PlainImages):
        return {"": range(len(dataset.images))}
    root, listed = dataset.root, dict[str, str]()
    task = "Main" if isinstance(dataset, Voc) else "Segmentation"
    for split in () if isinstance(dataset, PlainImages) else ("test", "val", "train"):
        if source := pairing.split_file(root, split, task):
            listed |= dict.fromkeys(_listed(source, dataset.images), split)
    found: dict[str, list[int]] = {}
    for index, path in enumerate(dataset.images):
        folders = (name for name in path[len(root) :].split("/") if name.lower() in files.SPLITS)
        found.setdefault(listed.get(path) or next(folders, ""), []).append(index)
    return found


def _listed(source: str, images: Sequence[str]) -> list[str]:
    folder = files.parent(os.path.commonprefix(list(images)))  # noqa: RUF071
    with collecting():  # A list may name images that this task has no labels for.
        chosen = pairing.listed(source, folder, (path[len(folder) + 1 :] for path in images))
    return [f"{folder}/{name}" for name in chosen]


def _plain(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII).strip("_")[:64]


def check_out(out: Path) -> None:
    if taken := next(out.glob("*.tar"), None):
        problem = f"it has shards already, such as {taken.name}. Remove them, or name a new folder."
        raise fault(problem, str(out))


def pack(splits: list[Split], out: Path, settings: Settings, threads: int) -> dict[str, list[Path]]:
    """The shards of each split. None takes its name until all are whole and on the disk."""
    out.mkdir(parents=True, exist_ok=True)
    keys, written = _keys(splits, settings), dict[str, list[Path]]()
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=out) as folder:
        for split in splits:
            notes: dict[str, Any] = {"keys": keys, "classes": split.dataset.classes}
            if isinstance(split.dataset, SegmentationFolder):
                notes["fill"] = split.dataset._template._fill
            paths = written[split.name] = []
            with closing(_samples(split, settings, threads)) as samples:
                for parts in _shards((done.result() for done in samples), notes):
                    paths.append(out / f"{split.name}-{len(paths):06d}.tar")
                    _write(Path(folder, paths[-1].stem), parts)
        check_out(out)
        with ExitStack() as undo:
            for path in chain(*written.values()):
                undo.callback(path.unlink, missing_ok=True)
                os.replace(Path(folder, path.stem), path)
            undo.pop_all()
    return written


def _write(path: Path, parts: list[bytes]) -> None:
    with open(path, "wb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())  # A drive may report that it is full only now.


def _keys(splits: list[Split], settings: Settings) -> dict[str, str]:
    """The one key of all images, and that of all masks, so that any samples make a batch."""
    names = (split.dataset.images[index] for split in splits for index in split.indices)
    is_jpeg = [files.has_extension(name, ".jpg", ".jpeg", ".jpe", ".jfif") for name in names]
    key = "jpg" if settings.quality or 2 * sum(is_jpeg) >= len(is_jpeg) else "png"
    return dict.fromkeys(("jpg", "png", "npy"), key) | {"mask.npy": "mask.png"}


def _samples(
    split: Split, settings: Settings, threads: int
) -> Generator[Future[_Sample], None, None]:
    def named(index: int) -> _Sample:
        stem = files.without_extension(split.dataset.images[index].rpartition("/")[2])
        return f"{index:08d}_{_plain(stem)}", encode(split.dataset, index, settings)

    indices = split.indices
    if len(indices) > _MOST_IN_ORDER:
        indices = np.random.default_rng(0).permutation(indices).tolist()
    return files.in_threads(named, indices, f"Packing {split.name}", threads, 0)


def _shards(samples: Iterable[_Sample], notes: Any) -> Iterator[list[bytes]]:
    """The bytes of each shard. One is held whole, since its index goes first."""
    index, parts = Index(notes=notes), list[bytes]()
    for name, members in samples:
        if index.length >= SHARD_BYTES:
            yield _finished(index, parts)
            index = Index(notes=notes)
            parts.clear()  # The caller still holds this list.
        for ending, data in members.items():
            parts += _member(member := f"{name}.{ending}", data)
            index.add(member, index.length + tarfile.BLOCKSIZE, len(data), io.BytesIO(data))
            index.length += tarfile.BLOCKSIZE + padded(len(data))
    yield _finished(index, parts)


def _finished(index: Index, parts: list[bytes]) -> list[bytes]:
    index.length += len(TAR_END)
    parts[:0] = _member(INDEX_NAME, index.encoded())
    parts.append(TAR_END)
    return parts


def _member(name: str, data: bytes) -> list[bytes]:
    header = tarfile.TarInfo(name)
    header.size, header.uname = len(data), OWNER
    return [header.tobuf(tarfile.USTAR_FORMAT), data, bytes(padded(len(data)) - len(data))]
