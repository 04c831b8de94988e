"""Turns a table's operations into as few passes over each row's pixels as it can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeGuard, TypeVar

import numpy as np
from numpy import ndarray

from gpuaug._errors import Misuse, warn_once
from gpuaug.plan.chain import Chains
from gpuaug.plan.geometry import extent_of, magnification
from gpuaug.plan.ops import (
    Barrier,
    Cast,
    Colour,
    Displace,
    Doubt,
    Fill,
    Ops,
    PixelOp,
    Warp,
    per_channel,
)
from gpuaug.plan.passes import COPY, FILTERS, NO_FILTER, Passes, Programs, Room
from gpuaug.plan.rows import Rows, groups, take
from gpuaug.plan.steps.displacement import Displacement
from gpuaug.plan.steps.noise import EraseMaps
from gpuaug.plan.steps.tones import Quantize

Units = Literal["unit", "uint8", "own"]
"""What a program's output is in: [0, 1] if unsigned, 0 to 255, or the leaf's own units."""

Columns = TypeVar("Columns")

_SLACK = 1e-6


@lru_cache(maxsize=32)
def peak_of(dtype: np.dtype) -> int | None:
    """The value that stands for white in an unsigned type; None for types that have none."""
    return 1 if dtype.kind == "b" else int(np.iinfo(dtype).max) if dtype.kind == "u" else None


@lru_cache(maxsize=32)
def peak_code(dtype: np.dtype) -> int:
    """An unsigned type's peak, minus a signed type's largest value, or 0 for floats."""
    return -int(np.iinfo(dtype).max) if dtype.kind == "i" else peak_of(dtype) or 0


def fuse_images(
    ops: Ops, sizes: ndarray, channels: ndarray, peaks: ndarray, units: Units = "unit"
) -> Programs:
    """`peaks` has the `peak_code` of each row's type."""
    fusion = _ImageFusion(ops, sizes, channels, peaks)
    for rows, op in ops:
        if type(op) is Warp:
            fusion.warp(rows, op)
        elif type(op) is Displace:
            fusion.displace(rows, op)
        elif type(op) is Barrier:
            fusion.end_pass(rows)
        elif type(op) is Doubt:
            if (fusion.peak if op.kind == "u" else fusion.signed_peak)[rows].any():
                warn_once(op.message)
        elif isinstance(op, Cast | Colour | PixelOp):
            fusion.change_values(rows, op)
    fusion.convert(units)
    return fusion.finish()


def fuse_maps(ops: Ops, sizes: ndarray, channels: ndarray, fill: float, labels: bool) -> Programs:
    """For masks (`labels`) and depth maps, which take the geometry and no change of colour."""
    fusion = _Fusion(ops, sizes, channels, labels, fill)
    for rows, op in ops:
        if type(op) is Warp:
            fusion.warp(rows, op)
        elif type(op) is Displace:
            fusion.displace(rows, op)
        elif type(op) is EraseMaps:
            fusion.end_pass(rows, op)
    return fusion.finish()


@dataclass
class _Colours:
    """For each row, slot 4 of the pass under way, and the fill of each of its chain's borders."""

    inputs: ndarray
    outputs: ndarray
    ceiling: ndarray
    scale: ndarray
    offset: ndarray
    mixed: ndarray
    mix: ndarray
    fills: ndarray

    @classmethod
    def unchanged(cls, channels: ndarray, ceiling: ndarray, room: Room) -> _Colours:
        count, width = len(channels), room.channels
        return cls(
            channels, channels.copy(), ceiling, np.ones((count, width)), np.zeros((count, width)),
            np.zeros(count, bool), np.eye(width * room.mixes)[None].repeat(count, 0),
            np.zeros((count, room.borders, width)),
        )  # fmt: skip


def _then(first: Any, rows: Any, scale: ndarray, offset: ndarray, mix: ndarray | None) -> None:
    """Follow the colour maps of `first`, which is `_Colours` or `Passes`, by others."""
    if mix is not None:
        first.mix[rows] = mix * first.scale[rows, None] @ first.mix[rows]
        first.offset[rows] = (mix @ first.offset[rows, :, None])[..., 0]
        first.scale[rows], first.mixed[rows] = 1, True
    first.scale[rows] *= scale
    first.offset[rows] = first.offset[rows] * scale + offset


