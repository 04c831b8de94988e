"""The process in which one contender runs. Orders and replies are pickled."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import itertools
import math
import os
import pickle
import pkgutil
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from gpuaug.bench.workloads import MEAN, STD, Case, Contender
from gpuaug.diagnosis.watching import bytes_in

_FEWEST_WAVES = 4
_LONGEST_OVERRUN = 2.5


class Runner:
    """An epoch is a number of waves, each a batch for every core, so that no worker idles."""

    def load(self, contender: Contender, case: Case) -> dict[str, Any]:
        self._contender, self._case, self._waves = contender, case, 1
        self._build = pkgutil.resolve_name(contender.builder)
        for name in contender.needs:
            module = importlib.import_module(name)
            if name.startswith("skimage."):  # It puts off each import until the first use.
                inspect.getmembers(module)
        return {}

    def warm_up(self, seconds: float, picture: str | None) -> dict[str, Any]:
        """Start, fill any cache, and choose the length of an epoch that lasts about `seconds`."""
        case, began = self._case, time.perf_counter()
        self.epochs = self._build(case, **self._contender.options)
        images = len(case.samples) if self._contender.cached else 1
        batches = iter(self.epochs(max(case.cores, math.ceil(images / case.batch_size))))
        first = next(batches)
        self._synchronize()
        waited = time.perf_counter() - began
        if self._contender.augments:
            check_batch(first, case, self._contender.device)
            if picture:
                draw_batch(first).save(picture)
        self._consume(itertools.chain([first], batches))
        self._calibrate(seconds)
        _wait_until_idle()
        return {"first_batch_seconds": waited}

    def _calibrate(self, seconds: float) -> None:
        while (took := self._run_epoch()[1]) < seconds / 5:
            self._waves *= 3
        wave = took / self._waves
        fewest = min(_FEWEST_WAVES, int(_LONGEST_OVERRUN * seconds / wave))
        self._waves = max(1, fewest, round(seconds / wave))

    def round(self) -> dict[str, Any]:
        before = _cpu_seconds()
        images, seconds = self._run_epoch()
        after = _cpu_seconds()
        _wait_until_idle()
        return {
            "images": images,
            "seconds": seconds,
            "cpu_seconds": None if before is None or after is None else after - before,
            "peak_bytes": _peak_bytes(),
        }

    def _run_epoch(self) -> tuple[int, float]:
        began = time.perf_counter()
        images = self._consume(self.epochs(self._waves * self._case.cores))
        self._synchronize()
        return images, time.perf_counter() - began

    def _consume(self, batches: Iterable[Sequence[Any]]) -> int:
        images = 0
        for batch in batches:
            images += len(batch[0])
            if self._case.step:
                self._case.step(batch)
        return images

    def _synchronize(self) -> None:
        if self._contender.device != "cpu":
            torch.accelerator.synchronize()


def check_batch(batch: Sequence[torch.Tensor], case: Case, device: str) -> None:
    """Refuse to time a contender that delivers something other than the rest do."""
    kinds = {
        "images": ((case.batch_size, 3, *case.size), torch.float32, device),
        "masks": ((case.batch_size, *case.size), torch.int64, device),
    }
    wanted = [kinds[output] for output in case.outputs]
    found = [(tuple(part.shape), part.dtype, part.device.type) for part in batch]
    if found != wanted:
        raise ValueError(f"its batch is {found}, but the workload's is {wanted}")


def draw_batch(batch: Sequence[torch.Tensor]) -> PIL.Image.Image:
    """The first few samples side by side, with a row for each part."""
    rows = [
        ((row.transpose(1, 2, 0) * STD + MEAN) * 255).round().clip(0, 255)
        if row.ndim == 3
        else row[..., None] * (67, 151, 29) % 256
        for row in (torch.cat(list(part[:8].cpu()), dim=-1).numpy() for part in batch)
    ]
    return PIL.Image.fromarray(np.concatenate(rows).astype(np.uint8))


def _wait_until_idle() -> None:
    """Prefetching and spinning threads must not run on into the next contender's round."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.04)
        if time.process_time() - before < 0.004:
            return


def _workers() -> list[Any] | None:
    """The processes that this one has started; None without psutil."""
    try:
        import psutil
    except ImportError:
        return None
    return psutil.Process().children(recursive=True)


def _cpu_seconds() -> float | None:
    if (workers := _workers()) is None:
        return None
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def _peak_bytes() -> int | None:
    """This process's resident peak, plus what each worker held of its own at its peak."""
    if sys.platform != "linux" or (workers := _workers()) is None:
        return None
    pids = [os.getpid(), *(worker.pid for worker in workers)]
    peaks = sum(bytes_in(f"/proc/{pid}/status", "VmHWM") for pid in pids)
    return peaks - sum(m.rss - m.uss for m in (worker.memory_full_info() for worker in workers))


def describe_error(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    # A worker's error ends in the cause, after a traceback.
    gist = lines[-1] if lines[0].startswith("Caught ") else " ".join(lines)
    return f"{type(error).__name__}: {gist}"[:400]


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for a reply.
    runner = Runner()
    with contextlib.suppress(KeyboardInterrupt, EOFError):
        while True:
            order, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = getattr(runner, order)(**arguments)
            except Exception as error:
                reply = {"error": describe_error(error)}
            pickle.dump(reply, replies)


if __name__ == "__main__":
    serve()
