"""A stage of benchmarks. One process measures each row in turn, which spares imports and memory."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import gc
import os
import re
import traceback
from collections.abc import Sequence
from unittest import mock

import torch

import gpuaug
from benchmarks import inputs
from benchmarks.card.progress import Item, announce, judge_error, seconds_left
from benchmarks.card.rows import Row, throughput_rows, training_rows
from benchmarks.card.training import TrainingStep
from benchmarks.workloads import WORKLOADS, case_of
from gpuaug.bench.comparison import Result
from gpuaug.bench.runner import Runner, describe_error
from gpuaug.bench.workloads import Case

_ROWS = {"training": training_rows, "throughput": throughput_rows}
_ROUNDS = 2
_ROUND_SECONDS = (0.25, 2.0)
# What a row costs, in rounds: its own, and those of starting and of sizing an epoch.
_ROUNDS_IN_A_ROW = _ROUNDS + 4
# Fewer than the full benchmarks take, since making them is on the stage's time.
_FILES = {"streets": 8, "camera": 4, "small": 960, "squares": 960}
# With these, "auto" gives its choice. Any other note of a loader says why it fell back.
_CHOICE_NOTES = ("JPEGs of", "The routes could not be timed")


def card_keeps_time() -> bool:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    end.record()
    end.synchronize()
    try:
        start.elapsed_time(end)
    except RuntimeError:
        return False
    return True


def _item(row: Row, workload: str) -> Item:
    who = row.contender
    result = Result(workload, who.name, who.device, who.cached)
    item = Item(f"{workload}: {result.label}", "not reached", result=vars(result))
    if obstacle := who.obstacle():
        item.status, item.detail = "skipped", obstacle
    return item


def _case(workload: str, arguments: argparse.Namespace) -> Case:
    files = 2 if arguments.rehearse else _FILES.get(WORKLOADS[workload].inputs)
    wanted = argparse.Namespace(**vars(arguments) | {"files": arguments.files or files})
    case = case_of(workload, inputs.samples_for(workload, wanted))
    if arguments.rehearse:
        case = dataclasses.replace(case, batch_size=2, cores=1, size=(32, 32))
    if arguments.kind == "training":
        case = dataclasses.replace(case, step=TrainingStep(case))
    return case


def _measure(row: Row, case: Case, seconds: float, item: Item) -> None:
    assert item.result is not None
    runner = Runner()
    runner.load(row.contender, case)
    if card_keeps_time():
        item.result |= runner.warm_up(seconds, None)
        item.result["rounds"] = [runner.round() for _ in range(_ROUNDS)]
    else:  # The same work, at its shortest, with no figure kept.
        runner.warm_up(0, None)
        runner.round()
    item.status = "passed"
    if isinstance(loader := runner.epochs(1), gpuaug.DataLoader):
        with loader:
            _note_route(loader.explain(), item)


def _note_route(explanation: str, item: Item) -> None:
    backends = re.findall(r"^The (.* backend) runs", explanation, re.MULTILINE)
    resamplers = re.findall(r"^ +resample: (.*)", explanation, re.MULTILINE)
    item.route = ": ".join(backends + resamplers[:1])
    notes = re.findall(r"^Note: (.*)", explanation, re.MULTILINE)
    if reasons := [note for note in notes if not note.startswith(_CHOICE_NOTES)]:
        item.detail = f"fell back: {' '.join(reasons)}"
        if not all("is not installed" in reason for reason in reasons):
            item.status = "failed"


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.card.measure", description=__doc__)
    parser.add_argument("kind", choices=_ROWS)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes")
    parser.add_argument("--contender", nargs="+", help="only the rows of these names")
    inputs.add_arguments(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    planned = [
        (workload, row, _item(row, workload))
        for workload in arguments.workloads
        for row in _ROWS[arguments.kind](workload)
        if not arguments.contender or row.contender.name in arguments.contender
    ]
    announce(*(item for *_, item in planned))
    runnable = [entry for entry in planned if entry[2].status != "skipped"]
    case_for = functools.cache(lambda workload: _case(workload, arguments))
    for at, (workload, row, item) in enumerate(runnable):
        announce(dataclasses.replace(item, status="unfinished"))
        try:
            case = case_for(workload)
            seconds = seconds_left() / (len(runnable) - at) / _ROUNDS_IN_A_ROW
            seconds = min(max(seconds, _ROUND_SECONDS[0]), _ROUND_SECONDS[1])
            with mock.patch.dict(os.environ, row.environment):
                _measure(row, case, seconds, item)
        except Exception as error:
            traceback.print_exc()
            item.status, item.detail = judge_error(describe_error(error))
        announce(item)
        gc.collect()  # Its workers, pipelines and caches must be gone before the next row.


if __name__ == "__main__":
    main()
