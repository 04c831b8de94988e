"""Steps taken with leaves inside `__getitem__`, kept until the sizes are known."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol


class Recorder(Protocol):
    """A step that adds operations to a plan."""

    def _likeness(self) -> Hashable:
        """Equal for steps that one call of `_replay` can stand for."""

    def _replay(self, plan: Any, steps: Sequence[Any]) -> None:
        """Record `steps`, which are like this one, each on its own row of `plan`."""


class Recording:
    """One call of a step on leaves that share its geometry."""

    __slots__ = ("inputs", "key", "step")

    def __init__(self, step: Recorder, key: bytes, inputs: tuple[Any, ...]) -> None:
        self.step, self.key, self.inputs = step, key, inputs


class History(NamedTuple):
    """Which of a recording's results a leaf is."""

    recording: Recording
    position: int
    view: int = 0


def rerooted(history: History | None, root: Any) -> History | None:
    """The same recorded steps, begun from another leaf."""
    if history is None:
        return None
    recording, position, _ = history
    inputs = list(recording.inputs)
    earlier = rerooted(inputs[position]._history, root)
    inputs[position] = root if earlier is None else root._with_history(earlier)
    return history._replace(recording=Recording(recording.step, recording.key, tuple(inputs)))


def is_costly(history: History | None) -> bool:
    """Whether some recorded step works on pixels while it is planned."""
    if history is None:
        return False
    recording = history.recording
    earlier = recording.inputs[history.position]._history
    return getattr(recording.step, "_is_costly", False) or is_costly(earlier)
