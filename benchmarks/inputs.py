"""The files of each workload, made once in a scratch folder from real data or from none.

Enlarged images are too smooth to cost a decoder what real ones do. So a street gets a sensor's
grain, which brings it to the weight of a Cityscapes PNG, and a 12-megapixel photo is a mosaic of
real ones, with the weight of a phone's JPEG.
"""

from __future__ import annotations

import argparse
import collections
import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps

from benchmarks.workloads import WORKLOADS
from gpuaug._machine import home, usable_cores
from gpuaug.bench.images import generate_photos, scene
from gpuaug.bench.loaders import read_rgb
from gpuaug.cli import options

_SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
_COUNTS = {
    "photos": 960,
    "streets": 24,
    "camera": 16,
    "small": 3840,
    "squares": 3840,
    "arrays": 20_000,
}
_STREET = (2048, 1024)
_CAMERA = (4000, 3000)
_TILE = (800, 600)
_SMALL_SIDE = 160
_SQUARE = (192, 192)
_ARRAY = (32, 32)


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=_data_folder,
        default=_SHARED_DATA if _SHARED_DATA.is_dir() else None,
        help="a folder with photos/ and segmentation/{images,masks}/, or 'none' for generated "
        "images (default: ../shared/data if it is there)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser)
    parser.add_argument(
        "--scratch", type=Path, default=home() / "benchmarks", help="where the inputs are kept"
    )
    parser.add_argument("--files", type=options.count, help="use this many, for a quick trial")


def _data_folder(text: str) -> Path | None:
    if text != "none" and not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {text}")
    return None if text == "none" else Path(text).resolve()


def photos_in(data: Path) -> list[Path]:
    files = sorted((data / "photos").rglob("*"))
    if photos := [path for path in files if path.suffix.lower() in (".jpg", ".jpeg")]:
        return photos
    raise SystemExit(f"{data / 'photos'} holds no JPEG. Choose other --data, or --data none.")


def pairs_in(data: Path, split: str = "") -> list[tuple[Path, Path]]:
    images, masks = (data / "segmentation" / kind / split for kind in ("images", "masks"))
    if paths := sorted(images.rglob("*.png")):
        return [(path, masks / path.relative_to(images)) for path in paths]
    raise SystemExit(f"{images} holds no PNG. Choose other --data, or --data none.")


def samples_for(workload: str, arguments: argparse.Namespace) -> list[list[str]]:
    kind = WORKLOADS[workload].inputs
    count = arguments.files or _COUNTS[kind]
    # A change of the data or of the recipe here makes new files.
    recipe = repr((arguments.data, Path(__file__).read_text())).encode()
    folder = arguments.scratch.absolute() / f"{kind}-{count}-{hashlib.sha1(recipe).hexdigest()[:8]}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
            (made := Path(partial, "made")).mkdir()
            _make(kind, made, count, arguments.data)
            made.rename(folder)
    samples = collections.defaultdict(list)
    for path in sorted(folder.iterdir()):
        samples[int(path.name.partition(".")[0])].append(str(path))
    return [samples[number] for number in sorted(samples)]


def _make(kind: str, folder: Path, count: int, data: Path | None) -> None:
    with ThreadPoolExecutor(usable_cores()) as pool:
        if kind == "streets":
            pairs = pairs_in(data) if data else []
            list(pool.map(lambda number: _make_street(folder, number, pairs), range(count)))
            return
        photos = photos_in(data) if data else generate_photos(folder.parent, min(count, 96))
        if kind == "camera":
            list(pool.map(lambda number: _make_mosaic(folder, number, photos), range(count)))
            return
    if kind == "arrays":
        arrays = [
            np.asarray(PIL.ImageOps.fit(read_rgb(str(path)), _ARRAY)) for path in photos[:count]
        ]
        np.save(folder / "0.npy", np.resize(arrays, (count, *_ARRAY, 3)))
        return
    if kind != "photos":
        photos = [
            _shrink(path, kind, folder.parent / f"small-{n}.jpg")
            for n, path in enumerate(photos[:count])
        ]
    for number, photo in zip(range(count), itertools.cycle(photos)):
        shutil.copyfile(photo, folder / f"{number}.jpg")


def _shrink(photo: Path | str, kind: str, target: Path) -> Path:
    image = read_rgb(str(photo))
    if kind == "squares":
        image = PIL.ImageOps.fit(image, _SQUARE)
    else:
        image = PIL.ImageOps.cover(image, (_SMALL_SIDE, _SMALL_SIDE))
    image.save(target)
    return target


def _make_street(folder: Path, number: int, pairs: Sequence[tuple[Path, Path]]) -> None:
    if pairs:
        image_path, mask_path = pairs[number % len(pairs)]
        image, mask = read_rgb(str(image_path)), PIL.Image.open(mask_path)
    else:
        image, mask = scene((256, 512), number)
    pixels = np.asarray(image.resize(_STREET, PIL.Image.Resampling.BICUBIC), np.float32)
    noise = np.random.default_rng(number).standard_normal((3, 683, 1365), np.float32)
    for channel, plane in enumerate(noise):  # Demosaicing makes neighbours' grain alike.
        grain = PIL.Image.fromarray(plane).resize(_STREET, PIL.Image.Resampling.BICUBIC)
        pixels[..., channel] += 1.0 * np.asarray(grain)
    pixels = pixels.round().clip(0, 255).astype(np.uint8)
    PIL.Image.fromarray(pixels).save(folder / f"{number}.image.png")
    labels = np.asarray(mask.resize(_STREET, PIL.Image.Resampling.NEAREST))
    PIL.Image.fromarray(labels).save(folder / f"{number}.mask.png")


def _make_mosaic(folder: Path, number: int, photos: Sequence[Path | str]) -> None:
    rng, mosaic = np.random.default_rng(number), PIL.Image.new("RGB", _CAMERA)
    for corner in itertools.product(*map(range, (0, 0), _CAMERA, _TILE)):
        mosaic.paste(read_rgb(str(photos[rng.integers(len(photos))])).resize(_TILE), corner)
    mosaic.save(folder / f"{number}.jpg", quality=95, subsampling="4:2:0")
