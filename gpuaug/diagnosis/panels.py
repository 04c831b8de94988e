"""Decides which of a sample's annotations go on which of its images, and what its caption says."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch

from gpuaug.diagnosis.entries import Entry

Classes = Sequence[str] | Mapping[int, str] | None

_LABEL_WORDS = ("label", "class", "categor", "target", "name")
_NO_LABELS = ("iscrowd", "area", "difficult", "id", "ids")


@dataclass
class Panel:
    """An image or depth map, or None for a blank, with what is drawn over it."""

    base: Entry | None
    size: tuple[int, int]
    overlays: list[Entry] = field(default_factory=list)


def panels_of(sample: Sequence[Entry]) -> list[Panel]:
    panels = [Panel(entry, _size(entry)) for entry in sample if entry.kind == "image"]
    for entry in sample:
        if entry.kind == "depth":
            panels.append(Panel(entry, _size(entry)))
    for entry in sample:
        if entry.kind in ("mask", "masks"):
            fitting = [panel for panel in panels if panel.size == _size(entry)]
            home = _home(entry, fitting, sample)
            if home is None or any(other.kind in ("mask", "masks") for other in home.overlays):
                panels.append(home := Panel(home.base if home else None, _size(entry)))
            home.overlays.append(entry)
    for entry in sample:
        if entry.kind in ("boxes", "points") and (home := _home(entry, panels, sample)):
            home.overlays.append(entry)
    return panels


def _size(entry: Entry) -> tuple[int, int]:
    return entry.value.shape[-2], entry.value.shape[-1]


def _home(entry: Entry, panels: list[Panel], sample: Sequence[Entry]) -> Panel | None:
    def closeness(panel: Panel) -> tuple[int, ...]:
        if panel.base is None:
            return (-1,)
        is_image = panel.base.kind == "image"
        return (is_image, *_kinship(entry, panel.base, sample))

    return max(panels, key=closeness, default=None)


def _kinship(entry: Entry, other: Entry, sample: Sequence[Entry]) -> tuple[int, ...]:
    """Higher for the same geometry, then a nearer place in the nest, then the same view."""
    geometries = entry.look[1], other.look[1]
    pairs = zip(entry.path, other.path, strict=False)
    paths = [one.path for one in sample]
    ahead = paths.index(entry.path) - paths.index(other.path)
    return (
        None in geometries or geometries[0] == geometries[1],
        len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))),
        entry.path[-1:] == other.path[-1:],
        ahead > 0,
        -abs(ahead),
    )


def labels_of(boxes: Entry, sample: Sequence[Entry]) -> list[Any] | None:
    """The nearest entry with a whole number or a name for each box."""
    count = boxes.value.numel() // 4
    found = []
    for entry in sample:
        rows = _label_rows(entry.value) if not entry.kind else None
        is_excluded = entry.name in _NO_LABELS or entry.name.endswith("image_id")
        if rows is not None and len(rows) == count and not is_excluded:
            _, nearness, same_view, *order = _kinship(entry, boxes, sample)
            found.append(((nearness, _is_label(entry), same_view, order), rows))
    return max(found, key=lambda one: one[0])[1] if found else None


def _label_rows(value: Any) -> list[Any] | None:
    if isinstance(value, torch.Tensor):
        return value.tolist() if value.ndim == 1 and not value.is_floating_point() else None
    return value if isinstance(value, list) else None


def _is_label(entry: Entry) -> bool:
    return any(word in entry.name for word in _LABEL_WORDS)


def class_name(label: Any, classes: Classes) -> str:
    if isinstance(classes, Mapping):
        return str(classes.get(label, label))
    is_listed = classes is not None and isinstance(label, int) and 0 <= label < len(classes)
    return str(classes[label] if classes is not None and is_listed else label)


def caption_of(sample: Sequence[Entry], classes: Classes) -> str:
    """The sample's numbers and texts. With no key to tell, the last whole number is its class."""
    values = [(entry, _scalar(entry.value)) for entry in sample if not entry.kind]
    has_targets = any(entry.kind not in ("", "image") for entry in sample)
    unnamed = [entry for entry, value in values if type(value) is int and not entry.name]
    parts = []
    for entry, value in values:
        is_class = _is_label(entry) or (not has_targets and any(entry is e for e in unnamed[-1:]))
        if isinstance(value, float):
            parts.append(f"{value:.3g}")
        elif value is not None:
            parts.append(class_name(value, classes if is_class else None))
        elif isinstance(entry.value, torch.Tensor) and not has_targets:
            parts += _soft_label(entry.value, classes)
    return "  ".join(parts)


def _scalar(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item() if value.ndim == 0 else None
    return value if isinstance(value, str | numbers.Real) else None


def _soft_label(shares: torch.Tensor, classes: Classes) -> list[str]:
    """The two largest shares, if these are the probabilities that MixUp makes."""
    if shares.ndim != 1 or not shares.is_floating_point() or not abs(shares.sum() - 1) < 0.01:
        return []
    top = shares.float().topk(min(2, len(shares)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return [f"{class_name(label, classes)}: {share:.0%}" for label, share in pairs if share > 0]
