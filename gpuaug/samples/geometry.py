"""The leaf that records its sample's geometry, and the way back for a batch's predictions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpuaug._errors import Misuse
from gpuaug.device import download, queued_work, upload
from gpuaug.plan import geometry
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import ClipBoxes, Displace, Warp
from gpuaug.plan.rotated import move_rotated_boxes
from gpuaug.samples.annotations import FORMATS, Annotation, checked_format, from_corners, to_corners
from gpuaug.samples.arrays.torchlike import numpy_dtype
from gpuaug.samples.leaves import Image
from gpuaug.samples.sources import InMemory
from gpuaug.samples.tracks import Track

# Conventions for sampling differ by up to half a pixel, which cuts nothing off.
_SLACK = 0.499


class Geometry(Annotation):
    """Records what is done to the image beside it, in `__getitem__` and by the loader's transform.

    It is batched as an object whose `restore` and `restore_boxes` take predictions back to each
    source's own frame. That is the frame of its masks and boxes: upright, unless `orient=False`.
    """

    _kind, _stack = "geometry", False

    def _likeness(self) -> Hashable:
        return Geometry

    def _compute(self, track: Track) -> list[ndarray]:
        raise Misuse(
            "a gpuaug.Geometry has no values, and cannot follow a step that is run on pixels. "
            "Leave such steps out of evaluation, or derive them from gpuaug.transforms.Geometric."
        )

    def __repr__(self) -> str:
        return "Geometry()"


class NewSource(NamedTuple):
    """An operation that changes no pixel. The canvas as it stands is what a `Geometry` restores."""


class _Frame(NamedTuple):
    """One sample's way from a source of size `source` to a canvas of `size`."""

    name: str
    source: Size
    size: Size
    forward: ndarray
    cuts: list[tuple[ndarray, Size]]
    """The map to each canvas that left some of the source out, and its size."""
    obstacle: str


def geometries_of(tracks: list[Track]) -> list[Geometries]:
    """Each row's own, from the tracks of the leaves that share it."""
    pictures = [track for track in tracks if track.sources]
    if not pictures:
        raise Misuse("a gpuaug.Geometry has no image beside it. Return it with its gpuaug.Image.")
    track = next((each for each in pictures if isinstance(each.leaf, Image)), pictures[0])
    count, ops = len(track.leaves), list[tuple[Any, Any]](track.ops)
    is_upright = track.leaf._turns_upright(all(each.leaf._orient for each in pictures))
    if is_upright and any(source.header.orientation > 1 for source in track.sources):
        ops.insert(1, (ops[0][0], NewSource()))  # The first step is the turn that EXIF asks for.
    sources, sizes, forward = track.start.copy(), track.start.copy(), geometry.identity(count)
    cuts: list[list[tuple[ndarray, Size]]] = [[] for _ in range(count)]
    obstacles = np.full(count, "", object)
    for row, (leaf, source) in enumerate(zip(track.leaves, track.sources, strict=True)):
        if type(source) is InMemory and source is not leaf._source:
            obstacles[row] = "a step that was run on its pixels, and may have moved them"
    for rows, op in ops:
        if type(op) is NewSource:
            sources[rows], forward[rows], obstacles[rows] = sizes[rows], np.eye(3), ""
            for row in rows.tolist():
                cuts[row].clear()
        elif type(op) is Displace:
            obstacles[rows] = "an elastic warp"
        elif type(op) is Warp:
            forward[rows], sizes[rows] = np.linalg.inv(op.backward) @ forward[rows], op.sizes
            seen = geometry.reach(forward[rows], geometry.extent_of(sources[rows]), inset=0.5)
            is_cut = (seen[:, 0] < -_SLACK) | (seen[:, 1] > op.sizes[:, ::-1] + _SLACK)
            for row in rows[is_cut.any(1)].tolist():
                cuts[row].append((forward[row].copy(), tuple(sizes[row].tolist())))
    names = (source.name for source in track.sources)
    pairs = (map(tuple, each.tolist()) for each in (sources, sizes))
    return [Geometries([frame]) for frame in map(_Frame, names, *pairs, forward, cuts, obstacles)]


