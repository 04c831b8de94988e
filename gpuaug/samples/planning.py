"""Runs a transform over a table: boxes and points are moved, and pixels become jobs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from gpuaug._errors import Misuse, warn_once
from gpuaug.codecs.types import Patch, Window
from gpuaug.device import upload
from gpuaug.plan.ops import DropSmallBoxes, Warp
from gpuaug.plan.points import area_gains
from gpuaug.plan.rows import common, picked
from gpuaug.samples import nest, tags
from gpuaug.samples.annotations import Annotation, Boxes, MovedBoxes
from gpuaug.samples.arrays.forms import form_of
from gpuaug.samples.columns import Column, Table
from gpuaug.samples.geometry import Geometry, geometries_of
from gpuaug.samples.jobs import Job, share_decoding
from gpuaug.samples.leaves import Image
from gpuaug.samples.maps import Masks
from gpuaug.samples.sources import InMemory
from gpuaug.samples.tracks import OpenFiles, Plan, Resolver, Track


class Planner:
    """Plans the samples at `positions` of a table, whose `keys` decide every draw.

    `files` has what `table.files` lists for each. Any that it lacks are read when needed.
    """

    def __init__(
        self, table: Table, positions: list[int], keys: list[bytes], files: Sequence[OpenFiles]
    ) -> None:
        self._table, self._positions, self._keys = table, positions, keys
        self._rows, self._resolver = picked(table.rows, positions), Resolver(files)
        self.tracks: dict[Any, Track] = {}
        """Where each column's leaves have come to, for each of their views."""

    def jobs(self, transform: Callable[[Plan], None] | None, dtype: torch.dtype) -> list[Job]:
        """Boxes, points and their fields go to the table's results, and the rest is returned."""
        columns = self._table.leaves
        if transform is not None:
            self._mind_unmarked_pixels()
        # Images with no transform and no targets have no geometry to share.
        are_apart = transform is None and all(isinstance(c.leaf, Image) for c in columns)
        groups: dict[Any, list[Column]] = {}
        for column in columns:
            groups.setdefault(column if are_apart else column.group, []).append(column)
        jobs: list[Job] = []
        for members in groups.values():
            group, keys = members[0].group, self._keys
            self._resolver.upright = all(getattr(c.leaf, "_orient", True) for c in members)
            keys = [b"%b/group %d" % (key, group) for key in keys] if group else keys
            plan = Plan(list(map(self._track, members)), keys)
            if transform is not None:
                transform(plan)
            for view, branch in enumerate(plan.branches()):
                jobs += self._settle(members, branch.tracks, view, dtype)
            for column in (*members, *(field for c in members for _, field in c.fields)):
                column.views = len(plan.views or ())
        if len(jobs) > 1:
            share_decoding(jobs)
        return jobs

    def _track(self, column: Column) -> Track:
        return self._resolver.track(picked(column.values, self._positions))

    def _mind_unmarked_pixels(self) -> None:
        """An array of the canvas's size that is no leaf would stay put while the leaves move."""
        table = self._table
        if not table.leaves:
            raise Misuse(
                "transform= was given, but the sample has no leaves for it to act on. Return "
                "gpuaug.Image(...) from __getitem__, or mark an entry with "
                "leaves={0: gpuaug.Image}."
            )
        if not table.arrays:
            return
        sizes = (map(tuple, self._track(column).sizes.tolist()) for column in table.leaves)
        canvases = dict(zip(self._positions, zip(*sizes, strict=True), strict=True))
        for position, path, shape in table.arrays:
            if {shape[:2], shape[-2:]}.isdisjoint(canvases.get(position, ())):
                continue
            problem = (
                f"{nest.describe(path)} has the shape {shape} of the sample's pixels, but is no "
                "leaf, so transform= leaves it as it is. To have it follow, wrap it in "
                "gpuaug.Image or gpuaug.Mask, or mark it with the loader's leaves=."
            )
            if not any(isinstance(column.leaf, Image) for column in table.leaves):
                raise Misuse(problem)
            warn_once(problem, key=f"no leaf at {path}")

    def _settle(
        self, columns: list[Column], tracks: list[Track], view: int, dtype: torch.dtype
    ) -> list[Job]:
        jobs: list[Job] = []
        kept: dict[Column, list[ndarray]] = {}
        for column, track in zip(columns, tracks, strict=True):
            self.tracks[column.path, view] = track
            if isinstance(track.leaf, Boxes):
                kept |= self._settle_boxes(column, track, view)
        for column, track in zip(columns, tracks, strict=True):
            leaf, key, keeps = track.leaf, (column.path, view), kept.get(column)
            if isinstance(leaf, Geometry):
                self._store(key, geometries_of(tracks))
            elif isinstance(leaf, Annotation) and not isinstance(leaf, Boxes):
                values: list[Any] = leaf._compute(track)
                values = list(map(kept_rows, values, keeps)) if keeps else values
                self._store(key, [torch.from_numpy(x) if type(x) is ndarray else x for x in values])
            elif track.sources:
                track = _kept_masks(track, keeps) if keeps and isinstance(leaf, Masks) else track
                job = leaf._job(track, dtype, self._table.results)
                job.rows, job.column = np.array(self._rows), key
                jobs.append(job)
                if isinstance(leaf, Image):
                    if column.leaf._unmarked == () and dtype != torch.uint8:
                        self._mind_label_map(column, track)
                    steps = tags.value_steps(track, dtype)
                    self._table.results.value_steps.setdefault(key, []).append(steps)
        return jobs

    def _mind_label_map(self, column: Column, track: Track) -> None:
        """scikit-image's functions take a mask as they take a photo."""
        images = [other for other in self._table.leaves if isinstance(other.leaf, Image)]
        is_nearest = any(type(op) is Warp and op.interpolation == "nearest" for _, op in track.ops)
        may_be_target = len(images) > 1 and (is_nearest or column is not images[0])
        if may_be_target and (form := form_of(track)).channels == 1 and form.dtype.kind == "u":
            warn_once(
                f"{nest.describe(column.path)} has one channel of {form.dtype} and may hold class "
                "ids, but it is batched as an image, scaled to [0, 1]. Wrap it in gpuaug.Mask to "
                "keep the ids, or in gpuaug.Image if it is a picture."
            )

    def _store(self, key: Any, values: Any) -> None:
        column = self._table.results.column(key)
        for row, value in zip(self._rows, values, strict=True):
            column[row] = value

    def _settle_boxes(self, column: Column, track: Track, view: int) -> dict[Column, list[ndarray]]:
        """Returns which rows are kept, in each sample, for each field that is a leaf."""
        common([leaf._likeness() for leaf in track.leaves])
        column.leaf = boxes = track.leaf  # A translated step may have changed their format.
        if boxes._canvas and any(type(op) is DropSmallBoxes for _, op in track.ops):
            column.adopt_labels()
        moved = MovedBoxes(track)
        given, keeps = boxes._as_given(moved, track.sizes), moved.split(moved.keep)
        picks = list(map(Boxes._rows_of, track.leaves, keeps))
        if not boxes._stack:
            self._mind_strangers(column, picks)
            given = list(map(ndarray.__getitem__, given, keeps))
        self._store((column.path, view), tensors := list(map(torch.from_numpy, given)))
        if moved.shares is not None:
            for tensor, shares, keep in zip(tensors, moved.split(moved.shares), keeps, strict=True):
                setattr(tensor, tags.SHARES, shares[keep].tolist())
        for key, field in column.fields:
            if field.leaf is None:
                rows = list(map(kept_rows, picked(field.values, self._positions), picks))
                if key == "area":
                    way = moved.owners, track.start, track.ops, boxes._was_cut
                    gains = area_gains(moved.start, moved.corners, *way)
                    triples = zip(rows, moved.split(gains), track.leaves, keeps, strict=True)
                    rows = [
                        (areas * torch.from_numpy((gain * leaf._area_gains)[keep])).float()
                        for areas, gain, leaf, keep in triples
                    ]
                self._store((field.path, view), rows)
        return {field: picks for _, field in column.fields}

    def _mind_strangers(self, boxes: Column, picks: list[ndarray]) -> None:
        """No entry with a row for each box may be left behind when a box is dropped."""
        drops = [
            (position, count)
            for position, rows in zip(self._positions, picks, strict=True)
            if len(rows) != (count := len(boxes.values[position]._corners))
        ]
        dropped = f"a box of {nest.describe(boxes.path)} left the canvas and was dropped, but"
        for position, count in drops:
            if alike := [k for k, other in boxes.strangers if other.row_count(position) == count]:
                raise Misuse(
                    f"{dropped} its sibling(s) {alike} also have {count} row(s), and may belong to "
                    "the boxes. Name all that do in Boxes(fields=(...)), or pass fields=() if none "
                    "does."
                )
        if not drops or boxes.leaf._fields is not None:
            return
        far = set(self._table.nest.places_with_rows(*drops[0]))
        # One sample's count may match by chance.
        for position, leaf in enumerate(boxes.values):
            far = far and far & {*self._table.nest.places_with_rows(position, len(leaf._corners))}
        for path in far:
            warn_once(
                f"{dropped} {nest.describe(path)} also has a row for each box, and keeps them all. "
                "Put it beside the boxes and name it in Boxes(fields=(...)), or give fields "
                "without it if it does not belong to them."
            )


