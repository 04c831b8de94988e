"""The ways for a JPEG file to become a batch on a card, and which of them "auto" takes."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from gpuaug.backends.base import Backend, BatchWork
from gpuaug.codecs.types import Opened, encoded_size
from gpuaug.plan.rows import groups
from gpuaug.samples.jobs import Job

if TYPE_CHECKING:
    from gpuaug.backends.kornia import KorniaBackend

ROUTES = {
    "dali": "DALI",
    "dali-card": "DALI, entropy decoding on the card",
    "triton": "host decoding, then Triton",
    "kornia": "host decoding, then torch",
    "cpu": "the cpu backend",
}
SIZES = ("small", "large")
LARGEST_SMALL = 10**6
"""In pixels. Above it, DALI moves entropy decoding to the card by itself."""

_CLOSE = 1.15


class Timing(NamedTuple):
    """What one JPEG costs on a route: seconds in all, of the host's cores, and of the card."""

    size: str
    route: str
    seconds: float
    host_seconds: float
    card_seconds: float | None
    cores: int

    @property
    def burden(self) -> float:
        """The time for which it takes the whole host, and the card, from the training step."""
        return self.host_seconds / self.cores + (self.card_seconds or 0.0)

    def __str__(self) -> str:
        card = "not measured" if self.card_seconds is None else f"{1e3 * self.card_seconds:.2f} ms"
        return (
            f"{1 / self.seconds:,.0f} images/s; for each, host {1e3 * self.host_seconds:.2f} ms "
            f"and card {card}"
        )


def candidates(passed: Collection[str], size: str) -> list[str]:
    """The routes open to JPEGs of a size, given the paths that passed. Untimed, the first wins."""
    routes = ["triton" if "triton" in passed else "kornia", "cpu"]
    if "dali" not in passed:
        return routes
    is_open = size == "small" and not os.environ.get("GPUAUG_DALI_HUFFMAN_THRESHOLD")
    return ["dali", *["dali-card"] * is_open, *routes]


def choose(passed: Collection[str], timings: Iterable[Timing], size: str) -> str:
    """Of the routes that are about as fast as the fastest, the one that is the least burden."""
    routes = candidates(passed, size)
    timed = [timing for timing in timings if timing.size == size and timing.route in routes]
    if not timed:
        return routes[0]
    fastest = min(timing.seconds for timing in timed)
    close = (timing for timing in timed if timing.seconds <= _CLOSE * fastest)
    return min(close, key=lambda timing: timing.burden).route


def account(passed: Collection[str], timings: Sequence[Timing]) -> Iterator[str]:
    """Lines that give each size's route, and the figures behind it."""
    for size, side in zip(SIZES, ("up to", "over"), strict=True):
        yield f"JPEGs of {side} a megapixel take: {ROUTES[choose(passed, timings, size)]}."
        yield from (f"  {ROUTES[t.route]}: {t}" for t in timings if t.size == size)


def on_the_cpu(device: torch.device, memory_format: torch.memory_format) -> Backend:
    from gpuaug.backends.cpu import CpuBackend

    return CpuBackend(device, memory_format)


def open_route(route: str, host_decoded: KorniaBackend) -> Backend:
    """A route's backend, on the device of the one that takes all other pixels."""
    device, memory_format = host_decoded.device, host_decoded.memory_format
    if route == "cpu":
        return on_the_cpu(device, memory_format)
    if route not in ("dali", "dali-card"):
        return host_decoded
    from gpuaug.backends.dali import DaliBackend
    from gpuaug.backends.dali.graph import read_settings

    settings = read_settings()
    if route == "dali-card":
        settings = settings._replace(huffman_threshold=0)
    backend = DaliBackend(device, memory_format, host_decoded, False, settings)
    backend.try_device()
    return backend


class RoutedBackend:
    """Gives small JPEG files to one backend, large ones to another, and all else to a third.

    A file's route depends on the file alone, so its pixels do not depend on its batch.
    """

    def __init__(self, small: Backend, large: Backend, others: Backend) -> None:
        self._small, self._large, self._others = small, large, others
        self._backends = list(dict.fromkeys((small, large, others)))
        self.name = " and ".join(backend.name for backend in self._backends)
        self.device, self.notes = others.device, others.notes
        self.waiting_threads = max(backend.waiting_threads for backend in self._backends)

    def split(self, job: Job) -> Iterator[tuple[Backend, Job]]:
        for backend, at in groups(self._backend_for(s, job) for s in job.sources).items():
            yield backend, job.take(np.array(at))

    def _backend_for(self, source: Opened, job: Job) -> Backend:
        header = source.header
        if source.encoded is None or header.format != "JPEG" or job.programs.labels:
            return self._others
        return self._small if math.prod(encoded_size(source)) <= LARGEST_SMALL else self._large

    def begin(self) -> BatchWork:
        return _RoutedWork(self, {backend: backend.begin() for backend in self._backends})

    def route(self, job: Job) -> list[tuple[str, str]]:
        return self._backend_for(job.sources[0], job).route(job)

    def close(self) -> None:
        for backend in self._backends:
            backend.close()


class _RoutedWork:
    def __init__(self, routed: RoutedBackend, works: dict[Backend, BatchWork]) -> None:
        self._routed, self._works = routed, works

    def add(self, job: Job) -> None:
        for backend, part in self._routed.split(job):
            self._works[backend].add(part)

    def finish(self) -> None:
        for work in self._works.values():
            work.finish()

    def hand_over(self) -> None:
        for work in self._works.values():
            work.hand_over()
