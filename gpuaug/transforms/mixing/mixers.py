"""Transforms that mix the samples of a finished batch, for the loader's `batch_transform`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from gpuaug._errors import warn_once
from gpuaug.device import MOST_GRID_ROWS, upload
from gpuaug.plan.draws import rng
from gpuaug.samples.nest import Path
from gpuaug.samples.tags import FUSED, ROLE, inherit
from gpuaug.transforms import arguments
from gpuaug.transforms.base import Transform
from gpuaug.transforms.containers import BatchPlan
from gpuaug.transforms.mixing import batches
from gpuaug.transforms.mixing.batches import LabelsGetter, Parts, Tile

_kernel_failures: list[str] = []


class _Mixer(Transform):
    _on_batches = True

    def __init__(self, num_classes: int | None, labels_getter: LabelsGetter) -> None:
        if not (labels_getter in ("default", None) or callable(labels_getter)):
            raise ValueError(
                f"labels_getter must be 'default', a function or None, not {labels_getter!r}."
            )
        if num_classes is not None:
            num_classes = arguments.positive_int("num_classes", num_classes)
        self.num_classes, self.labels_getter = num_classes, labels_getter

    def __call__(self, *inputs: Any) -> Any:
        """The batch, mixed. It may also be given entry by entry, as in `(images, labels)`."""
        batch = inputs[0] if len(inputs) == 1 else inputs
        parts = Parts(batch, self.labels_getter, type(self).__name__)
        if self.num_classes and not (parts.labels or parts.boxes or parts.maps):
            raise ValueError(
                f"{parts.owner} has num_classes, but found no labels. Pass a labels_getter, such "
                "as lambda batch: batch[2]."
            )
        self._check(parts)
        parts.refuse_rest(labels_were_guessed=self.labels_getter == "default")
        changed, sources, shares = self._mix(parts, rng())
        for path, original in (parts.images | parts.maps).items():
            inherit(changed[path], original)
            setattr(changed[path], ROLE, ("image",) if path in parts.images else ("map",))
        for path, labels in parts.labels.items():
            changed[path] = _weighted(self._soft(labels, path, parts), sources, shares)
        return batches.with_entries(batch, changed)

    def _extend(self, plan: Any) -> None:
        assert isinstance(plan, BatchPlan), "as_transform refuses a mixer in transform="
        plan.batches[0] = self(plan.batches[0])

    def _check(self, parts: Parts) -> None:
        for path in (*parts.boxes, *parts.points, *parts.masks):
            raise parts.refusal(path, "holds boxes, points or instances", "Mosaic carries them. ")

    def _mix(
        self, parts: Parts, generator: np.random.Generator
    ) -> tuple[dict[Path, Any], np.ndarray, np.ndarray]:
        """The new entries but for the labels; and each output's (B, K) sources and their shares."""
        raise NotImplementedError

    def _soft(self, labels: torch.Tensor, path: Path, parts: Parts) -> torch.Tensor:
        classes = self.num_classes
        problem = None
        if len(labels) != parts.count:
            problem = f"has {len(labels)} rows for {parts.count} images. Check labels_getter"
        elif labels.ndim == 2:
            if classes in (None, labels.shape[1]):
                return labels if labels.is_floating_point() else labels.float()
            problem = f"has {labels.shape[1]} columns, but num_classes is {classes}. Leave it out"
        elif classes is None or labels.is_floating_point():
            problem = "needs num_classes and whole numbers. Give other targets the shape (B, N)"
        elif labels.is_cpu and not 0 <= (least := labels.min()) <= labels.max() < classes:
            problem = f"runs from {least} to {labels.max()}. Check num_classes, now {classes}"
        if problem:
            raise ValueError(f"{parts.owner}: {batches.describe(path)} {problem}.")
        assert classes is not None
        soft = torch.zeros(parts.count, classes, device=labels.device)
        return soft.scatter_(1, labels.long().unsqueeze(1), 1.0)


def _weighted(labels: torch.Tensor, sources: np.ndarray, shares: np.ndarray) -> torch.Tensor:
    rows = labels[upload(sources, np.int64, labels.device)]
    weights = upload(shares[..., None], np.float32, labels.device)
    return (rows * weights).sum(1).to(labels.dtype)


class _Pairing(_Mixer):
    """Mixes each sample with the one before it in the batch, as torchvision does."""

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        labels_getter: LabelsGetter = "default",
    ) -> None:
        if not 0 < alpha < math.inf:
            raise ValueError(f"alpha must be above 0, not {alpha!r}.")
        super().__init__(num_classes, labels_getter)
        self.alpha = float(alpha)


def _in_triton(parts: Parts, windows: np.ndarray, shares: np.ndarray) -> dict[Path, Any]:
    """The mixed images and maps, or nothing if torch is to do it."""
    dense = parts.images | parts.maps
    fits = all(
        each.is_cuda and not each.requires_grad and list(each.shape[-2:]) == parts.size
        for each in dense.values()
    )
    is_fused = all(hasattr(images, FUSED) for images in parts.images.values())
    if not (fits and is_fused and parts.count <= MOST_GRID_ROWS) or _kernel_failures:
        return {}
    from gpuaug.transforms.mixing.kernel import with_previous

    try:
        return {path: with_previous(planes, windows, shares) for path, planes in dense.items()}
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It is compiled at its first use, by tools that may fail.
        _kernel_failures.append(repr(error))
        warn_once(f"The mixers' Triton kernel failed, so torch does its work: {error!r}")
        return {}


