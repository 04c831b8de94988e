"""Runs the self-check where a crash cannot reach the training run, and explains the outcome."""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from gpuaug.backends.routes import Timing

Status = Literal["ok", "failed", "missing", "undecided"]
"""A "missing" path is not installed. An "undecided" one met a busy card or ran out of time."""

MARK = "gpuaug-verdict "
"""Starts the probe's own lines, among whatever the libraries print."""

TIMING = "timing"
"""Not a path, but asked for and remembered like one: the timing of the paths that passed."""

# The first check also compiles the decoders and kernels, perhaps on two slow cores.
_PATIENCE_SECONDS = 300
_MODULES = {"dali": "nvidia.dali", "triton": "triton"}
_REMEDIES = {
    "cpu": "Install gpuaug again, with its dependencies.",
    "kornia": "Install a build of torch that supports this device and its driver.",
    "triton": "It needs Triton 3.6 or later, as torch's CUDA builds for Linux bring, a C compiler "
    "and Python's headers (apt install gcc python3-dev).",
    "dali": 'It needs Linux, a driver for CUDA 12 or later, and pip install "nvidia-dali-cuda120'
    '>=2.4,<2.5".',
}


class Verdict(NamedTuple):
    """`path` is a backend's name, or "triton" for the kornia backend's fused kernels."""

    path: str
    status: Status
    detail: str
    timings: Sequence[Timing] = ()

    @classmethod
    def from_json(cls, entry: Sequence[Any]) -> Verdict:
        verdict = cls(*entry)
        return verdict._replace(timings=tuple(Timing(*timing) for timing in verdict.timings))

    @property
    def remedy(self) -> str:
        if self.status == "undecided":
            return "Run `gpuaug check` when the device is free."
        return "" if self.status == "ok" else _REMEDIES.get(self.path, "")

    def __str__(self) -> str:
        return f"{self.path}: {self.detail.rstrip('.')}. {self.remedy}".strip()


def absence(path: str) -> Verdict | None:
    """The verdict on a path whose library is not installed."""
    try:
        if path not in _MODULES or importlib.util.find_spec(_MODULES[path]):
            return None
    except (ImportError, ValueError):
        pass
    return Verdict(path, "missing", f"{_MODULES[path]} is not installed")


def passed_in(verdicts: Mapping[str, Verdict]) -> list[str]:
    return [path for path, verdict in verdicts.items() if verdict.status == "ok"]


def examine(
    paths: Sequence[str], device: torch.device, passed: Collection[str] = ()
) -> dict[str, Verdict]:
    """Check each path afresh. They share a subprocess until one fails, which may poison it.

    `passed` are other paths, which are known to be sound.
    """
    verdicts = {path: verdict for path in paths if (verdict := absence(path))}
    while left := [path for path in paths if path not in verdicts]:
        found = _probe(left, device, [*passed, *passed_in(verdicts)])
        verdicts |= {verdict.path: verdict for verdict in found}
    return {path: verdicts[path] for path in paths}


def _command(paths: Sequence[str], device: torch.device, passed: Collection[str]) -> list[str]:
    probe = [sys.executable, "-P", "-m", "gpuaug.backends.selfcheck.probe"]
    return [*probe, str(device), ",".join(passed), *paths]


def _probe(paths: Sequence[str], device: torch.device, passed: Collection[str]) -> list[Verdict]:
    """Verdicts on the first of `paths`, and on as many more as one subprocess reaches."""
    # The subprocess must import what this process has imported, wherever that came from.
    places = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
    try:
        ended = subprocess.run(
            _command(paths, device, passed),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(places)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired as late:
        found, last = _parse(late.stdout or b""), f"no result within {_PATIENCE_SECONDS} s"
        return found + [Verdict(path, "undecided", last) for path in paths[len(found) :]]
    except OSError as error:
        return [Verdict(path, "undecided", f"the check could not start: {error}") for path in paths]
    found = _parse(ended.stdout)
    if found and found[-1].status != "ok":
        return found
    if len(found) == len(paths) and ended.returncode == 0:
        return found
    # A crash on the way out would end the user's run in the same way.
    at = min(len(found), len(paths) - 1)
    crash = _crash(paths[at], ended.returncode, ended.stderr)
    # The timing runs every path, so they are checked again without it to see whose fault it was.
    return [crash] if crash.path == TIMING else [*found[:at], crash]


def _parse(output: bytes) -> list[Verdict]:
    lines = output.decode(errors="replace").splitlines()
    return [
        Verdict.from_json(json.loads(line[len(MARK) :])) for line in lines if line.startswith(MARK)
    ]


def _crash(path: str, code: int, errors: bytes) -> Verdict:
    cause = (code < 0 and signal.strsignal(-code)) or f"exit status {code}"
    last_words = errors.decode(errors="replace").strip().rpartition("\n")[2][-300:]
    # These come from outside, as when memory runs out or the user interrupts.
    outside = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")
    was_stopped = any(-code == getattr(signal, name, None) for name in outside)
    detail = f"the check crashed ({cause}) {last_words}".strip()
    return Verdict(path, "undecided" if was_stopped else "failed", detail)
