"""Turns the steps of timm's `create_transform` into gpuaug's. The others are torchvision's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from gpuaug import transforms as ours
from gpuaug.plan.geometry import pairs
from gpuaug.plan.ops import PixelOp
from gpuaug.plan.rows import groups, take
from gpuaug.plan.steps.filters import pillow_blur
from gpuaug.plan.steps.noise import Erase
from gpuaug.plan.steps.tones import Solarize
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments, policies
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry import warps
from gpuaug.translation.libraries import Native, Untranslatable

Builder = Callable[[Any], Transform]


class _Drawn(NamedTuple):
    """What decides an op's amount. A `level` is its magnitude in tenths; `signed` is ± that."""

    level: ndarray
    signed: ndarray
    share: ndarray
    """Uniform in [0, 1)."""
    sizes: ndarray
    shift: ndarray
    """A translation at level 1: in pixels, or as a share of the side."""


def _threshold(drawn: _Drawn) -> ndarray:
    return np.minimum(np.floor(256 * drawn.level), 256)


_MOVES = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
_NOISES = ("rand", "pixel")
_BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
# For each of timm's ops, the step of `policies` or `_OWN_STEPS` that it is, and that step's amount.
OPS: dict[str, tuple[str, Callable[[_Drawn], Any]]] = {
    **{name: (name, lambda d: 0) for name in ("AutoContrast", "Equalize", "Invert")},
    **{name: (name, lambda d: 0.1 + 1.8 * d.level) for name in _BLENDS},
    **{f"{n}Increasing": (n, lambda d: np.maximum(1 + 0.9 * d.signed, 0.1)) for n in _BLENDS},
    "Desaturate": ("Color", lambda d: np.maximum(0.5 - 0.5 * d.level, 0)),
    "GaussianBlur": ("Blur", lambda d: np.minimum(0.1 + 1.9 * d.level, 2)),
    "GaussianBlurRand": ("Blur", lambda d: 0.1 + (2 * np.minimum(d.level, 1) - 0.1) * d.share),
    "Posterize": ("Posterize", lambda d: np.minimum(np.floor(4 * d.level), 8)),
    "PosterizeIncreasing": ("Posterize", lambda d: np.maximum(4 - np.floor(4 * d.level), 0)),
    "PosterizeOriginal": ("Posterize", lambda d: np.minimum(4 + np.floor(4 * d.level), 8)),
    "Rotate": ("Rotate", lambda d: 30 * d.signed),
    "ShearX": ("ShearX", lambda d: 0.3 * d.signed),
    "ShearY": ("ShearY", lambda d: 0.3 * d.signed),
    "Solarize": ("Solarize", lambda d: _threshold(d) / 255),
    "SolarizeIncreasing": ("Solarize", lambda d: (256 - _threshold(d)) / 255),
    "SolarizeAdd": ("SolarizeAdd", lambda d: np.minimum(np.floor(110 * d.level), 128) / 255),
    "TranslateX": ("TranslateX", lambda d: d.signed * d.shift),
    "TranslateY": ("TranslateY", lambda d: d.signed * d.shift),
    "TranslateXRel": ("TranslateX", lambda d: d.signed * d.shift * d.sizes[:, 1]),
    "TranslateYRel": ("TranslateY", lambda d: d.signed * d.shift * d.sizes[:, 0]),
}
_OWN_STEPS: dict[str, Callable[[ndarray], PixelOp]] = {
    "Blur": pillow_blur,
    "SolarizeAdd": lambda amounts: Solarize(np.full(len(amounts), 128 / 255), True, amounts),
}


