import sys

import PIL.Image

from benchmarks.card import report
from benchmarks.card.progress import Item
from benchmarks.card.stages import Outcome, Stage
from gpuaug.bench.comparison import Result

MACHINE = {"cpu": "A CPU", "cores": 2, "gpu": "A made-up card", "versions": {"torch": "2.11"}}


def row(name, rate=None, status="passed", detail=""):
    rounds = [{"images": rate, "seconds": 1, "cpu_seconds": 1}] if rate else []
    result = Result("photos", name, "cuda", False, rounds=rounds)
    return Item(f"photos: {result.label}", status, detail, vars(result))


def outcome(name, status, *items, **more):
    return Outcome(Stage(name, [], 1), status, seconds=17, items=list(items), **more)


def written(folder, *outcomes):
    stages = [*(each.stage for each in outcomes), Stage("the last", [], 1)]
    report.write(folder, MACHINE, stages, outcomes, is_rehearsal=False)
    return " ".join((folder / "report.md").read_text().split())


def test_figures_and_failures_are_reported(tmp_path):
    fallen = row("gpuaug-kornia", 250, "failed", "fell back: no compiler")
    text = written(
        tmp_path,
        outcome("tests", "failed", Item("test_a", "failed", "assert 1 > 2"), output="last words"),
        outcome("training", "passed", row("model alone", 1000), row("gpuaug", 800)),
        outcome(
            "throughput",
            "crashed",
            *(row("gpuaug", 900), row("dali", 1000), fallen, row("kornia", status="unfinished")),
            detail="SIGSEGV",
        ),
    )
    for expected in (
        "A made-up card",
        "- tests: FAILED (1 failed), 17 s",
        "- throughput: CRASHED: SIGSEGV",
        "- the last: not run",
        "FAILED `test_a`: assert 1 > 2",
        "last words",
        "| photos: gpuaug, cuda | passed | 800 | 800 to 800 | 80% | 1.25 |",
        "| failed, fell back | 250 |",
        "fell back: no compiler",
        "| unfinished | not measured |",
        "| dali, cuda | 0.90 | 0.95 | NO |",  # From the throughput, and not from the training.
    ):
        assert expected in text
    with PIL.Image.open(tmp_path / "plot.png") as plot:
        colours = {colour for _, colour in plot.convert("RGB").getcolors(2**24)}
    assert (0x3D, 0x93, 0xD6) in colours  # A bar of gpuaug's.


def test_without_matplotlib_the_report_is_still_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    text = written(tmp_path, outcome("throughput", "passed", row("gpuaug", 900)))
    assert "pip install matplotlib" in text
    assert "| 900 |" in text
