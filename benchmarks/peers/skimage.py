"""scikit-image in float32. Pillow reads the files, as it does behind `skimage.io.imread`."""

from __future__ import annotations

import functools
import random

import numpy as np
import PIL.Image
import torch
from skimage import transform, util

from benchmarks import workloads as work
from gpuaug.bench.loaders import Mapped, in_workers, normalized, read_rgb, skimage_photo
from gpuaug.bench.workloads import Case, Epochs, centre_window


def with_skimage(case: Case) -> Epochs:
    load = {"eval": _eval, "streets": _street}.get(case.workload, skimage_photo)
    return in_workers(case, Mapped(case.samples, functools.partial(load, case.size)))


def _eval(size: tuple[int, int], path: str) -> tuple[torch.Tensor]:
    image = util.img_as_float32(np.asarray(read_rgb(path)))
    image = transform.resize(image, work.eval_size(*image.shape[:2]))
    return (normalized(image[centre_window(image.shape, size)]),)


def _street(size: tuple[int, int], path: str, mask: str) -> tuple[torch.Tensor, ...]:
    """Rotation, zoom and crop in one warp."""
    image, labels = np.asarray(read_rgb(path)), np.asarray(PIL.Image.open(mask))
    centre = (np.array(labels.shape[::-1]) - 1) / 2
    corner = [random.randint(0, labels.shape[axis] - size[axis]) for axis in (1, 0)]
    backward = transform.AffineTransform(translation=corner - centre) + transform.AffineTransform(
        scale=1 / random.uniform(*work.STREET_ZOOM),
        rotation=np.radians(random.uniform(-work.STREET_DEGREES, work.STREET_DEGREES)),
        translation=centre,
    )
    image = transform.warp(util.img_as_float32(image), backward, output_shape=size)
    labels = transform.warp(
        labels.astype(np.float32), backward, output_shape=size, order=0, preserve_range=True
    )
    flip = random.choice((1, -1))
    return normalized(image[:, ::flip]), torch.from_numpy(labels[:, ::flip].astype(np.int64))
