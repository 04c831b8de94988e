"""The leaves that take the geometry and no change of colour: masks and depth maps."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuaug._errors import BadSample, Misuse
from gpuaug.codecs.types import Reading
from gpuaug.plan.fuse import fuse_maps
from gpuaug.plan.ops import ArrayForm, Cast, Displace, Warp
from gpuaug.plan.passes import BILINEAR
from gpuaug.samples import sources
from gpuaug.samples.arrays import forms, formulas, marking
from gpuaug.samples.arrays.arraylike import ArrayLike
from gpuaug.samples.arrays.family import Pending
from gpuaug.samples.arrays.formulas import Formula
from gpuaug.samples.arrays.torchlike import numpy_dtype
from gpuaug.samples.calls import say_computed
from gpuaug.samples.jobs import Job, Results, check_label_fits
from gpuaug.samples.leaves import Image, PixelLeaf
from gpuaug.samples.sources import InMemory, as_array, as_file
from gpuaug.samples.tracks import Recorder, Track, is_costly, outline, rerooted

_PLAIN_LABELS, _PLANES = Reading("labels"), Reading("labels", part="all")
_SAME = Formula()
_DEPTH_READINGS = {None: Reading("depth"), "bilinear": Reading("depth"), "nearest": _PLAIN_LABELS}
_MASK_DTYPES = (
    torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool,
    torch.float32, torch.float64, torch.float16, torch.bfloat16,
)  # fmt: skip


class Map(ArrayLike, PixelLeaf):
    """What masks and depth maps share. As an array, one is (H, W) however it is batched."""

    _kind = "map"
    _fill: float
    _dtype = torch.float32
    _channel_dim = False
    _axes = "HW"
    _marks_stand_in = False
    _is_bytes = True
    """Whether NumPy would still have it as uint8, if its file holds that."""
    _axis_count = 0
    """0 until its recorded steps say what array it is. Before that, they may speak of an image."""

    def _as_array(self, axes: str | None = None) -> Any:
        if self._axis_count and not axes:
            return self
        axes = axes or self._axes
        leaf = forms.reform(self, axes=axes, dtype=numpy_dtype(self._dtype))
        return leaf._with(_axis_count=len(axes), _rearranged=axes != self._axes)

    def _with_three_axes(self, is_first: bool = False) -> Any:
        """For code that knew it with its channel, before it was marked."""
        if (self._axis_count or len(self._axes)) > 2:
            return self
        axes = "1HW" if is_first or self._channel_dim else "HW1"
        return self._as_array(axes)._with(_channel_dim=True)

    def _step(self, step: Recorder, **known: Any) -> Any:
        leaf = super()._step(step, **known)
        key = step.key if isinstance(step, forms.Index) else ()
        if added := sum((entry is None) - isinstance(entry, int) for entry in key):
            leaf._axis_count += added
            leaf._channel_dim = leaf._axis_count > 2
        return leaf

    def __getitem__(self, key: Any) -> Any:
        entries = key if type(key) is tuple else (key,)
        used = [type(entry) for entry in entries if entry is not None and entry is not Ellipsis]
        is_lone = used == [int] and type(entries[0]) is int
        # Our ToTensor adds no axis to a map, but the code that follows may count on one.
        is_first = (is_lone or used[2:] == [slice]) and self._is_tensor()
        leaf = self._with_three_axes(is_first) if is_first or len(used) == 3 else self
        return ArrayLike.__getitem__(leaf, key)

    def _can_index(self, entries: tuple[Any, ...]) -> bool:
        """Only geometry reaches a map, so a choice among its channels is computed."""
        if not super()._can_index(entries):
            return False
        spelled = forms.spelled_out(entries, self._form().axes) if self._axes != "HW" else []
        return all(entry == slice(None) for axis, entry in spelled if axis == "C")

    def transpose(self, *axes: Any, **method: Any) -> Any:
        leaf = self._with_three_axes() if np.size(axes) == 3 else self
        return ArrayLike.transpose(leaf, *axes, **method)

    def squeeze(self, axis: Any = None, *, dim: Any = None) -> Any:
        if self._rearranged or self._axes != "HW":
            return super().squeeze(axis, dim=dim)
        return self._with(_channel_dim=False)

    def _skipped_scaling(self) -> bool:
        return any(type(op) is Cast and op.scale for _, op in outline(self).ops)

    def _arithmetic(self, *_: Any) -> None:
        return None

    def _cast(self, dtype: np.dtype) -> Any:
        return self._with(_is_bytes=False) if dtype.kind == "f" else None

    def _shape(self, track: Track) -> tuple[int, ...]:
        return forms.shape_of(track, None if self._axis_count else self._axes)

    def _array(self) -> np.ndarray:
        values = super()._array()
        axes = self._form().axes if self._axis_count else self._axes
        planes = values.reshape(-1, *values.shape[-2:])
        return forms.arranged(planes, ArrayForm(axes, len(planes), values.dtype))

    def _take_over(self, other: Any, reading: Reading) -> None:
        kept = "_axis_count", "_rearranged", "_revalued", "_is_bytes"
        for name in kept if isinstance(other, Map) else ():
            setattr(self, name, getattr(other, name))
        self._marks_stand_in = getattr(other, "_marks_stand_in", other._stands_in)
        super()._take_over(other, reading)
        self._dialect = getattr(other, "_dialect", None)


class Mask(Map):
    """A map of class ids, which takes the geometry with nearest sampling and nothing else.

    It is batched as (B, H, W), or (B, 1, H, W) with `channel_dim`, on the device. `remap` maps
    ids or RGB triples to ids; a value that it lacks becomes `default`, or else is an error.
    `threshold` makes 1 of the values above it and 0 of the rest. `fill` is the id, after
    remapping, shown off the canvas. With `channel_axis`, 0 or -1, it keeps all its channels and is
    batched as (B, C, H, W); a one-hot or multi-label array does so unasked.
    """

    _keeps_formulas = True
    _planes: Any = None
    """An array of alike channels, which is grey unless its batch shows it to be multi-label."""

    def __init__(
        self,
        source: Any,
        *,
        fill: float = 0,
        remap: Mapping[Any, int] | None = None,
        threshold: float | None = None,
        dtype: torch.dtype = torch.int64,
        channel_dim: bool = False,
        default: int | None = None,
        channel_axis: int | None = None,
    ) -> None:
        reading, formula = _PLAIN_LABELS, _SAME
        if remap is not None or threshold is not None or default is not None:
            reading = Reading("labels", _pairs(remap, default), threshold)
        if isinstance(source, Mask):  # Marking it again keeps the options that are not given anew.
            source = source._copy()
            fill, channel_dim = fill or source._fill, channel_dim or source._channel_dim
            dtype, self._axes = source._dtype if dtype is torch.int64 else dtype, source._axes
            if reading is _PLAIN_LABELS:
                reading, self._planes = source._reading, source._planes
            elif source._revalued:
                source = source._computed("A remap or threshold after arithmetic")
            else:
                reading = reading._replace(part=source._reading.part)
        if dtype not in _MASK_DTYPES:
            raise Misuse(f"A mask's dtype must be one of {_MASK_DTYPES}, not {dtype!r}.")
        check_label_fits(fill, dtype, "fill")
        self._fill, self._dtype, self._channel_dim = fill, dtype, channel_dim
        # A float target, or a threshold within (0, 1), is meant for values scaled to [0, 1].
        scaled = dtype.is_floating_point if reading is _PLAIN_LABELS else 0 < (threshold or 0) < 1
        if channel_axis is not None or (reading is _PLAIN_LABELS and self._are_planes(source)):
            reading = self._with_planes(source, reading, channel_axis)
        if isinstance(source, Image):
            source, reading, formula = marking.as_labels(source, reading, scaled)
        if not isinstance(source, PixelLeaf):
            self._read(source, reading)
            return
        self._take_over(source, reading)
        if formula.terms or self._axis_count:
            step = formulas.Relabel(formula, dtype, own_fill=not fill)
            self.__dict__ = self._then(step).__dict__
        if formula.terms:
            self._revalued, self._is_bytes = True, _gives_bytes(formula, np.uint8)

    def _are_planes(self, source: Any) -> bool:
        """Whether an array's channels can only be those of a one-hot or multi-label target."""
        if isinstance(source, Image) and isinstance(source._source, InMemory):
            pixels = source._source.pixels
            return pixels.shape[2] > 4 and source._form().channels > 4
        if not (isinstance(source, np.ndarray | torch.Tensor) and source.ndim == 3):
            return False
        pixels = sources.channels_last(source, _PLANES)
        if pixels.shape[2] == 1 or (pixels.shape[2] <= 4 and pixels.max() > 1):
            return False
        is_grey = pixels.shape[2] in (3, 4) and (pixels[..., 1:3] == pixels[..., :1]).all()
        self._planes = source if is_grey and (pixels[..., 3:] == 1).all() else None
        return self._planes is None

    def _with_planes(self, source: Any, reading: Reading, axis: int | None) -> Reading:
        if axis not in (None, 0, 2, -1) or reading.remap:
            raise Misuse(f"channel_axis must be 0 or -1, not {axis!r}, and takes no remap.")
        is_first = axis == 0 and as_file(source) is None
        if axis is None and not isinstance(source, Image):
            is_first = sources.channels_last(source, _PLANES).shape != tuple(source.shape)
        self._axes, self._channel_dim = "CHW" if is_first else "HWC", True
        is_read = axis is None or isinstance(source, PixelLeaf)
        return reading._replace(part="all", channel_axis=None if is_read else -bool(axis))

    def _matched(self, leaves: Sequence[Any]) -> Sequence[Any]:
        if all(leaf._axes == "HW" for leaf in leaves):
            return leaves
        return [each if each._planes is None else each._widened() for each in leaves]

    def _widened(self) -> Mask:
        root = self._with(_planes=None, _history=None)
        root._read(self._planes, root._with_planes(self._planes, _PLAIN_LABELS, None))
        return root._with_history(rerooted(self._copy()._history, root))

    def _cast(self, dtype: np.dtype) -> Any:
        """Between types that keep every id, only the batch's type changes."""
        wanted = torch.from_numpy(np.empty(0, dtype)).dtype
        keeps = dtype.kind == "f" or (dtype.kind in "iu" and not self._dtype.is_floating_point)
        if not keeps or wanted not in _MASK_DTYPES or self._dtype is torch.bool:
            return None
        return self._step(formulas.Relabel(_SAME, wanted), _dtype=wanted, _is_bytes=dtype == "B")

    def _lent(self, use: str) -> np.ndarray:
        self._computed(use)
        self._family.narrow()
        return self._family.pixels(self._views)

    def _evaluated(self, pending: Pending) -> Mask:
        own, formula = numpy_dtype(self._dtype), pending.formula
        if formula.multiplies_by(255) and not self._revalued and self._skipped_scaling():
            raise Misuse(
                "a Mask keeps its ids where ToTensor or a warp would scale them to [0, 1], so "
                "`* 255` has nothing to undo. Delete it, or mark the mask after that line.",
                self._name(),
            )
        dtype = torch.from_numpy(formula(np.empty(0, own))).dtype
        if dtype is torch.float64 and formula.terms[-1].function is not formulas.converted:
            dtype = torch.float32
        dtype = dtype if dtype in _MASK_DTYPES else torch.int64
        step = formulas.Relabel(formula.after(_SAME.then(formulas.converted, own)), dtype)
        is_bytes = _gives_bytes(formula, np.uint8 if self._is_bytes else own)
        return self._step(step, _dtype=dtype, _revalued=True, _is_bytes=is_bytes)

    def _holding(self, array: np.ndarray, axes: str) -> Mask:
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        if array.dtype.kind in "iu" and self._dtype is torch.int64:  # It may have been lent.
            dtype = self._dtype
        mask = Mask(
            forms.channels_last(array, axes),
            fill=self._fill,
            dtype=dtype if dtype in _MASK_DTYPES else torch.int64,
            channel_dim=self._channel_dim,
            channel_axis=None if self._axes == "HW" else -1,
        )
        return mask._as_array(axes)._with(
            _rearranged=self._rearranged, _is_bytes=array.dtype == "B"
        )

    def _place(self) -> tuple[Any, ...]:
        return self._view, self._orient, self._channel_dim

    def _likeness(self) -> Hashable:
        return Mask, self._orient, repr(self._fill), self._dtype, self._reading, self._read_before

    def _look(self) -> tuple[Any, ...]:
        return "mask", float(self._fill)

    def _job(self, track: Track, dtype: torch.dtype, results: Results) -> Job:
        programs = fuse_maps(track.ops, track.start, track.channels, self._fill, True)
        for fill in set(programs.passes.borders[2].ravel().tolist()):
            check_label_fits(fill, self._dtype, "fill")
        return Job.of(programs, track, self._dtype, results)


