"""Transforms that mix the samples of a finished batch, for the loader's `batch_transform`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuaug._errors import warn_once
from gpuaug.device import MOST_GRID_ROWS, upload
from gpuaug.plan.draws import rng
from gpuaug.plan.ops import Fill, crop
from gpuaug.plan.rows import groups
from gpuaug.samples.nest import Path
from gpuaug.samples.tags import FUSED, ROLE, inherit
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.arguments import FillArgument
from gpuaug.transforms.base import Transform
from gpuaug.transforms.containers import BatchPlan
from gpuaug.transforms.geometry import warps
from gpuaug.transforms.mixing import batches
from gpuaug.transforms.mixing.batches import LabelsGetter, Parts, Tiles
from gpuaug.transforms.mixing.table import BatchTable, dense_leaves, object_leaves

_IS_ABOVE_OR_LEFT = np.array([(1, 1), (1, 0), (0, 1), (0, 0)])

_kernel_failures: list[str] = []


class _Mixer(Transform):
    _on_batches = True
    label_smoothing = 0.0

    def __init__(self, p: float, num_classes: int | None, labels_getter: LabelsGetter) -> None:
        if not (labels_getter in ("default", None) or callable(labels_getter)):
            raise ValueError(
                f"labels_getter must be 'default', a function or None, not {labels_getter!r}."
            )
        if num_classes is not None:
            num_classes = arguments.positive_int("num_classes", num_classes)
        self.p = arguments.probability("p", p)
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
            inherit(mixed := changed.get(path, original), original)
            if not hasattr(mixed, ROLE):
                setattr(mixed, ROLE, ("image",) if path in parts.images else ("map",))
        for path, labels in parts.labels.items():
            soft = _weighted(self._soft(labels, path, parts), sources, shares)
            if smoothing := self.label_smoothing:
                soft = soft * (1 - smoothing) + smoothing / soft.shape[1]
            changed[path] = soft
        return batches.with_entries(batch, changed)

    def _extend(self, plan: Any) -> None:
        assert isinstance(plan, BatchPlan), "as_transform refuses a mixer in transform="
        plan.batches[0] = self(plan.batches[0])

    def _check(self, parts: Parts) -> None:
        """Refuse what it cannot carry along. For those that paste, that is another size."""
        for path, planes in (parts.images | parts.maps).items():
            if list(planes.shape[-2:]) != parts.size:
                size = tuple(parts.size)
                raise parts.refusal(path, f"differs in size from the first images, {size}")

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
        p: float = 1.0,
        label_smoothing: float = 0.0,
    ) -> None:
        if not 0 < alpha < math.inf:
            raise ValueError(f"alpha must be above 0, not {alpha!r}.")
        super().__init__(p, num_classes, labels_getter)
        self.alpha = float(alpha)
        self.label_smoothing = arguments.probability("label_smoothing", label_smoothing)

    def _own_shares(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """1 for the samples that are left as they are."""
        shares = generator.beta(self.alpha, self.alpha, count)
        return shares if self.p == 1 else np.where(generator.random(count) < self.p, shares, 1)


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


def _blended(images: torch.Tensor, shares: np.ndarray) -> torch.Tensor:
    """Each image with a share of the one before. One at a time, they stay in the CPU's cache."""
    result, wide = images.clone(), torch.promote_types(images.dtype, torch.float32)
    for row in shares.nonzero()[0].tolist():
        blend = images[row].to(wide).lerp(images[row - 1].to(wide), float(shares[row]))
        result[row] = blend if images.is_floating_point() else blend.round_()
    return result


