"""The steps that NumPy code takes with an image, recorded instead of computed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from gpuaug._errors import BadSample, Misuse
from gpuaug.codecs import pixel_format
from gpuaug.plan import geometry
from gpuaug.plan.fuse import peak_of
from gpuaug.plan.ops import (
    TRANSPOSED,
    ArrayForm,
    Cast,
    Colour,
    Edge,
    Fill,
    PixelOp,
    Present,
    Values,
    Warp,
    orientation,
)
from gpuaug.plan.rows import Unalike, common
from gpuaug.plan.steps.function import Call, Portable
from gpuaug.plan.steps.ranges import Clamp
from gpuaug.samples.calls import recorder
from gpuaug.samples.tracks import Plan, Track

LUMA = (0.299, 0.587, 0.114)
_UNSIGNED = {1: np.bool_, 2**8 - 1: np.uint8, 2**16 - 1: np.uint16, 2**32 - 1: np.uint32}


def form_of(track: Track) -> ArrayForm:
    """The axes, channels and type that `np.asarray` would give a track's leaves, all alike."""
    stored: Sequence[Any] = track.sources
    if track.leaf._kind != "image":  # Steps that were recorded before its marking saw an image.
        reading = track.leaf._read_before
        channels, dtype = common([pixel_format(source.header, reading) for source in stored])
    else:
        channels, dtype = common([(each.channels, each.dtype) for each in stored])
    form, peak = ArrayForm("HW" if channels == 1 else "HWC", channels, dtype), peak_of(dtype)
    follows_tensors = getattr(track.leaf, "_marks_stand_in", getattr(track.leaf, "_stands_in", 0))
    for rows, op in track.ops:
        before = form
        if type(op) is ArrayForm:
            form = op
        elif type(op) is Present and follows_tensors:
            usual = "HW" if form.channels == 1 else "HWC"
            form = form._replace(axes="CHW" if op.kind == "tensor" else usual)
        elif type(op) is Cast or type(op) is Colour:
            peak = op.peak if type(op) is Cast else None
            form = form._replace(dtype=np.dtype(_UNSIGNED.get(peak or 0, np.float32)))
        step = op.bind(form.channels, peak) if isinstance(op, PixelOp) else op
        if isinstance(step, PixelOp | Colour):
            channels = step.channels_after(form.channels)
            if channels != form.channels:
                axes = "CHW" if form.axes == "CHW" else "HW" if channels == 1 else "HWC"
                form = form._replace(axes=axes, channels=channels)
        if len(rows) < len(track.leaves) and form[:3] != before[:3]:
            return _form_of_parts(track, np.isin(range(len(track.leaves)), rows))
    return form


def _form_of_parts(track: Track, takes: ndarray) -> ArrayForm:
    """Rows that a step parts may come together again, and a split would repeat costly steps."""
    one, other = (form_of(track.take(rows.nonzero()[0])) for rows in (takes, ~takes))
    if any(isinstance(field, ndarray) for field in (*one, *other)) or one != other:
        raise Unalike(takes.tolist())
    return one


def current_form(plan: Plan) -> ArrayForm:
    return form_of(plan.tracks[0])


def shape_of(track: Track, axes: str | None = None) -> tuple[int, ...]:
    """That of the first row. `axes` are for a map whose operations do not give its form."""
    axes, channels = (axes, track.sources[0].channels) if axes else form_of(track)[:2]
    height, width = track.sizes[0].tolist()
    return tuple({"H": height, "W": width, "C": channels, "1": 1}[axis] for axis in axes)


def channels_last(array: ndarray, axes: str) -> ndarray:
    """An array with those axes as (H, W, C)."""
    real = axes.replace("1", "")
    pixels = array.squeeze(tuple(at for at, axis in enumerate(axes) if axis == "1"))
    return np.atleast_3d(pixels.transpose([real.index(axis) for axis in "HWC"[: len(real)]]))


def arranged(planes: np.ndarray, form: ArrayForm) -> np.ndarray:
    """CHW values as an array of that form."""
    if form.dtype.kind != "f" and planes.dtype.kind == "f":
        planes = np.rint(planes)
    real = form.axes.replace("1", "")
    values = planes.transpose(["CHW".index(axis) for axis in real]) if "C" in real else planes[0]
    values = values[tuple(None if axis == "1" else slice(None) for axis in form.axes)]
    return np.array(values, form.dtype, order="C")


@recorder
def reform(plan: Plan, *, axes: str, dtype: np.dtype) -> None:
    """Remembers the shape and type of an array that became a leaf."""
    if dtype.kind == "b":  # It is held as 0 and 255.
        plan.add(Cast(1, scale=True))
    plan.add(ArrayForm(axes, plan.tracks[0].sources[0].channels, dtype))


@recorder
def present(plan: Plan, *, kind: Any, lays_out: bool = False) -> None:
    """Makes it a "pil" image, an "array" or a "tensor"; if it `lays_out`, with the usual axes."""
    form = current_form(plan)
    axes = "CHW" if kind == "tensor" else "HWC" if form.channels > 1 else "HW"
    plan.add(Present(kind), form._replace(axes=axes) if lays_out else form)


def read_bits(plan: Plan) -> None:
    """scikit-image and Pillow give a black-and-white file as booleans."""
    if common([source.header.one_bit for source in plan.tracks[0].sources]):
        plan.add(Cast(1, scale=True), ArrayForm("HW", 1, np.dtype(bool)))


def holds_indices(track: Track) -> bool:
    """Whether it was opened as Pillow opens a file with a palette, which is never blended."""
    leaf = track.leaf
    reading = leaf._reading if leaf._kind == "image" else leaf._read_before
    return bool(reading.part) and common([each.header.has_palette for each in track.sources])


