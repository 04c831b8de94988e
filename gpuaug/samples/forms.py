"""The steps that NumPy code takes with an image, recorded instead of computed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from gpuaug._errors import BadSample, Misuse
from gpuaug.plan.colour import Colour
from gpuaug.plan.draws import Draws
from gpuaug.plan.fuse import fuse_image, peak_of
from gpuaug.plan.ops import Cast, Form, PixelOp, Warp
from gpuaug.plan.pixel_ops import Call

if TYPE_CHECKING:
    from gpuaug.samples.tracks import Plan, Track

_UNSIGNED = {1: np.bool_, 2**8 - 1: np.uint8, 2**16 - 1: np.uint16, 2**32 - 1: np.uint32}


def form_of(track: Track) -> Form:
    """The axes, channels and type that `np.asarray` would give a leaf's pixels."""
    assert track.opened is not None
    header, is_image = track.opened.header, hasattr(track.leaf, "_as_map")
    channels = track.opened.channels if is_image else header.channels
    dtype = track.opened.dtype if is_image else header.dtype
    form, retyped, changed = Form("HW" if channels == 1 else "HWC", channels, dtype), False, False
    for op in track.ops:
        if type(op) is Form:
            form, retyped, changed = op, False, False
        elif type(op) is Cast or type(op) is Colour or isinstance(op, PixelOp):
            retyped, changed = retyped or not isinstance(op, PixelOp), True
    if not changed:
        return form
    program = fuse_image(track.ops, track.start, channels, dtype, "own")
    if retyped:
        form = form._replace(dtype=np.dtype(_UNSIGNED.get(program.peak or 0, np.float32)))
    if program.channels != form.channels:
        form = form._replace(axes="HW" if program.channels == 1 else "HWC")
    return form._replace(channels=program.channels)


def current_form(plan: Plan) -> Form:
    return form_of(plan.settled()[0])


def arranged(planes: np.ndarray, axes: str) -> np.ndarray:
    """CHW values with the dimensions that `axes` lists."""
    real = axes.replace("1", "")
    values = planes.transpose(["CHW".index(axis) for axis in real]) if "C" in real else planes[0]
    return np.expand_dims(values, [at for at, axis in enumerate(axes) if axis == "1"])


class Reform(NamedTuple):
    """Remembers the shape and type of an array that became a leaf."""

    axes: str
    dtype: np.dtype

    def _extend(self, plan: Plan, draws: Draws) -> None:
        plan.ops.append(current_form(plan)._replace(axes=self.axes, dtype=self.dtype))


def spelled_out(key: tuple[Any, ...], axes: str) -> list[tuple[str, Any]]:
    """Each entry of a basic index beside the axis that it acts on; "" for a new one."""
    used = sum(entry is not None and entry is not Ellipsis for entry in key)
    if used > len(axes):
        raise Misuse(f"an index has {used} entries, but the image has {len(axes)} dimensions.")
    rest = (slice(None),) * (len(axes) - used)
    at = next((at for at, entry in enumerate(key) if entry is Ellipsis), len(key))
    remaining = iter(axes)
    return [
        ("" if entry is None else next(remaining), entry)
        for entry in (*key[:at], *rest, *key[at + 1 :])
    ]


class Index(NamedTuple):
    """Slices, new axes, and a choice of channels."""

    key: tuple[Any, ...]

    def _extend(self, plan: Plan, draws: Draws) -> None:
        form, axes = current_form(plan), ""
        rows, columns = range(plan.size[0]), range(plan.size[1])
        channels = list(range(form.channels))
        for axis, entry in spelled_out(self.key, form.axes):
            if axis == "H":
                rows = rows[entry]
            elif axis == "W":
                columns = columns[entry]
            elif axis == "C":
                channels = _chosen(channels, entry, plan)
            axes += "" if isinstance(entry, int) else axis or "1"
        if not (rows and columns and channels):
            raise BadSample(
                f"the slice {self.key} leaves nothing of an image of size {plan.size} (height, "
                "width). Check its bounds.",
                plan.source,
            )
        _take(plan, rows, columns)
        if channels != list(range(form.channels)):
            mix = tuple(tuple(float(c == k) for k in range(form.channels)) for c in channels)
            plan.ops += (Colour((1.0,), mix=mix), Cast(peak_of(form.dtype), scale=False))
        plan.ops.append(form._replace(axes=axes, channels=len(channels)))


