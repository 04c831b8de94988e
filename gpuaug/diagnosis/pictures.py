"""`gpuaug.show` and `gpuaug.preview`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils import data

from gpuaug.diagnosis.entries import Entry, samples_of
from gpuaug.diagnosis.panels import Classes, caption_of, panels_of
from gpuaug.diagnosis.values import Steps, normalization, reading_of
from gpuaug.diagnosis.watching import unwrapped
from gpuaug.loader import DataLoader
from gpuaug.samples import nest
from gpuaug.samples.columns import Marks
from gpuaug.samples.leaves import Image, Leaf
from gpuaug.transforms.arguments import positive_int

if TYPE_CHECKING:
    import PIL.Image

_GUESSED = "The range of values is a guess. Pass mean= and std= if the colours look wrong."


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
    them they are guessed. `classes` gives the names of labels. The result is a PIL image, so a
    notebook displays it, and `.save(path)` writes it.
    """
    is_given = mean is not None or std is not None
    steps = normalization(0 if mean is None else mean, 1 if std is None else std)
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

    layouts = [[panels_of(sample) for sample in group] for group in groups]
    if not all(layout and all(layout) for layout in layouts):
        raise ValueError(
            "Found no image to show. Pass what a loader yields, or a (B, C, H, W) tensor. For a "
            "loader or a dataset, use gpuaug.preview."
        )
    # One zoom for a group lets its sizes be compared. An original is shown as large as its draws.
    sides = [max(max(panel.size) for panel in itertools.chain(*layout)) for layout in layouts]
    shown_side = drawing.shown_side(sides[-1])
    cells, is_guess = [], False
    for group, layout, side in zip(groups, layouts, sides, strict=True):
        readings = {path: reading_of(column, given) for path, column in _columns(group).items()}
        is_guess |= any(reading.is_guess for reading in readings.values())
        for sample, panels in zip(group, layout, strict=True):
            tiles = []
            for panel in panels:
                pixels = readings[panel.base.path].pixels(panel.base) if panel.base else None
                tiles.append(drawing.paint(panel, pixels, shown_side / side, sample, classes))
            cells.append(tiles)
    return drawing.sheet(list(zip(cells, captions, strict=True)), _GUESSED if is_guess else "")


def _columns(samples: list[list[Entry]]) -> dict[nest.Path, list[Entry]]:
    columns: dict[nest.Path, list[Entry]] = {}
    for entry in itertools.chain(*samples):
        if entry.kind in ("image", "depth"):
            columns.setdefault(entry.path, []).append(entry)
    return columns
