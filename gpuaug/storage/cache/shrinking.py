"""What `max_side` does to an image before a cache keeps it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from gpuaug.codecs.types import Header, Patch, Window

# A reduced-scale decode filters poorly, so the antialiased resize is left at least this factor.
_LEFT_TO_RESIZE = 1.5


def decode_at(
    decode: Callable[[Window | None, int], Patch],
    header: Header,
    size: tuple[int, int],
    is_labels: bool,
) -> Patch:
    """The whole image, at its `stored_size`."""
    if size == (header.height, header.width):
        return decode(None, 1)
    factor = max(header.height, header.width) / max(size) / _LEFT_TO_RESIZE
    whole = decode(None, 1 if is_labels else next((r for r in (8, 4, 2) if r <= factor), 1))
    pixels = np.asarray(whole.pixels)
    return whole._replace(
        pixels=_nearest(pixels, size) if is_labels else _antialiased(pixels, size),
        step_x=whole.step_x * pixels.shape[1] / size[1],
        step_y=whole.step_y * pixels.shape[0] / size[0],
    )


def stored_size(header: Header, max_side: int | None) -> tuple[int, int]:
    height, width = header.height, header.width
    if max_side is None or max(height, width) <= max_side:
        return height, width
    scale = max_side / max(height, width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def _nearest(labels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(labels.shape, size, strict=False)
    )
    return labels.take(rows, axis=0).take(columns, axis=1)


def _antialiased(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    working = np.uint8 if pixels.dtype == np.uint8 else np.result_type(pixels.dtype, np.float32)
    batch = torch.from_numpy(np.require(pixels, working, ["C", "W"]))[None].permute(0, 3, 1, 2)
    small = torch.nn.functional.interpolate(batch, size, mode="bilinear", antialias=True)
    result = small[0].permute(1, 2, 0).numpy()
    if pixels.dtype.kind != "f" and result.dtype.kind == "f":
        result = np.rint(result)
    return np.array(result, pixels.dtype, order="C")
