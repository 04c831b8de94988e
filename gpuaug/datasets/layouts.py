"""Tells which kind of dataset a path holds, and opens every part of it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Unpack

from gpuaug.datasets import pairing, segmentation, yolo
from gpuaug.datasets.base import FileDataset, Options
from gpuaug.datasets.coco import dataset as coco
from gpuaug.datasets.findings import fault
from gpuaug.datasets.image_folder import ImageFolder
from gpuaug.datasets.lists.dataset import ImageList
from gpuaug.datasets.packed import Paths
from gpuaug.datasets.reading import files
from gpuaug.datasets.shards.dataset import Shards, splits_in
from gpuaug.datasets.shards.index import INDEX_NAME
from gpuaug.datasets.voc import Voc
from gpuaug.datasets.yolo.config import CONFIG_ENDINGS, find_config
from gpuaug.storage import exists, read_bytes

LAYOUTS = (
    "images",
    "classes",
    "list",
    "segmentation",
    "cityscapes",
    "coco",
    "voc",
    "yolo",
    "shards",
)
Part = tuple[str, Callable[..., Any]]
"""The name of a split, which is empty for a whole dataset, and what builds it."""

_MASK_FOLDERS = {name.lower() for name in segmentation.MASK_FOLDERS}
_IMAGE_FOLDERS = {name.lower() for name in segmentation.IMAGE_FOLDERS}
_SHARD_PATTERN = re.compile(r"[*}][^/]*\.tar(?:\?|$)|-\*$")
_SHARD_NAME = re.compile(r"(?:^|[-_./])0\d{4,}\.tar(?:\?|$)")
_LIST_EXTENSIONS = (".txt", ".csv", ".tsv", ".lst", ".list")


class PlainImages(FileDataset):
    """Every image below a folder, or one image."""

    def __init__(self, root: str, **options: Unpack[Options]) -> None:
        super().__init__(root, **options)
        below = (f"{root}/{name}" for name in files.image_files(root))
        self.images = Paths([root] if files.has_picture_ending(root) else below)
        if not self.images:
            raise fault("there are no images here. Give a dataset's folder or its list.", root)


def names_shards(path: str) -> bool:
    """Whether it is a pattern, or numbered as shards are. Those may be too damaged to list."""
    return bool(_SHARD_PATTERN.search(path) or (_SHARD_NAME.search(path) and exists(path)))


def detect(path: str, second: str | None = None) -> str:
    """One of `LAYOUTS`. `second` holds masks, annotations or a list's images."""
    for name in filter(None, (path, second)):
        if not exists(name):
            raise fault("there is no such file or folder. Check the path.", name)
        if layout := _layout_of_file(name):
            return layout
    if second is not None:
        return "segmentation"
    return _layout_of_folder(path, list(files.visible_files(path)))


def _layout_of_file(name: str) -> str | None:
    if files.has_extension(name, ".json"):
        return "coco"
    if files.has_extension(name, *CONFIG_ENDINGS):
        return "yolo"
    if files.has_extension(name, *_LIST_EXTENSIONS):
        return "list"
    return "images" if files.has_picture_ending(name) else None


def _layout_of_folder(root: str, names: list[str]) -> str:
    images = list(filter(files.is_image_name, names))
    stems = set(map(_stem, images))
    partners = [name for name in names if _stem(name) in stems and not yolo.NOT_LABELS.search(name)]
    if _holds_shards(root, names, images):
        return "shards"
    if any(name.endswith("_leftImg8bit.png") for name in images) and any("gt" in n for n in images):
        return "cityscapes"
    if any(files.has_extension(name, ".xml") for name in partners):
        return "voc"
    if any(files.has_extension(name, ".txt") for name in partners):
        return "yolo"
    if _holds_coco_file(root, names):
        return "coco"
    folders = {part.lower() for name in images for part in name.split("/")[:-1][:2]}
    if (folders & _IMAGE_FOLDERS and folders & _MASK_FOLDERS) or _has_masks_beside(images):
        return "segmentation"
    tops = sorted({name.partition("/")[0] if "/" in name else "" for name in images})
    if splits := files.splits_among(tops):
        return "classes" if splits == tops and all(n.count("/") > 1 for n in images) else "images"
    return "classes" if len(tops) > 1 and "" not in tops else "images"


