"""Whether models do as well on gpuaug's batches as on torchvision's.

    python -m benchmarks.quality [--only training | agreement]

Training: one small U-Net learns CamVid's 11 classes from `segmentation/`, once per seed with each
library's resize, rotation, zoom, crop and flip. A seed fixes the first weights, and each library
draws its own augmentation. All models are scored on the same validation images, prepared by
torchvision. The two count as the same when their mean mIoU differ by no more than the wider of
their ranges over the seeds.

Agreement: the share of `photos/` for which a pretrained ResNet-18 gives the same top class from
each backend's `eval` batches as from torchvision's on Pillow images. Those are first turned
upright by their EXIF tag, as gpuaug's are by default. It needs timm.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import PIL.ImageOps
import torch
from torch import nn
from torch.nn import functional as F
from torchvision import io, tv_tensors
from torchvision.transforms import v2
from tqdm import tqdm

import gpuaug
from benchmarks import inputs
from benchmarks.loaders import gpuaug_transform
from benchmarks.peers.torchvision import torchvision_transform
from benchmarks.unet import CLASSES, VOID, SmallUNet
from gpuaug import transforms as T
from gpuaug.bench import loaders, report
from gpuaug.bench.workloads import MEAN, STD, ours
from gpuaug.cli import options

TARGET_AGREEMENT = 0.97
_MODEL = "resnet18.a1_in1k"
_SIZE, _CROP, _ZOOM, _DEGREES = (120, 160), (96, 128), (0.8, 1.4), 10
_BATCH = 8
_TO_FLOAT = (v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD))
_BACKENDS = (
    ("cpu", "cpu"), ("kornia", "cpu"), ("dali", "cpu"), ("kornia", "cuda"), ("dali", "cuda"),
)  # fmt: skip

Pairs = Sequence[tuple[Path, Path]]


def _resized(pairs: Pairs) -> list[tuple[torch.Tensor, tv_tensors.Mask]]:
    return [
        v2.Resize(_SIZE)(io.decode_image(image, "RGB"), tv_tensors.Mask(io.decode_image(mask)[0]))
        for image, mask in pairs
    ]


def torchvision_batches(pairs: Pairs, steps: int) -> Iterable[Any]:
    warp = {
        "interpolation": v2.InterpolationMode.BILINEAR,
        "fill": {tv_tensors.Mask: VOID, "others": 0},
    }
    turns = [v2.RandomRotation(_DEGREES, **warp), v2.RandomAffine(0, scale=_ZOOM, **warp)]
    transform = v2.Compose([*turns, v2.RandomCrop(_CROP), v2.RandomHorizontalFlip(), *_TO_FLOAT])
    dataset = loaders.Mapped(_resized(pairs), transform)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=steps * _BATCH)
    return torch.utils.data.DataLoader(dataset, _BATCH, sampler=sampler)


def gpuaug_batches(pairs: Pairs, steps: int) -> Iterable[Any]:
    turns = [T.Resize(_SIZE), T.RandomRotation(_DEGREES), T.RandomZoom(_ZOOM)]
    rest = [T.RandomCrop(_CROP), T.RandomHorizontalFlip(), T.Normalize(MEAN, STD)]
    dataset = loaders.Mapped(pairs, lambda x, y: (gpuaug.Image(x), gpuaug.Mask(y, fill=VOID)))
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=steps * _BATCH)
    transform = T.Compose([*turns, *rest])
    return gpuaug.DataLoader(
        dataset, _BATCH, sampler=sampler, transform=transform, cache="ram", device="cpu"
    )


def mean_iou(predicted: torch.Tensor, truth: torch.Tensor) -> float:
    """Over the classes that are in `truth`, leaving out void pixels."""
    pairs = (truth.long() * CLASSES + predicted)[truth != VOID]
    confusion = torch.bincount(pairs, minlength=CLASSES**2).reshape(CLASSES, CLASSES)
    union = confusion.sum(0) + confusion.sum(1) - confusion.diag()
    return (confusion.diag() / union)[confusion.sum(1) > 0].mean().item()


def train_and_score(batches: Iterable[Any], steps: int, validation: Pairs) -> float:
    model = SmallUNet().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for images, masks in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images), masks.long(), ignore_index=VOID).backward()
        optimizer.step()
        schedule.step()
    images, masks = map(torch.stack, zip(*_resized(validation), strict=True))
    with torch.no_grad():
        return mean_iou(model.eval()(v2.Compose(_TO_FLOAT)(images)).argmax(1), masks)


def training(data: Path, seeds: int, steps: int) -> dict[str, Any]:
    pairs, validation = inputs.pairs_in(data, "train"), inputs.pairs_in(data, "val")
    libraries = {"torchvision": torchvision_batches, "gpuaug": gpuaug_batches}
    scores: dict[str, list[float]] = {name: [] for name in libraries}
    for seed in tqdm(range(seeds), "training", leave=False):
        for name, make in libraries.items():
            torch.manual_seed(seed)
            scores[name].append(train_and_score(make(pairs, steps), steps, validation))
    gap = statistics.mean(scores["gpuaug"]) - statistics.mean(scores["torchvision"])
    spread = max(max(each) - min(each) for each in scores.values())
    rows = [
        [name, f"{statistics.mean(each):.3f}", ", ".join(f"{score:.3f}" for score in each)]
        for name, each in scores.items()
    ]
    print(report.table(["augmentation", "mean mIoU", "each seed"], rows))
    same = abs(gap) <= spread
    print(
        f"\nThe gap of {gap:+.3f} is {'within' if same else 'BEYOND'} the spread, {spread:.3f}.\n"
    )
    return {"miou": scores, "gap": gap, "spread": spread, "same": same}


@torch.no_grad()
def _top_classes(model: nn.Module, batches: Iterable[Any]) -> torch.Tensor:
    return torch.cat([model(images.cpu()).argmax(1) for (images,) in batches])


def _reference(transform: Any, path: str) -> tuple[torch.Tensor]:
    return (transform(PIL.ImageOps.exif_transpose(loaders.read_rgb(path))),)


def agreement(model: nn.Module, photos: Sequence[Path]) -> dict[str, float | str]:
    """For each backend the share of equal top classes, or why it cannot run."""
    samples = [[str(path)] for path in photos]
    load = functools.partial(_reference, torchvision_transform("eval"))
    expected = _top_classes(model, torch.utils.data.DataLoader(loaders.Mapped(samples, load), 32))
    dataset, transform = loaders.Mapped(samples, loaders.leaves), gpuaug_transform("eval")
    shares: dict[str, float | str] = {}
    for backend, device in _BACKENDS:
        if obstacle := ours(backend, device).obstacle():
            shares[f"{backend}, {device}"] = f"{report.NOT_MEASURED}: {obstacle}"
            continue
        loader = gpuaug.DataLoader(dataset, 32, transform=transform, backend=backend, device=device)
        same = _top_classes(model, loader) == expected
        shares[f"{backend}, {device}"] = same.double().mean().item()
    rows = [[name, s if isinstance(s, str) else f"{s:.1%}"] for name, s in shares.items()]
    head = f"same top class, of {len(samples)} (target: {TARGET_AGREEMENT:.0%})"
    print(report.table(["backend", head], rows))
    return shares


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    inputs.add_data(parser)
    parser.add_argument("--only", choices=["training", "agreement"])
    parser.add_argument("--seeds", type=options.count, default=3)
    parser.add_argument("--steps", type=options.count, default=300)
    parser.add_argument("--json", type=options.output_file, metavar="FILE")
    arguments = parser.parse_args(argv)
    if arguments.seeds < 2:
        parser.error("a spread needs at least two --seeds")
    if arguments.data is None:
        parser.error("this needs real images: give --data")
    summary = {"machine": report.machine()}
    if arguments.only != "agreement":
        summary["training"] = training(arguments.data, arguments.seeds, arguments.steps)
    if arguments.only != "training":
        import timm

        model = timm.create_model(_MODEL, pretrained=True).eval()
        summary["agreement"] = agreement(model, inputs.photos_in(arguments.data))
    if arguments.json:
        arguments.json.write_text(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main()
