import json
import sys

import pytest
import torch

from gpuaug.backends.selfcheck import verdicts
from gpuaug.backends.selfcheck.verdicts import Verdict, absence
from gpuaug.cli import main


@pytest.fixture(autouse=True)
def _own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUAUG_HOME", str(tmp_path / "home"))


def test_each_backend_passes_on_the_cpu(capsys, monkeypatch, tmp_path):
    # A module in the user's folder must not stand in for one that the check imports.
    (tmp_path / "numpy.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [place for place in sys.path if place])
    assert main(["check", "--device", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    dali = "missing" if absence("dali") else "ok"
    found = {row["path"]: row["status"] for row in report["verdicts"]}
    assert found == {"cpu": "ok", "kornia": "ok", "dali": dali}
    assert (report["machine"]["torch"], report["auto"]) == (torch.__version__, "cpu")


def test_a_failure_shows_its_remedy_and_a_new_run_replaces_it(capsys, monkeypatch):
    status = {"dali": "failed"}
    monkeypatch.setattr(
        verdicts,
        "examine",
        lambda paths, *_: {p: Verdict(p, status.get(p, "ok"), "why") for p in paths},
    )
    assert main(["check", "--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert "dali    failed     why" in printed
    assert "pip install" in printed
    assert "Nothing was checked on a GPU" in printed
    status.clear()
    assert main(["check", "--device", "cpu"]) == 0


@pytest.mark.parametrize("device", ["cuda:99", "toaster"])
def test_a_device_that_does_not_exist_is_named(capsys, device):
    assert main(["check", "--device", device]) == 2
    assert device in capsys.readouterr().err
