"""Plans: for a table of samples, the leaves that share a geometry and their operations so far.

Steps taken inside `__getitem__` are kept as recordings, and replayed once the sizes are known.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from gpuaug._errors import BadSample, Misuse
from gpuaug.codecs.types import Opened
from gpuaug.plan.draws import TableDraws
from gpuaug.plan.ops import Op, Ops, Warp, orientation
from gpuaug.plan.rows import Rows, common, picked, take
from gpuaug.samples.sources import InMemory
from gpuaug.storage.known_headers import open_for_header


class Recorder(Protocol):
    """A step that adds operations to a plan.

    One call of `_replay` stands for steps that print alike, or whose `_likeness()` is equal.
    """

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
    # A step may draw by what its mask holds, so it must still see the one that the others follow.
    if inputs[position]._kind == "map" and getattr(recording.step, "_is_costly", False):
        inputs, position = [*inputs, None], len(inputs)
    inputs[position] = root if earlier is None else root._with_history(earlier)
    return History(Recording(recording.step, recording.key, tuple(inputs)), position, history.view)


def is_costly(history: History | None) -> bool:
    """Whether some recorded step works on pixels while it is planned."""
    if history is None:
        return False
    recording = history.recording
    earlier = recording.inputs[history.position]._history
    return getattr(recording.step, "_is_costly", False) or is_costly(earlier)


OpenFiles = dict[Hashable, Opened]
"""One sample's files, each under its leaf's `_file_key`."""


@dataclass
class Track:
    """A column of like leaves on their way, with the `ops` from the sizes `start` to `sizes`.

    Boxes and points have no `sources`, and a size of 0 until they meet an image.
    """

    leaves: list[Any]
    sources: list[Opened]
    start: ndarray
    ops: Ops
    sizes: ndarray

    @property
    def leaf(self) -> Any:
        """One that stands for all."""
        return self.leaves[0]

    @property
    def channels(self) -> ndarray:
        """Of each source, as it is read."""
        return np.array([source.channels for source in self.sources])

    def take(self, rows: Rows) -> Track:
        sources = picked(self.sources, rows) if self.sources else []
        ops = [(rows.searchsorted(own), op) for own, op in self._ops_on(rows, invert=False)]
        return Track(picked(self.leaves, rows), sources, self.start[rows], ops, self.sizes[rows])

    def restart(self, rows: Rows, part: Track) -> None:
        """Have `rows` go on as the track `part`, in place of all that led to them."""
        for row, leaf in zip(rows.tolist(), part.leaves, strict=True):
            self.leaves[row] = leaf
        for row, source in zip(rows.tolist(), part.sources, strict=False):
            self.sources[row] = source
        self.start[rows], self.sizes[rows] = part.start, part.sizes
        self.ops = self._ops_on(rows, invert=True) + [(rows[own], op) for own, op in part.ops]

    def _ops_on(self, rows: Rows, invert: bool) -> Ops:
        is_chosen = np.full(len(self.leaves), invert)
        is_chosen[rows] = not invert
        parts = ((own, op, is_chosen[own]) for own, op in self.ops)
        return [(own[kept], take(op, kept)) for own, op, kept in parts if kept.any()]

    def copy(self) -> Track:
        return replace(self, **{name: value.copy() for name, value in vars(self).items()})


class Plan:
    """What a transform extends: some `rows` of a table. Its methods work on one value a row."""

    __slots__ = ("draws", "rows", "tracks", "views")

    def __init__(self, tracks: list[Track], keys: Sequence[bytes]) -> None:
        self.tracks = [track.copy() for track in tracks]
        self.rows, self.draws = np.arange(len(keys)), TableDraws(keys)
        self.views: list[Plan] | None = None
        self.share_canvas()

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, chosen: ndarray) -> Plan:
        """The same plan, for some of its rows."""
        part = copy.copy(self)
        part.rows = self.rows[chosen]
        return part

    def branches(self) -> list[Plan]:
        """The plan of each view, or this one if it has none."""
        return self.views or [self]

    @property
    def sizes(self) -> ndarray:
        """Each canvas's (height, width) after the operations so far."""
        return self.tracks[0].sizes[self.rows]

    def add(self, *ops: Op) -> None:
        for op in ops if len(self.rows) else ():
            for track in self.tracks:
                track.ops.append((self.rows, op))
                if type(op) is Warp:
                    track.sizes[self.rows] = op.sizes

    def random(self) -> ndarray:
        """Uniform in [0, 1)."""
        return self.draws.random(self.rows)

    def uniform(self, low: Any, high: Any) -> ndarray:
        return low + (high - low) * self.random()

    def below(self, count: Any) -> ndarray:
        """Uniform in range(count)."""
        return (count * self.random()).astype(int)

    def seeds(self) -> ndarray:
        """62 random bits, to start another generator."""
        return self.below(2**31) << 31 | self.below(2**31)

    def generators(self) -> list[np.random.Generator]:
        return list(map(np.random.default_rng, self.seeds().tolist()))

    def sometimes(self, p: float) -> Plan:
        """The rows that take a step of probability `p`."""
        return self.where(self.random() < p)

    @property
    def size(self) -> tuple[int, ...]:
        """The first row's size. This and `source` are for errors, which halving pins on one row."""
        return tuple(self.sizes[0].tolist())

    @property
    def source(self) -> str | None:
        return next((t.sources[self.rows[0]].name for t in self.tracks if t.sources), None)

    def share_canvas(self) -> None:
        """Check that the tracks agree on their sizes, and give those that have none a size."""
        first = next((track for track in self.tracks if track.sizes.all()), None)
        if first is None:
            raise Misuse(
                f"{self.tracks[0].leaf!r} has no image beside it to give it a canvas. Return it, "
                "or pass it to the transform, together with its gpuaug.Image."
            )
        for track in self.tracks:
            if track is not first and (differs := (track.sizes != first.sizes).any(1)).any():
                if track.sizes[differs].any():
                    raise _unequal_sizes(track, first)
                track.start[differs] = track.sizes[differs] = first.sizes[differs]
                # Leaves that are held in fractions of their canvas can now be had in pixels.
                if hasattr(track.leaf, "_in_pixels"):
                    sizes = map(tuple, track.start.tolist())
                    track.leaves = [e._in_pixels(next(sizes)) for e in track.leaves]
                    track.sources = [e._source for e in track.leaves] if track.sources else []


