"""Runs stages in turn, so that a hang, a crash or an overrun costs only its own."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.card import progress
from gpuaug.bench.workloads import missing_package

_LONGEST_SILENCE_SECONDS = 45


@dataclasses.dataclass(frozen=True)
class Stage:
    """`share` is its weight when the time left is divided. `needs` are modules.

    An `open_ended` stage has more work than time, so running out is no failure.
    """

    name: str
    command: Sequence[str]
    share: float
    needs: tuple[str, ...] = ()
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    open_ended: bool = False

    def file(self, folder: Path, suffix: str) -> Path:
        return folder / (re.sub(r"\W+", "-", self.name) + suffix)


@dataclasses.dataclass
class Outcome:
    """`status` is passed, skipped, failed, crashed, hung, out of time or interrupted."""

    stage: Stage
    status: str
    detail: str = ""
    seconds: float = 0.0
    items: list[progress.Item] = dataclasses.field(default_factory=list)
    output: str = ""

    @property
    def is_failure(self) -> bool:
        excused = ["passed", "skipped", *["out of time"] * self.stage.open_ended]
        return self.status not in excused or any(item.status == "failed" for item in self.items)


def run_all(stages: Sequence[Stage], seconds: float, folder: Path) -> Iterator[Outcome]:
    """Each stage gets its share of the time that is left. An interruption ends the run."""
    end = time.monotonic() + seconds
    for at, stage in enumerate(stages):
        fraction = stage.share / sum(later.share for later in stages[at:])
        yield (outcome := run(stage, fraction * (end - time.monotonic()), folder))
        if outcome.status == "interrupted":
            return


def run(stage: Stage, seconds: float, folder: Path) -> Outcome:
    if missing := missing_package(stage.needs):
        return Outcome(stage, "skipped", missing)
    log, records = stage.file(folder, ".log"), stage.file(folder, ".jsonl")
    records.write_text("")
    began = time.monotonic()
    with _started(stage, seconds, log, records) as process:
        try:
            status, detail = _ending(process.wait(seconds))
        except subprocess.TimeoutExpired:
            silence = time.time() - max(log.stat().st_mtime, records.stat().st_mtime)
            status, detail = "hung" if silence > _LONGEST_SILENCE_SECONDS else "out of time", ""
        except KeyboardInterrupt:
            status, detail = "interrupted", ""
    items = progress.read(records)
    if status == "passed" and any(item.status == "failed" for item in items):
        status = "failed"
    underway = [f"during {item.name}" for item in items if item.status == "unfinished"]
    detail = ", ".join(filter(None, [detail, *underway]))
    output = log.read_text(errors="replace")
    return Outcome(stage, status, detail, time.monotonic() - began, items, output)


@contextlib.contextmanager
def _started(
    stage: Stage, seconds: float, log: Path, records: Path
) -> Iterator[subprocess.Popen[bytes]]:
    environment = {
        **os.environ,
        **stage.environment,
        progress.FILE_VARIABLE: str(records),
        progress.DEADLINE_VARIABLE: str(time.time() + seconds),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
    }
    with log.open("wb") as output:
        process = subprocess.Popen(
            stage.command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        # Also after a clean exit, since a worker that stayed would slow the next stage.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _ending(code: int) -> tuple[str, str]:
    if code == -signal.SIGKILL:
        return "crashed", "killed, as when memory runs out"
    if code < 0:
        return "crashed", signal.Signals(-code).name
    return ("failed", f"exit status {code}") if code else ("passed", "")
