"""Gives leaves to a step with no translation in the forms it expects, and takes them back."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from gpuaug._errors import BadSample
from gpuaug.plan.colour import Colour
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import Cast
from gpuaug.plan.pixel_ops import Form, Present
from gpuaug.samples import eager
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.leaves import Image, Masks, PixelLeaf
from gpuaug.samples.sources import InMemory, as_array, in_memory, is_pil_image
from gpuaug.samples.tracks import Track
from gpuaug.storage.types import Reading

_OFF_THE_CANVAS = (-2.0, -2.0, -1.0, -1.0)
_FORMS_IN_MEMORY: dict[str, Form] = {"<tensor>": "tensor", "<array>": "array"}


def give(track: Track, tv_tensors: bool) -> Any:
    """A leaf's present value. Anything but an image needs `tv_tensors`."""
    leaf = track.leaf
    if isinstance(leaf, Image):
        image = _image(track)
        return _tv().Image(image) if tv_tensors and isinstance(image, torch.Tensor) else image
    if isinstance(leaf, Boxes):
        corners = torch.from_numpy(leaf._moved(track.start, track.ops)[0]).float()
        return _tv().BoundingBoxes(corners, format="XYXY", canvas_size=track.size)
    if isinstance(leaf, Masks) and not _pixels_of(track).size:
        return _tv().Mask(torch.zeros(0, *track.size, dtype=torch.uint8))
    values = torch.from_numpy(eager.compute(track))
    if isinstance(leaf, Keypoints):
        return _tv().KeyPoints(values[..., :2].contiguous(), canvas_size=track.size)
    return _tv().Mask(values)


def _tv() -> Any:
    from torchvision import tv_tensors

    return tv_tensors


def _pixels_of(track: Track) -> np.ndarray:
    assert isinstance(track.opened, InMemory)
    return track.opened.pixels


def _image(track: Track) -> Any:
    pixels, form = eager.compute(track), _form(track)
    if form == "array":
        return pixels
    fits_pil = pixels.dtype == np.uint8 and pixels.shape[2:] <= (4,)
    if form == "pil" and (fits_pil or (pixels.ndim == 2 and pixels.dtype.char in "?Hif")):
        import PIL.Image

        return PIL.Image.fromarray(pixels)
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).contiguous()


def _form(track: Track) -> Form:
    """What the image would be by now in a pipeline that had opened its file with Pillow."""
    assert track.opened is not None
    # The leaves of gpuaug.skimage stand for arrays.
    usual: Form = "pil" if type(track.leaf) is Image else "array"
    form = _FORMS_IN_MEMORY.get(track.opened.name, usual)
    for op in track.ops:
        if type(op) is Present:
            form = op.form
        elif form == "pil" and type(op) in (Cast, Colour):
            form = "tensor"
    return form


def take_back(tracks: list[Track], results: list[Any]) -> list[Track]:
    """Tracks that go on from a step's results."""
    pairs = list(zip(tracks, results, strict=True))
    taken = {at: _pixels(*pair) for at, pair in enumerate(pairs) if pair[0].opened is not None}
    size = next((track.size for track in taken.values()), tracks[0].size)
    return [
        taken.get(at) or (_boxes if isinstance(track.leaf, Boxes) else _points)(track, result, size)
        for at, (track, result) in enumerate(pairs)
    ]


def _pixels(track: Track, result: Any) -> Track:
    assert track.opened is not None
    if isinstance(result, PixelLeaf):
        result = np.asarray(result)
    if isinstance(track.leaf, Masks):
        pixels = as_array(result).astype(np.uint8).transpose(1, 2, 0)
        _check_rows(pixels.shape[2], track.opened.channels, "instance masks")
    else:
        is_image = isinstance(track.leaf, Image)
        pixels = in_memory(result, Reading("unchanged")).pixels if is_image else _map(result)
    form: Form = "pil" if is_pil_image(result) else "tensor" if torch.is_tensor(result) else "array"
    size = pixels.shape[0], pixels.shape[1]
    # A copy, since a step may give every sample the same buffer.
    source = InMemory(np.array(pixels, order="C"), track.opened.name)
    return Track(track.leaf, source, size, [Present(form)], size)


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


def _boxes(track: Track, result: Any, size: Size) -> Track:
    assert isinstance(track.leaf, Boxes)
    before, keep = track.leaf._moved(track.start, track.ops)
    returned = Boxes(result, format=getattr(result, "format", "xyxy"))
    corners = returned._corners
    _check_rows(len(corners), len(before), "boxes")
    if size == track.size and np.array_equal(corners, before.astype(np.float32)):
        return track
    boxes = copy.copy(track.leaf)
    first, last = (
        (xyxy[:, 2:] - xyxy[:, :2]).prod(1) for xyxy in (boxes._in_pixels(track.start), corners)
    )
    boxes._area_gains = boxes._area_gains * np.divide(
        last, first, np.ones_like(last), where=first > 0
    )
    # torchvision flattens a box that has left the canvas against its side.
    keep &= (last > 0) | (first == 0)
    if not boxes._stack:
        corners[~keep] = _OFF_THE_CANVAS
    boxes._corners = corners / (size[::-1] * 2) if boxes._held_relative else corners
    return Track(boxes, None, size, [], size)


def _points(track: Track, result: Any, size: Size) -> Track:
    assert isinstance(track.leaf, Keypoints)
    values, moved = eager.compute(track), as_array(result)
    _check_rows(moved.size // 2, values[..., 0].size, "points")
    moved = moved.reshape(values[..., :2].shape)
    if size == track.size and np.array_equal(moved, values[..., :2], equal_nan=True):
        return track
    if track.leaf._flip_pairs:
        raise BadSample(
            "it moved points that have flip_pairs, and may have mirrored them. Derive the step "
            "from gpuaug.transforms.Geometric."
        )
    values[..., :2] = moved
    values[..., 2:] *= ((moved >= 0) & (moved <= size[::-1])).all(-1, keepdims=True)
    points = copy.copy(track.leaf)
    points._points = values.astype(np.float64)
    return Track(points, None, size, [], size)
