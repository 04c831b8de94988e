"""Turns other libraries' pipelines into transforms, by a table for each library.

A library's module here has `STEPS`, from the name of a class to a builder: a function that takes a
step of that class and gives a `Transform`, or raises `Untranslatable`. The module may also have
`untranslated(step)`, for a library whose steps are not called as `step(image)`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from gpuaug._errors import warn_once
from gpuaug.plan.ops import Op
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.base import Transform
from gpuaug.translation.foreign import Foreign

_TABLES = {
    "albumentations": "albumentations",
    "timm": "timm",
    "torch": "torchvision",
    "torchvision": "torchvision",
    "transformers": "transformers",
}
_refused: ContextVar[list[str] | None] = ContextVar("refused", default=None)


class Untranslatable(Exception):
    """Says which of a step's options has no native form."""


def translate(pipeline: Any, *, strict: bool = False) -> Transform:
    """A torchvision, Albumentations or timm pipeline, or a Hugging Face image processor, as a
    gpuaug transform, which can also be called on leaves in the original's way.

    A step with no native form runs as it is, with a warning; with `strict`, it is an error.
    """
    if not strict:
        return _translated(pipeline)
    token = _refused.set(refused := list[str]())
    try:
        transform = _translated(pipeline)
    finally:
        _refused.reset(token)
    if refused:
        raise ValueError(
            f"{'; '.join(dict.fromkeys(refused))}. Replace each such step, or drop strict=True to "
            "run it as it is."
        )
    return transform


def _translated(step: Any) -> Transform:
    if isinstance(step, Transform):
        if (refused := _refused.get()) is not None:
            refused += [part._refusal for part in steps_in(step) if hasattr(part, "_refusal")]
        return step
    if isinstance(step, type):
        raise TypeError(f"{step.__name__} is a class. Make a transform of it: {step.__name__}().")
    if not callable(step):
        raise TypeError(f"A transform must be callable, unlike {step!r}. Put a list in Compose.")
    kind, why = type(step), "has no translation"
    homes = [_TABLES.get(base.__module__.partition(".")[0]) for base in kind.__mro__]
    home = next(filter(None, homes), None)
    library: Any = home and importlib.import_module(f"gpuaug.translation.{home}")
    # A user's subclass may override anything.
    if homes[0] and kind.__name__ in library.STEPS:
        try:
            return library.STEPS[kind.__name__](step)
        except Untranslatable as obstacle:
            why = f"cannot be translated ({str(obstacle).rstrip('.')})"
    foreign = getattr(library, "untranslated", Foreign)(step)
    body: Any = getattr(foreign, "body", foreign)
    body._refusal = refusal = f"{foreign.name} {why}"
    if (refused := _refused.get()) is not None:
        refused.append(refusal)
    else:
        warn_once(
            f"{refusal}, so it runs as it is: on the CPU, one sample at a time, with "
            "the steps before it. To keep the work on the device, use gpuaug.transforms.Lambda "
            "for a function of pixels, or derive from gpuaug.transforms.Geometric."
        )
    return foreign


def steps_in(step: Any) -> Iterator[Any]:
    """The steps in a container, or the step itself."""
    body = getattr(step, "body", step)  # Albumentations' steps are a chance around one.
    if hasattr(body, "transforms") and not isinstance(body, Foreign):
        for part in body.transforms:
            yield from steps_in(part)
    else:
        yield body if isinstance(body, Foreign) else step


class Native(Transform):
    """Another library's `step`, whose draws and operations `record(plan, step)` makes."""

    def __init__(self, record: Callable[[Plan, Any], None], step: Any) -> None:
        self._records, self._step = record, step

    def _extend(self, plan: Plan) -> None:
        self._records(plan, self._step)

    def __repr__(self) -> str:
        return type(self._step).__name__


class Fixed(Transform):
    """The same operations for every sample."""

    def __init__(self, *ops: Op) -> None:
        self.ops = ops

    def _extend(self, plan: Plan) -> None:
        plan.add(*self.ops)
