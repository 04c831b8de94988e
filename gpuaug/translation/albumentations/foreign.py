"""Runs a step with no native form through Albumentations, with its sample's targets."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import Any

import numpy as np
import torch

from gpuaug._errors import Misuse
from gpuaug.plan.ops import ArrayForm, Present
from gpuaug.samples.arrays.forms import form_of
from gpuaug.samples.sources import as_array
from gpuaug.samples.tracks import Plan, Track
from gpuaug.transforms import conversion
from gpuaug.transforms.geometry.opencv import each_track
from gpuaug.translation.albumentations.drawing import own_copy
from gpuaug.translation.albumentations.targets import Targets
from gpuaug.translation.foreign import Foreign

_KINDS = {"image": "image", "map": "mask", "masks": "masks"}


class AsItIs(Foreign):
    _reads_targets = True

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        functions = getattr(step, "custom_apply_fns", None)  # Those of a Lambda.
        given = [name for name, f in (functions or {}).items() if "noop" not in repr(f)]
        acts_on = set(given if functions else step.available_keys)
        self._takes_targets = not acts_on.isdisjoint(("mask", "masks", "bboxes", "keypoints"))
        # A step that changes only images may still look at the rest.
        self._sees_masks = self._takes_targets or bool(getattr(step, "targets_as_params", ()))

    def _give(self, tracks: list[Track]) -> Iterable[Sequence[Any]]:
        columns = list(map(self._values, tracks))
        kinds = [_KINDS.get(track.leaf._kind) for track in tracks]
        return [(*row, kinds) for row in zip(*columns, strict=True)]

    def _values(self, track: Track) -> list[Any]:
        leaf = track.leaf
        if isinstance(leaf, Targets):
            return [(each.data, each.kinds, each.processors) for each in track.leaves]
        if leaf._kind == "image":
            return leaf._compute(track)
        if track.sources and self._sees_masks:
            masks = map(_narrowed, leaf._compute(track), track.leaves, track.sources)
            if leaf._kind == "masks" or (leaf._axes == "HW" and "1" not in form_of(track).axes):
                return list(masks)
            return [np.dstack(tuple(mask.reshape(-1, *mask.shape[-2:]))) for mask in masks]
        if self._takes_targets:
            raise Misuse(
                f"{self.name} runs as it is and may move pixels, which {leaf!r} cannot follow. "
                "Replace the step, or leave out that leaf's own options."
            )
        return [None] * len(track.leaves)

    @staticmethod
    def _call(step: Any, given: Sequence[Any]) -> Sequence[Any]:
        """Tracks have no names, so each takes the step's first free one of its kind."""
        step, (*values, kinds) = own_copy(step), given
        data, processors, added, places = dict[str, Any](), dict[str, Any](), {}, list[Any]()

        def place(value: Any, kind: str, wanted: Iterable[str]) -> str:
            spare = (f"{kind}{number}" for number in count(2))
            name = next(name for name in chain(wanted, spare) if name not in data)
            data[name], added[name] = value, kind
            return name

        for value, kind in zip(values, kinds, strict=True):
            if isinstance(value, tuple):
                entries, own, more = value
                data |= {name: entry for name, entry in entries.items() if name not in own}
                places.append({name: place(entries[name], k, [name]) for name, k in own.items()})
                processors = more | processors
            else:
                named = (n for n, k in step._additional_targets.items() if k == kind)
                places.append(value is not None and place(value, kind, [kind, *named]))
        _prepare(step, {name: k for name, k in added.items() if name != k}, processors)
        results = step(force_apply=True, **data)
        rest = {name: value for name, value in results.items() if name not in added}
        return [
            rest | {name: results[alias] for name, alias in at.items()}
            if isinstance(at, dict)
            else at and results[at]
            for at in places
        ]

    def _take_back(self, plan: Plan, tracks: list[Track], results: list[list[Any]]) -> None:
        columns = list(zip(plan.tracks, tracks, zip(*results, strict=True), strict=True))
        pixels = [c for c in columns if c[1].sources and c[2][0] is not False]
        part = copy.copy(plan)
        part.tracks, computed, values = map(list, zip(*pixels, strict=True))
        axes = [_axes(t, column[0], plan.size) for t, column in zip(computed, values, strict=True)]
        planes = [
            [_planes(x, own) for x in column] for own, column in zip(axes, values, strict=True)
        ]
        conversion.take_back(part, computed, list(map(list, zip(*planes, strict=True))))
        for (own, track), order in zip(each_track(part), axes, strict=True):
            source = track.sources[plan.rows[0]]
            if track.leaf._kind == "map" and source.dtype.kind == "f":
                track.leaves[:] = [leaf._with(_dtype=torch.float32) for leaf in track.leaves]
            if order:
                own.add(Present("array"), ArrayForm(order, source.channels, source.dtype))
        for whole, track, entries in columns:
            if isinstance(track.leaf, Targets):
                whole.sizes[plan.rows] = part.sizes
                for targets, data in zip(track.leaves, entries, strict=True):
                    targets.update(data)
        plan.share_canvas()


def _prepare(step: Any, additional: dict[str, str], processors: dict[str, Any]) -> None:
    """Make a copy of a step certain, seeded, and ready for targets in the library's inner form."""
    step.p = step.p if type(step).__name__ == "OneOrOther" else 1.0
    step.set_random_state(np.random.default_rng(random.getrandbits(64)), random)
    step.add_targets(additional)
    if hasattr(step, "set_processors"):
        step.set_processors(processors)
    elif hasattr(step, "disable_check_args_private"):
        step.disable_check_args_private()


def _narrowed(mask: np.ndarray, leaf: Any, source: Any) -> np.ndarray:
    """In its first type, which decides how a step's arithmetic wraps. OpenCV takes no int64."""
    if mask.dtype.kind == "f":
        return mask
    narrow = mask.astype(np.promote_types(getattr(leaf, "_given", source.dtype), np.uint8))
    fits = narrow.itemsize < 4 and np.array_equal(narrow, mask)
    return narrow if fits else mask.astype(np.int32)


def _axes(track: Track, result: Any, size: tuple[int, ...]) -> str:
    """Those of a result with channels, which a Lambda at a pipeline's end often puts first."""
    shape = tuple(np.shape(result))
    if len(shape) != 3 or track.leaf._kind == "masks":
        return ""
    is_tensor = torch.is_tensor(result) and track.leaf._kind == "image"
    return "CHW" if is_tensor or shape[1:] == size != shape[:2] else "HWC"


def _planes(result: Any, axes: str) -> Any:
    """A tensor tells `conversion` that the channels are first."""
    if not axes:
        return result
    planes = as_array(result).transpose([axes.index(axis) for axis in "CHW"])
    return torch.from_numpy(planes.copy("K"))
