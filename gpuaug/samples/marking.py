"""Finds the leaves in a sample, and puts a slot for each result in their place."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuaug._errors import BadSample, Misuse
from gpuaug.samples import nest
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.leaves import Group, Image, Leaf, Mask, Masks, PixelLeaf
from gpuaug.samples.nest import SCALARS, Path
from gpuaug.samples.sources import InMemory, is_pil_image
from gpuaug.samples.tracks import file_key
from gpuaug.storage.types import Reading, Source

Marks = Mapping[Any, Callable[[Any], Any]]
"""The loader's `leaves`: what to call on the entry at each key, position or tuple of them."""

DEFAULT_FIELDS = ("labels", "area", "iscrowd", "masks", "keypoints")


class Slot:
    """A place in a sample that planning fills: a leaf's, or that of rows which follow boxes.

    `results` gets one entry for each view: a `Job` for pixels, or the finished value.
    """

    __slots__ = ("fields", "group", "leaf", "path", "results", "rows", "strangers", "viewed")

    def __init__(self, leaf: Leaf | None, path: Path, group: int, rows: Any = None) -> None:
        self.leaf, self.path, self.group, self.rows = leaf, path, group, rows
        self.results: list[Any] = []
        self.viewed = False
        # For boxes: the siblings that follow them, and those of their length that do not.
        self.fields: Sequence[tuple[Any, Slot]] = ()
        self.strangers: Sequence[Any] = ()


class Marked(NamedTuple):
    """A sample with a `Slot` for each leaf. With no `slots`, `nest` is the sample itself.

    `arrays` has the place and shape of each array or tensor that could be pixels, but is no leaf.
    """

    nest: Any
    slots: list[Slot]
    arrays: Sequence[tuple[Path, tuple[int, ...]]] = ()

    def files(self) -> dict[Hashable, tuple[Source, Reading]]:
        """What must be opened for this sample, under the keys that `plan_sample` looks for."""
        return {
            file_key(leaf): (leaf._source, leaf._reading)
            for slot in self.slots
            if isinstance(leaf := slot.leaf, PixelLeaf) and not isinstance(leaf._source, InMemory)
        }


def mark(
    sample: Any, marks: Marks | None = None, *, implicit: bool = True, recording: bool = False
) -> Marked:
    """`implicit` lets tv_tensors, and the only PIL image, count as leaves with no marking.

    While `recording` a transform in `__getitem__`, groups stay, and PIL images may yet be marked.
    """
    for key, make in marks.items() if marks else ():
        sample = _with_mark(sample, key if isinstance(key, tuple) else (key,), make, key)
    if type(sample) is tuple and len(sample) == 2 and type(sample[1]) in SCALARS:
        image = sample[0]  # The commonest sample takes a short cut, since users wait for this.
        if type(image) is Image and image._family is None:
            slot = Slot(image, (0,), 0)
            return Marked((slot, sample[1]), [slot])
    marker = _Marker(implicit, keep_groups=recording)
    marked = marker.visit(sample, (), 0)
    if len(marker.slots) > 1 and not recording:
        _refuse_possible_masks(marker.slots)
    return Marked(marked, marker.slots, marker.arrays)


def _refuse_possible_masks(slots: list[Slot]) -> None:
    images = [(slot.path, slot.leaf) for slot in slots if isinstance(slot.leaf, Image)]
    unmarked = [(path, image) for path, image in images if image._unmarked]
    # Crops that transforms made of one PIL image count as that one.
    distinct = {image._unmarked if image._history else path for path, image in unmarked}
    if len(distinct) < 2:
        # Beside a marked image, one with a palette is most likely its mask.
        beside_marked = len(unmarked) < len(images)
        unmarked = [(p, image) for p, image in unmarked if image._paletted and beside_marked]
    if unmarked:
        places, last = " and ".join(nest.describe(path) for path, _ in unmarked), unmarked[-1][0]
        raise Misuse(
            f"the sample has several images, and a PIL image with no marking may be a mask "
            f"({places}). Wrap each in gpuaug.Image or gpuaug.Mask, or give the loader "
            f"leaves={{{last if len(last) > 1 else last[0]!r}: gpuaug.Mask}}."
        )


def _with_mark(node: Any, path: Path, make: Callable[[Any], Any], key: Any) -> Any:
    if not path:
        return make(node)
    keys, values = nest.entries(node) or ((), ())
    position = nest.position_of(path[0], node, keys)
    if position is None:
        raise Misuse(
            f"leaves= names {key!r}, but the sample has only {list(keys)} there. Use its keys or "
            "positions, with a tuple of them for a nested entry."
        )
    changed = list(values)
    changed[position] = _with_mark(values[position], path[1:], make, key)
    return nest.rebuild(node, keys, changed)


