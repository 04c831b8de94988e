"""Leaves that leave work for later, so that `__getitem__` neither reads nor draws anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.types import Header, Reading
from gpuaug.datasets.coco import masks as coco_masks
from gpuaug.plan.geometry import Size
from gpuaug.samples.annotations import Boxes
from gpuaug.samples.leaves import Mask, Masks
from gpuaug.samples.sources import InMemory

_UINT8 = np.dtype(np.uint8)


def mask_like(template: Mask, path: str) -> Mask:
    """A mask with the options of `template`, whose `remap` is costly to check for each sample."""
    mask = object.__new__(Mask)
    mask.__dict__.update(template.__dict__, _source=path)
    return mask


def pixel_boxes(
    corners: np.ndarray, fields: Sequence[str], *, relative: bool, canvas: Size | None
) -> Boxes:
    """Boxes that are batched in pixels even if `relative`, and that insist on a `canvas`."""
    boxes = Boxes(corners, relative=relative, fields=fields)
    boxes._canvas, boxes._relative = canvas, False
    return boxes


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
        try:
            self.pixels = coco_masks.draw(self._shapes, self.header.height, self.header.width)
        except BadSample as error:
            error.source = self.name
            raise
        return self.pixels

    def __reduce__(self) -> tuple[Any, ...]:
        return _Drawing, (self._shapes, (self.header.height, self.header.width), self.name)
