"""gpuaug beside every peer and the floor of decoding alone, on each workload.

    python -m benchmarks --json results.json --plot results.png
    python -m benchmarks --workload photos --contender gpuaug albumentations --mode files

Every contender turns the same files into the same float32 batches (and int64 masks) on its
device. "files" decodes in every epoch, from the page cache. "cached" starts from decoded pixels:
gpuaug's `cache="ram"` or `"device"`, and arrays in memory for the peers. `gpuaug-compact` starts
from `Cache(ram=True, quality=95)`, and its bytes and error are given too. gpuaug has its default
arguments; each module of `benchmarks.peers` says how that peer is set up, and
`benchmarks.workloads` what the work is.

`gpuaug.bench.comparison` describes the timing. CPU time includes the workers'. The first
batch is timed from building the loader, after imports. Peak memory is the host's: the process's
resident peak, torch's own libraries included, plus what each worker held of its own.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import compact, inputs, targets
from benchmarks.contenders import CONTENDERS, NAMES
from benchmarks.workloads import WORKLOADS, case_of
from gpuaug.bench import report
from gpuaug.bench.comparison import Result, compare
from gpuaug.bench.workloads import Case, Contender
from gpuaug.cli import options


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for flag, choices in (
        ("--workload", list(WORKLOADS)),
        ("--contender", NAMES),
        ("--mode", ["files", "cached"]),
        ("--device", ["cpu", "cuda"]),
    ):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    options.add_timing(parser, seconds=2.0)
    inputs.add_arguments(parser)
    parser.add_argument("--batch-size", type=options.count, help="in place of the workload's")
    parser.add_argument("--json", type=options.output_file, metavar="FILE")
    parser.add_argument("--plot", type=options.plot_file, metavar="FILE")
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="save each first batch")
    arguments = parser.parse_args(argv)
    arguments.workload = [
        name for name in dict.fromkeys(arguments.workload) if _chosen(arguments, name)
    ]
    if not arguments.workload:
        parser.error("no such contender has that --workload, --mode and --device")
    return arguments


def _chosen(arguments: argparse.Namespace, workload: str) -> list[Contender]:
    return [
        contender
        for contender in CONTENDERS[workload]
        if contender.name in arguments.contender
        and contender.device in arguments.device
        and ("cached" if contender.cached else "files") in arguments.mode
    ]


def _describe(case: Case) -> dict[str, Any]:
    sizes = [Path(files[0]).stat().st_size for files in case.samples]
    return {"files": len(sizes), "mean_bytes": statistics.mean(sizes), "batch": case.batch_size}


def _table(results: Sequence[Result], case: Case) -> str:
    def shown(value: float | None, scale: float, form: str) -> str:
        return "" if value is None else format(value * scale, form)

    peer, floor = (
        targets.find(results, results[0].workload, label) for label in (targets.PEER, targets.FLOOR)
    )
    heads = ["contender", "images/s", "range", "to Albumentations", "of floor", "CPU ms/image"]
    rows = [
        [
            result.label,
            report.speed(result.rate),
            report.spread(result),
            shown(report.ratio(result, peer), 1, ".2f"),
            shown(report.ratio(result, floor), 1, ".0%"),
            shown(result.cpu_seconds_per_image, 1e3, ".2f"),
            shown(result.first_batch_seconds, 1, ".2f"),
            shown(result.peak_bytes, 1e-6, ",.0f"),
        ]
        for result in results
    ]
    heads += ["first batch, s", "peak MB"]
    if case.step:
        heads.append("steps/s")
        for row, result in zip(rows, results, strict=True):
            row.append(shown(result.rate, 1 / case.batch_size, ".2f"))
    return report.table(heads, rows)


def main(argv: Sequence[str] | None = None) -> None:
    arguments, machine = _parse(argv), report.machine()
    if arguments.pictures:
        arguments.pictures.mkdir(parents=True, exist_ok=True)
    print(f"{report.one_line(machine)}; {'real' if arguments.data else 'generated'} images\n")
    results, described = [], {}
    for workload in arguments.workload:
        case = case_of(workload, inputs.samples_for(workload, arguments), arguments.batch_size)
        facts = described[workload] = _describe(case)
        new = compare(
            _chosen(arguments, workload),
            case,
            arguments.rounds,
            arguments.seconds,
            arguments.pictures,
        )
        print(f"`{workload}`: {facts['files']} files of {facts['mean_bytes'] / 1e6:.2f} MB\n")
        print(_table(new, case), end="\n\n", flush=True)
        if any(result.name == compact.NAME and result.rate for result in new):
            facts["compact"] = compact.measure(case.samples)
            print(compact.describe(facts["compact"]), end="\n\n", flush=True)
        results += new
    compared = targets.assess(results)
    print(targets.table(compared), "", *report.reasons(results), sep="\n")
    if arguments.json:
        summary = {"machine": machine, "real_data": bool(arguments.data), "inputs": described}
        summary |= {"results": [result.as_dict() for result in results], "targets": compared}
        arguments.json.write_text(json.dumps(summary, indent=1))
    if arguments.plot:
        measured = {result.label for result in results if result.rate}
        drawn = [result for result in results if result.label in measured]
        report.plot(drawn or results, report.one_line(machine), arguments.plot)


if __name__ == "__main__":
    main()
