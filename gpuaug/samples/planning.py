"""Runs a transform over a marked sample: boxes and points are moved, and pixels become jobs."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import compress
from typing import Any

import numpy as np
import torch

from gpuaug._errors import Misuse, warn_once
from gpuaug.plan.draws import Draws
from gpuaug.plan.fuse import Units
from gpuaug.plan.points import area_gains
from gpuaug.samples import nest
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.jobs import Job, make_job, share_decoding
from gpuaug.samples.leaves import Image, Masks
from gpuaug.samples.marking import Marked, Slot
from gpuaug.samples.recording import Recorder
from gpuaug.samples.sources import InMemory
from gpuaug.samples.tracks import Plan, Resolver, Track
from gpuaug.storage.types import Opened


def plan_sample(
    sample: Marked,
    opened: dict[Hashable, Opened],
    transform: Recorder | None,
    key: bytes,
    dtype: torch.dtype,
) -> list[Job]:
    """Fill the sample's slots, and return the jobs among them. `key` decides every draw.

    `opened` has the files of `sample.files()` under the same keys; any it lacks are read now.
    """
    slots = sample.slots
    if not slots and transform is not None:
        raise Misuse(
            "transform= was given, but the sample has no leaves for it to act on. Return "
            "gpuaug.Image(...) from __getitem__, or mark an entry with leaves={0: gpuaug.Image}."
        )
    resolver = Resolver(opened)
    if sample.arrays and transform is not None:
        _mind_unmarked_pixels(sample, resolver)
    if len(slots) == 1 and isinstance(slots[0].leaf, Image):
        return _plan_image(slots[0], slots[0].leaf, resolver, transform, key, dtype)
    jobs: list[Job] = []
    if transform is None and all(isinstance(slot.leaf, Image) for slot in slots):
        # Images with no transform and no targets have no geometry to share.
        for slot in slots:
            _plan_group([slot], resolver, None, key, dtype, jobs)
    else:
        for group in dict.fromkeys(slot.group for slot in slots):
            members = [slot for slot in slots if slot.group == group]
            resolver.upright = all(getattr(slot.leaf, "_orient", True) for slot in members)
            group_key = b"%b/group %d" % (key, group) if group else key
            _plan_group(members, resolver, transform, group_key, dtype, jobs)
    share_decoding(jobs)
    return jobs


def _plan_image(
    slot: Slot,
    image: Image,
    resolver: Resolver,
    transform: Recorder | None,
    key: bytes,
    dtype: torch.dtype,
) -> list[Job]:
    """A sample whose only leaf is an image. Its decode is the shortest, so overhead counts most."""
    plan = Plan([resolver.track(image)])
    if transform is not None:
        transform._extend(plan, Draws(key))
    units: Units = "uint8" if dtype is torch.uint8 else "unit"
    for view, branch in enumerate(plan.views or (plan,)):
        leaf, opened, start, ops, _ = branch.tracks[0]
        job = make_job(
            Track(leaf, opened, start, ops + branch.ops, branch.size),
            dtype,
            units,
            (slot.path, view),
        )
        slot.results.append(job)
    if plan.views:
        slot.viewed = True
        share_decoding(slot.results)
    return slot.results


def _mind_unmarked_pixels(sample: Marked, resolver: Resolver) -> None:
    """An array of the canvas's size that is no leaf would stay put while the leaves move."""
    canvases = {resolver.track(slot.leaf).size for slot in sample.slots if slot.leaf is not None}
    for path, shape in sample.arrays:
        if shape[:2] not in canvases and shape[-2:] not in canvases:
            continue
        problem = (
            f"{nest.describe(path)} has the shape {shape} of the sample's pixels, but is no leaf, "
            "so transform= leaves it as it is. To have it follow, wrap it in gpuaug.Image or "
            "gpuaug.Mask, or mark it with the loader's leaves=."
        )
        if not any(isinstance(slot.leaf, Image) for slot in sample.slots):
            raise Misuse(problem)
        warn_once(problem, key=f"no leaf at {path}")


