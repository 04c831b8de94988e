"""What `__getitem__` returns in place of pixels."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import register_pytree_node

from gpuaug._errors import BadSample, Misuse
from gpuaug.codecs.types import Reading, Source
from gpuaug.plan.fuse import Units, fuse_images, fuse_maps, peak_code
from gpuaug.plan.ops import Displace, Ops, PixelOp, Warp
from gpuaug.plan.passes import BILINEAR, Programs
from gpuaug.samples import sources
from gpuaug.samples.arrays import forms
from gpuaug.samples.arrays.arraylike import ArrayLike
from gpuaug.samples.calls import Deferred, say_computed
from gpuaug.samples.jobs import Job, Results, check_label_fits
from gpuaug.samples.sources import InMemory, as_array, as_file, in_memory, is_pil_image
from gpuaug.samples.tracks import History, Recorder, Recording, Resolver, Track, rerooted
from gpuaug.storage.store import name_of

_IMAGE_READINGS = {
    "RGB": Reading("RGB"),
    "L": Reading("L"),
    "unchanged": Reading("unchanged"),
}
_PLAIN_LABELS = Reading("labels")
_DEPTH_READINGS = {None: Reading("depth"), "bilinear": Reading("depth"), "nearest": _PLAIN_LABELS}
_MASK_DTYPES = (
    torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool,
    torch.float32, torch.float64, torch.float16, torch.bfloat16,
)  # fmt: skip


class Leaf:
    """A part of a sample that transforms act on. A transform copies it, and never changes it."""

    _history: History | None = None
    _view = 0
    _kind: Any
    """How it is batched: as an "image", a "map", "masks", or "listed" or "stacked" numbers."""
    _family: Any = None

    def __init_subclass__(cls) -> None:
        # torchvision's v2 transforms look through their input as a pytree, and would pass over
        # an object that they do not know without a word.
        register_pytree_node(cls, _refuse_foreign_transform, _refuse_foreign_transform)

    def _copy(self) -> Self:
        leaf = object.__new__(type(self))
        leaf.__dict__.update(self.__dict__)
        return leaf

    def _with_history(self, history: History | None) -> Self:
        leaf = self._copy()
        leaf._history = history
        leaf._view = history.view or self._view if history else 0
        return leaf

    def _then(self, step: Recorder) -> Self:
        """This leaf after a step that draws no random numbers."""
        return self._with_history(History(Recording(step, b"", (self._copy(),)), 0))

    def _track(self) -> Track:
        """This leaf as a table of one row."""
        return Resolver().track([self._copy()])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Compute this leaf now, on the CPU, in its own type and units."""
        track = self._track()
        return np.asarray(track.leaf._compute(track)[0], dtype=dtype)

    def _place(self) -> tuple[Any, ...]:
        """Its view, and whatever else the leaves of one column must share before they are read."""
        return (self._view,)

    def _likeness(self) -> Hashable:
        """Equal for leaves that can be planned as one track."""
        raise NotImplementedError

    def _compute(self, track: Track) -> list[np.ndarray]:
        """The values of each of a track's leaves, which are like this one."""
        raise NotImplementedError

    def _look(self) -> tuple[Any, ...]:
        """What `gpuaug.show` is to draw it as."""
        return (self._kind,)

    def _row_count(self) -> int | None:
        """How many objects it has rows for, if it could follow boxes."""
        return None

    def _name(self) -> str | None:
        return None


def _refuse_foreign_transform(leaf: Any, *_: Any) -> Any:
    raise Misuse(
        f"a gpuaug.{type(leaf).__name__} holds no pixels yet, but was given to code that expects "
        "tensors, such as a torchvision transform. Pass that transform to "
        "gpuaug.DataLoader(transform=...), or import it from gpuaug.transforms."
    )


