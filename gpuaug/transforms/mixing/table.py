"""Makes a finished batch's rows the leaves of a table again, for any transform to act on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import takewhile
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from gpuaug._errors import Misuse, warn_once
from gpuaug.codecs.types import Patch, Window
from gpuaug.device import queued_work
from gpuaug.plan.draws import next_key
from gpuaug.plan.ops import Cast, Colour, Displace, PixelOp, Tonal, Warp
from gpuaug.plan.rows import in_tables, picked
from gpuaug.samples import tags
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.arrays.forms import form_of
from gpuaug.samples.columns import Table
from gpuaug.samples.jobs import Job, Results
from gpuaug.samples.leaves import Group, Image, PixelLeaf
from gpuaug.samples.maps import Depth, Mask, Masks
from gpuaug.samples.nest import Path
from gpuaug.samples.planning import Planner
from gpuaug.samples.sources import InMemory, as_array
from gpuaug.samples.tags import FUSED, LOOK, ROLE, SHARES, inherit
from gpuaug.samples.tracks import Plan, Track
from gpuaug.transforms.base import Transform
from gpuaug.transforms.mixing import batches
from gpuaug.transforms.mixing.batches import Parts, note_of

_BLANK = np.zeros((1, 1), np.uint8)
# No value of a normalized picture comes near this.
_LEAST_LEVEL = 8


class _Row(InMemory):
    """One sample's (C, H, W) planes, left where they lie. Planning takes them for `dtype`."""

    __slots__ = ()

    def __init__(self, planes: Tensor, dtype: type) -> None:
        if planes.dtype in (torch.bool, torch.bfloat16):
            planes = planes.view(torch.uint8) if planes.dtype == torch.bool else planes.float()
        pixels: Any = planes.detach().as_subclass(Tensor).permute(1, 2, 0)
        super().__init__(np.broadcast_to(dtype(0), pixels.shape), "<tensor>")
        self.pixels = as_array(pixels) if pixels.is_cpu else pixels

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        # Ids go back into the type that they came from, so the device need not be asked for them.
        return Patch(self.pixels, id_range=(0, 0))


class _BatchImage(Image):
    """A row of `_batch`, whose 1 stands for the level `_peak` if its pixels were still unsigned."""

    _batch: Tensor
    _peak: int | None

    def _job(self, track: Track, dtype: torch.dtype, results: Results) -> Job:
        own = self._batch.dtype
        keeps_type = own.is_floating_point or form_of(track).dtype == np.uint8
        return super()._job(track, own if keeps_type else dtype, results)


def _with_rows(leaf: Any, rows: Any, dtype: type) -> list[Any]:
    leaves = [leaf._copy() for _ in rows]
    for own, planes in zip(leaves, rows, strict=True):
        own._source = _Row(planes if planes.ndim == 3 else planes[None], dtype)
    return leaves


def _images(batch: Tensor) -> list[Image]:
    leaf, look = _BatchImage(_BLANK), note_of(batch, LOOK)
    leaf._batch, leaf._peak = batch, look[4] if batch.is_floating_point() and look[4:] else None
    # bool is the unsigned type whose white is 1.
    unsigned = np.uint8 if batch.dtype == torch.uint8 else np.bool_ if leaf._peak else None
    return _with_rows(leaf, batch, unsigned or np.float32)


def _maps(batch: Tensor) -> list[PixelLeaf]:
    look, role = note_of(batch, LOOK), note_of(batch, ROLE)
    options = role[1] if role[1:] else {"fill": look[2]} if look[:1] == ("mask",) else {}
    is_depth = look[:1] == ("depth",)
    leaf = Depth(_BLANK, **options) if is_depth else Mask(_BLANK, dtype=batch.dtype, **options)
    return _with_rows(leaf, batch, np.float32 if batch.is_floating_point() else np.int64)


def _boxes(column: list[Tensor], fields: Mapping[Any, Path]) -> list[Boxes]:
    _, format, relative, _, _, options, _ = note_of(column, ROLE)
    leaves = [Boxes(x, format=format, relative=relative, fields=fields, **options) for x in column]
    for leaf, boxes in zip(leaves, column, strict=True):
        leaf._shares, leaf._was_cut = np.array(getattr(boxes, SHARES, 1.0)), True
    return leaves


def _points(points: Tensor, pairs: Any = (), count: int = 1) -> Keypoints:
    """A mixer joins sets of `count` points end to end, and each set has its own `pairs`."""
    starts = range(0, len(points) - count + 1, count) if points.ndim == 2 else [0]
    return Keypoints(points, flip_pairs=[np.add(pair, at) for at in starts for pair in pairs])