def kept_rows(rows: Any, picks: ndarray) -> Any:
    """The rows `picks`: a tensor if they are numbers, and else a list."""
    if isinstance(rows, torch.Tensor):
        return rows.as_subclass(torch.Tensor)[_beside(rows, picks)]
    if not isinstance(rows, ndarray) and not len(rows):
        return torch.zeros(0, dtype=torch.int64)  # An empty list has no type; labels are usual.
    try:
        numbers = np.asarray(rows)
    except ValueError:  # Rows of unequal length, such as polygons.
        return picked(rows, picks)
    return torch.from_numpy(numbers[picks]) if numbers.dtype.kind in "buif" else picked(rows, picks)


def _beside(tensor: torch.Tensor, picks: ndarray) -> torch.Tensor:
    return torch.from_numpy(picks) if tensor.is_cpu else upload(picks, np.int64, tensor.device)


def _kept_masks(track: Track, picks: list[ndarray]) -> Track:
    def kept(source: Any, rows: ndarray) -> Any:
        is_all = np.array_equal(rows, range(source.channels))
        return source if is_all else _SomeChannels(source, rows)

    return replace(track, sources=list(map(kept, track.sources, picks)))


class _SomeChannels(InMemory):
    """Another's pixels with only the channels `picks`, which are taken when they are needed."""

    __slots__ = ("_picks", "_whole")

    def __init__(self, whole: InMemory, picks: ndarray) -> None:
        self._whole, self._picks, self.name, self.dtype = whole, picks, whole.name, whole.dtype
        self.channels, self.header = len(picks), whole.header

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        patch = self._whole.patch(window)
        if isinstance(pixels := patch.pixels, torch.Tensor):
            return patch._replace(pixels=pixels.index_select(2, _beside(pixels, self._picks)))
        # Each is many times quicker on its own layout. A finished batch's masks are planes.
        kept = (
            pixels.take(self._picks, 2) if pixels.flags.c_contiguous else pixels[..., self._picks]
        )
        return patch._replace(pixels=kept)