def _put(table: Columns, rows: Rows, part: Columns) -> None:
    for column, values in zip(vars(table).values(), vars(part).values(), strict=True):
        column[rows] = values


def _stacked(parts: Sequence[Columns]) -> Columns:
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return parts[0] if len(parts) == 1 else type(parts[0])(*map(np.concatenate, columns))


class _Fusion:
    """Each row's pass under way, and those that have ended. They are all laid out at the end."""

    def __init__(
        self, ops: Ops, sizes: ndarray, channels: ndarray, labels: bool, fill: float = 0.0
    ) -> None:
        self.labels, self.own_fill, self.everything = labels, fill, np.arange(len(sizes))
        borders = sum(type(op) is Warp and op.fill is not None for _, op in ops)
        self.room = Room(*self.room_for_colour(ops, channels), borders)
        self.white = np.zeros(len(sizes))
        """Values are known to lie in [0, white], also after a scaled cast to float; or it is 0."""
        self.chains = Chains.starting_at(extent_of(sizes), borders)
        self.colours = _Colours.unchanged(channels.copy(), self.white.copy(), self.room)
        self.steps: list[PixelOp] = []
        self.ended: list[tuple[Rows, int, Chains, _Colours]] = []
        self.border = 0

    def room_for_colour(self, ops: Ops, channels: ndarray) -> tuple[int, bool]:
        return 1, False

    def fill(self, rows: Rows, fill: Fill) -> ndarray:
        given = fill.mask if self.labels else fill.depth
        return np.full(len(rows), self.own_fill if given is None else given, float)[:, None]

    def warp(self, rows: Rows, op: Warp) -> None:
        antialias: Any = FILTERS.index(op.antialias)
        fill = None if op.fill is None else self.fill(rows, op.fill)
        chains = self.chains if len(rows) == len(self.everything) else take(self.chains, rows)
        if not (fits := chains.accepts(op, self.labels)).all():
            self.end_pass(rows[~fits])
            chains = take(self.chains, rows)
            if op.fill is None and op.antialias == "bilinear":
                # An enlargement gives the same pixels as a warp, which `_join` takes.
                shrinks = magnification(op.backward, extent_of(op.sizes)).min(1) < 1
                antialias = antialias * (fits | shrinks)
        chains.add(op, antialias, self.border)
        if chains is not self.chains:
            _put(self.chains, rows, chains)
        if fill is not None:
            self.colours.fills[rows, self.border] = fill
            self.border += 1

    def displace(self, rows: Rows, op: Displace) -> None:
        interpolation = "nearest" if self.labels else op.interpolation
        fills = self.fill(rows, op.fill)
        self.end_pass(rows, Displacement(op.offsets, interpolation, fills, op.edge))

    def end_pass(self, rows: Rows, then: PixelOp | None = None) -> None:
        chains, colours = take(self.chains, rows), take(self.colours, rows)
        self.ended.append((rows, -1 if then is None else len(self.steps), chains, colours))
        self.steps += [] if then is None else [then]
        _put(self.chains, rows, Chains.starting_at(chains.extent, self.room.borders))
        _put(self.colours, rows, _Colours.unchanged(colours.outputs, self.white[rows], self.room))

    def finish(self) -> Programs:
        self.ended.append((self.everything, -1, self.chains, self.colours))
        rows, thens, all_chains, all_colours = zip(*self.ended, strict=True)
        colours = _stacked(all_colours)
        if self.room.mixes:  # As when channels are read as BGR and then reversed.
            is_identity = (colours.mix == np.eye(self.room.channels)).all((1, 2))
            colours.mixed &= ~is_identity | (colours.inputs != colours.outputs)
        passes = _stacked(all_chains).finish(self.labels, self.room, colours.fills)
        for name in ("inputs", "outputs", "ceiling", "scale", "offset", "mixed", "mix"):
            getattr(passes, name)[...] = getattr(colours, name)
        passes.then = np.repeat(thens, list(map(len, rows)))
        if len(rows) == 1:
            return Programs(passes[:, None], np.ones(len(passes), int), [], self.labels)
        passes.then_row = np.concatenate([np.arange(len(part)) for part in rows])
        owners = np.concatenate(rows)
        order = owners.argsort(kind="stable")
        passes, owners = passes[order], owners[order]
        if not self.labels:
            kept = _join(passes, owners)
            passes, owners = passes[kept], owners[kept]
        counts = np.bincount(owners)
        by_row = Passes.zeros((len(counts), counts.max()), self.room)
        by_row.values[owners, np.arange(len(owners)) - owners.searchsorted(owners)] = passes.values
        return Programs(by_row, counts, self.steps, self.labels)


