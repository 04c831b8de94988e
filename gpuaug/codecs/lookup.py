"""Table look-ups over 8-bit pixels, outside the GIL. Arrays are flat, and sources read-only."""

from __future__ import annotations

import numpy as np

from gpuaug._jit import kernel
from gpuaug.codecs.native import address_of, load8, load32, load64, store8, store32, store64


@kernel
def map_bytes(source: np.ndarray, table: np.ndarray, out: np.ndarray) -> bool:
    """Set `out = table[source]`, and say whether no entry that was used is negative."""
    start, target, entries = address_of(source), address_of(out), 0
    for at in range(0, len(source), 8):
        # Masks are mostly flat, so eight pixels often repeat the eight before.
        if 8 <= at <= len(source) - 8 and load64(start + at) == load64(start + at - 8):
            store64(target + at, load64(target + at - 8))
            continue
        for x in range(at, min(at + 8, len(source))):
            entry = table[load8(start + x)]
            entries |= entry
            store8(target + x, entry)
    return entries >= 0


@kernel
def map_colours(source: np.ndarray, colours: np.ndarray, ids: np.ndarray, out: np.ndarray) -> bool:
    """Give each RGB pixel its id, and say whether all had one. `colours` is sorted 0xRRGGBB.

    The last of `ids` is for any other colour, or is negative.
    """
    previous, found = -1, 0
    for x in range(len(out)):
        pixel = address_of(source) + 3 * x
        colour = load8(pixel) << 16 | load8(pixel + 1) << 8 | load8(pixel + 2)
        if colour != previous:
            low, high = 0, len(colours)
            while low < high:
                middle = (low + high) >> 1
                if colours[middle] < colour:
                    low = middle + 1
                else:
                    high = middle
            if low < len(colours) and colours[low] != colour:
                low = len(colours)
            if ids[low] < 0:
                return False
            previous, found = colour, ids[low]
        store8(address_of(out) + x, found)
    return True


@kernel
def expand_palette(source: np.ndarray, palette: np.ndarray, out: np.ndarray) -> None:
    """Write the RGB colour of each index. `palette` has 256 entries of four bytes."""
    for x in range(len(source)):
        entry = address_of(palette) + 4 * load8(address_of(source) + x)
        pixel = address_of(out) + 3 * x
        if x + 1 < len(source):  # The next pixel overwrites the fourth byte.
            store32(pixel, load32(entry))
        else:
            for channel in range(3):
                store8(pixel + channel, load8(entry + channel))


@kernel
def drop_alpha(source: np.ndarray, out: np.ndarray) -> None:
    for x in range(len(source) // 4):
        pixel, target = address_of(source) + 4 * x, address_of(out) + 3 * x
        store8(target, load8(pixel))
        store8(target + 1, load8(pixel + 1))
        store8(target + 2, load8(pixel + 2))


@kernel
def luma(
    source: np.ndarray, channels: int, red: int, green: int, blue: int, lift: int, out: np.ndarray
) -> None:
    """Weigh each pixel's first three channels, with weights that sum to 65536."""
    for x in range(len(out)):
        pixel = address_of(source) + channels * x
        total = red * load8(pixel) + green * load8(pixel + 1) + blue * load8(pixel + 2)
        store8(address_of(out) + x, (total + lift) >> 16)
