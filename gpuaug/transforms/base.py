"""What all transforms share."""

from __future__ import annotations

from typing import Any

from gpuaug._errors import Misuse
from gpuaug.plan.draws import Draws, next_key
from gpuaug.samples import nest
from gpuaug.samples.annotations import Boxes
from gpuaug.samples.leaves import Group
from gpuaug.samples.marking import Slot, mark
from gpuaug.samples.recording import History, Recording
from gpuaug.samples.tracks import Plan


class Transform:
    """A step that draws its random numbers and records operations, touching no pixels.

    Pass it as the loader's `transform`, or call it on leaves inside `__getitem__`. The leaves of
    one call share their draws, and whatever else is passed comes back unchanged.
    """

    _on_batches = False
    """Whether it mixes the samples of a finished batch, and so belongs in `batch_transform`."""

    def _extend(self, plan: Plan, draws: Draws) -> None:
        raise NotImplementedError(
            f"{type(self).__name__} records nothing. Derive a transform of your own from "
            "gpuaug.transforms.Geometric, or wrap a function of pixels in Lambda."
        )

    def _view_count(self) -> int | None:
        """How many views each leaf becomes; None if it stays one leaf."""
        return None

    def __call__(self, *inputs: Any) -> Any:
        marked = mark(inputs[0] if len(inputs) == 1 else inputs, recording=True)
        if not marked.slots:
            raise Misuse(
                f"{type(self).__name__} was called on nothing that it can transform. Wrap the "
                "pixels in gpuaug.Image or gpuaug.Mask first."
            )
        for group in dict.fromkeys(slot.group for slot in marked.slots):
            self._record([slot for slot in marked.slots if slot.group == group])
        return _with_results(marked.nest)

    def _record(self, slots: list[Slot]) -> None:
        leaves = tuple(slot.leaf._copy() for slot in slots if slot.leaf is not None)
        recording, views = Recording(self, next_key(), leaves), self._view_count()
        if views and any(isinstance(leaf, Boxes) and not leaf._stack for leaf in leaves):
            raise Misuse(
                "Views called in __getitem__ cannot keep labels beside boxes that each view drops "
                "differently. Pass it as the loader's transform= instead."
            )
        for position, (slot, leaf) in enumerate(zip(slots, leaves, strict=True)):
            made = [leaf._with_history(History(recording, position, v)) for v in range(views or 1)]
            slot.results = [tuple(made) if views else made[0]]

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"


def _with_results(node: Any) -> Any:
    def result(entry: Slot | Group) -> Any:
        if isinstance(entry, Group):
            return Group(_with_results(entry.nest))
        return entry.rows if entry.leaf is None else entry.results[0]

    return nest.replace(node, (Slot, Group), result)
