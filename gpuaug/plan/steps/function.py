"""A user's function of pixels, which runs on one image at a time."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy import ndarray

from gpuaug._errors import BadSample, Misuse
from gpuaug.plan.draws import nested_scope
from gpuaug.plan.ops import PixelOp

_UNSIGNED = {1: torch.bool, 2**8 - 1: torch.uint8, 2**16 - 1: torch.uint16, 2**32 - 1: torch.uint32}


class Portable:
    """A user's function that can travel from a worker, even if it is a lambda or a closure."""

    __slots__ = ("function",)

    def __init__(self, function: Any) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _unpack, (cloudpickle.dumps(self.function),)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def _unpack(packed: bytes) -> Portable:
    return Portable(pickle.loads(packed))


@dataclass(frozen=True)
class Call(PixelOp):
    """`function` takes one CHW tensor. `seeds` decide `gpuaug.rng()` inside it."""

    function: Portable
    seeds: ndarray
    peak: int | None = None

    @property
    def keeps_unit_range(self) -> bool:
        return False

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        return replace(self, peak=peak)

    def in_torch(self, pixels: torch.Tensor) -> torch.Tensor:
        pairs = zip(pixels.unbind(), self.seeds.tolist(), strict=True)
        return torch.stack([_call_on(image, seed, self) for image, seed in pairs])


def _call_on(image: torch.Tensor, seed: int, op: Call) -> torch.Tensor:
    name = f"Lambda({op.function})"
    if op.peak is None:
        given = image.clone(memory_format=torch.contiguous_format)
    else:
        given = (image * op.peak).round_().clamp_(0, op.peak).to(_UNSIGNED[op.peak]).contiguous()
    try:
        with torch.no_grad(), nested_scope(b"%d" % seed):
            result = op.function.function(given)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        problem = f"{name} raised {type(error).__name__}: {error}"
        if isinstance(error, TypeError | AttributeError):  # Every sample comes as a tensor.
            remedy = "A function of a PIL image goes in Compose as it is, with no Lambda."
            raise Misuse(f"{problem}. It was given a tensor. {remedy}") from error
        raise BadSample(problem) from error
    if not isinstance(result, torch.Tensor) or result.shape != image.shape:
        found = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise Misuse(
            f"{name} must return a tensor of shape {tuple(image.shape)}, but gave {found}. To "
            "change the shape, put the function itself in Compose, where it runs on the CPU."
        )
    if op.peak is not None and result.dtype != given.dtype:
        raise Misuse(
            f"{name} was given {given.dtype} and returned {result.dtype}, whose range is unknown. "
            "Return the same type, or put ToDtype(torch.float32, scale=True) before it."
        )
    return result.as_subclass(torch.Tensor).to(image.device, torch.float32) / (op.peak or 1)