def _plan_group(
    slots: list[Slot],
    resolver: Resolver,
    transform: Recorder | None,
    key: bytes,
    dtype: torch.dtype,
    jobs: list[Job],
) -> None:
    plan = Plan([resolver.track(slot.leaf) for slot in slots if slot.leaf is not None])
    if transform is not None:
        transform._extend(plan, Draws(key))
    for view, branch in enumerate(plan.views or (plan,)):
        tracks = branch.settled()
        kept_rows: dict[Slot, np.ndarray] = {}
        for slot, track in zip(slots, tracks, strict=True):
            if isinstance(track.leaf, Boxes):
                _move_boxes(slot, track, kept_rows)
        for slot, track in zip(slots, tracks, strict=True):
            if isinstance(track.leaf, Keypoints):
                points = track.leaf._moved(track.start, track.ops)
                slot.results.append(torch.from_numpy(points[kept_rows.get(slot, slice(None))]))
            elif track.opened is not None:
                if isinstance(track.leaf, Masks):
                    track = _kept_masks(track, kept_rows.get(slot))
                units: Units = "uint8" if dtype is torch.uint8 else "unit"
                job = make_job(track, dtype, units, (slot.path, view))
                slot.results.append(job)
                jobs.append(job)
    if plan.views:
        for slot in slots:
            slot.viewed = True
            for _, field in slot.fields:
                field.viewed = True


def _move_boxes(slot: Slot, track: Track, kept_rows: dict[Slot, np.ndarray]) -> None:
    boxes = track.leaf
    assert isinstance(boxes, Boxes)
    slot.leaf = boxes  # A translated step may have changed their format.
    corners, keep = boxes._moved(track.start, track.ops)
    if boxes._stack:
        slot.results.append(torch.from_numpy(boxes._as_given(corners, track.size)))
        return
    if slot.strangers and not keep.all():
        raise Misuse(
            f"a box of {nest.describe(slot.path)} left the canvas and was dropped, but its "
            f"sibling(s) {list(slot.strangers)} also have {len(keep)} row(s), and may belong to "
            "the boxes. Name all that do in Boxes(fields=(...)), or pass fields=() if none does."
        )
    slot.results.append(torch.from_numpy(boxes._as_given(corners[keep], track.size)))
    for key, field in slot.fields:
        if field.leaf is not None:
            kept_rows[field] = keep
        elif key == "area":
            gains = area_gains(boxes._in_pixels(track.start), corners, track.ops)
            areas = _kept(field.rows, keep) * torch.from_numpy((gains * boxes._area_gains)[keep])
            field.results.append(areas.float())
        else:
            field.results.append(_kept(field.rows, keep))


def _kept(rows: Any, keep: np.ndarray) -> Any:
    """The kept rows: a tensor if they are numbers, and else a list."""
    if isinstance(rows, torch.Tensor):
        return rows.as_subclass(torch.Tensor)[torch.from_numpy(keep)]
    if not isinstance(rows, np.ndarray) and not len(rows):
        return torch.zeros(0, dtype=torch.int64)  # An empty list has no type; labels are usual.
    try:
        numbers = np.asarray(rows)
    except ValueError:  # Rows of unequal length, such as polygons.
        return list(compress(rows, keep))
    if numbers.dtype.kind not in "buif":
        return list(compress(rows, keep))
    return torch.from_numpy(numbers[keep])


def _kept_masks(track: Track, keep: np.ndarray | None) -> Track:
    assert isinstance(track.opened, InMemory)
    pixels = track.opened.pixels
    if not pixels.size:
        pixels = np.zeros((*track.start, 0), np.uint8)
    elif keep is not None and not keep.all():
        pixels = pixels[:, :, keep]
    return track._replace(opened=InMemory(pixels, track.opened.name))
