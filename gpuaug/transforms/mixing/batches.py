"""Sorts the entries of a finished batch, and moves windows and annotations between its samples."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuaug.device import upload
from gpuaug.plan.geometry import Size, scaling
from gpuaug.plan.ops import Op, Warp, crop
from gpuaug.samples import nest
from gpuaug.samples.annotations import Boxes, Keypoints, MovedBoxes
from gpuaug.samples.nest import Path
from gpuaug.samples.tags import ROLE
from gpuaug.samples.tracks import Track

LabelsGetter = Callable[[Any], Any] | str | None

_NO_TARGET = re.compile(r"(^|_)(ids?|idx|index|indices|size)$", re.IGNORECASE)


class BoxColumn(NamedTuple):
    """How a batch's boxes are written, and the paths of the entries with a row for each box."""

    format: str
    relative: bool
    fields: list[Path]


def entry(batch: Any, path: Path) -> Any:
    for key in path:
        keys, values = nest.entries(batch) or ((), ())
        batch = values[keys.index(key)]
    return batch


def with_entries(node: Any, changed: Mapping[Path, Any], path: Path = ()) -> Any:
    """`node` with the values in `changed` at their paths."""
    if path in changed:
        return changed[path]
    found = nest.entries(node)
    if found is None or not any(other[: len(path)] == path for other in changed):
        return node
    keys, values = found
    parts = [with_entries(v, changed, (*path, k)) for k, v in zip(keys, values, strict=True)]
    return nest.rebuild(node, keys, parts)