class PixelLeaf(Leaf, Deferred):
    """A leaf with a size of its own."""

    _source: Source | InMemory
    _reading: Reading
    _orient = True
    # For a PIL image that became a leaf with no marking: which image it was, and the image itself
    # if it has a palette, whose indices a later marking as a mask needs. It is () for the
    # images of gpuaug.skimage.
    _unmarked: Hashable = None
    _paletted: Any = None

    def _read(self, source: Any, reading: Reading) -> None:
        self._reading = reading
        file = as_file(source)
        self._source = in_memory(source, reading) if file is None else file

    def _take_over(self, other: PixelLeaf, reading: Reading) -> None:
        """Be `other`'s source under `reading`, with the steps that were recorded on it."""
        source = other._source
        if other._reading.channel_axis is not None and not isinstance(source, InMemory):
            reading = reading._replace(channel_axis=other._reading.channel_axis)
        if other._paletted is not None:
            source = in_memory(other._paletted, reading)
        elif isinstance(source, InMemory) and reading != other._reading:
            pixels = in_memory(source.pixels, reading).pixels
            header, source = source.header, InMemory(pixels, source.name)
            source.header = header  # Recorded steps go by the type that they first met.
        self._source, self._reading, self._orient = source, reading, other._orient
        self._history = rerooted(other._history, self._copy())

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `np.asarray(leaf)`. It reads the file's header, and so waits for storage."""
        return self._shape(self._track())

    def _shape(self, track: Track) -> tuple[int, ...]:
        return tuple(track.sizes[0].tolist())

    def _file_key(self) -> Hashable:
        """Equal for leaves that one read and one decode can serve."""
        source = self._source
        return source if type(source) is str else id(source), self._reading

    def _turns_upright(self, beside_upright_images: bool) -> bool:
        return self._orient and beside_upright_images

    def _place(self) -> tuple[Any, ...]:
        return self._view, self._orient

    def _job(self, track: Track, dtype: torch.dtype, results: Results) -> Job:
        """What renders a track of leaves like this one. `dtype` is that of images."""
        raise NotImplementedError

    def _compute(self, track: Track) -> list[np.ndarray]:
        planes = self._job(track, torch.float32, Results(len(track.leaves))).render_now()
        return [as_array(each if self._kind == "masks" else each[0]) for each in planes]

    def _name(self) -> str:
        return self._source.name if isinstance(self._source, InMemory) else name_of(self._source)

    def __repr__(self) -> str:
        source = self._source
        if isinstance(source, bytes):
            return f"{type(self).__name__}(<{len(source)} bytes>)"
        return f"{type(self).__name__}({self._name()!r})"


def _job(programs: Programs, track: Track, dtype: torch.dtype, results: Results) -> Job:
    return Job(programs, list(track.sources), np.arange(len(track.sources)), dtype, results)


def _channels(track: Track) -> np.ndarray:
    return np.array([source.channels for source in track.sources])


