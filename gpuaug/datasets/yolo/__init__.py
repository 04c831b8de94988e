"""Objects in YOLO's text format: boxes, polygons, poses and rotated boxes."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.types import Reading
from gpuaug.datasets import pairing
from gpuaug.datasets.base import class_numbers
from gpuaug.datasets.coco import masks as coco_masks
from gpuaug.datasets.detection import DetectionDataset, DetectionOptions, Objects, starts_of
from gpuaug.datasets.findings import fault, naming, reading, report, shown
from gpuaug.datasets.lists.cells import unquoted
from gpuaug.datasets.packed import Paths
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.resolver import Resolver
from gpuaug.datasets.reading.text import lines_of
from gpuaug.datasets.yolo.config import Config, find_config, mirrored_points, of_split, point_shape
from gpuaug.datasets.yolo.labels import FOR_POSES, Labels, check_pose, check_rotated
from gpuaug.plan.geometry import Size
from gpuaug.plan.points import areas
from gpuaug.samples.annotations import Keypoints
from gpuaug.samples.maps import Masks
from gpuaug.samples.sources import InMemory
from gpuaug.samples.tracks import Plan, Track
from gpuaug.storage import exists, name_of

NOT_LABELS = re.compile(rf"(?i)(?:^|/)(?:classes|readme[^/]*|{'|'.join(files.SPLITS)})\.txt$")
_VALUE_BYTES = 4
_IMAGES = ("images", "Images", "IMAGES")


class Yolo(DetectionDataset):
    """A YOLO dataset's root, its YAML or .data file, or one split's images, as `(image, target)`.

    A target has "boxes" (xyxy pixels), "labels", "iscrowd" and "image_id". `split` is "train" by
    default, where there are splits. Labels are the files' class numbers, or count up from
    `first_label`. An image with no label file has no objects.

    Every kind of row gives its upright box. On request, polygons also give "masks", poses give
    "keypoints", whose `flip_pairs` default to flip_idx, and `rotated` boxes come as xyxyxyxy.
    """

    def __init__(
        self,
        root: files.PathLike,
        split: str | None = None,
        *,
        classes: Sequence[str] | None = None,
        first_label: int | None = None,
        masks: bool = False,
        keypoints: bool = False,
        flip_pairs: Sequence[tuple[int, int]] | None = None,
        rotated: bool = False,
        **options: Unpack[DetectionOptions],
    ) -> None:
        config = find_config(files.dataset_root(root))
        super().__init__(config.root, **options)
        self.images = Paths()
        self._sources: Paths = Paths()
        split, places = _places(config, split)
        for place in places:
            for image, label_file in _paired(place, config.root):
                self.images.append(image)
                self._sources.append(label_file)
        # The labels of a test split are often withheld.
        if not (any(self._sources) or (self.images and split.lower() in files.split_names("test"))):
            raise fault(
                f"found {len(self.images)} image(s), but no label file for any. Those of "
                "images/train/1.jpg belong in labels/train/1.txt, or beside it.",
                config.root,
            )
        names = config.names if classes is None else dict(enumerate(class_numbers(classes)))
        with naming(config.root):
            check = self._ask_for(config, masks, keypoints, rotated, flip_pairs)
        labels = Labels(self._sources, names, config.pose is not None, check)
        names = names or {label: str(label) for label in range(max(labels.ids, default=0) + 1)}
        columns = {
            "labels": self._number_classes(names, labels.ids, first_label),
            "iscrowd": np.zeros(len(labels.ids), np.int64),
        }
        objects = Objects(starts_of(labels.counts), labels.corners, columns, relative=True)
        self._values, self._rows = labels.values, np.flatnonzero(self._set_objects(objects))
        if masks or keypoints:
            self._mind_bare_boxes("polygon" if masks else "points")

    def _ask_for(
        self, config: Config, masks: bool, keypoints: bool, rotated: bool, flip_pairs: Any
    ) -> Callable[[list[float]], None] | None:
        """Settle what a target holds. Returns the check of a row, if its values are needed."""
        self._has_masks, self._point_shape = masks, None
        self._format, self.flip_pairs = "xyxyxyxy" if rotated else "xyxy", list(flip_pairs or ())
        if config.pose and (masks or rotated):
            raise BadSample("by kpt_shape the rows are poses, so only keypoints=True applies.")
        if not keypoints:
            return check_rotated if rotated else (lambda values: None) if masks else None
        if config.pose is None:
            raise BadSample(f"keypoints=True needs to know the points of a row. {FOR_POSES}")
        self._point_shape = point_shape(config.pose)
        if flip_pairs is None:
            self.flip_pairs = mirrored_points(config.pose, config.root)
        return partial(check_pose, shape=self._point_shape)

    def _mind_bare_boxes(self, lacking: str) -> None:
        is_bare = self._values.lengths()[self._rows] < 6 * _VALUE_BYTES
        if len(is_bare) and is_bare.all():
            raise fault(f"no row has its {lacking}, only a box. Ask for boxes alone.", self.root)
        sources = [self._sources[at] for at in self._objects.owners(is_bare & self._has_masks)]
        report("annotation", sources, "a row has no polygon, so its mask is empty. Mend the row.")

    def _written(self, rows: slice) -> list[np.ndarray]:
        return [np.frombuffer(self._values[row], np.float32) for row in self._rows[rows].tolist()]

    def _coordinates(self, rows: slice) -> np.ndarray:
        boxes = self._objects.corners[rows]
        if self._format == "xyxy":
            return boxes
        corners = boxes[:, (0, 1, 2, 1, 2, 3, 0, 3)]
        for row, values in zip(corners, self._written(rows), strict=True):
            row[:] = values if len(values) == 8 else row
        # Tools start anywhere and go either way round. torchvision's corners go clockwise.
        is_reversed = areas(corners.reshape(-1, 4, 2).T) < 0
        return np.where(is_reversed[:, None], corners[:, (0, 1, 6, 7, 4, 5, 2, 3)], corners)

    def _leaves(self, index: int, rows: slice) -> dict[str, Any]:
        if self._has_masks:
            name = f"the masks of {name_of(self.images[index])}"
            return {"masks": _Polygons(self._written(rows), name)}
        if self._point_shape is None:
            return {}
        count, width = self._point_shape
        points = np.zeros((rows.stop - rows.start, count, 3))
        for own, values in zip(points, self._written(rows), strict=True):
            if len(values) > 4:
                own[:, 2] = (values[4:].reshape(count, width)[:, :2] >= 0).all(1)
                own[:, :width] = values[4:].reshape(count, width)
        return {"keypoints": _Poses(points, flip_pairs=self.flip_pairs)}


class _Poses(Keypoints):
    """Points in fractions of an image, whose size is known only once the loader has opened it."""

    def _in_pixels(self, size: Size) -> Keypoints:
        return Keypoints(self._points * (*size[::-1], 1), flip_pairs=self._flip_pairs)


class _Polygons(Masks):
    """The same for masks. Until then they have no size, and so take their image's."""

    def __init__(self, outlines: list[np.ndarray], name: str) -> None:
        self._source = InMemory(np.zeros((0, 0, len(outlines)), np.uint8), name)
        self._outlines, self._reading = outlines, Reading("labels")

    def _track(self) -> Track:
        return Plan([super()._track()], [b""]).tracks[0]  # It says so if there is no image.

    def _in_pixels(self, size: Size) -> Masks:
        outlines = (o.reshape(-1, 2) * size[::-1] if len(o) > 5 else o[:0] for o in self._outlines)
        shapes = [bytearray(coco_masks.pack(outline.ravel().tolist())) for outline in outlines]
        return coco_masks.drawn_masks(shapes, size, self._name())


