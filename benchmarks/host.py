"""What a sample costs the host besides its pixels, and how long a second start takes.

    python -m benchmarks.host

In CPU time on one thread, it measures `__getitem__` with marking, then drawing and
fusing, then collating, against decoding the same files whole with gpuaug's decoder. Reading the
header counts as decoding. The target is for drawing, fusing and collating.
The loader's queues and threads are not in it; the cached rows of
`python -m benchmarks` include them. Starts are timed in fresh processes, from building the loader
to its first batch, with the compiled kernels on disk.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter, process_time, thread_time
from typing import Any
from unittest import mock

import torch

import gpuaug
from benchmarks import inputs
from benchmarks.contenders import ours
from benchmarks.loaders import gpuaug_transform
from benchmarks.workloads import WORKLOADS, case_of
from gpuaug import codecs
from gpuaug.backends.base import Outputs
from gpuaug.backends.kornia import KorniaBackend
from gpuaug.bench import report
from gpuaug.bench.comparison import compare
from gpuaug.bench.loaders import Mapped, leaves
from gpuaug.bench.workloads import Case
from gpuaug.cli import options
from gpuaug.samples.collate import collate
from gpuaug.samples.columns import Table
from gpuaug.samples.jobs import Results
from gpuaug.samples.planning import Planner
from gpuaug.storage.store import Store

TARGET_SHARE = 1 / 20
_HOST_STAGES = ("mark", "draw and fuse", "collate")
_CARD_BATCH = 256


def _time_batch(
    batch: Sequence[Sequence[str]], transform: Any, store: Store, number: int
) -> dict[str, float]:
    began, rows = thread_time(), list(range(len(batch)))
    table = Table([(*leaves(*files), row) for row, files in enumerate(batch)], rows)
    table.results, wanted = Results(len(rows)), list(map(table.files, rows))
    seconds = {"mark": thread_time() - began}

    opened = [{key: store.request(*file).open() for key, file in w.items()} for w in wanted]
    began = thread_time()
    keys = [b"%d/%d" % (number, row) for row in rows]
    jobs = Planner(table, rows, keys, opened).jobs(transform._extend, torch.float32)
    seconds["draw and fuse"] = thread_time() - began

    outputs = Outputs(lambda shape, dtype: torch.empty(shape, dtype=dtype), torch.contiguous_format)
    for job in jobs:
        outputs.place(job)
    began = thread_time()
    collate([(table, row) for row in rows], rows, torch.contiguous_format)
    seconds["collate"] = thread_time() - began

    encoded = [(Path(path).read_bytes(), how) for w in wanted for path, how, *_ in w.values()]
    began = thread_time()
    for data, reading in encoded:
        codecs.decode(data, codecs.read_header(data), reading)
    seconds["decode"] = thread_time() - began
    return {stage: total / len(batch) for stage, total in seconds.items()}


def _no_launch(*_: Any) -> None:
    """A mock would keep every call's tensors."""


def card_route_cost(case: Case, seconds: float) -> float:
    """A whole loader's CPU seconds a sample up to Triton's launch, with the pixels cached.

    Tensors on the host take the place of the device cache's, so no call of CUDA is in it.
    """
    backend = KorniaBackend(torch.device("cpu"), torch.contiguous_format, use_triton=True)
    samples = list(itertools.islice(itertools.cycle(case.samples), 32 * _CARD_BATCH))
    steps = gpuaug_transform(case.workload)
    loader: Any = gpuaug.DataLoader(
        Mapped(samples, leaves), _CARD_BATCH, transform=steps, device="cpu", cache="ram"
    )
    with (
        mock.patch("gpuaug.loader.session.open_backend", return_value=backend),
        mock.patch("gpuaug.backends.triton._launch", _no_launch),
    ):
        count, timed = sum(1 for _ in loader), list[float]()
        for entry in loader._session.store._pixels.entries.values():
            entry._patch = entry._patch._replace(pixels=torch.tensor(entry._patch.pixels))
        deadline = perf_counter() + seconds
        while not timed or perf_counter() < deadline:
            began = process_time()
            assert sum(1 for _ in loader) == count
            timed.append((process_time() - began) / len(samples))
    loader.close()
    return statistics.median(timed)


def host_cost(case: Case, seconds: float) -> dict[str, Any]:
    """Each stage's seconds per sample in the median batch."""
    transform, store = gpuaug_transform(case.workload), Store(None, torch.device("cpu"))
    stream = itertools.cycle(case.samples)
    batches = (list(itertools.islice(stream, case.batch_size)) for _ in itertools.count())
    try:
        _time_batch(next(batches), transform, store, 0)
        timed: list[dict[str, float]] = []
        deadline = perf_counter() + seconds
        while not timed or perf_counter() < deadline:
            timed.append(_time_batch(next(batches), transform, store, len(timed) + 1))
    finally:
        store.close()
    stages = {stage: statistics.median(batch[stage] for batch in timed) for stage in timed[0]}
    share = (stages["draw and fuse"] + stages["collate"]) / stages["decode"]
    return {
        "seconds_per_sample": stages,
        "share": share,
        "met": share <= TARGET_SHARE,
        "share_with_marking": share + stages["mark"] / stages["decode"],
    }


def second_start(case: Case) -> float:
    for _ in range(2):  # The first compiles whatever is not on disk yet.
        (result,) = compare([ours("auto", "cpu")], case, rounds=0, seconds=1e-3)
    if result.first_batch_seconds is None:
        raise SystemExit(f"gpuaug did not start: {result.not_measured}")
    return result.first_batch_seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=["photos", "streets"])
    parser.add_argument("--seconds", type=options.duration, default=3.0)
    parser.add_argument("--no-start", action="store_true", help="leave out the second start")
    parser.add_argument("--card-route", action="store_true", help=card_route_cost.__doc__)
    parser.add_argument("--json", type=options.output_file, metavar="FILE")
    inputs.add_arguments(parser)
    arguments = parser.parse_args(argv)
    costs, rows = {}, []
    for workload in arguments.workload:
        samples = inputs.samples_for(workload, arguments)
        case = case_of(workload, samples)
        cost = costs[workload] = host_cost(case, arguments.seconds)
        if arguments.card_route:
            spent = cost["card_route_seconds"] = card_route_cost(case, arguments.seconds)
            print(f"{workload}: {1e6 * spent:.1f} µs of the host a sample, up to the launch")
        start = cost["second_start_seconds"] = None if arguments.no_start else second_start(case)
        row = [workload, *(f"{1e6 * each:,.1f}" for each in cost["seconds_per_sample"].values())]
        row += [
            f"{cost['share']:.1%}",
            "yes" if cost["met"] else "NO",
            f"{cost['share_with_marking']:.1%}",
        ]
        rows.append([*row, report.NOT_MEASURED if start is None else f"{start:.2f}"])
    heads = ["workload", *(f"{stage}, µs" for stage in (*_HOST_STAGES, "decode"))]
    heads += ["share", f"at most {TARGET_SHARE:.0%}", "with marking", "second start, s"]
    print(report.table(heads, rows))
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": report.machine(), "costs": costs}))


if __name__ == "__main__":
    main()
