"""Makes one thing of the many kinds of source that a leaf accepts."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from gpuaug import codecs
from gpuaug._errors import BadSample, warn_once
from gpuaug.codecs import modes, pillow, raster
from gpuaug.codecs.types import Header, Opened, Patch, Reading, Source, Window

_MOST_USUAL_CHANNELS = 16
_NO_DATA = {-999, -9999, -32767, -32768, 65535}
_ARRAYS = (np.ndarray, torch.Tensor)
# A dataset's arrays have few shapes, and finding a header is quicker than making one.
_header = lru_cache(maxsize=256)(Header)

keeper: ContextVar[Callable[[np.ndarray], np.ndarray] | None] = ContextVar("keeper", default=None)
"""While a loader fetches, it copies the pixels that the dataset may write to again."""


class InMemory:
    """HWC pixels that need no decoding, with the interface of an opened file."""

    __slots__ = ("channels", "dtype", "header", "name", "pixels")
    encoded: bytes | None = None
    is_decoded = True

    def __init__(self, pixels: np.ndarray, name: str, orientation: int = 1) -> None:
        height, width, self.channels = pixels.shape
        self.pixels = keep(pixels) if (keep := keeper.get()) else pixels
        self.name, self.dtype = name, pixels.dtype
        self.header = _header("array", height, width, self.channels, self.dtype, orientation)

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        pixels = self.pixels
        if pixels.flags.c_contiguous:
            return Patch(pixels)
        left, top, right, bottom = window or (0, 0, pixels.shape[1], pixels.shape[0])
        return Patch(np.ascontiguousarray(pixels[top:bottom, left:right]), left, top)


class WatchedForHoles:
    """A depth map that is to be blended, and that warns if it turns out to have holes."""

    def __init__(self, source: Opened, fill: float) -> None:
        self._source, self._fill = source, fill

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        patch = self._source.patch(window, reduce)
        # Pixels in the device cache could be looked at only after a wait.
        if isinstance(patch.pixels, np.ndarray) and _has_holes(patch.pixels, self._fill):
            warn_of_blended_depth(f"the holes in {self.name}")
        return patch


def _has_holes(depths: np.ndarray, fill: float) -> bool:
    """By the usual marks: 0, the fill, a lone negative value, or an end of the range."""
    low, high = np.fmin.reduce(depths, None), np.fmax.reduce(depths, None)
    is_lone = low < 0 and not ((depths > low) & (depths < 0)).any()
    is_extreme = low in _NO_DATA or high in _NO_DATA or max(-float(low), float(high)) >= 1e9
    return bool(is_lone or is_extreme or 0 in depths or fill in depths)


def warn_of_blended_depth(what: str) -> None:
    warn_once(
        f"Resampling a depth map blends {what} with the depths beside them, which invents "
        'distances. Pass Depth(..., interpolation="nearest"), or "bilinear" to keep the blend.',
        key="blended depth",
    )


def is_pil_image(value: object) -> bool:
    # Nothing can be a Pillow image until something has imported Pillow.
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def as_file(source: Any) -> Source | None:
    """The path or encoded bytes that `source` stands for, or None if it holds pixels."""
    # This runs for every leaf, so the abstract classes, which are slow to ask about, come last.
    if type(source) is str:
        return source
    if isinstance(source, _ARRAYS):
        return None
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if isinstance(source, (str, PurePath, os.PathLike)):
        return str(os.fsdecode(source))
    if isinstance(source, Mapping) and ("bytes" in source or "path" in source):
        entry = source.get("bytes")
        return as_file(source.get("path") if entry is None else entry)
    return None


def in_memory(source: Any, reading: Reading) -> InMemory:
    """An HW or HWC array, an HW or CHW tensor, or a Pillow image, under `reading`."""
    if isinstance(source, _ARRAYS):
        pixels = channels_last(source, reading)
        name = "<array>" if isinstance(source, np.ndarray) else "<tensor>"
    elif is_pil_image(source):
        return _from_pil(source, reading)
    else:
        raise TypeError(
            f"A leaf cannot be made from {type(source).__name__}. Give a path, URL, encoded "
            "bytes, {'bytes', 'path'} entry, PIL image, HW or HWC array, or CHW tensor."
        )
    return InMemory(codecs.convert(pixels, reading), name)


def _from_pil(image: Any, reading: Reading) -> InMemory:
    name = str(getattr(image, "filename", "") or "<PIL image>")
    if (doubt := pillow.palette_doubt(image)) and modes.takes_indices(reading):
        warn_once(f"{name}: {doubt}", key="doubt about GIF")
    try:
        return InMemory(codecs.from_pil(image, reading), name, codecs.pil_orientation(image))
    except BadSample as error:
        error.source = name
        raise


def in_rgb(source: Any, pil_mode: str) -> InMemory:
    pixels = codecs.convert(source.pixels, Reading("RGB"), cmyk=pil_mode == "CMYK")
    return InMemory(pixels, source.name, source.header.orientation)


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    tensor = values.detach().as_subclass(torch.Tensor).cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def channels_last(source: np.ndarray | torch.Tensor, reading: Reading) -> np.ndarray:
    is_tensor = not isinstance(source, np.ndarray)
    pixels = as_array(source) if is_tensor else np.asarray(source)
    shape = pixels.shape
    if len(shape) not in (2, 3) or not pixels.size or pixels.dtype.kind not in "buif":
        raise BadSample(
            f"pixels of shape {shape} and type {pixels.dtype} are no image. Give numbers "
            "shaped (H, W), or (H, W, C) in an array and (C, H, W) in a tensor."
        )
    if len(shape) == 2:
        return pixels[..., None]
    other, middle, channels = shape
    is_map = reading.mode in ("labels", "depth")
    is_first = is_tensor or (is_map and other == 1 and channels > 4)
    is_first |= reading.part == "all" and channels > max(other, _MOST_USUAL_CHANNELS)
    if is_first if reading.channel_axis is None else reading.channel_axis == 0:
        pixels, channels, other = pixels.transpose(1, 2, 0), other, channels
    if channels <= 4 or reading.channel_axis is not None:
        return pixels
    if channels > _MOST_USUAL_CHANNELS and other in (1, 3) and middle > 4:
        raise BadSample(
            f"pixels of shape {shape} would have {channels} channels: an array is read as "
            "(H, W, C) and a tensor as (C, H, W). Pass "
            + ("tensor.numpy()" if is_tensor else "torch.from_numpy(array)")
            + " instead, or give gpuaug.Image a channel_axis."
        )
    if reading.mode == "unchanged" and raster.may_be_reversed(other, middle, channels):
        doubt = raster.axis_doubt(shape, "(C, H, W)" if is_tensor else "(H, W, C)")
        warn_once(f"In {'a tensor' if is_tensor else 'an array'}, {doubt}", key="doubt about axes")
    return pixels
