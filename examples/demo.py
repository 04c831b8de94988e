"""The main job: JPEG and PNG files in, augmented batches out, and a picture of one of them."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

import gpuaug
from gpuaug import transforms as T

HEIGHT, WIDTH = 384, 768
HOUSE, SKY, ROAD, CAR, IGNORED = 0, 1, 2, 3, 255
PICTURE = Path("out/demo.png")


def street(seed: int) -> tuple[Image.Image, Image.Image]:
    """A generated street, and the class of each of its pixels."""
    rng = np.random.default_rng(seed)
    image, mask = Image.new("RGB", (WIDTH, HEIGHT), "skyblue"), Image.new("L", (WIDTH, HEIGHT), SKY)

    def paint(label: int, left: int, top: int, width: int, height: int, colour: object) -> None:
        for canvas, fill in ((image, colour), (mask, label)):
            ImageDraw.Draw(canvas).rectangle((left, top, left + width, top + height), fill)

    horizon = int(rng.integers(190, 250))
    paint(ROAD, 0, horizon, WIDTH, HEIGHT, "dimgray")
    for left in range(10, WIDTH, 130):
        top = int(rng.integers(30, 140))
        paint(HOUSE, left, top, 100, horizon - top, tuple(rng.integers(110, 200, 3)))
        for floor in range(top + 12, horizon - 20, 30):
            paint(HOUSE, left + 15, floor, 70, 12, "lightyellow")
    for left, top in rng.integers((0, horizon + 25), (WIDTH - 90, HEIGHT - 40), (4, 2)).tolist():
        colour = tuple(rng.integers(0, 256, 3))
        paint(CAR, left, top, 90, 28, colour)
        paint(CAR, left + 20, top - 18, 50, 18, colour)
    return image, mask


class Streets(torch.utils.data.Dataset):
    """`__getitem__` only names files. The loader reads, decodes and augments them."""

    def __init__(self, folder: Path, count: int) -> None:
        self.images = [folder / f"{number}.jpg" for number in range(count)]
        for number, path in enumerate(self.images):
            image, mask = street(number)
            image.save(path, quality=92)
            mask.save(path.with_suffix(".png"))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[str, gpuaug.Image, gpuaug.Mask]:
        path = self.images[index]
        return path.name, gpuaug.Image(path), gpuaug.Mask(path.with_suffix(".png"), fill=IGNORED)


def main() -> None:
    transform = T.Compose(
        [
            T.RandomRotation(10),
            T.RandomZoom((0.5, 2.0)),
            T.RandomCrop((256, 512)),
            T.RandomHorizontalFlip(),
            T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    with tempfile.TemporaryDirectory() as folder:
        dataset = Streets(Path(folder), count=72)
        with gpuaug.DataLoader(dataset, 9, shuffle=True, transform=transform, seed=0) as loader:
            print(loader.explain(), end="\n\n")
            print("Loading three epochs. The first run on a machine also compiles kernels.\n")
            for _ in range(3):
                for names, images, masks in loader:
                    last = names, images, masks  # A training step goes here.
            print(f"images: {images.dtype} {tuple(images.shape)} on {images.device}")
            print(f"masks: {masks.dtype} {tuple(masks.shape)}\n")
            print(loader.stats())
    PICTURE.parent.mkdir(exist_ok=True)
    gpuaug.show(last).save(PICTURE)
    print(f"\nWrote {PICTURE}: the last batch with its masks. Stripes mark ignored pixels.")


if __name__ == "__main__":
    main()
