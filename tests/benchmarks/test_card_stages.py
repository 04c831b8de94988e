import os
import signal
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.card import __main__ as card
from benchmarks.card import stages
from benchmarks.card.stages import Stage

# As `progress.announce`, whose import would bring torch's.
PRELUDE = """
import json, os, signal, subprocess, sys, time
def announce(name, status):
    with open(os.environ["GPUAUG_CARD_PROGRESS"], "a") as file:
        print(json.dumps({"name": name, "status": status}), file=file)
def start_worker():
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print(worker.pid)
"""
HANG = "start_worker(); announce('a', 'passed'); announce('b', 'unfinished'); time.sleep(600)"


def stage(name, code, share=1, **options):
    return Stage(name, [sys.executable, "-S", "-c", PRELUDE + code], share, **options)


def statuses(outcome):
    return {item.name: item.status for item in outcome.items}


def assert_its_worker_ended(outcome):
    for _ in range(600):
        try:
            if psutil.Process(int(outcome.output)).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail("the stage's worker is still running")


def test_a_bad_stage_costs_only_itself(tmp_path):
    crash = "announce('a', 'passed'); announce('b', 'unfinished'); os.kill(os.getpid(), 9)"
    planned = [
        stage("exits", "sys.exit('no luck')"),
        stage("crashes", crash),
        stage("has a bad item", "announce('a', 'failed')"),
        stage("lacks a package", "", needs=("no_such_package",)),
        stage("passes", "start_worker()"),
    ]
    outcomes = exits, crashes, _, lacks, passes = list(stages.run_all(planned, 300, tmp_path))
    assert [each.status for each in outcomes] == [
        "failed",
        "crashed",
        "failed",
        "skipped",
        "passed",
    ]
    assert [each.is_failure for each in outcomes] == [True, True, True, False, False]
    assert (exits.detail, exits.output) == ("exit status 1", "no luck\n")
    assert statuses(crashes) == {"a": "passed", "b": "unfinished"}
    assert crashes.detail.endswith("during b")
    assert "pip install no_such_package" in lacks.detail
    assert_its_worker_ended(passes)


@pytest.mark.parametrize(
    ("silence", "open_ended", "status", "is_failure"),
    [(0, True, "hung", True), (600, False, "out of time", True), (600, True, "out of time", False)],
)
def test_a_stage_is_ended_at_its_limit(
    tmp_path, monkeypatch, silence, open_ended, status, is_failure
):
    monkeypatch.setattr(stages, "_LONGEST_SILENCE_SECONDS", silence)
    outcome = stages.run(stage("sleeps", HANG, open_ended=open_ended), 3, tmp_path)
    assert (outcome.status, outcome.detail, outcome.is_failure) == (status, "during b", is_failure)
    assert statuses(outcome)["a"] == "passed"
    assert_its_worker_ended(outcome)


def test_unused_time_rolls_over(tmp_path):
    code = "print(float(os.environ['GPUAUG_CARD_DEADLINE']) - time.time())"
    planned = [stage("a", code, 1), stage("b", code, 1), stage("c", code, 2)]
    given = [float(outcome.output) for outcome in stages.run_all(planned, 120_000, tmp_path)]
    assert given == pytest.approx([30_000, 40_000, 120_000], rel=0.01)


def test_an_interruption_leaves_no_process(tmp_path):
    def interrupt():
        records = tmp_path / "sleeps.jsonl"
        while not (records.exists() and "unfinished" in records.read_text()):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A runner may ignore it.
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        (outcome,) = stages.run_all([stage("sleeps", HANG), stage("later", "")], 200, tmp_path)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (outcome.status, outcome.is_failure) == ("interrupted", True)
    assert_its_worker_ended(outcome)


@pytest.mark.parametrize(("body", "status"), [("pass", "passed"), ("assert 1 > 2", "failed")])
def test_a_module_that_lacks_a_package_stops_no_other(tmp_path, monkeypatch, body, status):
    monkeypatch.chdir(tmp_path)
    Path("test_a.py").write_text("import no_such_package")
    Path("test_b.py").write_text(
        textwrap.dedent(f"""
        import pytest
        @pytest.mark.sweep
        def test_repeat(): pytest.skip("not today")
        def test_it(): {body}
        """)
    )
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.card.pytest_progress"]
    environment = {"PYTHONPATH": str(card.ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    tests = Stage("tests", [*command, "--continue-on-collection-errors"], 1, (), environment)
    outcome = stages.run(tests, 200, tmp_path)
    assert [(item.name, item.status, item.detail) for item in outcome.items] == [
        ("test_a.py", "skipped", "not installed: pip install no_such_package"),
        ("test_b.py::test_it", status, "" if body == "pass" else body),
        ("test_b.py::test_repeat", "skipped", "not today"),
    ]
    assert outcome.status == status