def _places(config: Config, split: str | None) -> tuple[str, list[str]]:
    """The split's name, and the folders or lists of images that make it up."""
    if places := of_split(config.splits, split or "train"):
        return split or "train", places
    if split is None and len(config.splits) <= 1:
        whole = files.first_existing(config.root, _IMAGES) or config.root
        name = posixpath.basename(config.root.removesuffix("/images"))
        return next(iter(config.splits.items()), (name, [whole]))
    forms = [f"images/{split}", f"{split}/images", f"{split}", f"{split}.txt"]
    if split and (place := files.first_existing(config.root, forms)):
        return split, [place]
    raise fault(
        f"there is no split {split or 'train'!r}, only {list(config.splits)}. Pass one as split=.",
        config.root,
    )


def _paired(place: str, root: str) -> Iterator[tuple[str, str]]:
    """Each image with its label file, or with "" if it has none."""
    if not exists(place):
        raise fault(
            "there is no such file or folder, nor one in the dataset that can only mean it. Mend "
            "the split's path in the YAML file.",
            place,
        )
    is_list = files.has_extension(place, ".txt")
    for folder, images in (_listed(place, root) if is_list else _found(place)).items():
        label_folder = _label_folder(folder)
        texts = [
            name for name in files.visible_files(label_folder) if files.has_extension(name, ".txt")
        ]
        partners, lone = pairing.pair(dict.fromkeys(images), texts, pairing.SAME_NAME, folder)
        lone = [f"{label_folder}/{name}" for name in lone if not NOT_LABELS.search(name)]
        report(
            "unpaired", [] if is_list else lone, "this label file has no image, so it is left out."
        )
        for image in images:
            yield (
                f"{folder}/{image}",
                f"{label_folder}/{partners[image]}" if image in partners else "",
            )


def _found(place: str) -> dict[str, list[str]]:
    folder = files.first_existing(place, _IMAGES) or place
    return {folder: list(files.image_files(folder))}


def _listed(source: str, root: str) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    resolver = Resolver(files.parent(source), root, files.parent(root), ".", copies=True)
    with reading(source):
        for line, text in lines_of(source):
            if (written := unquoted(text.strip().strip(",;"))) and not written.startswith("#"):
                folder, name = posixpath.split(resolver.resolve(written))
                if not files.is_image_name(name):
                    raise BadSample(f"line {line}: {shown(text)} names no image. Mend the line.")
                folders.setdefault(folder, []).append(name)
    return folders


def _label_folder(images: str) -> str:
    # A relative path may start inside images/.
    for path in (images, os.path.abspath(images)) if os.path.isdir(images) else (images,):
        parts = re.fullmatch("(?is)(.*)/images/(.*)", f"/{path}/")
        for name in ("labels", "Labels", "LABELS"):
            if parts and exists(folder := f"{parts[1]}/{name}/{parts[2]}"[1:-1]):
                return folder
    return files.first_existing(images, ["labels"]) or images
