"""Decodes a dataset's files whole, and checks its labels against them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.formats import doubt
from gpuaug.codecs.types import Header, Reading
from gpuaug.datasets.base import FileDataset
from gpuaug.datasets.detection import DetectionDataset
from gpuaug.datasets.findings import Finding, collecting
from gpuaug.datasets.shards.dataset import Shards
from gpuaug.plan.geometry import Size
from gpuaug.samples.annotations import Boxes
from gpuaug.samples.leaves import Image
from gpuaug.samples.maps import Mask
from gpuaug.storage import name_of, read_bytes
from gpuaug.storage.opened import EncodedImage

_SLACK = 1.0
"""Pixels by which a box may overhang, since tools round differently."""
_OUTLIER_GAP = 32
_MOST_IDS = 4096


class Inspected(NamedTuple):
    findings: list[Finding]
    mask: str | None = None
    ids: tuple[float, ...] = ()


def inspect(dataset: FileDataset | Shards, of_masks: Reading | None, index: int) -> Inspected:
    """`of_masks` replaces the dataset's own reading of its masks."""
    if isinstance(dataset, Shards):
        return _inspect_packed(dataset, of_masks, index)
    findings = list[Finding]()
    size = _image_size(dataset._image(dataset.images[index]), findings)
    if isinstance(dataset, DetectionDataset):
        objects, image, source = dataset._objects, dataset.images[index], dataset._sources[index]
        corners = objects.corners[rows := objects.rows(index)]
        corners = corners * (size[::-1] * 2) if objects.relative and size else corners
        masks = dataset._leaves(index, rows).get("masks")
        findings += _check_objects(corners, masks, objects.size(index), size, image, source)
    elif hasattr(dataset, "samples") and isinstance(target := dataset._sample(index)[1], Mask):
        return _inspect_mask(target, of_masks, size, dataset._orient, findings)
    return Inspected(findings)


def _inspect_packed(shards: Shards, of_masks: Reading | None, index: int) -> Inspected:
    try:
        sample = shards[index]
    except BadSample as error:
        return Inspected([Finding("annotation", str(error.source), error.problem)])
    findings, name = list[Finding](), _packed_name(shards, index)
    sizes = [_image_size(each, findings) for each in sample.values() if isinstance(each, Image)]
    size, label, target = next(iter(sizes), None), sample.get("cls", 0), sample.get("json")
    if shards.classes and label >= len(shards.classes):
        problem = f"its class is {label}, but the shards name {len(shards.classes)} classes."
        findings.append(Finding("annotation", name, problem))
    if isinstance(target, dict) and isinstance(boxes := target.get("boxes"), Boxes):
        masks, stated = target.get("masks"), boxes._canvas
        findings += _check_objects(boxes._corners, masks, stated, size, name, "its JSON")
    if mask := next((each for each in sample.values() if isinstance(each, Mask)), None):
        return _inspect_mask(mask, of_masks, size, shards._image._orient, findings)
    return Inspected(findings)


def _packed_name(shards: Shards, index: int) -> str:
    return name_of(
        f"{shards._block_list[shards._block_of[index]].shard.name}/{shards.names[index]}"
    )


def unlike_samples(shards: Shards) -> Iterator[Finding]:
    """Those whose keys are not the usual ones, and so could not share a batch with the rest."""
    for usual, _ in Counter(map(shards._keys, range(len(shards)))).most_common(1):
        for index in range(len(shards)):
            if (keys := shards._keys(index)) != usual:
                problem = f"it has the keys {sorted(keys)}, but most have {sorted(usual)}."
                yield Finding("unpaired", _packed_name(shards, index), problem)


def _image_size(image: Any, findings: list[Finding]) -> Size | None:
    """None if it cannot be decoded, which is added to `findings`."""
    try:
        reading = image._reading._replace(mode="unchanged")
        return _size(_decoded(image._source, reading, findings)[0], image._orient)
    except BadSample as error:
        findings.append(Finding("unreadable", name_of(image._source), error.problem))
        return None


def _decoded(path: str, reading: Reading, findings: list[Finding]) -> tuple[Header, np.ndarray]:
    """A file's header and pixels. What it warns of is added to `findings`."""
    data = read_bytes(path)
    with collecting():  # Opening warns of the first doubtful file only.
        opened = EncodedImage(name_of(path), data, reading)
    if said := doubt(opened.header, reading):
        findings.append(Finding("warning", name_of(path), said))
    with collecting(path) as warned:
        pixels = np.asarray(opened.patch().pixels)
    findings += warned
    return opened.header, pixels


