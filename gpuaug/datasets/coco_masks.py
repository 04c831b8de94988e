"""COCO's three ways of writing a mask: packed when parsed, and drawn as pycocotools draws them.

A packed shape is one byte that tells its kind, then its data. All three come down to the places,
counted down the columns, at which the mask switches on or off.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.storage.limits import limits

_POLYGONS, _COUNTS, _COMPRESSED = b"P", b"R", b"C"
_FINER = 5
"""COCO traces outlines on a grid this many times finer than the pixels."""
_FARTHEST_POINT = 10**6
_LONGEST_OUTLINE = 2**23


def pack(segmentation: Any) -> bytes:
    """Empty if the annotation has no mask."""
    try:
        if not segmentation:
            return b""
        if isinstance(segmentation, dict):
            return _pack_runs(segmentation["counts"], segmentation["size"])
        is_nested = isinstance(segmentation[0], list)
        return _pack_polygons(segmentation if is_nested else [segmentation])
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise BadSample(
            "its segmentation is neither polygons, [[x, y, ...]], nor run lengths with a size and "
            "counts. Mend it, or pass masks=False."
        ) from error


def _pack_runs(counts: Any, size: Any) -> bytes:
    header = np.array(size, np.int32).reshape(2).tobytes()
    if isinstance(counts, str):
        return _COMPRESSED + header + counts.encode("ascii")
    return _COUNTS + header + np.array(counts, np.int32).tobytes()


def _pack_polygons(polygons: list[Any]) -> bytes:
    parts = [_POLYGONS]
    for polygon in polygons:
        points = np.array(polygon, np.float64).reshape(-1, 2)
        if not np.abs(points).max(initial=0) <= _FARTHEST_POINT:
            raise ValueError("a point is far off any image")
        # Fewer than three points enclose nothing.
        if len(points) > 2:
            parts += [np.int32(len(points)).tobytes(), _on_grid(_FINER * points).tobytes()]
    return b"".join(parts)


def _on_grid(values: np.ndarray) -> np.ndarray:
    return (values + 0.5).astype(np.int32)


def draw(shapes: Sequence[bytes | bytearray], height: int, width: int) -> np.ndarray:
    """(H, W, N) uint8 masks of 0 and 1."""
    if (size := height * width * len(shapes)) > limits.max_decoded_bytes:
        raise limits._exceeded("max_decoded_bytes", f"the masks would take {size:,} bytes")
    pixels = np.zeros((height, width, len(shapes)), np.uint8)
    for channel, shape in enumerate(shapes):
        for switches in _switches(bytes(shape), height, width):
            _fill(pixels[:, :, channel], switches)
    return pixels


def _switches(shape: bytes, height: int, width: int) -> Iterator[np.ndarray]:
    kind, data = shape[:1], shape[1:]
    if kind == _POLYGONS:
        values = np.frombuffer(data, np.int32).astype(np.int64)
        while len(values):
            end = 1 + 2 * values[0]
            yield _outline_switches(values[1:end].reshape(-1, 2), height, width)
            values = values[end:]
    elif kind:
        size = np.frombuffer(data[:8], np.int32).tolist()
        counts = _expand(data[8:]) if kind == _COMPRESSED else np.frombuffer(data[8:], np.int32)
        area = height * width
        if (
            size != [height, width]
            or ((counts < 0) | (counts > area)).any()
            or counts.sum() != area
        ):
            raise BadSample(
                f"the run lengths of a mask of size {size} do not cover its image of size "
                f"{[height, width]}. Mend that annotation, or pass masks=False."
            )
        yield counts.cumsum(dtype=np.int64)


def _expand(text: bytes) -> np.ndarray:
    """Run lengths from text: five bits a character, and from the fourth on, differences."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes & 32 == 0)
    if not len(ends) or ends[-1] != len(codes) - 1:
        return np.zeros(0, np.int64)
    lengths = np.diff(ends, prepend=-1)
    starts = ends - lengths + 1
    places = np.arange(len(codes)) - starts.repeat(lengths)
    counts = np.add.reduceat((codes & 31) << 5 * places, starts)
    counts -= (codes[ends] >> 4 & 1) << 5 * lengths
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def _outline_switches(points: np.ndarray, height: int, width: int) -> np.ndarray:
    x, y = _trace(points)
    moves = np.flatnonzero(x[1:] != x[:-1])
    left = np.where(x[moves + 1] < x[moves], x[moves + 1], x[moves + 1] - 1)
    columns, phase = np.divmod(left, _FINER)
    crosses_centre = (phase == _FINER // 2) & (columns >= 0) & (columns < width)
    tops = np.minimum(y[moves], y[moves + 1])
    rows = np.ceil(np.clip((tops + 0.5) / _FINER - 0.5, 0, height)).astype(np.int64)
    return np.sort((columns * height + rows)[crosses_centre])


def _trace(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every grid point along a closed outline, stepping along the longer axis of each edge."""
    following = np.roll(points, -1, axis=0)
    extent = np.abs(following - points)
    is_steep = extent[:, 1] > extent[:, 0]
    steps = extent.max(axis=1)
    if steps.sum() > _LONGEST_OUTLINE:
        raise BadSample("a polygon is over a million pixels long. Mend it, or pass masks=False.")
    # As (long axis, short axis), and measured from the lower end, since rounding depends on it.
    start, end = (np.where(is_steep[:, None], p[:, ::-1], p) for p in (points, following))
    is_backward = start[:, 0] > end[:, 0]
    low, high = np.where(is_backward[:, None], (end, start), (start, end))
    slope = (high[:, 1] - low[:, 1]) / np.maximum(steps, 1)
    edge = np.arange(len(points)).repeat(steps + 1)
    done = np.arange(len(edge)) - ((steps + 1).cumsum() - steps - 1)[edge]
    offset = np.where(is_backward[edge], steps[edge] - done, done)
    along, across = low[edge, 0] + offset, _on_grid(low[edge, 1] + slope[edge] * offset)
    steep = is_steep[edge]
    return np.where(steep, across, along), np.where(steep, along, across)


def _fill(mask: np.ndarray, switches: np.ndarray) -> None:
    """Add the runs between switches to an (H, W) mask, touching only the columns they span."""
    height, width = mask.shape
    if len(switches) % 2:
        is_last_run = switches[-1] == height * width
        switches = switches[:-1] if is_last_run else np.append(switches, height * width)
    if not len(switches):
        return
    first, last = switches[0] // height, -(-switches[-1] // height)
    runs = np.diff(switches, prepend=first * height, append=last * height)
    values = (np.arange(len(runs)) % 2).astype(np.uint8)
    mask[:, first:last] |= values.repeat(runs).reshape(-1, height).T
