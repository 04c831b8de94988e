"""`gpuaug.profile`: the library calls that take a sample's time, and what replaces them."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import linecache
import os
import random
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from time import perf_counter
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torch.utils import data

from gpuaug import skimage, transforms
from gpuaug.diagnosis.watching import unwrapped
from gpuaug.loader.monitor import display
from gpuaug.transforms.arguments import positive_int

_PATIENCE_SECONDS = 10.0
_QUICK_SECONDS = 0.0005
_MOST_ROWS, _LEAST_SHARE = 10, 0.01
_READING = "gpuaug.Image(path)"

_STEPS = {
    "resize": "Resize", "thumbnail": "Resize", "rotate": "RandomRotation", "crop": "RandomCrop",
    "center_crop": "CenterCrop", "resized_crop": "RandomResizedCrop", "fit": "RandomResizedCrop",
    "pad": "Pad", "expand": "Pad", "copyMakeBorder": "Pad",
    "affine": "RandomAffine", "transform": "RandomAffine", "warpAffine": "RandomAffine",
    "perspective": "RandomPerspective", "warpPerspective": "RandomPerspective",
    "hflip": "RandomHorizontalFlip", "horizontal_flip": "RandomHorizontalFlip",
    "mirror": "RandomHorizontalFlip", "transpose": "RandomHorizontalFlip",
    "vflip": "RandomVerticalFlip", "vertical_flip": "RandomVerticalFlip",
    "flip": "RandomVerticalFlip", "elastic": "ElasticTransform",
    "adjust_brightness": "ColorJitter", "adjust_contrast": "ColorJitter",
    "adjust_saturation": "ColorJitter", "adjust_hue": "ColorJitter", "enhance": "ColorJitter",
    "gaussian": "GaussianBlur", "gaussian_blur": "GaussianBlur", "GaussianBlur": "GaussianBlur",
    "filter": "GaussianBlur", "random_noise": "GaussianNoise", "erase": "RandomErasing",
    "rgb2gray": "Grayscale", "grayscale": "Grayscale", "rgb_to_grayscale": "Grayscale",
    "gray2rgb": "RGB", "equalize": "RandomEqualize", "equalize_hist": "RandomEqualize",
    "autocontrast": "RandomAutocontrast", "rescale_intensity": "RandomAutocontrast",
    "invert": "RandomInvert", "posterize": "RandomPosterize", "solarize": "RandomSolarize",
    "adjust_sharpness": "RandomAdjustSharpness", "normalize": "Normalize",
    "to_tensor": "ToTensor", "pil_to_tensor": "PILToTensor", "to_dtype": "ToDtype",
    "img_as_float": "ToDtype", "img_as_float32": "ToDtype", "img_as_ubyte": "ToDtype",
}  # fmt: skip
_READERS = {
    "open", "load", "convert", "exif_transpose", "imread", "imdecode", "read_image", "read_file",
    "decode_image", "decode_jpeg", "decode_png",
}  # fmt: skip
_LIBRARIES = ("skimage", "PIL", "torchvision", "cv2", "imageio", "tifffile", "albumentations")
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_ROOTS = (sysconfig.get_path("stdlib") + os.sep, _OURS, "<frozen")
# These only pass a sample on, so what they call is what the user asked for.
_GLUE_MODULES = ("torch.utils.data.", "torch.nn.modules.", "torchvision.datasets.")
_GLUE_CLASSES = ("Compose.", "RandomApply.", "RandomChoice.", "RandomOrder.", "OneOf.")


class Call(NamedTuple):
    """A library call or a line of the user's, with its seconds a sample and its share of all."""

    name: str
    seconds: float
    share: float
    replacement: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Profile(display.Report):
    """Where `__getitem__` spends its time. `calls` has the slowest first."""

    samples: int
    seconds_per_sample: float
    calls: list[Call]
    advice: str

    def as_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold."""
        return vars(self) | {"calls": [call._asdict() for call in self.calls]}

    def _report(self) -> tuple[str, display.Rows, str]:
        rows = [
            (name, f"{share:4.0%} {1000 * seconds:8.2f} ms" + (f"  use {ours}" if ours else ""))
            for name, seconds, share, ours in self.calls[:_MOST_ROWS]
            if share >= _LEAST_SHARE
        ]
        title = f"A sample takes {1000 * self.seconds_per_sample:.2f} ms (mean of {self.samples})."
        return title, rows, self.advice


def profile(dataset: Any, samples: int = 32) -> Profile:
    """Name the calls that take the time in `__getitem__`, and what replaces them.

    It fetches up to `samples` samples in this process, and stops early after ten seconds. One
    more goes first, unmeasured, so that set-up is not blamed. A loader stands for its dataset.
    """
    dataset, samples = unwrapped(dataset), positive_int("samples", samples)
    dataset = dataset.dataset if isinstance(dataset, data.DataLoader) else dataset
    fetches, tracer, count = _fetches(dataset, samples + 1), _Tracer(_modules_of(dataset)), 0
    try:
        next(fetches)()
        deadline = perf_counter() + _PATIENCE_SECONDS
        while count < samples and (not count or perf_counter() < deadline):
            tracer.run(next(fetches))
            count += 1
    except StopIteration:
        if not count:
            raise ValueError("The dataset has too few samples to profile.") from None
    return _summary(tracer, count)


def _fetches(dataset: Any, count: int) -> Iterator[Callable[[], Any]]:
    """Calls that run no Python of ours, which would be charged too."""
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__"):
        if not hasattr(dataset, "__iter__"):
            raise TypeError(f"profile takes a dataset or a loader, not {dataset!r}.")
        return itertools.repeat(iter(dataset).__next__)
    length = len(dataset) if hasattr(dataset, "__len__") else count
    indices = random.Random(0).sample(range(length), min(count, length))
    return (functools.partial(dataset.__getitem__, index) for index in itertools.cycle(indices))


def _modules_of(dataset: Any) -> set[str]:
    """A dataset's own code counts as the user's, even when it is installed."""
    if isinstance(dataset, data.Subset):
        return _modules_of(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset):
        return set().union(*map(_modules_of, dataset.datasets))
    return {kind.__module__ for kind in type(dataset).__mro__}


def _summary(tracer: _Tracer, count: int) -> Profile:
    seconds = tracer.seconds()
    total = sum(seconds.values())
    calls = []
    for name, time in sorted(seconds.items(), key=lambda entry: -entry[1]):
        ours = _replacement_for(name) or (_READING if name in tracer.decoders else None)
        calls.append(Call(name, time / count, time / (total or 1.0), ours))
    replaceable = sum(call.share for call in calls if call.replacement)
    if replaceable >= 0.25:
        advice = (
            f"gpuaug can take over {replaceable:.0%} of this. Swap those calls, and load with "
            "gpuaug.DataLoader."
        )
    elif total / count < _QUICK_SECONDS:
        advice = "The dataset is quick. If training waits, loader.stats() says for what."
    else:
        advice = "gpuaug has no replacement for most of this. Give the loader num_workers."
    return Profile(count, total / count, calls, advice)


def _replacement_for(call: str) -> str | None:
    """The nearest thing in gpuaug to a call with this dotted name, if there is any."""
    library, name = call.partition(".")[0], call.rpartition(".")[2]
    if library not in _LIBRARIES:
        return None
    if library == "skimage" and callable(vars(skimage).get(name)):
        return f"gpuaug.skimage.{name}"
    if name in _READERS:
        return _READING
    step = name if name in transforms.__all__ else _STEPS.get(name)
    return step and f"gpuaug.transforms.{step}"


class _Account(NamedTuple):
    """Who is charged. If `is_open`, the library calls made from here get accounts of their own."""

    name: str | tuple[str, int]
    is_open: bool


_OUTSIDE, _IMPORT = _Account("", True), _Account("", False)


class _Tracer:
    """Books the time of a call to the outermost library calls that the user's code makes in it.

    Operators, ufuncs and Cython functions raise no event, so their line is charged instead.
    """

    def __init__(self, own_modules: Collection[str]) -> None:
        self._own_modules = own_modules
        self._seconds: dict[Any, float] = {}
        self._stack, self._since = [_OUTSIDE], 0.0
        self.decoders: set[Any] = set()
        """The calls within which Pillow decoded a file, which it does at first need."""

    def run(self, call: Callable[[], Any]) -> None:
        profiler, debugger = sys.getprofile(), sys.gettrace()
        if not (profiler is None or callable(profiler)):
            raise RuntimeError("Another profiler is running. Stop it, and call profile again.")
        self._stack = [_OUTSIDE]
        sys.settrace(self._on_frame)
        sys.setprofile(self._on_event)
        try:
            call()
        finally:
            sys.setprofile(profiler)
            sys.settrace(debugger)

    def seconds(self) -> dict[str, float]:
        """By the name of each call, or by the place and text of each of the user's lines."""
        named: dict[str, float] = Counter()  # type: ignore[assignment]
        for name, seconds in self._seconds.items():
            if isinstance(name, tuple):
                text = linecache.getline(*name).strip()[:60]
                name = f"{os.path.basename(name[0])}:{name[1]}  {text}".strip()
            named[name] += seconds
        named.pop("", None)
        return named

    def _charge(self) -> None:
        name = self._stack[-1].name
        self._seconds[name] = perf_counter() - self._since + self._seconds.get(name, 0.0)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        self._charge()
        stack, top = self._stack, self._stack[-1]
        if event == "call":
            stack.append(self._account_of(frame, top))
        elif event == "c_call":
            is_own = top.is_open and top is not _OUTSIDE
            stack.append(_Account(_builtin_name(function, frame), False) if is_own else top)
        elif len(stack) > 1:
            stack.pop()
        self._since = perf_counter()

    def _on_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and self._stack[-1].is_open:
            self._charge()
            self._stack[-1] = _Account((frame.f_code.co_filename, frame.f_lineno), True)
            self._since = perf_counter()
        return self._on_frame if _is_users_file(frame.f_code.co_filename) else None

    def _account_of(self, frame: FrameType, caller: _Account) -> _Account:
        code, file = frame.f_code, frame.f_code.co_filename
        if caller is _IMPORT or code.co_name == "_find_and_load":
            return _IMPORT
        # Dataclasses and decorators compile code from strings, which is not the user's.
        if _is_users_file(file) and (caller.is_open or file != "<string>"):
            return _Account((file, frame.f_lineno), True)
        if not caller.is_open:
            if code.co_qualname == "ImageFile.load":
                self.decoders.add(caller.name)
            return caller
        module = frame.f_globals.get("__name__", "")
        is_glue = module.startswith(_GLUE_MODULES) or code.co_qualname.startswith(_GLUE_CLASSES)
        return _Account(_function_name(frame, module), is_glue or module in self._own_modules)


