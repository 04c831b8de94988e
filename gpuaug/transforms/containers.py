"""Transforms that are made of other transforms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from gpuaug.plan.draws import TableDraws, next_key
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.base import Transform
from gpuaug.transforms.mixing.table import transformed

_MIXERS_APART = (
    "MixUp, CutMix and Mosaic need a whole batch, so they cannot be part of transform=. Pass them "
    "as the loader's batch_transform=, along with the steps that are to follow them."
)


def as_transform(step: Any) -> Transform:
    """`step` itself, or the translation of a torchvision transform or other callable."""
    transform = _translated(step)
    if transform._on_batches:
        raise TypeError(_MIXERS_APART)
    return transform


def _translated(step: Any) -> Transform:
    if isinstance(step, Transform):
        return step._translation()
    # The one call from this layer to those above it: a translation is made of transforms.
    from gpuaug.translation.libraries import translate

    return translate(step)


def _steps(transforms: Iterable[Any], owner: str, views: bool = False) -> list[Transform]:
    if not isinstance(transforms, Iterable):
        raise TypeError(f"{owner} takes a list of transforms, not {transforms!r}.")
    transforms = list(transforms)
    for crops, then in pairwise(type(step).__name__ for step in transforms):
        if crops in ("FiveCrop", "TenCrop") and then in ("Lambda", "function"):
            raise TypeError(
                f"A function cannot stack the crops of {crops}, since each later step acts on one "
                "crop. Put the steps that it applies, such as ToTensor(), in its place. A batch "
                "then has a tuple, and torch.stack(crops, 1) makes (B, crops, C, H, W) of that."
            )
    steps = [(as_transform if owner == "Views" else _translated)(step) for step in transforms]
    if sum(step._view_count() is not None for step in steps) > views:
        raise ValueError(
            f"{owner} cannot hold {'a second ' * views}Views, since every sample must give the "
            "same flat tuple of views. Use one Views, and put the choices inside it."
        )
    return steps


class BatchPlan(Plan):
    """A table of one row, which is a finished batch for a container's steps to act on."""

    def __init__(self, batch: Any) -> None:
        self.rows, self.draws, self.views = np.arange(1), TableDraws([next_key()]), None
        self.batches = [batch]  # A list, so that the plan's parts share it.


def on_batch(step: Any, batch: Any) -> Any:
    """What a loader's `batch_transform` makes of a finished batch."""
    records = isinstance(step, Transform) and type(step).__call__.__module__.startswith("gpuaug.")
    return transformed(batch, step) if records and not step._on_batches else step(batch)


def _in_turn(plan: Plan, steps: Sequence[Transform]) -> None:
    if not isinstance(plan, BatchPlan):
        for step in steps:
            for branch in plan.branches():
                step._extend(branch)
        return
    # The steps between two mixers make one table, and so are fused.
    for mixes, run in groupby(steps, lambda step: step._on_batches):
        if mixes:
            for step in run:
                step._extend(plan)
        else:
            plan.batches[0] = transformed(plan.batches[0], Compose(run))


class _Container(Transform):
    @property
    def transforms(self) -> list[Transform]:
        """Programs edit this list, and may put another library's step in it."""
        steps = vars(self)["transforms"]
        for at, step in enumerate(steps):
            if not isinstance(step, Transform):
                steps[at] = _translated(step)
        return steps

    @transforms.setter
    def transforms(self, steps: Iterable[Any]) -> None:
        vars(self)["transforms"] = list(steps)

    @property
    def _on_batches(self) -> bool:  # type: ignore[override]
        return any(step._on_batches for step in self.transforms)

    @property
    def _is_costly(self) -> bool:  # type: ignore[override]
        return any(step._is_costly for step in self.transforms)

    def __call__(self, *inputs: Any) -> Any:
        if not self._on_batches:
            return super().__call__(*inputs)
        self._extend(plan := BatchPlan(inputs[0] if len(inputs) == 1 else inputs))
        return plan.batches[0]

    def _extend_chosen(self, plan: Plan, choices: np.ndarray) -> None:
        for number, step in enumerate(self.transforms):
            if chosen := plan.where(choices == number):
                _in_turn(chosen, [step])


class Compose(_Container):
    """Apply `transforms` in order."""

    def __init__(self, transforms: Iterable[Any]) -> None:
        self.transforms = _steps(transforms, "Compose", views=True)

    def _extend(self, plan: Plan) -> None:
        _in_turn(plan, self.transforms)

    def _view_count(self) -> int | None:
        return next(filter(None, (step._view_count() for step in self.transforms)), None)


class RandomApply(_Container):
    """Apply all of `transforms` with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Any], p: float = 0.5) -> None:
        self.transforms = _steps(transforms, "RandomApply")
        self.p = arguments.probability("p", p)

    def _extend(self, plan: Plan) -> None:
        if chosen := plan.sometimes(self.p):
            _in_turn(chosen, self.transforms)


class RandomChoice(_Container):
    """Apply one of `transforms`, chosen with the weights `p`."""

    def __init__(self, transforms: Iterable[Any], p: Sequence[float] | None = None) -> None:
        self.transforms = _steps(transforms, "RandomChoice")
        self.p = [1.0] * len(self.transforms) if p is None else list(p)
        if len(self.p) != len(self.transforms) or sum(self.p) <= 0 or min(self.p) < 0:
            raise ValueError(
                f"RandomChoice needs a weight of 0 or more for each of its {len(self.transforms)} "
                f"transforms, and one above 0, not {p!r}."
            )

    def _extend(self, plan: Plan) -> None:
        totals = np.cumsum(self.p)
        self._extend_chosen(plan, totals.searchsorted(plan.random() * totals[-1], "right"))


class RandomOrder(_Container):
    """Apply all of `transforms`, in a random order."""

    def __init__(self, transforms: Iterable[Any]) -> None:
        self.transforms = _steps(transforms, "RandomOrder")

    def _extend(self, plan: Plan) -> None:
        for choices in np.argsort([plan.random() for _ in self.transforms], 0, kind="stable"):
            self._extend_chosen(plan, choices)


class Views(_Container):
    """Make each leaf a tuple of views, one for each of `transforms`, from a single decode."""

    def __init__(self, *transforms: Any) -> None:
        if not transforms:
            raise ValueError("Views needs at least one transform.")
        self.transforms = _steps(transforms, "Views")

    def _extend(self, plan: Plan) -> None:
        views = []
        for step in self.transforms:
            step._extend(view := Plan(plan.tracks, [b"%d" % s for s in plan.seeds().tolist()]))
            view.draws = plan.draws  # For the steps that follow the views.
            views.append(view)
        plan.views = views

    def _view_count(self) -> int | None:
        return len(self.transforms)