def dense_leaves(parts: Parts) -> dict[Path, list[Any]]:
    images: dict[Path, list[Any]] = {path: _images(x) for path, x in parts.images.items()}
    return images | {path: _maps(batch) for path, batch in parts.maps.items()}


def object_leaves(parts: Parts) -> dict[Path, list[Any]]:
    """For boxes, instance masks and points."""
    leaves: dict[Path, list[Any]] = {}
    for path, fields in parts.boxes.items():
        leaves[path] = _boxes(parts[path], fields)
    for path, stacks in parts.masks.items():
        leaves[path] = _with_rows(Masks([_BLANK]), stacks, np.uint8)
    for path, sets in parts.points.items():
        leaves[path] = [_points(points, *note_of(sets, ROLE)[1:]) for points in sets]
    return leaves


class BatchTable:
    """What `extend` makes of the samples `sources`, of which some entries have `leaves`."""

    may_move = False

    def __init__(
        self,
        parts: Parts,
        leaves: Mapping[Path, list[Any]],
        sources: Sequence[int] | np.ndarray,
        extend: Callable[[Plan], None],
        key: bytes = b"",
    ) -> None:
        self._parts, self._extend = parts, extend
        # Boxes find their fields among their siblings, and each view has a geometry of its own.
        places = {path: (parts.geometry(path), path, None) for path in leaves}
        for path in leaves.keys() & parts.boxes.keys():
            places |= {field: (*places[path][:2], k) for k, field in parts.boxes[path].items()}
        entries = {path: leaves.get(path) or parts[path] for path in places}
        samples = [_sample({at: entries[p][row] for p, at in places.items()}) for row in sources]
        self._table = table = Table(samples, list(range(len(sources))), implicit=False)
        table.results = Results(len(sources))
        self.columns = {
            path: reduce(lambda column, key: column.children[key], place, table.nest)  # type: ignore[index]
            for path, place in places.items()
        }
        keys = [b"%b/row %d" % (key, row) for row in table.rows]

        def jobs(rows: list[int]) -> list[Job]:
            planner = Planner(table, rows, picked(keys, rows), ())
            own = planner.jobs(self._in_own_units, torch.float32)
            # An entry that would only be copied is left as it is.
            return [
                j for j in own if len(rows) < len(keys) or _changes(planner.tracks[j.column], j)
            ]

        self._render([job for own in in_tables(table.rows, jobs, _raise) for job in own])

    def _in_own_units(self, plan: Plan) -> None:
        images = [track for track in plan.tracks if type(track.leaf) is _BatchImage]
        for track in (track for track in images if track.leaf._peak):
            track.ops.append((plan.rows, Cast(track.leaf._peak, scale=True)))
        self._extend(plan)
        for track in images:
            _mind_units(track)
            self.may_move |= _changes(track)

    def _render(self, jobs: list[Job]) -> None:
        # The one call from the transforms to a backend: a finished batch has left the loader's.
        from gpuaug.backends.direct import render_here

        images = self._parts.first_images
        is_interleaved = images.stride(1) == 1 < images.shape[1]
        layout = torch.channels_last if is_interleaved else torch.contiguous_format
        render_here(jobs, images.device, layout, hasattr(images, FUSED))
        for row in sorted(failures := self._table.results.failures):
            _raise(row, failures[row])

    def rows(self, path: Path) -> list[Any]:
        """Each row's result. Pixels are (C, H, W)."""
        column, results = self.columns[path], self._table.results
        if isinstance(column.leaf, PixelLeaf):
            return [results.picture((column.path, 0), row) for row in self._table.rows]
        return results.column((column.path, 0))

    def batched(self, path: Path) -> Any:
        """The entry as the loader would have collated it."""
        column, before, results = self.columns[path], self._parts[path], self._table.results
        holders = results.column((column.path, 0))
        if holders[0] is None:
            return before
        if isinstance(before, list):
            after: Any = batches.joined(self.rows(path), before, [[x] for x in self._table.rows])
        elif len(set(map(id, holders))) == 1:
            after = inherit(holders[0] if before.ndim == 4 else holders[0][:, 0], before)
        else:
            kinds = {(tuple(x.shape), x.dtype) for x in self.rows(path)}
            raise Misuse(
                f"batch_transform leaves the samples of {batches.describe(path)} unlike: {kinds}. "
                "End it with a fixed size, such as Resize((h, w)) or a crop."
            )
        if column.leaf is not None:
            tags.update(after, path, column, results)
        return after


