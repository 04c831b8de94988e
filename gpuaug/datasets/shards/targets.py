"""Boxes, their fields and arrays of labels, to JSON and back.

Any reader finds plain lists. The entry "gpuaug" says what they were.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gpuaug._errors import BadSample
from gpuaug.datasets.coco import masks as coco_masks
from gpuaug.plan.geometry import Size
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.maps import Masks
from gpuaug.transforms import Resize

_MARK = "gpuaug"


def of_label(label: Any) -> dict[str, Any]:
    if isinstance(label, np.ndarray):
        return {"label": label.tolist(), _MARK: {"dtype": label.dtype.name}}
    return {"label": label}


def of_objects(target: dict[str, Any], old: Size, new: Size) -> dict[str, Any]:
    """A detection target, for its image resized from `old` to `new`."""
    boxes: Boxes = target["boxes"]
    if boxes._canvas not in (None, old):
        raise BadSample(
            f"the image has size {old}, but its annotations state {boxes._canvas} (height, "
            "width). Mend them, or pass --no-orient if they ignore its EXIF orientation."
        )
    scale = np.divide(new, old)[::-1]
    corners = boxes._corners * np.tile(new[::-1] if boxes._held_relative else scale, 2)
    fields: dict[str, Any] = {}
    document = target | {"boxes": corners.tolist(), _MARK: {"size": new, "fields": fields}}
    for key in map(str, boxes._fields or ()):
        value = target[key]
        if isinstance(value, Masks):
            document[key], fields[key] = _run_lengths(value, old, new), {"kind": "masks"}
        elif isinstance(value, Keypoints):
            points = value._points * [*scale, 1]
            document[key] = points.tolist()
            fields[key] = {"kind": "points", "shape": points.shape, "pairs": value._flip_pairs}
        else:
            values = value.numpy()
            document[key] = (values * scale.prod() if key == "area" else values).tolist()
            fields[key] = {"kind": "tensor", "dtype": values.dtype.name}
    return document


def _run_lengths(masks: Masks, old: Size, new: Size) -> list[dict[str, Any]]:
    from pycocotools import mask

    if not masks._row_count():
        return []
    planes = np.asarray(masks if old == new else Resize(new)(masks))
    encoded = mask.encode(np.asfortranarray(planes.transpose(1, 2, 0)))
    return [{"size": runs["size"], "counts": runs["counts"].decode()} for runs in encoded]


def restored(document: Any, name: str) -> Any:
    """What `pack` made `document` from. Anyone else's stays as it is."""
    if not (isinstance(document, dict) and isinstance(document.get(_MARK), dict)):
        return document
    mark = document.pop(_MARK)
    if "dtype" in mark:
        return document | {"label": np.array(document["label"], mark["dtype"])}
    height, width = mark["size"]
    for key, field in mark["fields"].items():
        rows = document[key]
        if field["kind"] == "masks":
            shapes = [bytearray(coco_masks.pack(runs)) for runs in rows]
            document[key] = coco_masks.drawn_masks(shapes, (height, width), name)
        elif field["kind"] == "points":
            document[key] = Keypoints(np.reshape(rows, field["shape"]), flip_pairs=field["pairs"])
        else:
            document[key] = torch.from_numpy(np.array(rows, field["dtype"]))
    document["boxes"] = boxes = Boxes(document["boxes"], fields=tuple(mark["fields"]))
    boxes._canvas = height, width
    return document
