"""What every translated step of Albumentations is: a chance, and the library's ways of calling."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from gpuaug._errors import Misuse, warn_once
from gpuaug.plan.draws import TableDraws, is_in_scope, nested_scope
from gpuaug.samples import nest
from gpuaug.samples.annotations import Annotation, Boxes, Keypoints
from gpuaug.samples.calls import recorder
from gpuaug.samples.leaves import Image, Leaf
from gpuaug.samples.maps import Mask, Masks
from gpuaug.samples.sources import InMemory, as_array, is_pil_image
from gpuaug.samples.tracks import History, Plan, Recording, Resolver, Track
from gpuaug.transforms.base import Transform
from gpuaug.translation.albumentations import targets
from gpuaug.translation.albumentations.drawing import blaming
from gpuaug.translation.albumentations.targets import Targets
from gpuaug.translation.foreign import Foreign
from gpuaug.translation.libraries import Fixed

_PIXELS, _NUMBERS = ("image", "images", "mask", "masks"), ("bboxes", "keypoints")
_VOLUMES = ("volume", "volumes", "mask3d", "masks3d")
_FORMATS = {"pascal_voc": "xyxy", "albumentations": "xyxy", "coco": "xywh", "yolo": "cxcywh"}


class Step(Transform):
    """The library's `step`, where `body` does what it does once it is chosen."""

    def __init__(self, step: Any, body: Transform) -> None:
        self.body, self.name = body, getattr(body, "name", type(step).__name__)
        bases = {base.__name__ for base in type(step).__mro__}
        self.p = 1.0 if "OneOrOther" in bases else step.p
        self._can_be_forced = "SomeOf" not in bases and (self.p > 0 or "BaseCompose" in bases)
        self._is_costly = body._is_costly
        self._leaves_targets = "ImageOnlyTransform" in bases and not isinstance(body, Foreign)
        self._reads_targets = getattr(body, "_reads_targets", False)
        self._saves_params = getattr(step, "save_applied_params", False)
        self._seed, self._calls = step.seed, 0
        self._processors = step.processors if "Compose" in bases else {}
        usual = {name: name for name in (*_PIXELS, *_NUMBERS, *_VOLUMES)}
        self._kinds: dict[str, str] = usual | step._additional_targets
        labels = (name for p in self._processors.values() for name in p.params.label_fields or ())
        self._other_keys = step.available_keys - {*self._kinds, "labels", *labels}
        inner = (part._named for part in getattr(body, "transforms", ()))
        self._named: set[str] = set(self._kinds).union(*inner)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A translated pipeline has no {name!r}. Nest, change or save the original, and call "
            "gpuaug.translate last."
        )

    def _likeness(self) -> Hashable:
        return id(self)

    def __repr__(self) -> str:
        name = self.name if isinstance(self.body, Fixed) else repr(self.body)
        return name + f" (p={self.p:g})" * (self.p < 1)

    def chosen(self, plan: Plan, is_forced: bool = False) -> Plan:
        is_certain = self.p >= 1 or (is_forced and self._can_be_forced)
        return plan if is_certain else plan.sometimes(self.p)

    def apply(self, plan: Plan) -> None:
        """Record it on all of the plan's rows."""
        if self._leaves_targets:
            plan = copy.copy(plan)
            plan.tracks = [track for track in plan.tracks if track.leaf._kind == "image"]
        if plan and plan.tracks:
            self.body._extend(plan)

    def _extend(self, plan: Plan) -> None:
        if any(getattr(track.leaf, "_is_augmented", False) for track in plan.tracks):
            return
        for name, kind in (("bboxes", Boxes), ("keypoints", Keypoints)):
            if name in self._processors and not any(isinstance(t.leaf, kind) for t in plan.tracks):
                warn_once(
                    f"{self.name} has parameters for {name}, but found none to move. Mark them "
                    f"with gpuaug.{kind.__name__}, or give the loader this pipeline alone, and "
                    f"dicts with the keys 'image' and {name!r}."
                )
        self._replay(plan, ())

    def _replay(self, plan: Plan, steps: Sequence[Transform]) -> None:
        """Run as the outermost step, which converts boxes and points there and back."""
        plan = copy.copy(plan)
        if self._seed is not None:  # It takes the place of the loader's, which begins each key.
            keys = (key.partition(b"/")[2] or key for key in plan.draws.keys)
            plan.draws = TableDraws([b"%d/%b" % (self._seed, key) for key in keys])
        if not (plan := self.chosen(plan)):
            return
        with blaming(self.name, plan):
            own = [(t, targets.opened(t, plan.rows, self._processors)) for t in plan.tracks]
        plan.tracks = sorted((track for _, track in own), key=lambda t: t.leaf._kind != "image")
        self.apply(plan)
        with blaming(self.name, plan):
            for track, moved in own:
                if moved is not track:
                    targets.close(track, plan.rows, moved)

    def __call__(self, *inputs: Any, force_apply: bool = False, **data: Any) -> Any:
        """On leaves, as any transform; or in the library's way, which gives its dict."""
        if inputs and (data or isinstance(inputs[0], np.ndarray)):
            raise Misuse("Give every target by its name, as in image=..., or give leaves alone.")
        step = self
        if force_apply and self._can_be_forced:
            step = copy.copy(self)
            step.p = 1.0
        self._calls += 1
        # Outside a loader, a seed gives the same run of results each time, as in the library.
        counts = self._seed is not None and not is_in_scope()
        with nested_scope(b"/%d" % self._calls) if counts else nullcontext():
            if inputs:
                return Transform.__call__(step, *inputs)
            return step._on_dict(self._with_leaves(data), only_known=True)

    def _with_leaves(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if partly := sorted(self._named.intersection(data).difference(self._kinds)):
            raise Misuse(
                f"{partly} would follow only some of the steps. Give the outermost Compose those "
                "additional_targets."
            )
        marked = dict(data)
        for name, kind in self._kinds.items():
            if (value := data.get(name)) is not None and kind not in _NUMBERS:
                marked[name] = _marked(value, name, kind)
        if self._is_costly and isinstance(masks := marked.get("masks"), list):
            marked["masks"] = [_mark(mask, flag="_is_listed") for mask in masks]
        return marked

    def _numbers(self, data: Mapping[str, Any]) -> dict[str, str]:
        """The kind of each entry that has boxes or points as plain numbers."""
        kinds = ((name, self._kinds.get(name, "")) for name in data)
        return {n: k for n, k in kinds if k in _NUMBERS and not isinstance(data[n], Leaf | None)}

    def _on_dict(self, data: dict[str, Any], only_known: bool) -> dict[str, Any]:
        """With `only_known`, images under other keys stay as they are, as in the library."""
        numbers, leaves, moving = self._numbers(data), list[Any](), dict[str, Any]()
        # Steps look at the first of each kind.
        for name in dict.fromkeys((*filter(data.__contains__, self._kinds), *data)):
            is_known = name in self._kinds or isinstance(data[name], Annotation) or not only_known
            ends = nest.ends(data[name]) if is_known and name not in numbers else ()
            if own := [leaf for _, leaf in ends if isinstance(leaf, Leaf)]:
                leaves, moving[name] = leaves + own, data[name]
        if not any(isinstance(leaf, Image) for leaf in leaves):
            raise Misuse(f"{self.name} was given no image=, but only {list(data)}.")
        rest = {name: value for name, value in data.items() if name not in moving}
        rest |= {"applied_transforms": []} if self._saves_params else {}
        if self._reads_targets:  # They are read again with the batch, and may have been changed.
            rest |= {name: copy.deepcopy(data[name]) for name in numbers}
        *results, given = self._record([*leaves, Targets(rest, numbers, self._processors)])
        # A step that runs as it is may change or add entries of its own, as ReplayCompose does.
        if numbers or self._saves_params or (self._is_costly and self._other_keys):
            resolver = Resolver()
            resolver.upright = all(getattr(leaf, "_orient", True) for leaf in leaves)
            rest = resolver.track([given]).leaf.data
            if self._is_costly:
                results = [_Planned.leaf(each, resolver.track([each])) for each in results]
        if not self._reads_targets:
            given._history.recording.inputs = given._history.recording.inputs[:-1]
        made = map(_unknown_form, results)
        return data | rest | nest.replace(moving, Leaf, lambda leaf: next(made))

    def _marked(self, sample: Any) -> Any:
        """For the loader: a sample in the library's own form has its targets marked by name."""
        if not isinstance(sample, Mapping) or not ("image" in sample or "images" in sample):
            return sample
        data = self._with_leaves(sample)
        for name, value in sample.items():
            if is_pil_image(data[name]):
                raise Misuse(
                    f"sample[{name!r}] is a PIL image, which may be a mask. Name it in the "
                    "pipeline's additional_targets, or mark it with the loader's leaves=."
                )
            is_listed = self._kinds.get(name) == "masks" and isinstance(value, list | tuple)
            if is_listed and not any(isinstance(mask, Leaf) for mask in value):
                data[name] = Masks(value)  # Their number differs from sample to sample.
        fields = {kind: p.params.label_fields or () for kind, p in self._processors.items()}
        if isinstance(boxes := data.get("bboxes"), Boxes) and fields.get("bboxes"):
            data["bboxes"] = boxes = boxes._copy()
            boxes._fields = boxes._fields or tuple(fields["bboxes"])
        has_more = self._is_costly and any(self._kinds.get(name, name) != name for name in data)
        if (numbers := self._numbers(data)) or has_more or not self._other_keys.isdisjoint(data):
            # Only a call has the keys, and the entries that are no leaves, so it is recorded now.
            data = self._on_dict(data, only_known=False)
            for name in data.keys() & ("image", "images"):
                data[name] = nest.replace(data[name], Image, partial(_mark, flag="_is_augmented"))
            for name, kind in numbers.items():
                data |= self._batched(data, sample, name, fields.get(kind, ()))
        return nest.rebuild(sample, list(data), list(data.values()))

    def _batched(self, data: Any, given: Any, name: str, fields: Sequence[str]) -> dict[str, Any]:
        """Leaves for boxes or points that have been moved, and their labels in their first type."""
        labels = {key: np.asarray(data[key], as_array(given[key]).dtype) for key in fields}
        numbers = np.asarray(data[name], np.float32)
        if name != "bboxes" or not fields or numbers.shape[1:] > (4,):
            return {key: _Listed(values) for key, values in {name: numbers, **labels}.items()}
        format = self._processors["bboxes"].params.format
        is_relative = format in ("yolo", "albumentations")
        boxes = Boxes(numbers, format=_FORMATS[format], relative=is_relative, fields=fields)
        return {name: boxes} | {k: v if len(v) else [] for k, v in labels.items()}


def _marked(value: Any, name: str, kind: str) -> Any:
    if kind in _VOLUMES:
        raise Misuse(f"{name}= is a volume, which gpuaug cannot transform. Use the library itself.")
    if kind == "masks" and not isinstance(value, list | tuple):
        return value if isinstance(value, Leaf) else Masks(value)
    if kind in ("images", "masks"):
        return [_marked(each, name, kind[:-1]) for each in value]
    if isinstance(value, Leaf) and (kind == "image" or not isinstance(value, Image)):
        return value
    if kind == "image":
        return Image(value)
    is_array = isinstance(value, np.ndarray)
    is_float = (
        value._is_made_float() if isinstance(value, Image) else is_array and value.dtype.kind == "f"
    )
    dtype = torch.float32 if is_float else torch.int64
    if is_array and value.ndim == 3:
        return Mask(value, dtype=dtype, channel_axis=-1)._with(_given=value.dtype)._as_array()
    if is_array:
        return Mask(value, dtype=dtype)._with(_given=value.dtype)
    has_axis = isinstance(value, Image) and value._rearranged and value._form().axes == "HW1"
    return Mask(value, dtype=dtype)._with_three_axes() if has_axis else Mask(value, dtype=dtype)


@recorder
def _mark(plan: Plan, *, flag: str) -> None:
    """Tells later steps that a leaf has been through the pipeline, or is one of `masks`."""
    (track,) = plan.tracks
    track.leaves[:] = [leaf._with(**{flag: True}) for leaf in track.leaves]


def _unknown_form(leaf: Any) -> Any:
    """Only the plan knows what the steps made of its axes and values."""
    if isinstance(leaf, Image):
        leaf._rearranged = leaf._revalued = True
    elif getattr(leaf, "_axis_count", 0) > 2:
        leaf._rearranged = True
    return leaf


class _Names(list[Any]):
    """A list that can carry the tags of a batch's tensors."""


class _Listed(Annotation):
    """Finished numbers or names, which are batched as a list since their count varies."""

    _stack = False

    def __init__(self, values: np.ndarray) -> None:
        self._values = values if values.dtype.kind in "buif" else _Names(values.tolist())

    def _likeness(self) -> Hashable:
        return _Listed

    def _compute(self, track: Track) -> list[Any]:
        return [leaf._values for leaf in track.leaves]


class _Planned:
    """A leaf's track as a costly pipeline left it, so that the work is not done again."""

    def __init__(self, track: Track, replaces: History) -> None:
        self._track = replace(track, sources=[s for s in track.sources if type(s) is InMemory])
        self.replaces = replaces  # Only for `explain`, so it is not pickled.

    def __getstate__(self) -> dict[str, Any]:
        return {"_track": self._track}

    @classmethod
    def leaf(cls, leaf: Any, track: Track) -> Any:
        # Boxes and points no longer have an image beside them.
        first = track.leaf if track.sources else track.leaf._with(_canvas=tuple(track.start[0]))
        recording = Recording(cls(track, leaf._history), b"", (first,))
        return leaf._with_history(History(recording, 0))

    def _likeness(self) -> Hashable:
        return _Planned

    def _replay(self, plan: Plan, steps: Sequence[_Planned]) -> None:
        (whole,) = plan.tracks
        for row, step in zip(plan.rows[:, None], steps, strict=True):
            whole.restart(row, replace(step._track, leaves=[whole.leaves[row[0]]]))