def _pairs(own_shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(len(own_shares))
    return np.stack([rows, np.roll(rows, 1)], 1), np.stack([own_shares, 1 - own_shares], 1)


class MixUp(_Pairing):
    """Blend each image and its labels with another's, by its own draw from Beta(alpha, alpha).

    Each sample is blended with probability `p`, and then gains the other's boxes with their fields,
    instance masks and points. Class ids become (B, `num_classes`) probabilities, of which the share
    `label_smoothing` is spread over all classes. `labels_getter` finds them in the batch.
    """

    def _check(self, parts: Parts) -> None:
        for path in parts.maps:
            raise parts.refusal(path, "is a mask or depth map", "CutMix and Mosaic paste those. ")

    def _mix(
        self, parts: Parts, generator: np.random.Generator
    ) -> tuple[dict[Path, Any], np.ndarray, np.ndarray]:
        own = self._own_shares(parts.count, generator)
        everywhere = np.tile([0, 0, *[2**30] * 2], (parts.count, 1))
        changed = _in_triton(parts, everywhere, 1 - own)
        changed = changed or {path: _blended(x, 1 - own) for path, x in parts.images.items()}
        sources, shares = _pairs(own)
        gains = (own < 1) & (parts.count > 1)
        members = [pair[: 1 + gain] for pair, gain in zip(sources.tolist(), gains, strict=True)]
        changed |= {
            path: batches.joined(parts[path], parts[path], members) for path in parts.objects
        }
        return changed, sources, shares


class CutMix(_Pairing):
    """Paste a window of another sample into each image, mask and depth map.

    Each sample draws its own window, whose area follows Beta(alpha, alpha), and its labels are
    weighted by area. The arguments are those of `MixUp`.
    """

    def _check(self, parts: Parts) -> None:
        super()._check(parts)
        for path in parts.objects:
            remedy = "Mosaic and MixUp carry them. "
            raise parts.refusal(path, "holds boxes, points or instances", remedy)

    def _mix(
        self, parts: Parts, generator: np.random.Generator
    ) -> tuple[dict[Path, Any], np.ndarray, np.ndarray]:
        size = np.array(parts.size)
        side = np.sqrt(1 - self._own_shares(parts.count, generator)[:, None])
        centres = generator.integers(size, size=(parts.count, 2))
        reach = (side * size / 2).astype(int)
        starts = np.maximum(centres - reach, 0)
        extents = np.minimum(centres + reach, size) - starts
        rows = np.arange(parts.count)
        tiles = Tiles(rows, np.roll(rows, 1), starts, starts, extents)
        windows = np.hstack([starts[:, ::-1], (starts + extents)[:, ::-1]])
        changed = _in_triton(parts, windows, np.ones(parts.count)) or batches.pasted(parts, tiles)
        return changed, *_pairs(1 - extents.prod(1) / size.prod())


class _Layout(NamedTuple):
    """A tile's source is resized to `scaled`. Its window, of size `shown`, goes to `places`."""

    tiles: Tiles
    scaled: np.ndarray
    shown: np.ndarray
    places: np.ndarray

    def record(self, corners: Any, sizes: Any, fill: Fill, plan: Plan) -> None:
        """Give each tile the part of its mosaic that has `sizes` and begins at `corners`."""
        warps.resize(plan, self.scaled, ("bilinear", "bilinear"))
        plan.add(crop(self.tiles.starts[:, ::-1], self.shown))
        before = self.places - corners
        warps.pad(plan, before[:, ::-1], (sizes - before - self.shown)[:, ::-1], fill)


class Mosaic(_Mixer):
    """With probability `p`, make a sample of four windows: one of its own, and three of others'.

    They meet at a point in the middle half of each side. Each picture is first resized by its own
    factor from `scale`, if that is given; one that is then too small leaves `fill` around it.
    Masks, depth maps, boxes with their fields, instance masks and points come along. Whole-image
    labels are weighted by area, as in `CutMix`. `p` may be changed at any time.
    """

    def __init__(
        self,
        p: float = 1.0,
        *,
        num_classes: int | None = None,
        labels_getter: LabelsGetter = "default",
        scale: float | Sequence[float] | None = None,
        fill: FillArgument = 0,
    ) -> None:
        super().__init__(p, num_classes, labels_getter)
        ends = () if scale is None else arguments.numbers("scale", scale)
        ends = ends * 2 if len(ends) == 1 else ends
        self.scale = arguments.interval("scale", ends, above=0) if ends else None
        self._fill = arguments.fill(fill)

    def _check(self, parts: Parts) -> None:
        super()._check(parts)
        for path, column in parts.points.items():
            if any(points.ndim == 3 and points.shape[-1] == 2 for points in column):
                remedy = "Give each point a visibility as its third value. "
                raise parts.refusal(path, "has no way to hide the points that are cut off", remedy)

    def _mix(
        self, parts: Parts, generator: np.random.Generator
    ) -> tuple[dict[Path, Any], np.ndarray, np.ndarray]:
        drawn = [self._draw(row, parts, generator) for row in range(parts.count)]
        *fields, scaled, shown, places = map(np.concatenate, zip(*drawn, strict=True))
        layout = _Layout(tiles := Tiles(*fields), scaled, shown, places)
        slots = tiles.targets, np.arange(len(shown)) - tiles.targets.searchsorted(tiles.targets)
        sources, areas = np.zeros((parts.count, 4), np.int64), np.zeros((parts.count, 4))
        sources[slots], areas[slots] = tiles.sources, shown.prod(1)
        shares = areas / areas.sum(1, keepdims=True)
        if len(shown) == parts.count:
            return {}, sources, shares
        pictures = None
        if self.scale:
            quarters = partial(layout.record, tiles.corners, tiles.sizes, self._fill)
            pictures = BatchTable(parts, dense_leaves(parts), tiles.sources, quarters).rows
        return batches.pasted(parts, tiles, pictures) | _objects(parts, layout), sources, shares

    def _draw(self, row: int, parts: Parts, generator: np.random.Generator) -> tuple[Any, ...]:
        """One sample's part of each of a layout's fields."""
        whole = np.array([parts.size])
        if generator.random() >= self.p:
            return [row], [row], 0 * whole, 0 * whole, whole, whole, whole, 0 * whole
        others = (row + 1 + generator.permutation(parts.count - 1)) % parts.count
        sources = generator.permutation(np.resize([row, *others[:3]], 4))
        centre = np.array([round(side * generator.uniform(0.25, 0.75)) for side in parts.size])
        sizes = np.where(_IS_ABOVE_OR_LEFT, centre, whole - centre)
        factors = generator.uniform(*self.scale, (4, 1)) if self.scale else np.ones((4, 1))
        scaled = np.rint(whole * factors).astype(int).clip(1)
        shown = np.minimum(scaled, sizes)
        starts = generator.integers(scaled - shown + 1)
        corners, places = centre - sizes * _IS_ABOVE_OR_LEFT, centre - shown * _IS_ABOVE_OR_LEFT
        return [row] * 4, sources, starts, corners, sizes, scaled, shown, places


def _objects(parts: Parts, layout: _Layout) -> dict[Path, Any]:
    """Each mosaic's boxes with their fields, instance masks and points."""
    if not (leaves := object_leaves(parts)):
        return {}
    for leaf in (leaf for column in leaves.values() for leaf in column):
        leaf._canvas, leaf._clip = parts.size, True  # Beyond its window lies another picture.
    # Points that have no visibility get one for the while, and are left out if they lose it.
    bare = [p for p, sets in parts.points.items() if all(x.shape[-1] == 2 for x in sets)]
    for leaf in (leaf for path in bare for leaf in leaves[path]):
        leaf._points = np.insert(leaf._points, 2, 1, axis=1)
    whole = partial(layout.record, 0, parts.size, Fill())
    table = BatchTable(parts, leaves, layout.tiles.sources, whole)
    pieces = {path: table.rows(path) for path in table.columns}
    pieces |= {path: [x[x[:, 2] > 0, :2] for x in pieces[path]] for path in bare}
    members = list(groups(layout.tiles.targets.tolist()).values())
    return {path: batches.joined(own, parts[path], members) for path, own in pieces.items()}
