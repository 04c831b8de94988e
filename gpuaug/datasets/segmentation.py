"""Images and masks in two folders, and Cityscapes' layout of them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Unpack

import torch

from gpuaug.datasets import pairing
from gpuaug.datasets.base import FileDataset, Options
from gpuaug.datasets.findings import fault, report
from gpuaug.datasets.packed import Pairs, Paths
from gpuaug.datasets.reading import files
from gpuaug.samples.maps import Mask

IMAGE_FOLDERS = ("images", "JPEGImages", "imgs", "image", "img", "img_dir")
MASK_FOLDERS = (
    "masks", "SegmentationClass", "mask", "labels", "label", "annotations", "ann_dir", "gt",
    "segmentations",
)  # fmt: skip
_NOT_MASKS = re.compile(
    r"ima?g|rgb|depth|disp|normal|thermal|infra|^n?ir$|thumb|vi[sz]|preview|overlay|pred|test",
    re.IGNORECASE,
)
IGNORED = 255
_SCORED = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole",
    19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky",
    24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle",
    33: "bicycle",
}  # fmt: skip
_TRAIN_IDS = dict.fromkeys([*range(34), IGNORED], IGNORED) | {
    label_id: train_id for train_id, label_id in enumerate(_SCORED)
}


class SegmentationFolder(FileDataset):
    """Images and masks paired by name, as `(image, mask)`.

    Give the two folders, or one root that holds `images/` and `masks/` or the like. `1.jpg` pairs
    with `1.png`, `1_mask.png` and other usual forms, or with `1{mask_suffix}.png`. An image with
    no mask is an error unless `skip_unpaired`. `fill`, `remap`, `default`, `threshold`, `dtype`
    and `channel_dim` are those of `gpuaug.Mask`; `fill` is 0, or 255 in Pascal VOC's layout.
    """

    def __init__(
        self,
        images: files.PathLike,
        masks: files.PathLike | None = None,
        *,
        split: str | None = None,
        mask_suffix: str | None = None,
        skip_unpaired: bool = False,
        fill: float | None = None,
        remap: Mapping[Any, int] | None = None,
        default: int | None = None,
        threshold: float | None = None,
        dtype: torch.dtype = torch.int64,
        channel_dim: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(files.dataset_root(images), **options)
        folders = _folders(self.root, None if masks is None else files.dataset_root(masks), split)
        # Pascal VOC keeps the images of all its tasks in one folder.
        is_voc = folders.masks.rpartition("/")[2] == "SegmentationClass"
        if fill is None:
            fill = IGNORED if is_voc and dtype != torch.bool and not (remap or threshold) else 0
        ids: dict[str, Any] = {"remap": remap, "default": default, "threshold": threshold}
        self._template = Mask("", fill=fill, dtype=dtype, channel_dim=channel_dim, **ids)
        skip_unpaired = skip_unpaired or (is_voc and folders.split_file is None)
        self.images, self.masks = _paired(folders, mask_suffix, skip_unpaired)
        self.samples = Pairs(self.images, self.masks)

    def _sample(self, index: int) -> tuple[Any, Any]:
        image, path = self.samples[index]
        mask = self._template._copy()  # A new one would check `remap` again, which is costly.
        mask._source = path
        return self._image(image), mask


class _Folders(NamedTuple):
    images: str
    masks: str
    split_file: str | None = None
    chosen_in: str | None = None
    """The root in which the two were found, if the caller did not name them."""


def _folders(root: str, masks: str | None, split: str | None) -> _Folders:
    whole = _inside(root) if masks is None else _Folders(root, masks)
    if split is None:
        return whole
    for name in files.split_names(split):
        images, labels = (files.first_existing(folder, [name]) for folder in whole[:2])
        if images and images == labels:
            return _inside(images)
        if images and labels:
            return whole._replace(images=images, masks=labels)
    above = root if masks is None else files.parent(root)
    source = pairing.split_file(above, split, "Segmentation")
    if source is None:
        raise fault(f"there is no folder or list for the split {split!r}. Check its name.", root)
    return whole._replace(split_file=source)


def _inside(root: str) -> _Folders:
    images, masks = (
        files.first_existing(root, [*names, *map(str.capitalize, names)])
        for names in (IMAGE_FOLDERS, MASK_FOLDERS)
    )
    return _Folders(images, masks, chosen_in=root) if images and masks else _Folders(root, root)


def _report_rivals(folders: _Folders, images: list[str]) -> None:
    """Masks were chosen by their folder's name. Say which other folders would pair as well."""
    if (root := folders.chosen_in) is None or "/SegmentationClass" in folders.masks:
        return
    taken = [path.removeprefix(f"{root}/").lower().partition("/")[0] for path in folders[:2]]
    wanted, rivals = _bare_names(images), []
    for name in files.visible_folders(root):
        if name.lower() not in (*taken, *files.SPLITS) and not _NOT_MASKS.search(name):
            found = filter(files.is_image_name, files.visible_files(f"{root}/{name}"))
            rivals += [name] * (2 * len(wanted & _bare_names(list(found))) >= len(wanted))
    problem = (
        f"these are taken for the masks, but the folders {rivals} pair with the images too. Name "
        "the one that you mean, as in SegmentationFolder(images, masks)."
    )
    report("ambiguous", [folders.masks] if rivals else [], problem)


