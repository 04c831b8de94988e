"""Plans: the leaves that share a geometry, with the operations recorded for them so far."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from gpuaug._errors import BadSample, Misuse
from gpuaug.plan import ops as operations
from gpuaug.plan.draws import Draws
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import Op, Warp
from gpuaug.samples.annotations import Annotation, Boxes
from gpuaug.samples.leaves import Image, Leaf, PixelLeaf
from gpuaug.samples.recording import Recording
from gpuaug.samples.sources import InMemory
from gpuaug.storage.known_headers import open_for_header
from gpuaug.storage.types import Opened

_NO_SIZE = (0, 0)


class Track(NamedTuple):
    """A leaf on its way: its pixels, if it has any, and the `ops` from size `start` to `size`."""

    leaf: Leaf
    opened: Opened | None
    start: Size
    ops: list[Op]
    size: Size


class Plan:
    """What a transform extends. `size` is the canvas after the operations so far."""

    __slots__ = ("ops", "size", "tracks", "views")

    def __init__(self, tracks: list[Track]) -> None:
        self.views: list[Plan] | None = None
        self.restart(tracks)

    def restart(self, tracks: list[Track]) -> None:
        """Go on from `tracks`, which must share a size, with no operation pending."""
        self.ops: list[Op] = []
        self.size = size = tracks[0].size
        if len(tracks) > 1 or size == _NO_SIZE:
            tracks = _on_one_canvas(tracks)
            self.size = tracks[0].size
        self.tracks = tracks

    def warp(self, op: Warp) -> None:
        self.ops.append(op)
        self.size = op.size

    def settled(self) -> list[Track]:
        """The tracks with the pending operations as their own."""
        ops, size = self.ops, self.size
        return [Track(t.leaf, t.opened, t.start, t.ops + ops, size) for t in self.tracks]

    def branches(self) -> list[Plan]:
        """The plan of each view, or this one if it has none."""
        return self.views or [self]

    def boxes(self) -> np.ndarray | None:
        """The (N, 4) xyxy boxes now on the canvas, or None if the sample has no `Boxes`."""
        moved = [t.leaf._moved(t.start, t.ops) for t in self.settled() if isinstance(t.leaf, Boxes)]
        return np.concatenate([boxes[keep] for boxes, keep in moved]) if moved else None

    @property
    def source(self) -> str | None:
        """The name of the first file, for messages."""
        return next((track.opened.name for track in self.tracks if track.opened), None)


def _on_one_canvas(tracks: list[Track]) -> list[Track]:
    sized = [track for track in tracks if track.size != _NO_SIZE]
    if not sized:
        raise Misuse(
            f"{tracks[0].leaf!r} has no image beside it to give it a canvas. Return it, or pass it "
            "to the transform, together with its gpuaug.Image."
        )
    first, size = sized[0], sized[0].size
    for other in sized:
        if other.size != size:
            raise BadSample(
                f"{other.leaf!r} has size {other.size}, but {first.leaf!r} has size {size} "
                "(height, width). Check that they belong together and agree on EXIF orientation "
                "(see Image's orient), resize one, or wrap unrelated images in gpuaug.Group.",
                other.opened.name if other.opened else None,
            )
    return [t if t.size == size else t._replace(start=size, size=size) for t in tracks]


def file_key(leaf: PixelLeaf) -> Hashable:
    """Equal for leaves that one read and one decode can serve."""
    source = leaf._source
    return source if type(source) is str else id(source), leaf._reading


class Resolver:
    """Opens one sample's leaves and replays what was recorded on them."""

    __slots__ = ("_opened", "_replayed", "upright")

    def __init__(self, opened: dict[Hashable, Opened]) -> None:
        self._opened = opened
        self._replayed: dict[Recording, list[list[Track]]] = {}
        # False once the sample has an image kept in its stored frame, which its masks then share.
        self.upright = True

    def track(self, leaf: Leaf) -> Track:
        if leaf._history is not None:
            recording, position, view = leaf._history
            return self._replay(recording)[view][position]
        if isinstance(leaf, Annotation):
            size = leaf._canvas or _NO_SIZE
            return Track(leaf, None, size, [], size)
        assert isinstance(leaf, PixelLeaf)
        opened = self._open(leaf)
        header = opened.header
        stored = header.height, header.width
        if header.orientation == 1 or not (
            leaf._orient and (self.upright or isinstance(leaf, Image))
        ):
            return Track(leaf, opened, stored, [], stored)
        turn = operations.orientation(header.orientation, stored)
        return Track(leaf, opened, stored, [turn], turn.size)

    def _open(self, leaf: PixelLeaf) -> Opened:
        source = leaf._source
        if isinstance(source, InMemory):
            return source
        key = file_key(leaf)
        opened = self._opened.get(key)
        if opened is None:
            opened = self._opened[key] = open_for_header(source, leaf._reading)
        return opened

    def _replay(self, recording: Recording) -> list[list[Track]]:
        views = self._replayed.get(recording)
        if views is None:
            plan = Plan([self.track(leaf) for leaf in recording.inputs])
            recording.transform._extend(plan, Draws(recording.key))
            views = self._replayed[recording] = [view.settled() for view in plan.branches()]
        return views
