"""Books the time of a call to the outermost library calls that the user's code makes in it."""

from __future__ import annotations

import inspect
import itertools
import linecache
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Collection
from time import perf_counter
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_ROOTS = (sysconfig.get_path("stdlib") + os.sep, _OURS, "<frozen")
# These only pass a sample on, so what they call is what the user asked for.
_GLUE_MODULES = ("torch.utils.data.", "torch.nn.modules.", "torchvision.datasets.")
_GLUE_CLASSES = ("Compose.", "RandomApply.", "RandomChoice.", "RandomOrder.", "OneOf.")


class _Account(NamedTuple):
    """Who is charged. If `is_open`, the library calls made from here get accounts of their own."""

    name: str | tuple[str, int]
    is_open: bool


_OUTSIDE, _IMPORT = _Account("", True), _Account("", False)


class Tracer:
    """Operators, ufuncs and Cython functions raise no event, so their line is charged instead."""

    def __init__(self, own_modules: Collection[str]) -> None:
        self._own_modules = own_modules
        self._seconds: dict[Any, float] = {}
        self._is_users: dict[CodeType, bool] = {}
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
        return self._on_frame if self._is_users_code(frame.f_code) else None

    def _is_users_code(self, code: CodeType) -> bool:
        if (known := self._is_users.get(code)) is None:
            file = code.co_filename
            is_installed = "site-packages" in file or "dist-packages" in file
            known = self._is_users[code] = not (is_installed or file.startswith(_LIBRARY_ROOTS))
        return known

    def _account_of(self, frame: FrameType, caller: _Account) -> _Account:
        code = frame.f_code
        if caller is _IMPORT or code.co_name == "_find_and_load":
            return _IMPORT
        # Dataclasses and decorators compile code from strings, which is not the user's.
        if self._is_users_code(code) and (caller.is_open or code.co_filename != "<string>"):
            return _Account((code.co_filename, frame.f_lineno), True)
        if not caller.is_open:
            if code.co_qualname == "ImageFile.load":
                self.decoders.add(caller.name)
            return caller
        module = frame.f_globals.get("__name__", "")
        is_glue = module.startswith(_GLUE_MODULES) or code.co_qualname.startswith(_GLUE_CLASSES)
        return _Account(_function_name(frame, module), is_glue or module in self._own_modules)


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
