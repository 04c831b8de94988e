"""Normalization and changes of type. All of them fold into a neighbouring pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuaug.plan.ops import TO_UNIT_FLOAT, Cast, Colour, Doubt, Op, Present
from gpuaug.samples.arrays.forms import form_of
from gpuaug.samples.sources import in_rgb
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.base import Transform

_AS_TENSOR = Present("tensor")
# No mean or deviation of values in [0, 1] comes near this.
_LEAST_IN_LEVELS = 8
_IN_LEVELS = Doubt(
    "u",
    "Normalize's mean or std looks like levels from 0 to 255, but unsigned pixels are scaled to "
    "[0, 1] first. Put ToDtype(torch.float32) before it to keep the levels, or "
    "ToDtype(torch.float32, scale=True) to scale them.",
)
_UNSCALED = Doubt(
    "i",
    "scale=True leaves signed integers as they are, where torchvision divides them by their "
    "type's largest value. To do that, use Normalize([0], [32767]) for int16 in its place. To "
    "keep the values, use ToDtype(torch.float32).",
)


class Normalize(Transform):
    """`(image - mean) / std` per channel. Pixels that are still unsigned go to [0, 1] first."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> None:
        self.mean, self.std = arguments.numbers("mean", mean), arguments.numbers("std", std)
        counts = {len(self.mean), len(self.std)}
        if 0 in self.std or len(counts - {1}) > 1:
            raise ValueError(f"mean {mean} and std {std} must be equally long, with no std of 0.")
        means, stds = (values * (max(counts) // len(values)) for values in (self.mean, self.std))
        offsets = tuple(-m / s for m, s in zip(means, stds, strict=True))
        doubts = [_IN_LEVELS] * (max(*means, *stds) > _LEAST_IN_LEVELS)
        self._ops: list[Op] = [*doubts, TO_UNIT_FLOAT, Colour(tuple(1 / s for s in stds), offsets)]
        self._is_for_rgb = len(means) == 3

    def _extend(self, plan: Plan) -> None:
        for track in plan.tracks if self._is_for_rgb else ():
            modes = [getattr(leaf, "_pil_mode", None) for leaf in track.leaves]
            if set(modes) - {None, "RGB"} and form_of(track).channels != 3:
                pairs = zip(track.sources, modes, strict=True)
                track.sources[:] = [in_rgb(each, mode) if mode else each for each, mode in pairs]
        plan.add(*self._ops)


class ToDtype(Transform):
    """Treat images as `dtype` from here on, and with `scale` map their range to that type's.

    The batch's own type is the loader's `dtype`, and a mask's is the `dtype` of its `Mask`.
    """

    def __init__(self, dtype: torch.dtype | Mapping[Any, Any], scale: bool = False) -> None:
        self.dtype, self.scale = dtype, scale
        wanted: Any = dtype
        if isinstance(dtype, Mapping):
            named = {getattr(key, "__name__", key): entry for key, entry in dtype.items()}
            wanted = named.get("Image", named.get("Tensor", named.get("others")))
        self._ops: tuple[Op, ...]
        if wanted is None:
            self._ops = ()
        elif isinstance(wanted, torch.dtype) and wanted.is_floating_point:
            self._ops = (Cast(None, scale),)
        elif wanted in (torch.uint8, torch.uint16):
            self._ops = (Cast(torch.iinfo(wanted).max, scale),)
        else:
            raise ValueError(f"Images can become a float type, uint8 or uint16, not {wanted!r}.")

    def _extend(self, plan: Plan) -> None:
        plan.add(*[_UNSCALED] * bool(self.scale and self._ops), *self._ops)


class ConvertImageDtype(ToDtype):
    """`ToDtype(dtype, scale=True)`."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype, scale=True)


class ToTensor(ToDtype):
    """Scale unsigned pixels to floats in [0, 1]."""

    def __init__(self) -> None:
        super().__init__(torch.float32, scale=True)

    def _extend(self, plan: Plan) -> None:
        plan.add(*self._ops, _AS_TENSOR)  # torchvision's too leaves signed integers as they are.


class _ChangeOfWrapper(Transform):
    def _extend(self, plan: Plan) -> None:
        plan.add(_AS_TENSOR)


class ToImage(_ChangeOfWrapper):
    """Accepted so that a pasted pipeline runs: every leaf ends as a tensor anyway."""


class PILToTensor(_ChangeOfWrapper):
    """Accepted so that a pasted pipeline runs: every leaf ends as a tensor anyway."""


class ToPureTensor(_ChangeOfWrapper):
    """Accepted so that a pasted pipeline runs: batches hold plain tensors anyway."""