class Geometries:
    """A batch's `Geometry`. It holds no tensor, so it stays as it is wherever the batch goes."""

    def __init__(self, frames: list[_Frame], padded: Size | None = None) -> None:
        self._frames, self._padded = frames, padded

    @classmethod
    def joined(cls, parts: Sequence[Geometries], multiple: int | None = None) -> Geometries:
        """With a `multiple`, for a batch that was padded as `pad_collate` does."""
        frames = [frame for part in parts for frame in part._frames]
        if multiple is None:
            return cls(frames)
        height, width = (-(-np.max([f.size for f in frames], 0) // multiple) * multiple).tolist()
        return cls(frames, (height, width))

    def __len__(self) -> int:
        return len(self._frames)

    def __repr__(self) -> str:
        return f"<Geometry of {len(self)} sample(s)>"

    def restore(self, maps: Tensor | Sequence[Tensor], fill: float | None = None) -> list[Tensor]:
        """Each sample's map at its source's size, on the device and in the type that it came in.

        `maps` are (B, H, W) ids, sampled nearest, or (B, C, H, W) scores, sampled bilinearly if
        they are floats. Parts of a source that were cropped away are an error, or else `fill`.
        """
        restored = []
        for frame, values in self._paired(maps, "maps"):
            size = self._padded or frame.size
            if values.ndim not in (2, 3) or values.shape[-2:] != size:
                raise ValueError(
                    f"The map for {frame.name} has the shape {tuple(values.shape)}, but its image "
                    f"in the batch has the size {size}. Give (B, H, W) ids or (B, C, H, W) scores "
                    "of that size; if the model's are smaller, interpolate them first."
                )
            if frame.cuts and fill is None:
                raise ValueError(
                    f"The geometry of {frame.name} cannot be undone: a crop, zoom or rotation left "
                    "part of it off the canvas. Evaluate with Resize, Letterbox, pads and flips, "
                    "or pass fill= for the parts that were not seen."
                )
            restored.append(_restored(values, frame, fill or 0))
        return restored

    def restore_boxes(self, boxes: Tensor | Sequence[Tensor], format: str = "xyxy") -> list[Tensor]:
        """Each sample's boxes in its source's pixels, clipped to it. None is dropped.

        They are given in the pixels of the batch, and keep their `format` and device.
        """
        restored, width = [], FORMATS[format := checked_format(format)]
        restore = _restored_boxes if width == 4 else _restored_rotated
        for frame, own in self._paired(boxes, "sets of boxes"):
            if own.shape != (0,) and (own.ndim != 2 or own.shape[1] != width):
                raise ValueError(
                    f"The boxes for {frame.name} have the shape {tuple(own.shape)}. As {format}, "
                    f"give (N, {width}) for each sample, without scores or classes."
                )
            restored.append(restore(_precise(own.reshape(-1, width)), frame, format))
        return restored

    def _paired(self, predictions: Any, what: str) -> list[tuple[_Frame, Tensor]]:
        if len(tensors := tensors_of(predictions)) != len(self):
            shape = f", in the shape {tuple(s)}" if (s := getattr(predictions, "shape", ())) else ""
            raise ValueError(
                f"There are {len(predictions)} {what}{shape}, but the batch has {len(self)} "
                "sample(s). Give one for each, in the batch's order."
            )
        for frame in self._frames:
            if frame.obstacle:
                raise ValueError(
                    f"The geometry of {frame.name} cannot be undone: it went through "
                    f"{frame.obstacle}. Leave that step out of evaluation."
                )
        return list(zip(self._frames, tensors, strict=True))


def tensors_of(predictions: Any) -> list[Tensor]:
    """Each sample's part of a model's output."""
    for each in predictions if isinstance(predictions, list | tuple) else [predictions]:
        if not isinstance(each, Tensor | ndarray | list | tuple):
            raise TypeError(
                f"Give a tensor or a list of them, not {type(each).__name__}. Take the maps or "
                'boxes out of the output first, as in output["out"].'
            )
    return [x if isinstance(x, Tensor) else torch.as_tensor(x) for x in predictions]


def _precise(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _mapped(matrix: ndarray, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """With the matrix as plain numbers, which need no upload."""
    u, v, divisor = (x * a + (y * b + c) for a, b, c in matrix.tolist())
    if not geometry.is_tilted(matrix):
        return u / matrix[2, 2], v / matrix[2, 2]
    divisor = divisor.clamp(min=geometry.HORIZON)
    return u / divisor, v / divisor


def _restored(values: Tensor, frame: _Frame, fill: float) -> Tensor:
    y, x = (torch.arange(n, dtype=torch.float32, device=values.device) + 0.5 for n in frame.source)
    u, v = _mapped(frame.forward, x, y[:, None])
    # What was predicted for the padding must not be blended into the source's edge.
    shown = geometry.reach(frame.forward[None], np.array([frame.source[::-1]], float))[0]
    (left, top), (right, bottom) = shown.clip(0, frame.size[::-1]).tolist()
    u, v = u.clamp(left + 0.5, right - 0.5), v.clamp(top + 0.5, bottom - 0.5)
    height, width = values.shape[-2:]
    if values.ndim == 3 and values.is_floating_point():
        scores = _precise(values)[None]
        grid = torch.stack([u * (2 / width) - 1, v * (2 / height) - 1], -1)[None].to(scores.dtype)
        result = torch.nn.functional.grid_sample(scores, grid, "bilinear", "border", False)[0]
        result = result.to(values.dtype)
    else:
        result = values[..., v.long(), u.long()]
    for forward, (height, width) in frame.cuts:
        u, v = _mapped(forward, x, y[:, None])
        result = result.masked_fill((u < 0) | (u > width) | (v < 0) | (v > height), fill)
    return result


def _restored_boxes(boxes: Tensor, frame: _Frame, format: str) -> Tensor:
    low, high = boxes[:, :2], boxes[:, 2:]
    if format != "xyxy":
        low = low - high / 2 if format == "cxcywh" else low
        high = low + high
    x, y = torch.stack([low, high]).unbind(-1)
    corners = _mapped(np.linalg.inv(frame.forward), x[:, None], y[None])
    points = torch.stack(
        [c.clamp(0, n) for c, n in zip(corners, frame.source[::-1], strict=True)], -1
    )
    low, high = points.amin((0, 1)), points.amax((0, 1))
    if format == "xyxy":
        return torch.cat([low, high], 1)
    return torch.cat([low if format == "xywh" else (low + high) / 2, high - low], 1)


def _restored_rotated(boxes: Tensor, frame: _Frame, format: str) -> Tensor:
    """On the host, where they are made rectangles again and clipped as the loader's own are."""
    for event in queued_work(boxes.device):  # The model may still be writing them.
        event.synchronize()
    corners, row = to_corners(download(boxes.detach()).astype(float), format), np.arange(1)
    back = Warp(frame.forward[None], np.array([frame.source]), "bilinear")
    owners, sizes = row.repeat(len(boxes)), np.array([frame.size])
    moved = move_rotated_boxes(corners, owners, sizes, [(row, back), (row, ClipBoxes())], False)
    return upload(from_corners(moved[0], format), numpy_dtype(boxes.dtype).type, boxes.device)
