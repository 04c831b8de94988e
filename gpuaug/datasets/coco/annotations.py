"""Parses a COCO file into arrays, without ever holding its annotations as Python objects."""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Hashable
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.datasets.base import class_name
from gpuaug.datasets.coco import masks as coco_masks
from gpuaug.datasets.findings import reading, report, shown
from gpuaug.datasets.packed import Blobs, Texts
from gpuaug.datasets.reading.text import decoded, number, parse_json, side_length, whole_number
from gpuaug.storage import read_bytes

_XYWH = 1
"""The `bbox_mode` that detectron2 has for COCO's own boxes."""


class _Row(int):
    """What stands for an annotation in the parsed document: its row, or -1 if it is left out."""


class _Ids(Texts):
    """Ids as the file has them, be they numbers or text."""

    def _item(self, index: int) -> Any:
        return json.loads(super()._item(index))


class CocoFile:
    """The file's images and categories, and its annotations as columns in the file's order."""

    def __init__(self, source: str, *, with_masks: bool) -> None:
        self._source, self._with_masks = source, with_masks
        self.boxes, self.areas = array("d"), array("f")
        self.categories, self.crowds = array("q"), array("b")
        self.shapes, self.points = Blobs(), Blobs()
        self._owners = array("q")
        self._shapeless: list[Any] = []
        self._owner_numbers: dict[Hashable, int] = {}
        document = parse_json(decoded(read_bytes(source)), self._take_annotation)
        self._read_images(_section(document, "images"))
        self._read_categories(_section(document, "categories", optional=True))
        self._group(_section(document, "annotations", optional=True))

    def _take_annotation(self, entry: dict[str, Any]) -> Any:
        if "image_id" not in entry or "category_id" not in entry:
            return entry
        with reading(self._source):
            try:
                if (box := _box(entry)) is None:
                    self._shapeless.append(entry.get("id"))
                    return _Row(-1)
                self._append(entry, box)
            except BadSample as error:
                raise BadSample(f"annotation {shown(entry.get('id'))}: {error.problem}") from None
            return _Row(len(self._owners) - 1)
        return _Row(-1)

    def _append(self, entry: dict[str, Any], box: list[float]) -> None:
        area = entry.get("area")
        area = box[2] * box[3] if area in (None, "") else number(area, "area")
        category = whole_number(entry["category_id"], "category_id")
        is_crowd = number(entry.get("iscrowd") or 0, "iscrowd") != 0
        shape = coco_masks.pack(entry.get("segmentation")) if self._with_masks else b""
        points = array("f", _numbers(entry.get("keypoints") or [], "keypoints"))
        owner = _key(entry["image_id"], "image_id")
        self._owners.append(self._owner_numbers.setdefault(owner, len(self._owner_numbers)))
        self.boxes.extend((box[0], box[1], box[0] + box[2], box[1] + box[3]))
        self.areas.append(area)
        self.categories.append(category)
        self.crowds.append(is_crowd)
        self.shapes.append(shape)
        self.points.append(points.tobytes())

    def _read_images(self, entries: list[Any]) -> None:
        self.file_names, self.ids, sizes = Texts(), _Ids(), array("q")
        self.image_numbers: dict[Hashable, int] = {}
        for position, entry in enumerate(entries):
            what = f"images[{position}]"
            key = _key(_entry(entry, what).get("id"), f"{what}.id")
            if self.image_numbers.setdefault(key, position) != position:
                raise BadSample(f"two images have the id {shown(key)}. Give each its own.")
            self.file_names.append(_file_name(entry, what))
            self.ids.append(json.dumps(entry["id"] if isinstance(entry["id"], str) else key))
            sizes.extend(side_length(entry.get(s), f"{what}.{s}") for s in ("height", "width"))
        if not entries:
            raise BadSample("the file lists no images. Export it again.")
        self.sizes = np.array(sizes).reshape(-1, 2)

    def _read_categories(self, entries: list[Any]) -> None:
        self.names: dict[int, str] = {}
        self.point_names: list[list[str]] = []
        for position, entry in enumerate(entries):
            what = f"categories[{position}]"
            category = whole_number(_entry(entry, what).get("id"), f"{what}.id")
            name = class_name(str(entry.get("name") or category))
            if self.names.setdefault(category, name) != name:
                raise BadSample(f"two categories have the id {category}. Give each its own.")
            if isinstance(points := entry.get("keypoints"), list) and points:
                self.point_names.append(list(map(str, points)))
        if not entries:
            self.names = {category: str(category) for category in set(self.categories)}

    def _group(self, entries: list[Any]) -> None:
        """Set `rows`, the annotations in the order of their images, and each image's `counts`."""
        for position, entry in enumerate(entries):
            if type(entry) is not _Row:
                raise BadSample(
                    f"annotations[{position}] lacks an image_id or a category_id. Give a file of "
                    "objects, such as instances_*.json, not one of captions or panoptic segments."
                )
        if self._shapeless:
            problem = (
                f"{len(self._shapeless):,} annotation(s), with the ids {shown(self._shapeless)}, "
                "have no bbox, segmentation or keypoints, so they are left out."
            )
            report("box", [self._source], problem)
        rows = np.array(entries, np.int64)
        rows = rows[rows >= 0]
        known = [self.image_numbers.get(key, -1) for key in self._owner_numbers]
        images = np.array(known, np.int64)[np.asarray(self._owners)[rows]]
        categories = np.asarray(self.categories)[rows]
        is_named = np.isin(categories, list(self.names))
        for category in np.unique(categories[~is_named]):
            problem = f"category_id {category} is used, but is not among the categories. Add it."
            report("annotation", [self._source], problem, fatal=True)
        if lost := [key for key in self._owner_numbers if key not in self.image_numbers]:
            problem = (
                f"image_id {shown(lost)} is not among the images, so its objects are left out."
            )
            report("unpaired", [self._source], problem, fatal=not (images >= 0).any())
        keep = is_named & (images >= 0)
        self.rows = rows[keep][np.argsort(images[keep], kind="stable")]
        self.counts = np.bincount(images[keep], minlength=len(self.sizes))