def transformed(batch: Any, step: Transform) -> Any:
    """The batch after a step that mixes nothing, for which each sample draws on its own."""
    if step._view_count():
        raise Misuse("Views cannot be part of batch_transform=. Put it in transform=.")
    parts = Parts(batch, None, "batch_transform")
    leaves = dense_leaves(parts) | object_leaves(parts)
    if step._is_costly:  # It may read the pixels on the host, through a stream of our own.
        for event in queued_work(parts.first_images.device):
            event.synchronize()
    table = BatchTable(parts, leaves, range(parts.count), step._extend, next_key())
    if table.may_move:
        _mind_strays(parts)
    changed = {path: table.batched(path) for path in table.columns}
    for path in parts.boxes:
        has_dropped = sum(map(len, changed[path])) < sum(map(len, parts[path]))
        if has_dropped and (problem := parts.left_behind(path)):
            raise Misuse(problem)
    return batches.with_entries(batch, changed)


def _mind_strays(parts: Parts) -> None:
    """The images have moved, so no target may have stayed where it was."""
    remedy = f"Put its geometry in transform=. {batches.CARRIED}"
    strays = [p for p, x in parts.rest.items() if note_of(x, LOOK) or batches.is_tv_tensor(x)]
    for name in map(batches.describe, (*strays, *parts.geometries)):
        raise Misuse(f"batch_transform moves the images, and would leave {name} stale. {remedy}")
    # A collate_fn that rebuilds the images has lost the notes on boxes and points as well.
    for path, value in () if note_of(parts.first_images, ROLE) else parts.rest.items():
        if value.ndim > 1 and value.is_floating_point():
            warn_once(
                f"batch_transform moves the images, but not {batches.describe(path)}, which may "
                f"hold boxes or points. {remedy}"
            )


def _sample(entries: Mapping[tuple[Any, Any, Any], Any]) -> dict[Any, Group]:
    sample: dict[Any, Group] = {}
    for (geometry, holder, key), value in entries.items():
        sample.setdefault(geometry, Group({})).nest.setdefault(holder, {})[key] = value
    return sample


def _raise(row: int, error: Exception) -> NoReturn:
    error.add_note(f"This was raised in batch_transform, for row {row} of the batch.")
    raise error


def _changes(track: Track, job: Job | None = None) -> bool:
    """Whether a track's pixels may have moved or, given its `job`, changed in any way."""
    is_image = isinstance(track.leaf, _BatchImage)
    kinds = (Warp, Displace, Colour, Cast, PixelOp) if job and is_image else (Warp, Displace)
    ops = track.ops[bool(is_image and track.leaf._peak) :]
    is_replaced = set(map(type, (job or track).sources)) != {_Row}
    return is_replaced or any(isinstance(op, kinds) for _, op in ops)


def _may_be_scaled(images: Tensor) -> bool:
    return images.is_floating_point() and (not images.is_cpu or bool(images.max() < _LEAST_LEVEL))


def _mind_units(track: Track) -> None:
    """The steps are far from the `transform` that decided their units, so say if they differ."""
    look = note_of(track.leaf._batch, LOOK)
    steps, later = look[2] if look[2:] and look[3] else (), track.ops[bool(track.leaf._peak) :]
    ops: list[Any] = list(takewhile(lambda op: type(op) is not Cast, (op for _, op in later)))
    fills = [abs(x) for op in ops if getattr(op, "fill", None) for x in np.ravel(op.fill.image)]
    is_scaled = steps and np.prod([max(scales) for scales, _ in steps]) < _LEAST_LEVEL
    is_shifted = any(any(offsets) for _, offsets in steps)
    if (is_scaled and max(fills, default=0) >= _LEAST_LEVEL) or (
        is_shifted and any(isinstance(op, Tonal) for op in ops)
    ):
        warn_once(
            "batch_transform has a colour step or a fill in levels, but gets images that have "
            "been through Normalize or ToTensor. Move that step to the end of batch_transform."
        )
    elif not look and max(fills, default=0) >= _LEAST_LEVEL and _may_be_scaled(track.leaf._batch):
        warn_once(
            "A collate_fn or other code has rebuilt the images, so a fill is taken in their own "
            "units. If they are in [0, 1], give 114 / 255 rather than 114."
        )
    elif track.leaf._peak and any(0 < fill < 1 for fill in fills):
        warn_once(
            "A fill in batch_transform is a level, as in transform=, though the batch is in "
            "[0, 1]. For grey, give 114 rather than 114 / 255."
        )
