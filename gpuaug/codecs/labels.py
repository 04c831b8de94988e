"""Turns a mask's samples into ids."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.raster import FLOAT32, UINT8, flat, grey_palette, lookups
from gpuaug.codecs.types import Reading

Remap = tuple[tuple[Hashable, int], ...]

_GREYS: Remap = tuple((level, level) for level in range(256))
_MOST_LISTED = 12


def to_labels(samples: np.ndarray, palette: np.ndarray | None, reading: Reading) -> np.ndarray:
    """(H, W, 1) ids: uint8 where they fit, else int64, or float32 if they are not whole."""
    if samples.size == 0:
        raise BadSample(
            f"the mask has shape {samples.shape}, with no pixels. Check how it is made."
        )
    if samples.dtype.kind == "b":
        samples, palette = samples.astype(UINT8), grey_palette(1)
    if samples.shape[2] not in (1, 3):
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
    if colours.dtype == UINT8 and (grey := _ids_of_colours(colours, _GREYS)) is not None:
        return grey
    coloured = (colours[..., 0] != colours[..., 1]) | (colours[..., 0] != colours[..., 2])
    if coloured.any():
        example = tuple(colours[np.unravel_index(coloured.argmax(), coloured.shape)].tolist())
        raise BadSample(
            f"the mask holds colours, such as {example}, rather than ids. Say which id each colour "
            f"stands for, as in Mask(..., remap={{{example}: 1, ...}})."
        )
    return np.ascontiguousarray(colours[..., :1])


def _narrowed(ids: np.ndarray) -> np.ndarray:
    if ids.dtype == UINT8:
        return ids
    low, high = ids.min().item(), ids.max().item()
    if ids.dtype.kind == "f" and not (low > -(2**63) and high < 2**63 and (ids == ids // 1).all()):
        return ids.astype(FLOAT32, copy=False)
    if high >= 2**63:
        raise BadSample(f"the mask holds the id {high}, which is beyond int64. Use remap.")
    return ids.astype(UINT8 if low >= 0 and high <= 255 else np.int64, copy=False)


def _remapped(samples: np.ndarray, palette: np.ndarray | None, remap: Remap) -> np.ndarray:
    by_colour, fits_uint8 = _traits(remap)
    if palette is not None:  # One of greys has a single column.
        palette = np.broadcast_to(palette, (len(palette), 3)) if by_colour else None
    is_bytes = samples.dtype == UINT8 and fits_uint8
    if is_bytes and samples.shape[2] == 1:
        table = _byte_table(remap, None if palette is None else palette.tobytes())
        ids = np.empty(samples.shape, UINT8)
        if lookups().map_bytes(flat(samples), table, ids.reshape(-1)):
            return ids
    elif is_bytes and (found := _ids_of_colours(samples, remap)) is not None:
        return found
    return _remapped_by_runs(samples, palette, remap)


def _ids_of_colours(samples: np.ndarray, remap: Remap) -> np.ndarray | None:
    """None if a colour is missing from `remap`."""
    ids = np.empty((*samples.shape[:2], 1), UINT8)
    complete = lookups().map_colours(flat(samples), *_colour_table(remap), ids.reshape(-1))
    return ids if complete else None


def _remapped_by_runs(samples: np.ndarray, palette: np.ndarray | None, remap: Remap) -> np.ndarray:
    """For any dtype and any ids. A mask has far fewer runs than pixels, so only they are sorted."""
    pixels = samples.reshape(-1, samples.shape[2])
    changes = np.zeros(len(pixels), bool)
    changes[0] = True
    for channel in pixels.T:
        changes[1:] |= channel[1:] != channel[:-1]
    starts = np.flatnonzero(changes)
    values, value_of_run = _distinct(pixels[starts])
    mapping = dict(remap)
    colours = None if palette is None else palette.tolist()
    keys = (_key(value.tolist(), colours, mapping) for value in values)
    if missing := list(islice((key for key in keys if key not in mapping), _MOST_LISTED + 1)):
        listed = ", ".join(map(str, missing[:_MOST_LISTED]))
        raise BadSample(
            f"the mask holds {listed}{' and more' * (len(missing) > _MOST_LISTED)}, which remap "
            "does not list. Add each to remap, with the id that the loss ignores if it belongs to "
            "no class."
        )
    ids = [mapping[_key(value, colours, mapping)] for value in values.tolist()]
    run_ids = _narrowed(np.array(ids, np.int64))[value_of_run]
    return run_ids.repeat(np.diff(starts, append=len(pixels))).reshape(*samples.shape[:2], 1)


def _distinct(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and which of them each row is: `np.unique` is slow along an axis."""
    order = np.lexsort(pixels.T[::-1])
    ordered = pixels[order]
    is_new = np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(axis=1)])
    which = np.empty(len(pixels), np.intp)
    which[order] = is_new.cumsum() - 1
    return ordered[is_new], which


def _key(value: list[Any], palette: list[list[int]] | None, mapping: dict[Any, int]) -> Hashable:
    """The key for a pixel. A grey may be listed by its level or as a colour."""
    if palette is not None:
        index = value[0]
        colour = tuple(palette[min(index, len(palette) - 1)])
        return index if colour not in mapping and index in mapping else colour
    colour = tuple(value * 3)[:3]
    return value[0] if colour not in mapping and len(set(value)) == 1 else colour


@lru_cache(maxsize=64)
def _traits(remap: Remap) -> tuple[bool, bool]:
    """Whether any key is a colour, and whether all the new ids fit a byte."""
    by_colour = any(isinstance(key, tuple) for key, _ in remap)
    return by_colour, all(0 <= new_id <= 255 for _, new_id in remap)


@lru_cache(maxsize=64)
def _byte_table(remap: Remap, palette: bytes | None) -> np.ndarray:
    """The id of each byte, or -1."""
    mapping = dict(remap)
    colours = None if palette is None else np.frombuffer(palette, UINT8).reshape(-1, 3).tolist()
    ids = [mapping.get(_key([value], colours, mapping), -1) for value in range(256)]
    return np.array(ids, np.int64)


@lru_cache(maxsize=64)
def _colour_table(remap: Remap) -> tuple[np.ndarray, np.ndarray]:
    """The 8-bit colours that `remap` lists, as sorted 0xRRGGBB, and their ids."""
    mapping = dict(remap)
    colours = (key if isinstance(key, tuple) else (key,) * 3 for key in mapping)
    ids = {
        int.from_bytes(bytes(map(int, colour))): mapping[_key(list(colour), None, mapping)]
        for colour in colours
        if len(colour) == 3 and all(level in range(256) for level in colour)
    }
    return np.array(sorted(ids), np.int64), np.array([ids[key] for key in sorted(ids)], np.int64)
