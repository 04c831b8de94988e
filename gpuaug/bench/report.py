"""Results as a table, a plot and a verdict, and the machine that gave them."""

from __future__ import annotations

import contextlib
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from gpuaug import __version__
from gpuaug._machine import usable_cores
from gpuaug.bench.comparison import Result

NOT_MEASURED = "not measured"
_PACKAGES = (
    "torch", "numpy", "numba", "pillow", "imagecodecs", "kornia", "triton", "nvidia-dali-cuda120",
    "torchvision", "scikit-image", "albumentations", "opencv-python", "opencv-python-headless",
    "turboloader",
)  # fmt: skip


def machine() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {"python": platform.python_version(), "gpuaug": __version__}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpu = "Apple GPU" if torch.backends.mps.is_available() else None
    return {
        "system": platform.system(),
        "cpu": processor,
        "cores": usable_cores(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else gpu,
        "versions": versions,
    }


def one_line(facts: dict[str, Any]) -> str:
    return f"{facts['cpu']}, {facts['cores']} core(s), {facts['gpu'] or 'no GPU'}"


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also lines up in a terminal. All columns but the first align right."""
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for first, *rest in (heads, rule, *rows):
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def speed(rate: float | None) -> str:
    if rate is None:
        return NOT_MEASURED
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def spread(result: Result) -> str:
    return f"{speed(min(result.rates))} to {speed(max(result.rates))}" if result.rates else ""


def ratio(result: Result | None, reference: Result | None) -> float | None:
    if result and reference and result.rate and reference.rate:
        return result.rate / reference.rate
    return None


def reasons(results: Sequence[Result]) -> list[str]:
    """A line for each reason why something was not measured."""
    labels: dict[str, dict[str, None]] = {}
    for result in results:
        if result.not_measured:
            labels.setdefault(result.not_measured, {})[result.label] = None
    return [f"- Not measured ({'; '.join(who)}): {why}" for why, who in labels.items()]


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """A panel of bars for each workload."""
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(result.workload for result in results))
    columns = min(2, len(workloads))
    rows, bars = -(-len(workloads) // columns), len(results) / len(workloads)
    figure = Figure((7 * columns, 0.4 + rows * (1 + 0.28 * bars)), layout="constrained")
    for place, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(rows, columns, place)
        _draw_bars(axes, [result for result in results if result.workload == workload])
        axes.set_title(workload, loc="left", fontweight="bold")
    figure.suptitle(title, fontsize="medium", parse_math=False)
    figure.savefig(path, dpi=120)


def _draw_bars(axes: Any, results: list[Result]) -> None:
    for row, result in enumerate(results):
        rate, rates = result.rate or 0, result.rates or [0]
        ours = "#0b4f8a" if result.cached else "#3d93d6"
        axes.barh(row, rate, color=ours if result.is_ours else "#b0b0b0")
        axes.hlines(row, min(rates), max(rates), color="black")
        colour = "black" if result.rate else "grey"
        axes.text(max(rates), row, f" {speed(result.rate)}", va="center", color=colour)
    axes.set_yticks(range(len(results)), [result.label for result in results])
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.set_xlim(0, 1.15 * max((rate for r in results for rate in r.rates), default=1))
    axes.set_xlabel("images/s: the median round, and the range of all")
    axes.xaxis.set_visible(any(result.rate for result in results))
    axes.spines[["top", "right"]].set_visible(False)


def _best(results: Sequence[Result], on_gpu: bool, cached: bool) -> Result | None:
    fitting = [r for r in results if (r.device != "cpu") == on_gpu and r.cached == cached]
    measured = [result for result in fitting if result.rate and result.is_ours]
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
    said = f"{unknown} On the CPU, gpuaug gives {speed(cpu.rate)} images/s"
    peers = [result for result in results if result.rate and not result.is_ours]
    if gains := [f"{ratio(cpu, peer):.1f}x {peer.name}" for peer in peers]:
        said += f" ({', '.join(gains)})"
    if cached_cpu := _best(results, False, True):
        said += f", and {speed(cached_cpu.rate)} once cached"
    return f"{said}."


def _comparison(result: Result, reference: Result) -> str:
    times = f"{ratio(result, reference):.2f}x"
    if min(result.rates) > max(reference.rates):
        return f"faster ({times})"
    if max(result.rates) < min(reference.rates):
        return f"slower ({times})"
    return f"level within the spread ({times})"