def _unequal_sizes(track: Track, first: Track) -> BadSample:
    size, expected = (tuple(each.sizes[0].tolist()) for each in (track, first))
    return BadSample(
        f"{track.leaf!r} has size {size}, but {first.leaf!r} has size {expected} (height, width). "
        "Check that they belong together and agree on EXIF orientation (see Image's orient), "
        "resize one, or wrap unrelated images in gpuaug.Group.",
        track.sources[0].name if track.sources else None,
    )


class Resolver:
    """Opens a table's leaves, and replays what was recorded on them."""

    def __init__(self, files: Sequence[OpenFiles] = (), replayed: Any = None) -> None:
        self._files, self._late = files, dict[Hashable, Opened]()
        self._replayed: dict[tuple[Recording, ...], list[Plan]] = (
            {} if replayed is None else replayed
        )
        # False for images that are kept in their stored frame, which their masks then share.
        self.upright = True

    def track(self, leaves: list[Any]) -> Track:
        histories = [leaf._history for leaf in leaves]
        is_recorded = common([history is not None for history in histories])
        common([leaf._likeness() for leaf in leaves])
        if is_recorded:
            position, view = common([history[1:] for history in histories])
            return self._replay(tuple(h.recording for h in histories))[view].tracks[position]
        if not hasattr(leaves[0], "_source"):
            sizes = np.array([leaf._canvas or (0, 0) for leaf in leaves])
            return Track(leaves, [], sizes, [], sizes)
        sources = [
            source if isinstance(source := leaf._source, InMemory) else self._open(leaf, row)
            for row, leaf in enumerate(leaves)
        ]
        headers = [source.header for source in sources]
        stored = np.array(([h.height for h in headers], [h.width for h in headers])).T
        codes = [header.orientation for header in headers]
        track = Track(leaves, sources, stored, [], stored.copy())
        if max(codes) > 1 and leaves[0]._turns_upright(self.upright):
            (rows,) = (np.array(codes) > 1).nonzero()
            track.ops.append((rows, turn := orientation(np.array(codes)[rows], stored[rows])))
            track.sizes[rows] = turn.sizes
        return track

    def _open(self, leaf: Any, row: int) -> Opened:
        key, files = leaf._file_key(), self._files[row] if self._files else self._late
        if key not in files:
            files[key] = open_for_header(leaf._source, leaf._reading)
        return files[key]

    def _replay(self, recordings: tuple[Recording, ...]) -> list[Plan]:
        if recordings not in self._replayed:
            steps = [recording.step for recording in recordings]
            if len(set(map(id, steps))) > 1:
                common(
                    [(type(step), getattr(step, "_likeness", step.__repr__)()) for step in steps]
                )
            common([len(recording.inputs) for recording in recordings])
            inputs = map(list, zip(*(recording.inputs for recording in recordings), strict=True))
            plan = Plan(list(map(self.track, inputs)), [recording.key for recording in recordings])
            steps[0]._replay(plan, steps)
            self._replayed[recordings] = plan.branches()
        return self._replayed[recordings]


class _Lately(threading.local):
    def __init__(self) -> None:
        self.replayed: dict[tuple[Recording, ...], list[Plan]] = {}


_lately = _Lately()
_MOST_REMEMBERED = 32


def outline(leaf: Any) -> Track:
    """A lone leaf's track, for its sizes and form but not its pixels, which may be out of date.

    Code that asks for `.shape` after each step then replays each step once.
    """
    if len(_lately.replayed) > _MOST_REMEMBERED:
        _lately.replayed = {}
    return Resolver(replayed=_lately.replayed).track([leaf._copy()])
