"""Gives leaves to a step with no translation in the forms it expects, and takes them back."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from gpuaug._errors import BadSample
from gpuaug.codecs.types import Reading
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import Cast, Colour, Ops, Present
from gpuaug.plan.rows import groups
from gpuaug.samples.annotations import Boxes, Keypoints, MovedBoxes
from gpuaug.samples.leaves import Image, Masks, PixelLeaf
from gpuaug.samples.sources import InMemory, as_array, in_memory, is_pil_image
from gpuaug.samples.tracks import Plan, Track

_OFF_THE_CANVAS = (-2.0, -2.0, -1.0, -1.0)
_KINDS_IN_MEMORY = {"<tensor>": "tensor", "<array>": "array"}


def give(track: Track, tv_tensors: bool) -> list[Any]:
    """Each leaf's present value. Anything but an image needs `tv_tensors`."""
    leaf, sizes = track.leaf, list(map(tuple, track.sizes.tolist()))
    if isinstance(leaf, Image):
        images = map(_image, leaf._compute(track), _kinds(track))
        return [_tv().Image(x) if tv_tensors and torch.is_tensor(x) else x for x in images]
    if isinstance(leaf, Boxes):
        moved = MovedBoxes(track)
        rows = zip(moved.split(moved.corners.astype(np.float32)), sizes, strict=True)
        options = {"format": "XYXY", "clamping_mode": "soft" if leaf._clip else None}
        return [_tv().BoundingBoxes(x, canvas_size=size, **options) for x, size in rows]
    if isinstance(leaf, Keypoints):
        rows = zip(leaf._compute(track), sizes, strict=True)
        return [_tv().KeyPoints(x[..., :2].copy(), canvas_size=size) for x, size in rows]
    return list(map(_tv().Mask, leaf._compute(track)))


def _tv() -> Any:
    from torchvision import tv_tensors

    return tv_tensors


def _image(pixels: np.ndarray, kind: str) -> Any:
    if kind == "array":
        return pixels
    fits_pil = pixels.dtype == np.uint8 and pixels.shape[2:] <= (4,)
    if kind == "pil" and (fits_pil or (pixels.ndim == 2 and pixels.dtype.char in "?Hif")):
        import PIL.Image

        return PIL.Image.fromarray(pixels)
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).contiguous()


def _kinds(track: Track) -> np.ndarray:
    """What each image would be by now in a pipeline that had opened its file with Pillow."""
    # The leaves of gpuaug.skimage stand for arrays.
    usual = "pil" if type(track.leaf) is Image else "array"
    kinds = np.array([_KINDS_IN_MEMORY.get(source.name, usual) for source in track.sources], object)
    for rows, op in track.ops:
        if type(op) is Present:
            kinds[rows] = op.kind
        elif type(op) in (Cast, Colour):
            kinds[rows[kinds[rows] == "pil"]] = "tensor"
    return kinds


def unshared(result: Any) -> Any:
    """A step's result, safe from its next call: it may give every sample the same buffer."""
    if isinstance(result, PixelLeaf):
        return np.array(result)
    if isinstance(result, np.ndarray) or is_pil_image(result):
        return result.copy()
    return result.clone() if torch.is_tensor(result) else result


def take_back(plan: Plan, tracks: list[Track], results: list[list[Any]]) -> None:
    """Have the plan go on from each row's results. `tracks` are its own rows, as they were."""
    columns = list(zip(plan.tracks, tracks, zip(*results, strict=True), strict=True))
    sizes = None
    for whole, track, values in columns:
        if track.sources:
            whole.restart(plan.rows, part := _pixels(track, values))
            sizes = part.sizes if sizes is None else sizes
    sizes = tracks[0].sizes if sizes is None else sizes
    for whole, track, values in columns:
        for at, value in enumerate(() if track.sources else values):
            own, size = track.take(row := np.array([at])), tuple(sizes[at].tolist())
            leaf = (_boxes if isinstance(track.leaf, Boxes) else _points)(own, value, size)
            if leaf is not None:
                whole.restart(plan.rows[row], Track([leaf], [], sizes[row], [], sizes[row]))
    plan.share_canvas()


def _pixels(track: Track, results: tuple[Any, ...]) -> Track:
    sources: list[Any] = []
    for source, result in zip(track.sources, results, strict=True):
        if isinstance(track.leaf, Masks):
            pixels = as_array(result).astype(np.uint8).transpose(1, 2, 0)
            _check_rows(pixels.shape[2], source.channels, "instance masks")
        else:
            is_image = isinstance(track.leaf, Image)
            pixels = in_memory(result, Reading("unchanged")).pixels if is_image else _map(result)
        sources.append(InMemory(np.ascontiguousarray(pixels), source.name))
    kinds: Any = (
        "pil" if is_pil_image(x) else "tensor" if torch.is_tensor(x) else "array" for x in results
    )
    ops: Ops = [(np.array(rows), Present(kind)) for kind, rows in groups(kinds).items()]
    sizes = np.array([source.pixels.shape[:2] for source in sources])
    return Track(track.leaves, sources, sizes, ops, sizes)


def _map(result: Any) -> np.ndarray:
    values = as_array(result)
    if values.ndim != 2 and values.shape[:-2] != (1,):
        raise BadSample(f"a mask or depth map came back with shape {values.shape}.")
    return values.reshape(*values.shape[-2:], 1)


def _check_rows(found: int, expected: int, what: str) -> None:
    if found != expected:
        raise BadSample(
            f"it has {found} {what} in place of {expected}, so their labels cannot follow. Keep "
            "every row, and leave the dropping to SanitizeBoundingBoxes."
        )


def _boxes(track: Track, result: Any, size: Size) -> Boxes | None:
    """For a track of one row. None if the step left them as they were."""
    moved = MovedBoxes(track)
    before, keep = moved.corners, moved.keep
    returned = Boxes(result, format=getattr(result, "format", "xyxy"))
    corners = returned._corners
    _check_rows(len(corners), len(before), "boxes")
    if size == tuple(track.sizes[0]) and np.array_equal(corners, before.astype(np.float32)):
        return None
    boxes = copy.copy(track.leaf)
    first, last = ((xyxy[:, 2:] - xyxy[:, :2]).prod(1) for xyxy in (moved.start, corners))
    boxes._area_gains = boxes._area_gains * np.divide(
        last, first, np.ones_like(last), where=first > 0
    )
    # torchvision flattens a box that has left the canvas against its side.
    keep &= (last > 0) | (first == 0)
    if not boxes._stack:
        corners[~keep] = _OFF_THE_CANVAS
    boxes._corners = corners / (size[::-1] * 2) if boxes._held_relative else corners
    return boxes


def _points(track: Track, result: Any, size: Size) -> Keypoints | None:
    values, moved = track.leaf._compute(track)[0], as_array(result)
    _check_rows(moved.size // 2, values[..., 0].size, "points")
    moved = moved.reshape(values[..., :2].shape)
    if size == tuple(track.sizes[0]) and np.array_equal(moved, values[..., :2], equal_nan=True):
        return None
    if track.leaf._flip_pairs:
        raise BadSample(
            "it moved points that have flip_pairs, and may have mirrored them. Derive the step "
            "from gpuaug.transforms.Geometric."
        )
    values[..., :2] = moved
    values[..., 2:] *= ((moved >= 0) & (moved <= size[::-1])).all(-1, keepdims=True)
    points = copy.copy(track.leaf)
    points._points = values.astype(np.float64)
    return points
