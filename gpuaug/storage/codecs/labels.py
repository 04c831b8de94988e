"""Turns a mask's samples into ids."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.storage.codecs.raster import FLOAT32, UINT8, grey_palette
from gpuaug.storage.types import Reading

Remap = tuple[tuple[Hashable, int], ...]


def to_labels(samples: np.ndarray, palette: np.ndarray | None, reading: Reading) -> np.ndarray:
    """(H, W, 1) ids: uint8 where they fit, else int64, or float32 if they are not whole."""
    if samples.dtype == bool:
        samples, palette = samples.astype(UINT8), grey_palette(1)
    samples = _without_alpha(samples)
    if reading.threshold is not None:
        samples, palette = _above(samples, palette, reading.threshold), None
    if reading.remap is not None:
        return _remapped(samples, palette, reading.remap)
    if samples.shape[2] == 3:
        samples = _grey_of(samples)
    return _narrowed(samples)


def _without_alpha(samples: np.ndarray) -> np.ndarray:
    channels = samples.shape[2]
    if channels in (1, 3):
        return samples
    if channels > 4:
        raise BadSample(
            f"the mask has {channels} channels, but a mask holds one id per pixel. Take the "
            "argmax of a one-hot mask, or use Masks for a stack of instances."
        )
    colour, alpha = samples[..., :-1], samples[..., -1]
    if alpha.min() != alpha.max() and (colour == colour[0, 0]).all():
        raise BadSample(
            "the mask is of one colour, and its shapes are in the alpha channel. "
            "Pass that channel itself, as in Mask(pil_image.getchannel('A'))."
        )
    return colour


def _above(samples: np.ndarray, palette: np.ndarray | None, threshold: float) -> np.ndarray:
    # A black and white mask is often saved with indices 0 and 1, which no usual threshold parts.
    if palette is not None and (palette == palette[:, :1]).all():
        return (palette[:, 0] > threshold).view(UINT8).take(samples, mode="clip")
    above = samples[..., :1] > threshold
    for channel in range(1, samples.shape[2]):
        above |= samples[..., channel : channel + 1] > threshold
    return above.view(UINT8)


def _grey_of(colours: np.ndarray) -> np.ndarray:
    coloured = (colours[..., 0] != colours[..., 1]) | (colours[..., 0] != colours[..., 2])
    if coloured.any():
        example = tuple(colours[np.unravel_index(coloured.argmax(), coloured.shape)].tolist())
        raise BadSample(
            f"the mask holds colours, such as {example}, rather than ids. Say which id each colour "
            f"stands for, as in Mask(..., remap={{{example}: 1, ...}})."
        )
    return np.ascontiguousarray(colours[..., :1])


def _narrowed(ids: np.ndarray) -> np.ndarray:
    if ids.dtype == UINT8 or ids.size == 0:
        return ids.astype(UINT8, copy=False)
    low, high = ids.min().item(), ids.max().item()
    if ids.dtype.kind == "f" and not (low > -(2**63) and high < 2**63 and (ids == ids // 1).all()):
        return ids.astype(FLOAT32, copy=False)
    if high >= 2**63:
        raise BadSample(f"the mask holds the id {high}, which is beyond int64. Use remap.")
    return ids.astype(UINT8 if low >= 0 and high <= 255 else np.int64, copy=False)


def _remapped(samples: np.ndarray, palette: np.ndarray | None, remap: Remap) -> np.ndarray:
    mapping = dict(remap)
    flat = samples.reshape(-1, samples.shape[2])
    if palette is not None and any(isinstance(key, tuple) for key in mapping):
        flat = palette.take(flat[:, 0], axis=0, mode="clip")
    values, inverse = np.unique(
        flat if flat.shape[1] > 1 else flat[:, 0], axis=0, return_inverse=True
    )
    keys = [tuple(v) if isinstance(v, list) else (v,) * 3 for v in values.tolist()]
    ids = [mapping.get(k, mapping.get(k[0]) if len(set(k)) == 1 else None) for k in keys]
    if None in ids:
        missing = [k if len(set(k)) > 1 else k[0] for k, i in zip(keys, ids) if i is None]
        raise BadSample(f"the mask holds {missing[:12]}, which remap does not list. Add them.")
    return _narrowed(np.array(ids))[inverse].reshape(*samples.shape[:2], 1)
