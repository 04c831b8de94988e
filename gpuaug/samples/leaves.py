"""What `__getitem__` returns in place of pixels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import register_pytree_node

from gpuaug import codecs
from gpuaug._errors import Misuse, warn_once
from gpuaug.codecs.types import Reading, Source
from gpuaug.plan.fuse import Units, fuse_images, peak_code
from gpuaug.plan.ops import ArrayForm
from gpuaug.plan.passes import Programs
from gpuaug.samples import sources
from gpuaug.samples.arrays import forms
from gpuaug.samples.arrays.arraylike import ArrayLike
from gpuaug.samples.arrays.family import Pending
from gpuaug.samples.calls import Deferred, say_computed
from gpuaug.samples.jobs import Job, Results
from gpuaug.samples.sources import InMemory, as_array, as_file, in_memory, is_pil_image
from gpuaug.samples.tracks import History, Recorder, Recording, Resolver, Track, rerooted
from gpuaug.storage.store import name_of

_IMAGE_READINGS = {"RGB": Reading("RGB"), "L": Reading("L"), "unchanged": Reading("unchanged")}
_MOST_CHANNELS = 16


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

    def _with(self, **attributes: Any) -> Self:
        leaf = self._copy()
        leaf.__dict__.update(attributes)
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
        return np.asarray(self._array(), dtype=dtype)

    def _array(self) -> np.ndarray:
        track = self._track()
        return track.leaf._compute(track)[0]

    def _matched(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """A column of leaves like this one, with any that could be read two ways read alike."""
        return leaves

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
    _read_before = _IMAGE_READINGS["unchanged"]
    """The reading under which steps were recorded, before it was marked as a map."""
    _axes = "CHW"
    """Those of the array that it was made from, if it is a map."""
    _orient = True
    # For a PIL image that became a leaf with no marking: which image it was, and the image itself
    # if it has a palette, whose indices a later marking as a mask needs. It is () for the
    # images that stand in for another library's.
    _unmarked: Hashable = None
    _paletted: Any = None

    def _read(self, source: Any, reading: Reading) -> None:
        self._reading = reading
        file = as_file(source)
        self._source = in_memory(source, reading) if file is None else file

    def _take_over(self, other: PixelLeaf, reading: Reading) -> None:
        """Be `other`'s source under `reading`, with the steps that were recorded on it."""
        source = other._source
        self._read_before = other._read_before if other._kind == "map" else other._reading
        if other._reading.channel_axis is not None and not isinstance(source, InMemory):
            reading = reading._replace(channel_axis=other._reading.channel_axis)
        if other._paletted is not None:
            source = in_memory(other._paletted, reading)
        elif isinstance(source, InMemory) and reading != other._reading:
            pixels = codecs.convert(source.pixels, reading)
            header, source = source.header, InMemory(pixels, source.name)
            source.header = header  # Recorded steps go by the type that they first met.
        self._source, self._reading, self._orient = source, reading, other._orient
        self._history = rerooted(other._history, self._copy())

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
        return [as_array(each[0] if self._axes == "HW" else each) for each in planes]

    def _name(self) -> str:
        return self._source.name if isinstance(self._source, InMemory) else name_of(self._source)

    def __repr__(self) -> str:
        source = self._source
        if isinstance(source, bytes):
            return f"{type(self).__name__}(<{len(source)} bytes>)"
        return f"{type(self).__name__}({self._name()!r})"


class Image(ArrayLike, PixelLeaf):
    """An image to decode and augment. It is batched as (B, C, H, W) floats on the device.

    `source` is a path, URL, encoded bytes, Hugging Face `{bytes, path}` entry, PIL image, HW or
    HWC array, or CHW tensor. `mode` is "RGB", "L" or "unchanged"; by default files become RGB and
    the rest keep their channels. `orient` applies EXIF orientation. `channel_axis`, 0 or -1, says
    where the channels lie in an array, a tensor, an .npy file or a TIFF of several pages.
    """

    _kind = "image"
    _grey: str | None = None
    """The `part` that gives a mask the same greys as the library that opened it."""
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
        return type(self), self._orient, self._stands_in

    def _turns_upright(self, beside_upright_images: bool) -> bool:
        return self._orient

    def _shape(self, track: Track) -> tuple[int, ...]:
        return forms.shape_of(track)

    def _fused(self, track: Track, units: Units) -> Programs:
        peaks = np.array([peak_code(source.dtype) for source in track.sources])
        return fuse_images(track.ops, track.start, track.channels, peaks, units)

    def _job(self, track: Track, dtype: torch.dtype, results: Results) -> Job:
        types = [op.dtype for _, op in track.ops if type(op) is ArrayForm]
        is_long = bool(types) and types[-1] == np.int64
        if is_long or (self._reading.part and track.sources[0].header.has_palette):
            warn_once(
                f"{self!r} holds int64 or a palette's indices, but is batched as an image of "
                'floats. If it is a mask, wrap it in gpuaug.Mask; if not, convert it, as to "RGB".',
                key="unmarked mask",
            )
        programs = self._fused(track, "uint8" if dtype is torch.uint8 else "unit")
        return Job.of(programs, track, dtype, results)

    def _compute(self, track: Track) -> list[np.ndarray]:
        form = forms.form_of(track)
        dtype = torch.uint8 if form.dtype == np.uint8 else torch.float32
        job = Job.of(self._fused(track, "own"), track, dtype, Results(len(track.leaves)))
        return [forms.arranged(planes.numpy(), form) for planes in job.render_now()]

    @classmethod
    def _from_array(cls, array: np.ndarray, axes: str | None = None, **known: Any) -> Image:
        """A leaf that stands for the array, whose dimensions are `axes`."""
        axes = axes or "HWC"[: array.ndim]
        leaf = cls(forms.channels_last(array, axes), channel_axis=-1)._with(
            _unmarked=(), _stands_in=True
        )
        return leaf._step(
            forms.reform.step(axes=axes, dtype=array.dtype),
            _floating=array.dtype.kind == "f",
            _rearranged=axes not in ("HW", "HWC"),
            **known,
        )

    @classmethod
    def _from_result(cls, result: Any, first: Any = None, **known: Any) -> Any:
        """What another library made of `first`: as a leaf again, if it is a picture."""
        if getattr(first, "_kind", None) == "map":
            return tuple(map(first._like, result)) if type(result) is tuple else first._like(result)
        is_picture = isinstance(result, np.ndarray) and result.ndim in (2, 3) and result.size
        if not is_picture or result.dtype == bool or result.shape[2:] > (_MOST_CHANNELS,):
            return result
        return cls._from_array(result, **known)

    def _holding(self, array: np.ndarray, axes: str) -> Image:
        return self._from_array(array, axes, _keeps_formulas=self._keeps_formulas)

    def _evaluated(self, pending: Pending) -> Image:
        say_computed(pending.use)
        return self._holding(pending.formula(self._array()), self._form().axes)


class Group:
    """A part of a sample whose leaves draw a geometry of their own. Batches hold just `nest`."""

    def __init__(self, nest: Any) -> None:
        self.nest = nest


register_pytree_node(Group, _refuse_foreign_transform, _refuse_foreign_transform)
