import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpuaug.backends import kornia
from gpuaug.backends.selfcheck import probe, verdicts
from gpuaug.backends.selfcheck.verdicts import MARK, Verdict, examine
from gpuaug.plan.steps.channels import IDLE, Jitter

CPU = torch.device("cpu")

STAND_IN = """
import json, os, signal, sys, time
mark, acts, *paths = sys.argv[1:]
for path in paths:
    print("a library's chatter", end="")
    exec(json.loads(acts).get(path, ""))
    print("\\n" + mark + json.dumps([path, "ok", str(os.getpid())]), flush=True)
"""


@pytest.fixture
def probe_acts(monkeypatch):
    """Has the subprocess run a line of code in place of each path's check."""
    acts = {}
    command = [sys.executable, "-c", STAND_IN, MARK]
    monkeypatch.setattr(
        verdicts, "_command", lambda paths, *_: [*command, json.dumps(acts), *paths]
    )
    monkeypatch.setattr(verdicts, "_MODULES", {})
    return acts


def statuses(found):
    return [verdict.status for verdict in found.values()]


def test_sound_paths_share_one_subprocess(probe_acts):
    assert len({verdict.detail for verdict in examine(["kornia", "dali"], CPU).values()}) == 1


def test_a_crash_fails_only_the_path_that_crashed(probe_acts):
    probe_acts["triton"] = "print('bad launch', file=sys.stderr); os.abort()"
    found = examine(["kornia", "triton", "dali"], CPU)
    assert statuses(found) == ["ok", "failed", "ok"]
    assert "Abort" in found["triton"].detail
    assert "bad launch" in found["triton"].detail


def test_a_crash_at_exit_is_a_failure(probe_acts):
    probe_acts["dali"] = "import atexit; atexit.register(os.abort)"
    assert statuses(examine(["kornia", "dali"], CPU)) == ["ok", "failed"]


def test_a_crash_in_the_timing_fails_no_path_but_one_that_crashes_alone_too(probe_acts):
    probe_acts["timing"] = "os.abort()"
    assert statuses(examine(["kornia", "dali", "timing"], CPU)) == ["ok", "ok", "failed"]
    probe_acts.update(timing="", dali="import atexit; atexit.register(os.abort)")
    assert statuses(examine(["kornia", "dali", "timing"], CPU)) == ["ok", "failed", "failed"]


@pytest.mark.parametrize("act", ["time.sleep(60)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_hang_or_a_kill_decides_nothing(probe_acts, monkeypatch, act):
    monkeypatch.setattr(verdicts, "_PATIENCE_SECONDS", 2)
    probe_acts["dali"] = act
    assert statuses(examine(["dali"], CPU)) == ["undecided"]


def _idle_if_jitter(step):
    return Jitter(0 * step.kinds + IDLE, step.factors) if isinstance(step, Jitter) else step


@pytest.mark.parametrize(
    ("name", "mistake", "words"),
    [
        ("_recolour", lambda real: lambda *a: real(*a).flip(1), "from the CPU's result"),
        ("_recolour", lambda real: lambda *a: real(*a) * torch.nan, "nan/255"),
        ("warp", lambda real: lambda *a: real(*a).roll(1, 3), "the CPU's"),
        ("paint", lambda real: lambda p, *a: p.is_floating_point() and real(p, *a), "CPU's ids"),
        ("take", lambda real: lambda *a: _idle_if_jitter(real(*a)), "recoloured"),
        ("middles", lambda real: lambda *a: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_the_probe_catches_a_planted_mistake(monkeypatch, name, mistake, words):
    assert probe.check("kornia", CPU).status == "ok"
    monkeypatch.setattr(kornia, name, mistake(getattr(kornia, name)))
    verdict = probe.check("kornia", CPU)
    assert verdict.status == "failed"
    assert words in verdict.detail


def test_a_path_that_falls_back_does_not_pass(monkeypatch):
    pytest.importorskip("triton", minversion="3.6")
    monkeypatch.setattr("gpuaug.backends.triton._launch", None)
    with pytest.warns(UserWarning, match="Triton"):
        assert probe.check("triton", CPU).status == "failed"


@pytest.fixture
def examined(monkeypatch, tmp_path):
    """The paths checked so far. "dali" fails, and "triton" is undecided."""
    paths = []

    def examine(wanted, device, passed):
        time.sleep(0.2 if wanted else 0)
        paths.extend(wanted)
        status = {"dali": "failed", "triton": "undecided"}
        return {path: Verdict(path, status.get(path, "ok"), "") for path in wanted}

    monkeypatch.setenv("GPUAUG_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(verdicts, "examine", examine)
    return paths


def in_a_new_process(paths):
    verdicts._in_this_process.clear()
    return verdicts.verdicts_on(paths, CPU)


def test_only_decided_verdicts_outlast_the_process(examined):
    paths = ["kornia", "triton", "dali", "timing"]
    first = verdicts.verdicts_on(paths, CPU)
    assert verdicts.verdicts_on(paths, CPU) == in_a_new_process(paths) == first
    assert examined == [*paths, "triton", "timing"]


def test_a_new_version_or_a_damaged_record_checks_again(examined, monkeypatch, tmp_path):
    in_a_new_process(["kornia"])
    (record,) = tmp_path.rglob("*.json")
    record.write_text('{"verdicts": [3]}')
    in_a_new_process(["kornia"])
    monkeypatch.setattr(torch, "__version__", "99.0")
    in_a_new_process(["kornia"])
    assert examined == ["kornia"] * 3


def test_ranks_starting_together_check_once(examined, monkeypatch):
    apart = type("SharesNothing", (), {"setdefault": lambda *_: {}})()
    monkeypatch.setattr(verdicts, "_in_this_process", apart)
    with ThreadPoolExecutor(4) as ranks:
        found = list(ranks.map(lambda _: verdicts.verdicts_on(["kornia"], CPU), range(4)))
    assert examined == ["kornia"]
    assert list(map(statuses, found)) == [["ok"]] * 4


def test_an_unwritable_home_only_forgets(examined, tmp_path):
    (tmp_path / "home").write_text("a file where the folder should be")
    for _ in range(2):
        assert statuses(verdicts.verdicts_on(["kornia"], CPU)) == ["ok"]
    assert examined == ["kornia"]
