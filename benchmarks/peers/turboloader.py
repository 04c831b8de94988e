"""TurboLoader's fused C++ pass, from a tar of the files or from its store of decoded pixels.

It is set up as its README advises, with `train_aug=True`. It does not antialias, which is its
default and its fastest. Its pool of threads takes every core by itself.
"""

from __future__ import annotations

import itertools
import math
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import PIL.Image
import torch
import turboloader

from gpuaug.bench.workloads import Case, Epochs


def with_turboloader(case: Case, decoded: bool = False) -> Epochs:
    # It maps the file, which so outlasts its name.
    with tempfile.TemporaryDirectory() as folder:
        loader = turboloader.DataLoader(
            _pack(case, Path(folder), decoded),
            batch_size=case.batch_size,
            image_size=case.size,
            output_format="pytorch",
            transform=turboloader.ImageNetNormalize(),
            shuffle=True,
            drop_last=True,
            train_aug=True,
        )
    numbers = itertools.count()

    def epoch(batches: int) -> Iterator[tuple[torch.Tensor]]:
        # Whole passes, since it prepares a pass at its start and would lose that by a break.
        for _ in range(math.ceil(batches / len(loader))):
            loader.set_epoch(next(numbers))
            yield from ((torch.as_tensor(images),) for images, _ in loader)

    return epoch


def _pack(case: Case, folder: Path, decoded: bool) -> str:
    archive, store = str(folder / "images.tar"), str(folder / "images.tbl")
    count = math.ceil(len(case.samples) / case.batch_size) * case.batch_size
    with tarfile.open(archive, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, (path,) in zip(range(count), itertools.cycle(case.samples)):
            tar.add(path, f"{number}.jpg")
    if not decoded:
        return archive
    with PIL.Image.open(case.samples[0][0]) as first:
        turboloader.preprocess_to_tbl(archive, store, image_size=(first.height, first.width))
    return store
