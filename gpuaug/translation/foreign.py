"""Runs a step that has no translation as it is, on pixels computed for it on the CPU."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from gpuaug._errors import BadSample, Misuse
from gpuaug.samples.leaves import Image
from gpuaug.samples.tracks import Plan, Track
from gpuaug.transforms import conversion
from gpuaug.transforms.base import Transform
from gpuaug.translation.remote import Calls, Step
from gpuaug.translation.seeding import seeded_calls, this_thread


class Foreign(Transform):
    """Any callable, in its place. torchvision's v2 transforms are given all the leaves.

    For a library whose steps are called otherwise, override `_give`, `_call` and `_take_back`.
    """

    _is_costly = True

    def __init__(self, step: Any) -> None:
        self.name, self._step = _name_of(step), Step(step)
        v2 = sys.modules.get("torchvision.transforms.v2")
        self._is_v2 = v2 is not None and isinstance(step, v2.Transform)
        # A v2 Lambda calls its function on each leaf in turn, which may draw for each anew.
        self._takes_targets = self._is_v2 and not hasattr(step, "lambd")
        # torchvision's `forward` would pass over an array, and move the targets alone.
        home = type(step).forward.__module__ if self._takes_targets else ""
        self._takes_arrays = not home.startswith("torchvision.")

    def _give(self, tracks: list[Track]) -> Iterable[Sequence[Any]]:
        """For each row, the values that `_call` gets. They may be pickled."""
        if not self._takes_targets and (len(tracks) > 1 or not isinstance(tracks[0].leaf, Image)):
            others = [track.leaf for track in tracks[isinstance(tracks[0].leaf, Image) :]]
            raise Misuse(
                f"{self.name} takes one image, and might move its pixels away from {others}. If "
                "it only changes values, write it for a tensor and wrap it in "
                "gpuaug.transforms.Lambda. If it moves pixels, derive it from "
                "gpuaug.transforms.Geometric."
            )
        columns = (conversion.to_give(track, self._is_v2, self._takes_arrays) for track in tracks)
        return zip(*columns, strict=True)

    @staticmethod
    def _call(step: Any, given: Sequence[Any]) -> Sequence[Any]:
        """One row's results, one for each track. It runs seeded, and in a worker if there is one.

        Only this may touch `step`, which the other methods' process need not have.
        """
        results = step(*given)
        return results if isinstance(results, tuple | list) else [results]

    def _take_back(self, plan: Plan, tracks: list[Track], results: list[list[Any]]) -> None:
        """Have the plan go on from each row's results."""
        if counts := set(map(len, results)) - {len(tracks)}:
            raise BadSample(
                f"it is {counts.pop()} values for {len(tracks)}. To make several images of one, "
                "use gpuaug.transforms.Views."
            )
        conversion.take_back(plan, tracks, results)

    def _extend(self, plan: Plan) -> None:
        tracks = [track.take(plan.rows) for track in plan.tracks]
        rows = list(zip(plan.seeds().tolist(), self._give(tracks), strict=True))
        run = partial(_run, self._call, self.name, plan.source)
        calls = Calls(self.name, run, rows, [source.name for source in tracks[0].sources])
        results = this_thread.in_worker(self._step, calls) or seeded_calls(
            partial(run, self._step.function), rows
        )
        try:
            self._take_back(plan, tracks, results)
        except (BadSample, TypeError) as error:
            problem = error.problem if isinstance(error, BadSample) else error
            raise Misuse(
                f"what {self.name} returned is of no use: {problem}", plan.source
            ) from error

    def __repr__(self) -> str:
        return f"{self.name} (as it is)"


def _run(
    call: Callable[[Any, Sequence[Any]], Sequence[Any]],
    name: str,
    source: str | None,
    step: Any,
    given: Sequence[Any],
) -> list[Any]:
    given = list(map(conversion.presented, given))
    try:
        return list(map(conversion.unshared, call(step, given)))
    except Exception as error:
        # Every sample comes as the same types, so a step that cannot take them is at fault.
        fault = Misuse if isinstance(error, TypeError | AttributeError) else BadSample
        pixels = (type(value) for value in given if not isinstance(value, list | tuple | None))
        kinds = ", ".join(f"{kind.__module__}.{kind.__name__}" for kind in pixels)
        raise fault(
            f"{name} raised {type(error).__name__}: {error}. It was given {kinds}; an image is a "
            "tensor only after ToImage or ToTensor, or if it began as one.",
            source,
        ) from error


def _name_of(step: Any) -> str:
    if function := getattr(step, "lambd", None):
        return f"{type(step).__name__}({_name_of(function)})"
    return getattr(step, "__name__", None) or type(step).__name__
