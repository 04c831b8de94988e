"""How gpuaug shares a device: on a stream of its own, with uploads that never make CUDA wait."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch


class DeviceStream:
    """Runs torch work whatever modes the caller has set. On CUDA, it then waits for that work.

    Waiting on one of the loader's threads rules out races: when a block ends, its inputs may be
    freed and any stream may read its outputs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: torch.cuda.Stream | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if torch.amp.is_autocast_available(self.device.type):
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if self.device.type == "cuda":
                # A new thread's current card is 0, where every rank would otherwise open a context.
                stack.enter_context(torch.cuda.device(self.device))
                stream = self._own_stream()
                stack.enter_context(torch.cuda.stream(stream))
                stack.callback(lambda: _end_of(stream).synchronize())
            yield

    def hand_over(self, outputs: Iterable[torch.Tensor]) -> None:
        """Keep the outputs' memory from our later batches until the current stream has used it."""
        if self.device.type == "cuda":
            stream = torch.cuda.current_stream(self.device)
            for output in outputs:
                output.record_stream(stream)

    def close(self) -> None:
        """Give back the freed blocks that torch would keep for this stream alone."""
        stream, self._stream = self._stream, None
        if stream is not None and torch.cuda.is_initialized():  # It is not in a forked child.
            torch.cuda.empty_cache()

    def _own_stream(self) -> torch.cuda.Stream:
        with self._lock:
            if self._stream is None:
                # High priority, or a batch would queue behind a whole training step.
                self._stream = torch.cuda.Stream(self.device, priority=-1)
            return self._stream


def takes_any_thread(device: torch.device) -> bool:
    """MPS does not: work from a second thread, beside the user's own, can abort the process."""
    return device.type in ("cpu", "cuda")


def queued_work(device: torch.device) -> list[torch.cuda.Event]:
    """Events that end what this thread's current stream, and the default one, hold now."""
    if device.type != "cuda":
        return []
    streams = {torch.cuda.current_stream(device), torch.cuda.default_stream(device)}
    return list(map(_end_of, streams))


def _end_of(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # Sleeping leaves the core to the decoders.
    event.record(stream)
    return event


MOST_GRID_ROWS = 65535
"""CUDA's limit on a grid's second axis."""

launching = threading.Lock()
"""Neither Triton's compiler nor its interpreter is meant for several threads."""

_ALIGNMENT = 16
TORCH_TYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}


def staging(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A host tensor to copy from. torch reuses a pinned one only once its copy has run."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device="cpu")
    with torch.cuda.device(device):  # Pinning needs a context, which must not open on card 0.
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def to_device(staged: torch.Tensor, device: torch.device) -> torch.Tensor:
    # Only CUDA's allocator keeps the host's bytes alive for a copy that is still queued.
    return staged.to(device, non_blocking=device.type == "cuda")


def send(
    arrays: Sequence[np.ndarray], device: torch.device, dtypes: Sequence[np.dtype] | None = None
) -> tuple[torch.Tensor, list[int]]:
    """Upload arrays, as `dtypes`, in one copy. Returns the bytes, and where each array starts."""
    dtypes = dtypes or [array.dtype for array in arrays]
    sizes = (array.size * dtype.itemsize for array, dtype in zip(arrays, dtypes, strict=True))
    *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    host = staging([total or _ALIGNMENT], torch.uint8, device)
    memory = host.numpy()
    for array, dtype, start in zip(arrays, dtypes, starts, strict=True):
        np.copyto(np.ndarray(array.shape, dtype, memory, start), array, casting="unsafe")
    return to_device(host, device), starts


def upload_all(
    arrays: Sequence[np.ndarray], device: torch.device, dtypes: Sequence[np.dtype] | None = None
) -> list[torch.Tensor]:
    """Contiguous tensors of the arrays, as `dtypes`, after one copy."""
    if not arrays:
        return []
    dtypes = dtypes or [array.dtype for array in arrays]
    memory, starts = send(arrays, device, dtypes)
    return [
        memory[start : start + array.size * dtype.itemsize]
        .view(TORCH_TYPES[dtype])
        .view(array.shape)
        for array, dtype, start in zip(arrays, dtypes, starts, strict=True)
    ]


def upload(values: object, dtype: type, device: torch.device) -> torch.Tensor:
    """A tensor of a small table of numbers."""
    return upload_all([np.asarray(values, dtype)], device)[0]


def download(tensor: Any) -> np.ndarray:
    """The values of a finished tensor on a card, with no wait for the user's own stream."""
    host = staging(tensor.shape, tensor.dtype, tensor.device)
    with DeviceStream(tensor.device).working():
        host.copy_(tensor, non_blocking=True)
    return host.numpy()
