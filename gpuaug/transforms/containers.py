"""Transforms that are made of other transforms."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from gpuaug.plan.draws import Draws, next_key
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.base import Transform

_MIXERS_APART = (
    "MixUp, CutMix and Mosaic need a whole batch, so they cannot be part of transform=. Pass them "
    "as the loader's batch_transform=, alone or in a container that holds nothing else."
)


def as_transform(step: Any) -> Transform:
    """`step` itself, or the translation of a torchvision transform or other callable."""
    transform = _translated(step)
    if transform._on_batches:
        raise TypeError(_MIXERS_APART)
    return transform


def _translated(step: Any) -> Transform:
    if isinstance(step, Transform):
        return step
    from gpuaug.transforms.translation import translate

    return translate(step)


def _steps(transforms: Iterable[Any], owner: str, views: bool = False) -> list[Transform]:
    if not isinstance(transforms, Iterable):
        raise TypeError(f"{owner} takes a list of transforms, not {transforms!r}.")
    steps = [(as_transform if owner == "Views" else _translated)(step) for step in transforms]
    if len({step._on_batches for step in steps}) > 1:
        raise TypeError(_MIXERS_APART)
    if sum(step._view_count() is not None for step in steps) > views:
        raise ValueError(
            f"{owner} cannot hold {'a second ' * views}Views, since every sample must give the "
            "same flat tuple of views. Use one Views, and put the choices inside it."
        )
    return steps


class BatchPlan:
    """Stands in for a plan where a container's steps act on a finished batch."""

    views = None

    def __init__(self, batch: Any) -> None:
        self.batch = batch


class _Container(Transform):
    transforms: list[Transform]

    @property
    def _on_batches(self) -> bool:  # type: ignore[override]
        return bool(self.transforms) and self.transforms[0]._on_batches

    def __call__(self, *inputs: Any) -> Any:
        if not self._on_batches:
            return super().__call__(*inputs)
        plan: Any = BatchPlan(inputs[0] if len(inputs) == 1 else inputs)
        self._extend(plan, Draws(next_key()))
        return plan.batch


class Compose(_Container):
    """Apply `transforms` in order."""

    def __init__(self, transforms: Iterable[Any]) -> None:
        self.transforms = _steps(transforms, "Compose", views=True)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        for step in self.transforms:
            if plan.views is None:
                step._extend(plan, draws)
            else:
                for view in plan.views:
                    step._extend(view, draws)

    def _view_count(self) -> int | None:
        return next(filter(None, (step._view_count() for step in self.transforms)), None)


class RandomApply(_Container):
    """Apply all of `transforms` with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Any], p: float = 0.5) -> None:
        self.transforms = _steps(transforms, "RandomApply")
        self.p = arguments.probability("p", p)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        if draws.random() < self.p:
            for step in self.transforms:
                step._extend(plan, draws)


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
        self._totals = list(accumulate(self.p))

    def _extend(self, plan: Plan, draws: Draws) -> None:
        chosen = bisect_right(self._totals, draws.random() * self._totals[-1])
        self.transforms[chosen]._extend(plan, draws)


class RandomOrder(_Container):
    """Apply all of `transforms`, in a random order."""

    def __init__(self, transforms: Iterable[Any]) -> None:
        self.transforms = _steps(transforms, "RandomOrder")

    def _extend(self, plan: Plan, draws: Draws) -> None:
        for step in sorted(self.transforms, key=lambda _: draws.random()):
            step._extend(plan, draws)


class Views(Transform):
    """Make each leaf a tuple of views, one for each of `transforms`, from a single decode."""

    def __init__(self, *transforms: Any) -> None:
        if not transforms:
            raise ValueError("Views needs at least one transform.")
        self.transforms = _steps(transforms, "Views")

    def _extend(self, plan: Plan, draws: Draws) -> None:
        plan.views = [Plan(plan.settled()) for _ in self.transforms]
        for step, view in zip(self.transforms, plan.views, strict=True):
            step._extend(view, Draws(b"%d" % draws.seed()))

    def _view_count(self) -> int | None:
        return len(self.transforms)
