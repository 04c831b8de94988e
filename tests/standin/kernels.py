"""Runs Triton's kernels in its interpreter, and checks every address that they use.

Triton's own switch is read at import, and would keep the same process from compiling. So this
module, and no other, reaches into the interpreter.
"""

import functools
import importlib.util
import threading
from unittest import mock

import numpy as np

from tests.standin import ledger, memory, streams
from tests.standin.operations import on_host, tensors_in

_TILES_AT_ONCE = 256
_one_launch = threading.Lock()


def patches():
    if importlib.util.find_spec("triton"):
        from triton.runtime.jit import JITFunction

        yield mock.patch.multiple(JITFunction, run=_launch, __call__=_call)


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _call(kernel, *args, **kwargs):
    """One kernel calls another. The launch has patched the language already, which is slow."""
    return _interpreted(kernel.fn).rewrite()(*args, **kwargs)


def _launch(kernel, *args, grid, warmup, **kwargs):
    from triton.language import standard
    from triton.runtime import interpreter

    stream = streams.current()
    for tensor in tensors_in((args, kwargs)):
        if tensor.device != stream.device:
            ledger.fail(f"Mixed devices: a kernel on {stream.device} got {tensor.device}")
    stream.launch(f"triton {kernel.fn.__name__}")
    args, kwargs = on_host((args, kwargs))
    # As in a compiled kernel. Looking for overflow would take much of the time.
    unchecked = interpreter.InterpreterOptions(sanitize_overflow=False)
    with (
        _one_launch,
        mock.patch.object(interpreter.interpreter_builder, "options", unchecked),
        _checked_addresses(interpreter, stream),
        _tiles_at_once(interpreter, grid[0]),
    ):
        # Triton's own kernels, such as `zeros`, reach the language by another name.
        language = interpreter._patch_lang(standard.zeros.fn)
        try:
            groups = -(-grid[0] // _TILES_AT_ONCE)
            _interpreted(kernel.fn).run(*args, grid=(groups, *grid[1:]), warmup=False, **kwargs)
        finally:
            language.restore()


def _checked_addresses(interpreter, stream):
    builder, seen = interpreter.InterpreterBuilder, set()
    load, store = builder.create_masked_load, builder.create_masked_store

    def checked(pointers, mask, values, writes):
        """The three in one shape, which the interpreter's own load and store need."""
        handles = [pointers, mask] + [values] * (values is not None)
        arrays = map(np.ascontiguousarray, np.broadcast_arrays(*(each.data for each in handles)))
        handles = [type(old)(new, old.dtype) for old, new in zip(handles, arrays, strict=True)]
        addresses = handles[0].data[handles[1].data]
        while addresses.size:
            block = memory.block_at(int(addresses.min()))
            if block.owner.device != stream.device:
                ledger.fail(f"Mixed devices: a kernel got an address on {block.owner.device}")
            if (block, writes) not in seen:
                seen.add((block, writes))
                block.use(stream, writes)
            addresses = addresses[addresses >= block.start + block.size]
        return [*handles, None][:3]

    def checked_load(self, pointers, mask, other, *rest):
        return load(self, *checked(pointers, mask, other, writes=False), *rest)

    def checked_store(self, pointers, values, mask, *rest):
        pointers, mask, values = checked(pointers, mask, values, writes=True)
        return store(self, pointers, values, mask, *rest)

    return mock.patch.multiple(
        builder, create_masked_load=checked_load, create_masked_store=checked_store
    )


def _tiles_at_once(interpreter, tiles):
    """Gives every value a leading axis, for the programs along the grid's first.

    The interpreter's time goes by its operations, not by their size. This serves kernels whose
    blocks have one axis, and whose tiles all branch alike.
    """
    import triton.language as tl

    builder = interpreter.InterpreterBuilder
    program_id = builder.create_get_program_id

    def program_ids(self, axis):
        if axis:
            return program_id(self, axis)
        tl.tensor.__bool__ = _common_truth  # The launch puts the original back.
        first = self.grid_idx[0] * _TILES_AT_ONCE
        ids = np.arange(first, min(first + _TILES_AT_ONCE, tiles), dtype=np.int32)
        return interpreter.TensorHandle(ids[:, None], tl.int32)

    def splat(self, block_type, scalar):
        (lanes,) = block_type.shape
        return interpreter.TensorHandle(
            np.atleast_1d(scalar.data).repeat(lanes, -1), scalar.dtype.scalar
        )

    return mock.patch.multiple(builder, create_get_program_id=program_ids, create_splat=splat)


def _common_truth(tensor):
    values = tensor.handle.data
    if tensor.type.is_block() or values.all():
        return True
    if values.any():
        ledger.fail("The stand-in cannot run a kernel whose tiles branch differently")
    return False
