"""mmsegmentation's Cityscapes recipe, in gpuaug and written with OpenCV under torch's loader.

    python -m benchmarks.cityscapes --json results.json

Both take the 2048x1024 PNGs of `streets` through a scale of 0.5 to 2, a 512x1024 crop in which no
class has over 75% of the labels, a flip, photometric distortion, padding and normalizing. "cached"
starts from decoded pixels on both sides. `gpuaug.bench.comparison` describes the timing.

OpenCV has a worker on each core. It takes the steps in mmsegmentation's order, and is quicker
than that library where it can be: it does not antialias, counts classes on every eighth pixel,
goes through HSV once, and changes values by look-up tables.
"""

from __future__ import annotations

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from benchmarks import inputs
from gpuaug import transforms as T
from gpuaug._machine import usable_cores
from gpuaug.bench import report
from gpuaug.bench.comparison import compare
from gpuaug.bench.loaders import Mapped, in_gpuaug, in_workers, leaves
from gpuaug.bench.workloads import MEAN, STD, Case, Contender, Epochs
from gpuaug.cli import options

TARGET = 3
SIZE, SHORT_SIDES, MOST_SHARE, IGNORED = (512, 1024), (512, 2048), 0.75, 255
_LEVELS = np.arange(256, dtype=np.float32)
_NORMALIZED = ((_LEVELS[:, None, None] / 255 - MEAN) / STD).astype(np.float32)


def recipe() -> T.Transform:
    return T.Compose(
        [
            T.RandomResize(*SHORT_SIDES),
            T.RandomCrop(SIZE, max_class_share=MOST_SHARE),
            T.RandomHorizontalFlip(),
            T.RandomPhotometricDistort(),
            T.PadToSize(SIZE, fill={"Mask": IGNORED}),
            T.Normalize(MEAN, STD),
        ]
    )


def with_gpuaug(case: Case, **options: Any) -> Epochs:
    return in_gpuaug(case, Mapped(case.samples, leaves), recipe(), device="cpu", **options)


def with_opencv(case: Case, decoded: bool = False) -> Epochs:
    cv2.setNumThreads(0)  # The workers inherit this.
    if decoded:
        return in_workers(case, Mapped([read(*files) for files in case.samples], augmented))
    return in_workers(case, Mapped(case.samples, _from_files))


def read(image: str, mask: str) -> tuple[Any, Any]:
    return cv2.imread(image, cv2.IMREAD_COLOR_RGB), cv2.imread(mask, cv2.IMREAD_UNCHANGED)


def _from_files(image: str, mask: str) -> tuple[torch.Tensor, torch.Tensor]:
    return augmented(*read(image, mask))


def augmented(image: Any, mask: Any) -> tuple[torch.Tensor, torch.Tensor]:
    scale = random.randrange(*SHORT_SIDES) / min(mask.shape)
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR)
    mask = cv2.resize(mask, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    for _ in range(11):
        top, left = (
            random.randint(0, max(n - s, 0)) for n, s in zip(mask.shape, SIZE, strict=True)
        )
        window = np.s_[top : top + SIZE[0], left : left + SIZE[1]]
        counts = np.bincount(mask[window][::8, ::8].ravel(), minlength=256)[:IGNORED]
        if 0 < counts.max() <= MOST_SHARE * counts.sum():
            break
    image, mask = image[window], mask[window]
    if random.random() < 0.5:
        image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
    image = _distorted(image)
    if mask.shape != SIZE:
        lacking = 0, SIZE[0] - mask.shape[0], 0, SIZE[1] - mask.shape[1], cv2.BORDER_CONSTANT
        image = cv2.copyMakeBorder(image, *lacking, value=0)
        mask = cv2.copyMakeBorder(mask, *lacking, value=IGNORED)
    normalized = torch.from_numpy(cv2.LUT(image, _NORMALIZED))
    return normalized.permute(2, 0, 1), torch.from_numpy(mask).long()


def _distorted(image: Any) -> Any:
    """The steps, chances and ranges of `RandomPhotometricDistort`."""
    brightens, contrasts, saturates, turns, is_late, shuffles = (
        random.random() < 0.5 for _ in range(6)
    )
    if brightens:
        image = cv2.convertScaleAbs(image, alpha=random.uniform(0.875, 1.125))
    if contrasts and not is_late:
        image = _with_contrast(image)
    if saturates or turns:
        hues = (_LEVELS + turns * round(random.uniform(-9, 9))) % 180
        saturations = _LEVELS * (random.uniform(0.5, 1.5) if saturates else 1)
        table = np.dstack([hues, saturations, _LEVELS]).clip(0, 255).astype(np.uint8)
        hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table)
        image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    if contrasts and is_late:
        image = _with_contrast(image)
    return cv2.merge(random.sample(cv2.split(image), 3)) if shuffles else image


def _with_contrast(image: Any) -> Any:
    factor, grey = random.uniform(0.5, 1.5), np.dot(cv2.mean(image)[:3], (0.299, 0.587, 0.114))
    return cv2.LUT(image, (grey + factor * (_LEVELS - grey)).clip(0, 255).astype(np.uint8))


_OURS, _THEIRS = "benchmarks.cityscapes:with_gpuaug", "benchmarks.cityscapes:with_opencv"
PAIRS = {
    "files": (Contender("gpuaug", _OURS), Contender("opencv", _THEIRS)),
    "cached": (
        Contender("gpuaug", _OURS, cached=True, options={"cache": "ram"}),
        Contender("opencv", _THEIRS, cached=True, options={"decoded": True}),
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cityscapes", description=__doc__)
    parser.add_argument("--mode", nargs="+", choices=list(PAIRS), default=list(PAIRS))
    options.add_timing(parser, seconds=3.0)
    inputs.add_arguments(parser)
    parser.add_argument("--json", type=options.output_file, metavar="FILE")
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="save each first batch")
    arguments = parser.parse_args(argv)
    if arguments.pictures:
        arguments.pictures.mkdir(parents=True, exist_ok=True)
    samples = inputs.samples_for("streets", arguments)
    case = Case("cityscapes", samples, 4, usable_cores(), SIZE, ("images", "masks"))
    contenders = [contender for mode in arguments.mode for contender in PAIRS[mode]]
    results = compare(contenders, case, arguments.rounds, arguments.seconds, arguments.pictures)
    rows, ratios = [], {}
    for mode, ours, theirs in zip(arguments.mode, results[::2], results[1::2], strict=True):
        ratios[mode] = ratio = report.ratio(ours, theirs)
        speeds = (f"{report.speed(each.rate)} ({report.spread(each)})" for each in (ours, theirs))
        rows.append([mode, *speeds, f"{ratio:.2f}" if ratio else ""])
    heads = ["from", "gpuaug, images/s", "OpenCV, images/s", "ratio"]
    print(report.one_line(report.machine()), report.table(heads, rows), sep="\n\n")
    if ratio := ratios.get("files"):
        print(f"\nAt least {TARGET} times from files: {'yes' if ratio >= TARGET else 'NO'}.")
    print(*report.reasons(results), sep="\n")
    if arguments.json:
        summary = {"machine": report.machine(), "ratios": ratios}
        arguments.json.write_text(json.dumps(summary | {"results": [r.as_dict() for r in results]}))


if __name__ == "__main__":
    main()
