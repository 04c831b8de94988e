"""The methods that a leaf has while it stands for a Pillow image."""

from __future__ import annotations

import functools
import io
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageFilter

from gpuaug.codecs.types import Reading
from gpuaug.pil import steps
from gpuaug.samples.arrays import forms
from gpuaug.samples.calls import Library, NotRecordable, Step
from gpuaug.samples.leaves import Image
from gpuaug.samples.maps import Depth, Map
from gpuaug.samples.tracks import outline
from gpuaug.transforms import arguments

_AS_STORED = Reading("unchanged", part="indices")
_EXIF_CODES = (2, 4, 8, 3, 6, 5, 7)
"""For each of `PIL.Image.Transpose`."""
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA")
_OF_THE_FILE = frozenset({
    "_getexif", "filename", "format", "format_description", "getexif", "getpalette", "info",
    "is_animated", "n_frames", "palette", "verify",
})  # fmt: skip
_NAMES = {
    name for name in (*dir(PIL.Image.new("L", (0, 0))), *_OF_THE_FILE) if not name.startswith("__")
}


def is_pillows(value: Any) -> bool:
    return getattr(value, "_dialect", None) is PillowMethods


def is_recordable(value: Any) -> bool:
    return is_pillows(value) and type(value._family) is not _Loaded


def opened(source: Any, mode: str = "unchanged", orient: bool = False) -> Image:
    leaf = Image(source, mode=mode)
    # Pillow turns a TIFF upright as it loads it.
    leaf._orient = orient or leaf._name().lower().endswith((".tif", ".tiff"))
    leaf._unmarked, leaf._keeps_formulas, leaf._stands_in, leaf._grey = (), True, True, "grey"
    leaf._reading = _AS_STORED if mode == "unchanged" else leaf._reading
    step = steps.open.step(is_converted=mode != "unchanged")
    return leaf._step(step, _dialect=PillowMethods)


def leaf_of(real: Any, like: Any = None) -> Any:
    """A leaf for each of Pillow's images in a result, of `like`'s kind."""
    if type(real) is tuple:
        return tuple(leaf_of(each, like) for each in real)
    if not isinstance(real, PIL.Image.Image) or not all(real.size):
        return real
    axes = "HWC"[: (pixels := np.asarray(real)).ndim]
    make = like._holding if isinstance(like, Map) else Image._from_array
    leaf = make(pixels, axes)._with(_keeps_formulas=not isinstance(like, Depth))
    leaf = leaf._step(steps.open.step(is_converted=False), _dialect=PillowMethods)
    # Only Pillow knows what the numbers of a palette or of another colour space mean.
    leaf._family = None if real.mode in _PLAIN_MODES else _Loaded(real)
    return leaf


def library(module: str) -> Library:
    return Library(module, _real, leaf_of)


def _real(leaf: Any, use: str) -> Any:
    return PillowMethods(leaf).real(use) if is_pillows(leaf) else leaf._lent(use)


class _Loaded:
    """Pillow's own image for a leaf, which takes all calls from then on, as it may be drawn on."""

    def __init__(self, real: PIL.Image.Image) -> None:
        self.real = real

    def current(self, recorded: Any, views: Any) -> Any:
        return leaf_of(self.real, recorded)._recorded()

    def is_shared(self) -> bool:
        return False


def _or_pillows(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: PillowMethods, *given: Any, **options: Any) -> Any:
        use = f".{method.__name__}"
        if not self.is_loaded:
            try:
                return method(self, *given, **options)
            except NotRecordable as obstacle:
                use += f" with {obstacle}"
        return self.computed(method.__name__, use)(*given, **options)

    return call


