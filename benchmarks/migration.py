"""A dataset written with scikit-image, before and after its move to `gpuaug.skimage`.

    python -m benchmarks.migration

One function makes a sample for both. It reads a photo, rotates and rescales it, cuts out a
window, and returns `{"img": ..., "bb": ...}`. Only the import, `torch.from_numpy` and the loader
differ. Before, torch's loader has a persistent worker per core; after, gpuaug's has its defaults.
The random numbers depend on the index alone, so the two can be compared picture by picture.
"""

from __future__ import annotations

import argparse
import functools
import json
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

import gpuaug
from benchmarks import inputs
from gpuaug._machine import usable_cores
from gpuaug.bench import report
from gpuaug.bench.comparison import compare
from gpuaug.bench.loaders import Mapped, in_gpuaug, in_workers
from gpuaug.bench.workloads import PHOTO_BATCH_SIZE, Case, Contender, Epochs
from gpuaug.cli import options

TARGET_GAIN = 10
_SIDE = 224
_ZOOM = (0.7, 1.3)
_COMPARED = 32


def sample(migrated: bool, path: str, index: int) -> dict[str, Any]:
    if migrated:
        from gpuaug.skimage import io, transform
    else:
        from skimage import io, transform

    draws = random.Random(index)
    angle, zoom = draws.uniform(-30, 30), draws.uniform(*_ZOOM)
    img = transform.rescale(transform.rotate(io.imread(path), angle), zoom, channel_axis=-1)
    top, left = (draws.randint(0, side - _SIDE) for side in img.shape[:2])
    img = img[top : top + _SIDE, left : left + _SIDE].transpose(2, 0, 1).astype(np.float32)
    # A square on the centre, which the rotation leaves in place.
    bb = np.array([-40, -40, 40, 40], np.float32) * zoom
    return {"img": img if migrated else torch.from_numpy(img), "bb": bb - [left, top, left, top]}


def _dataset(case: Case, migrated: bool) -> Mapped:
    samples = [(path, index) for index, (path,) in enumerate(case.samples)]
    return Mapped(samples, functools.partial(sample, migrated))


def build(case: Case, migrated: bool) -> Epochs:
    dataset = _dataset(case, migrated)
    epochs = in_gpuaug(case, dataset, None, device="cpu") if migrated else in_workers(case, dataset)
    return lambda batches: ((batch["img"],) for batch in epochs(batches))


def difference(case: Case) -> dict[str, Any]:
    """Between the two first batches, in levels of 255."""
    before = next(iter(torch.utils.data.DataLoader(_dataset(case, False), _COMPARED)))
    after = next(iter(gpuaug.DataLoader(_dataset(case, True), _COMPARED, device="cpu")))
    levels = 255 * (before["img"] - after["img"]).abs().mean((1, 2, 3))
    return {
        "pictures": len(levels),
        "mean_levels": levels.mean().item(),
        "worst_picture_levels": levels.max().item(),
        "boxes_equal": torch.equal(before["bb"], after["bb"]),
    }


def _suits(path: str) -> bool:
    """Like most such code, `sample` takes only colour photos that are larger than its window."""
    with PIL.Image.open(path) as image:
        return image.mode == "RGB" and min(image.size) * _ZOOM[0] >= _SIDE


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.migration", description=__doc__)
    options.add_timing(parser, seconds=3.0)
    inputs.add_arguments(parser)
    parser.add_argument("--batch-size", type=options.count, default=PHOTO_BATCH_SIZE)
    parser.add_argument("--json", type=options.output_file, metavar="FILE")
    arguments = parser.parse_args(argv)
    samples = [files for files in inputs.samples_for("photos", arguments) if _suits(files[0])]
    if not samples:
        parser.error(f"no photo is RGB and at least {_SIDE / _ZOOM[0]:.0f} pixels a side")
    case = Case("photos", samples, arguments.batch_size, usable_cores())
    builder, needs = "benchmarks.migration:build", ("skimage.io", "skimage.transform")
    old = Contender("scikit-image", builder, needs=needs, options={"migrated": False})
    new = Contender("gpuaug.skimage", builder, options={"migrated": True})
    if obstacle := old.obstacle():
        parser.error(obstacle)
    pictures = difference(case)
    results = before, after = compare([old, new], case, arguments.rounds, arguments.seconds)
    rows = [[result.name, report.speed(result.rate), report.spread(result)] for result in results]
    print(report.table(["dataset", "images/s", "range"], rows), *report.reasons(results), sep="\n")
    if gain := report.ratio(after, before):
        print(f"\nMigrated, it is {gain:.1f} times as fast (target: {TARGET_GAIN}).")
    print(
        "{pictures} pictures differ by a mean of {mean_levels:.2f}/255, and the worst by "
        "{worst_picture_levels:.2f}/255. Boxes are equal: {boxes_equal}.".format(**pictures)
    )
    if arguments.json:
        summary = {"machine": report.machine(), "gain": gain, "difference": pictures}
        arguments.json.write_text(json.dumps(summary | {"results": [r.as_dict() for r in results]}))


if __name__ == "__main__":
    main()
