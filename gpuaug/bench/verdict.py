"""One sentence on what a comparison showed."""

from __future__ import annotations

from collections.abc import Sequence

from gpuaug.bench import report
from gpuaug.bench.comparison import Result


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
    said = f"{unknown} On the CPU, gpuaug gives {report.speed(cpu.rate)} images/s"
    peers = [result for result in results if result.rate and not result.is_ours]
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
