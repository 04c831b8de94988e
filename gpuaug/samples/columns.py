"""Turns samples into tables: one nest for all the rows, with a column at each of its entries."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import length_hint
from typing import Any

import numpy as np
import torch

from gpuaug._errors import BadSample, Misuse, warn_once
from gpuaug.codecs.types import Reading, Source
from gpuaug.plan.rows import Unalike, common
from gpuaug.samples import nest
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.jobs import Results
from gpuaug.samples.leaves import Group, Image, Leaf, PixelLeaf
from gpuaug.samples.maps import Mask, Masks
from gpuaug.samples.nest import SCALARS, Path
from gpuaug.samples.sources import InMemory, is_pil_image
from gpuaug.samples.tracks import is_costly

Marks = Mapping[Any, Callable[[Any], Any]]
"""The loader's `leaves`: what to call on the entry at each key, position or tuple of them."""

DEFAULT_FIELDS = ("labels", "area", "iscrowd", "masks", "keypoints")
_NO_ROWS = re.compile("size|shape", re.IGNORECASE)
CLIPPED_ANYWAY = (
    "Boxes with clamping_mode=None are clipped to the canvas all the same. Wrap them in "
    "gpuaug.Boxes(boxes, format=boxes.format, clip=False) to leave them whole, or with clip=True."
)


class Column:
    """What every sample of a table holds at `path`.

    A container with leaves in it has `children`, and empty containers for its `values`. Planning
    gives results to the columns of leaves, and to those whose rows follow boxes.
    """

    children: dict[Any, Column] | None = None
    leaf: Any = None
    """For leaves, one that stands for all."""
    group = 0
    follows_boxes = False
    views = 0
    fields: Sequence[tuple[Any, Column]] = ()
    """For boxes, the siblings that follow them."""
    strangers: Sequence[tuple[Any, Column]] = ()
    """For boxes that name no fields, their other siblings."""

    def __init__(self, path: Path, values: Sequence[Any]) -> None:
        self.path, self.values = path, values

    @property
    def has_results(self) -> bool:
        return self.leaf is not None or self.follows_boxes

    def row_count(self, position: int) -> int | None:
        """How many objects this entry of one sample has rows for, if it has rows."""
        value = self.values[position]
        if self.leaf is not None:
            return value._row_count()
        is_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        return len(self.children or value) if is_rows else None

    def places_with_rows(self, position: int, count: int) -> Iterator[Path]:
        """The entries under this one that have `count` rows in a sample, and follow no boxes."""
        if self.children is not None:
            for child in self.children.values():
                yield from child.places_with_rows(position, count)
        elif self.follows_boxes or _NO_ROWS.search(str(self.path[-1:])):
            return
        elif self.row_count(position) == count:
            yield self.path
        elif isinstance(value := self.values[position], Mapping):
            for key, entry in value.items():
                yield from Column((*self.path, key), [entry]).places_with_rows(0, count)

    def adopt_labels(self) -> None:
        """Have boxes with no "labels" take the sibling that torchvision would sanitize."""
        counts = [len(leaf._corners) for leaf in self.values]
        named = [
            pair for pair in (*self.fields, *self.strangers) if "label" in str(pair[0]).lower()
        ]
        for key, field in named[:1]:
            if not field.follows_boxes and list(map(field.row_count, range(len(counts)))) == counts:
                self.fields = list(dict([*self.fields, (key, field)]).items())
                self.strangers = [pair for pair in self.strangers if pair[1] is not field]
                field.follows_boxes = True

    def sample(self, position: int, result: Callable[[Column], Any]) -> Any:
        """One sample's entry, with `result` for each column that has results."""
        if self.has_results:
            return result(self)
        value = self.values[position]
        if self.children is None:
            return value
        entries = [child.sample(position, result) for child in self.children.values()]
        return Group(*entries) if value is Group else nest.rebuild(value, [*self.children], entries)