class Image(ArrayLike, PixelLeaf):
    """An image to decode and augment. It is batched as (B, C, H, W) floats on the device.

    `source` is a path, URL, encoded bytes, Hugging Face `{bytes, path}` entry, PIL image, HW or
    HWC array, or CHW tensor. `mode` is "RGB", "L" or "unchanged"; by default files become RGB and
    the rest keep their channels. `orient` applies EXIF orientation. `channel_axis`, 0 or -1, says
    where the channels lie in an array, a tensor, an .npy file or a TIFF of several pages.
    """

    _kind = "image"
    _pil_mode: str | None = None
    """That of a PIL image which was given no `mode`, and so may still become RGB."""

    def __init__(
        self,
        source: Any,
        *,
        mode: str | None = None,
        orient: bool = True,
        channel_axis: int | None = None,
    ) -> None:
        if mode is not None and mode not in _IMAGE_READINGS:
            raise Misuse(f"mode must be 'RGB', 'L' or 'unchanged', not {mode!r}.")
        if channel_axis is not None:
            self._read_along(source, mode, channel_axis)
        elif not isinstance(source, PixelLeaf):
            file = as_file(source)
            self._reading = _IMAGE_READINGS[mode or ("unchanged" if file is None else "RGB")]
            self._source = in_memory(source, self._reading) if file is None else file
            if mode is file is None and type(source) is not np.ndarray and is_pil_image(source):
                self._pil_mode = source.mode
        elif isinstance(source, Image) and mode is None:
            self.__dict__.update(source._copy().__dict__, _unmarked=None)
        else:
            self._read(np.asarray(source), _IMAGE_READINGS[mode or "unchanged"])
        if not orient:
            self._orient = False

    def _read_along(self, source: Any, mode: str | None, axis: int) -> None:
        if axis not in (0, 2, -1):
            raise Misuse(f"channel_axis must be 0 or -1, not {axis!r}.")
        if isinstance(source, Image) and source._history is None and as_file(source._source):
            self._orient, mode = source._orient, mode or source._reading.mode
            source = source._source
        source = np.asarray(source) if isinstance(source, PixelLeaf) else source
        reading = _IMAGE_READINGS[mode or ("unchanged" if as_file(source) is None else "RGB")]
        self._read(source, reading._replace(channel_axis=-1 if axis else 0))

    def _in_rgb(self) -> Image:
        leaf = self._copy()
        if self._pil_mode:
            leaf._source, leaf._pil_mode = sources.in_rgb(self._source, self._pil_mode), None
            leaf._history = rerooted(self._history, leaf._with_history(None))
        return leaf

    def _likeness(self) -> Hashable:
        return type(self), self._orient

    def _turns_upright(self, beside_upright_images: bool) -> bool:
        return self._orient

    def _shape(self, track: Track) -> tuple[int, ...]:
        form, (height, width) = forms.form_of(track), track.sizes[0].tolist()
        return tuple({"H": height, "W": width, "C": form.channels, "1": 1}[a] for a in form.axes)

    def _fused(self, track: Track, units: Units) -> Programs:
        peaks = np.array([peak_code(source.dtype) for source in track.sources])
        return fuse_images(track.ops, track.start, _channels(track), peaks, units)

    def _job(self, track: Track, dtype: torch.dtype, results: Results) -> Job:
        programs = self._fused(track, "uint8" if dtype is torch.uint8 else "unit")
        return _job(programs, track, dtype, results)

    def _compute(self, track: Track) -> list[np.ndarray]:
        form = forms.form_of(track)
        dtype = torch.uint8 if form.dtype == np.uint8 else torch.float32
        job = _job(self._fused(track, "own"), track, dtype, Results(len(track.leaves)))
        return [forms.arranged(planes.numpy(), form) for planes in job.render_now()]

    def _as_map(self, labels: bool, scaled: bool = False) -> Any:
        """What a `Mask` or `Depth` is made from: this leaf, unless its steps changed its values.

        A mere conversion to [0, 1], as scikit-image makes, counts as a change only if `scaled`.
        """
        leaf = self._copy()
        values = leaf._as_labels() if leaf._revalued or (scaled and leaf._floating) else None
        if values is None:
            return leaf
        if not labels:
            return leaf._computed("Depth of an image after arithmetic").reshape(values.shape)
        say_computed("A Mask whose values were scaled or shifted")
        return values

    def _as_labels(self) -> np.ndarray | None:
        """Its values with nearest sampling, or None if its steps leave them as stored."""
        track = self._track()
        linear: Ops = [(rows, op) for rows, op in track.ops if not isinstance(op, PixelOp)]
        weights, offset = self._fused(replace(track, ops=linear), "own").colour_map()
        is_square = len(weights) == weights.shape[1]
        if is_square and np.allclose(weights, np.eye(len(weights))) and np.allclose(offset, 0):
            return None
        programs = fuse_maps(track.ops, track.start, _channels(track), 0, labels=True)
        (stored,) = _job(programs, track, torch.float32, Results(1)).render_now()
        labels = stored.numpy().transpose(1, 2, 0) @ weights.T + offset
        whole = np.rint(labels)
        labels = np.where(np.abs(labels - whole) < 1e-4, whole, labels)
        return labels if forms.form_of(track).dtype.kind == "f" else labels.astype(np.int64)


