"""Trains with mmsegmentation's Cityscapes recipe, and scores at full size with test-time flips.

python examples/cityscapes.py /data/cityscapes --epochs 100
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import gpuaug
from gpuaug import transforms as T

IGNORED = 255
DEVICE = torch.accelerator.current_accelerator(check_available=True) or "cpu"
NORMALIZE = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def recipe(height: int) -> T.Transform:
    """At a height of 512, frames of 1024x2048 are scaled by 0.5 to 2."""
    size = height, 2 * height
    return T.Compose(
        [
            T.RandomResize(height, 4 * height),
            T.PadToSize(size),  # Masks are padded with their own fill, which is 255 here.
            T.RandomCrop(size, max_class_share=0.75),
            T.RandomHorizontalFlip(),
            T.RandomPhotometricDistort(),
            NORMALIZE,
        ]
    )


def train(model: torch.nn.Module, loader: gpuaug.DataLoader, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for epoch in range(epochs):
        for images, masks in loader:
            scores = model(images)["out"]
            loss = torch.nn.functional.cross_entropy(scores, masks, ignore_index=IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")


@torch.no_grad()
def mean_iou(model: torch.nn.Module, dataset: gpuaug.datasets.Cityscapes, height: int) -> float:
    samples = [(image, gpuaug.Geometry()) for image, _ in dataset]
    views = T.Views(T.Resize(height), T.Compose([T.Resize(height), T.RandomHorizontalFlip(1)]))
    inputs = gpuaug.DataLoader(samples, transform=T.Compose([views, NORMALIZE]))
    targets = gpuaug.DataLoader([mask for _, mask in dataset])  # They keep their full size.
    count, confusion = len(dataset.classes), torch.tensor(0)
    for (images, geometries), (target,) in zip(inputs, targets, strict=True):
        pairs = zip(images, geometries, strict=True)
        scores = sum(geometry.restore(model(view)["out"].softmax(1))[0] for view, geometry in pairs)
        cells = (target * count + scores.argmax(0))[target != IGNORED]
        confusion = confusion + cells.bincount(minlength=count**2).view(count, count)
    hits = confusion.diag()
    return (hits / (confusion.sum(0) + confusion.sum(1) - hits)).nanmean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the folder that holds leftImg8bit and gtFine")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--height", type=int, default=512, help="of a crop")
    arguments = parser.parse_args(argv)
    training, validation = (gpuaug.datasets.Cityscapes(arguments.root, s) for s in ("train", "val"))
    loader = gpuaug.DataLoader(
        training,
        arguments.batch_size,
        shuffle=True,
        transform=recipe(arguments.height),
        cache=gpuaug.Cache(quality=95),
    )
    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=len(training.classes))
    train(model.to(DEVICE), loader, arguments.epochs)
    print(f"mIoU: {mean_iou(model.eval(), validation, 2 * arguments.height):.3f}")


if __name__ == "__main__":
    main()