def _gives_bytes(formula: Formula, dtype: Any) -> bool:
    try:
        return formula(np.empty(0, dtype)).dtype == np.uint8
    except OverflowError:
        return False


def _pairs(remap: Mapping[Any, int] | None, default: int | None) -> Any:
    if remap is None and default is None:
        return None
    if remap is None:
        raise Misuse("default is the id for values that remap lacks. Give Mask a remap too.")
    if not isinstance(remap, Mapping):
        raise TypeError(
            f"remap must be a dict from ids or RGB triples to ids, not {type(remap).__name__}. "
            "For a look-up table, pass dict(enumerate(table))."
        )
    others = () if default is None else ((None, operator.index(default)),)
    return others + tuple(
        (tuple(map(int, key)) if isinstance(key, tuple) else int(key), operator.index(value))
        for key, value in remap.items()
    )


class Masks(PixelLeaf):
    """(N, H, W) instance masks. They are batched as a list of uint8 tensors on the device."""

    _kind = "masks"

    def __init__(self, stack: Any) -> None:
        if isinstance(stack, list | tuple):
            stack = [as_array(mask) for mask in stack]
        masks = as_array(stack)
        if masks.size == 0 and masks.ndim != 3:
            masks = np.zeros((0, 0, 0), np.uint8)  # It takes its size from the sample's image.
        if masks.ndim != 3:
            raise BadSample(f"Masks takes shape (N, H, W), not {masks.shape}. For ids, use Mask.")
        narrow = masks.view(np.uint8) if masks.dtype == bool else masks.astype(np.uint8, copy=False)
        if masks.dtype.itemsize > 1 and not np.array_equal(narrow, masks):
            raise BadSample("Masks holds values that uint8 cannot. Threshold them to 0 and 1.")
        self._source = InMemory(narrow.transpose(1, 2, 0), "<instance masks>")
        self._reading = _PLAIN_LABELS

    def _likeness(self) -> Hashable:
        return Masks

    @property
    def shape(self) -> tuple[int, ...]:
        track = self._track()
        return track.sources[0].channels, *track.sizes[0].tolist()

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> Any:
        """A choice of objects is recorded, unless a step may have drawn by what they were."""
        source: Any = self._source
        rows = None
        if type(key) is not tuple and type(source) is InMemory and not is_costly(self._history):
            rows = np.arange(source.channels)[as_array(key) if torch.is_tensor(key) else key]
        if rows is None or rows.ndim != 1:
            say_computed("Indexing instance masks")
            return self._array()[key]
        root = self._with(_source=InMemory(source.pixels[..., rows], source.name), _history=None)
        return root._with_history(rerooted(self._history, root))

    def _row_count(self) -> int | None:
        return self._source.channels if isinstance(self._source, InMemory) else None

    def _job(self, track: Track, dtype: torch.dtype, results: Results) -> Job:
        programs = fuse_maps(track.ops, track.start, track.channels, 0, labels=True)
        return replace(Job.of(programs, track, torch.uint8, results), stacks=False)


