"""The images to measure on: some of a user's folder, or generated ones."""

from __future__ import annotations

import collections
import itertools
import os
import random
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFilter

from gpuaug._errors import BadSample
from gpuaug.bench.workloads import PHOTO_BATCH_SIZE
from gpuaug.codecs.types import Reading
from gpuaug.storage import open_now

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"}
_MOST_LISTED = 20_000
_MOST_IMAGES = 256
_MOST_PIXELS = 150_000_000  # Bounds the time to check them, and the size of the caches.
_TINY_SIDE = 32


def choose(folder: Path) -> tuple[list[str], list[str]]:
    """A random handful of the images that every contender can read, and notes on the folder."""
    if not folder.is_dir():
        problem = "this is a file" if folder.exists() else "there is no such folder"
        raise BadSample(f"{problem}. Name a folder of images, or none.", str(folder))
    files = list(itertools.islice(_files_in(folder), _MOST_LISTED))
    remarks: dict[str, list[Path]] = collections.defaultdict(list)
    images = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if others := [path for path in files if path.suffix.lower() not in _SUFFIXES]:
        remarks["left out, not named as images"] = others
    chosen = _usable(random.Random(0).sample(images, len(images)), remarks)
    notes = [
        f"{len(paths)} file(s) {remark}, such as {str(paths[0].relative_to(folder))!r}."
        for remark, paths in remarks.items()
    ]
    if not chosen:
        problem = " ".join(["it holds no usable image.", *notes, "Name another folder, or none."])
        raise BadSample(problem, str(folder))
    return [str(path.absolute()) for path in chosen], notes


def _files_in(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _usable(images: list[Path], remarks: dict[str, list[Path]]) -> list[Path]:
    chosen: list[Path] = []
    pixels = 0
    for path in images:
        if len(chosen) == _MOST_IMAGES or pixels > _MOST_PIXELS:
            break
        try:
            image = _decoded_both_ways(path)
        except Exception:  # Pillow raises every kind of exception at a damaged file.
            remarks["left out, damaged or unreadable (`gpuaug verify` says why)"].append(path)
            continue
        if image is None:
            remarks["left out, not 8-bit, which the peers would misread"].append(path)
            continue
        if image.mode != "RGB":
            remarks["converted to RGB from grey, palette, alpha or CMYK"].append(path)
        if min(image.size) < _TINY_SIDE:
            remarks[f"under {_TINY_SIDE} pixels a side, and enlarged"].append(path)
        chosen.append(path)
        pixels += image.width * image.height
    return chosen


def _decoded_both_ways(path: Path) -> PIL.Image.Image | None:
    """Pillow's image, if it is 8-bit."""
    if not path.is_file():  # Reading a pipe would never end.
        raise FileNotFoundError(path)
    with warnings.catch_warnings(action="ignore"):
        opened = open_now(path.read_bytes(), Reading("unchanged"))
        if opened.dtype != np.uint8:
            return None
        opened.patch()
        with PIL.Image.open(path) as image:
            image.load()
            return image


def scene(size: tuple[int, int], seed: int) -> tuple[PIL.Image.Image, PIL.Image.Image]:
    """Shaded shapes with texture at every scale, which compress as a photo does, and their ids."""
    rng, (height, width) = np.random.default_rng(seed), size
    mask = PIL.Image.new("L", (width, height))
    pen = PIL.ImageDraw.Draw(mask)
    for _ in range(30):
        corners = (rng.random(2) + rng.normal(0, 0.13, (5, 2))) * (width, height)
        pen.polygon(corners.ravel().tolist(), fill=int(rng.integers(12)))
    pixels = rng.uniform(40, 215, (12, 3)).astype(np.float32)[np.asarray(mask)]
    for cell, strength in ((64, 22), (12, 12), (3, 10), (1, 9)):
        noise = rng.standard_normal((height // cell + 1, width // cell + 1), np.float32)
        smooth = PIL.Image.fromarray(noise).resize((width, height), PIL.Image.Resampling.BICUBIC)
        pixels += strength * np.asarray(smooth)[..., None]
    image = PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    return image.filter(PIL.ImageFilter.GaussianBlur(0.4)), mask


def generate_photos(folder: Path, count: int) -> list[str]:
    """JPEGs with the size and about the weight of ImageNet's."""
    paths = [str(folder / f"{number}.jpg") for number in range(count)]
    for number, path in enumerate(paths):
        size = (500, 375) if number % 4 == 3 else (375, 500)
        subsampling = "4:2:0" if number % 2 else "4:4:4"
        scene(size, number)[0].save(path, quality=96, subsampling=subsampling)
    return paths


def batch_size_for(paths: Sequence[str]) -> int:
    """Smaller for large photos, of which one full batch would take the slowest row a minute."""
    pixels = 0
    for path in paths:
        with PIL.Image.open(path) as image:
            pixels += image.width * image.height
    return max(1, min(PHOTO_BATCH_SIZE, 16_000_000 * len(paths) // pixels))
