"""The one way in which gpuaug compiles a CPU kernel."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import pickle
import re
import sys
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

from gpuaug._machine import home

# No flag here assumes finite values, since float images may hold NaN and infinity.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nsz"}}
_ANNOUNCEMENT = "gpuaug is compiling its kernels, which it does once. This takes some seconds."
_IMPORT = re.compile(r"^from ([\w.]+) import (\([^)]*|[^#\n]*)", re.MULTILINE)

_called_from_c: dict[Callable[..., int], Any] = {}


class _Compiled:
    """A function for Numba, which is slow to import and so is left alone until the first use."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function, self._options = function, _OPTIONS | options
        self._made: Any = None

    @property
    def dispatcher(self) -> Any:
        if self._made is not None:
            return self._made
        import numba
        from numba.core.compiler_lock import global_compiler_lock

        with global_compiler_lock:
            if self._made is None:
                made = numba.njit(**self._options)(self._function)
                if not self._options.get("no_cpython_wrapper"):  # A helper is kept in its callers.
                    _keep_on_disk(made, self._function)
                self._made = made
        return self._made

    @property
    def _numba_type_(self) -> Any:
        """How Numba sees it, when another compiled function calls it."""
        return self.dispatcher._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatcher(*arguments)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` on first use to run outside the GIL, and keep the result on disk."""
    return _Compiled(function, **options)


def helper(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` as a part of the kernels that call it."""
    return _Compiled(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


def inlined(function: Callable[..., Any]) -> Any:
    """A `helper` that an inner loop cannot afford to call."""
    return helper(function, forceinline=True)


def address_for_c(function: Callable[..., int]) -> int:
    """Compile `function` now, for C to call with 64-bit integers and pointers."""
    from numba import int64
    from numba.core.ccallback import CFunc
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:  # Or else each thread that asks meanwhile compiles it again.
        if function not in _called_from_c:
            signature = [int64] * function.__code__.co_argcount, int64
            made = CFunc(function, signature, locals={}, options={"error_model": "numpy"})
            _keep_on_disk(made, function)
            made.compile()
            _called_from_c[function] = made
    return int(_called_from_c[function].address)


def _keep_on_disk(compiled: Any, function: Callable[..., Any]) -> None:
    """As Numba's `cache=True`, which has no public way to survive a damaged or full folder."""
    from numba import config
    from numba.core import caching, serialize

    class CheckedCache(caching.FunctionCache):
        def save_overload(self, signature: Any, result: Any) -> None:
            with contextlib.suppress(Exception):  # The next process then compiles for itself.
                super().save_overload(signature, result)

    class CheckedFiles(caching.IndexDataCacheFile):
        """Damaged machine code, or that of another signature, would crash the process."""

        def save(self, key: Any, code: Any) -> None:
            body = serialize.dumps((key, code))
            super().save(key, (zlib.crc32(body), body))

        def load(self, key: Any) -> Any:
            with contextlib.suppress(Exception):  # Unpickling rubbish may raise anything.
                if (entry := super().load(key)) is None:
                    return None
                if entry[0] == zlib.crc32(entry[1]) and (found := pickle.loads(entry[1]))[0] == key:
                    return found[1]
            with contextlib.suppress(OSError):
                self.flush()

    _announce_compiling()
    # Numba notices a change only to the function's own file, but files its code under this name.
    function.__qualname__ += "_" + _digest_with_imports(function.__module__)
    # Numba has one setting for everybody, which it reads just now, under the callers' lock.
    chosen: str = vars(config)["CACHE_DIR"]
    try:
        with contextlib.suppress(RuntimeError):  # No folder is writable.
            vars(config)["CACHE_DIR"] = chosen or str(home() / "kernels")
            compiled._cache = CheckedCache(function)
            compiled._cache._cache_file.__class__ = CheckedFiles
    finally:
        vars(config)["CACHE_DIR"] = chosen


@cache
def _announce_compiling() -> None:
    """Have the first kernel that is not on disk say what the wait is, if someone is watching."""
    from numba.core import event

    class Announcer(event.Listener):
        is_due = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())

        def on_start(self, started: Any) -> None:
            module = started.data["dispatcher"].py_func.__module__ or ""
            if self.is_due and module.startswith("gpuaug."):
                self.is_due = False
                print(_ANNOUNCEMENT, file=sys.stderr, flush=True)

        def on_end(self, ended: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


@cache
def _digest_with_imports(module: str) -> str:
    """Stands for a module's source, and all that it takes from its package by `from ... import`."""
    package, wanted, sources = module.partition(".")[0], [module], {}
    while wanted:
        name = wanted.pop()
        if name in sources or name.partition(".")[0] != package:
            continue
        members = vars(sys.modules[name])
        sources[name] = "".join(linecache.getlines(members.get("__file__") or "", members))
        for parent, names in _IMPORT.findall(sources[name]):
            children = (f"{parent}.{child}" for child in re.findall(r"\w+", names))
            wanted += (child if child in sys.modules else parent for child in children)
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]