class Mask(PixelLeaf):
    """A map of class ids, which takes the geometry with nearest sampling and nothing else.

    It is batched as (B, H, W), or (B, 1, H, W) with `channel_dim`, on the device. `remap` maps
    ids or RGB triples to ids, and a value that it lacks is an error. `threshold` makes 1 of the
    values above it and 0 of the rest. `fill` is the id, after remapping, shown off the canvas.
    """

    _kind = "map"
    _fill: float
    _dtype: torch.dtype
    _channel_dim: bool

    def __init__(
        self,
        source: Any,
        *,
        fill: float = 0,
        remap: Mapping[Any, int] | None = None,
        threshold: float | None = None,
        dtype: torch.dtype = torch.int64,
        channel_dim: bool = False,
    ) -> None:
        reading = _PLAIN_LABELS
        if isinstance(source, Mask):  # Marking it again keeps the options that are not given anew.
            reading = source._reading
            fill, channel_dim = fill or source._fill, channel_dim or source._channel_dim
            dtype = source._dtype if dtype is torch.int64 else dtype
        if dtype not in _MASK_DTYPES:
            raise Misuse(f"A mask's dtype must be one of {_MASK_DTYPES}, not {dtype!r}.")
        check_label_fits(fill, dtype, "fill")
        self._fill, self._dtype, self._channel_dim = fill, dtype, channel_dim
        if remap is not None or threshold is not None:
            reading = Reading("labels", None if remap is None else _pairs(remap), threshold)
        if isinstance(source, Image):
            # A float target, or a threshold within (0, 1), is meant for values scaled to [0, 1].
            scaled = (
                dtype.is_floating_point if reading is _PLAIN_LABELS else 0 < (threshold or 0) < 1
            )
            source = source._as_map(labels=True, scaled=scaled)
        if isinstance(source, PixelLeaf):
            self._take_over(source, reading)
        else:
            self._read(source, reading)

    def _place(self) -> tuple[Any, ...]:
        return self._view, self._orient, self._channel_dim

    def _likeness(self) -> Hashable:
        return Mask, self._orient, repr(self._fill), self._dtype, self._reading

    def _look(self) -> tuple[Any, ...]:
        return "mask", float(self._fill)

    def _job(self, track: Track, dtype: torch.dtype, results: Results) -> Job:
        programs = fuse_maps(
            track.ops, track.start, np.ones(len(track.start), int), self._fill, True
        )
        for fill in set(programs.passes.borders[2].ravel().tolist()):
            check_label_fits(fill, self._dtype, "fill")
        return _job(programs, track, self._dtype, results)


def _pairs(remap: Mapping[Any, int]) -> tuple[tuple[Hashable, int], ...]:
    if not isinstance(remap, Mapping):
        raise TypeError(
            f"remap must be a dict from ids or RGB triples to ids, not {type(remap).__name__}. "
            "For a look-up table, pass dict(enumerate(table))."
        )
    return tuple(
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

    def _shape(self, track: Track) -> tuple[int, ...]:
        return track.sources[0].channels, *track.sizes[0].tolist()

    def _row_count(self) -> int | None:
        return self._source.channels if isinstance(self._source, InMemory) else None

    def _job(self, track: Track, dtype: torch.dtype, results: Results) -> Job:
        programs = fuse_maps(track.ops, track.start, _channels(track), 0, labels=True)
        return replace(_job(programs, track, torch.uint8, results), stacks=False)


class Depth(PixelLeaf):
    """A continuous map. It takes the geometry alone, and is batched as (B, 1, H, W) float32.

    `interpolation` is "nearest", which keeps holes apart from depths, or "bilinear", which blends
    as the transforms do. The default is the latter, with a warning if it blends a hole or the fill.
    """

    _kind = "map"
    _fill: float
    _interpolation: str | None

    def __init__(self, source: Any, *, fill: float = 0.0, interpolation: str | None = None) -> None:
        if isinstance(source, Depth):
            fill, interpolation = fill or source._fill, interpolation or source._interpolation
        if interpolation not in _DEPTH_READINGS:
            raise Misuse(f"interpolation must be 'nearest' or 'bilinear', not {interpolation!r}.")
        self._fill, self._interpolation = float(fill), interpolation
        source = source._as_map(labels=False) if isinstance(source, Image) else source
        if isinstance(source, PixelLeaf):
            self._take_over(source, _DEPTH_READINGS[interpolation])
        else:
            self._read(source, _DEPTH_READINGS[interpolation])

    def _likeness(self) -> Hashable:
        return Depth, self._orient, repr(self._fill), self._interpolation  # A NaN equals nothing.

    def _look(self) -> tuple[Any, ...]:
        return ("depth",)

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
        job, passes = _job(programs, track, torch.float32, results), programs.passes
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


class Group:
    """A part of a sample whose leaves draw a geometry of their own. Batches hold just `nest`."""

    def __init__(self, nest: Any) -> None:
        self.nest = nest


register_pytree_node(Group, _refuse_foreign_transform, _refuse_foreign_transform)