def _bare_names(names: list[str]) -> set[str]:
    """Without their folders, and the words that mark them as images or masks."""
    keys = [pairing.without_image_word, pairing.without_mask_word]
    keys += map(pairing.without_ending, pairing.shared_endings(names)[-1:])
    return {posixpath.basename(min((key(name) for key in keys), key=len)) for name in names}


def _names(folders: _Folders, suffix: str | None) -> tuple[list[str], list[str]]:
    images = list(files.image_files(folders.images))
    if folders.images != folders.masks:
        masks = list(files.image_files(folders.masks))
        return images, [name for name in masks if not suffix or _has_suffix(name, suffix)]
    masks = [n for n in images if (_has_suffix(n, suffix) if suffix else pairing.is_mask_name(n))]
    if not masks:
        raise fault(
            "found no images/ and masks/ folders here, and no files such as 1_mask.png. Give both "
            "folders, as in SegmentationFolder(images, masks), or pass split= or mask_suffix=.",
            folders.images,
        )
    taken = set(masks)
    return [name for name in images if name not in taken], masks


def _has_suffix(name: str, suffix: str) -> bool:
    return name.endswith(suffix) or files.without_extension(name).endswith(suffix)


def _paired(folders: _Folders, suffix: str | None, skip_unpaired: bool) -> tuple[Paths, Paths]:
    images, masks = _names(folders, suffix)
    rules = _suffix_rules(suffix) if suffix else [*pairing.MASK_NAME]
    # The images may have a suffix of their own, as 01_test.tif has beside 01_manual1.gif.
    rules += [(pairing.without_ending(end), rules[-1][1]) for end in pairing.shared_endings(images)]
    partners, _ = pairs = pairing.pair(images, masks, rules, folders.masks)
    if not partners:
        raise fault(
            f"none of the {len(images)} image(s), such as {images[:2]}, has the name of one of the "
            f"{len(masks)} mask(s), such as {masks[:2]}. Check both folders, or pass mask_suffix=.",
            folders.images,
        )
    _report_rivals(folders, images)
    if folders.split_file:
        images = pairing.listed(folders.split_file, folders.images, images)
    return pairing.paths_of_pairs(images, pairs, folders[:2], "mask", skip_unpaired)


def _suffix_rules(suffix: str) -> list[tuple[pairing.Key, pairing.Key]]:
    def stem(name: str) -> str:
        return (name if name.endswith(suffix) else files.without_extension(name))[: -len(suffix)]

    def loose_stem(name: str) -> str:
        return pairing.loose_name(f"{stem(name)}.png").rstrip("_-. ")

    return [(files.without_extension, stem), (pairing.without_image_word, loose_stem)]


class Cityscapes(SegmentationFolder):
    """`root/leftImg8bit` and `root/gtFine`, as `(image, mask)` with train ids 0 to 18.

    Every other class becomes 255, which is also the fill. The coarse labels serve where a split
    has no fine ones. The folders may still be in the archives that they were downloaded in.
    """

    def __init__(
        self, root: files.PathLike, split: str = "train", **options: Unpack[Options]
    ) -> None:
        root = files.dataset_root(root)
        folder = partial(_cityscapes_folder, root, split)
        images, masks = folder("leftImg8bit"), folder("gtFine") or folder("gtCoarse")
        if not (images and masks):
            raise fault(
                f"found no leftImg8bit/{split} and gtFine/{split} here. Give the folder that holds "
                "both, and a split such as 'train' or 'val'.",
                root,
            )
        quality = files.parent(masks).rpartition("/")[2]
        has_label_ids = any(name.endswith("_labelIds.png") for name in files.visible_files(masks))
        super().__init__(
            images,
            masks,
            mask_suffix=f"_{quality}_{'labelIds' if has_label_ids else 'labelTrainIds'}",
            fill=IGNORED,
            remap=_TRAIN_IDS if has_label_ids else None,
            **options,
        )
        self.root, self.split = root, split
        self._name_classes(_SCORED.values())


def _cityscapes_folder(root: str, split: str, part: str) -> str | None:
    downloads = (f"{part}_trainvaltest", f"{part}_trainextra", part)
    wrappers = ("", *(f"{name}{ending}/" for name in downloads for ending in ("", ".zip")))
    names = [f"{wrapper}{part}/{name}" for name in files.split_names(split) for wrapper in wrappers]
    return files.first_existing(root, names)
