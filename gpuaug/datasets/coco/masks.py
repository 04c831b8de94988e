"""COCO's masks: checked and packed when the file is parsed, and drawn by pycocotools.

That library trusts its input, so whatever would make it overrun memory is refused here.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.limits import limits
from gpuaug.codecs.types import Header, Reading
from gpuaug.datasets.findings import naming
from gpuaug.plan.geometry import Size
from gpuaug.samples.maps import Masks
from gpuaug.samples.sources import InMemory

_FARTHEST_POINT = 10**6
_LONGEST_OUTLINE = 2**21
_UINT8 = np.dtype(np.uint8)


def pack(segmentation: Any) -> bytes:
    """Empty if the annotation has no mask."""
    shape = _checked(segmentation)
    if isinstance(shape, list):
        # Fewer than three points enclose nothing, and pycocotools would take two for a box.
        shape = [points.ravel().tolist() for points in shape if len(points) > 2]
    return pickle.dumps(shape) if segmentation else b""


def outline(segmentation: Any) -> list[list[float]]:
    """Points whose bounds are those of the mask. It is not drawn."""
    from pycocotools import mask

    shape = _checked(segmentation)
    if isinstance(shape, list):
        return [point for points in shape for point in points.tolist()]
    counts = _counts(shape, *shape["size"])
    if not any(counts[1::2]):
        return []
    x, y, across, down = mask.toBbox(mask.frPyObjects(shape | {"counts": counts}, *shape["size"]))
    return [[x, y], [x + across, y + down]]


def _checked(segmentation: Any) -> dict[str, Any] | list[np.ndarray]:
    """Run lengths, or the points of each polygon."""
    try:
        if not segmentation:
            return []
        if isinstance(segmentation, dict):
            if not isinstance(counts := segmentation["counts"], str):
                counts = np.array(counts, np.int32).ravel().tolist()
            size = np.array(segmentation["size"], np.int32).reshape(2)
            return {"size": size.tolist(), "counts": counts}
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        outlines = [np.array(polygon, np.float64).reshape(-1, 2) for polygon in polygons]
        if not all(np.abs(points).max(initial=0) <= _FARTHEST_POINT for points in outlines):
            raise ValueError("a point is far off any image")
        return outlines
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise BadSample(
            "its segmentation is neither polygons, [[x, y, ...]], nor run lengths with a size and "
            "counts. Mend it, or pass masks=False."
        ) from error


def draw(shapes: Sequence[bytes | bytearray], height: int, width: int) -> np.ndarray:
    """(H, W, N) uint8 masks of 0 and 1."""
    from pycocotools import mask

    if (size := height * width * len(shapes)) > limits.max_decoded_bytes:
        raise limits._exceeded("max_decoded_bytes", f"the masks would take {size:,} bytes")
    pixels = np.zeros((height, width, len(shapes)), np.uint8)
    for channel, packed in enumerate(shapes):
        shape = pickle.loads(packed) if packed else []
        if isinstance(shape, dict):
            pixels[:, :, channel] = _drawn_runs(shape, height, width)
        elif shape:
            _check_lengths(shape)
            runs = mask.merge(mask.frPyObjects(shape, height, width))
            # The copy is strided and slow, so it keeps to the object's box.
            x, y, across, down = map(int, mask.toBbox(runs))
            box = np.s_[y : y + down, x : x + across]
            pixels[:, :, channel][box] = _drawn_runs(runs, height, width)[box]
    return pixels


def _check_lengths(polygons: list[list[float]]) -> None:
    for polygon in polygons:
        if np.abs(np.subtract(polygon[2:], polygon[:-2])).sum() > _LONGEST_OUTLINE:
            raise BadSample(
                "a polygon is over a million pixels long. Mend it, or pass masks=False."
            )


def _drawn_runs(runs: dict[str, Any], height: int, width: int) -> np.ndarray:
    # pycocotools' `decode` leaves stray memory after runs that are too short, and warns on NumPy 2.
    counts = _counts(runs, height, width)
    return (np.arange(len(counts)) % 2).astype(np.uint8).repeat(counts).reshape(width, height).T


def _counts(runs: dict[str, Any], height: int, width: int) -> list[int]:
    counts = runs["counts"] if isinstance(runs["counts"], list) else _expanded(runs["counts"])
    is_sound = min(height, width) > 0 and sum(counts) == height * width and min(counts) >= 0
    if runs["size"] != [height, width] or not is_sound:
        raise BadSample(
            f"the run lengths of a mask of size {runs['size']} do not cover its image of size "
            f"{[height, width]}. Mend that annotation, or pass masks=False."
        )
    return counts


def _expanded(text: str | bytes) -> list[int]:
    """A count is signed, in groups of five bits, and from the fourth on is relative to two back."""
    counts: list[int] = []
    value = bits = 0
    for code in map(ord, text) if isinstance(text, str) else text:
        if not 48 <= code < 112 or bits > 30:
            return []
        value, bits = value | (code - 48 & 31) << bits, bits + 5
        if code < 80:
            value -= (code >= 64) << bits
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = bits = 0
    return [] if bits else counts


def drawn_masks(shapes: list[bytearray], size: Size, name: str) -> Masks:
    """COCO's masks, drawn when the loader first needs them. Workers send only the outlines."""
    masks = object.__new__(Masks)
    masks._source, masks._reading = _Drawing(shapes, size, name), Reading("labels")
    return masks


class _Drawing(InMemory):
    __slots__ = ("_shapes",)

    def __init__(self, shapes: list[bytearray], size: Size, name: str) -> None:
        self._shapes, self.name, self.channels, self.dtype = shapes, name, len(shapes), _UINT8
        self.header = Header("array", *size, len(shapes), _UINT8)

    def __getattr__(self, name: str) -> Any:
        if name != "pixels":
            raise AttributeError(name)
        with naming(self.name):
            self.pixels = draw(self._shapes, self.header.height, self.header.width)
        return self.pixels

    def __reduce__(self) -> tuple[Any, ...]:
        return _Drawing, (self._shapes, (self.header.height, self.header.width), self.name)