class Depth(Map):
    """A continuous map. It takes the geometry alone, and is batched as (B, 1, H, W) float32.

    `interpolation` is "nearest", which keeps holes apart from depths, or "bilinear", which blends
    as the transforms do. The default is the latter, with a warning if it blends a hole or the fill.
    """

    _interpolation: str | None

    def __init__(self, source: Any, *, fill: float = 0.0, interpolation: str | None = None) -> None:
        if isinstance(source, Depth):
            source = source._copy()
            fill, interpolation = fill or source._fill, interpolation or source._interpolation
        if interpolation not in _DEPTH_READINGS:
            raise Misuse(f"interpolation must be 'nearest' or 'bilinear', not {interpolation!r}.")
        self._fill, self._interpolation = float(fill), interpolation
        source = marking.as_depths(source) if isinstance(source, Image) else source
        if isinstance(source, PixelLeaf):
            self._take_over(source, _DEPTH_READINGS[interpolation])
        else:
            self._read(source, _DEPTH_READINGS[interpolation])

    def _likeness(self) -> Hashable:
        return Depth, self._orient, repr(self._fill), self._interpolation  # A NaN equals nothing.

    def _look(self) -> tuple[Any, ...]:
        return ("depth",)

    def _holding(self, array: np.ndarray, axes: str) -> Depth:
        options: Any = {"fill": self._fill, "interpolation": self._interpolation}
        return Depth(forms.channels_last(array, axes), **options)._as_array(axes)

    def _job(self, track: Track, dtype: torch.dtype, results: Results) -> Job:
        if (channels := np.array([each.header.channels for each in track.sources])).max() > 1:
            raise BadSample(
                f"a depth map has one channel, but this has {channels[0]}. Decode its colours to "
                "distances first, or load it as a gpuaug.Image.",
                track.sources[0].name,
            )
        is_nearest = self._interpolation == "nearest"
        ops = [(rows, _with_depth_fill(op)) for rows, op in track.ops] if is_nearest else track.ops
        programs = fuse_maps(ops, track.start, channels, self._fill, labels=is_nearest)
        job, passes = Job.of(programs, track, torch.float32, results), programs.passes
        blends = passes.filter.any() or (passes.sampling >= BILINEAR).any() or programs.steps
        if self._interpolation is None and blends:
            # A border that runs along the pixels' edges is not blended.
            to_frame, bounds, _ = passes.borders
            if programs.steps or (to_frame.round(6) % 1).any() or (bounds.round(6) % 1).any():
                sources.warn_of_blended_depth("the fill at its edges")
            job.sources = [sources.WatchedForHoles(source, self._fill) for source in job.sources]
        return job


def _with_depth_fill(op: Any) -> Any:
    """Nearest sampling takes a step's fill for masks."""
    has_fill = isinstance(op, Warp | Displace) and op.fill is not None
    return op._replace(fill=op.fill._replace(mask=op.fill.depth)) if has_fill else op
