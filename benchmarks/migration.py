"""Programs written for other libraries, before and after their move to gpuaug.

    python -m benchmarks.migration --program timm

Before, torch's loader has a persistent worker per core; after, gpuaug's has its defaults. One
function makes a sample for both, and only its imports, `gpuaug.translate` and `torch.from_numpy`
differ. A pipeline is also timed as the loader's `transform=`.

- `skimage` rotates and rescales a photo, cuts out a window, and returns `{"img": ..., "bb": ...}`.
  Its random numbers depend on the index alone, so the two can be compared picture by picture.
- `albumentations` is a segmentation pipeline on `streets`: its geometry, with changes of colour.
- `timm` is `create_transform` with RandAugment and erasing, as DeiT trains with it.
- `untranslated` is a torchvision pipeline with a median filter of the user's own, which has no
  native form. Here gpuaug's loader has as many workers as torch's.
"""

from __future__ import annotations

import argparse
import functools
import json
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageFilter
import torch

import gpuaug
from benchmarks import inputs
from benchmarks import workloads as work
from gpuaug.bench import report
from gpuaug.bench.comparison import compare
from gpuaug.bench.loaders import Mapped, in_gpuaug, in_workers, leaves
from gpuaug.bench.workloads import MEAN, STD, Case, Contender, Epochs
from gpuaug.cli import options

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


def _albumentations(size: tuple[int, int]) -> Any:
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    degrees = (-work.STREET_DEGREES, work.STREET_DEGREES)
    turn = A.Affine(scale=work.STREET_ZOOM, keep_ratio=True, rotate=degrees, fill_mask=255, p=1)
    colour = [A.RandomBrightnessContrast(p=0.5), A.HueSaturationValue(p=0.3)]
    steps = [turn, A.RandomCrop(*size), A.HorizontalFlip(), *colour]
    return A.Compose([*steps, A.Normalize(MEAN, STD), ToTensorV2()])


def _timm(size: tuple[int, int]) -> Any:
    from timm.data import create_transform

    options = {"interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(size, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", **options)


def _untranslated(size: tuple[int, int]) -> Any:
    from torchvision import transforms as T

    steps = [T.RandomResizedCrop(size), T.RandomHorizontalFlip(), _despeckle]
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])


def _despeckle(image: PIL.Image.Image) -> PIL.Image.Image:
    return image.filter(PIL.ImageFilter.MedianFilter(3))


def _street(migrated: bool, pipeline: Any, image: str, mask: str) -> tuple[Any, Any]:
    if migrated:
        from gpuaug import cv2
    else:
        import cv2

    pixels = cv2.cvtColor(cv2.imread(image), cv2.COLOR_BGR2RGB)
    result = pipeline(image=pixels, mask=cv2.imread(mask, cv2.IMREAD_GRAYSCALE))
    return result["image"], result["mask"].long()


def _photo(migrated: bool, pipeline: Any, path: str) -> tuple[Any]:
    if migrated:
        from gpuaug.pil import Image
    else:
        from PIL import Image

    return (pipeline(Image.open(path).convert("RGB")),)


class Program(NamedTuple):
    """`target` is the gain that it should have. One with no `pipeline` is `sample`."""

    workload: str
    needs: tuple[str, ...]
    target: int
    pipeline: Callable[[tuple[int, int]], Any] | None = None
    load: Any = None


PROGRAMS = {
    "skimage": Program("photos", ("skimage.io", "skimage.transform"), 10),
    "albumentations": Program("streets", ("albumentations",), 3, _albumentations, _street),
    "timm": Program("photos", ("timm",), 2, _timm, _photo),
    "untranslated": Program("photos", ("torchvision",), 1, _untranslated, _photo),
}
BEFORE, IN_DATASET, IN_LOADER = "original", "gpuaug, in __getitem__", "gpuaug, as transform="


def build_pipeline(case: Case, name: str, form: str) -> Epochs:
    program: Any = PROGRAMS[name]
    pipeline = program.pipeline(case.size)
    if form == BEFORE:
        options = {}
        if name == "albumentations":  # As well as it can be set up.
            from benchmarks.peers.opencv import start_worker

            options["worker_init_fn"] = functools.partial(start_worker, pipeline)
        load = functools.partial(program.load, False, pipeline)
        return in_workers(case, Mapped(case.samples, load), **options)
    workers = case.cores * (name == "untranslated")
    own = {"device": "cpu", "num_workers": workers, "persistent_workers": workers > 0}
    # Strict, so that a step which lacks a native form cannot pass for a slow one.
    pipeline = gpuaug.translate(pipeline, strict=not workers)
    if form == IN_LOADER:
        return in_gpuaug(case, Mapped(case.samples, leaves), pipeline, **own)
    load = functools.partial(program.load, True, pipeline)
    return in_gpuaug(case, Mapped(case.samples, load), None, **own)


def _contenders(name: str) -> list[Contender]:
    forms: dict[str, dict[str, Any]] = {BEFORE: {"migrated": False}, IN_DATASET: {"migrated": True}}
    builder = "benchmarks.migration:build"
    if PROGRAMS[name].pipeline:
        forms = {form: {"name": name, "form": form} for form in (BEFORE, IN_DATASET, IN_LOADER)}
        builder += "_pipeline"
    needs = PROGRAMS[name].needs
    return [Contender(form, builder, needs=needs, options=own) for form, own in forms.items()]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.migration", description=__doc__)
    options.add_timing(parser, seconds=3.0)
    inputs.add_arguments(parser)
    parser.add_argument("--program", choices=PROGRAMS, default="skimage")
    parser.add_argument("--batch-size", type=options.count)
    parser.add_argument("--json", type=options.output_file, metavar="FILE")
    arguments = parser.parse_args(argv)
    program, contenders = PROGRAMS[arguments.program], _contenders(arguments.program)
    if obstacle := contenders[0].obstacle():
        parser.error(obstacle)
    samples = inputs.samples_for(program.workload, arguments)
    if not program.pipeline and not (samples := [files for files in samples if _suits(files[0])]):
        parser.error(f"no photo is RGB and at least {_SIDE / _ZOOM[0]:.0f} pixels a side")
    case = work.case_of(program.workload, samples, arguments.batch_size)
    pictures = None if program.pipeline else difference(case)
    results = before, after, *_ = compare(contenders, case, arguments.rounds, arguments.seconds)
    rows = [[result.name, report.speed(result.rate), report.spread(result)] for result in results]
    print(report.table(["dataset", "images/s", "range"], rows), *report.reasons(results), sep="\n")
    for result in results[1:]:
        if gain := report.ratio(result, before):
            print(f"{result.name}: {gain:.1f} times as fast (target: {program.target}).")
    if pictures:
        print(
            "{pictures} pictures differ by a mean of {mean_levels:.2f}/255, and the worst by "
            "{worst_picture_levels:.2f}/255. Boxes are equal: {boxes_equal}.".format(**pictures)
        )
    if arguments.json:
        gain = report.ratio(after, before)
        summary = {"machine": report.machine(), "gain": gain, "difference": pictures}
        arguments.json.write_text(json.dumps(summary | {"results": [r.as_dict() for r in results]}))


if __name__ == "__main__":
    main()
