"""Attributes on a batch's tensors, by which later steps know what leaf each one came from."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gpuaug.plan.fuse import peak_of
from gpuaug.plan.ops import Cast, Colour
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.columns import Column
from gpuaug.samples.jobs import Results
from gpuaug.samples.nest import Path
from gpuaug.samples.tracks import Track

KIND = "_gpuaug_leaf"
"""The attribute by which `filled` tells `pad_collate` a tensor's kind of leaf, and its fill."""

ROLE = "_gpuaug_role"
"""The attribute by which a batch's tensors tell MixUp and its kin what they are. See `role_of`."""

LOOK = "_gpuaug_look"
"""The attribute by which a tensor tells `gpuaug.show` how to draw it. See `look_of`."""

SHARES = "_gpuaug_shares"
"""On a sample's boxes that have a `min_visibility`: how much of each is left so far."""

FUSED = "_gpuaug_fused"
"""Set on the outputs of a device on which Triton has passed its check, for the mixers."""

latest_looks: dict[Path, tuple[Any, ...]] = {}
"""The last look at each place in a sample, for tensors that were rebuilt and so lost theirs."""

_MOST_LOOKS = 256


def kind_of(column: Column) -> tuple[str, float]:
    leaf = column.leaf
    return ("listed", 0) if leaf is None else (leaf._kind, getattr(leaf, "_fill", 0))


def role_of(columns: list[Column]) -> tuple[Any, ...]:
    """A kind of leaf, and what is needed to make one again. Plain, so that it can be saved."""
    leaf = columns[0].leaf
    if leaf._kind == "map":
        names = [name for name in ("fill", "interpolation") if hasattr(leaf, f"_{name}")]
        return "map", {name: np.array(getattr(leaf, f"_{name}")).tolist() for name in names}
    if leaf._kind != "listed":
        return (leaf._kind,)
    if not isinstance(leaf, Boxes):
        sets = (x for column in columns for x in column.values if isinstance(x, Keypoints))
        paired = next((x for x in sets if x._flip_pairs and x._points.size), None)
        return ("points", paired._flip_pairs, paired._points.shape[-2]) if paired else ("points",)
    fields = set.intersection(*({key for key, _ in column.fields} for column in columns))
    options = {"clip": bool(leaf._clip), "min_visibility": leaf._min_visibility}
    strangers = set.intersection(*map(_with_a_row_for_each, columns))
    places = tuple(fields), bool(columns[0].views)
    return "boxes", leaf._format, leaf._relative, *places, options, tuple(strangers)


def _with_a_row_for_each(boxes: Column) -> set[Any]:
    """The keys of the siblings that may belong to the boxes, but are not among their fields."""
    counts = [len(leaf._corners) for leaf in boxes.values]
    return {
        key
        for key, other in boxes.strangers
        if any(counts) and all(other.row_count(at) == count for at, count in enumerate(counts))
    }


def look_of(column: Column, view: int, results: Results) -> tuple[Any, ...]:
    """A kind of leaf, its geometry, and how to read its values. Plain, so that it can be saved."""
    name, *details = _details(column, view, results)
    path = (*column.path, view) if column.views else column.path
    return _remembered(path, (name, (column.group, view), *details))


def _details(column: Column, view: int, results: Results) -> tuple[Any, ...]:
    if not (tables := results.value_steps.get((column.path, view))):
        return column.leaf._look()
    (steps, *units), others = tables[0], tables[-1][0]
    return column.leaf._look()[0], tuple(step for step in steps if step in others), *units


def _remembered(path: Path, look: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(latest_looks) > _MOST_LOOKS:
        latest_looks.clear()
    latest_looks[path] = look
    return look


def update(entry: Any, path: Path, column: Column, results: Results) -> None:
    """Bring a batch's inherited tags up to date, after it has been through `column` of a table."""
    tensors = entry if isinstance(entry, list) else [entry]
    name, *details = _details(column, 0, results)
    for tensor in tensors if name == "boxes" else ():
        setattr(tensor, ROLE, (name, *details, *getattr(tensor, ROLE)[3:]))
    if (old := getattr(tensors[0], LOOK, None)) is None:
        return
    if name == "image":
        steps, is_unsigned, peak = details
        details = [steps if peak or is_unsigned else old[2] + steps, old[3] or is_unsigned, peak]
    setattr(tensors[0], LOOK, _remembered(path, (name, old[1], *details)))


def value_steps(track: Track, dtype: torch.dtype) -> tuple[list[Any], bool, int | None]:
    """Each (scale, offset) that took images from [0, 1] to their values; whether they were
    unsigned; and their peak, if they still are.

    Arithmetic that the rows do not share is augmentation, and is not there to be undone.
    """
    peak = stored = peak_of(track.sources[0].dtype)
    steps: list[tuple[Any, ...]] = [((float(peak or 1),), (0.0,))]
    for rows, op in track.ops:
        if type(op) is Cast and rows[0] == 0:
            steps += [(((op.peak or 1) / (peak or 1),), (0.0,))] * op.scale
            peak = op.peak
        elif type(op) is Colour and rows[0] == 0:
            scales, offsets = (
                set(map(tuple, np.atleast_2d(v).astype(float).tolist())) for v in op[:2]
            )
            if len(rows) == len(track.leaves) and len(scales) == len(offsets) == 1:
                # An inversion is part of the picture.
                steps += [(*scales, *offsets)] * (min(*scales) > 0)
            peak = None
    return [] if peak or dtype == torch.uint8 else steps, stored is not None, peak


def inherit(tensor: Any, original: Any) -> Any:
    """Give `tensor` the role and look of the one that it replaces."""
    for tag in (ROLE, LOOK, FUSED):
        if hasattr(original, tag):
            setattr(tensor, tag, getattr(original, tag))
    return tensor
