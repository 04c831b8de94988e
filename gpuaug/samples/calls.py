"""Records other libraries' calls on leaves. What cannot be recorded is computed, with a warning.

A library's stand-in is a `Library`, with a function for each call that it `records`. Such a
function reads its arguments and hands them to a `recorder`, which works on a whole table.
"""

from __future__ import annotations

import ast
import functools
import importlib
import linecache
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuaug._errors import Misuse, warn_once
from gpuaug.samples import nest
from gpuaug.samples.tracks import Plan


class Deferred:
    """The leaves whose pixels another library may ask for."""


class recorder:
    """Makes `record(plan, *values, **options)` a function `(leaf, *values, **options) -> leaf`.

    `values` are numbers that may differ from sample to sample: `record` gets each as an array with
    a row for each, or None. Samples share a table only if their `options` print alike.
    """

    __name__: str

    def __init__(self, record: Callable[..., None]) -> None:
        functools.update_wrapper(self, record)
        self.record = record

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, leaf: Any, *values: Any, **options: Any) -> Any:
        return leaf._then(Step(self, values, options))

    def step(self, *values: Any, **options: Any) -> Step:
        return Step(self, values, options)


class Step(NamedTuple):
    recorder: recorder
    values: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return self.recorder.__name__.strip("_")

    def _likeness(self) -> Hashable:
        return self.recorder, repr(self.options), *map(_shape_of, self.values)

    def _replay(self, plan: Plan, steps: Sequence[Step]) -> None:
        columns = zip(*(step.values for step in steps), strict=True)
        values = (None if column[0] is None else np.array(column) for column in columns)
        self.recorder.record(plan, *values, **self.options)


def _shape_of(value: Any) -> Hashable:
    return len(value) if type(value) in (tuple, list) else getattr(value, "shape", value is None)


class NotRecordable(Exception):
    """Names the option that has a call run in the real library, as in "order=3"."""


class Library(NamedTuple):
    """Stands in for the real `module`, which is imported only when it has to compute.

    `give(leaf, use)` makes its pixels what the library takes, and `take(result, first)`
    makes a leaf again of what it then returns, of the kind of the call's `first` argument.
    """

    module: str
    give: Callable[[Any, str], Any] = lambda leaf, use: leaf._lent(use)
    take: Callable[[Any, Any], Any] = lambda result, first: result

    def records(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For the stand-in of the library's function of that name. It may raise `NotRecordable`."""

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return function(*arguments, **options)
            except NotRecordable as obstacle:
                use = function.__name__ + "".join(f" with {why}" for why in obstacle.args)
            return self.compute(self.real(function.__name__, use), use, arguments, options)

        return call

    def passes(self, name: str) -> Any:
        """A module's `__getattr__`: the real thing, which as a function takes leaves too."""
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        real = self.real(name, name)
        if isinstance(real, type) or not callable(real):
            return real

        @functools.wraps(real)
        def call(*arguments: Any, **options: Any) -> Any:
            return self.compute(real, f"{self.module}.{name}", arguments, options)

        return call

    def submodule(self, name: str) -> ModuleType:
        """A stand-in for one of the library's modules in which nothing is recorded."""
        module = ModuleType(f"{self.module}.{name}")
        module.__getattr__ = self._replace(module=module.__name__).passes  # type: ignore[method-assign]
        return module

    def real(self, name: str, use: str) -> Any:
        try:
            return getattr(importlib.import_module(self.module), name)
        except ImportError as error:
            raise Misuse(f"{use} needs {self.module}. Install it, or do without.") from error

    def compute(self, function: Any, use: str, arguments: Any, options: Any) -> Any:
        given = arguments, options
        pixels = nest.replace(given, Deferred, lambda leaf: self.give(leaf, use))
        result = function(*pixels[0], **pixels[1])
        return result if pixels is given else self.take(result, next(iter(arguments), None))


class Computed(NamedTuple):
    """What needed pixels, and the user's line that it was on."""

    use: str
    file: str
    number: int

    @property
    def line(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{self.use}, at {self.file}:{self.number}" + f" (`{self.line}`)" * bool(self.line)


AS_ARRAY = "Conversion to an array"
_NOT_THE_USERS = {"gpuaug", "numpy", "torch", "torchvision", "PIL", "skimage", "scipy", "cv2"}
_CONVERSIONS = {"array", "asarray", "ascontiguousarray", "from_numpy", "as_tensor", "tensor"}
_collected: ContextVar[list[Computed] | None] = ContextVar("collected", default=None)


@contextmanager
def collecting_computed() -> Iterator[list[Computed]]:
    """Lists each use that needs pixels meanwhile, on this thread, in place of its warning."""
    found: list[Computed] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def use_here(use: str) -> Computed:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return Computed(use, frame.f_code.co_filename, frame.f_lineno)


def say_computed(use: str | Computed) -> None:
    computed = use_here(use) if isinstance(use, str) else use
    if (found := _collected.get()) is not None:
        found.append(computed)
    else:
        warn_once(_warning(computed), key=f"computed for {computed.use}")


@functools.lru_cache(maxsize=256)
def _warning(computed: Computed) -> str:
    remedy = "Leave that step out, or move it to the loader's transform=."
    if computed.use == AS_ARRAY and (without := _without_conversions(computed.line)):
        remedy = f"A leaf acts as an array already, so write `{without}`."
    return (
        f"{computed.use} needs pixels, so gpuaug computed an image on the CPU inside __getitem__, "
        f"at {computed.file}:{computed.number}. The result is right but slow. {remedy}"
    )


class _Unconverted(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if getattr(node.func, "attr", None) not in _CONVERSIONS or not node.args:
            return node
        types = node.args[1:2] or [each.value for each in node.keywords if each.arg == "dtype"]
        cast = "to" if ast.unparse(node.func).startswith("torch") else "astype"
        return ast.Call(ast.Attribute(node.args[0], cast), types, []) if types else node.args[0]


def _without_conversions(line: str) -> str | None:
    with suppress(SyntaxError):  # A statement may go on over several lines.
        without = ast.unparse(_Unconverted().visit(ast.parse(line)))
        return None if without == ast.unparse(ast.parse(line)) else without
    return None
