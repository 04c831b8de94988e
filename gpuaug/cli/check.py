"""Try each backend on this machine, compare its pictures with the CPU's, and time it."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

import torch

from gpuaug._errors import BackendUnavailable
from gpuaug.backends import routes
from gpuaug.backends.choice import account_of, resolve_device, turned_on
from gpuaug.backends.selfcheck.verdicts import TIMING, Verdict, describe, passed_in, verdicts_on

_PATHS = {"cpu": ("cpu", "kornia", "dali"), "cuda": ("kornia", "triton", "dali", "cpu", TIMING)}
_BACKEND_OF_ROUTE = {"dali-card": "dali", "triton": "kornia"}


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
    paths = turned_on(_PATHS.get(device.type, ("kornia", "cpu")))
    verdicts = verdicts_on(paths, device, afresh=True)
    timing = verdicts.pop(TIMING, None)
    chosen = _automatic_routes(device, verdicts, timing.timings if timing else ())
    if arguments.json:
        fields = "path", "status", "detail", "remedy"
        report = {
            "machine": facts,
            "verdicts": [{name: getattr(v, name) for name in fields} for v in verdicts.values()],
            "auto": _BACKEND_OF_ROUTE.get(chosen["small"], chosen["small"]),
            "routes": chosen,
            "timings": [each._asdict() for each in timing.timings] if timing else [],
        }
        print(json.dumps(report, indent=1))
    else:
        _print_verdicts(verdicts)
        if timing and verdicts["kornia"].status != "failed":
            print(f'\nWith backend="auto" on {device}:\n{account_of(passed_in(verdicts), timing)}')
        else:
            print(f'\nbackend="auto" uses "{chosen["small"]}" on {device}.')
        if device.type == "cpu":
            print("Nothing was checked on a GPU: " + _why_no_gpu())
    return int(any(verdict.status in ("failed", "undecided") for verdict in verdicts.values()))


def _automatic_routes(
    device: torch.device, verdicts: dict[str, Verdict], timings: Sequence[routes.Timing]
) -> dict[str, str]:
    if device.type == "cpu" or verdicts["kornia"].status == "failed":
        return dict.fromkeys(routes.SIZES, "cpu")
    return {size: routes.choose(passed_in(verdicts), timings, size) for size in routes.SIZES}


def _print_verdicts(verdicts: dict[str, Verdict]) -> None:
    print()
    for verdict in verdicts.values():
        print(f"{verdict.path:8}{verdict.status:11}{verdict.detail}")
        if verdict.remedy:
            print(f"{'':19}{verdict.remedy}")


def _why_no_gpu() -> str:
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        return "leave out --device to check it."
    if not torch.version.cuda:
        return "this build of torch has no CUDA. If there is an NVIDIA card, install one that has."
    return "torch finds no NVIDIA card and driver. On Colab: Runtime > Change runtime type."
