"""Compare images per second on the CPU and the GPU, beside scikit-image and torchvision.

Every row decodes the same files, then crops, rotates, flips and normalizes them into float32
batches on its device. The peers run in `__getitem__` under torch's loader, with a persistent
worker per core. The files have been read once before, so storage is not what is measured.
`benchmarking.race` describes the timing.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gpuaug._machine import usable_cores
from gpuaug.cli.benchmarking import options, report
from gpuaug.cli.benchmarking.contenders import SKIMAGE, TORCHVISION, Contender, ours
from gpuaug.cli.benchmarking.race import Result, race
from gpuaug.cli.benchmarking.workloads import WORKLOADS, Task

_GENERATED_IMAGES = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, help="images, at any depth (default: generated ones)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--plot", type=options.plot_file, metavar="FILE", help="draw a bar chart")
    options.add_timing(parser, seconds=1.0)


def run(arguments: argparse.Namespace) -> int:
    from gpuaug.cli.benchmarking import images

    with tempfile.TemporaryDirectory(prefix="gpuaug-bench-") as scratch:
        if arguments.folder is None:
            paths, notes = images.generate_photos(Path(scratch), _GENERATED_IMAGES), list[str]()
        else:
            paths, notes = images.choose(arguments.folder.expanduser())
        task = Task("photos", [[path] for path in paths], _batch_size(paths), usable_cores())
        results = race(_contenders(), task, arguments.rounds, arguments.seconds)
    machine = report.machine()
    summary = {
        "machine": machine,
        "folder": arguments.folder and str(arguments.folder),
        "images": len(paths),
        "work": WORKLOADS["photos"].steps,
        "batch_size": task.batch_size,
        "notes": notes,
        "results": [result.as_dict() for result in results],
        "verdict": verdict(results),
    }
    print(json.dumps(summary, indent=1) if arguments.json else _as_text(summary, results))
    if arguments.plot:
        report.plot(results, report.one_line(machine), arguments.plot)
    return 0 if any(result.rate for result in results if _is_ours(result)) else 1


def _batch_size(paths: Sequence[str]) -> int:
    """Smaller for large photos, of which one full batch would take the slowest row a minute."""
    import PIL.Image

    pixels = 0
    for path in paths:
        with PIL.Image.open(path) as image:
            pixels += image.width * image.height
    return max(1, min(WORKLOADS["photos"].batch_size, 16_000_000 * len(paths) // pixels))


def _contenders() -> list[Contender]:
    on_cpu = [ours("cpu", "cpu"), ours("cpu", "cpu", "ram")]
    on_cpu += [ours("kornia", "cpu"), ours("dali", "cpu")]
    gpu = "mps" if torch.backends.mps.is_available() else "cuda"
    on_gpu = [ours("dali", "cuda"), ours("kornia", gpu), ours("auto", gpu, "device")]
    return [SKIMAGE, TORCHVISION, *on_cpu, *on_gpu]


def _is_ours(result: Result) -> bool:
    return result.name.startswith("gpuaug")


def _best(results: Sequence[Result], on_gpu: bool, cached: bool) -> Result | None:
    fitting = [r for r in results if (r.device != "cpu") == on_gpu and r.cached == cached]
    measured = [result for result in fitting if result.rate and _is_ours(result)]
    return max(measured, key=lambda result: result.rate or 0, default=None)


def verdict(results: Sequence[Result]) -> str:
    """What the GPU buys over gpuaug on the CPU or, with no GPU, what gpuaug buys."""
    gains = []
    for cached, when in ((False, "from files"), (True, "once cached")):
        gpu, cpu = _best(results, True, cached), _best(results, False, cached)
        if gpu and cpu:
            gains.append(f"{_comparison(gpu, cpu)} {when}")
    if gains:
        return f"Against gpuaug on the CPU, the GPU is {' and '.join(gains)}."
    unknown = "What a GPU buys was not measured."
    if not (cpu := _best(results, False, False)):
        return unknown
    said = f"{unknown} On the CPU, gpuaug gives {report.speed(cpu.rate)} images/s"
    peers = [result for result in results if result.rate and not _is_ours(result)]
    if gains := [f"{report.ratio(cpu, peer):.1f}x {peer.name}" for peer in peers]:
        said += f" ({', '.join(gains)})"
    if cached_cpu := _best(results, False, True):
        said += f", and {report.speed(cached_cpu.rate)} once cached"
    return f"{said}."


def _comparison(result: Result, reference: Result) -> str:
    times = f"{report.ratio(result, reference):.2f}x"
    if min(result.rates) > max(reference.rates):
        return f"faster ({times})"
    if max(result.rates) < min(reference.rates):
        return f"slower ({times})"
    return f"level within the spread ({times})"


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
