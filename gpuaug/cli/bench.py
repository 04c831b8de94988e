"""Compare images per second on the CPU and the GPU, beside scikit-image and torchvision.

Every row decodes the same files, then crops, rotates, flips and normalizes them into float32
batches on its device. The peers run in `__getitem__` under torch's loader, with a persistent
worker per core. The files have been read once before, so storage is not what is measured.
`gpuaug.bench.comparison` describes the timing.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuaug._machine import usable_cores
from gpuaug.bench import report
from gpuaug.bench.comparison import Result, compare
from gpuaug.bench.report import verdict
from gpuaug.bench.workloads import PHOTO_STEPS, Case, standard_contenders
from gpuaug.cli import options

_GENERATED_IMAGES = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, help="images, at any depth (default: generated ones)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--plot", type=options.plot_file, metavar="FILE", help="draw a bar chart")
    options.add_timing(parser, seconds=1.0)


def run(arguments: argparse.Namespace) -> int:
    from gpuaug.bench import images

    with tempfile.TemporaryDirectory(prefix="gpuaug-bench-") as scratch:
        if arguments.folder is None:
            paths, notes = images.generate_photos(Path(scratch), _GENERATED_IMAGES), list[str]()
        else:
            paths, notes = images.choose(arguments.folder.expanduser())
        case = Case(
            "photos", [[path] for path in paths], images.batch_size_for(paths), usable_cores()
        )
        results = compare(standard_contenders(), case, arguments.rounds, arguments.seconds)
    machine = report.machine()
    summary = {
        "machine": machine,
        "folder": arguments.folder and str(arguments.folder),
        "images": len(paths),
        "work": PHOTO_STEPS,
        "batch_size": case.batch_size,
        "notes": notes,
        "results": [result.as_dict() for result in results],
        "verdict": verdict(results),
    }
    print(json.dumps(summary, indent=1) if arguments.json else _as_text(summary, results))
    if arguments.plot:
        report.plot(results, report.one_line(machine), arguments.plot)
    return 0 if any(result.rate for result in results if result.is_ours) else 1


def _as_text(summary: dict[str, Any], results: Sequence[Result]) -> str:
    reference = next((result for result in results if result.rate), results[0])
    rows = []
    for result in results:
        times = report.ratio(result, reference)
        gain = f"{times:.1f}x" if times else ""
        rows.append([result.label, report.speed(result.rate), report.spread(result), gain])
    source = f"images from {summary['folder']!r}" if summary["folder"] else "generated photos"
    lines = [
        report.one_line(summary["machine"]),
        f"{summary['images']} {source}, in batches of {summary['batch_size']}: {summary['work']}.",
        *(f"- {note}" for note in summary["notes"]),
        "",
        report.table(["loader", "images/s", "range", f"to {reference.name}"], rows),
        "",
        *report.reasons(results),
    ]
    return "\n".join(lines).rstrip() + f"\n\n{summary['verdict']}"
