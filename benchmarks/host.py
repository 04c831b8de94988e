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
from time import perf_counter, thread_time
from typing import Any

import torch

from benchmarks import inputs
from benchmarks.contenders import ours
from benchmarks.loaders import gpuaug_transform
from benchmarks.workloads import WORKLOADS, case_of
from gpuaug import codecs
from gpuaug.bench import report
from gpuaug.bench.comparison import compare
from gpuaug.bench.loaders import leaves
from gpuaug.bench.workloads import Case
from gpuaug.cli import options
from gpuaug.samples.collate import collate
from gpuaug.samples.columns import mark
from gpuaug.samples.planning import plan_sample
from gpuaug.storage.store import Store

TARGET_SHARE = 1 / 20
_HOST_STAGES = ("mark", "draw and fuse", "collate")


def _time_batch(
    batch: Sequence[Sequence[str]], transform: Any, store: Store, number: int
) -> dict[str, float]:
    began = thread_time()
    samples = [mark((*leaves(*files), row), None) for row, files in enumerate(batch)]
    wanted = [sample.files() for sample in samples]
    seconds = {"mark": thread_time() - began}

    opened = [{key: store.request(*file).open() for key, file in w.items()} for w in wanted]
    began = thread_time()
    jobs = [
        plan_sample(sample, files, transform, b"%d/%d" % (number, row), torch.float32)
        for row, (sample, files) in enumerate(zip(samples, opened, strict=True))
    ]
    seconds["draw and fuse"] = thread_time() - began

    _place(jobs)
    began = thread_time()
    collate(samples, range(len(samples)), torch.contiguous_format)
    seconds["collate"] = thread_time() - began

    encoded = [(Path(path).read_bytes(), how) for w in wanted for path, how, *_ in w.values()]
    began = thread_time()
    for data, reading in encoded:
        codecs.decode(data, codecs.read_header(data), reading)
    seconds["decode"] = thread_time() - began
    return {stage: total / len(batch) for stage, total in seconds.items()}


def _place(jobs: list[list[Any]]) -> None:
    """Give each job its row of a batch, as a backend does."""
    for column in zip(*jobs, strict=True):
        program = column[0].program
        batch = torch.empty(len(column), program.channels, *program.size, dtype=column[0].dtype)
        for row, job in enumerate(column):
            job.batch, job.row = batch, row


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
    parser.add_argument("--json", type=options.output_file, metavar="FILE")
    inputs.add_arguments(parser)
    arguments = parser.parse_args(argv)
    costs, rows = {}, []
    for workload in arguments.workload:
        samples = inputs.samples_for(workload, arguments)
        case = case_of(workload, samples)
        cost = costs[workload] = host_cost(case, arguments.seconds)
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
