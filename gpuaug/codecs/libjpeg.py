"""Cropped and reduced JPEG decoding, by the libjpeg-turbo that Pillow links to.

libjpeg reports a fault by calling a handler that must not return, and its default one exits the
process. Here, as its manual prescribes, the handler jumps back to a `setjmp`.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuaug._jit import helper, kernel
from gpuaug.codecs import native
from gpuaug.codecs.native import (
    I8,
    I32,
    I64,
    LOW_32_BITS,
    address_of,
    call,
    load32,
    load64,
    store32,
    store64,
)
from gpuaug.codecs.raster import UINT8, Raster, damaged
from gpuaug.codecs.types import Header, Window

# An `api` array holds these functions, then a version and its struct size, then harmless warnings.
_FUNCTIONS = (
    "jpeg_std_error",
    "jpeg_CreateDecompress",
    "jpeg_mem_src",
    "jpeg_read_header",
    "jpeg_has_multiple_scans",
    "jpeg_start_decompress",
    "jpeg_crop_scanline",
    "jpeg_skip_scanlines",
    "jpeg_read_scanlines",
    "jpeg_destroy_decompress",
)
_STD_ERROR, _CREATE, _MEM_SRC, _READ_HEADER, _HAS_SCANS, _START, _CROP, _SKIP, _READ = range(9)
_DESTROY, _VERSION, _STRUCT_SIZE, _HARMLESS = range(9, 13)

# The library refuses any pair but its own. The fields below lie alike in both.
_VERSIONS_AND_SIZES = ((62, 632), (80, 656))
# Found by their text, since their numbers change between releases.
_HARMLESS_WARNINGS = (
    b"extraneous bytes before marker",
    b"unknown JFIF revision",
    b"Unknown Adobe color transform",
    b"Invalid SOS parameters",
)

# One block on the stack holds a jpeg_decompress_struct, a jpeg_error_mgr and our own fields.
_IMAGE_WIDTH, _IMAGE_HEIGHT, _SCALE_DENOMINATOR = 48, 52, 72
_OUTPUT_WIDTH, _OUTPUT_CHANNELS = 136, 148
_ERRORS = 1024
_ERROR_EXIT, _EMIT_MESSAGE, _FORMAT_MESSAGE, _MESSAGE_CODE = (_ERRORS + n for n in (0, 8, 24, 40))
_MESSAGE_TABLE, _LAST_MESSAGE = _ERRORS + 136, _ERRORS + 144
_API, _HOOK, _CROP_LEFT, _CROP_WIDTH, _ROW_POINTERS = range(1280, 1320, 8)
_JUMP_BUFFER = 1536
_BLOCK_BYTES = 2560

_ROWS_PER_READ = 4
_MESSAGE_BYTES = 200
# Chroma is interpolated, so a crop's outer columns differ from a whole decode's. An unfinished
# progressive file is smoothed too, across two blocks.
_MARGIN, _PROGRESSIVE_MARGIN = 4, 72
_WIDEST_BLOCK = 32
_DONE, _FAILED, _UNEXPECTED_SIZE = range(3)
_NO_HOOK = np.zeros(1, np.int64)


def candidate_apis() -> list[np.ndarray]:
    """The ways in which Pillow's libjpeg may be callable; at most one decodes."""
    from PIL import _imaging

    functions = native.addresses(_imaging.__file__, _FUNCTIONS)
    if functions is None or native.addresses(_imaging.__file__, ["_setjmp", "_longjmp"]) is None:
        return []
    harmless = _harmless_codes(functions[_STD_ERROR])
    return [np.array([*functions, *pair, *harmless], np.int64) for pair in _VERSIONS_AND_SIZES]


def _harmless_codes(std_error: int) -> list[int]:
    block = ctypes.create_string_buffer(_BLOCK_BYTES)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(std_error)(ctypes.addressof(block) + _ERRORS)
    table = ctypes.POINTER(ctypes.c_char_p).from_buffer(block, _MESSAGE_TABLE)
    messages = table[: ctypes.c_int.from_buffer(block, _LAST_MESSAGE).value + 1]
    return [
        next((code for code, text in enumerate(messages) if words in text), -1)
        for words in _HARMLESS_WARNINGS
    ]


