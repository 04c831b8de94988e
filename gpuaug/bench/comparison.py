"""Times contenders in interleaved rounds, each in a process of its own.

A round is one whole epoch, from asking for the iterator until the device has finished the last
batch. So nothing is prefetched off the clock, and nothing runs during another's round. Each
contender's epoch is sized to last about the same time. Imports, the start of workers, compiling
and filling a cache all come before the first round. Only the case's `step`, if it has one,
consumes the batches.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpuaug.bench.workloads import Case, Contender

_PATIENCE_SECONDS = 600


@dataclasses.dataclass
class Result:
    """One contender's figures, or in `not_measured` the reason why there are none."""

    workload: str
    name: str
    device: str
    cached: bool
    not_measured: str | None = None
    first_batch_seconds: float | None = None
    rounds: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.name}, {self.device}" + (", cached" if self.cached else "")

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("gpuaug")

    @property
    def rates(self) -> list[float]:
        return [] if self.not_measured else [r["images"] / r["seconds"] for r in self.rounds]

    @property
    def rate(self) -> float | None:
        """The median round's images per second."""
        return statistics.median(self.rates) if self.rates else None

    @property
    def cpu_seconds_per_image(self) -> float | None:
        if not self.rates or self.rounds[0]["cpu_seconds"] is None:
            return None
        return statistics.median(r["cpu_seconds"] / r["images"] for r in self.rounds)

    @property
    def peak_bytes(self) -> int | None:
        return max((r["peak_bytes"] for r in self.rounds if r["peak_bytes"]), default=None)

    def as_dict(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "images_per_second": self.rate,
            "slowest": min(self.rates, default=None),
            "fastest": max(self.rates, default=None),
            "cpu_seconds_per_image": self.cpu_seconds_per_image,
            "peak_bytes": self.peak_bytes,
            **dataclasses.asdict(self),
        }


class _Child:
    """A contender's process. A failure there, a crash included, only ends its own row."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        env = {**os.environ, "PYTHONPATH": paths, "NO_ALBUMENTATIONS_UPDATE": "1"}
        command = [sys.executable, "-P", "-m", "gpuaug.bench.runner"]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=env
        )

    def send(self, order: str, **arguments: Any) -> None:
        with contextlib.suppress(OSError):  # `reply` says why it is gone.
            pickle.dump((order, arguments), self._process.stdin)
            self._process.stdin.flush()

    def reply(self) -> dict[str, Any]:
        timer = threading.Timer(_PATIENCE_SECONDS, self._process.kill)
        timer.start()
        try:
            reply = pickle.load(self._process.stdout)
        except EOFError:
            reply = {"error": self._cause_of_death()}
        finally:
            timer.cancel()
        if "error" in reply:
            self.result.not_measured = reply["error"]
            self.close()
        return reply

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = "out of memory, or stuck" if status == -9 else last_words[:300]
        return f"its process ended with status {status}: {cause}".removesuffix(": ")

    def close_input(self) -> None:
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def close(self) -> None:
        if self._log.closed:
            return
        self.close_input()
        with self._process, self._log:
            try:
                self._process.wait(10)
            except subprocess.TimeoutExpired:
                self._process.kill()


def compare(
    contenders: Sequence[Contender],
    case: Case,
    rounds: int,
    seconds: float,
    pictures: Path | None = None,
) -> list[Result]:
    """A result for each contender. A part of each one's first batch is saved in `pictures`."""
    results = [Result(case.workload, c.name, c.device, c.cached, c.obstacle()) for c in contenders]
    runners: list[_Child] = []
    try:
        for contender, result in zip(contenders, results, strict=True):
            if not result.not_measured:  # They all import at once, since no clock runs yet.
                runners.append(_Child(result))
                runners[-1].send("load", contender=contender, case=case)
        steps = len(runners) * (rounds + 1)
        with tqdm(total=steps, desc="starting", leave=False, file=sys.stderr) as progress:
            for runner in runners:
                runner.reply()
            _warm_up(runners, seconds, pictures, progress)
            _take_turns(runners, rounds, progress)
    finally:
        for runner in runners:
            runner.close_input()
        for runner in runners:
            runner.close()
    return results


def _warm_up(runners: list[_Child], seconds: float, pictures: Path | None, bar: Any) -> None:
    for runner in runners:
        if not (result := runner.result).not_measured:
            bar.set_description(f"{result.workload}: warming up {result.label}")
            name = f"{result.workload}_{result.label.replace(', ', '_')}.png"
            runner.send("warm_up", seconds=seconds, picture=pictures and str(pictures / name))
            result.first_batch_seconds = runner.reply().get("first_batch_seconds")
        bar.update()


def _take_turns(runners: list[_Child], rounds: int, bar: Any) -> None:
    for number in range(rounds):
        # Going back and forth spreads any drift of the machine evenly.
        for runner in reversed(runners) if number % 2 else runners:
            if not (result := runner.result).not_measured:
                bar.set_description(f"{result.workload}: round {number + 1}, {result.label}")
                runner.send("round")
                if "error" not in (reply := runner.reply()):
                    result.rounds.append(reply)
            bar.update()
