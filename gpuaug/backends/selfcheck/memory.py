"""Remembers verdicts for each card, driver and set of versions, so that a check runs once."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import torch
from filelock import FileLock

from gpuaug._machine import home, ranks_on_this_machine, usable_cores
from gpuaug.backends.selfcheck.verdicts import TIMING, Verdict, examine, passed_in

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
    facts["cores"] = str(max(1, usable_cores() // ranks_on_this_machine()))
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
