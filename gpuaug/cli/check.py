"""Try each backend on this machine, and compare its pictures with the CPU's."""

from __future__ import annotations

import argparse
import json
import sys

import torch

from gpuaug._errors import BackendUnavailable
from gpuaug.backends.checks.memory import describe, verdicts_on
from gpuaug.backends.checks.verdicts import Verdict
from gpuaug.backends.choice import resolve_device

_PATHS = {"cpu": ("cpu", "kornia", "dali"), "cuda": ("kornia", "triton", "dali", "cpu")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="as in DataLoader(device=...)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        device = resolve_device(arguments.device)
    except (BackendUnavailable, RuntimeError) as error:
        print(f"gpuaug check: {error}", file=sys.stderr)
        return 2
    facts = describe(device)
    if not arguments.json:
        width = max(map(len, facts))
        print(*(f"{name:{width}}  {value}" for name, value in facts.items()), sep="\n")
        print(f"\nChecking on {device}. The first run compiles, and takes a while.", flush=True)
    verdicts = verdicts_on(_PATHS.get(device.type, ("kornia", "cpu")), device, afresh=True)
    choice = _automatic_choice(device, verdicts)
    if arguments.json:
        rows = [{**verdict._asdict(), "remedy": verdict.remedy} for verdict in verdicts.values()]
        print(json.dumps({"machine": facts, "verdicts": rows, "auto": choice}, indent=1))
    else:
        _print_verdicts(device, verdicts, choice)
    return int(any(verdict.status in ("failed", "undecided") for verdict in verdicts.values()))


def _automatic_choice(device: torch.device, verdicts: dict[str, Verdict]) -> str:
    if device.type == "cpu" or verdicts["kornia"].status == "failed":
        return "cpu"
    return "dali" if "dali" in verdicts and verdicts["dali"].status == "ok" else "kornia"


def _print_verdicts(device: torch.device, verdicts: dict[str, Verdict], choice: str) -> None:
    print()
    for verdict in verdicts.values():
        print(f"{verdict.path:8}{verdict.status:11}{verdict.detail}")
        if verdict.remedy:
            print(f"{'':19}{verdict.remedy}")
    print(f'\nbackend="auto" uses "{choice}" on {device}.')
    if device.type == "cpu":
        print("Nothing was checked on a GPU: " + _why_no_gpu())


def _why_no_gpu() -> str:
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        return "leave out --device to check it."
    if not torch.version.cuda:
        return "this build of torch has no CUDA. If there is an NVIDIA card, install one that has."
    return "torch finds no NVIDIA card and driver. On Colab: Runtime > Change runtime type."