def _size(header: Header, orient: bool) -> Size:
    is_turned = orient and header.orientation >= 5
    return (header.width, header.height) if is_turned else (header.height, header.width)


def _inspect_mask(
    mask: Any,
    reading: Reading | None,
    image_size: Size | None,
    orient: bool,
    findings: list[Finding],
) -> Inspected:
    name, reading = name_of(mask._source), reading or mask._reading
    try:
        header, pixels = _decoded(mask._source, reading, findings)
    except BadSample as error:
        kind = "mask ids" if "remap" in error.problem else "unreadable"
        return Inspected([*findings, Finding(kind, name, error.problem)])
    if image_size not in (None, size := _size(header, orient)):
        problem = f"the mask has size {size}, but its image has {image_size} (height, width)."
        findings.append(Finding("size", name, problem))
    if header.format.lower() == "jpeg" and reading.threshold is None:
        problem = "the mask is a JPEG, whose compression invents ids. Use PNG, or a threshold."
        return Inspected([*findings, Finding("mask ids", name, problem)])
    return Inspected(findings, name, _distinct(pixels))


def _distinct(pixels: np.ndarray) -> tuple[float, ...]:
    values = pixels.ravel()
    # Only the first pixel of each run is sorted.
    starts = np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])
    return tuple(np.unique(starts[starts == starts])[:_MOST_IDS].tolist())


def _check_objects(
    corners: np.ndarray, masks: Any, stated: Size | None, size: Size | None, image: str, source: str
) -> Iterator[Finding]:
    image, source = name_of(image), name_of(source)
    if size and stated and stated != size:
        hint = " Check its EXIF orientation." if stated == size[::-1] else ""
        problem = f"the image has size {size}, but {source} states {stated} (height, width).{hint}"
        yield Finding("size", image, problem)
    for box in corners.tolist():
        if flaw := _box_problem(box, size or stated):
            written = [round(value, 2) for value in box]
            yield Finding("box", image, f"the box {written} (xyxy) in {source} {flaw}.")
    try:
        if masks is not None and stated == size:
            masks._source.patch((0, 0, 1, 1))
    except BadSample as error:
        yield Finding("annotation", image, f"in {source}, {error.problem}")


def _box_problem(box: list[float], size: Size | None) -> str | None:
    left, top, right, bottom = box
    if right < left or bottom < top:
        return "is inverted"
    if size and max(-left, -top, right - size[1], bottom - size[0]) > _SLACK:
        return f"is out of bounds for the image's size {size} (height, width)"
    return None


class MaskIds:
    """The ids in each mask. Which are unexpected may only be clear once all have been seen."""

    def __init__(self) -> None:
        self.counts: Counter[float] = Counter()
        self._masks: dict[tuple[float, ...], list[str]] = {}

    def add(self, mask: str, ids: tuple[float, ...]) -> None:
        self.counts.update(ids)
        self._masks.setdefault(ids, []).append(mask)

    def unexpected(self, classes: int | None, ignored: Collection[int]) -> Iterator[Finding]:
        seen = sorted(value for value in self.counts if value not in ignored)
        if classes is None:
            wrong, reason = self._outliers(seen), "unlike the other masks (see --classes)"
        else:
            wrong = {value for value in seen if value % 1 or not 0 <= value < classes}
            reason = f"outside 0 to {classes - 1}"
        for ids, masks in self._masks.items():
            if found := sorted(wrong.intersection(ids)):
                listed = ", ".join(map(str, found[:12])) + " and more" * (len(found) > 12)
                problem = f"the mask holds the id(s) {listed}, {reason}."
                yield from (Finding("mask ids", mask, problem) for mask in masks)

    def _outliers(self, seen: list[float]) -> set[float]:
        """Ids that few masks hold, and that lie far above the ids below them."""
        total = sum(map(len, self._masks.values()))
        rare = max(total / 10, min(total - 1, 1))
        outliers, last = set(), 0.0
        for value in seen:
            if value % 1 or (value - last > _OUTLIER_GAP and self.counts[value] <= rare):
                outliers.add(value)
            else:
                last = value
        return outliers