def huffman_hook(api: np.ndarray) -> np.ndarray | None:
    """What has the library call our Huffman decoder, if this release's insides are known."""
    from PIL import features

    from gpuaug.codecs.huffman import hook

    release = features.version("libjpeg_turbo") or ""
    return hook.build(int(api[_VERSION])) if release.startswith(hook.KNOWN_RELEASES) else None


def decode(
    api: np.ndarray,
    data: bytes,
    header: Header,
    window: Window,
    step: int,
    hook: np.ndarray = _NO_HOOK,
) -> Raster:
    """Decode at 1/`step` scale the rows of `window` and at least its columns, in reduced pixels."""
    left, top, right, bottom = window
    height, channels = bottom - top, header.channels
    widest = min(right - left + 2 * _PROGRESSIVE_MARGIN + _WIDEST_BLOCK, -(-header.width // step))
    out = np.empty(max(height * widest * channels, _MESSAGE_BYTES), UINT8)
    shape = header.height, header.width, channels
    status, left, width = _decode(api, hook, np.frombuffer(data, UINT8), out, *shape, step, *window)
    if status == _FAILED:
        message = out[:_MESSAGE_BYTES].tobytes().partition(b"\0")[0]
        raise damaged("JPEG", message.decode(errors="replace"))
    if status == _UNEXPECTED_SIZE:
        raise damaged("JPEG", "its headers disagree about its size")
    samples = np.ndarray((height, width, channels), UINT8, out)
    if channels == 4:  # By Adobe's custom, the inks are stored inverted.
        np.invert(samples, out=samples)
    return Raster(samples, None, channels == 4, left * step, top * step, step)


def _field(builder: Any, block: Any, offset: int, kind: Any) -> Any:
    return native.emit_load(builder, builder.add(block, I64(offset)), kind)


def _emit_jump(builder: Any, block: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32])
    longjmp = cgutils.get_or_insert_function(builder.module, signature, "_longjmp")
    longjmp.attributes.add("noreturn")
    buffer = builder.inttoptr(builder.add(block, I64(_JUMP_BUFFER)), I8.as_pointer())
    builder.call(longjmp, [buffer, I32(1)])


def _define_handler(module: Any, name: str, parameters: list[Any]) -> tuple[Any, Any]:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
    function.linkage = "internal"
    return function, ir.IRBuilder(function.append_basic_block())


def _define_error_exit(module: Any) -> Any:
    function, builder = _define_handler(module, "gpuaug_error_exit", [I64])
    _emit_jump(builder, function.args[0])
    builder.unreachable()
    return function


def _define_emit_message(module: Any) -> Any:
    """A handler that prints nothing, and fails at a warning (level -1) unless it is harmless."""
    function, builder = _define_handler(module, "gpuaug_emit_message", [I64, I32])
    block, level = function.args
    code, api = _field(builder, block, _MESSAGE_CODE, I32), _field(builder, block, _API, I64)
    fatal = builder.icmp_signed("<", level, I32(0))
    for index in range(len(_HARMLESS_WARNINGS)):
        harmless = builder.trunc(_field(builder, api, 8 * (_HARMLESS + index), I64), I32)
        fatal = builder.and_(fatal, builder.icmp_signed("!=", code, harmless))
    with builder.if_then(fatal):
        _emit_jump(builder, block)
    builder.ret_void()
    return function


@intrinsic
def _handlers(typing_context: Any) -> Any:
    """The addresses of our `error_exit` and `emit_message`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        functions = _define_error_exit(builder.module), _define_emit_message(builder.module)
        words = [builder.ptrtoint(function, I64) for function in functions]
        return context.make_tuple(builder, signature.return_type, words)

    return types.UniTuple(types.int64, 2)(), emit


@intrinsic
def _setjmp(typing_context: Any, buffer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(I32, [I8.as_pointer()])
        setjmp = cgutils.get_or_insert_function(builder.module, kind, "_setjmp")
        setjmp.attributes.add("returns_twice")
        return builder.call(setjmp, [builder.inttoptr(arguments[0], I8.as_pointer())])

    return types.int32(types.int64), emit


@intrinsic
def _zeroed_stack_block(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = cgutils.alloca_once(builder, ir.ArrayType(I8, _BLOCK_BYTES))
        block.align = 16
        cgutils.memset(builder, builder.bitcast(block, I8.as_pointer()), I64(_BLOCK_BYTES), 0)
        return builder.ptrtoint(block, I64)

    return types.int64(), emit


@helper
def _api(block: int, entry: int) -> int:
    return load64(load64(block + _API) + 8 * entry)


@helper
def _read_rows(block: int, out: int, row_bytes: int, rows: int) -> int:
    done = 0
    while done < rows:
        count = min(_ROWS_PER_READ, rows - done)
        for row in range(count):
            store64(block + _ROW_POINTERS + 8 * row, out + (done + row) * row_bytes)
        read = call(_api(block, _READ), (block, block + _ROW_POINTERS, count)) & LOW_32_BITS
        if read == 0:
            return _UNEXPECTED_SIZE
        done += read
    return _DONE


@helper
def _attempt(
    block: int, data: tuple[int, int], out: tuple[int, int], shape: Any, step: int, window: Window
) -> int:
    """Everything that can fail. It holds only integers, so a jump out of it leaks nothing."""
    if _setjmp(block + _JUMP_BUFFER):
        return _FAILED
    (height, width, channels), (left, top, right, bottom) = shape, window
    call(_api(block, _CREATE), (block, _api(block, _VERSION), _api(block, _STRUCT_SIZE)))
    call(_api(block, _MEM_SRC), (block, data[0], data[1]))
    call(_api(block, _READ_HEADER), (block, 1))
    if load32(block + _IMAGE_HEIGHT) != height or load32(block + _IMAGE_WIDTH) != width:
        return _UNEXPECTED_SIZE
    has_scans = call(_api(block, _HAS_SCANS), (block,)) & 0xFF
    margin = _PROGRESSIVE_MARGIN if has_scans else _MARGIN
    store32(block + _SCALE_DENOMINATOR, step)
    call(_api(block, _START), (block,))
    left, right = max(left - margin, 0), min(right + margin, load32(block + _OUTPUT_WIDTH))
    store32(block + _CROP_LEFT, left)
    store32(block + _CROP_WIDTH, right - left)
    # This moves the left edge out to a block's, and writes the result back.
    call(_api(block, _CROP), (block, block + _CROP_LEFT, block + _CROP_WIDTH))
    row_bytes = load32(block + _OUTPUT_WIDTH) * channels
    if load32(block + _OUTPUT_CHANNELS) != channels or row_bytes * (bottom - top) > out[1]:
        return _UNEXPECTED_SIZE
    hook = load64(block + _HOOK)
    if load64(hook) and not has_scans:
        call(load64(hook), (block, hook, load32(block + _CROP_LEFT) * step, right * step))
    if top > 0:
        call(_api(block, _SKIP), (block, top))
    return _read_rows(block, out[0], row_bytes, bottom - top)


@kernel
def _decode(
    api: np.ndarray,
    hook: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    height: int,
    width: int,
    channels: int,
    step: int,
    left: int,
    top: int,
    right: int,
    bottom: int,
) -> tuple[int, int, int]:
    """A status, and the left edge and width of the pixels in `out`, or a message there."""
    block = _zeroed_stack_block()
    store64(block + _API, address_of(api))
    store64(block + _HOOK, address_of(hook))
    store64(block, call(_api(block, _STD_ERROR), (block + _ERRORS,)))
    error_exit, emit_message = _handlers()
    store64(block + _ERROR_EXIT, error_exit)
    store64(block + _EMIT_MESSAGE, emit_message)
    source, target = (address_of(data), len(data)), (address_of(out), len(out))
    shape, window = (height, width, channels), (left, top, right, bottom)
    status = _attempt(block, source, target, shape, step, window)
    if status == _FAILED:
        call(load64(block + _FORMAT_MESSAGE), (block, address_of(out)))
    left, width = load32(block + _CROP_LEFT), load32(block + _OUTPUT_WIDTH)
    call(_api(block, _DESTROY), (block,))
    return status, left, width
