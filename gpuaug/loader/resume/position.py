"""Where a loader stands in its run, and the plain form in which that is saved."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from typing import Any

VERSION = 1


@dataclass
class Position:
    """A pass, the batches taken from it, and what it takes to draw its order again.

    Opening a pass fills in what is still None, and replays what is not. The fields are the saved
    format, beside `version`, `dataset_length` and `batch_size`:

    - `batches` counts the leading batches taken, `checksum` is the CRC-32 of their indices, and
      `also` lists later ones that were taken with `in_order=False`.
    - `base_seed` and `shuffle_seed` are what torch's loader and `RandomSampler` draw for a pass.
    - `random` has generators' states, as zlib and base64, where they are needed: before the pass
      ("start"), at the sampler's opening ("iter") and at its first batch ("next").
    - `dataset_epoch` is saved only if the dataset has one.
    """

    epoch: int = 0
    seed: int | None = None
    batches: int = 0
    also: list[int] = field(default_factory=list)
    checksum: int = 0
    rank: int = 0
    ranks: int = 1
    workers: int = 0
    base_seed: int | None = None
    shuffle_seed: int | None = None
    sampler_epoch: int | None = None
    random: dict[str, dict[str, str]] = field(default_factory=dict)
    dataset_epoch: int | None = None

    def __post_init__(self) -> None:
        self._later_checksums: dict[int, int] = {}

    @property
    def is_begun(self) -> bool:
        return bool(self.batches or self.also)

    def has_taken(self, number: int) -> bool:
        return number < self.batches or number in self.also

    def take(self, number: int, checksum: int) -> None:
        """Note a batch as delivered. `checksum` covers the indices up to its end."""
        self._later_checksums[number] = checksum
        taken = {number, *self.also}
        while self.batches in taken and self.batches in self._later_checksums:
            taken.remove(self.batches)
            self.checksum = self._later_checksums.pop(self.batches)
            self.batches += 1
        self.also = sorted(taken)


def to_state(position: Position, shape: Mapping[str, int | None]) -> dict[str, Any]:
    """`shape` has the `dataset_length` and `batch_size` that the position makes sense for."""
    state = {"version": VERSION, **shape, **asdict(position)}
    if position.dataset_epoch is None:
        del state["dataset_epoch"]
    return state


def from_state(state: Mapping[str, Any], shape: Mapping[str, int | None]) -> Position:
    version = state.get("version") if isinstance(state, Mapping) else None
    if version != VERSION:
        raise ValueError(
            f"This loader reads states of version {VERSION}, but this one has version {version!r}. "
            "Pass what loader.state_dict() returned, and upgrade gpuaug if a newer one saved it."
        )
    state = {"dataset_epoch": None, **state}
    names = [entry.name for entry in fields(Position)]
    if missing := [name for name in (*shape, *names) if name not in state]:
        raise ValueError(f"The state lacks {missing}. Pass all that loader.state_dict() returned.")
    for name, value in shape.items():
        check_same(name.replace("_", " "), state[name], value)
    for name in ("epoch", "batches"):
        if type(state[name]) is not int or state[name] < 0:
            raise ValueError(f"The state's {name!r} must be a count, not {state[name]!r}.")
    return Position(**{name: deepcopy(state[name]) for name in names})


def check_same(what: str, saved: object, present: object) -> None:
    if saved != present:
        raise ValueError(
            f"The state was saved with a {what} of {saved}, but this loader has {present}. Build "
            "the loader as it was, or start an epoch afresh with loader.set_epoch(epoch)."
        )
