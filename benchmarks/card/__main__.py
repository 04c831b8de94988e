"""The self-check, the GPU tests, and the benchmarks with and without a model that trains.

It needs no network and goes on past a failure. After each stage it writes report.md and plot.png.
With no card, it rehearses on the stand-in of tests/standin, and gives no speed.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import inputs
from benchmarks.card import report
from benchmarks.card.stages import Outcome, Stage, run_all
from gpuaug.bench.report import machine, one_line
from gpuaug.cli import options

ROOT = Path(__file__).resolve().parents[2]
_OTHER_WORKLOADS = ("small", "tiny", "randaugment", "simclr", "eval", "small-cached", "camera")


def stages_for(arguments: argparse.Namespace) -> list[Stage]:
    """The most telling first. The self-check's share covers compiling on two slow cores."""
    on_card = _environment(stand_in=arguments.rehearse)
    settings = ["--data", str(arguments.data or "none"), "--scratch", str(arguments.scratch)]
    settings += ["--files", str(arguments.files)] * bool(arguments.files)
    settings += ["--contender", *arguments.contender] * bool(arguments.contender)
    settings += ["--rehearse"] * arguments.rehearse

    def measure(name: str, share: int, kind: str, *workloads: str) -> Stage:
        command = [sys.executable, "-m", "benchmarks.card.measure", kind, *workloads, *settings]
        return Stage(name, command, share, (), on_card, open_ended=len(workloads) > 1)

    def tests(name: str, share: int, *paths: str, open_ended: bool = False) -> Stage:
        command = [sys.executable, "-m", "pytest", "-p", "benchmarks.card.pytest_progress"]
        # With -qq, pytest gives no duration.
        command += ["-qq", "--tb=short", "--no-summary", "--continue-on-collection-errors"]
        command += ["-m", "gpu and not standin", *paths]
        # Each test installs a stand-in of its own where it finds no card.
        environment = on_card | {"PYTHONPATH": _environment(stand_in=False)["PYTHONPATH"]}
        return Stage(name, command, share, ("pytest", "hypothesis"), environment, open_ended)

    folder = ROOT / "tests" / "cuda"
    # The tests of "auto" go last: they are the slowest, and the self-check has just run.
    cuda_tests = sorted(map(str, folder.glob("test_*.py")), key=lambda p: ("test_auto" in p, p))
    other_tests = str(ROOT / "tests"), f"--ignore={folder}"
    return [
        Stage("self-check", [sys.executable, "-m", "gpuaug", "check"], 25, (), on_card),
        # Interpreted kernels are too slow for all of these to fit.
        tests("tests/cuda", 16, *cuda_tests, open_ended=arguments.rehearse),
        measure("training on photos", 13, "training", "photos"),
        measure("throughput on photos", 10, "throughput", "photos"),
        measure("training on streets", 11, "training", "streets"),
        measure("throughput on streets", 10, "throughput", "streets"),
        measure("other workloads", 9, "throughput", *_OTHER_WORKLOADS),
        tests("other GPU tests", 6, *other_tests, open_ended=True),
    ]


def _environment(stand_in: bool) -> dict[str, str]:
    places = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1"}
    if stand_in:
        places.insert(0, str(ROOT / "tests" / "standin" / "startup"))
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment | {"PYTHONPATH": os.pathsep.join(places)}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.card", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out", "card"), metavar="FOLDER")
    parser.add_argument(
        "--minutes", type=options.duration, default=7.5, help="for all stages (default: 7.5)"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help="the stages with this in their names",
    )
    parser.add_argument(
        "--contender", nargs="+", default=[], metavar="NAME", help="only the rows of these names"
    )
    parser.add_argument("--rehearse", action="store_true", help="take the stand-in beside a card")
    inputs.add_arguments(parser)
    arguments = parser.parse_args(argv)
    arguments.rehearse |= not torch.cuda.is_available()
    every = stages_for(arguments)
    arguments.stages = [s for s in every if any(text in s.name for text in arguments.only)]
    if not arguments.stages:
        parser.error(f"--only matches none of: {', '.join(stage.name for stage in every)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments, facts = _parse(argv), machine()
    folder, stages = arguments.out.absolute(), arguments.stages
    (folder / "stages").mkdir(parents=True, exist_ok=True)
    for stale in (
        folder / "plot.png",
        *folder.glob("stages/*.log"),
        *folder.glob("stages/*.jsonl"),
    ):
        stale.unlink(missing_ok=True)
    print(report.REHEARSAL if arguments.rehearse else one_line(facts))
    print(f"The report grows in {arguments.out / 'report.md'}\n", flush=True)
    outcomes: list[Outcome] = []
    report.write(folder, facts, stages, outcomes, arguments.rehearse)
    for outcome in run_all(stages, 60 * arguments.minutes, folder / "stages"):
        outcomes.append(outcome)
        print(f"{outcome.stage.name}: {report.summary(outcome)}", flush=True)
        report.write(folder, facts, stages, outcomes, arguments.rehearse)
    return int(any(outcome.is_failure for outcome in outcomes))


if __name__ == "__main__":
    # A stage is in a session of its own, so these reach it only through this process.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
