"""Moves windows between the samples of a batch, with the annotations that lie in them."""

from __future__ import annotations

from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuaug.device.uploads import upload
from gpuaug.plan.geometry import Size, scaling
from gpuaug.plan.ops import Warp, crop
from gpuaug.samples.annotations import Boxes, Keypoints, MovedBoxes
from gpuaug.samples.nest import Path
from gpuaug.samples.tags import ROLE
from gpuaug.samples.tracks import Track
from gpuaug.transforms.mixing.batches import BoxColumn, Parts, entry, role_of


class Tile(NamedTuple):
    """A window of `size` at `start` in the sample `source`, shown at `corner`; both (top, left)."""

    source: int
    start: tuple[int, ...]
    corner: tuple[int, ...]
    size: tuple[int, ...]

    def paste(self, source: torch.Tensor, target: torch.Tensor) -> None:
        self._window(target, self.corner).copy_(self._window(source, self.start))

    def _window(self, planes: torch.Tensor, at: tuple[int, ...]) -> torch.Tensor:
        return planes.narrow(-2, at[0], self.size[0]).narrow(-1, at[1], self.size[1])

    def carrying(self, annotation: Boxes | Keypoints, canvas: Size) -> Track:
        sizes, row = np.array([canvas]), np.arange(1)
        cut = crop(np.array([self.start[::-1]]), np.array([self.size]))
        placed = Warp(scaling(1, shift=np.negative(self.corner[::-1])), sizes)
        return Track([annotation], [], sizes, [(row, cut), (row, placed)], sizes)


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