class _Marker:
    __slots__ = ("arrays", "groups", "implicit", "keep_groups", "slots")

    def __init__(self, implicit: bool, keep_groups: bool) -> None:
        self.implicit, self.keep_groups = implicit, keep_groups
        self.slots: list[Slot] = []
        self.arrays: list[tuple[Path, tuple[int, ...]]] = []
        self.groups = 0

    def visit(self, node: Any, path: Path, group: int) -> Any:
        if isinstance(node, Leaf):
            return self._slot(node if node._family is None else node._copy(), path, group)
        found = nest.entries(node)
        if found is not None:
            return self._visit_container(node, *found, path, group)
        if isinstance(node, Group):
            self.groups += 1
            inner = self.visit(node.nest, path, self.groups)
            return Group(inner) if self.keep_groups else inner
        leaf = _implicit_leaf(node, path) if self.implicit else None
        if leaf is not None:
            return self._slot(leaf, path, group)
        if isinstance(node, torch.Tensor | np.ndarray) and 2 <= node.ndim <= 3:
            self.arrays.append((path, tuple(node.shape)))
        return node

    def _slot(self, leaf: Leaf, path: Path, group: int) -> Slot:
        # Views made in __getitem__ are groups of their own.
        slot = Slot(leaf, path, group + (leaf._view << 16))
        self.slots.append(slot)
        return slot

    def _visit_container(
        self, node: Any, keys: Sequence[Any], values: Sequence[Any], path: Path, group: int
    ) -> Any:
        before = len(self.slots)
        visited = [
            value if type(value) in SCALARS else self.visit(value, (*path, key), group)
            for key, value in zip(keys, values, strict=True)
        ]
        if len(self.slots) == before:
            return node
        for slot in self.slots[before:]:
            if type(slot.leaf) is Boxes and not slot.leaf._stack and slot.path[:-1] == path:
                _tie_fields(slot, node, keys, visited)
        return nest.rebuild(node, keys, visited)


def _tie_fields(slot: Slot, node: Any, keys: Sequence[Any], values: list[Any]) -> None:
    """Find the siblings of some boxes that have a row for each, and give them slots."""
    boxes = slot.leaf
    assert isinstance(boxes, Boxes)
    count, fields = len(boxes._corners), []
    for key in DEFAULT_FIELDS if boxes._fields is None else boxes._fields:
        position = nest.position_of(key, node, keys)
        if position is None and boxes._fields is None:
            continue
        if position is None:
            raise Misuse(f"Boxes(fields=...) names {key!r}, but its siblings are {list(keys)}.")
        value = values[position]
        if (rows := _row_count(value)) != count:
            if boxes._fields is None and rows is None:
                continue  # Such as a whole-image label, or one person's points.
            raise BadSample(
                f"{key!r} has {rows or 'no'} row(s), but there are {count} box(es). Give it a "
                "row for each box, or leave it out of Boxes(fields=...)."
            )
        if not isinstance(value, Slot):
            value = values[position] = Slot(None, (*slot.path[:-1], key), slot.group, value)
        elif any(value is tied for other in values for _, tied in getattr(other, "fields", ())):
            raise Misuse(f"two sets of boxes both claim {key!r}. Give each its own fields=(...).")
        fields.append((key, value))
    slot.fields = fields
    if boxes._fields is None:
        tied = [slot, *(field for _, field in fields)]
        slot.strangers = [
            key
            for key, value in zip(keys, values, strict=True)
            if _row_count(value) == count and not any(value is other for other in tied)
        ]


def _row_count(value: Any) -> int | None:
    if isinstance(value, Slot):
        leaf = value.leaf
        if isinstance(leaf, Masks) and isinstance(leaf._source, InMemory):
            return leaf._source.channels
        if isinstance(leaf, Keypoints) and (leaf._points.ndim == 3 or not leaf._points.size):
            return len(leaf._points)
        return _row_count(value.rows)
    is_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if is_rows else None


def _implicit_leaf(node: Any, path: Path) -> Leaf | None:
    if isinstance(node, torch.Tensor):
        return None if type(node) is torch.Tensor else _from_tv_tensor(node, path)
    if not is_pil_image(node):
        return None
    image = Image(node)
    image._unmarked = (id(node), node.mode, node.size)
    image._paletted = node.copy() if node.mode == "P" else None
    return image


def _from_tv_tensor(tensor: Any, path: Path) -> Leaf | None:
    tv = sys.modules.get("torchvision.tv_tensors")
    if tv is None or not isinstance(tensor, tv.TVTensor):
        return None
    if isinstance(tensor, tv.Image):
        return Image(tensor)
    if isinstance(tensor, tv.Mask):
        if tensor.ndim == 3 and (len(tensor) != 1 or path[-1:] == ("masks",)):
            return Masks(tensor)
        dtype = tensor.dtype if tensor.dtype.is_floating_point else torch.int64
        return Mask(tensor, dtype=dtype, channel_dim=tensor.ndim == 3)
    leaf: Boxes | Keypoints
    if isinstance(tensor, tv.BoundingBoxes) and tensor.shape[-1] == 4:
        leaf = Boxes(tensor, format=tensor.format)
    elif isinstance(tensor, tv.KeyPoints):
        leaf = Keypoints(tensor)
    else:
        raise Misuse(
            f"{nest.describe(path)} is a video or a set of rotated boxes, which gpuaug cannot "
            "transform. Give a list of gpuaug.Image, or the corners as gpuaug.Keypoints."
        )
    leaf._canvas = (tensor.canvas_size[0], tensor.canvas_size[1])
    return leaf