@functools.cache
def _is_users_file(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or file.startswith(_LIBRARY_ROOTS))


def _function_name(frame: FrameType, module: str) -> str:
    code = frame.f_code
    if code.co_name in ("__call__", "forward") and "self" in frame.f_locals:
        kind = type(frame.f_locals["self"])
        return _public(kind.__module__, kind.__qualname__)
    if "<locals>" in code.co_qualname:  # A decorator's wrapper holds the function that was meant.
        for value in map(frame.f_locals.get, code.co_freevars):
            if inspect.isfunction(value) and "<locals>" not in value.__qualname__:
                return _public(value.__module__, value.__qualname__)
    return _public(module, code.co_qualname.removesuffix(".__init__"))


def _builtin_name(function: Any, caller: FrameType) -> str:
    module, owner, name = function.__module__, function.__self__, function.__qualname__
    if module is None and owner is not None and not isinstance(owner, ModuleType):
        module = type(owner).__module__
    if module in (None, "torch"):  # OpenCV's name no module, and torch's a private class.
        name = function.__name__ if owner is None else name
        for value in list(caller.f_globals.values()):
            if isinstance(value, ModuleType) and vars(value).get(name) is function:
                module = value.__name__
    return name if module in (None, "builtins") else _public(module, name)


def _public(module: str, name: str) -> str:
    """The name that users know: `skimage.transform.rotate`, not `...transform._warps.rotate`."""
    first, *rest = module.split(".")
    parts = [first.lstrip("_"), *(part for part in rest if not part.startswith("_"))]
    while len(parts) > 1 and ".".join(parts) not in sys.modules:
        parts.pop()
    return ".".join(part for part, _ in itertools.groupby([*parts, *name.split(".")]))