def _join(passes: Passes, owners: ndarray) -> ndarray:
    """Join each pass that only resizes to the next, if that only warps. Gives those left."""
    firsts, seconds = passes[:-1], passes[1:]
    joins = (owners[:-1] == owners[1:]) & (firsts.then < 0) & (firsts.sampling == COPY)
    joins &= (seconds.filter == NO_FILTER) & (seconds.sampling != COPY)
    joins &= (firsts.filter != NO_FILTER) | (seconds.middle == firsts.size).all(1)
    if len(at := joins.nonzero()[0]):
        first, second = passes[at], passes[at + 1]
        mixes = second.mixed > 0
        _then(first, ~mixes, second.scale[~mixes], second.offset[~mixes], None)
        if mixes.any():
            _then(first, mixes, second.scale[mixes], second.offset[mixes], second.mix[mixes])
        first.origin += second.window[:, 0] * first.step
        for name in (
            "window", "origin", "step", "filter", "ceiling", "inputs", "scale", "offset", "mixed",
            "mix",
        ):  # fmt: skip
            getattr(second, name)[...] = getattr(first, name)
        passes.values[at + 1] = second.values
    return np.append(~joins, True)


class _ImageFusion(_Fusion):
    def __init__(self, ops: Ops, sizes: ndarray, channels: ndarray, peaks: ndarray) -> None:
        super().__init__(ops, sizes, channels, labels=False)
        self.peak, self.signed_peak = np.maximum(peaks, 0), np.maximum(-peaks, 0)
        self.white[:] = self.colours.ceiling[:] = self.peak

    def room_for_colour(self, ops: Ops, channels: ndarray) -> tuple[int, bool]:
        mixes = [op.channels_after(3) for _, op in ops if _may_mix(op)]
        return max([int(channels.max()), *mixes]), bool(mixes)

    def alike(self, rows: Rows) -> Iterator[tuple[Any, int, int | None]]:
        """The positions in `rows` of the images of each number of channels and each peak."""
        codes = (self.peak - self.signed_peak)[rows].tolist()
        kinds = zip(self.colours.outputs[rows].tolist(), codes, strict=True)
        for (channels, code), at in groups(kinds).items():
            yield slice(None) if len(at) == len(rows) else at, channels, max(code, 0) or None

    def padded(self, values: Any, channels: int, what: str) -> ndarray:
        array = per_channel(values, channels, what)
        if array.shape[-1] in (1, self.room.channels):
            return array
        return array.take(range(self.room.channels), -1, mode="clip")

    def fill(self, rows: Rows, fill: Fill) -> ndarray:
        if any(fill.image):
            is_outside = (min(fill.image) < 0) | (max(fill.image) > self.white[rows])
            self.white[rows[is_outside & (self.peak[rows] == 0)]] = 0
        values = np.empty((len(rows), self.room.channels))
        for at, channels, _ in self.alike(rows):
            values[at] = self.padded(fill.image, channels, "fill")
        return values

    def change_values(self, rows: Rows, op: Cast | Colour | PixelOp) -> None:
        for at, channels, peak in self.alike(rows):
            if isinstance(op, Cast):
                self.cast(rows[at], op, channels, peak)
            elif isinstance(op, Colour):
                self.arithmetic(rows[at], take(op, at), channels)
            else:
                signed = op.needs_white and int(self.signed_peak[rows[at][0]])
                self.pixel_op(rows[at], take(op, at), channels, peak or signed or None)

    def recolour(self, rows: Rows, op: Colour, channels: int) -> None:
        colours, mix = self.colours, None
        if op.mix is not None:
            outputs = op.channels_after(channels)
            mix = np.zeros((len(rows), self.room.channels, self.room.channels))
            mix[:, :outputs, :channels] = op.mix
            colours.outputs[rows] = channels = outputs
        what = "Normalize or an arithmetic step"
        scale, offset = (
            self.padded(op.scale, channels, what),
            self.padded(op.offset, channels, what),
        )
        _then(colours, rows, scale, offset, mix)
        if self.border:
            fills = colours.fills[rows] if mix is None else colours.fills[rows] @ mix.mT
            colours.fills[rows] = fills * scale[..., None, :] + offset[..., None, :]

    def rescale(self, rows: Rows, factor: float) -> None:
        if factor != 1:
            colours = self.colours
            for column in (colours.scale, colours.offset, colours.fills, self.white):
                column[rows] *= factor

    def arithmetic(self, rows: Rows, op: Colour, channels: int) -> None:
        self.recolour(rows, op, channels)
        scale, offset = np.asarray(op.scale), np.asarray(op.offset)
        gain: Any = 0.0
        if scale.shape[-1] == offset.shape[-1] == 1:
            gain = np.maximum(scale[..., 0], 0) * (offset[..., 0] == 0)
            if op.mix is not None:  # Only an average keeps to the range.
                mix = np.asarray(op.mix)
                gain = gain * (mix >= 0).all((-2, -1)) * (mix.sum(-1) <= 1 + _SLACK).all(-1)
        self.white[rows] *= gain
        self.peak[rows] = self.signed_peak[rows] = 0

    def cast(self, rows: Rows, op: Cast, channels: int, peak: int | None) -> None:
        if op.scale:
            self.rescale(rows, (op.peak or 1) / (peak or 1))
        if op.peak:
            white = self.white[rows]
            fits = (white > 0) & (white <= op.peak + _SLACK)
            if len(others := rows[~(fits & (bool(peak or op.scale) | (white == op.peak)))]):
                self.pixel_op(others, Quantize(op.peak, op.scale), channels, op.peak)
                self.white[others] = op.peak
        self.peak[rows], self.signed_peak[rows] = op.peak or 0, 0

    def pixel_op(self, rows: Rows, op: PixelOp, channels: int, peak: int | None) -> None:
        bound = op.bind(channels, peak)
        if bound is None:
            return
        self.rescale(rows, 1 / (peak or 1))
        white = self.white[rows]
        in_range = (white > 0) & (white <= 1 + _SLACK)
        is_left = np.ones(len(rows), bool)
        for is_linear, colour in bound.as_colours(channels):
            if (chosen := in_range & is_linear).any():
                self.recolour(rows[chosen], take(colour, chosen), channels)
                is_left &= ~chosen
        if len(left := rows[is_left]):
            self.end_pass(left, take(bound, is_left))
            in_range[is_left] &= bound.keeps_unit_range or peak is not None
            self.colours.inputs[left] = self.colours.outputs[left] = bound.channels_after(channels)
            self.colours.ceiling[left] = in_range[is_left]
        self.white[rows] = in_range
        self.rescale(rows, peak or 1)

    def convert(self, units: Units) -> None:
        for at, _, peak in self.alike(self.everything) if units != "own" else ():
            rows = self.everything[at]
            if peak:
                self.rescale(rows, (255 if units == "uint8" else 1) / peak)
            elif units == "uint8":
                white = self.white[rows]
                if not ((white > 0) & (white < 256)).all():
                    raise Misuse(
                        "dtype=torch.uint8 cannot hold this image, whose values are floats of "
                        "unknown range. Drop Normalize or use a float dtype; for floats in [0, 1], "
                        "end with ToDtype(torch.uint8, scale=True)."
                    )
                self.rescale(rows[white <= 1 + _SLACK], 255)


def _may_mix(op: Any) -> TypeGuard[PixelOp | Colour]:
    return isinstance(op, PixelOp) or (type(op) is Colour and op.mix is not None)
