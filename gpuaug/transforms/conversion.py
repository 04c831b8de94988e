"""Gives leaves to a step with no translation in the forms it expects, and takes them back."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuaug._errors import BadSample
from gpuaug.codecs.types import Reading
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import Cast, Colour, Ops, Present
from gpuaug.plan.rows import groups
from gpuaug.samples.annotations import Boxes, Keypoints, MovedBoxes
from gpuaug.samples.arrays.forms import form_of
from gpuaug.samples.leaves import Image, PixelLeaf
from gpuaug.samples.maps import Masks
from gpuaug.samples.sources import InMemory, as_array, in_memory, is_pil_image
from gpuaug.samples.tracks import Plan, Track

_KINDS_IN_MEMORY = {"<tensor>": "tensor", "<array>": "array"}


class Picture(NamedTuple):
    """HW or HWC pixels that stand for a "pil", "array" or "tensor" image on their way to or
    from a step. Converting them is left to the step's process, since workers share no GIL."""

    pixels: np.ndarray
    kind: str
    is_v2: bool = False


def give(track: Track, tv_tensors: bool) -> list[Any]:
    """Each leaf's present value. Anything but an image needs `tv_tensors`."""
    return list(map(presented, to_give(track, tv_tensors, arrays=True)))


def to_give(track: Track, tv_tensors: bool, arrays: bool) -> list[Any]:
    """The same, yet to be `presented`. Without `arrays`, tensors take their place."""
    leaf, sizes = track.leaf, list(map(tuple, track.sizes.tolist()))
    if isinstance(leaf, Image):
        kinds = (kind if arrays or kind != "array" else "tensor" for kind in _kinds(track))
        is_first = form_of(track).axes == "CHW"
        return [
            Picture(np.moveaxis(x, 0, 2) if is_first and kind != "array" else x, kind, tv_tensors)
            for x, kind in zip(leaf._compute(track), kinds, strict=True)
        ]
    if isinstance(leaf, Boxes):
        moved = MovedBoxes(track)
        rows = zip(moved.split(moved.corners.astype(np.float32)), sizes, strict=True)
        format = "XYXYXYXY" if leaf._is_rotated else "XYXY"
        options = {"format": format, "clamping_mode": "soft" if leaf._clip else None}
        return [_tv().BoundingBoxes(x, canvas_size=size, **options) for x, size in rows]
    if isinstance(leaf, Keypoints):
        rows = zip(leaf._compute(track), sizes, strict=True)
        return [_tv().KeyPoints(x[..., :2].copy(), canvas_size=size) for x, size in rows]
    return list(map(_tv().Mask, leaf._compute(track)))


def _tv() -> Any:
    from torchvision import tv_tensors

    return tv_tensors


def presented(value: Any) -> Any:
    """What a step is to see of a value that was given for it."""
    if type(value) is not Picture:
        return value
    pixels, kind, is_v2 = value
    if kind == "array":
        return pixels
    fits_pil = pixels.dtype == np.uint8 and pixels.shape[2:] <= (4,)
    if kind == "pil" and (fits_pil or (pixels.ndim == 2 and pixels.dtype.char in "?Hif")):
        import PIL.Image

        return PIL.Image.fromarray(pixels)
    tensor = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).contiguous()
    return _tv().Image(tensor) if is_v2 else tensor


def _kinds(track: Track) -> np.ndarray:
    """What each image would be by now in a pipeline that had opened its file with Pillow."""
    kinds = np.array([_KINDS_IN_MEMORY.get(source.name, "pil") for source in track.sources], object)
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
    if is_pil_image(result) and result.mode in ("L", "RGB"):
        return Picture(np.array(result), "pil")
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
        result = result.pixels if type(result) is Picture else result
        if isinstance(track.leaf, Masks):
            pixels = as_array(result).astype(np.uint8).transpose(1, 2, 0)
            _check_rows(pixels.shape[2], source.channels, "instance masks")
        elif isinstance(track.leaf, Image):
            pixels = in_memory(result, Reading("unchanged")).pixels
        else:
            pixels = _map(result, source.channels)
        sources.append(InMemory(np.ascontiguousarray(pixels), source.name))
    kinds: Any = map(_kind_of, results)
    ops: Ops = [(np.array(rows), Present(kind)) for kind, rows in groups(kinds).items()]
    sizes = np.array([source.pixels.shape[:2] for source in sources])
    return Track(track.leaves, sources, sizes, ops, sizes)


def _kind_of(result: Any) -> str:
    if type(result) is Picture or is_pil_image(result):
        return "pil"
    return "tensor" if torch.is_tensor(result) else "array"


def _map(result: Any, channels: int) -> np.ndarray:
    values = as_array(result)
    if values.ndim != 2 and values.shape[:-2] != (channels,):
        raise BadSample(f"a mask or depth map came back with shape {values.shape}.")
    return values.reshape(-1, *values.shape[-2:]).transpose(1, 2, 0)


def _check_rows(found: int, expected: int, what: str) -> None:
    if found != expected:
        raise BadSample(
            f"it has {found} {what} in place of {expected}, so their labels cannot follow. Keep "
            "every row, and leave the dropping to SanitizeBoundingBoxes."
        )


def _boxes(track: Track, result: Any, size: Size) -> Boxes | None:
    """For a track of one row. None if the step left them as they were."""
    moved = MovedBoxes(track)
    usual = "xyxyxyxy" if track.leaf._is_rotated else "xyxy"
    corners = Boxes(result, format=getattr(result, "format", usual))._corners
    _check_rows(len(corners), len(moved.corners), "boxes")
    if size == tuple(track.sizes[0]) and np.array_equal(corners, moved.corners.astype(np.float32)):
        return None
    return track.leaf._moved_to(corners, size, moved)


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
