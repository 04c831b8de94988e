"""Cropped and reduced JPEG decoding, by the libjpeg-turbo that Pillow links to.

libjpeg reports a fault by calling a handler that must not return, and its default one exits the
process. Here, as its manual prescribes, the handler jumps back to a `setjmp`.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy import ndarray

from gpuaug._jit import address_for_c, helper, kernel
from gpuaug.codecs import native
from gpuaug.codecs.jpeg import huffman_hook
from gpuaug.codecs.native import LOW_32_BITS, address_of, call, load32, load64, store32, store64
from gpuaug.codecs.raster import UINT8, Raster, damaged, explained
from gpuaug.codecs.types import Header, Window

# An `api` array holds these functions, our two handlers, a version and its struct size, and then
# the harmless warnings.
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
    "_longjmp",
)
_STD_ERROR, _CREATE, _MEM_SRC, _READ_HEADER, _HAS_SCANS, _START, _CROP, _SKIP, _READ = range(9)
_DESTROY, _LONGJMP, _ON_ERROR, _ON_MESSAGE, _VERSION, _STRUCT_SIZE, _HARMLESS = range(9, 16)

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


def candidate_apis() -> list[ndarray]:
    """The ways in which Pillow's libjpeg may be callable; at most one decodes."""
    from PIL import _imaging

    functions = native.addresses(_imaging.__file__, _FUNCTIONS)
    if functions is None:
        return []
    functions += address_for_c(_error_exit), address_for_c(_emit_message)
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


def hook_for(api: ndarray) -> ndarray | None:
    """What has the library call our Huffman decoder, if this release's insides are known."""
    from PIL import features

    release = features.version("libjpeg_turbo") or ""
    is_known = release.startswith(huffman_hook.KNOWN_RELEASES)
    return huffman_hook.build(int(api[_VERSION])) if is_known else None


def decode(
    api: ndarray,
    data: bytes,
    header: Header,
    window: Window,
    step: int,
    hook: ndarray = _NO_HOOK,
) -> Raster:
    """Decode at 1/`step` scale the rows of `window` and at least its columns, in reduced pixels."""
    left, top, right, bottom = window
    height, channels = bottom - top, header.channels
    widest = min(right - left + 2 * _PROGRESSIVE_MARGIN + _WIDEST_BLOCK, -(-header.width // step))
    out = np.empty(max(height * widest * channels, _MESSAGE_BYTES), UINT8)
    shape = header.height, header.width, channels
    status, left, width = _decode(api, hook, np.frombuffer(data, UINT8), out, shape, step, window)
    if status == _FAILED:
        message = out[:_MESSAGE_BYTES].tobytes().partition(b"\0")[0]
        raise explained("JPEG", ValueError(message.decode(errors="replace")))
    if status == _UNEXPECTED_SIZE:
        raise damaged("JPEG", "its headers disagree about its size")
    samples = ndarray((height, width, channels), UINT8, out)
    if channels == 4:  # By Adobe's custom, the inks are stored inverted.
        np.invert(samples, out=samples)
    return Raster(samples, None, channels == 4, left * step, top * step, step)


@native.primitive
def _setjmp(builder: Any, buffer: Any) -> Any:
    arguments = [native.pointer(builder, buffer)]
    jumped = native.emit_call(builder, "_setjmp", native.I32, arguments, "returns_twice")
    return builder.zext(jumped, native.I64)


@native.primitive
def _zeroed_stack_block(builder: Any) -> Any:
    block = cgutils.alloca_once(builder, ir.ArrayType(native.I8, _BLOCK_BYTES))
    block.align = 16
    cgutils.memset(builder, block, native.I64(_BLOCK_BYTES), 0)
    return builder.ptrtoint(block, native.I64)


@helper
def _api(block: int, entry: int) -> int:
    return load64(load64(block + _API) + 8 * entry)


def _error_exit(block: int) -> int:
    return call(_api(block, _LONGJMP), (block + _JUMP_BUFFER, 1))


def _emit_message(block: int, level: int) -> int:
    """Print nothing, and fail at a warning, whose level is the `int` -1, unless it is harmless."""
    is_fatal = level & LOW_32_BITS == LOW_32_BITS
    for harmless in range(_HARMLESS, _HARMLESS + len(_HARMLESS_WARNINGS)):
        is_fatal &= load32(block + _MESSAGE_CODE) != _api(block, harmless)
    return call(_api(block, _ON_ERROR), (block,)) if is_fatal else 0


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
    api: ndarray, hook: ndarray, data: ndarray, out: ndarray, shape: Any, step: int, window: Window
) -> tuple[int, int, int]:
    """A status, and the left edge and width of the pixels in `out`, or a message there."""
    block = _zeroed_stack_block()
    store64(block + _API, address_of(api))
    store64(block + _HOOK, address_of(hook))
    store64(block, call(_api(block, _STD_ERROR), (block + _ERRORS,)))
    store64(block + _ERROR_EXIT, api[_ON_ERROR])
    store64(block + _EMIT_MESSAGE, api[_ON_MESSAGE])
    source, target = (address_of(data), len(data)), (address_of(out), len(out))
    status = _attempt(block, source, target, shape, step, window)
    if status == _FAILED:
        call(load64(block + _FORMAT_MESSAGE), (block, address_of(out)))
    left, width = load32(block + _CROP_LEFT), load32(block + _OUTPUT_WIDTH)
    call(_api(block, _DESTROY), (block,))
    return status, left, width
