"""Keeps built pipelines for reuse, lends each to one batch at a time, and survives a fork."""

from __future__ import annotations

import ctypes
import math
import os
import threading
import weakref
from typing import Any

import torch
from nvidia.dali import Pipeline, backend

from gpuaug.backends.base import gist
from gpuaug.backends.dali.graph import Settings, Variant, define

# Every pipeline of this process, lent or idle, so that a forked child can find them all.
_alive: set[Pipeline] = set()


def _disown_inherited() -> None:
    """A child has none of the pipelines' threads, and would hang on using or deleting one."""
    for pipeline in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
        # DALI shuts down whatever is listed there when the interpreter exits.
        getattr(Pipeline, "_pipes", set()).discard(weakref.ref(pipeline))
    _alive.clear()


os.register_at_fork(after_in_child=_disown_inherited)


class RunFailed(RuntimeError):
    """A pipeline raised, and has been dropped."""


class PipelinePool:
    def __init__(self, device: torch.device, settings: Settings) -> None:
        self._device, self._settings = device, settings
        self._process = os.getpid()
        self._idle: list[tuple[Variant, Pipeline]] = []
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(settings.pipelines)
        self._closed = False
        self._release = weakref.finalize(self, _drop_all, self._idle)
        self._release.atexit = False

    @property
    def usable(self) -> bool:
        return not self._closed and self._process == os.getpid()

    def run(self, variant: Variant, inputs: dict[str, Any], capacity: int) -> Any:
        """One batch's TensorList. On a card, it is made and freed in the current stream's order."""
        with self._turns:
            pipeline = self._borrow(variant, capacity)
            try:
                (images,) = pipeline.run(self._stream(), **inputs)
            except Exception as error:
                _alive.discard(pipeline)
                raise RunFailed(f"DALI failed to run a batch. {gist(error)}") from error
            with self._lock:
                self._idle.append((variant, pipeline))
        if self._closed:
            _drop_all(self._idle)
        return images

    def copy(self, images: Any, target: torch.Tensor) -> None:
        """Write the pictures of a run, one after another, to `target`.

        Sharing them through DLPack would have DALI synchronise the whole device for each.
        """
        if sum(map(math.prod, images.shape())) != target.numel():
            raise RunFailed(f"DALI gave {images.shape()} for a batch of {tuple(target.shape)}.")
        address = ctypes.c_void_p(target.data_ptr())
        if (stream := self._stream()) is None:
            images.copy_to_external(address)
        else:
            images.copy_to_external(address, stream, non_blocking=True)

    def _stream(self) -> ctypes.c_void_p | None:
        if self._device.type != "cuda":
            return None
        return ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)

    def close(self) -> None:
        was_usable, self._closed = self.usable, True
        had_pipelines = bool(self._idle)
        _drop_all(self._idle)
        if was_usable and had_pipelines and self._device.type == "cuda":
            backend.ReleaseUnusedMemory()

    def _borrow(self, variant: Variant, capacity: int) -> Pipeline:
        with self._lock:
            alike = next((entry for entry in self._idle if entry[0] == variant), None)
            if alike is not None:
                self._idle.remove(alike)
        if alike is not None:
            if alike[1].max_batch_size >= capacity:
                return alike[1]
            _alive.discard(alike[1])
        on_card = self._device.type == "cuda"
        device_id = self._device.index if on_card else None
        pipeline = define(variant, capacity, self._settings, on_card, device_id)
        _alive.add(pipeline)
        return pipeline


def _drop_all(idle: list[tuple[Variant, Pipeline]]) -> None:
    _alive.difference_update([pipeline for _, pipeline in list(idle)])
    idle.clear()
