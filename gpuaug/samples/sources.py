"""Makes one thing of the many kinds of source that a leaf accepts."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpuaug._errors import BadSample
from gpuaug.storage import codecs
from gpuaug.storage.types import Header, Patch, Reading, Source, Window

_MOST_USUAL_CHANNELS = 16


class InMemory:
    """HWC pixels that need no decoding, with the interface of an opened file."""

    __slots__ = ("channels", "dtype", "header", "name", "pixels")
    encoded: bytes | None = None

    def __init__(self, pixels: np.ndarray, name: str, orientation: int = 1) -> None:
        height, width, self.channels = pixels.shape
        self.pixels, self.name, self.dtype = pixels, name, pixels.dtype
        self.header = Header("array", height, width, self.channels, self.dtype, orientation)

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        pixels = self.pixels
        if pixels.flags.c_contiguous:
            return Patch(pixels)
        left, top, right, bottom = window or (0, 0, pixels.shape[1], pixels.shape[0])
        return Patch(np.ascontiguousarray(pixels[top:bottom, left:right]), left, top)


def is_pil_image(value: object) -> bool:
    # Nothing can be a Pillow image until something has imported Pillow.
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def as_file(source: Any) -> Source | None:
    """The path or encoded bytes that `source` stands for, or None if it holds pixels."""
    if isinstance(source, str | os.PathLike):
        return str(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Mapping) and ("bytes" in source or "path" in source):
        entry = source.get("bytes")
        return as_file(source.get("path") if entry is None else entry)
    return None


def in_memory(source: Any, reading: Reading) -> InMemory:
    """A Pillow image, an HW or HWC array, or an HW or CHW tensor, under `reading`."""
    if is_pil_image(source):
        name = str(getattr(source, "filename", "") or "<PIL image>")
        try:
            return InMemory(codecs.from_pil(source, reading), name, codecs.pil_orientation(source))
        except BadSample as error:
            error.source = name
            raise
    name = "<tensor>" if isinstance(source, torch.Tensor) else "<array>"
    return InMemory(codecs.convert(_channels_last(source, reading), reading), name)


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    tensor = values.detach().as_subclass(torch.Tensor).cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _channels_last(source: Any, reading: Reading) -> np.ndarray:
    if not isinstance(source, np.ndarray | torch.Tensor):
        raise TypeError(
            f"A leaf cannot be made from {type(source).__name__}. Give a path, URL, encoded "
            "bytes, {'bytes', 'path'} entry, PIL image, HW or HWC array, or CHW tensor."
        )
    pixels = as_array(source)
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "buif":
        raise BadSample(
            f"pixels of shape {pixels.shape} and type {pixels.dtype} are no image. Give numbers "
            "shaped (H, W), or (H, W, C) in an array and (C, H, W) in a tensor."
        )
    if pixels.ndim == 2:
        return pixels[:, :, None]
    is_tensor = isinstance(source, torch.Tensor)
    if is_tensor or (reading.mode == "labels" and len(pixels) == 1 and pixels.shape[2] > 4):
        expected, other = pixels.transpose(1, 2, 0), pixels.shape[2]
    else:
        expected, other = pixels, len(pixels)
    if expected.shape[2] > _MOST_USUAL_CHANNELS and other in (1, 3) and pixels.shape[1] > 4:
        raise BadSample(
            f"pixels of shape {pixels.shape} would have {expected.shape[2]} channels: an array is "
            "read as (H, W, C) and a tensor as (C, H, W). Pass "
            + ("tensor.numpy() instead." if is_tensor else "torch.from_numpy(array) instead.")
        )
    return expected
