"""Subclasses of gpuaug's `Transform` that are written as torchvision's are.

A `forward` is simply what a call runs. `make_params` and `transform` are tried on hollow
tv_tensors, on which gpuaug's functionals record; if they need values, they get real ones.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpuaug._errors import warn_once
from gpuaug.plan.rows import groups, picked
from gpuaug.samples.tracks import Plan, Track
from gpuaug.transforms.base import Transform
from gpuaug.transforms.functional import hollow
from gpuaug.translation.foreign import Foreign


def adopt(kind: Any) -> None:
    kind._translation = _translation
    kind._extend = lambda step, plan: step._translation()._extend(plan)
    kind.__call__ = getattr(kind, "forward", lambda step, *inputs: step._translation()(*inputs))


def _translation(step: Any) -> Transform:
    if "_translated" not in vars(step):
        step._translated = (_OnPixels if hasattr(step, "forward") else _Traced)(copy.copy(step))
    return step._translated


def _transformed(step: Any, given: Sequence[Any]) -> list[Any]:
    params = step.make_params(list(given)) if hasattr(step, "make_params") else {}
    return [step.transform(value, params) for value in given]


class _OnPixels(Foreign):
    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._is_v2 = self._takes_targets = not hasattr(step, "forward")
        self._takes_arrays = not self._is_v2

    @staticmethod
    def _call(step: Any, given: Sequence[Any]) -> Sequence[Any]:
        return Foreign._call(step, given) if hasattr(step, "forward") else _transformed(step, given)

    def _extend(self, plan: Plan) -> None:
        warn_once(
            f"{self.name} runs as it is: on the CPU, one sample at a time, with the steps before "
            "it. To be recorded, it needs a `transform` that calls only the functionals of "
            "gpuaug.transforms.functional."
        )
        super()._extend(plan)


class _NeedsValues(Exception):
    pass


class _Traced(Foreign):
    """It is a `Foreign` since the user's code may draw from any generator."""

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._on_pixels = _OnPixels(step)

    def _give(self, tracks: list[Track]) -> Iterable[Sequence[Any]]:
        return zip(*map(hollow.outlines, tracks), strict=True)

    @staticmethod
    def _call(step: Any, given: Sequence[Any]) -> Sequence[Any]:
        try:
            return list(map(hollow.steps_of, _transformed(step, [each.tensor() for each in given])))
        except Exception:  # If it is a true fault, it comes again on real values.
            return [None]

    def _take_back(self, plan: Plan, tracks: list[Track], results: list[list[Any]]) -> None:
        if any(None in row for row in results):
            raise _NeedsValues
        for track, column in zip(plan.tracks, zip(*results, strict=True), strict=True):
            kinds = (tuple(step._likeness() for step in steps) for steps in column)
            for alike in groups(kinds).values():
                part = plan.where(np.array(alike))
                part.tracks = [track]
                for steps in zip(*picked(column, alike), strict=True):
                    steps[0]._replay(part, steps)
        plan.share_canvas()

    def _extend(self, plan: Plan) -> None:
        trial = copy.copy(plan)
        trial.draws = copy.deepcopy(plan.draws)  # So that a row has one seed either way.
        try:
            super()._extend(trial)
            plan.seeds()
        except _NeedsValues:
            self._on_pixels._extend(plan)

    def __repr__(self) -> str:
        return self.name
