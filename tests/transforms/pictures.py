"""What the tests of colour, policies and translation share."""

import numpy as np
import torch

import gpuaug
from gpuaug.plan.fuse import fuse_images
from gpuaug.samples.tracks import Plan, Resolver

CPU = {"backend": "cpu", "device": "cpu"}


def picture(seed=0, channels=3, size=(40, 52)):
    """CHW uint8, smooth with some grain, with a tint and short of both black and white."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.rand(1, channels, 4, 5, generator=generator)
    smooth = torch.nn.functional.interpolate(coarse, size, mode="bilinear")[0]
    return (smooth * 210 + torch.rand(smooth.shape, generator=generator) * 25 + 10).byte()


def load(samples, transform=None, backend=CPU, **arguments):
    """All `samples` as one batch. Bare tensors count as images."""
    samples = [gpuaug.Image(s) if type(s) is torch.Tensor else s for s in samples]
    arguments = {"seed": 0, **backend, **arguments}
    (batch,) = gpuaug.DataLoader(samples, len(samples), transform=transform, **arguments)
    return batch.cpu() if isinstance(batch, torch.Tensor) else batch


def drawn_ops(transform, count, size=(40, 52)):
    """The operations that `transform` records for a table of `count` samples, with their rows."""
    leaf = gpuaug.Image(np.zeros((*size, 3), np.uint8))
    track = Resolver().track([leaf] * count)
    plan = Plan([track], [b"%d" % row for row in range(count)])
    transform._extend(plan)
    return plan.tracks[0].ops


def pass_counts(ops, count, peak=255):
    """How many passes each row of `drawn_ops` takes. Floats have a `peak` of 0."""
    sizes = np.tile((40, 52), (count, 1))
    return fuse_images(ops, sizes, np.full(count, 3), np.full(count, peak)).counts


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test of two samples, at the level of 0.01%."""
    ours, theirs = np.sort(ours), np.sort(theirs)
    values = np.concatenate([ours, theirs])
    shares = [np.searchsorted(sample, values, "right") / len(sample) for sample in (ours, theirs)]
    assert np.abs(shares[0] - shares[1]).max() < 2.23 * np.sqrt(1 / len(ours) + 1 / len(theirs))
