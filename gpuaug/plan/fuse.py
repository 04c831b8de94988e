"""Turns a literal list of operations into as few passes over the pixels as it can."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

import numpy as np

from gpuaug._errors import Misuse
from gpuaug.plan import colour as colours
from gpuaug.plan.chain import Chain
from gpuaug.plan.colour import Colour, Values
from gpuaug.plan.geometry import Size, magnification
from gpuaug.plan.ops import Barrier, Cast, Displace, Fill, Op, PixelOp, Quantize, Warp
from gpuaug.plan.program import Program, Resample, Step

Units = Literal["unit", "uint8", "own"]
"""What a program's output is in: [0, 1] if unsigned, 0 to 255, or the leaf's own units."""


@lru_cache(maxsize=32)
def peak_of(dtype: np.dtype) -> int | None:
    """The value that stands for white in an unsigned type; None for types that have none."""
    return 1 if dtype.kind == "b" else int(np.iinfo(dtype).max) if dtype.kind == "u" else None


def fuse_image(
    ops: Iterable[Op], size: Size, channels: int, dtype: np.dtype, units: Units = "unit"
) -> Program:
    fusion = _ImageFusion(size, channels, peak_of(dtype))
    for op in ops:
        if type(op) is Warp:
            if op.fill is None and op.interpolation == "exact":
                fusion.chain.add(op, ())  # A crop or flip fits any chain.
            else:
                fusion.warp(op, fusion.fill(op.fill) if op.fill else ())
        elif type(op) is Cast:
            fusion.cast(op)
        elif type(op) is Colour:
            fusion.arithmetic(op)
        elif isinstance(op, PixelOp):
            fusion.pixel_op(op)
        elif type(op) is Displace:
            fusion.displace(op, fusion.fill(op.fill))
        elif type(op) is Barrier:
            fusion.end_pass()
    return fusion.finish(units)


def fuse_map(ops: Iterable[Op], size: Size, channels: int, fill: float, labels: bool) -> Program:
    """For masks (`labels`) and depth maps, which take the geometry and nothing else."""
    fusion = _Fusion(size, None if labels else colours.unchanged(channels))
    for op in ops:
        if type(op) is Warp or type(op) is Displace:
            given = None if op.fill is None else op.fill.mask if labels else op.fill.depth
            values = (fill if given is None else given,) * channels
            if isinstance(op, Warp):
                fusion.warp(op, values)
            else:
                fusion.displace(op, values)
    fusion.end_pass()
    return Program(tuple(fusion.steps), channels, fusion.chain.size, labels)


class _Fusion:
    """The finished steps, and the geometry and colour that wait to become the next one."""

    __slots__ = ("ceiling", "chain", "colour", "steps")

    def __init__(self, size: Size, colour: Colour | None) -> None:
        self.steps: list[Step] = []
        self.chain = Chain(size, labels=colour is None)
        self.colour = colour
        self.ceiling: float | None = None

    def warp(self, op: Warp, fill: Values) -> None:
        if not self.chain.accepts(op):
            self.end_pass()
            enlarges = min(magnification(op.backward, op.size)) >= 1
            if enlarges and op.fill is None and op.antialias == "bilinear":
                op = op._replace(
                    antialias=None
                )  # The same pixels as a warp, which `_joined` takes.
        self.chain.add(op, fill)

    def displace(self, op: Displace, fill: Values) -> None:
        self.end_pass()
        interpolation = "nearest" if self.colour is None else op.interpolation
        self.steps.append(Displace(op.offsets, interpolation, Fill(fill)))

    def end_pass(self) -> None:
        step = self.chain.finish(self.colour, self.ceiling)
        if self.steps and type(last := self.steps[-1]) is Resample:
            self.steps[-1:] = _joined(last, step)
        else:
            self.steps.append(step)
        self.chain = Chain(step.size, self.chain.labels)
        if self.colour is not None:
            self.colour = colours.unchanged(len(self.colour.scale))


class _ImageFusion(_Fusion):
    __slots__ = ("peak", "white")
    colour: Colour

    def __init__(self, size: Size, channels: int, peak: int | None) -> None:
        super().__init__(size, colours.unchanged(channels))
        self.peak = peak
        # Values are known to lie in [0, white], also after a scaled cast to float.
        self.white: float | None = peak
        self.ceiling = peak

    def fill(self, fill: Fill) -> Values:
        if self.peak is None and not 0 <= min(fill.image) <= max(fill.image) <= (self.white or 0):
            self.white = None
        return colours.per_channel(fill.image, len(self.colour.scale), "fill")

    def recolour(self, colour: Colour) -> None:
        self.colour = colours.then(self.colour, colour)
        if self.chain.borders:
            self.chain.recolour(colour)

    def arithmetic(self, op: Colour) -> None:
        self.recolour(op)
        self.peak = None
        only_scales = op.offset == (0.0,) and len(op.scale) == 1 and op.scale[0] > 0
        if self.white is not None and only_scales and (op.mix is None or _averages(op.mix)):
            self.white *= op.scale[0]
        else:
            self.white = None

    def rescale(self, factor: float) -> None:
        if factor != 1:
            self.recolour(colours.scaling(factor))
            self.white = None if self.white is None else self.white * factor

    def cast(self, op: Cast) -> None:
        if op.scale:
            self.rescale((op.peak or 1) / (self.peak or 1))
        fits = op.peak is None or (self.white is not None and self.white <= op.peak + 1e-6)
        if op.peak and not (fits and (self.peak or op.scale or self.white == op.peak)):
            self.peak = op.peak
            self.pixel_op(Quantize(op.peak, op.scale))
            self.white = op.peak
        self.peak = op.peak

    def pixel_op(self, op: PixelOp) -> None:
        channels = len(self.colour.scale)
        bound = op.bind(channels, self.peak)
        if bound is None:
            return
        peak = self.peak or 1
        self.rescale(1 / peak)
        in_range = self.white is not None and self.white <= 1 + 1e-6
        if in_range and (linear := bound.as_colour(channels)) is not None:
            self.recolour(linear)
        else:
            self.end_pass()
            self.steps.append(bound)
            self.colour = colours.unchanged(bound.channels_after(channels))
            in_range = in_range and (bound.keeps_unit_range or self.peak is not None)
            self.ceiling = 1.0 if in_range else None
        self.white = 1.0 if in_range else None
        self.rescale(peak)

    def end_pass(self) -> None:
        super().end_pass()
        self.ceiling = self.white

    def finish(self, units: Units) -> Program:
        if units == "uint8" and self.peak is None and not 0 < (self.white or 0) < 256:
            raise Misuse(
                "dtype=torch.uint8 cannot hold this image, whose values are floats of unknown "
                "range. Drop Normalize or use a float dtype; for floats in [0, 1], end with "
                "ToDtype(torch.uint8, scale=True)."
            )
        if units == "uint8":
            self.rescale(255 / (self.peak or (1 if (self.white or 0) <= 1 + 1e-6 else 255)))
        elif units == "unit" and self.peak:
            self.rescale(1 / self.peak)
        step = self.chain.finish(self.colour, self.ceiling)
        steps = self.steps
        if steps and type(last := steps[-1]) is Resample:
            steps[-1:] = _joined(last, step)
        else:
            steps.append(step)
        return Program(tuple(steps), len(self.colour.scale), step.size, False, self.peak)


def _averages(mix: tuple[Values, ...]) -> bool:
    return all(min(row) >= 0 and sum(row) <= 1 + 1e-6 for row in mix)


def _joined(first: Resample, second: Resample) -> list[Step]:
    """Two passes as one, if the first only resizes and the second only warps its result."""
    if first.matrix or second.filter or not second.matrix or first.colour is None:
        return [first, second]
    assert second.colour is not None
    left, top, right, bottom = second.window
    x, y = first.region[:2]
    step_x = (first.region[2] - x) / first.size[1]
    step_y = (first.region[3] - y) / first.size[0]
    if first.filter is None and second.middle != first.size:
        return [first, second]
    return [
        second._replace(
            window=first.window,
            region=(x + left * step_x, y + top * step_y, x + right * step_x, y + bottom * step_y),
            filter=first.filter,
            ceiling=first.ceiling,
            colour=colours.then(first.colour, second.colour),
        )
    ]