class _Ops:
    """Some of timm's `AugmentOp`s as a table, from which each row of a plan picks one."""

    def __init__(self, ops: Sequence[Any]) -> None:
        for op in ops:
            if not type(op).__module__.startswith("timm.") or getattr(op, "name", None) not in OPS:
                raise Untranslatable(f"the op {op!r}")
        looks = {(_choices(op.kwargs["resample"]), op.kwargs["fillcolor"]) for op in ops}
        if len(looks) != 1:
            raise Untranslatable("ops that differ in interpolation or fill")
        ((interpolations, fill),) = looks
        self.fill = arguments.fill(fill)
        self.samplings = list(map(arguments.warp_sampling, interpolations))
        self.names = np.array([op.name for op in ops])
        self.steps = np.array([OPS[op.name][0] for op in ops])
        self.chances = np.array([op.prob for op in ops])
        self.magnitudes = np.array(
            [(op.magnitude, op.magnitude_std, op.magnitude_max or 10) for op in ops], float
        )
        self.shifts = np.array([_shift(op) for op in ops], float)

    def record(self, plan: Plan, picks: ndarray) -> None:
        takes = plan.random() < self.chances[picks]
        if not (plan := plan.where(takes)):
            return
        steps, amounts = self.steps[picks[takes]], self._amounts(plan, picks[takes])
        for step, make in _OWN_STEPS.items():
            if chosen := plan.where(steps == step):
                chosen.add(make(amounts[steps == step]))
        # The others stay at 0, the identity, as does a threshold above white.
        numbers = (steps[:, None] == policies.STEPS).argmax(1)
        numbers[(steps == "Solarize") & (amounts > 1)] = 0
        # Only geometry is parted by its sampling, since each part costs the fusion a call.
        drawn = plan.below(len(self.samplings)) * np.isin(steps, _MOVES)
        for number, sampling in enumerate(self.samplings):
            at = drawn == number
            policies.record_steps(plan.where(at), numbers[at], amounts[at], sampling, self.fill)

    def _amounts(self, plan: Plan, picks: ndarray) -> ndarray:
        mean, deviation, most = self.magnitudes[picks].T
        share, is_uniform = plan.random(), np.isinf(deviation)
        normal = np.sqrt(-2 * np.log1p(-share)) * np.cos(plan.uniform(0, math.tau))
        spread = np.where(is_uniform, -mean * share, deviation * normal)
        levels = (mean + spread).clip(0, most) / 10
        signed, amounts = np.where(plan.random() < 0.5, levels, -levels), np.empty(len(plan))
        drawn = _Drawn(levels, signed, plan.random(), plan.sizes, self.shifts[picks])
        for name, at in groups(self.names[picks].tolist()).items():
            amounts[at] = OPS[name][1](take(drawn, at))
        return amounts


def _shift(op: Any) -> float:
    if op.name in ("TranslateX", "TranslateY"):
        return op.hparams["translate_const"]
    return op.hparams.get("translate_pct", 0.45)


def _choices(interpolation: Any) -> tuple[Any, ...]:
    """timm draws from a sequence."""
    return tuple(interpolation) if isinstance(interpolation, Sequence) else (interpolation,)


class _RandAugment(Transform):
    def __init__(self, step: Any) -> None:
        self._ops, self.layers, self._weights = _Ops(step.ops), step.num_layers, step.choice_weights
        if self._weights is not None and np.count_nonzero(self._weights) < self.layers:
            raise ValueError("more layers than ops to choose from")

    def _extend(self, plan: Plan) -> None:
        count, given = len(self._ops.names), self._weights
        weights = np.full((len(plan), count), 1.0 if given is None else given)
        for _ in range(self.layers):
            totals = weights.cumsum(1)
            picks = (totals <= (plan.random() * totals[:, -1])[:, None]).sum(1)
            if given is not None:  # Only then does timm draw without replacement.
                weights[np.arange(len(plan)), picks] = 0
            self._ops.record(plan, picks)


class _AutoAugment(Transform):
    def __init__(self, step: Any) -> None:
        self._ops = _Ops([op for chain in step.policy for op in chain])
        self._lengths = np.array(list(map(len, step.policy)))

    def _extend(self, plan: Plan) -> None:
        chains = plan.below(len(self._lengths))
        lengths, ends = self._lengths[chains], self._lengths.cumsum()[chains]
        for stage in range(self._lengths.max()):
            goes_on = stage < lengths
            self._ops.record(plan.where(goes_on), (ends - lengths + stage)[goes_on])


class _AugMix(Transform):
    """timm's two ways of blending come to the same sum."""

    def __init__(self, step: Any) -> None:
        self._ops, self._step = _Ops(step.ops), step

    def _extend(self, plan: Plan) -> None:
        weights = policies.mixing_weights(plan, self._step.alpha, self._step.width)
        policies.mix_chains(plan, weights, self._chain)

    def _chain(self, plan: Plan) -> None:
        depth = self._step.depth
        depths = np.full(len(plan), depth) if depth > 0 else 1 + plan.below(3)
        for stage in range(depths.max(initial=0)):
            going = plan.where(stage < depths)
            self._ops.record(going, going.below(len(self._ops.names)))


