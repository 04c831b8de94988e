"""A stream of gpuaug's own, apart from the training step's, and the order between the two."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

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
