"""YOLO's augmentation, on a dataset in YOLO's layout: `python examples/yolo.py ROOT`."""

from __future__ import annotations

import sys
from pathlib import Path

import gpuaug
from gpuaug import transforms as T

GREY = 114


def main(root: str, size: int = 640, epochs: int = 3, plain_epochs: int = 1) -> None:
    dataset = gpuaug.datasets.Yolo(root, min_visibility=0.1)
    mosaic, mixup = T.Mosaic(scale=(0.5, 1.5), fill=GREY), T.MixUp(alpha=32, p=0.15)
    steps = [
        mosaic,
        T.RandomAffine(5, translate=(0.1, 0.1), scale=(0.9, 1.3), fill=GREY),
        T.RandomHorizontalFlip(),
        T.ColorJitter(brightness=0.4, saturation=0.7, hue=0.015),
        T.SanitizeBoundingBoxes(min_size=2),
        mixup,
    ]
    letterbox = T.Letterbox(size, fill=GREY)
    loader = gpuaug.DataLoader(
        dataset, 16, shuffle=True, transform=letterbox, batch_transform=T.Compose(steps), seed=0
    )
    Path("out").mkdir(exist_ok=True)
    for epoch in range(epochs):
        if epoch == epochs - plain_epochs:  # End on pictures like those that the model will meet.
            mosaic.p = mixup.p = 0
        boxes = 0
        for batch in loader:
            _images, targets = batch  # Your training step goes here.
            boxes += sum(map(len, targets["boxes"]))
        gpuaug.show(batch, classes=dataset.classes).save(f"out/yolo-{epoch}.png")
        print(f"epoch {epoch}: {boxes} boxes; its last batch is out/yolo-{epoch}.png")


if __name__ == "__main__":
    main(sys.argv[1])
