"""Runs a user's function of pixels, one image at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gpuaug._errors import BadSample, Misuse
from gpuaug.plan.draws import nested_scope
from gpuaug.plan.pixel_ops import Call

_UNSIGNED = {1: torch.bool, 2**8 - 1: torch.uint8, 2**16 - 1: torch.uint16, 2**32 - 1: torch.uint32}


def call(pixels: torch.Tensor, ops: Sequence[Call]) -> torch.Tensor:
    return torch.stack(
        [_call_on(image, op) for image, op in zip(pixels.unbind(), ops, strict=True)]
    )


def _call_on(image: torch.Tensor, op: Call) -> torch.Tensor:
    name = f"Lambda({getattr(op.function, '__name__', op.function)})"
    if op.peak is None:
        given = image.clone(memory_format=torch.contiguous_format)
    else:
        given = (image * op.peak).round_().clamp_(0, op.peak).to(_UNSIGNED[op.peak]).contiguous()
    try:
        with torch.no_grad(), nested_scope(op.key):
            result = op.function(given)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise BadSample(f"{name} raised {type(error).__name__}: {error}", op.source) from error
    if not isinstance(result, torch.Tensor) or result.shape != image.shape:
        found = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise Misuse(
            f"{name} must return a tensor of shape {tuple(image.shape)}, but gave {found}. To "
            "change the shape, put the function itself in Compose, where it runs on the CPU.",
            op.source,
        )
    if op.peak is not None and result.dtype != given.dtype:
        raise Misuse(
            f"{name} was given {given.dtype} and returned {result.dtype}, whose range is unknown. "
            "Return the same type, or put ToDtype(torch.float32, scale=True) before it.",
            op.source,
        )
    return result.as_subclass(torch.Tensor).to(image.device, torch.float32) / (op.peak or 1)
