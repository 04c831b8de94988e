"""Has a step of Albumentations draw its own parameters, from each row's stream.

So the distributions are the library's, and its own code can move boxes and points by them.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.base import Transform
from gpuaug.translation.albumentations.targets import Targets

Params = list[dict[str, Any]]
"""The library's parameters of a step, for each row."""


def own_copy(step: Any) -> Any:
    """One that can be given other generators while threads share the original."""
    clone = copy.copy(step)
    if not hasattr(step, "apply"):  # A container. ColorJitter has `transforms` too.
        clone.transforms = list(map(own_copy, step.transforms))
    else:
        # The library has no public way to bind its table of methods to a copy.
        clone._additional_targets, clone.params = {}, {}
        clone._set_keys()
        clone.add_targets(step._additional_targets)
    return clone


class _Lazy:
    """A generator that is started only if it is drawn from, since that costs more than a draw."""

    def __init__(self, start: Callable[[int], Any], seed: int) -> None:
        self._start, self._seed, self._generator = start, seed, None

    def __getattr__(self, name: str) -> Any:
        self._generator = self._generator or self._start(self._seed)
        return getattr(self._generator, name)


@contextmanager
def blaming(name: str, plan: Plan) -> Iterator[None]:
    """Makes the library's complaints about a sample name its file."""
    try:
        yield
    except BadSample:
        raise
    except Exception as error:
        raise BadSample(f"{name} raised {type(error).__name__}: {error}", plan.source) from error


class Drawn(Transform):
    """A `step` whose pixels `record(plan, step, params)` moves or changes."""

    def __init__(self, record: Callable[[Plan, Any, Params], None], step: Any) -> None:
        self._records, self._step = record, own_copy(step)
        self._step.set_random_state(None, None)  # Workers would send them with every batch.

    def _seen(self, plan: Plan) -> Params:
        """What the step may look at in each sample, besides its size."""
        seen: Params = [{} for _ in range(len(plan))]
        for row, targets in Targets.of(plan):
            seen[row] = targets.data | seen[row]
        return seen

    def _draw(self, step: Any, shape: tuple[int, ...], seen: dict[str, Any]) -> dict[str, Any]:
        params = {**step.get_params(), "shape": shape}
        return params | step.get_params_dependent_on_data(params, seen)

    def _extend(self, plan: Plan) -> None:
        step, params = copy.copy(self._step), []
        rows = zip(plan.sizes.tolist(), plan.seeds().tolist(), self._seen(plan), strict=True)
        with blaming(repr(self), plan):
            for size, seed, seen in rows:
                step.set_random_state(
                    _Lazy(np.random.default_rng, seed), _Lazy(random.Random, seed)
                )
                params.append(self._draw(step, tuple(size), seen))
        self._records(plan, step, params)
        with blaming(repr(self), plan):
            for row, targets in Targets.of(plan):
                targets.move(step, params[row])

    def __repr__(self) -> str:
        return type(self._step).__name__
