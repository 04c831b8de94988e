"""What boxes cost under a rotation, against torchvision, as their number grows.

    python -m benchmarks.boxes

gpuaug's loader gets samples of boxes with their labels and areas, and no image. It clips each box
as a polygon, drops those that leave the canvas and rescales the areas. torchvision's transform is
called on the same boxes, and only moves and clamps them. Both are measured in the CPU time of the
whole process, in rounds that alternate, and the quickest round counts.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Sequence
from time import process_time
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from gpuaug.bench import report
from gpuaug.cli import options

MOST_TIMES_TORCHVISION = 10
_CANVAS, _DEGREES, _SAMPLES = (480, 640), 30, 16


def scattered(count: int) -> dict[str, Any]:
    """Boxes all over the canvas, with sides of up to a quarter of its own."""
    shares = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(0))
    canvas = torch.tensor(_CANVAS[::-1])
    sides = shares[0] * canvas / 4
    starts = shares[1] * (canvas - sides)
    corners = torch.cat([starts, starts + sides], 1)
    return {
        "boxes": tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=_CANVAS),
        "labels": torch.arange(count),
        "area": sides.prod(1),
    }


def _seconds_per_sample(run: Callable[[], object]) -> float:
    began = process_time()
    run()
    return (process_time() - began) / _SAMPLES


def compare(count: int, rounds: int) -> dict[str, Any]:
    samples, peer = [scattered(count)] * _SAMPLES, v2.RandomRotation(_DEGREES)
    with gpuaug.DataLoader(
        samples, _SAMPLES, transform=T.RandomRotation(_DEGREES), seed=0, device="cpu"
    ) as loader:
        runs = (lambda: list(loader), lambda: [peer(sample["boxes"]) for sample in samples])
        _, *timed = [list(map(_seconds_per_sample, runs)) for _ in range(1 + rounds)]
    ours, theirs = map(min, zip(*timed, strict=True))
    return {"boxes": count, "gpuaug": ours, "torchvision": theirs, "ratio": ours / theirs}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.boxes", description=__doc__)
    counts = [1, 20, 100, 1_000, 10_000, 100_000]
    parser.add_argument("--boxes", nargs="+", type=options.count, default=counts)
    parser.add_argument("--rounds", type=options.count, default=5)
    parser.add_argument("--json", type=options.output_file, metavar="FILE")
    arguments = parser.parse_args(argv)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Idle threads of torch's spin, which would count against it.
    try:
        results = [compare(count, arguments.rounds) for count in arguments.boxes]
    finally:
        torch.set_num_threads(threads)
    heads = ["boxes", "gpuaug, ms", "µs a box", "torchvision, ms", "ratio"]
    heads.append(f"at most {MOST_TIMES_TORCHVISION}")
    print(report.table(heads, list(map(_cells, results))))
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": report.machine(), "results": results}))


def _cells(result: dict[str, Any]) -> list[str]:
    count, ours, theirs, ratio = result.values()
    figures = (f"{figure:,.2f}" for figure in (1e3 * ours, 1e6 * ours / count, 1e3 * theirs, ratio))
    return [f"{count:,}", *figures, "yes" if ratio <= MOST_TIMES_TORCHVISION else "NO"]


if __name__ == "__main__":
    main()
