"""Runs a model over images of any size, tile by tile, and writes a map of classes for each.

python examples/tiled_inference.py scene1.tif scene2.tif --out out
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import tifffile
import torch

import gpuaug
from gpuaug import transforms as T


def model(images: torch.Tensor) -> torch.Tensor:
    """Put yours here. This scores "other" and "vegetation" by how green a neighbourhood is."""
    red, green, blue = torch.nn.functional.avg_pool2d(images, 5, 1, 2).unbind(1)
    excess = 2 * green - red - blue - 0.05
    return torch.stack([-excess, excess], 1)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--overlap", type=int, default=64)
    arguments = parser.parse_args(argv)
    arguments.out.mkdir(parents=True, exist_ok=True)

    images = [gpuaug.Image(path) for path in arguments.images]
    padded = list(map(T.PadToSize(arguments.size), images))  # None may be smaller than a tile.
    tiles = gpuaug.datasets.Tiles(padded, arguments.size, arguments.overlap)
    stitcher = gpuaug.Stitcher(tiles)
    for batch in gpuaug.DataLoader(tiles, batch_size=8):
        # Ids take a byte a pixel. To blend the overlaps, stitch the scores and then take argmax.
        for index, classes in stitcher.add(model(batch).argmax(1).byte()):
            path = arguments.out / f"{arguments.images[index].stem}.classes.tif"
            height, width, _ = images[index].shape
            tifffile.imwrite(path, classes[:height, :width].cpu().numpy(), compression="zlib")
            print(f"Wrote {path}, of size {height, width}.")


if __name__ == "__main__":
    main()
