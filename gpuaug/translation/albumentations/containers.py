"""Albumentations' containers, each of which chooses rows for its steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuaug.samples.tracks import Plan
from gpuaug.transforms.base import Transform
from gpuaug.translation.albumentations.targets import Targets
from gpuaug.translation.libraries import Untranslatable, translate


class _Container(Transform):
    """Its `transforms` are of the class `Step`."""

    def __init__(self, container: Any) -> None:
        self._name = type(container).__name__
        self.transforms: list[Any] = list(map(translate, container.transforms))
        self._is_costly = any(step._is_costly for step in self.transforms)
        self._reads_targets = any(step._reads_targets for step in self.transforms)

    def _take(self, step: Any, plan: Plan) -> None:
        """Give `step` its chance, and then drop the boxes and points that are lost."""
        step.apply(step.chosen(plan))
        for row, targets in Targets.of(plan):
            if not targets.is_filtered:
                targets.filter(tuple(plan.tracks[0].sizes[plan.rows[row]].tolist()))

    def _force(self, plan: Plan, choices: np.ndarray) -> None:
        for number, step in enumerate(self.transforms):
            step.apply(step.chosen(plan.where(choices == number), is_forced=True))

    def __repr__(self) -> str:
        return f"{self._name}({self.transforms})"


class _Sequence(_Container):
    def __init__(self, container: Any) -> None:
        if container.save_applied_params:
            raise Untranslatable("save_applied_params=True")
        if "ToTensorV2" in (type(step).__name__ for step in container.transforms[:-1]):
            raise Untranslatable("steps follow ToTensorV2")
        super().__init__(container)

    def _extend(self, plan: Plan) -> None:
        for step in self.transforms:
            self._take(step, plan)


class _OneOf(_Container):
    def __init__(self, container: Any) -> None:
        super().__init__(container)
        self._totals = np.cumsum(container.transforms_ps)

    def _extend(self, plan: Plan) -> None:
        self._force(plan, self._totals[:-1].searchsorted(plan.random(), "right"))


class _OneOrOther(_Container):
    def __init__(self, container: Any) -> None:
        super().__init__(container)
        self._p = container.p

    def _extend(self, plan: Plan) -> None:
        self._force(plan, (plan.random() >= self._p) * (len(self.transforms) - 1))


class _SomeOf(_Container):
    def __init__(self, container: Any) -> None:
        super().__init__(container)
        self._count, self._repeats = container.n, container.replace

    def _extend(self, plan: Plan) -> None:
        if self._repeats:
            picks = np.array([plan.below(len(self.transforms)) for _ in range(self._count)])
        else:
            picks = np.argsort([plan.random() for _ in self.transforms], 0)[: self._count]
        for choices in picks if self._name == "RandomOrder" else np.sort(picks, 0):
            for number, step in enumerate(self.transforms):
                self._take(step, plan.where(choices == number))


STEPS: dict[str, Callable[[Any], Transform]] = {
    "Compose": _Sequence,
    "OneOf": _OneOf,
    "OneOrOther": _OneOrOther,
    "RandomOrder": _SomeOf,
    "Sequential": _Sequence,
    "SomeOf": _SomeOf,
}
