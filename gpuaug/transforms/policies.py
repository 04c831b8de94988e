"""Policies that pick their own steps. Their geometry fuses, and moves masks, boxes and points."""

from __future__ import annotations

import enum
import math
from numbers import Integral
from typing import ClassVar

from gpuaug.plan import pixel_ops
from gpuaug.plan.draws import Draws
from gpuaug.plan.geometry import Matrix, Size
from gpuaug.plan.ops import PixelOp
from gpuaug.plan.pixel_ops import Adjustment
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments, warps
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Transform
from gpuaug.transforms.learned_policies import LEARNED_POLICIES

_GEOMETRY = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS: dict[str, Adjustment] = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
}
_SIGNED = (*_GEOMETRY, *_BLENDS, "Sharpness")
_CHOICES = ("Identity", *_SIGNED, "Posterize", "Solarize", "AutoContrast", "Equalize")
_PLAIN = {
    "AutoContrast": pixel_ops.Autocontrast(),
    "Equalize": pixel_ops.Equalize(),
    "Invert": pixel_ops.Invert(),
}


class AutoAugmentPolicy(enum.Enum):
    """The data set on which a policy of `AutoAugment` was learned."""

    IMAGENET = "imagenet"
    CIFAR10 = "cifar10"
    SVHN = "svhn"


class _Policy(Transform):
    # What each step does at full strength.
    _shear: ClassVar[float] = 0.3
    _degrees: ClassVar[float] = 30.0
    _blend: ClassVar[float] = 0.9
    _bits_lost: ClassVar[int] = 4

    def __init__(self, interpolation: InterpolationMode | int, fill: FillArgument) -> None:
        self._sampling, self._fill = arguments.sampling(interpolation), arguments.fill(fill)

    def _shift(self, side: int) -> float:
        return 150 / 331 * side

    def _step(self, plan: Plan, draws: Draws, name: str, strength: float) -> None:
        """Record one step, at a `strength` from 0 to 1 and in a random direction."""
        if name in _SIGNED and draws.random() < 0.5:
            strength = -strength
        if name in _GEOMETRY:
            backward = self._backward(name, strength, plan.size)
            warps.warp(plan, backward, plan.size, self._sampling, self._fill, "constant")
        elif name != "Identity":
            plan.ops.append(self._pixel_op(name, strength))

    def _backward(self, name: str, strength: float, size: Size) -> Matrix:
        if name == "Rotate":
            return warps.affine_backward(size, angle=-strength * self._degrees)
        along_x = name.endswith("X")
        if name.startswith("Shear"):
            angle = math.degrees(math.atan(strength * self._shear))
            shear = (angle, 0) if along_x else (0, angle)
            return warps.affine_backward(size, shear=shear, center=(0, 0))
        shift = int(strength * self._shift(size[1] if along_x else size[0]))
        return warps.affine_backward(size, translate=(shift, 0) if along_x else (0, shift))

    def _pixel_op(self, name: str, strength: float) -> PixelOp:
        if name in _BLENDS:
            return pixel_ops.Jitter(((_BLENDS[name], 1 + strength * self._blend),))
        if name == "Sharpness":
            return pixel_ops.Sharpen(1 + strength * self._blend)
        if name == "Posterize":
            return pixel_ops.Posterize(round(8 - strength * self._bits_lost))
        return pixel_ops.Solarize(1 - strength, True) if name == "Solarize" else _PLAIN[name]


def _whole(name: str, value: int, least: int, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or not least <= value <= most:
        allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {allowed}, not {value!r}.")
    return int(value)


class RandAugment(_Policy):
    """Apply `num_ops` random steps, at bin `magnitude` of `num_magnitude_bins` strengths."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationMode | int = BILINEAR,
        fill: FillArgument = None,
    ) -> None:
        super().__init__(interpolation, fill)
        self.num_ops = _whole("num_ops", num_ops, 0)
        self.num_magnitude_bins = _whole("num_magnitude_bins", num_magnitude_bins, 2)
        self.magnitude = _whole("magnitude", magnitude, 0, num_magnitude_bins - 1)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        strength = self.magnitude / (self.num_magnitude_bins - 1)
        for _ in range(self.num_ops):
            self._step(plan, draws, _CHOICES[draws.below(len(_CHOICES))], strength)


class TrivialAugmentWide(_Policy):
    """Apply one random step, at a random one of `num_magnitude_bins` strengths."""

    _shear, _degrees, _blend, _bits_lost = 0.99, 135.0, 0.99, 6

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationMode | int = BILINEAR,
        fill: FillArgument = None,
    ) -> None:
        super().__init__(interpolation, fill)
        self.num_magnitude_bins = _whole("num_magnitude_bins", num_magnitude_bins, 2)

    def _shift(self, side: int) -> float:
        return 32.0

    def _extend(self, plan: Plan, draws: Draws) -> None:
        name, bins = _CHOICES[draws.below(len(_CHOICES))], self.num_magnitude_bins
        self._step(plan, draws, name, draws.below(bins) / (bins - 1))


class AutoAugment(_Policy):
    """Apply one of the 25 pairs of steps in a learned `policy`."""

    def __init__(
        self,
        policy: AutoAugmentPolicy = AutoAugmentPolicy.IMAGENET,
        interpolation: InterpolationMode | int = BILINEAR,
        fill: FillArgument = None,
    ) -> None:
        super().__init__(interpolation, fill)
        self.policy = AutoAugmentPolicy(getattr(policy, "value", policy))

    def _extend(self, plan: Plan, draws: Draws) -> None:
        pairs = LEARNED_POLICIES[self.policy.value]
        for name, chance, level in pairs[draws.below(len(pairs))]:
            if draws.random() < chance:
                self._step(plan, draws, name, level / 9)
