"""`gpuaug.show` and `gpuaug.preview`, and how they bring values back to what a screen shows."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from gpuaug.diagnosis.entries import Classes, Entry, caption_of, samples_of
from gpuaug.diagnosis.watching import unwrapped
from gpuaug.loader import DataLoader
from gpuaug.samples import nest
from gpuaug.samples.columns import Marks
from gpuaug.samples.leaves import Image, Leaf
from gpuaug.samples.tags import latest_looks
from gpuaug.transforms.arguments import positive_int

if TYPE_CHECKING:
    import PIL.Image

_GUESSED = "The range of values is a guess. Pass mean= and std= if the colours look wrong."
Steps = Sequence[tuple[Sequence[float], Sequence[float]]]
"""Each (scale, offset) that was applied to pixels in [0, 1], in order."""

_SLACK = 0.02
_LEAST_CONTRAST = 0.2
_MOST_PROBES = 64
_USUAL: tuple[Steps, ...] = (
    [((2.0,), (-1.0,))],
    [((1.0,), (-0.485, -0.456, -0.406)), ((1 / 0.229, 1 / 0.224, 1 / 0.225), (0.0,))],
    [((255.0,), (0.0,))],
)


def show(
    batch: Any,
    *,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    classes: Classes = None,
    limit: int = 16,
) -> PIL.Image.Image:
    """A picture of a batch's first `limit` samples, with their masks, boxes, points and labels.

    Normalization is undone. Only a batch from another loader needs `mean` and `std`, and without
    them they are guessed. `classes` names the labels, and the ids in the masks' legend. The result
    is a PIL image, so a notebook displays it, and `.save(path)` writes it.
    """
    is_given = mean is not None or std is not None
    steps = _normalization(0 if mean is None else mean, 1 if std is None else std)
    samples = samples_of(batch)[: positive_int("limit", limit)]
    captions = [caption_of(sample, classes) for sample in samples]
    return _picture([samples], captions, steps if is_given else None, classes)


def preview(
    source: Any,
    transform: Any = None,
    *,
    index: Any = 0,
    draws: int = 7,
    seed: int = 0,
    leaves: Marks | None = None,
    classes: Classes = None,
) -> PIL.Image.Image:
    """A picture of one sample as it is, and under several `draws` of the transform.

    `source` is a loader or a dataset, of which sample `index` is taken, or else a sample or the
    path of an image. A loader lends its transform, leaves, backend and device, and is left as it
    was.
    """
    source = unwrapped(source)
    options: dict[str, Any] = {"seed": seed, "leaves": leaves, "device": "cpu"}
    if isinstance(source, DataLoader):
        transform = source.transform if transform is None else transform
        options.update(leaves=leaves or source.leaves, backend=source.backend, device=source.device)
    dataset, index = _indexable(source, index)
    if classes is None and isinstance(getattr(dataset, "classes", None), list | tuple):
        classes = dataset.classes
    groups = [_drawn(dataset, [index] * positive_int("draws", draws), transform, options)]
    captions = [f"draw {number + 1}" for number in range(draws)]
    if transform is not None:
        groups.insert(0, _drawn(dataset, [index], None, options))
        captions.insert(0, "original")
    captions[0] = f"{caption_of(groups[0][0], classes)}  {captions[0]}".lstrip()
    return _picture(groups, captions, None, classes)


def _indexable(source: Any, index: Any) -> tuple[Any, Any]:
    """A dataset, and the index in it of the sample that is meant."""
    source = source.dataset if isinstance(source, data.DataLoader) else source
    if isinstance(source, str | bytes | os.PathLike | np.ndarray | torch.Tensor):
        return [Image(source)], 0
    if isinstance(source, data.IterableDataset):
        if not (found := list(itertools.islice(source, index, index + 1))):
            raise IndexError(f"The dataset ends before sample {index}. Pass a lower index.")
        return found, 0
    if isinstance(source, list):
        is_sample = len(set(map(type, source))) > 1
    else:
        is_nest = nest.entries(source) is not None and not isinstance(source, data.Dataset)
        is_sample = is_nest or isinstance(source, Leaf) or not hasattr(source, "__getitem__")
    return ([source], 0) if is_sample else (source, index)


def _drawn(
    dataset: Any, indices: list[Any], transform: Any, options: dict[str, Any]
) -> list[list[Entry]]:
    # Draws may differ in size, so each is a batch. With its own generator, torch's is left alone.
    with DataLoader[Any](
        dataset, sampler=indices, generator=torch.Generator(), transform=transform, **options
    ) as loader:
        return [samples_of(batch)[0] for batch in loader]


def _picture(
    groups: list[list[list[Entry]]], captions: list[str], given: Steps | None, classes: Classes
) -> PIL.Image.Image:
    """The samples of one group went through the same transform."""
    from gpuaug.diagnosis import drawing

    layouts = [[drawing.panels_of(sample) for sample in group] for group in groups]
    if not all(layout and all(layout) for layout in layouts):
        raise ValueError(
            "Found no image to show. Pass what a loader yields, or a (B, C, H, W) tensor. For a "
            "loader or a dataset, use gpuaug.preview."
        )
    # One zoom for a group lets its sizes be compared. An original is shown as large as its draws.
    sides = [max(max(panel.size) for panel in itertools.chain(*layout)) for layout in layouts]
    shown_side = drawing.shown_side(sides[-1])
    cells, is_guess, legend = [], False, drawing.Legend()
    for group, layout, side in zip(groups, layouts, sides, strict=True):
        scales = {path: _scale_of(column, given) for path, column in _columns(group).items()}
        is_guess |= any(scale.is_guess for scale in scales.values())
        for sample, panels in zip(group, layout, strict=True):
            tiles = []
            for panel in panels:
                pixels = scales[panel.base.path].pixels(panel.base) if panel.base else None
                tiles.append(
                    drawing.paint(panel, pixels, shown_side / side, sample, classes, legend)
                )
            cells.append(tiles)
    page = drawing.sheet(list(zip(cells, captions, strict=True)), _GUESSED if is_guess else "")
    return drawing.with_legend(page, legend, classes) if legend else page


def _columns(samples: list[list[Entry]]) -> dict[nest.Path, list[Entry]]:
    columns: dict[nest.Path, list[Entry]] = {}
    for entry in itertools.chain(*samples):
        if entry.kind in ("image", "depth"):
            columns.setdefault(entry.path, []).append(entry)
    return columns


def _normalization(mean: Sequence[float] | float, std: Sequence[float] | float) -> Steps:
    means, stds = (np.ravel(torch.as_tensor(one).cpu().double().numpy()) for one in (mean, std))
    if not stds.all():
        raise ValueError(f"std must not hold 0, but is {std}.")
    return [((1.0,), (-means).tolist()), ((1 / stds).tolist(), (0.0,))]


class _Scale(NamedTuple):
    """The steps to undo, and whether they are only a guess."""

    steps: Steps
    is_guess: bool = False

    def pixels(self, entry: Entry) -> np.ndarray:
        """HWC uint8 RGB. Of more than three channels the first three show, and of two the first."""
        planes = entry.value.reshape(-1, *entry.value.shape[-2:]).cpu().float().numpy()
        planes = _undone(planes, self.steps)
        planes = planes[:3] if len(planes) > 2 else planes[[0, 0, 0]]
        shown = np.rint(np.nan_to_num(planes).clip(0, 1) * 255).astype(np.uint8)
        return np.ascontiguousarray(shown.transpose(1, 2, 0))


def _scale_of(column: Sequence[Entry], given: Steps | None) -> _Scale:
    """One scale for all, so that a darker draw looks darker."""
    first = column[0]
    if first.kind == "depth":
        return _Scale(_stretch(_probes(column)))
    if first.value.dtype in (torch.uint8, torch.uint16):
        return _Scale([((torch.iinfo(first.value.dtype).max,), (0.0,))])
    channels = len(first.value)
    if given is not None:
        if not _suits(given, channels):
            raise ValueError(f"mean and std must have 1 or {channels} values, as the images do.")
        return _Scale(given)
    if len(first.look) > 2:
        others = [entry.look[2] for entry in column if len(entry.look) > 2]
        steps = [step for step in first.look[2] if all(step in other for other in others)]
        was_unsigned = first.look[3]
        if _suits(steps, channels) and (was_unsigned or _fit(_probes(column), steps) is not None):
            return _Scale(steps)
    return _guess(_probes(column))


def _guess(probes: np.ndarray) -> _Scale:
    """The known normalization that fills [0, 1] best without leaving it, or else a stretch."""
    if _fit(probes, ()) is not None:
        return _Scale(())
    recent = [look[2] for look in list(latest_looks.values()) if look[0] == "image"]
    candidates = [steps for steps in (*recent, *_USUAL) if _suits(steps, len(probes))]
    best = max(candidates, key=lambda steps: _fit(probes, steps) or 0.0)
    if (_fit(probes, best) or 0.0) < _LEAST_CONTRAST:
        best = _stretch(probes)
    return _Scale(best, is_guess=True)


def _probes(column: Sequence[Entry]) -> np.ndarray:
    """A (C, N, 1) grid of the column's pixels, padding left out."""
    grids = []
    for entry in column:
        height, width = entry.extent or entry.value.shape[-2:]
        stride = max(1, max(height, width) // _MOST_PROBES)
        grid = entry.value[..., :height:stride, :width:stride].cpu().float().numpy()
        grids.append(grid.reshape(-1, grid.shape[-2] * grid.shape[-1], 1))
    return np.concatenate([grid for grid in grids if len(grid) == len(grids[0])], axis=1)


def _suits(steps: Steps, channels: int) -> bool:
    return all(len(values) in (1, channels) for step in steps for values in step)


def _undone(planes: np.ndarray, steps: Steps) -> np.ndarray:
    for step in reversed(steps):
        scale, offset = (np.array(values, np.float32).reshape(-1, 1, 1) for values in step)
        planes = (planes - offset) / scale
    return planes


def _range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, (0.5, 99.5)) if finite.size else (0.0, 1.0)
    return float(low), float(high)


def _fit(probes: np.ndarray, steps: Steps) -> float | None:
    """How much of [0, 1] the pixels span once `steps` are undone; None if they leave it."""
    low, high = _range(_undone(probes, steps))
    return high - low if low >= -_SLACK and high <= 1 + _SLACK else None


def _stretch(probes: np.ndarray) -> Steps:
    low, high = _range(probes)
    return [((high - low or 1.0,), (low,))]
