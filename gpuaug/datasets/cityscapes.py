"""Cityscapes, with the 19 classes that its benchmark scores."""

from __future__ import annotations

from typing import Unpack

from gpuaug.datasets.base import Options
from gpuaug.datasets.findings import fault
from gpuaug.datasets.reading import files
from gpuaug.datasets.segmentation import SegmentationFolder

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


class Cityscapes(SegmentationFolder):
    """`root/leftImg8bit` and `root/gtFine`, as `(image, mask)` with train ids 0 to 18.

    Every other class becomes 255, which is also the fill. The coarse labels serve where a split
    has no fine ones. The folders may still be in the archives that they were downloaded in.
    """

    def __init__(
        self, root: files.PathLike, split: str = "train", **options: Unpack[Options]
    ) -> None:
        root = files.dataset_root(root)
        images = _folder(root, split, "leftImg8bit")
        masks = _folder(root, split, "gtFine") or _folder(root, split, "gtCoarse")
        if not (images and masks):
            raise fault(
                f"found no leftImg8bit/{split} and gtFine/{split} here. Give the folder that holds "
                "both, and a split such as 'train' or 'val'.",
                root,
            )
        quality = files.parent(masks).rpartition("/")[2]
        has_label_ids = any(name.endswith("_labelIds.png") for name in files.image_files(masks))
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


def _folder(root: str, split: str, part: str) -> str | None:
    downloads = (f"{part}_trainvaltest", f"{part}_trainextra", part)
    wrappers = ("", *(f"{name}{ending}/" for name in downloads for ending in ("", ".zip")))
    names = [f"{wrapper}{part}/{name}" for name in files.split_names(split) for wrapper in wrappers]
    return files.first_existing(root, names)
