"""A `collate_fn` for images of unequal size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from gpuaug.samples import nest
from gpuaug.samples.tags import KIND, inherit


def pad_collate(fill: float | Sequence[float] = 0, multiple: int = 1) -> _PadCollate:
    """A `collate_fn` that pads to the batch's largest height and width, on the device.

    The loader then yields `(batch, sizes)`, where `sizes` is the (B, 2) int64 true height and
    width of each sample's first image. Padding goes below and to the right, up to a `multiple`
    of pixels, so boxes and points in pixels stay right. Images get `fill`, in the batch's own
    units; masks and depth maps get their own fill.
    """
    if not isinstance(multiple, int) or multiple < 1:
        raise ValueError(f"multiple must be a positive whole number, not {multiple!r}.")
    return _PadCollate(tuple(fill) if isinstance(fill, Sequence) else (fill,), multiple)


@dataclass(frozen=True)
class _PadCollate:
    fill: tuple[float, ...]
    multiple: int

    def __call__(self, samples: Sequence[Any]) -> tuple[Any, torch.Tensor]:
        sizes: dict[str, list[Any]] = {}
        batch = self._column(list(samples), sizes)
        if not sizes:
            raise ValueError("pad_collate found no image. Return gpuaug.Image from __getitem__.")
        return batch, torch.tensor(sizes.get("image") or next(iter(sizes.values())), device="cpu")

    def _column(self, values: list[Any], sizes: dict[str, list[Any]]) -> Any:
        first = values[0]
        kind, fill = getattr(first, KIND, (None, 0))
        if kind in ("image", "map", "masks"):
            sizes.setdefault(kind, [tuple(value.shape[-2:]) for value in values])
            return self._padded(values, kind, self.fill if kind == "image" else (fill,))
        if kind == "listed":
            return values
        found = nest.entries(first)
        if found is None:
            stacked = default_collate(values)
            return inherit(stacked, first) if kind else stacked
        keys = found[0]
        columns = [self._column([_entry(value, key) for value in values], sizes) for key in keys]
        return columns if type(first) is tuple else nest.rebuild(first, keys, columns)

    def _padded(self, values: list[torch.Tensor], kind: str, fill: tuple[float, ...]) -> Any:
        size = [
            -(-max(value.shape[axis] for value in values) // self.multiple) * self.multiple
            for axis in (-2, -1)
        ]
        first = values[0]
        if kind == "masks":
            padded: Any = [value.new_zeros((len(value), *size)) for value in values]
        else:
            channels = {value.shape[:-2] for value in values}
            if len(channels) > 1 or len(fill) not in (1, len(first)):
                raise ValueError(
                    f"pad_collate has {len(fill)} fill value(s) for images with the channels "
                    f"{sorted(map(list, channels))}. Give all images one mode, and one fill or "
                    "one for each channel."
                )
            padded = first.new_empty((len(values), *first.shape[:-2], *size))
            if first.ndim == 3 and first.stride(0) == 1 < len(first):
                padded = torch.empty_like(padded, memory_format=torch.channels_last)
            for channel, level in enumerate(fill):
                (padded[:, channel] if len(fill) > 1 else padded).fill_(level)
        for target, value in zip(padded, values, strict=True):
            target[..., : value.shape[-2], : value.shape[-1]] = value
        return list(map(inherit, padded, values)) if kind == "masks" else inherit(padded, first)


def _entry(node: Any, key: Any) -> Any:
    return getattr(node, key) if hasattr(type(node), "__dataclass_fields__") else node[key]
