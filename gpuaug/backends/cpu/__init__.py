"""The backend for machines with no GPU: compiled kernels on the loader's own threads."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy import ndarray

from gpuaug._errors import BadSample
from gpuaug.backends.base import Outputs, aim, holders_of, stages_of, write
from gpuaug.backends.cpu.kernels import resample_any, resample_labels, resample_rgb
from gpuaug.backends.cpu.layout import describe
from gpuaug.device import DeviceStream, staging, takes_any_thread, to_device
from gpuaug.plan.passes import FILTER, SOURCE, TARGET, THEN, THEN_ROW, WINDOW
from gpuaug.plan.rows import groups, picked, take
from gpuaug.plan.steps.mixture import Accumulate
from gpuaug.samples.jobs import Job, Results

_WORTH_REUSING = 1 << 20
_WORTH_MAPPING = 8 << 20
_ALIGNMENT = 64


class BufferPool:
    """Reuses the batches that the user has dropped. A page fault costs more than filling it."""

    def __init__(self) -> None:
        # No lock: blocks come back from finalizers, which can run in the middle of `tensor`.
        self._free: deque[np.ndarray] = deque(maxlen=6)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_REUSING:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._block(size + _ALIGNMENT)
        start = -block.ctypes.data % _ALIGNMENT
        lent = block[start : start + size]
        # torch holds `lent` for as long as the tensor's storage, or any view of it, lives.
        weakref.finalize(lent, _give_back, weakref.ref(self._free), block).atexit = False
        return torch.from_numpy(lent).view(dtype).view(shape)

    def _block(self, size: int) -> np.ndarray:
        with contextlib.suppress(IndexError):  # Another thread took the last one.
            for _ in range(len(self._free)):
                block = self._free.pop()
                if len(block) == size:
                    return block
                self._free.appendleft(block)
        return _fresh_block(size)


def _fresh_block(size: int) -> np.ndarray:
    if size < _WORTH_MAPPING or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(size, np.uint8)
    # malloc would keep a freed block for the thread that made it, and each pass has new threads.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel with no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _give_back(pool: weakref.ref[deque[np.ndarray]], block: np.ndarray) -> None:
    if (free := pool()) is not None:
        free.append(block)


class CpuBackend:
    name = "cpu"
    # One more than the cores, so that a core has work while a thread waits for the GIL or a file.
    waiting_threads = 1

    def __init__(self, device: torch.device, memory_format: torch.memory_format) -> None:
        self.device, self.memory_format = device, memory_format
        self.notes: list[str] = []
        self.pool, self.stream = BufferPool(), DeviceStream(device)

    def begin(self) -> _Work:
        return _Work(self)

    def route(self, job: Job) -> list[tuple[str, str]]:
        runners = {"resample": "a compiled kernel on the CPU"}
        route = [("decode", "the host"), *((s, runners.get(s, "the CPU")) for s in stages_of(job))]
        if self.device.type != "cpu":
            route.append(("upload", f"one copy of the batch to {self.device}"))
        return route

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Memory on the host to render into. For a card it is pinned, and torch reuses it."""
        if self.device.type == "cuda":
            return staging(shape, dtype, self.device)
        return self.pool.tensor(shape, dtype)

    def close(self) -> None:
        self.pool = BufferPool()
        self.stream.close()


class _Work:
    def __init__(self, backend: CpuBackend) -> None:
        self._backend, self._outputs = backend, Outputs(backend.empty, backend.memory_format)
        self._on_host: dict[Hashable, Results] = {}
        self._uploaded: dict[int, torch.Tensor] = {}

    def add(self, job: Job) -> None:
        if job := job.load():
            if self._backend.device.type != "cpu":
                self._on_host[job.column] = job.results
            render(self._outputs.place(job))

    def finish(self) -> None:
        if takes_any_thread(self._backend.device):
            self._upload()

    def hand_over(self) -> None:
        self._upload()
        self._backend.stream.hand_over(self._uploaded.values())

    def _upload(self) -> None:
        if not self._on_host:
            return
        with self._backend.stream.working():
            device = self._backend.device
            self._uploaded = {
                id(batch): to_device(batch, device) for batch in self._outputs.tensors
            }
        while self._on_host:
            column, results = self._on_host.popitem()
            holders = results.column(column)
            holders[:] = [self._uploaded.get(id(holder), holder) for holder in holders]
        del self._outputs


_ALONE = CpuBackend(torch.device("cpu"), torch.contiguous_format)


def render_alone(job: Job) -> None:
    _ALONE.begin().add(job)


