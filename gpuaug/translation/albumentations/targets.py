"""Boxes and points on their way through a pipeline, where the library's own code moves them.

It encloses a box after each step, repeats it in a mirrored border, and has a half-pixel convention
for each step. Following them as polygons, as gpuaug's transforms do, would give other numbers.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from gpuaug.plan.geometry import Size
from gpuaug.plan.points import move_points
from gpuaug.samples.annotations import Annotation, Boxes, Keypoints, MovedBoxes
from gpuaug.samples.tracks import Plan, Track

Processors = dict[str, Any]
"""The library's objects that convert and filter "bboxes" and "keypoints"."""


class Targets(Annotation):
    """One sample's entries other than pixels. `kinds` says which are "bboxes" or "keypoints"."""

    _stack = False

    def __init__(self, data: dict[str, Any], kinds: dict[str, str], processors: Processors) -> None:
        self.data, self.kinds, self.processors = data, kinds, processors
        self.is_filtered = False

    def _likeness(self) -> Hashable:
        return Targets

    @staticmethod
    def of(plan: Plan) -> Iterator[tuple[int, Targets]]:
        """Those of the plan's rows, each with its position among them."""
        for track in plan.tracks:
            if isinstance(track.leaf, Targets):
                yield from enumerate(map(track.leaves.__getitem__, plan.rows.tolist()))

    def opened(self, size: Size) -> Targets:
        """A copy for one run, in the library's inner form. Processors remember their labels."""
        fresh = {kind: type(p)(p.params, self.kinds) for kind, p in self.processors.items()}
        data = self.data | {"image": _blank(size)}
        for processor in fresh.values():
            processor.ensure_data_valid(data)
        for processor in fresh.values():
            processor.preprocess(data)
        del data["image"]
        return Targets(data, self.kinds, fresh)

    def move(self, step: Any, params: dict[str, Any]) -> None:
        moves = {"bboxes": step.apply_to_bboxes, "keypoints": step.apply_to_keypoints}
        self.update({name: moves[k](self.data[name], **params) for name, k in self.kinds.items()})

    def update(self, results: dict[str, Any]) -> None:
        self.data |= results
        self.is_filtered = False

    def filter(self, size: Size, is_last: bool = False) -> None:
        shape = {"height": size[0], "width": size[1]}
        for name, kind in () if self.is_filtered else self.kinds.items():
            if (p := self.processors.get(kind)) and (is_last or p.params.check_each_transform):
                self.data[name] = p.filter(self.data[name], shape)
        self.is_filtered = all(p.params.check_each_transform for p in self.processors.values())

    def closed(self, size: Size, is_mirrored: bool) -> Any:
        """The leaf that it has become."""
        data = self.data | {"image": _blank(size)}
        for processor in self.processors.values():
            processor.postprocess(data)
        del data["image"]
        return Targets(data, self.kinds, {})


def _blank(size: Size) -> np.ndarray:
    """Processors take the canvas from an image."""
    return np.empty((*size, 0), np.uint8)


def _numbered(values: np.ndarray) -> np.ndarray:
    """The library carries further columns along, as it does labels."""
    return np.column_stack([values, np.arange(len(values))]).astype(np.float32)


class _BoxTargets(Targets):
    """Stands for a `gpuaug.Boxes`, whose fields the loader then picks."""

    def __init__(self, track: Track, processors: Processors) -> None:
        from albumentations.core.bbox_utils import BboxParams, BboxProcessor

        self._leaf, self._before = track.leaf, MovedBoxes(track)
        boxes = _numbered(self._before.corners / track.sizes[0, (1, 0, 1, 0)])[self._before.keep]
        processor = processors.get("bboxes") or BboxProcessor(BboxParams("albumentations"))
        super().__init__({"bboxes": boxes}, {"bboxes": "bboxes"}, {"bboxes": processor})

    def closed(self, size: Size, is_mirrored: bool) -> Any:
        self.filter(size, is_last=True)
        boxes = self.data["bboxes"]
        corners = boxes[:, :4].astype(float) * (size[::-1] * 2)
        return self._leaf._moved_to(corners, size, self._before, boxes[:, -1].astype(int))


class _PointTargets(Targets):
    """Stands for a `gpuaug.Keypoints`, whose points keep their slots."""

    def __init__(self, track: Track, processors: Processors) -> None:
        self._leaf = track.leaf._copy()
        self._leaf._points = track.leaf._compute(track)[0]
        places = self._leaf._points[..., :2].reshape(-1, 2)
        self._in_view = np.ones(len(places), bool)
        points = _numbered(np.pad(places, ((0, 0), (0, 3))))  # Each has a z, an angle and a scale.
        super().__init__({"keypoints": points}, {"keypoints": "keypoints"}, {})

    def move(self, step: Any, params: dict[str, Any]) -> None:
        unmirrored = copy.copy(step)
        unmirrored.border_mode = 0
        super().move(unmirrored, params)

    def update(self, results: dict[str, Any]) -> None:
        points, moved = self.data["keypoints"].copy(), results["keypoints"]
        points[slots := moved[:, -1].astype(int)] = moved if len(moved) else 0
        self._in_view &= np.isin(np.arange(len(points)), slots)
        self.data["keypoints"] = points

    def filter(self, size: Size, is_last: bool = False) -> None:
        places = self.data["keypoints"][:, :2]
        self._in_view &= ((places >= 0) & (places < size[::-1])).all(1)

    def closed(self, size: Size, is_mirrored: bool) -> Any:
        self.filter(size)
        self._leaf._points = self._leaf._at(
            self.data["keypoints"][:, :2], self._in_view, is_mirrored
        )
        return self._leaf


def opened(track: Track, rows: np.ndarray, processors: Processors) -> Track:
    """What goes through a pipeline for `track`: itself, or a track of `Targets` for its `rows`."""
    leaf, targets = track.leaf, list[Targets]()
    is_usual = isinstance(leaf, Boxes) and leaf._clip
    if isinstance(leaf, Targets):
        targets = [track.leaves[row].opened(tuple(track.sizes[row].tolist())) for row in rows]
    elif is_usual and not (leaf._stack or leaf._is_rotated or leaf._min_visibility):
        targets = [_BoxTargets(track.take(row), processors) for row in rows[:, None]]
    elif isinstance(leaf, Keypoints):
        targets = [_PointTargets(track.take(row), processors) for row in rows[:, None]]
    else:
        return track
    own = dict(zip(rows.tolist(), targets, strict=True))
    leaves = [own.get(row, targets[0]) for row in range(len(track.leaves))]
    return Track(leaves, [], track.sizes.copy(), [], track.sizes.copy())


def close(track: Track, rows: np.ndarray, targets: Track) -> None:
    """Have the `rows` of `track` go on from where their `targets` have come to."""
    mirrored = np.zeros(len(track.leaves), bool)
    if isinstance(track.leaf, Keypoints):
        *_, mirrored = move_points(np.empty((0, 2)), np.empty(0, int), targets.start, targets.ops)
    sizes = targets.sizes[rows]
    pairs = zip(rows.tolist(), map(tuple, sizes.tolist()), strict=True)
    leaves = [targets.leaves[row].closed(size, mirrored[row]) for row, size in pairs]
    track.restart(rows, Track(leaves, [], sizes, [], sizes))
