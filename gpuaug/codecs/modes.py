"""Gives stored samples the channels that a reading asks for, or turns a mask's into ids."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache, lru_cache
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.raster import FLOAT32, UINT8, levels, working_dtype
from gpuaug.codecs.types import Header, Reading

Remap = tuple[tuple[Hashable, int], ...]

# ITU-R 601 weights in 16-bit fixed point, and what rounds the sum: Pillow's, and libpng's.
_LUMA, _LIBPNG_LUMA = (19595, 38470, 7471, 32768), (19594, 38468, 7474, 0)
_GREYS = np.arange(256, dtype=UINT8).repeat(3).reshape(256, 3)
_GREY_IDS: Remap = tuple((level, level) for level in range(256))
_MOST_LISTED = 12


class ShapesInAlpha(BadSample):
    """A verdict that a part of a mask can earn though the whole is sound."""


def pixel_format(header: Header, reading: Reading) -> tuple[int, np.dtype]:
    """The channels and dtype that `decode` gives. The dtype of labels depends on their values."""
    if reading.mode in ("unchanged", "depth"):
        return 1 if header.has_palette and reading.part else header.channels, header.dtype
    if reading.mode == "labels":
        channels = header.channels if reading.part == "all" else 1
        return channels, header.dtype if header.dtype == UINT8 else np.dtype(np.int64)
    if header.channels > 4:
        raise _too_many_channels(header.channels, reading.mode)
    return 3 if reading.mode == "RGB" else 1, header.dtype


def convert(
    pixels: np.ndarray, reading: Reading, palette: np.ndarray | None = None, cmyk: bool = False
) -> np.ndarray:
    """(H, W, C) samples under `reading`, with contiguous rows, and copied only to change them."""
    mode = "unchanged" if reading.mode == "depth" else reading.mode
    if mode == "labels" and reading.part is not None:
        shown = pixels if palette is None else convert(pixels, Reading("unchanged"), palette)
        return _part_as_labels(shown, reading)
    if palette is not None and palette.shape[1] == 1:  # It holds `levels`.
        if reading.mode == "depth" or takes_indices(reading):
            palette = None
        elif pixels.shape[2] > 1 or palette.dtype != UINT8:
            pixels, palette = palette[:, 0].take(pixels, mode="clip"), None
    elif reading.part == "indices":
        palette = None
    dtype = working_dtype(pixels.dtype)
    if cmyk and mode != "unchanged":
        pixels = _inks_to_rgb(pixels)
    if mode == "labels":
        pixels = _to_labels(pixels, palette, reading)
    elif palette is not None:
        # Converting the palette spares a pass over the pixels.
        pixels = _looked_up(pixels, _in_mode(palette[None], mode)[0])
    else:
        if pixels.dtype != dtype:
            pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels.astype(dtype)
        pixels = _in_mode(pixels, mode)
    if pixels.flags.c_contiguous or (pixels.strides[0] > 0 and pixels[0].flags.c_contiguous):
        return pixels
    return np.ascontiguousarray(pixels)


def _in_mode(pixels: np.ndarray, mode: str) -> np.ndarray:
    if mode == "unchanged" or (channels := pixels.shape[2]) == (3 if mode == "RGB" else 1):
        return pixels
    if channels > 4:
        raise _too_many_channels(channels, mode)
    if mode == "L":
        return pixels[..., :1] if channels == 2 else _luma(pixels)
    if pixels.dtype == UINT8 and channels == 4:
        rgb = np.empty((*pixels.shape[:2], 3), UINT8)
        _lookups().drop_alpha(_flat(pixels), rgb.reshape(-1))
        return rgb
    if pixels.dtype == UINT8:
        return _looked_up(pixels[..., :1], _GREYS)
    # Three strided copies are several times faster than one with an inner loop of three.
    rgb = np.empty((*pixels.shape[:2], 3), pixels.dtype)
    for channel in range(3):
        rgb[..., channel] = pixels[..., channel if channels == 4 else 0]
    return rgb


def _looked_up(indices: np.ndarray, palette: np.ndarray) -> np.ndarray:
    if indices.dtype != UINT8:
        return palette.take(indices[..., 0], axis=0, mode="clip")
    table = np.zeros((256, 4), UINT8)
    table[: len(palette), : palette.shape[1]] = palette[:256]
    out = np.empty((*indices.shape[:2], palette.shape[1]), UINT8)
    if palette.shape[1] == 1:
        _lookups().map_bytes(_flat(indices), table[:, 0].astype(np.int64), out.reshape(-1))
    else:
        _lookups().expand_palette(_flat(indices), table, out.reshape(-1))
    return out


def _luma(pixels: np.ndarray, weights: tuple[int, ...] = _LUMA) -> np.ndarray:
    if pixels.dtype == UINT8:
        grey = np.empty((*pixels.shape[:2], 1), UINT8)
        _lookups().luma(_flat(pixels), pixels.shape[2], *weights, grey.reshape(-1))
        return grey
    total = sum(pixels[..., c : c + 1] * np.float64(weight) for c, weight in enumerate(_LUMA[:3]))
    if pixels.dtype == FLOAT32:
        return np.asarray(total / 65536, FLOAT32)
    return np.asarray((total + 32768) // 65536).astype(pixels.dtype)


def _inks_to_rgb(inks: np.ndarray) -> np.ndarray:
    if inks.dtype.kind != "u":
        return (1 - inks[..., :3]) * (1 - inks[..., 3:4])
    full = np.iinfo(inks.dtype).max
    paper = (full - inks).astype(np.uint16 if inks.dtype == UINT8 else np.uint64)
    return ((paper[..., :3] * paper[..., 3:4] + full // 2) // full).astype(inks.dtype)


def _too_many_channels(channels: int, mode: str) -> BadSample:
    return BadSample(
        f"the image has {channels} channels, so it cannot be read as {mode}. "
        'Pass mode="unchanged" to keep them all, or channel_axis= if they are on another axis.'
    )


def _to_labels(samples: np.ndarray, palette: np.ndarray | None, reading: Reading) -> np.ndarray:
    """(H, W, 1) ids: uint8 where they fit, else int64, or float32 if they are not whole."""
    if samples.size == 0:
        raise BadSample(
            f"the mask has shape {samples.shape}, with no pixels. Check how it is made."
        )
    if samples.dtype.kind == "b":
        samples, palette = samples.astype(UINT8), levels(1)
    if samples.shape[2] not in (1, 3):
        samples = _without_alpha(samples)
    if reading.threshold is not None:
        samples, palette = _above(samples, palette, reading.threshold), None
    if reading.remap is not None:
        return _remapped(samples, palette, reading.remap)
    if samples.shape[2] == 3:
        samples = _grey_of(samples)
    return narrowed(samples)


def _part_as_labels(shown: np.ndarray, reading: Reading) -> np.ndarray:
    """Several channels are read as one wide one."""
    if reading.part == "libpng grey" and shown.shape[2] > 2 and shown.dtype == UINT8:
        shown = _luma(shown, _LIBPNG_LUMA)
    elif reading.part in ("grey", "libpng grey"):
        shown = _in_mode(shown, "L")
    elif isinstance(reading.part, int):
        shown = shown[..., reading.part if shown.shape[2] > 2 else 0, None]
    wide = np.ascontiguousarray(shown).reshape(len(shown), -1, 1)
    return _to_labels(wide, None, reading).reshape(shown.shape)


def takes_indices(reading: Reading) -> bool:
    """Whether it takes ids from stored numbers, not from the greys or colours that they show."""
    by_colour = reading.remap and _traits(reading.remap)[0]
    is_stored = reading.threshold is None and reading.part is None and not by_colour
    return reading.mode == "labels" and is_stored


def _without_alpha(samples: np.ndarray) -> np.ndarray:
    channels = samples.shape[2]
    if channels > 4:
        raise BadSample(
            f"the mask has {channels} channels. Keep them with Mask(..., channel_axis=-1), take "
            "the argmax of a one-hot mask, or use Masks for a stack of instances."
        )
    colour, alpha = samples[..., :-1], samples[..., -1]
    if alpha.min() != alpha.max() and (colour == colour[0, 0]).all():
        raise ShapesInAlpha(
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
    if colours.dtype == UINT8 and (grey := _ids_of_colours(colours, _GREY_IDS)) is not None:
        return grey
    coloured = (colours[..., 0] != colours[..., 1]) | (colours[..., 0] != colours[..., 2])
    if coloured.any():
        example = tuple(colours[np.unravel_index(coloured.argmax(), coloured.shape)].tolist())
        raise BadSample(
            f"the mask holds colours, such as {example}, rather than ids. Say which id each colour "
            f"stands for, as in Mask(..., remap={{{example}: 1, ...}}), or keep the channels with "
            "channel_axis=-1."
        )
    return np.ascontiguousarray(colours[..., :1])


def narrowed(ids: np.ndarray) -> np.ndarray:
    if ids.dtype == UINT8:
        return ids
    low, high = ids.min().item(), ids.max().item()
    if ids.dtype.kind == "f" and not (low > -(2**63) and high < 2**63 and (ids == ids // 1).all()):
        return ids.astype(FLOAT32, copy=False)
    if high >= 2**63:
        raise BadSample(f"the mask holds the id {high}, which is beyond int64. Use remap.")
    return ids.astype(UINT8 if low >= 0 and high <= 255 else np.int64, copy=False)


def through_table(ids: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table[ids]` for bytes, in the narrowest type that holds the result."""
    entries = np.where((table == table // 1) & (table >= 0) & (table < 256), table, -1)
    found = np.empty(ids.shape, UINT8)
    if _lookups().map_bytes(_flat(ids), entries.astype(np.int64), found.reshape(-1)):
        return found
    return narrowed(table.take(ids))


def _remapped(samples: np.ndarray, palette: np.ndarray | None, remap: Remap) -> np.ndarray:
    by_colour, fits_uint8 = _traits(remap)
    if palette is not None:  # One of greys has a single column.
        palette = np.broadcast_to(palette, (len(palette), 3)) if by_colour else None
    is_bytes = samples.dtype == UINT8 and fits_uint8
    if is_bytes and samples.shape[2] == 1:
        table = _byte_table(remap, None if palette is None else palette.tobytes())
        ids = np.empty(samples.shape, UINT8)
        if _lookups().map_bytes(_flat(samples), table, ids.reshape(-1)):
            return ids
    elif is_bytes and (found := _ids_of_colours(samples, remap)) is not None:
        return found
    return _remapped_by_runs(samples, palette, remap)


def _ids_of_colours(samples: np.ndarray, remap: Remap) -> np.ndarray | None:
    """None if a colour is missing from `remap`, and that has no default."""
    ids = np.empty((*samples.shape[:2], 1), UINT8)
    complete = _lookups().map_colours(_flat(samples), *_colour_table(remap), ids.reshape(-1))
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
    unlisted = () if None in mapping else (key for key in keys if key not in mapping)
    if missing := list(islice(unlisted, _MOST_LISTED + 1)):
        listed = ", ".join(map(str, missing[:_MOST_LISTED]))
        raise BadSample(
            f"the mask holds {listed}{' and more' * (len(missing) > _MOST_LISTED)}, which remap "
            "does not list. Add each to remap, with the id that the loss ignores if it belongs to "
            "no class, or give them all one id with Mask(..., default=...)."
        )
    ids = [mapping.get(_key(v, colours, mapping), mapping.get(None)) for v in values.tolist()]
    run_ids = narrowed(np.array(ids, np.int64))[value_of_run]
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
    ids = [mapping.get(_key([v], colours, mapping), mapping.get(None, -1)) for v in range(256)]
    return np.array(ids, np.int64)


@lru_cache(maxsize=64)
def _colour_table(remap: Remap) -> tuple[np.ndarray, np.ndarray]:
    """The 8-bit colours that `remap` lists, as sorted 0xRRGGBB; their ids, then the default."""
    mapping = dict(remap)
    colours = (key if isinstance(key, tuple) else (key,) * 3 for key in mapping)
    ids = {
        int.from_bytes(bytes(map(int, colour))): mapping[_key(list(colour), None, mapping)]
        for colour in colours
        if len(colour) == 3 and all(level in range(256) for level in colour)
    }
    listed = [*map(ids.get, sorted(ids)), mapping.get(None, -1)]
    return np.array(sorted(ids), np.int64), np.array(listed, np.int64)


def _flat(samples: np.ndarray) -> np.ndarray:
    """One read-only axis, so that a kernel is compiled for a single type of array."""
    view = samples.ravel().view()
    view.flags.writeable = False
    return view


@cache
def _lookups() -> ModuleType:
    """The compiled look-ups, imported late because Numba is slow to load."""
    from gpuaug.codecs import lookup

    return lookup