def _pairs(own_shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(len(own_shares))
    return np.stack([rows, np.roll(rows, 1)], 1), np.stack([own_shares, 1 - own_shares], 1)


class MixUp(_Pairing):
    """Blend each image and its labels with another's, by its own draw from Beta(alpha, alpha).

    Class ids become (B, `num_classes`) probabilities. `labels_getter` finds them in the batch.
    """

    def _check(self, parts: Parts) -> None:
        super()._check(parts)
        for path in parts.maps:
            raise parts.refusal(path, "is a mask or depth map", "CutMix and Mosaic paste those. ")

    def _mix(
        self, parts: Parts, generator: np.random.Generator
    ) -> tuple[dict[Path, Any], np.ndarray, np.ndarray]:
        own = generator.beta(self.alpha, self.alpha, parts.count)
        everywhere = np.tile([0, 0, *[2**30] * 2], (parts.count, 1))
        changed = _in_triton(parts, everywhere, 1 - own)
        for path, images in () if changed else parts.images.items():
            other = upload(1 - own, np.float32, images.device).view(-1, 1, 1, 1)
            values = images.float() if images.dtype.itemsize < 4 else images
            blend = torch.lerp(values, values.roll(1, 0), other.to(values.dtype))
            changed[path] = (blend if images.is_floating_point() else blend.round_()).to(images)
        return changed, *_pairs(own)


class CutMix(_Pairing):
    """Paste a window of another sample into each image, mask and depth map.

    Each sample draws its own window, whose area follows Beta(alpha, alpha), and its labels are
    weighted by area. Class ids become (B, `num_classes`) probabilities.
    """

    def _mix(
        self, parts: Parts, generator: np.random.Generator
    ) -> tuple[dict[Path, Any], np.ndarray, np.ndarray]:
        size = np.array(parts.size)
        side = np.sqrt(1 - generator.beta(self.alpha, self.alpha, (parts.count, 1)))
        centres = generator.integers(size, size=(parts.count, 2))
        reach = (side * size / 2).astype(int)
        starts = np.maximum(centres - reach, 0)
        extents = np.minimum(centres + reach, size) - starts
        layout = [
            [Tile((row - 1) % parts.count, tuple(start), tuple(start), tuple(extent))]
            for row, (start, extent) in enumerate(
                zip(starts.tolist(), extents.tolist(), strict=True)
            )
        ]
        windows = np.hstack([starts[:, ::-1], (starts + extents)[:, ::-1]])
        changed = _in_triton(parts, windows, np.ones(parts.count)) or batches.pasted(parts, layout)
        return changed, *_pairs(1 - extents.prod(1) / size.prod())


class Mosaic(_Mixer):
    """With probability `p`, make a sample of four windows: one of its own, and three of others'.

    They meet at a point in the middle half of each side, and keep their scale. Masks, depth maps,
    boxes with their fields, instance masks and points come along. Whole-image labels are weighted
    by area, as in `CutMix`.
    """

    def __init__(
        self,
        p: float = 1.0,
        *,
        num_classes: int | None = None,
        labels_getter: LabelsGetter = "default",
    ) -> None:
        super().__init__(num_classes, labels_getter)
        self.p = arguments.probability("p", p)

    def _check(self, parts: Parts) -> None:
        for path, column in parts.points.items():
            if any(points.ndim == 3 and points.shape[-1] == 2 for points in column):
                remedy = "Give each point a visibility as its third value. "
                raise parts.refusal(path, "has no way to hide the points that are cut off", remedy)

    def _mix(
        self, parts: Parts, generator: np.random.Generator
    ) -> tuple[dict[Path, Any], np.ndarray, np.ndarray]:
        layout = [self._tiles(row, parts, generator) for row in range(parts.count)]
        sources, shares = np.zeros((parts.count, 4), np.int64), np.zeros((parts.count, 4))
        for row, four in enumerate(layout):
            for at, tile in enumerate(four):
                sources[row, at] = tile.source
                shares[row, at] = math.prod(tile.size) / math.prod(parts.size)
        return batches.pasted(parts, layout) | batches.carried(parts, layout), sources, shares

    def _tiles(self, row: int, parts: Parts, generator: np.random.Generator) -> list[Tile]:
        height, width = parts.size
        if generator.random() >= self.p:
            return [Tile(row, (0, 0), (0, 0), (height, width))]
        others = (row + 1 + generator.permutation(parts.count - 1)) % parts.count
        sources = generator.permutation(np.resize([row, *others[:3]], 4)).tolist()
        y, x = (round(side * generator.uniform(0.25, 0.75)) for side in parts.size)
        corners = (0, 0), (0, x), (y, 0), (y, x)
        sizes = (y, x), (y, width - x), (height - y, x), (height - y, width - x)
        starts = generator.integers(np.subtract(parts.size, sizes) + 1).tolist()
        return list(map(Tile, sources, map(tuple, starts), corners, sizes))