_UINT8, _FLOAT32, _INT64 = np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.int64)
_LIKE = {dtype: dtype.type(0) for dtype in (_UINT8, _FLOAT32, _INT64)}
_WRITABLE: dict[torch.dtype, np.dtype] = {
    torch.float32: _FLOAT32,
    torch.uint8: _UINT8,
    torch.int64: _INT64,
}


def render(job: Job) -> None:
    """Write a loaded job's outputs to their places. Rows of one pass take one call together."""
    programs, dtype = job.programs, _WRITABLE.get(job.dtype)
    last = programs.passes[np.arange(len(job)), programs.counts - 1]
    aim(last, holders_of(job, job.rows), job.rows)
    is_direct = (programs.counts == 1) & (dtype is not None)
    if dtype is not None and len(direct := is_direct.nonzero()[0]):
        _resample(last.values[direct], picked(job.sources, direct), dtype, programs.labels)
    # The others go one by one, so that a picture stays in the cache from each step to the next.
    for position in (~is_direct).nonzero()[0].tolist():
        try:
            _render_row(job, position, last.values[position : position + 1], dtype)
        except BadSample as problem:
            job.results.failures.setdefault(int(job.rows[position]), problem)


def _render_row(job: Job, position: int, last: ndarray, dtype: np.dtype | None) -> None:
    programs, pixels = job.programs, job.sources[position]
    held: tuple[ndarray, ...] = ()
    passes, spare = programs.passes[position, : programs.counts[position] - 1], None
    for values, only_copies in zip(passes.values[:, None], passes.only_copies(), strict=True):
        shape = (*values[0, TARGET + 1 : TARGET + 4],)
        if spare is not None and only_copies and pixels.shape == shape:
            planes = np.ascontiguousarray(spare)
        else:
            planes = _into_new_planes(values, pixels, programs.labels)
        then, row = map(int, values[0, THEN : THEN_ROW + 1].tolist())
        if then >= 0:
            step = programs.steps[then]
            if isinstance(step, Accumulate):
                result, held = step.add(planes, np.float32(step.weights[row]), held)
            elif (result := step.on_host(planes, row)) is None:
                result = take(step, [row]).in_torch(torch.from_numpy(planes)[None])[0].numpy()
            planes = result
        # The next step may overwrite these planes, unless a mixture still holds them.
        pixels, spare = planes.transpose(1, 2, 0), None if held else planes
    if dtype is None:
        planes = _into_new_planes(last, pixels, programs.labels)
        write(job, job.rows[position : position + 1], torch.from_numpy(planes)[None])
    else:
        _resample(last, [pixels], dtype, programs.labels)


def _into_new_planes(values: ndarray, pixels: ndarray, labels: bool) -> ndarray:
    height, width, channels = map(int, values[0, TARGET + 1 : TARGET + 4].tolist())
    dtype = _INT64 if labels and pixels.dtype.kind != "f" else _FLOAT32
    planes = np.empty((channels, height, width), dtype)
    describe(planes.transpose(1, 2, 0), values, 0, TARGET)
    _resample(values, [pixels], dtype, labels)
    return planes


def _resample(values: ndarray, pictures: Sequence[ndarray], dtype: np.dtype, labels: bool) -> None:
    """Run the passes `values`, which are aimed at outputs of `dtype`, on HWC pictures."""
    pictures, note = list(pictures), describe.dispatcher
    for row, pixels in enumerate(pictures):
        if pixels.dtype is not _UINT8 or not pixels.flags.c_contiguous:
            pixels = pictures[row] = _readable(pixels, values[row], labels)
        note(pixels, values, row, SOURCE)
    for (source, is_rgb), at in groups((p.dtype, p.shape[2] == 3) for p in pictures).items():
        table = values if len(at) == len(values) else values[at]
        if labels:
            resample_labels(table, _LIKE[source], _LIKE[dtype])
            continue
        if is_rgb and source == _UINT8:
            table = table[resample_rgb(table, dtype == _UINT8)]
        if len(table):
            resample_any(table, dtype == _UINT8, _LIKE[source])


def _readable(pixels: ndarray, values: ndarray, labels: bool) -> ndarray:
    """The pixels, or else their window alone in a type and layout that the kernels take."""
    dtype = pixels.dtype
    if dtype not in _LIKE or (dtype == _INT64 and not labels):
        dtype = _INT64 if labels and dtype.kind != "f" else _FLOAT32
    elif not values[FILTER] or pixels.strides[1] == pixels.shape[2] * pixels.itemsize:
        return pixels
    left, top, right, bottom = map(int, values[WINDOW : WINDOW + 4].tolist())
    values[WINDOW : WINDOW + 4] = 0, 0, right - left, bottom - top
    return np.array(pixels[top:bottom, left:right], dtype, order="C")