def _section(document: Any, key: str, *, optional: bool = False) -> list[Any]:
    section = document.get(key) if isinstance(document, dict) else None
    # A misspelt section must not pass for an absent one.
    if optional and not any(
        name.strip().lower() in (key, key[:-1]) and document[name] for name in document
    ):
        return []
    if not isinstance(section, list):
        raise BadSample(
            f"there is no list named {key!r} at the top. A COCO file holds 'images', "
            "'annotations' and 'categories'; export it in that format."
        )
    return section


def _entry(entry: Any, what: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise BadSample(f"{what} is {shown(entry)}, but must be an object with an id. Mend it.")
    return entry


def _key(value: Any, what: str) -> int | str:
    """An image's id. One file may write the same id as 7, 7.0 and "7"."""
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"0|[1-9][0-9]{0,17}", value) else value
    return value if type(value) is int else whole_number(value, what)


def _file_name(entry: dict[str, Any], what: str) -> str:
    name = entry.get("file_name")
    if not name and isinstance(url := entry.get("coco_url"), str):
        name = "/" + "/".join(url.partition("?")[0].split("/")[-2:])  # As LVIS names them.
    if not isinstance(name, str) or not name.strip():
        raise BadSample(f"{what} has no file_name. Add it.")
    return name.strip()


def _numbers(values: Any, what: str) -> list[float]:
    if not isinstance(values, list):
        raise BadSample(f"{what} is {shown(values)}, but must be a list of numbers. Mend it.")
    return [number(value, f"a value of {what}") for value in values]


def _box(entry: dict[str, Any]) -> list[float] | None:
    """The xywh box, which some tools leave to be found from the mask or the keypoints."""
    box = None
    # A box under another name must not pass for an absent one.
    if entry.get("bbox") or any("box" in key.lower() and entry[key] for key in entry):
        if len(box := _numbers(entry.get("bbox"), "bbox")) != 4:
            raise BadSample(f"bbox is {shown(box)}, but must be [x, y, width, height]. Mend it.")
        if entry.get("bbox_mode", _XYWH) != _XYWH:
            raise BadSample(
                f"bbox_mode is {shown(entry['bbox_mode'])}, so its bbox is not COCO's "
                f"[x, y, width, height]. Convert it, and set bbox_mode to {_XYWH} or leave it out."
            )
        if any(box):  # Zeros stand in for none.
            return box
    values = _numbers(entry.get("keypoints") or [], "keypoints")
    points = [values[at : at + 2] for at in range(0, len(values) - 2, 3) if values[at + 2]]
    points = coco_masks.outline(entry.get("segmentation")) or points
    if not points:
        return box
    x, y = zip(*points, strict=True)
    return [min(x), min(y), max(x) - min(x), max(y) - min(y)]
