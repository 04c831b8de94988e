"""Attributes on a batch's tensors, by which later steps know what leaf each one came from."""

from __future__ import annotations

from typing import Any

from gpuaug.samples.annotations import Annotation, Boxes, Keypoints
from gpuaug.samples.leaves import Depth, Mask, Masks
from gpuaug.samples.marking import Slot
from gpuaug.samples.nest import Path

KIND = "_gpuaug_leaf"
"""The attribute by which `filled` tells `pad_collate` a tensor's kind of leaf, and its fill."""


ROLE = "_gpuaug_role"
"""The attribute by which a batch's tensors tell MixUp and its kin what they are. See `role_of`."""

LOOK = "_gpuaug_look"
"""The attribute by which a tensor tells `gpuaug.show` how to draw it. See `look_of`."""

latest_looks: dict[Path, tuple[Any, ...]] = {}
"""The last look at each place in a sample, for tensors that were rebuilt and so lost theirs."""

_MOST_LOOKS = 256


def kind_of(slot: Slot) -> tuple[str, float]:
    leaf = slot.leaf
    if leaf is None or isinstance(leaf, Annotation):
        return "stacked" if leaf is not None and leaf._stack else "listed", 0
    if isinstance(leaf, Mask | Depth):
        return "map", leaf._fill
    return "masks" if isinstance(leaf, Masks) else "image", 0


def role_of(slots: list[Slot]) -> tuple[Any, ...]:
    """A kind of leaf, and for boxes what is needed to read them. Plain, so that it can be saved."""
    first = slots[0]
    kind = kind_of(first)[0]
    if kind != "listed":
        return (kind,)
    if not isinstance(first.leaf, Boxes):
        return ("points",)
    fields = set.intersection(*({key for key, _ in slot.fields} for slot in slots))
    return "boxes", first.leaf._format, first.leaf._relative, tuple(fields), first.viewed


def look_of(slot: Slot, other: Slot, view: int) -> tuple[Any, ...]:
    """A kind of leaf, its geometry, and how to read its values. Plain, so that it can be saved.

    Arithmetic that `other` sample does not share is augmentation, and is not there to be undone.
    """
    leaf, geometry = slot.leaf, (slot.group, view)
    look: tuple[Any, ...]
    if isinstance(leaf, Boxes):
        look = "boxes", geometry, leaf._format, bool(leaf._relative)
    elif isinstance(leaf, Mask):
        look = "mask", geometry, float(leaf._fill)
    elif isinstance(leaf, Keypoints):
        look = "points", geometry
    elif isinstance(leaf, Masks | Depth):
        look = "masks" if isinstance(leaf, Masks) else "depth", geometry
    else:
        job, shared = slot.results[view], other.results[view].value_steps()
        steps = tuple(step for step in job.value_steps() if step in shared)
        look = "image", geometry, steps, job.origin[0].kind in "ub"
    if len(latest_looks) > _MOST_LOOKS:
        latest_looks.clear()
    latest_looks[(*slot.path, view) if slot.viewed else slot.path] = look
    return look


def inherit(tensor: Any, original: Any) -> Any:
    """Give `tensor` the role and look of the one that it replaces."""
    for tag in (ROLE, LOOK):
        if hasattr(original, tag):
            setattr(tensor, tag, getattr(original, tag))
    return tensor