def _chosen(channels: list[int], entry: Any, plan: Plan) -> list[int]:
    try:
        return np.atleast_1d(np.array(channels)[entry]).tolist()
    except IndexError as error:
        problem = f"channel {entry} was asked of an image with {len(channels)}. Check its mode."
        raise BadSample(problem, plan.source) from error


def _take(plan: Plan, rows: range, columns: range) -> None:
    x, y = columns.start + 0.5 - columns.step / 2, rows.start + 0.5 - rows.step / 2
    backward, size = (columns.step, 0.0, x, 0.0, rows.step, y), (len(rows), len(columns))
    whole = abs(rows.step) == 1 == abs(columns.step)
    plan.warp(Warp(backward, size, "exact" if whole else "nearest"))


class Transpose(NamedTuple):
    """`order` as for `numpy.transpose`; or the axis `moved` to a new place."""

    order: tuple[int, ...] = ()
    moved: tuple[int, int] | None = None

    def _extend(self, plan: Plan, draws: Draws) -> None:
        form = current_form(plan)
        # Each dimension's length is its position, which lets NumPy check and apply the order.
        probe = np.empty(range(len(form.axes)))
        try:
            turned = np.moveaxis(probe, *self.moved) if self.moved else probe.transpose(*self.order)
        except ValueError as error:
            raise BadSample(
                f"an image with the axes {form.axes} cannot be transposed by "
                f"{self.moved or self.order}: {error}. Check that it has the channels you expect.",
                plan.source,
            ) from error
        axes = "".join(form.axes[position] for position in turned.shape)
        if axes.index("W") < axes.index("H"):
            plan.warp(Warp((0.0, 1.0, 0.0, 1.0, 0.0, 0.0), plan.size[::-1]))
            axes = axes.translate(str.maketrans("HW", "WH"))
        plan.ops.append(form._replace(axes=axes))


class AsType(NamedTuple):
    """To a float type, uint8, uint16, or a signed type that holds the values."""

    dtype: np.dtype

    def _extend(self, plan: Plan, draws: Draws) -> None:
        form = current_form(plan)
        plan.ops.append(Cast(peak_of(self.dtype), scale=False))
        if self.dtype.kind == "i" and form.dtype.kind == "f":
            plan.ops.append(Call(_truncated, b"", plan.source))
        plan.ops.append(form._replace(dtype=self.dtype))


def _truncated(pixels: torch.Tensor) -> torch.Tensor:
    # float32 must not turn a whole 7 into 6.9999995, and that into 6.
    return (pixels * (1 + 2.0**-20)).trunc()


class Arithmetic(NamedTuple):
    """`image * scale + offset`, one of which is made from `operand`, with a float result."""

    scale: Any
    offset: Any
    operand: Any
    in_place: bool

    def _extend(self, plan: Plan, draws: Draws) -> None:
        form = current_form(plan)
        shape = np.shape(self.operand)
        lined_up = zip(reversed(form.axes), reversed(shape), strict=False)
        if len(shape) > len(form.axes) or any(
            length != 1 and (axis != "C" or length != form.channels) for axis, length in lined_up
        ):
            raise Misuse(
                f"constants of shape {shape} do not line up with the {form.channels} channel(s) "
                f"of an image whose axes are {form.axes}. Reshape them, or check the image's mode.",
                plan.source,
            )
        scale, offset = (tuple(np.ravel(v).astype(float).tolist()) for v in self[:2])
        dtype = form.dtype if self.in_place else np.result_type(form.dtype, self.operand)
        dtype = dtype if dtype.kind == "f" else np.dtype(np.float64)
        gain, shift = form.gain * scale[0], form.shift * scale[0] + offset[0]
        plan.ops += (Colour(scale, offset), Form(form.axes, form.channels, dtype, gain, shift))
