"""The memory that it takes to tile a huge TIFF, and to stitch the tiles again.

    python -m benchmarks.tiles

A new process makes two passes over a tiled, deflated RGB file: one that only loads float32 tiles,
and one that stitches uint8 ones and compares the result with what was written. Its peak is the
resident one, torch's own libraries included, so this needs Linux.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch

import gpuaug
from gpuaug.cli import options
from gpuaug.diagnosis.watching import bytes_in

MOST_BYTES = 10**9
_STORED_TILE, _BATCH_SIZE = 256, 8


def pattern(top: int, left: int) -> np.ndarray:
    """The stored tile at a corner, which is unlike any other."""
    y, x = np.ogrid[top : top + _STORED_TILE, left : left + _STORED_TILE]
    return np.dstack([x + y // 256, y + x // 256, x ^ y]).astype(np.uint8)


def _corners(side: int) -> list[tuple[int, ...]]:
    return list(product(range(0, side, _STORED_TILE), repeat=2))


def _peak() -> int:
    return bytes_in("/proc/self/status", "VmHWM")


def measure(path: Path, size: int, overlap: int) -> dict[str, Any]:
    tiles = gpuaug.datasets.Tiles([gpuaug.Image(path)], size, overlap)
    before = _peak()
    count = sum(map(len, gpuaug.DataLoader(tiles, _BATCH_SIZE, device="cpu")))
    tiling, stitcher = _peak(), gpuaug.Stitcher(tiles)
    loader = gpuaug.DataLoader(tiles, _BATCH_SIZE, device="cpu", dtype=torch.uint8)
    ((_, image),) = (whole for batch in loader for whole in stitcher.add(batch))
    stitching, pixels, is_exact = _peak() - image.nbytes, image.permute(1, 2, 0).numpy(), True
    for top, left in _corners(len(pixels)):
        part = pixels[top : top + _STORED_TILE, left : left + _STORED_TILE]
        is_exact &= np.array_equal(part, pattern(top, left)[: part.shape[0], : part.shape[1]])
    peaks = {"before": before, "tiling": tiling, "stitching, less the output": stitching}
    return {"tiles": count, "peak_bytes": peaks, "is_exact": is_exact}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("--side", type=options.count, default=20_000, help="of the image")
    parser.add_argument("--size", type=options.count, default=512, help="of a tile")
    parser.add_argument("--overlap", type=int, default=64)
    parser.add_argument("--json", type=options.output_file, metavar="FILE")
    arguments = parser.parse_args(argv)
    side, spawn = arguments.side, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
        tifffile.imwrite(
            path := Path(folder, "huge.tif"),
            (pattern(*corner) for corner in _corners(side)),
            shape=(side, side, 3),
            dtype=np.uint8,
            tile=(_STORED_TILE, _STORED_TILE),
            compression="zlib",
            predictor=True,
        )
        found = process.submit(measure, path, arguments.size, arguments.overlap).result()
    found["met"] = found["is_exact"] and max(found["peak_bytes"].values()) < MOST_BYTES
    print(f"{found['tiles']:,} tiles of {side:,} x {side:,} pixels. Peak memory:")
    print(
        *(f"  {when}: {size / 1e6:,.0f} MB" for when, size in found["peak_bytes"].items()), sep="\n"
    )
    print(f"Stitched exactly, in under {MOST_BYTES / 1e9:g} GB: {'yes' if found['met'] else 'NO'}.")
    if arguments.json:
        arguments.json.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