class Table:
    """Samples that share a nest, and the `rows` that they have in their batch.

    `implicit` lets tv_tensors, and the only PIL image, count as leaves with no marking. While
    `recording` a transform in `__getitem__`, groups stay, and PIL images may yet be marked.
    """

    results: Results

    def __init__(
        self,
        samples: Sequence[Any],
        rows: list[int],
        implicit: bool = True,
        recording: bool = False,
    ) -> None:
        self.rows, self._implicit, self._recording, self._groups = rows, implicit, recording, 0
        self.leaves: list[Column] = []
        self.arrays: list[tuple[int, Path, tuple[int, ...]]] = []
        """The position, path and shape of each array that could be pixels but is no leaf."""
        self.nest = self._visit(samples, (), 0)
        if len(self.leaves) > 1 and not recording:
            _refuse_possible_masks([c for c in self.leaves if isinstance(c.leaf, Image)])
        self._with_files = [
            column.values
            for column in self.leaves
            if isinstance(column.leaf, PixelLeaf)
            and not all(isinstance(leaf._source, InMemory) for leaf in column.values)
        ]

    @property
    def has_files(self) -> bool:
        return bool(self._with_files)

    @property
    def is_costly(self) -> bool:
        """Whether planning works on pixels, and so is worth sharing between threads."""
        return any(is_costly(column.leaf._history) for column in self.leaves)

    def match_channels(self) -> None:
        """Make RGB of the PIL images in each column that mixes grey, colour, alpha or inks."""
        for column in (each for each in self.leaves if isinstance(each.leaf, Image)):
            modes = {leaf._pil_mode for leaf in column.values}
            if (
                len(modes) > 1
                and len({getattr(x._source, "channels", 3) for x in column.values}) > 1
            ):
                column.values[:] = [leaf._in_rgb() for leaf in column.values]  # type: ignore[index]
                column.leaf = column.values[0]

    def mind_whole_batch(self) -> None:
        """For a loader that does not batch: a list of images is then likely a batch already."""
        lists = [self.nest, *(self.nest.children or {}).values()]
        # A tuple is mostly one sample's views, unless as many labels lie beside it, as after zip.
        labels = (each.values[0] for each in lists[1:] if each.leaf is each.children is None)
        sizes = [length_hint(own) for own in labels if not isinstance(own, str | dict)]
        for column in (each for each in lists if each.children):
            kind, has_labels = type(column.values[0]), len(column.children or ()) in sizes
            if not (kind is list or (kind is tuple and column.path and has_labels)):
                continue
            depth = len(column.path)
            images = (c for c in self.leaves if isinstance(c.leaf, Image) and not c.group)
            if len({c.path[depth] for c in images if c.path[:depth] == column.path}) > 1:
                warn_once(
                    f"With batch_size=None, the images in {nest.describe(column.path)} are one "
                    "sample, and share their draws. Wrap each in gpuaug.Group, with its targets, "
                    "to have it draw its own; or wrap them all in one Group."
                )

    def files(self, position: int) -> dict[Hashable, tuple[Source, Reading]]:
        """What must be opened for one sample."""
        return {
            leaf._file_key(): (leaf._source, leaf._reading)
            for leaves in self._with_files
            if not isinstance((leaf := leaves[position])._source, InMemory)
        }

    def _visit(self, values: Sequence[Any], path: Path, group: int) -> Column:
        kinds, first = set(map(type, values)), values[0]
        if kinds <= SCALARS:
            return Column(path, values)
        # PIL has a class for each file format.
        if len(kinds) > 1 and not (self._implicit and all(map(is_pil_image, values))):
            return self._plain(values, path, list(map(type, values)))
        if isinstance(first, Leaf):
            return self._leaves(values, path, group)
        if self._implicit and _is_implicit_leaf(first):
            return self._visit([_implicit_leaf(value, path) for value in values], path, group)
        if isinstance(first, Group):
            self._groups += 1
            inner = self._visit([value.nest for value in values], path, self._groups)
            return _container(path, [Group], {0: inner}) if self._recording else inner
        if nest.entries(first) is None:
            return self._plain(values, path, ())
        try:
            keys, entries = nest.transposed(values)
        except Unalike as unalike:
            return self._plain(values, path, unalike.kinds)
        before = len(self.leaves)
        children = {
            k: self._visit(e, (*path, k), group) for k, e in zip(keys, entries, strict=True)
        }
        if len(self.leaves) == before:
            return Column(path, values)
        column = _container(path, nest.emptied(values, keys), children)
        for child in children.values():
            if type(child.leaf) is Boxes and not child.leaf._stack:
                _tie_fields(child, first, children)
        return column

    def _plain(self, values: Sequence[Any], path: Path, kinds: Sequence[Hashable]) -> Column:
        """Entries need to be alike only if they hold leaves."""
        for position, value in enumerate(values):
            for place, entry in nest.ends(value, path):
                if isinstance(entry, Leaf | Group) or (self._implicit and _is_implicit_leaf(entry)):
                    raise Unalike(kinds)
                if isinstance(entry, torch.Tensor | np.ndarray) and 2 <= entry.ndim <= 3:
                    self.arrays.append((position, place, tuple(entry.shape)))
        return Column(path, values)

    def _leaves(self, leaves: Sequence[Any], path: Path, group: int) -> Column:
        leaves = leaves[0]._matched(leaves)
        column = Column(path, [leaf if leaf._family is None else leaf._copy() for leaf in leaves])
        # Views made in __getitem__ are groups of their own.
        view, *_ = common([leaf._place() for leaf in leaves])
        column.leaf, column.group = column.values[0], group + (view << 16)
        self.leaves.append(column)
        return column


