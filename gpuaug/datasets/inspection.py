"""Decodes a dataset's files whole, and checks its labels against them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.formats import doubt
from gpuaug.codecs.types import Header, Reading
from gpuaug.datasets.base import FileDataset
from gpuaug.datasets.detection import DetectionDataset
from gpuaug.datasets.findings import Finding, collecting
from gpuaug.plan.geometry import Size
from gpuaug.samples.leaves import Mask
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


def inspect(dataset: FileDataset, index: int) -> Inspected:
    path, findings, size = dataset.images[index], list[Finding](), None
    try:
        reading = Reading("unchanged", channel_axis=dataset._channel_axis)
        header, _ = _decoded(path, reading, findings)
        size = _size(header, dataset._orient)
    except BadSample as error:
        findings.append(Finding("unreadable", name_of(path), error.problem))
    if isinstance(dataset, DetectionDataset):
        findings += _check_objects(dataset, index, size)
    elif hasattr(dataset, "samples") and isinstance(target := dataset._sample(index)[1], Mask):
        of_mask = _inspect_mask(target, size, dataset._orient)
        return of_mask._replace(findings=findings + of_mask.findings)
    return Inspected(findings)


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


def _inspect_mask(mask: Mask, image_size: Size | None, orient: bool) -> Inspected:
    path, findings = str(mask._source), list[Finding]()
    name = name_of(path)
    try:
        header, pixels = _decoded(path, mask._reading, findings)
    except BadSample as error:
        kind = "mask ids" if "remap" in error.problem else "unreadable"
        return Inspected([Finding(kind, name, error.problem)])
    if image_size not in (None, size := _size(header, orient)):
        problem = f"the mask has size {size}, but its image has {image_size} (height, width)."
        findings.append(Finding("size", name, problem))
    if header.format.lower() == "jpeg" and mask._reading.threshold is None:
        problem = "the mask is a JPEG, whose compression invents ids. Use PNG, or a threshold."
        return Inspected([*findings, Finding("mask ids", name, problem)])
    return Inspected(findings, name, _distinct(pixels))


def _distinct(pixels: np.ndarray) -> tuple[float, ...]:
    values = pixels.ravel()
    # Only the first pixel of each run is sorted.
    starts = np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])
    return tuple(np.unique(starts[starts == starts])[:_MOST_IDS].tolist())


def _check_objects(dataset: DetectionDataset, index: int, size: Size | None) -> Iterator[Finding]:
    objects, image = dataset._objects, name_of(dataset.images[index])
    source, stated = name_of(dataset._sources[index]), objects.size(index)
    if size and stated and stated != size:
        hint = " Check its EXIF orientation." if stated == size[::-1] else ""
        problem = f"the image has size {size}, but {source} states {stated} (height, width).{hint}"
        yield Finding("size", image, problem)
    rows = objects.rows(index)
    corners = objects.corners[rows]
    if objects.relative and size:
        corners = corners * (size[::-1] * 2)
    for box in corners.tolist():
        if flaw := _box_problem(box, size or stated):
            written = [round(value, 2) for value in box]
            yield Finding("box", image, f"the box {written} (xyxy) in {source} {flaw}.")
    try:
        if (masks := dataset._leaves(index, rows).get("masks")) is not None and stated == size:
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
