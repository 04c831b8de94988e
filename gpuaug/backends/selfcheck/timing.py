"""Times each route that passed the self-check, on JPEGs like ImageNet's and like a camera's."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from gpuaug._machine import cores_of_this_rank, keep_torch_on_this_thread
from gpuaug.backends.base import Backend
from gpuaug.backends.kornia import KorniaBackend
from gpuaug.backends.routes import SIZES, Timing, candidates, open_route
from gpuaug.backends.selfcheck import trial
from gpuaug.plan.geometry import scaling
from gpuaug.plan.ops import Warp, crop
from gpuaug.samples.jobs import Job, Results

# Each size's (height, width), and how many such files make a batch.
_FILES = {"small": ((375, 500), 32), "large": ((1200, 1600), 4)}
_SIDE = 224
_MOST_CORES = 16
_ROUND_SECONDS = 0.15


def time_routes(device: torch.device, passed: Collection[str]) -> list[Timing]:
    """Raises if the card cannot be timed. A route that fails, or is wrong, is left out."""
    seconds_on(device, lambda: None)
    cores = min(_MOST_CORES, cores_of_this_rank())
    host_decoded = KorniaBackend(device, torch.contiguous_format, "triton" in passed)
    with contextlib.ExitStack() as stack:
        backends: dict[str, Backend] = {}
        rounds: list[tuple[Timing, _Rounds]] = []
        for size in SIZES:
            photo = _Photo(size)
            for route in candidates(passed, size):
                with _left_out_on_failure(host_decoded):
                    if route not in backends:
                        backends[route] = open_route(route, host_decoded)
                        stack.callback(backends[route].close)
                    timer = _Rounds(backends[route], photo, cores, stack)
                    rounds.append((Timing(size, route, *timer.wall_and_host(), None, cores), timer))
        # The profiler slows every launch from then on, so it comes last.
        timings = [timing._replace(card_seconds=timer.card()) for timing, timer in rounds]
    if all(timing.card_seconds for timing in timings):
        return timings
    return [timing for timing, _ in rounds]  # Some routes' time on the card must not count as none.


def seconds_on(device: torch.device, work: Callable[[], object]) -> float:
    """How long `work` takes by the card's clock, until the card has done it too."""
    start, end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
    stream = torch.cuda.current_stream(device)
    start.record(stream)
    start.synchronize()
    work()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1000


@contextlib.contextmanager
def _left_out_on_failure(host_decoded: KorniaBackend) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if trial.is_busy(error):
            raise
        host_decoded.notes.clear()  # The other routes share them.


class _Photo:
    """A JPEG with the weight of a real one, and a crop of about half of it, as in training."""

    def __init__(self, size: str) -> None:
        (height, width), self.rows = _FILES[size]
        grain = np.random.default_rng(0).standard_normal((height, width, 1), np.float32)
        self._data = trial.encode(
            trial.waves((height, width)) + 8 * grain, "RGB", "JPEG", quality=92
        )
        side = height * 4 // 5
        window = crop(np.array([(width // 5, height // 10)]), np.full((self.rows, 2), side))
        shrink = scaling(self.rows, side / _SIDE), np.full((self.rows, 2), _SIDE)
        self._ops = window, Warp(*shrink, "bilinear", "bilinear")
        on_host = KorniaBackend(torch.device("cpu"), torch.contiguous_format)
        (self.expected,) = trial.render(on_host, [self.job().take(np.arange(1))])

    def job(self) -> Job:
        files = [("a photo", self._data)] * self.rows
        return trial.job_of(files, self._ops, Results(self.rows), "images", labels=False)


class _Rounds:
    """Keeps a backend as busy as a loader would. A round gives each thread one batch."""

    def __init__(
        self, backend: Backend, photo: _Photo, cores: int, stack: contextlib.ExitStack
    ) -> None:
        self._backend, self._photo = backend, photo
        self._threads = cores + backend.waiting_threads
        self._images = self._threads * photo.rows
        pool = ThreadPoolExecutor(self._threads, initializer=keep_torch_on_this_thread)
        self._pool = stack.enter_context(pool)

    def _batch(self, _: int) -> trial.Picture:
        return trial.render(self._backend, [self._photo.job()])[0]

    def _run(self) -> list[trial.Picture]:
        return list(self._pool.map(self._batch, range(self._threads)))

    def wall_and_host(self) -> tuple[float, float]:
        """Seconds for each image. The quickest round counts, since a disturbance only slows one."""
        trial.difference(self._run()[0], self._photo.expected)  # This also compiles and builds.
        times: list[float] = []
        began = time.process_time()
        while len(times) < 2 or sum(times) < _ROUND_SECONDS:
            times.append(seconds_on(self._backend.device, self._run))
        host = (time.process_time() - began) / len(times)
        return min(times) / self._images, host / self._images

    def card(self) -> float | None:
        """Seconds of kernels and copies for each image. Only a profiler sees DALI's streams."""
        try:
            with profile(activities=[ProfilerActivity.CUDA]) as trace:
                self._run()
            on_card = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
        except (AssertionError, RuntimeError):  # This build or driver has no profiler.
            return None
        return float(sum(event.time_range.elapsed_us() for event in on_card)) / 1e6 / self._images
