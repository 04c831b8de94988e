"""Gives stored samples the channels that a reading asks for."""

from __future__ import annotations

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.labels import to_labels
from gpuaug.codecs.raster import FLOAT32, UINT8, flat, lookups, working_dtype
from gpuaug.codecs.types import Header, Reading

# ITU-R 601 weights in 16-bit fixed point, as Pillow has them.
_LUMA = (19595, 38470, 7471)
_GREYS = np.arange(256, dtype=UINT8).repeat(3).reshape(256, 3)


def pixel_format(header: Header, reading: Reading) -> tuple[int, np.dtype]:
    """The channels and dtype that `decode` gives. The dtype of labels depends on their values."""
    if reading.mode == "unchanged":
        return header.channels, header.dtype
    if reading.mode == "labels":
        return 1, header.dtype if header.dtype == UINT8 else np.dtype(np.int64)
    if header.channels > 4:
        raise _too_many_channels(header.channels, reading.mode)
    return 3 if reading.mode == "RGB" else 1, header.dtype


def convert(
    pixels: np.ndarray, reading: Reading, palette: np.ndarray | None = None, cmyk: bool = False
) -> np.ndarray:
    """(H, W, C) samples under `reading`, with contiguous rows, and copied only to change them."""
    mode, dtype = reading.mode, working_dtype(pixels.dtype)
    if cmyk and mode != "unchanged":
        pixels = _inks_to_rgb(pixels)
    if mode == "labels":
        pixels = to_labels(pixels, palette, reading)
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
        lookups().drop_alpha(flat(pixels), rgb.reshape(-1))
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
        lookups().map_bytes(flat(indices), table[:, 0].astype(np.int64), out.reshape(-1))
    else:
        lookups().expand_palette(flat(indices), table, out.reshape(-1))
    return out


def _luma(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == UINT8:
        grey = np.empty((*pixels.shape[:2], 1), UINT8)
        lookups().luma(flat(pixels), pixels.shape[2], *_LUMA, grey.reshape(-1))
        return grey
    total = sum(pixels[..., c : c + 1] * np.float64(weight) for c, weight in enumerate(_LUMA))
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
        'Pass mode="unchanged" to keep them all.'
    )