def _container(path: Path, empties: Sequence[Any], children: dict[Any, Column]) -> Column:
    column = Column(path, empties)
    column.children = children
    return column


def marked(sample: Any, marks: Marks) -> Any:
    for key, make in marks.items():
        sample = _with_mark(sample, key if isinstance(key, tuple) else (key,), make, key)
    return sample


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


def _refuse_possible_masks(columns: list[Column]) -> None:
    for images in zip(*(column.values for column in columns), strict=True):
        unmarked = [(c.path, im) for c, im in zip(columns, images, strict=True) if im._unmarked]
        # Crops that transforms made of one PIL image count as that one.
        if len({image._unmarked if image._history else path for path, image in unmarked}) < 2:
            # Beside a marked image, one with a palette is most likely its mask.
            beside_marked = len(unmarked) < len(images)
            unmarked = [
                (path, image) for path, image in unmarked if image._paletted and beside_marked
            ]
        if unmarked:
            places, last = (
                " and ".join(nest.describe(path) for path, _ in unmarked),
                unmarked[-1][0],
            )
            raise Misuse(
                f"the sample has several images, and a PIL image with no marking may be a mask "
                f"({places}). Wrap each in gpuaug.Image or gpuaug.Mask, or give the loader "
                f"leaves={{{last if len(last) > 1 else last[0]!r}: gpuaug.Mask}}."
            )


def _tie_fields(boxes: Column, container: Any, siblings: dict[Any, Column]) -> None:
    """Find the siblings of some boxes that have a row for each."""
    named, keys, fields = boxes.leaf._fields, list(siblings), []
    counts = [len(leaf._corners) for leaf in boxes.values]
    for key in DEFAULT_FIELDS if named is None else named:
        position = nest.position_of(key, container, keys)
        if position is None and named is None:
            continue
        if position is None:
            raise Misuse(f"Boxes(fields=...) names {key!r}, but its siblings are {keys}.")
        field = siblings[keys[position]]
        rows = list(map(field.row_count, range(len(counts))))
        if named is None and common([count is None for count in rows]):
            continue  # Such as a whole-image label, or one person's points.
        if rows != counts:
            raise BadSample(
                f"{key!r} has {rows[0] or 'no'} row(s), but there are {counts[0]} box(es). Give it "
                "a row for each box, or leave it out of Boxes(fields=...)."
            )
        if field.follows_boxes:
            raise Misuse(f"two sets of boxes both claim {key!r}. Give each its own fields=(...).")
        field.follows_boxes = True
        fields.append((key, field))
    boxes.fields = fields
    if named is None:
        tied = [boxes, *(field for _, field in fields)]
        boxes.strangers = [(key, other) for key, other in siblings.items() if other not in tied]


def _is_implicit_leaf(value: Any) -> bool:
    tv = sys.modules.get("torchvision.tv_tensors")
    return is_pil_image(value) or (tv is not None and isinstance(value, tv.TVTensor))


def _implicit_leaf(value: Any, path: Path) -> Leaf:
    if isinstance(value, torch.Tensor):
        return _from_tv_tensor(value, path)
    image = Image(value)
    image._unmarked = (id(value), value.mode, value.size)
    image._paletted = value.copy() if value.mode == "P" else None
    return image


def _from_tv_tensor(tensor: Any, path: Path) -> Leaf:
    tv = sys.modules["torchvision.tv_tensors"]
    if isinstance(tensor, tv.Image):
        return Image(tensor)
    if isinstance(tensor, tv.Mask):
        if tensor.ndim == 3 and (len(tensor) != 1 or path[-1:] == ("masks",)):
            return Masks(tensor)
        dtype = tensor.dtype if tensor.dtype.is_floating_point else torch.int64
        return Mask(tensor, dtype=dtype, channel_dim=tensor.ndim == 3)
    leaf: Boxes | Keypoints
    if isinstance(tensor, tv.BoundingBoxes):
        leaf = Boxes(tensor, format=tensor.format)
        if (mode := getattr(tensor, "clamping_mode", "soft")) is None:
            warn_once(CLIPPED_ANYWAY)
        elif mode == "hard" and leaf._is_rotated:
            warn_once('Rotated boxes are clipped as under clamping_mode="soft", not "hard".')
    elif isinstance(tensor, tv.KeyPoints):
        leaf = Keypoints(tensor)
    else:
        raise Misuse(
            f"{nest.describe(path)} is a video, which gpuaug cannot transform. Give a list of "
            "gpuaug.Image."
        )
    leaf._canvas = (tensor.canvas_size[0], tensor.canvas_size[1])
    return leaf
