"""The steps that NumPy code takes with an image, recorded instead of computed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuaug._errors import BadSample, Misuse
from gpuaug.plan import geometry
from gpuaug.plan.fuse import peak_of
from gpuaug.plan.ops import TRANSPOSED, ArrayForm, Cast, Colour, PixelOp, Warp, orientation
from gpuaug.plan.rows import Unalike, common
from gpuaug.plan.steps.function import Call, Portable
from gpuaug.samples.tracks import Plan, Track

_UNSIGNED = {1: np.bool_, 2**8 - 1: np.uint8, 2**16 - 1: np.uint16, 2**32 - 1: np.uint32}


def form_of(track: Track) -> ArrayForm:
    """The axes, channels and type that `np.asarray` would give a track's leaves, all alike."""
    stored: Sequence[Any] = track.sources
    if track.leaf._kind != "image":
        stored = [source.header for source in stored]
    channels, dtype = common([(each.channels, each.dtype) for each in stored])
    form, peak = ArrayForm("HW" if channels == 1 else "HWC", channels, dtype), peak_of(dtype)
    for rows, op in track.ops:
        before = form
        if type(op) is ArrayForm:
            form = op
        elif type(op) is Cast or type(op) is Colour:
            peak = op.peak if type(op) is Cast else None
            form = form._replace(dtype=np.dtype(_UNSIGNED.get(peak or 0, np.float32)))
        step = op.bind(form.channels, peak) if isinstance(op, PixelOp) else op
        if isinstance(step, PixelOp | Colour):
            channels = step.channels_after(form.channels)
            if channels != form.channels:
                form = form._replace(axes="HW" if channels == 1 else "HWC", channels=channels)
        if len(rows) < len(track.leaves) and form[:3] != before[:3]:
            raise Unalike(np.isin(range(len(track.leaves)), rows).tolist())
    return form


def current_form(plan: Plan) -> ArrayForm:
    return form_of(plan.tracks[0])


def arranged(planes: np.ndarray, form: ArrayForm) -> np.ndarray:
    """CHW values as an array of that form."""
    if form.dtype.kind != "f" and planes.dtype.kind == "f":
        planes = np.rint(planes)
    real = form.axes.replace("1", "")
    values = planes.transpose(["CHW".index(axis) for axis in real]) if "C" in real else planes[0]
    values = np.expand_dims(values, [at for at, axis in enumerate(form.axes) if axis == "1"])
    return np.array(values, form.dtype, order="C")


class Reform(NamedTuple):
    """Remembers the shape and type of an array that became a leaf."""

    axes: str
    dtype: np.dtype

    def _replay(self, plan: Plan, steps: Sequence[Reform]) -> None:
        plan.add(current_form(plan)._replace(axes=self.axes, dtype=self.dtype))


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

    def _likeness(self) -> Hashable:
        return tuple(slice if type(entry) is slice else repr(entry) for entry in self.key)

    def _replay(self, plan: Plan, steps: Sequence[Index]) -> None:
        form, sizes = current_form(plan), plan.sizes.tolist()
        taken = [step._taken(form, h, w, plan) for step, (h, w) in zip(steps, sizes, strict=True)]
        axes, channels, is_whole = common([each[:3] for each in taken])
        starts, strides, counts = np.array([each[3] for each in taken]).transpose(2, 0, 1)
        backward = geometry.scaling(len(plan), strides, starts + 0.5 - strides / 2)
        plan.add(Warp(backward, counts[:, ::-1], "exact" if is_whole else "nearest"))
        if channels != tuple(range(form.channels)):
            mix = tuple(tuple(float(c == k) for k in range(form.channels)) for c in channels)
            plan.add(Colour((1.0,), mix=mix), Cast(peak_of(form.dtype), scale=False))
        plan.add(form._replace(axes=axes, channels=len(channels)))

    def _taken(self, form: ArrayForm, height: int, width: int, plan: Plan) -> tuple[Any, ...]:
        """The axes and channels left, whether no pixel is skipped, and the columns and rows."""
        axes, rows, columns, channels = "", range(height), range(width), list(range(form.channels))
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
        spans = [(span.start, span.step, len(span)) for span in (columns, rows)]
        return axes, tuple(channels), abs(rows.step) == 1 == abs(columns.step), spans


def _chosen(channels: list[int], entry: Any, plan: Plan) -> list[int]:
    try:
        if isinstance(entry, slice):
            return channels[entry]
        return np.atleast_1d(np.array(channels)[entry]).tolist()
    except IndexError as error:
        problem = f"channel {entry} was asked of an image with {len(channels)}. Check its mode."
        raise BadSample(problem, plan.source) from error


class Transpose(NamedTuple):
    """`order` as for `numpy.transpose`; or the axis `moved` to a new place."""

    order: tuple[int, ...] = ()
    moved: tuple[int, int] | None = None

    def _replay(self, plan: Plan, steps: Sequence[Transpose]) -> None:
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
            plan.add(orientation(TRANSPOSED, plan.sizes))
            axes = axes.translate(str.maketrans("HW", "WH"))
        plan.add(form._replace(axes=axes))


class AsType(NamedTuple):
    """To a float type, uint8, uint16, or a signed type that holds the values."""

    dtype: np.dtype

    def _replay(self, plan: Plan, steps: Sequence[AsType]) -> None:
        form = current_form(plan)
        plan.add(Cast(peak_of(self.dtype), scale=False))
        if self.dtype.kind == "i" and form.dtype.kind == "f":
            plan.add(Call(Portable(_truncated), np.zeros(len(plan), int)))
        plan.add(form._replace(dtype=self.dtype))


def _truncated(pixels: torch.Tensor) -> torch.Tensor:
    # float32 must not turn a whole 7 into 6.9999995, and that into 6.
    return (pixels * (1 + 2.0**-20)).trunc()


class Arithmetic(NamedTuple):
    """`image * scale + offset`, one of which is made from `operand`, with a float result."""

    scale: Any
    offset: Any
    operand: Any
    in_place: bool

    def _likeness(self) -> Hashable:
        kind = getattr(self.operand, "dtype", type(self.operand))
        return (
            np.shape(self.scale),
            np.shape(self.offset),
            np.shape(self.operand),
            str(kind),
            self.in_place,
        )

    def _replay(self, plan: Plan, steps: Sequence[Arithmetic]) -> None:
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
        scale, offset = (
            np.array([s[at] for s in steps], float).reshape(len(plan), -1) for at in (0, 1)
        )
        dtype = form.dtype if self.in_place else np.result_type(form.dtype, self.operand)
        dtype = dtype if dtype.kind == "f" else np.dtype(np.float64)
        gain, shift = form.gain * scale[:, 0], form.shift * scale[:, 0] + offset[:, 0]
        plan.add(Colour(scale, offset), ArrayForm(form.axes, form.channels, dtype, gain, shift))
