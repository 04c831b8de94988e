"""Policies that pick their own steps. Their geometry fuses, and moves masks, boxes and points."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy import ndarray

from gpuaug.plan.geometry import pairs
from gpuaug.plan.ops import Fill, PixelOp
from gpuaug.plan.steps.channels import BRIGHTNESS, CONTRAST, SATURATION, Jitter
from gpuaug.plan.steps.filters import Sharpen
from gpuaug.plan.steps.mixture import Accumulate
from gpuaug.plan.steps.tones import Autocontrast, Equalize, Invert, Posterize, Solarize
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry import warps
from gpuaug.transforms.learned_policies import LEARNED_POLICIES

# `RandAugment` and `TrivialAugmentWide` choose from all but the last.
STEPS = (
    "Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color",
    "Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize", "Invert",
)  # fmt: skip
_SHEAR_Y, _ROTATE, _FIRST_BLEND, _SHARPNESS, _POSTERIZE, _SOLARIZE = map(
    STEPS.index, ("ShearY", "Rotate", "Brightness", "Sharpness", "Posterize", "Solarize")
)
_BLENDS = np.array([BRIGHTNESS, SATURATION, CONTRAST])
_PLAIN = {"AutoContrast": Autocontrast(), "Equalize": Equalize(), "Invert": Invert()}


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
    _most_bits: ClassVar[int] = 8

    def __init__(self, interpolation: InterpolationMode | int, fill: FillArgument) -> None:
        self._sampling, self._fill = arguments.warp_sampling(interpolation), arguments.fill(fill)

    def _shifts(self, sizes: ndarray) -> ndarray:
        return 150 / 331 * sizes[:, ::-1]

    def _step(self, plan: Plan, steps: ndarray, strengths: ndarray) -> None:
        """Record one of `STEPS` for each row, at a strength from 0 to 1, in a random direction."""
        is_signed = (steps > 0) & (steps <= _SHARPNESS)
        strengths[is_signed] *= np.where(plan.where(is_signed).random() < 0.5, -1, 1)
        across, down = np.trunc(strengths * self._shifts(plan.sizes).T)
        by_step = [
            strengths, *[strengths * self._shear] * 2, across, down, strengths * self._degrees,
            *[1 + strengths * self._blend] * 4,
            np.rint(self._most_bits - strengths * self._bits_lost), 1 - strengths,
        ]  # fmt: skip
        amounts = np.choose(steps, by_step, mode="clip")
        record_steps(plan, steps, amounts, self._sampling, self._fill)


def record_steps(
    plan: Plan, steps: ndarray, amounts: ndarray, sampling: warps.Sampling, fill: Fill
) -> None:
    """Record one of `STEPS` for each row.

    Its amount is a slope, pixels, degrees, a factor, the bits to keep or a share of white.
    """
    if moving := plan.where(moves := (steps > 0) & (steps <= _ROTATE)):
        backward = _backward(steps[moves], amounts[moves], moving.sizes)
        warps.warp(moving, backward, moving.sizes, sampling, fill, "constant")
    # The three blends are one operation.
    kinds = np.where((steps >= _FIRST_BLEND) & (steps < _SHARPNESS), _FIRST_BLEND, steps)
    for kind in sorted(set(kinds[steps >= _FIRST_BLEND].tolist())):
        takes = kinds == kind
        plan.where(takes).add(_pixel_op(kind, steps[takes], amounts[takes]))


def _backward(steps: ndarray, amounts: ndarray, sizes: ndarray) -> ndarray:
    shear_x, shear_y, across, down, turn = amounts * (steps == np.arange(1, 6)[:, None])
    along_x, along_y = np.degrees(np.arctan((shear_x, shear_y)))
    centres = sizes[:, ::-1] / 2 * (steps > _SHEAR_Y)[:, None]
    return warps.affine_backward(
        sizes, angle=-turn, translate=pairs(across, down), shear=(along_x, along_y), center=centres
    )


def _pixel_op(kind: int, steps: ndarray, amounts: ndarray) -> PixelOp:
    if kind == _FIRST_BLEND:
        return Jitter(_BLENDS[steps - _FIRST_BLEND, None], amounts[:, None])
    if kind == _SHARPNESS:
        return Sharpen(amounts)
    if kind == _POSTERIZE:
        return Posterize(amounts.astype(int))
    return Solarize(amounts, True) if kind == _SOLARIZE else _PLAIN[STEPS[kind]]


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
        self.num_ops = arguments.whole("num_ops", num_ops, 0)
        self.num_magnitude_bins = arguments.whole("num_magnitude_bins", num_magnitude_bins, 2)
        self.magnitude = arguments.whole("magnitude", magnitude, 0, num_magnitude_bins - 1)

    def _extend(self, plan: Plan) -> None:
        strength = self.magnitude / (self.num_magnitude_bins - 1)
        for _ in range(self.num_ops):
            self._step(plan, plan.below(len(STEPS) - 1), np.full(len(plan), strength))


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
        self.num_magnitude_bins = arguments.whole("num_magnitude_bins", num_magnitude_bins, 2)

    def _shifts(self, sizes: ndarray) -> ndarray:
        return np.full(sizes.shape, 32.0)

    def _extend(self, plan: Plan) -> None:
        steps, bins = plan.below(len(STEPS) - 1), self.num_magnitude_bins
        self._step(plan, steps, plan.below(bins) / (bins - 1))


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

    def _extend(self, plan: Plan) -> None:
        learned = LEARNED_POLICIES[self.policy.value]
        drawn = [learned[number] for number in plan.below(len(learned))]
        for stage in zip(*drawn, strict=True):
            names, chances, levels = map(np.array, zip(*stage, strict=True))
            takes = plan.random() < chances
            steps = np.array([STEPS.index(name) for name in names])
            self._step(plan.where(takes), steps[takes], levels[takes] / 9)


def mix_chains(plan: Plan, weights: ndarray, record_chain: Callable[[Plan], None]) -> None:
    """Make each image a sum, by (N, 1 + K) `weights`, of itself and K chains of steps.

    No one geometry fits the result, so all other leaves stay where they are.
    """
    images = plan.where(np.arange(len(plan)))
    images.tracks = [track for track in plan.tracks if track.leaf._kind == "image"]
    for branch, shares in enumerate(weights.T if images.tracks else ()):
        if branch:
            record_chain(images)
        images.add(Accumulate(shares, is_last=branch == weights.shape[1] - 1))


class AugMix(_Policy):
    """Blend the image with `mixture_width` chains of `chain_depth` random steps, or of 1 to 3.

    `severity` is from 1 to 10, and `alpha` shapes the weights. Without `all_ops`, brightness,
    colour, contrast and sharpness are left out. Masks, boxes and points stay as they are.
    """

    _most_bits = 4

    def __init__(
        self,
        severity: int = 3,
        mixture_width: int = 3,
        chain_depth: int = -1,
        alpha: float = 1.0,
        all_ops: bool = True,
        interpolation: InterpolationMode | int = BILINEAR,
        fill: FillArgument = None,
    ) -> None:
        super().__init__(interpolation, fill)
        self.severity = arguments.whole("severity", severity, 1, 10)
        self.mixture_width = arguments.positive_int("mixture_width", mixture_width)
        self.chain_depth = arguments.whole("chain_depth", chain_depth, -1)
        if not 0 < alpha < np.inf:
            raise ValueError(f"alpha must be above 0, not {alpha!r}.")
        self.alpha, self.all_ops = alpha, all_ops

    def _shifts(self, sizes: ndarray) -> ndarray:
        return sizes[:, ::-1] / 3

    def _extend(self, plan: Plan) -> None:
        mix_chains(plan, mixing_weights(plan, self.alpha, self.mixture_width), self._chain)

    def _chain(self, plan: Plan) -> None:
        last_early = _POSTERIZE if self.all_ops else _FIRST_BLEND
        choices = np.r_[1:last_early, _POSTERIZE : len(STEPS) - 1]
        depths = np.full(len(plan), self.chain_depth) if self.chain_depth > 0 else 1 + plan.below(3)
        for depth in range(depths.max(initial=0)):
            going = plan.where(depths > depth)
            self._step(going, choices[going.below(len(choices))], going.below(self.severity) / 9)


def mixing_weights(plan: Plan, alpha: float, width: int) -> ndarray:
    """AugMix's: a beta draw is the image's own, and a Dirichlet draw shares out the rest."""
    weights = np.empty((len(plan), 1 + width))
    for row, generator in zip(weights, plan.generators(), strict=True):
        row[0] = generator.beta(alpha, alpha)
        row[1:] = (1 - row[0]) * generator.dirichlet([alpha] * width)
    return weights
