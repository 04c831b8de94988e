"""The loader's own costs: starts of passes, waiting, level over long runs, and workers' memory.

python -m benchmarks.loader [--only NAME] [--scale 0.01] [--json FILE]
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import PIL.Image
import PIL.ImageFilter
import PIL.ImageOps
import psutil
import torch
import torchvision.transforms as v1

import gpuaug
from benchmarks import inputs
from benchmarks.loaders import gpuaug_transform
from gpuaug import transforms as T
from gpuaug.bench import report
from gpuaug.bench.loaders import Mapped, leaves
from gpuaug.cli import options
from gpuaug.datasets import ImageList
from gpuaug.loader.monitor.recorder import Recorder

BATCH_SIZE = 32
Samples = Sequence[Sequence[str]]


class Figure(NamedTuple):
    name: str
    value: float
    at_most: float | None = None


def photos(samples: Samples, **more: Any) -> gpuaug.DataLoader[Any]:
    transform = gpuaug_transform("photos")
    return gpuaug.DataLoader(Mapped(samples, leaves), BATCH_SIZE, True, transform=transform, **more)


def waits(loader: Iterable[Any], step: float = 0.0) -> list[float]:
    """The wait for each batch of a pass. The step sleeps, as a host does while its GPU works."""
    found, asked = [], time.perf_counter()
    for _ in loader:
        found.append(time.perf_counter() - asked)
        if step:
            time.sleep(step)
        asked = time.perf_counter()
    return found


def batch_time(loader: Iterable[Any]) -> float:
    waits(loader)
    return statistics.mean(waits(loader))


def starts(samples: Samples, scale: float) -> Iterable[Figure]:
    for label, more in [("no", {}), ("2 kept", {"num_workers": 2, "persistent_workers": True})]:
        with photos(samples, **more) as loader:
            unit = batch_time(loader)
            first = statistics.median(waits(loader)[0] for _ in range(5))
        yield Figure(
            f"first batch of a later pass, in batch times, {label} workers", first / unit, 3
        )


def waiting(samples: Samples, scale: float) -> Iterable[Figure]:
    epoch = list(itertools.islice(itertools.cycle(samples), max(128, round(6400 * scale))))
    for workers in (0, 2):
        with photos(epoch, num_workers=workers, persistent_workers=workers > 0) as loader:
            unit = batch_time(loader)
            each = waits(loader, step=1.5 * unit)
        share = sum(each) / (sum(each) + 1.5 * unit * len(each))
        yield Figure(f"% of the epoch spent waiting, {workers} workers", 100 * share, 2)
        yield Figure(
            f"longest later wait, in batch times, {workers} workers", max(each[1:]) / unit, 1
        )


def holdings() -> np.ndarray:
    process = psutil.Process()
    return np.array([process.memory_info().rss / 1e6, threading.active_count(), process.num_fds()])


def level(what: str, marks: Sequence[tuple[float, np.ndarray]]) -> Iterable[Figure]:
    """Compares the last of equal stretches with the second, the first being a warm-up."""
    seconds = np.diff([at for at, _ in marks])
    memory, threads, descriptors = marks[-1][1] - marks[2][1]
    yield Figure(f"{what}: time of the last tenth over the second", seconds[-1] / seconds[1], 1.15)
    yield Figure(f"{what}: MB gained", memory, 100)
    yield Figure(f"{what}: threads gained", threads, 0)
    yield Figure(f"{what}: descriptors gained", descriptors, 0)


def long_run(samples: Samples, scale: float) -> Iterable[Figure]:
    tenth = max(1, round(10_000 * scale / BATCH_SIZE))
    # The pass outlasts the measurement, so that its threads are there at every mark.
    count = (10 * tenth + 8) * BATCH_SIZE
    with photos(list(itertools.islice(itertools.cycle(samples), count))) as loader:
        marks = [
            (time.perf_counter(), holdings()) for _ in itertools.islice(loader, 0, None, tenth)
        ]
    yield from level(f"{10 * tenth * BATCH_SIZE:,} samples", marks[:11])


def abandoned(samples: Samples, scale: float) -> Iterable[Figure]:
    tenth = max(1, round(100 * scale))
    for workers in (0, 2):
        with photos(samples, num_workers=workers) as loader:
            marks = [(time.perf_counter(), holdings())]
            for _ in range(10):
                for _ in range(tenth):
                    next(iter(loader))
                marks.append((time.perf_counter(), holdings()))
        yield from level(f"{10 * tenth:,} abandoned passes, {workers} workers", marks)


def _list_file(folder: str, count: int) -> Path:
    """Its files are tiny, since only the list matters."""
    names = [f"a_name_as_long_as_those_of_imagenet_{number:04}.png" for number in range(1000)]
    for name in names:
        PIL.Image.new("RGB", (4, 4)).save(Path(folder, name))
    with (path := Path(folder, f"{count}.txt")).open("w") as file:
        file.writelines(f"{names[row % 1000]} {row % 997}\n" for row in range(count))
    return path


def list_speed(samples: Samples, scale: float) -> Iterable[Figure]:
    """The same number of shuffled samples from a list and from one ten times as long."""
    short = max(2_000, round(100_000 * scale))
    with tempfile.TemporaryDirectory() as folder:
        files = [_list_file(folder, count) for count in (short, 10 * short)]
        before = holdings()[0]
        long = ImageList(files[1])
        yield Figure(f"{10 * short:,} listed files: MB for the list", holdings()[0] - before, 150)
        loaders = [
            gpuaug.DataLoader(each, 50, shuffle=True) for each in (ImageList(files[0]), long)
        ]
        ratios = []
        for _ in range(5):
            times = [sum(waits(itertools.islice(each, short // 500))[1:]) for each in loaders]
            ratios.append(times[1] / times[0])
    name = f"{10 * short:,} listed files: time a sample over that of {short:,}"
    yield Figure(name, statistics.median(ratios), 1.15)


def listed(samples: Samples, scale: float) -> Iterable[Figure]:
    """A whole shuffled pass over a long list."""
    count = max(20_000, round(1_000_000 * scale))
    with tempfile.TemporaryDirectory() as folder:
        dataset = ImageList(_list_file(folder, count))
        loader = gpuaug.DataLoader(dataset, 250, shuffle=True, num_workers=4)
        every = len(loader) // 10
        private = [
            max(psutil.Process(child.pid).memory_full_info().uss for child in workers) / 1e6
            for _ in itertools.islice(loader, every, None, every)
            if (workers := multiprocessing.active_children())
        ]
    yield Figure(f"{count:,} listed files: MB private to a worker", private[-1])
    yield Figure(f"{count:,} listed files: MB that a worker gained", private[-1] - private[0], 5)


def bookkeeping(samples: Samples, scale: float) -> Iterable[Figure]:
    spent, add = [0.0], Recorder.add

    def timed_add(*arguments: Any) -> None:
        began = time.thread_time()
        add(*arguments)
        spent[0] += time.thread_time() - began

    with photos(samples, cache="ram") as loader, mock.patch.object(Recorder, "add", timed_add):
        waits(loader)
        spent[0] = 0.0
        elapsed = sum(waits(loader))
    began = time.perf_counter()
    for _ in range(3 * len(samples)):  # The clock is read three times for each sample.
        time.perf_counter()
    clocks = time.perf_counter() - began
    yield Figure("% of a cached pass spent on stats", 100 * (spent[0] + clocks) / elapsed, 1)


def overhead(samples: Samples, scale: float) -> Iterable[Figure]:
    """With one pixel an image, what is left is Python: in the loader, planning and backend."""
    pixel = gpuaug.Image(np.zeros((1, 1, 3), np.uint8))
    dataset = [(pixel, 0)] * max(1000, round(50_000 * scale))
    with gpuaug.DataLoader(dataset, BATCH_SIZE, transform=T.Compose([])) as loader:
        yield Figure("microseconds a one-pixel sample", 1e6 * batch_time(loader) / BATCH_SIZE)


def _median_filter(image: Any) -> Any:
    return image.filter(PIL.ImageFilter.MedianFilter(3))


def _python_loop(image: Any) -> Any:
    return sum(range(200_000)) and image


def _mirror(image: Any) -> Any:
    return PIL.ImageOps.mirror(image)


def untranslated_pair(
    samples: Samples, step: Any, is_tiny: bool, workers: int
) -> list[torch.utils.data.DataLoader[Any]]:
    """One pipeline with `step` in it, under gpuaug's loader and under torch's."""
    crop = v1.RandomCrop(32, 4) if is_tiny else v1.RandomResizedCrop(224)
    pipeline = v1.Compose([crop, step, v1.ToTensor(), v1.Normalize([0.5] * 3, [0.25] * 3)])
    ours, theirs = leaves, lambda path: pipeline(PIL.Image.open(path).convert("RGB"))
    if is_tiny:
        samples = [(np.full((32, 32, 3), row % 256, np.uint8),) for row in range(8 * len(samples))]
        ours, theirs = PIL.Image.fromarray, lambda array: pipeline(PIL.Image.fromarray(array))
    more: Any = {"num_workers": workers, "persistent_workers": workers > 0}
    size = 256 if is_tiny else BATCH_SIZE
    return [
        gpuaug.DataLoader(Mapped(samples, ours), size, transform=pipeline, device="cpu", **more),
        torch.utils.data.DataLoader(Mapped(samples, theirs), size, **more),
    ]


def untranslated(samples: Samples, scale: float) -> Iterable[Figure]:
    """A step with no translation, to torch's loader with as many workers."""
    epoch = list(itertools.islice(itertools.cycle(samples), max(32, round(640 * scale))))
    steps = (_median_filter, False), (_python_loop, False), (_mirror, False), (_mirror, True)
    for (step, is_tiny), workers in itertools.product(steps, (0, 2)):
        loaders = untranslated_pair(epoch, step, is_tiny, workers)
        ours, unit = map(batch_time, loaders)
        name = f"{step.__name__[1:]} on {'tiny images' if is_tiny else 'photos'}, {workers} workers"
        yield Figure(f"{name}: time over torch's", ours / unit, 1)
        ours, theirs = (np.mean(waits(each, unit)) + unit for each in loaders)
        yield Figure(f"{name}: the same with a training step", ours / theirs, 1)


CASES = {
    case.__name__: case
    for case in (
        starts, waiting, long_run, abandoned, list_speed, listed, bookkeeping, overhead,
        untranslated,
    )
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    inputs.add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1.0, help="shorten the runs, for a trial")
    parser.add_argument("--json", type=options.output_file)
    arguments = parser.parse_args()
    samples = inputs.samples_for("photos", arguments)
    figures = [one for name in arguments.only for one in CASES[name](samples, arguments.scale)]
    rows = [
        [name, f"{value:.2f}", *(("", "") if most is None else (f"{most:g}", _met(value <= most)))]
        for name, value, most in figures
    ]
    machine = report.machine()
    print(
        report.one_line(machine), report.table(["", "measured", "at most", "met"], rows), sep="\n"
    )
    if arguments.json:
        results = {"machine": machine, "figures": [figure._asdict() for figure in figures]}
        arguments.json.write_text(json.dumps(results, indent=2))


def _met(is_met: bool) -> str:
    return "yes" if is_met else "NO"


if __name__ == "__main__":
    main()
