"""Raw memory and C calls for Numba kernels. Addresses are plain integers.

A function that is called by address is no constant of the kernel, so the kernel can be cached.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
LOW_32_BITS = 0xFFFFFFFF


def addresses(extension_file: str, names: Iterable[str]) -> list[int] | None:
    """Where C functions of an extension module or its shared libraries lie; None if hidden."""
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    try:
        library = ctypes.CDLL(extension_file)
        return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]
    except (OSError, AttributeError):
        return None


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def emit_call(builder: Any, name: str, result: Any, values: list[Any], *attributes: str) -> Any:
    """Call a function of the C library."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    for attribute in attributes:
        function.attributes.add(attribute)
    return builder.call(function, values)


def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I8.as_pointer())


def primitive(emit: Callable[..., Any], result: Any = types.int64) -> Any:
    """An intrinsic over 64-bit integers, whose code comes from `emit(builder, *arguments)`."""

    @wraps(emit)
    def typed(typing_context: Any, *arguments: Any) -> Any:
        signature = result(*[types.int64] * len(arguments))
        return signature, lambda context, builder, signature, values: emit(builder, *values)

    return intrinsic(typed)


def _loader(kind: Any) -> Any:
    return primitive(lambda builder, at: builder.zext(emit_load(builder, at, kind), I64))


def _storer(kind: Any) -> Any:
    return primitive(
        lambda builder, at, value: emit_store(builder, at, builder.trunc(value, kind)), types.void
    )


# Unaligned, unsigned and in the machine's byte order.
load8, load16, load32, load64 = map(_loader, (I8, I16, I32, I64))
store8, store16, store32, store64 = map(_storer, (I8, I16, I32, I64))


@intrinsic
def address_of(typing_context: Any, array: Any) -> Any:
    """The address of an array, which the kernel's caller must keep alive."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, I64)

    return types.int64(array), emit


@primitive
def copy(builder: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` bytes between ranges, which may overlap, and give `target`."""
    cgutils.raw_memmove(builder, pointer(builder, target), pointer(builder, source), count, 1)
    return target


@intrinsic
def call(typing_context: Any, function: Any, values: Any) -> Any:
    """Call the C function at an address with a tuple of integers and pointers.

    Each travels in a 64-bit register, so mask a result of type `int` with `LOW_32_BITS`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        unpacked = zip(cgutils.unpack_tuple(builder, arguments[1]), values, strict=True)
        words = [context.cast(builder, value, kind, types.int64) for value, kind in unpacked]
        callee = ir.FunctionType(I64, [I64] * len(words)).as_pointer()
        return builder.call(builder.inttoptr(arguments[0], callee), words)

    return types.int64(types.int64, values), emit