def describe(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def role_of(value: Any) -> tuple[Any, ...]:
    """What the loader noted of a tensor, or of a list's first; ("",) if it noted nothing."""
    first = value[0] if isinstance(value, list) and value else value
    tv = sys.modules.get("torchvision.tv_tensors")
    if tv and isinstance(first, tv.Mask):
        return ("map",)
    role = getattr(first, ROLE, ("",))
    # Images and maps are never batched as lists, so this list is part of the nest.
    return ("",) if first is not value and (role[0] in ("image", "map", "stacked")) else role


def _is_listed(node: Any) -> bool:
    return isinstance(node, list) and role_of(node)[0] != ""


class Parts:
    """The tensors of a batch, each under its path. `owner` names the transform in errors."""

    def __init__(self, batch: Any, labels_getter: LabelsGetter, owner: str) -> None:
        self.batch, self.owner = batch, owner
        ends = nest.ends(batch, stop=_is_listed)
        self.rest: dict[Path, Any] = {p: v for p, v in ends if isinstance(v, torch.Tensor | list)}
        self.boxes = {
            path: BoxColumn(role[1], role[2], self._take_fields(path, *role[3:]))
            for path, column in list(self.rest.items())
            if (role := role_of(column))[0] == "boxes"
        }
        self.points, self.masks = self._take("points"), self._take("masks")
        self._take("boxes")
        self.images, self.maps = self._take_dense()
        self.count, _, *self.size = next(iter(self.images.values())).shape
        self.labels = self._take_labels(labels_getter)

    def _take(self, role: str) -> dict[Path, Any]:
        paths = [path for path, value in self.rest.items() if role_of(value)[0] == role]
        return {path: self.rest.pop(path) for path in paths}

    def _take_fields(self, path: Path, keys: tuple[Any, ...], viewed: bool) -> list[Path]:
        above, view = (path[:-2], path[-1:]) if viewed else (path[:-1], ())
        parent = entry(self.batch, above)
        siblings = (nest.entries(parent) or ((), ()))[0]
        positions = [nest.position_of(key, parent, siblings) for key in keys]
        if None in positions:
            raise ValueError(
                f"{self.owner} got {describe(path)} without its fields {list(keys)}. Give it the "
                "boxes together with the entries that have a row for each."
            )
        fields = [(*above, siblings[at], *view) for at in positions if at is not None]
        for other, value in list(self.rest.items()):
            if not _is_listed(value) and any(other[: len(field)] == field for field in fields):
                del self.rest[other]
        return fields

    def _take_dense(self) -> tuple[dict[Path, torch.Tensor], dict[Path, torch.Tensor]]:
        """Images, and masks or depth maps. Where the loader noted nothing, shapes tell."""
        images, maps = self._take("image"), self._take("map")
        for path, value in list(self.rest.items()):
            first = next(iter(images.values()), None)
            if first is None and value.ndim == 4:
                images[path] = self.rest.pop(path)
            elif first is not None and value.ndim > 2 and value.shape[-2:] == first.shape[2:]:
                alike = (value.shape, value.dtype) == (first.shape, first.dtype)
                if len(value) == len(first) and not self._in_list(path):
                    (images if alike and first.shape[1] == 3 else maps)[path] = self.rest.pop(path)
        if not images or any(image.ndim != 4 for image in images.values()):
            raise ValueError(
                f"{self.owner} needs a batch that holds (B, C, H, W) images. Pass it as the "
                "loader's batch_transform=, with no collate_fn that leaves images in a list."
            )
        return images, maps

    def _in_list(self, path: Path) -> bool:
        """Whether this may be one sample's instance masks, which can look like a batch of maps."""
        return len(path) > 1 and isinstance(path[-2 if isinstance(path[-1], str) else -1], int)

    def _take_labels(self, getter: LabelsGetter) -> dict[Path, torch.Tensor]:
        # Beside objects, labels may be theirs rather than the image's, so none are guessed.
        if getter is None or (not callable(getter) and (self.boxes or self.masks)):
            return {}
        found = getter(self.batch) if callable(getter) else _usual_labels(self.batch)
        wanted = found if callable(getter) and isinstance(found, tuple | list) else [found]
        paths = [
            path
            for path, value in self.rest.items()
            if any(value is labels for labels in wanted)
            and not role_of(value)[0]
            and value.ndim in (1, 2)
        ]
        if callable(getter) and len(paths) < len(wanted):
            raise ValueError(
                f"{self.owner}'s labels_getter must return a (B,) or (B, num_classes) tensor that "
                "is itself an entry of the batch, or a tuple of them."
            )
        return {path: self.rest.pop(path) for path in paths}

    def refuse_rest(self, labels_were_guessed: bool) -> None:
        """Raise if an entry that is left may be a target. Numbers beside labels are ids."""
        for path, value in self.rest.items():
            if path and _NO_TARGET.search(str(path[-1])):
                continue
            if value.ndim > 1 or role_of(value)[0]:
                remedy = "If it has a row for each box, name it in Boxes(fields=...). "
                raise self.refusal(
                    path, "may be a target that it cannot mix", remedy if self.boxes else ""
                )
            if labels_were_guessed and not self.labels:
                raise ValueError(
                    f"{self.owner} cannot tell whether {describe(path)} holds labels. If so, pass "
                    f"labels_getter=lambda batch: {describe(path)}. If not, labels_getter=None."
                )

    def refusal(self, path: Path, problem: str, remedy: str = "") -> ValueError:
        return ValueError(
            f"{self.owner} would leave {describe(path)} stale: it {problem}. {remedy}If it needs "
            f"no mixing, call {self.owner} on the other entries from a function of your own."
        )


def _usual_labels(batch: Any) -> Any:
    """torchvision's rule: the second entry, or the one under a key with "label" in it."""
    if isinstance(batch, tuple | list) and len(batch) > 1:
        batch = batch[1]
    if isinstance(batch, torch.Tensor):
        return batch
    named = {str(key).lower(): v for key, v in zip(*nest.entries(batch) or ((), ()), strict=True)}
    return named.get("labels", next((v for key, v in named.items() if "label" in key), None))


class Tile(NamedTuple):
    """A window of `size` at `start` in the sample `source`, shown at `corner`; both (top, left)."""

    source: int
    start: tuple[int, ...]
    corner: tuple[int, ...]
    size: tuple[int, ...]
    then: Sequence[Op] = ()

    def paste(self, source: torch.Tensor, target: torch.Tensor) -> None:
        self._window(target, self.corner).copy_(self._window(source, self.start))

    def _window(self, planes: torch.Tensor, at: tuple[int, ...]) -> torch.Tensor:
        return planes.narrow(-2, at[0], self.size[0]).narrow(-1, at[1], self.size[1])

    def carrying(self, annotation: Boxes | Keypoints, canvas: Size) -> Track:
        sizes, row = np.array([canvas]), np.arange(1)
        cut = crop(np.array([self.start[::-1]]), np.array([self.size]))
        placed = Warp(scaling(1, shift=np.negative(self.corner[::-1])), sizes)
        return Track(
            [annotation], [], sizes, [(row, op) for op in (cut, placed, *self.then)], sizes
        )


Layout = list[list[Tile]]
"""The tiles of each output."""


def pasted(parts: Parts, layout: Layout) -> dict[Path, Any]:
    """Copies of the images and maps, with the tiles pasted over them."""
    changed = {}
    for path, planes in (parts.images | parts.maps).items():
        if list(planes.shape[-2:]) != parts.size:
            raise parts.refusal(path, f"differs in size from the first images, {tuple(parts.size)}")
        changed[path] = result = planes.clone()
        sources = planes.unbind()
        for target, tiles in zip(result.unbind(), layout, strict=True):
            for tile in tiles:
                tile.paste(sources[tile.source], target)
    return changed


def carried(parts: Parts, layout: Layout) -> dict[Path, Any]:
    """The new boxes with their fields, instance masks and points of each output."""
    canvas = parts.size[0], parts.size[1]
    changed: dict[Path, list[Any]] = {}
    for tiles in layout:
        pieces = [_pieces(parts, tile, canvas) for tile in tiles]
        for path in pieces[0]:
            joined = _joined([piece[path] for piece in pieces])
            if (role := role_of(entry(parts.batch, path)))[0]:
                setattr(joined, ROLE, role)
            changed.setdefault(path, []).append(joined)
    return changed


def with_boxes_after(ops: Sequence[Op], batch: Any) -> Any:
    """The batch, less the boxes that `ops` drop, and their fields."""
    parts = Parts(batch, None, "SanitizeBoundingBoxes")
    layout = [[Tile(row, (0, 0), (0, 0), tuple(parts.size), ops)] for row in range(parts.count)]
    return with_entries(batch, carried(parts, layout))


def _pieces(parts: Parts, tile: Tile, canvas: Size) -> dict[Path, Any]:
    """What one tile brings of each annotation."""
    pieces: dict[Path, Any] = {}
    for path, column in parts.boxes.items():
        pieces |= _boxes_in(tile, parts.batch, path, column, canvas)
    for path, stacks in parts.masks.items():
        masks = pieces.get(path, stacks[tile.source])
        pieces[path] = torch.zeros_like(masks)
        tile.paste(masks, pieces[path])
    for path, sets in parts.points.items():
        pieces[path] = _points_in(tile, pieces.get(path, sets[tile.source]), canvas)
    return pieces


def _boxes_in(tile: Tile, batch: Any, path: Path, how: BoxColumn, canvas: Size) -> dict[Path, Any]:
    boxes = Boxes(entry(batch, path)[tile.source], format=how.format, relative=how.relative)
    moved = MovedBoxes(track := tile.carrying(boxes, canvas))
    keep = moved.keep
    pieces = {field: _kept(entry(batch, field)[tile.source], keep) for field in how.fields}
    for field in how.fields:
        if "area" in field[-2:]:
            before, after = (_areas(xyxy[keep]) for xyxy in (moved.start, moved.corners))
            shown = np.divide(after, before, out=np.ones_like(after), where=before > 0)
            pieces[field] = pieces[field] * torch.from_numpy(shown).float()
    return pieces | {path: torch.from_numpy(boxes._as_given(moved, track.sizes)[0][keep])}


def _areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).prod(1)


def _points_in(tile: Tile, points: torch.Tensor, canvas: Size) -> torch.Tensor:
    """Points that are cut off get visibility 0, or are left out if they have none."""
    if points.shape[-1] == 3:
        leaf = Keypoints(points)
        return torch.from_numpy(leaf._compute(tile.carrying(leaf, canvas))[0])
    moved = _points_in(tile, torch.nn.functional.pad(points, (0, 1), value=1), canvas)
    return moved[moved[:, 2] > 0, :2]


def _kept(rows: Any, keep: np.ndarray) -> Any:
    if isinstance(rows, torch.Tensor):
        return rows.index_select(0, upload(np.flatnonzero(keep), np.int64, rows.device))
    return list(compress(rows, keep))


def _joined(pieces: list[Any]) -> Any:
    # A sample with no boxes cannot show the type or shape of its fields.
    filled = [piece for piece in pieces if len(piece)] or pieces[:1]
    if isinstance(filled[0], torch.Tensor):
        return torch.cat(filled)
    return [row for piece in filled for row in piece]
