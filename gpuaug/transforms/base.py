"""What all transforms share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from gpuaug._errors import Misuse, warn_once
from gpuaug.plan.draws import next_key
from gpuaug.plan.ops import Op
from gpuaug.samples.annotations import Boxes
from gpuaug.samples.columns import Column, Table
from gpuaug.samples.tracks import History, Plan, Recording
from gpuaug.transforms.arguments import InterpolationMode, probability


class Transform:
    """A step that draws its random numbers and records operations, touching no pixels.

    Pass it as the loader's `transform`, or call it on leaves inside `__getitem__`. The leaves of
    one call share their draws, and whatever else is passed comes back unchanged.
    """

    _on_batches = False
    """Whether it mixes the samples of a finished batch, and so belongs in `batch_transform`."""

    _is_costly = False
    """Whether it works on pixels while it is planned, so that threads should share a batch."""

    def __init_subclass__(cls) -> None:
        """A user's subclass may be written as torchvision's are."""
        has_forward = "forward" in vars(cls) and "matrix" not in vars(cls)
        if has_forward or (hasattr(cls, "transform") and cls._extend is Transform._extend):
            from gpuaug.translation.custom import adopt

            adopt(cls)
        elif vars(cls).keys() & {"get_params", "__call__", "matrix"} == {"get_params"}:
            warn_once(
                f"{cls.__name__} overrides get_params, which gpuaug's transforms never call. "
                "Give it a `forward` that does, or derive it from torchvision's class."
            )

    def __getattr__(self, name: str) -> Any:
        """The arguments that a subclass in torchvision's style hands on to its functionals."""
        if name == "fill" and "_fill" in vars(self):
            return list(self._fill[0])
        if name in ("interpolation", "antialias") and "_sampling" in vars(self):
            mode, filter = self._sampling
            return bool(filter) if name == "antialias" else InterpolationMode(filter or mode)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _translation(self) -> Transform:
        """What a container holds in its place."""
        return self

    def _extend(self, plan: Plan) -> None:
        """Draw and record for all of the plan's rows at once."""
        raise NotImplementedError(
            f"{type(self).__name__} records nothing. Derive a transform of your own from "
            "gpuaug.transforms.Geometric, or wrap a function of pixels in Lambda."
        )

    def _view_count(self) -> int | None:
        """How many views each leaf becomes; None if it stays one leaf."""
        return None

    def _replay(self, plan: Plan, steps: Sequence[Transform]) -> None:
        self._extend(plan)

    def _likeness(self) -> Hashable:
        """Lets transforms that `__getitem__` builds anew for each sample share a table."""
        if not type(self).__module__.startswith("gpuaug."):
            return id(self)
        return type(self), *map(_frozen, vars(self).values())

    def __call__(self, *inputs: Any) -> Any:
        table = Table([inputs[0] if len(inputs) == 1 else inputs], [0], recording=True)
        if not table.leaves:
            raise Misuse(
                f"{type(self).__name__} was called on nothing that it can transform. Wrap the "
                "pixels in gpuaug.Image or gpuaug.Mask first."
            )
        results: dict[Column, Any] = {}
        for group in dict.fromkeys(column.group for column in table.leaves):
            columns = [column for column in table.leaves if column.group == group]
            results.update(zip(columns, self._record([c.leaf for c in columns]), strict=True))
        return table.nest.sample(0, lambda column: results.get(column, column.values[0]))

    def _record(self, leaves: list[Any]) -> list[Any]:
        inputs = tuple(leaf._copy() for leaf in leaves)
        recording, views = Recording(self, next_key(), inputs), self._view_count()
        if views and any(isinstance(leaf, Boxes) and not leaf._stack for leaf in inputs):
            raise Misuse(
                "Views called in __getitem__ cannot keep labels beside boxes that each view drops "
                "differently. Pass it as the loader's transform= instead."
            )
        made = [
            tuple(leaf._with_history(History(recording, at, view)) for view in range(views or 1))
            for at, leaf in enumerate(inputs)
        ]
        return made if views else [leaf for (leaf,) in made]

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"


class Sometimes(Transform):
    """One operation, which each sample takes with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability("p", p)

    def _op(self, chosen: Plan) -> Op:
        raise NotImplementedError

    def _extend(self, plan: Plan) -> None:
        chosen = plan.sometimes(self.p)
        chosen.add(self._op(chosen))


def _frozen(value: Any) -> Hashable:
    if isinstance(value, Transform):
        return value._likeness()
    if isinstance(value, list | tuple):
        return type(value), *map(_frozen, value)
    return value if isinstance(value, int | float | str | None) else id(value)
