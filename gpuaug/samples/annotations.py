"""Boxes and points, which follow their sample's geometry on the host."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gpuaug._errors import BadSample, Misuse
from gpuaug.plan import rotated
from gpuaug.plan.geometry import Size
from gpuaug.plan.points import TINY, box_areas, move_boxes, move_points, shares_left
from gpuaug.samples.leaves import Leaf
from gpuaug.samples.sources import as_array
from gpuaug.samples.tracks import Plan, Track

FORMATS = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}
"""How many numbers a box has in each. Those with more than four are rotated."""


class Annotation(Leaf):
    """A leaf that takes its canvas from the pixels beside it."""

    _canvas: Size | None = None
    _stack: bool

    @property
    def _kind(self) -> str:
        return "stacked" if self._stack else "listed"

    def _place(self) -> tuple[Any, ...]:
        return self._view, self._stack


def _on_its_canvas(track: Track) -> Track:
    return Plan([track], [b""] * len(track.leaves)).tracks[0]


def _owners(counts: list[int]) -> np.ndarray:
    return np.arange(len(counts)).repeat(counts)


def _split(values: np.ndarray, counts: list[int]) -> list[np.ndarray]:
    return [values[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


def scaled(corners: np.ndarray, factors: Any) -> np.ndarray:
    """Boxes' (N, 4) or (N, 8) corners times (x, y) `factors`, which may differ by box."""
    return corners * np.tile(factors, corners.shape[1] // 2)


class MovedBoxes:
    """All of a track's boxes in pixels: at its `start`, and as `corners` after its operations.

    Those are xyxy, or xyxyxyxy if rotated. With a `min_visibility`, `shares` has what is left.
    """

    shares: np.ndarray | None = None

    def __init__(self, track: Track) -> None:
        leaves, leaf = track.leaves, track.leaf
        self._counts = [len(each._corners) for each in leaves]
        self.owners = _owners(self._counts)
        self.start = np.concatenate([each._corners for each in leaves])
        if leaf._held_relative:
            self.start = scaled(self.start, track.start[self.owners, ::-1])
        way = self.start, self.owners, track.start, track.ops
        move = rotated.move_rotated_boxes if leaf._is_rotated else move_boxes
        self.corners, self.keep = move(*way, leaf._clip)
        if leaf._min_visibility:
            earlier = [np.broadcast_to(each._shares, len(each._corners)) for each in leaves]
            self.shares = shares_left(*way, leaf._was_cut) * np.concatenate(earlier)
            self.keep &= self.shares >= leaf._min_visibility - TINY

    @property
    def bounds(self) -> np.ndarray:
        """The upright xyxy box around each."""
        points = self.corners.reshape(-1, self.corners.shape[1] // 2, 2)
        return np.hstack([points.min(1), points.max(1)])

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Something that has an entry for each box, by sample."""
        return _split(values, self._counts)


class Boxes(Annotation):
    """Bounding boxes: (N, 4), or one box as (4,), in "xyxy", "xywh" or "cxcywh" `format`.

    Rotated ones are "xywhr" or "cxcywhr", with degrees anticlockwise last, or "xyxyxyxy".
    They are batched on the host as a list of float32 tensors in the format given, as fractions of
    the canvas if `relative`. Boxes are clipped to the canvas. One that is wholly outside it, or has
    less than the share `min_visibility` of its area left, is dropped along with its row in each
    sibling named in `fields` (by default "labels", "area", "iscrowd", "masks" and "keypoints").
    With `stack`, or one lone box, nothing is dropped and the batch is one tensor. With
    `clip=False`, boxes may reach or lie outside the canvas.
    """

    # After steps that moved `_corners` themselves: which of the boxes given each one is, how its
    # area changed, and how much of it they left on the canvas.
    _origins: np.ndarray | None = None
    _area_gains: float | np.ndarray = 1.0
    _shares: float | np.ndarray = 1.0
    _was_cut = False
    """Whether these and `area` already allow for the part that lies outside the canvas."""

    def __init__(
        self,
        coords: Any,
        *,
        format: str = "xyxy",
        relative: bool = False,
        fields: Iterable[str | int] | None = None,
        stack: bool = False,
        clip: bool = True,
        min_visibility: float = 0.0,
    ) -> None:
        self._clip, self._format = clip, checked_format(format, relative)
        boxes, width = _numbers(coords, "Boxes"), FORMATS[self._format]
        self._lone = boxes.shape == (width,)
        if not (self._lone or boxes.shape == (0,) or boxes.shape[1:] == (width,)):
            raise BadSample(
                f"Boxes takes shape (N, {width}) or ({width},) as {self._format}, not "
                f"{boxes.shape}. Check Boxes(format=...)."
            )
        self._corners = to_corners(boxes.reshape(-1, width), self._format)
        self._check(boxes.reshape(-1, width), relative)
        # Whether `_corners` are fractions of the canvas, and whether the batch's boxes are.
        self._held_relative = self._relative = relative
        self._stack, self._min_visibility = stack or self._lone, float(min_visibility)
        if not 0 <= min_visibility <= 1 or (min_visibility and self._stack):
            raise Misuse(
                f"min_visibility is {min_visibility!r}, but must be a share from 0 to 1, and 0 for "
                "one lone box or with stack=True, where no box can be dropped."
            )
        if isinstance(fields, str | int):
            fields = (fields,)
        self._fields = None if fields is None else tuple(fields)

    @property
    def _is_rotated(self) -> bool:
        return FORMATS[self._format] > 4

    def _in_format(self, format: Any) -> Boxes:
        """The same boxes, to be batched in another format."""
        boxes = self._copy()
        boxes._format = checked_format(format, self._relative)
        if boxes._is_rotated != self._is_rotated:
            raise Misuse(
                f"{self!r} cannot become {boxes._format}: one is a format of rotated boxes, and "
                "the other of upright ones. Convert them before they are wrapped."
            )
        return boxes

    def _moved_to(
        self, corners: np.ndarray, size: Size, before: MovedBoxes, origins: Any = slice(None)
    ) -> Boxes:
        """These boxes at `corners` on a canvas of `size`, where another library's step put them.

        If it dropped or repeated some, `origins` says which of `before` each one is.
        """
        boxes, first, last = self._copy(), box_areas(before.start[origins]), box_areas(corners)
        gains = np.divide(last, first, np.ones_like(last), where=first > 0)
        boxes._area_gains = np.broadcast_to(self._area_gains, len(before.keep))[origins] * gains
        boxes._shares = 1.0 if before.shares is None else before.shares[origins]
        boxes._origins, boxes._was_cut = self._rows_of(origins), False
        if not self._stack:
            # torchvision flattens a box that has left the canvas against its side.
            is_lost = ~before.keep[origins] | ((last <= 0) & (first > 0))
            corners = np.where(is_lost[:, None], -1.0, corners)
        boxes._corners = scaled(corners, 1 / np.flip(size)) if self._held_relative else corners
        return boxes

    def _rows_of(self, chosen: Any) -> np.ndarray:
        """Which rows of the fields some of these boxes have."""
        return (np.arange(len(self._corners)) if self._origins is None else self._origins)[chosen]

    def _check(self, given: np.ndarray, relative: bool) -> None:
        corners = self._corners
        starts = given[:, :2] if self._format == "xyxy" else 0
        for wrong, problem in (
            (~np.isfinite(corners).all(1), "is not finite. Mend or remove that annotation"),
            (
                (given[:, 2:4] < starts).any(1) & (self._format != "xyxyxyxy"),
                f"is inverted when read as {self._format}. Check Boxes(format=...)",
            ),
            (
                relative & (np.abs(corners) > 2).any(1),
                "is far outside [0, 1]. Drop relative=True if it is in pixels",
            ),
        ):
            if wrong.any():
                row = int(wrong.argmax())
                raise BadSample(f"box {row}, {given[row].tolist()}, {problem}.")

    def _place(self) -> tuple[Any, ...]:
        return self._view, self._stack, self._fields

    def _likeness(self) -> Hashable:
        options = self._relative, self._lone, self._clip, self._min_visibility
        return Boxes, self._format, self._held_relative, *options

    def _look(self) -> tuple[Any, ...]:
        return "boxes", self._format, bool(self._relative)

    def _compute(self, track: Track) -> list[np.ndarray]:
        """No box is dropped, since the rows that would have to go with it are not known here."""
        track = _on_its_canvas(track)
        return self._as_given(MovedBoxes(track), track.sizes)

    def _as_given(self, moved: MovedBoxes, sizes: np.ndarray) -> list[np.ndarray]:
        corners = moved.corners
        corners = scaled(corners, 1 / sizes[moved.owners, ::-1]) if self._relative else corners
        boxes = from_corners(corners, self._format).astype(np.float32)
        return list(boxes) if self._lone else moved.split(boxes)

    def __repr__(self) -> str:
        return f"Boxes(<{len(self._corners)} as {self._format}>)"


def checked_format(given: Any, relative: bool = False) -> str:
    format = str(getattr(given, "value", given)).lower()
    if format not in FORMATS:
        raise ValueError(f"format must be one of {tuple(FORMATS)}, not {given!r}.")
    if relative and FORMATS[format] == 5:
        raise Misuse(
            f"{format} boxes cannot be relative, since their sides lie along neither the width nor "
            'the height. Give them in pixels, or as "xyxyxyxy".'
        )
    return format


def to_corners(boxes: np.ndarray, format: str) -> np.ndarray:
    """As xyxy, or as xyxyxyxy if they are rotated."""
    if format in ("xyxy", "xyxyxyxy"):
        return boxes
    with np.errstate(invalid="ignore"):
        if FORMATS[format] == 5:
            return rotated.corners_of(boxes, centred=format == "cxcywhr")
        start = boxes[:, :2] - (boxes[:, 2:] / 2 if format == "cxcywh" else 0)
        return np.concatenate([start, start + boxes[:, 2:]], axis=1)


def from_corners(corners: np.ndarray, format: str) -> np.ndarray:
    if format in ("xyxy", "xyxyxyxy"):
        return corners
    if FORMATS[format] == 5:
        return rotated.with_angles(corners, centred=format == "cxcywhr")
    start, sides = corners[:, :2], corners[:, 2:] - corners[:, :2]
    return np.concatenate([start + sides / 2 if format == "cxcywh" else start, sides], axis=1)


class Keypoints(Annotation):
    """Points: (K, 2 or 3), or (N, K, 2 or 3) for N boxes, as (x, y) and perhaps a visibility.

    They are batched on the host as a list of float32 tensors, or one tensor with `stack`. A point
    that leaves the canvas keeps its slot, and its visibility becomes 0. The slots of each of
    `flip_pairs` swap when the geometry as a whole is a mirror image.
    """

    def __init__(
        self, points: Any, *, flip_pairs: Iterable[Sequence[int]] = (), stack: bool = False
    ) -> None:
        values = _numbers(points, "Keypoints")
        if values.shape == (0,):
            values = values.reshape(0, 2)
        if values.ndim not in (2, 3) or values.shape[-1] not in (2, 3):
            raise BadSample(
                f"Keypoints takes shape (K, 2 or 3) or (N, K, 2 or 3), not {values.shape}."
            )
        self._points, self._stack = values, stack
        self._flip_pairs = [(int(left), int(right)) for left, right in flip_pairs]
        slots = [slot for pair in self._flip_pairs for slot in pair]
        in_range = not values.size or all(0 <= slot < values.shape[-2] for slot in slots)
        if len(set(slots)) < len(slots) or not in_range:
            raise BadSample(
                f"flip_pairs {self._flip_pairs} must name each of the {values.shape[-2]} points "
                "at most once, counting from 0."
            )

    def _likeness(self) -> Hashable:
        return Keypoints

    def _look(self) -> tuple[Any, ...]:
        return ("points",)

    def _row_count(self) -> int | None:
        return len(self._points) if self._points.ndim == 3 or not self._points.size else None

    def _compute(self, track: Track) -> list[np.ndarray]:
        track = _on_its_canvas(track)
        given = [leaf._points[..., :2].reshape(-1, 2) for leaf in track.leaves]
        counts = list(map(len, given))
        moved, in_view, mirrored = move_points(
            np.concatenate(given), _owners(counts), track.start, track.ops
        )
        rows = track.leaves, _split(moved, counts), _split(in_view, counts), mirrored
        return list(map(Keypoints._at, *rows))

    def _at(self, places: np.ndarray, in_view: np.ndarray, is_mirrored: bool) -> np.ndarray:
        points = self._points.astype(np.float32)
        points[..., :2] = places.reshape(*points.shape[:-1], 2)
        points[..., 2:] *= in_view.reshape(*points.shape[:-1], 1)
        if is_mirrored and points.size:
            for left, right in self._flip_pairs:
                points[..., [left, right], :] = points[..., [right, left], :]
        return points

    def __repr__(self) -> str:
        return f"Keypoints(<shape {self._points.shape}>)"


def _numbers(values: Any, kind: str) -> np.ndarray:
    try:
        return np.array(as_array(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise BadSample(f"{kind} takes rows of numbers of equal length ({error}).") from error
