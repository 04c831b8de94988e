"""Runs samples through the loader, and makes pictures to feed it."""

import numpy as np
import torch

import gpuaug
from gpuaug.samples import nest


def load(samples, transform=None, backend=None, **options):
    """All of `samples` as one batch, on the host."""
    options = {"backend": "cpu", "device": "cpu", "seed": 0, **(backend or {}), **options}
    with gpuaug.DataLoader(samples, len(samples), transform=transform, **options) as loader:
        (batch,) = loader
    copies = {id(tensor): tensor.cpu() for tensor in _tensors_in(batch)}
    return nest.replace(batch, torch.Tensor, lambda tensor: copies[id(tensor)])


def _tensors_in(batch):
    """To copy out here, since the stand-in takes a wait under gpuaug's code for a fault."""
    found = []
    nest.replace(batch, torch.Tensor, found.append)
    return found


def levels(image, transform=None, backend=None, **options):
    """One image's CHW result, in levels from 0 to 255."""
    leaf = image if isinstance(image, gpuaug.Image) else gpuaug.Image(image)
    return load([leaf], transform, backend, **options)[0] * 255


def noise(height, width, channels=3, seed=0):
    """CHW uint8 noise, on which a shift of any fraction of a pixel shows."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (channels, height, width), dtype=torch.uint8, generator=generator)


def waves(height, width):
    """HWC uint8 with no sharp edge, which repeated blur changes little."""
    y, x = np.mgrid[:height, :width]
    planes = [np.sin(x / 11 + c) * np.cos(y / (9 + c) + 2 * c) for c in range(3)]
    return (np.stack(planes, axis=-1) * 100 + 140).astype(np.uint8)


def blocks(height, width, side=16):
    y, x = np.mgrid[:height, :width]
    return ((y // side * 3 + x // side) % 7 * 3 + 1).astype(np.uint8)
