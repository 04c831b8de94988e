"""The one way in which gpuaug compiles a CPU kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numba

# No flag here assumes finite values, since float images may hold NaN and infinity.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nsz"}}
# An address alone does not keep its code alive.
_called_from_c: list[Any] = []


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use to run outside the GIL, and keep the result on disk."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No folder is writable, so each process compiles for itself.
        return numba.njit(**_OPTIONS)(function)


def helper(function: Callable[..., Any]) -> Any:
    """Compile `function` as a part of the kernels that call it."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A `helper` that an inner loop cannot afford to call."""
    options = {**_OPTIONS, "forceinline": True}
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(function)


@cache
def address_for_c(function: Callable[..., int]) -> int:
    """Compile `function` now, for C to call with 64-bit integers and pointers."""
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    try:
        compiled = numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except RuntimeError:  # As in `kernel`.
        compiled = numba.cfunc(signature, error_model="numpy")(function)
    _called_from_c.append(compiled)
    return int(compiled.address)