def _with_each_interpolation(step: Any, make: Builder) -> Transform:
    first, *others = map(make, _choices(step.interpolation))
    return ours.RandomChoice([first, *others]) if others else first


def _resized_crop(step: Any) -> Transform:
    return _with_each_interpolation(
        step, lambda mode: ours.RandomResizedCrop(step.size, step.scale, step.ratio, mode)
    )


class _ResizeKeepRatio(Transform):
    def __init__(self, step: Any, interpolation: Any) -> None:
        self._step, self._sampling = step, arguments.sampling(interpolation)

    def _extend(self, plan: Plan) -> None:
        step, zoom, aspect = self._step, np.ones(len(plan)), np.ones(len(plan))
        ratios = plan.sizes / step.size
        ratio = ratios.max(1) * step.longest + ratios.min(1) * (1 - step.longest)
        drawn = plan.uniform(*step.random_scale_range) ** (-0.5 if step.random_scale_area else 1)
        np.copyto(zoom, drawn, where=plan.random() < step.random_scale_prob)
        drawn = np.exp(plan.uniform(*np.log(step.random_aspect_range)) / 2)
        np.copyto(aspect, drawn, where=plan.random() < step.random_aspect_prob)
        sizes = plan.sizes * pairs(zoom / aspect, zoom * aspect) / ratio[:, None]
        warps.resize(plan, np.maximum(np.rint(sizes), 1), self._sampling)


def _pad(plan: Plan, step: Any, size: Any, at_random: bool) -> None:
    plan = plan.where((plan.sizes < size).any(1))
    lacking = np.maximum(size - plan.sizes, 0)[:, ::-1]
    before = pairs(*map(plan.below, lacking.T + 1)) if at_random else lacking // 2
    edge = arguments.edge(getattr(step, "padding_mode", "constant"))
    warps.pad(plan, before, lacking - before, arguments.fill(step.fill), edge)


def _center_crop_or_pad(plan: Plan, step: Any) -> None:
    _pad(plan, step, step.size, at_random=False)
    ours.CenterCrop(step.size)._extend(plan)


def _random_crop_or_pad(plan: Plan, step: Any) -> None:
    _pad(plan, step, step.size, at_random=True)
    ours.RandomCrop(step.size)._extend(plan)


def _random_pad(plan: Plan, step: Any) -> None:
    _pad(plan, step, step.input_size, at_random=True)


def _erase(plan: Plan, step: Any) -> None:
    plan, values = plan.sometimes(step.probability), None if step.mode in _NOISES else (0.0,)
    counts = step.min_count + plan.below(step.max_count - step.min_count + 1)
    for count, rows in groups(counts.tolist()).items():
        for chosen in [plan.where(np.array(rows))] * count:
            shares = step.min_area / count, step.max_area / count
            found, sizes, corners = warps.random_windows(
                chosen, shares, step.log_aspect_ratio, chosen.sizes - 1, is_tall=True
            )
            windows, erased = np.hstack([corners, corners + sizes[:, ::-1]]), chosen.where(found)
            erased.add(Erase(windows[found], values, erased.seeds(), solid=step.mode == "rand"))


def _checked(build: Builder) -> Builder:
    """An option that gpuaug's transforms refuse leaves the step to timm."""

    def checked(step: Any) -> Transform:
        try:
            return build(step)
        except (AttributeError, ValueError) as error:
            raise Untranslatable(error) from error

    return checked


_BUILDERS: dict[str, Builder] = {
    "AugMixAugment": _AugMix,
    "AutoAugment": _AutoAugment,
    "CenterCropOrPad": partial(Native, _center_crop_or_pad),
    "MaybePILToTensor": lambda step: ours.PILToTensor(),
    "MaybeToTensor": lambda step: ours.ToTensor(),
    "RandAugment": _RandAugment,
    "RandomCropOrPad": partial(Native, _random_crop_or_pad),
    "RandomErasing": partial(Native, _erase),
    "RandomPad": partial(Native, _random_pad),
    "RandomResizedCropAndInterpolation": _resized_crop,
    "ResizeKeepRatio": lambda step: _with_each_interpolation(step, partial(_ResizeKeepRatio, step)),
    "ToNumpy": lambda step: ours.PILToTensor(),
    "ToTensor": lambda step: ours.Compose([ours.PILToTensor(), ours.ToDtype(step.dtype)]),
    "TrimBorder": lambda step: ours.Pad(-step.border_size),
}
STEPS = {name: _checked(build) for name, build in _BUILDERS.items()}