class PillowMethods:
    """Wraps a leaf for one call."""

    has = staticmethod(_NAMES.__contains__)

    def __init__(self, leaf: Any) -> None:
        self._leaf, self.is_loaded = leaf, type(leaf._family) is _Loaded

    @property
    def is_fresh(self) -> bool:
        """Whether it is a file's picture that was only opened."""
        leaf = self._leaf
        is_opened = leaf._history and getattr(leaf._history.recording.step, "recorder", None)
        is_file = isinstance(leaf._source, str | bytes)
        return is_opened is steps.open and is_file and not leaf._family

    def after(self, step: Step, **known: bool) -> Any:
        return self._leaf._step(step, _dialect=PillowMethods, **known)

    def _file(self) -> Any:
        source = self._leaf._source
        return PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)

    def real(self, use: str) -> PIL.Image.Image:
        leaf = self._leaf
        if not self.is_loaded:
            real = PIL.Image.fromarray(leaf._copy()._lent(use))
            if self.mode == "P":
                with self._file() as file:
                    real.putpalette(file.getpalette())
            elif self.mode == "CMYK":
                real = PIL.Image.frombytes("CMYK", real.size, real.tobytes())
            leaf._family = _Loaded(real)
        return leaf._family.real

    def computed(self, name: str, use: str) -> Any:
        real = getattr(self.real(use), name)
        if not callable(real):
            return real
        compute = Library("PIL.Image", _real).compute
        return lambda *given, **options: leaf_of(compute(real, use, given, options), self._leaf)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_FILE or not self.is_fresh:
            return self.computed(name, f".{name}")
        return getattr(self._file(), name)

    @property
    def size(self) -> tuple[int, int] | None:
        """None once a transform has made a tensor of it."""
        if self.is_loaded:
            return self._leaf._family.real.size
        track = outline(self._leaf)
        height, width = track.sizes[0].tolist()
        is_tensor = self._leaf._rearranged and forms.form_of(track).axes[0] != "H"
        return None if is_tensor else (width, height)

    width = property(lambda self: self._leaf.size[0])
    height = property(lambda self: self._leaf.size[1])

    @property
    def mode(self) -> str:
        leaf = self._leaf
        return leaf._family.real.mode if self.is_loaded else steps.mode_of(outline(leaf))

    def getbands(self) -> tuple[str, ...]:
        return PIL.Image.new(self.mode, (0, 0)).getbands()

    def close(self) -> None:
        """A leaf holds no file open."""

    def load(self) -> Any:
        """Datasets call it only to be done with the file, so pixels are fetched when it is used."""
        return self.real(".load").load() if self.is_loaded else _Access(self)

    @_or_pillows
    def copy(self) -> Any:
        return self._leaf._copy()

    @_or_pillows
    def convert(self, mode: str | None = None, *rest: Any, **options: Any) -> Any:
        leaf = self._leaf
        if rest or options:
            raise NotRecordable("those options")
        is_stored = self.is_fresh and leaf._kind == "image" and leaf._reading is _AS_STORED
        if is_stored and mode in ("RGB", "L"):
            return opened(leaf._source, mode, leaf._orient)
        if mode == (own := self.mode) or (own, mode) == ("L", "P"):
            return leaf._copy()
        if mode not in ("RGB", "L") or own not in _PLAIN_MODES or leaf._kind != "image":
            if leaf._kind == "image" or mode != "L" or own == "P":
                raise NotRecordable(f"the mode {mode!r}")
            return leaf._copy()  # A mask is ids already.
        return self.after(steps.convert.step(mode=mode), _revalued=True)

    @_or_pillows
    def resize(
        self, size: Any, resample: int | None = None, box: Any = None, reducing_gap: Any = None
    ) -> Any:
        if resample not in (None, 0, 1, 2, 3) or min(size := tuple(map(operator.index, size))) < 1:
            raise NotRecordable("that size or filter")
        sampling = arguments.sampling(3 if resample is None else resample)
        return self.after(steps.resize.step(size, box and tuple(box), sampling=sampling))

    @_or_pillows
    def crop(self, box: Any = None) -> Any:
        if box is None:
            return self._leaf._copy()
        left, top, right, bottom = box = tuple(round(float(side)) for side in box)
        if right <= left or bottom <= top:
            raise NotRecordable("an empty box")
        return self.after(steps.crop.step(box))

    @_or_pillows
    def transpose(self, method: int) -> Any:
        return self.after(forms.turn.step(_EXIF_CODES[PIL.Image.Transpose(method)]))

    @_or_pillows
    def rotate(
        self, angle: float, resample: int = 0, expand: Any = False, center: Any = None,
        translate: Any = None, fillcolor: Any = None,
    ) -> Any:  # fmt: skip
        values = float(angle), center and tuple(center), tuple(translate or (0, 0))
        options: Any = {"sampling": _warp_sampling(resample), "colour": fillcolor}
        return self.after(steps.rotate.step(*values, expand=bool(expand), **options))

    @_or_pillows
    def transform(
        self, size: Any, method: Any, data: Any = None, resample: int = 0, fill: int = 1,
        fillcolor: Any = None,
    ) -> Any:  # fmt: skip
        if method not in (PIL.Image.Transform.AFFINE, PIL.Image.Transform.PERSPECTIVE):
            raise NotRecordable("that method")
        backward = np.reshape([*data[:8], 1] if method else [*data[:6], 0, 0, 1], (3, 3))
        if not np.linalg.det(backward):
            raise NotRecordable("that matrix")
        options: Any = {"sampling": _warp_sampling(resample), "colour": fillcolor}
        return self.after(steps.transform.step(backward.astype(float), tuple(size), **options))

    @_or_pillows
    def filter(self, filter: Any) -> Any:
        is_blur = type(filter) is PIL.ImageFilter.GaussianBlur and np.isscalar(filter.radius)
        if not is_blur or self._leaf._kind != "image":
            raise NotRecordable(getattr(filter, "name", "that filter"))
        return self.after(steps.blur.step(filter.radius), _is_inexact=True)


def _warp_sampling(resample: int) -> Any:
    if resample not in (0, 2, 3):
        raise NotRecordable("that filter")
    return arguments.warp_sampling(resample, antialias=False)


class _Access:
    """What `load` returns."""

    def __init__(self, methods: PillowMethods) -> None:
        self._leaf = methods._leaf

    def __getitem__(self, place: tuple[int, int]) -> Any:
        return self._leaf.getpixel(place)

    def __setitem__(self, place: tuple[int, int], colour: Any) -> None:
        self._leaf.putpixel(place, colour)
