"""Transforms called on leaves inside `__getitem__`, kept until the sizes are known."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from gpuaug.plan.draws import Draws
    from gpuaug.samples.leaves import Leaf
    from gpuaug.samples.tracks import Plan


class Recorder(Protocol):
    """Anything that adds operations to a plan."""

    def _extend(self, plan: Plan, draws: Draws) -> None: ...


class Recording:
    """One call of a transform on leaves that share its geometry."""

    __slots__ = ("inputs", "key", "transform")

    def __init__(self, transform: Recorder, key: bytes, inputs: tuple[Leaf, ...]) -> None:
        self.transform, self.key, self.inputs = transform, key, inputs


class History(NamedTuple):
    """Which of a recording's results a leaf is."""

    recording: Recording
    position: int
    view: int = 0


class Portable:
    """A user's function that can travel from a worker, even if it is a lambda or a closure."""

    __slots__ = ("function",)

    def __init__(self, function: Any) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _unpack, (cloudpickle.dumps(self.function),)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def _unpack(packed: bytes) -> Portable:
    return Portable(pickle.loads(packed))