def fill_of(plan: Plan, values: Values | None) -> Fill:
    """A call's fill, which is a mask's too, in its stored units. With none, a mask has its own."""
    form, stored = current_form(plan), np.zeros(len(plan))
    if values is None and not np.any(form.shift):
        return Fill()
    values = values or (0.0,)
    np.divide(values[0] - form.shift, form.gain, out=stored, where=form.gain != 0)
    is_whole = np.isclose(stored, np.rint(stored), rtol=0, atol=1e-3)
    return Fill(values, np.where(is_whole, np.rint(stored), stored), stored)


@recorder
def pad(plan: Plan, before: ndarray, after: ndarray, *, fill: Values | None, edge: Edge) -> None:
    """`before` is the padding at the (left, top), and `after` at the (right, bottom)."""
    sizes = plan.sizes + (before + after)[:, ::-1]
    backward = geometry.scaling(len(plan), shift=-before)
    plan.add(Warp(backward, sizes, "exact", None, fill_of(plan, fill), edge))


@recorder
def clip(plan: Plan, bounds: ndarray, *, floats: bool) -> None:
    if floats and (form := current_form(plan)).dtype.kind != "f":
        plan.add(Cast(None, scale=False), form._replace(dtype=np.dtype(np.float64)))
    plan.add(Clamp(bounds))


def choose_channels(plan: Plan, channels: Sequence[int], axes: str | None = None) -> None:
    form = current_form(plan)
    if list(channels) != list(range(form.channels)):
        mix = tuple(tuple(float(c == k) for k in range(form.channels)) for c in channels)
        plan.add(Colour((1.0,), mix=mix), Cast(peak_of(form.dtype), scale=False))
    axes = axes or ("HW" if len(channels) == 1 else "HWC")
    plan.add(form._replace(axes=axes, channels=len(channels)))


def make_grey(plan: Plan, weights: Sequence[float] = LUMA) -> None:
    """Alpha, if there is any, is dropped."""
    form = current_form(plan)
    grey = Colour((1.0,), mix=((*weights, 0.0)[: form.channels],))
    plan.add(grey, Cast(peak_of(form.dtype), scale=False), form._replace(axes="HW", channels=1))


@recorder
def turn(plan: Plan, codes: ndarray) -> None:
    """Flips and quarter turns, by EXIF's codes."""
    plan.add(orientation(codes, plan.sizes))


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
        choose_channels(plan, channels, axes)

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


@recorder
def transpose(plan: Plan, *, order: tuple[int, ...] = (), moved: Any = None) -> None:
    """`order` as for `numpy.transpose`; or the axis `moved` to a new place."""
    form = current_form(plan)
    # Each dimension's length is its position, which lets NumPy check and apply the order.
    probe = np.empty(range(len(form.axes)))
    try:
        turned = np.moveaxis(probe, *moved) if moved else probe.transpose(*order)
    except ValueError as error:
        raise BadSample(
            f"an image with the axes {form.axes} cannot be transposed by {moved or order}: "
            f"{error}. Check that it has the channels you expect.",
            plan.source,
        ) from error
    axes = "".join(form.axes[position] for position in turned.shape)
    if axes.index("W") < axes.index("H"):
        plan.add(orientation(TRANSPOSED, plan.sizes))
        axes = axes.translate(str.maketrans("HW", "WH"))
    plan.add(form._replace(axes=axes))


@recorder
def astype(plan: Plan, *, dtype: np.dtype) -> None:
    """To a float type, uint8, uint16, or a signed type that holds the values."""
    form = current_form(plan)
    plan.add(Cast(peak_of(dtype), scale=False))
    if dtype.kind == "i" and form.dtype.kind == "f":
        plan.add(Call(Portable(_truncated), np.zeros(len(plan), int)))
    plan.add(form._replace(dtype=dtype))


def _truncated(pixels: torch.Tensor) -> torch.Tensor:
    # float32 must not turn a whole 7 into 6.9999995, and that into 6.
    return (pixels * (1 + 2.0**-20)).trunc()


LINEAR: dict[np.ufunc, Callable[[ndarray, bool], tuple[Any, Any]]] = {
    np.add: lambda numbers, first: (1, numbers),
    np.subtract: lambda numbers, first: (1, -numbers) if first else (-1, numbers),
    np.multiply: lambda numbers, first: (numbers, 0),
    np.true_divide: lambda numbers, first: (1 / numbers, 0),
}
"""The scale and offset that constants stand for, by whether the image comes first."""


@recorder
def arithmetic(
    plan: Plan, scale: ndarray, offset: ndarray, *, shape: tuple[int, ...], kind: np.dtype | None
) -> None:
    """`image * scale + offset`, by constants of that `shape` and `kind`, with a float result."""
    form = current_form(plan)
    lined_up = zip(reversed(form.axes), reversed(shape), strict=False)
    if len(shape) > len(form.axes) or any(
        length != 1 and (axis != "C" or length != form.channels) for axis, length in lined_up
    ):
        raise Misuse(
            f"constants of shape {shape} do not line up with the {form.channels} channel(s) "
            f"of an image whose axes are {form.axes}. Reshape them, or check the image's mode.",
            plan.source,
        )
    scale, offset = (values.astype(float).reshape(len(plan), -1) for values in (scale, offset))
    dtype = np.result_type(form.dtype, kind or form.dtype)
    dtype = dtype if dtype.kind == "f" else np.dtype(np.float64)
    gain, shift = form.gain * scale[:, 0], form.shift * scale[:, 0] + offset[:, 0]
    plan.add(Colour(scale, offset), ArrayForm(form.axes, form.channels, dtype, gain, shift))
