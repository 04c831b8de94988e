"""Runs the self-check where a crash cannot reach the training run, once for each machine."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib.util
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from filelock import FileLock

from gpuaug._machine import cores_of_this_rank, home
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


_PACKAGES = (
    "gpuaug", "numpy", "numba", "pillow", "kornia", "triton",
    "nvidia-dali-cuda120", "nvidia-dali-cuda130",
)  # fmt: skip
_SETTINGS = ("GPUAUG_DALI_HARDWARE_LOAD", "GPUAUG_DALI_HUFFMAN_THRESHOLD", "GPUAUG_TRITON")
_LONGEST_WAIT_SECONDS = 360

# Undecided verdicts last only as long as the process, as do all where no file can be written.
_in_this_process: dict[Path, dict[str, Verdict]] = {}


def describe(device: torch.device) -> dict[str, str]:
    """All that a verdict depends on."""
    facts = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    facts["system"] = f"{platform.system()} {platform.mac_ver()[0]} {platform.machine()}"
    facts["system"] = " ".join(facts["system"].split())
    facts["cores"] = str(cores_of_this_rank())
    facts["device"] = device.type
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts["device"] = f"{card.name} (sm_{card.major}{card.minor})"
        facts["driver"] = _driver()
        facts["C compiler"] = (
            os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "none"
        )
    return facts | {name: os.environ[name] for name in _SETTINGS if name in os.environ}


def verdicts_on(
    paths: Sequence[str], device: torch.device, afresh: bool = False
) -> dict[str, Verdict]:
    """The remembered verdicts, after checking the paths that have none."""
    facts = describe(device)
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]
    file = home() / "checks" / f"{key}.json"
    known = _in_this_process.setdefault(file, {})
    known |= _read(file)
    if afresh or not known.keys() >= set(paths):
        with _one_rank_at_a_time(file):
            known |= _read(file)  # Another rank may have run the check meanwhile.
            wanted = [path for path in paths if afresh or path not in known]
            known |= examine(wanted, device, set(passed_in(known)) - set(wanted))
            if any(known[path].status == "undecided" for path in paths) and TIMING in wanted:
                # It lacks a route that may yet pass, so it must not outlast this process.
                known[TIMING] = known[TIMING]._replace(status="undecided")
            _write(file, facts, known)
    return {path: known[path] for path in paths}


def _read(file: Path) -> dict[str, Verdict]:
    try:
        verdicts = [Verdict.from_json(entry) for entry in json.loads(file.read_text())["verdicts"]]
        return {v.path: v for v in verdicts if v.status in ("ok", "failed")}
    except (OSError, ValueError, TypeError, KeyError):  # None yet, or damaged.
        return {}


def _write(file: Path, facts: dict[str, str], verdicts: dict[str, Verdict]) -> None:
    lasting = [verdict for verdict in verdicts.values() if verdict.status in ("ok", "failed")]
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            json.dump({"machine": facts, "verdicts": lasting}, draft, indent=1)
        os.replace(draft.name, file)


@contextlib.contextmanager
def _one_rank_at_a_time(file: Path) -> Iterator[None]:
    """Where there is no lock to be had, every rank checks for itself, which only costs time."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock"), _LONGEST_WAIT_SECONDS))
        yield


def _driver() -> str:
    with contextlib.suppress(OSError, StopIteration):
        words = Path("/proc/driver/nvidia/version").read_text().split()
        return next(word for word in words if word[0].isdigit() and "." in word)
    with contextlib.suppress(OSError):
        version = ctypes.c_int()
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        library.cuDriverGetVersion(ctypes.byref(version))
        return f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    return "unknown"