def _holds_shards(root: str, names: list[str], images: list[str]) -> bool:
    """Any tar may hold a dataset of another layout, so a shard needs some sign of being one."""
    if not files.has_extension(root, ".tar"):
        return not images and any(name.endswith(".tar") and "/" not in name for name in names)
    stems = {name.partition(".")[0] for name in images}
    return INDEX_NAME in names or any(name.removesuffix(".cls") in stems for name in names)


def _stem(name: str) -> str:
    return files.without_extension(name.rpartition("/")[2])


def _holds_coco_file(root: str, names: list[str]) -> bool:
    documents = (name for name in names if files.has_extension(name, ".json"))
    return any(
        "instances" in name or b'"category_id"' in read_bytes(f"{root}/{name}").replace(b"\0", b"")
        for name in islice(documents, 4)
    )


def _has_masks_beside(images: list[str]) -> bool:
    masks = sum(map(pairing.is_mask_name, images))
    names = set(map(pairing.loose_name, images))
    paired = sum(pairing.without_mask_word(n) in names for n in images if pairing.is_mask_name(n))
    return 2 * paired > masks > len(images) / 4


def parts(layout: str, path: str, second: str | None, **options: Any) -> Iterator[Part]:
    """What builds each split, so that a fault in one does not hide the others."""
    if layout == "images":
        yield "", partial(PlainImages, path, **options)
    elif layout == "classes":
        # "train" may be a class among others.
        roots = _split_roots(path)
        for root in roots if 0 < len(roots) == len(files.visible_folders(path)) else [path]:
            yield root[len(path) + 1 :], partial(ImageFolder, root, **options)
    elif layout == "list":
        is_swapped = second is not None and _layout_of_file(second) == "list"
        source, images = (second, path) if second and is_swapped else (path, second)
        yield "", partial(ImageList, source, images, **options)
    elif layout == "coco":
        is_root = second is None and _layout_of_file(path) is None
        found: list[str | None] = [*coco.annotation_files(path)] if is_root else []
        for file in found or [second]:
            name = _stem(file).removeprefix("instances_") if file and found else ""
            if name == "_annotations.coco":  # Roboflow has one in each split's folder.
                name = files.parent(str(file))[len(path) + 1 :]
            yield name, partial(coco.Coco, path, file, **options)
    elif layout == "yolo":
        config = second if second and _layout_of_file(path) is None else path
        splits: list[str | None] = [*find_config(config).splits]
        for split in splits or [None]:
            yield split or "", partial(yolo.Yolo, config, split, **options)
    elif layout == "shards":
        for split, shards in splits_in(*filter(None, (path, second))).items():
            yield split, partial(Shards, shards, orient=options["orient"])
    elif layout == "cityscapes":
        for split in _cityscapes_splits(path) or ["train"]:
            yield split, partial(segmentation.Cityscapes, path, split, **options)
    elif layout == "voc":
        for root in _split_roots(path) or [path]:
            yield root[len(path) + 1 :], partial(Voc, root, **options)
    else:
        for root in [path] if second else _split_roots(path) or [path]:
            name = root[len(path) + 1 :]
            yield name, partial(segmentation.SegmentationFolder, root, second, **options)


def _split_roots(root: str) -> list[str]:
    return [f"{root}/{name}" for name in files.splits_among(files.visible_folders(root))]


def _cityscapes_splits(root: str) -> list[str]:
    found = (re.search("(?:^|/)leftImg8bit/([^/]+)/", name) for name in files.visible_files(root))
    return sorted({match[1] for match in found if match} & {*files.SPLITS, "train_extra"})
