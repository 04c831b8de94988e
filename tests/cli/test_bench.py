import json
import os
import sys

import numpy as np
import PIL.Image
import pytest
import torch

from gpuaug.bench import images, runner
from gpuaug.bench.comparison import Result, compare
from gpuaug.bench.report import verdict
from gpuaug.bench.workloads import Case, Contender, CyclicSampler, ours
from gpuaug.cli import bench, main


@pytest.fixture
def messy_folder(tmp_path):
    folder = tmp_path / "my photos"
    (folder / "cat").mkdir(parents=True)
    photo = images.scene((60, 80), 0)[0]
    photo.save(folder / "cat" / "plain.JPG")
    photo.convert("L").save(folder / "grey.png")
    photo.convert("CMYK").save(folder / "cmyk.jpg")
    photo.save(folder / "scan.tif")
    photo.resize((1, 1)).save(folder / "dot.png")
    PIL.Image.fromarray(np.full((40, 40), 40000, np.uint16)).save(folder / "deep.png")
    (folder / "cut.jpg").write_bytes((folder / "cmyk.jpg").read_bytes()[:900])
    (folder / "empty.png").touch()
    (folder / "labels.csv").write_text("a,b")
    (folder / "cat" / "loop").symlink_to(folder)
    return folder


def test_a_messy_folder_is_sifted_and_described(messy_folder):
    paths, notes = images.choose(messy_folder)
    names = {os.path.basename(path) for path in paths}
    assert names == {"plain.JPG", "grey.png", "cmyk.jpg", "scan.tif", "dot.png"}
    for start in (
        "1 file(s) left out, not named as images, such as 'labels.csv'",
        "2 file(s) left out, damaged",
        "1 file(s) left out, not 8-bit",
        "2 file(s) converted to RGB",
        "1 file(s) under 32 pixels",
    ):
        assert any(note.startswith(start) for note in notes), start


def test_json_and_plot_on_a_messy_folder(messy_folder, tmp_path, capfd, monkeypatch):
    # Each row costs a process, and the slower backends' pictures have tests of their own.
    rows = [c for c in bench.standard_contenders() if c.device != "cpu" or "gpuaug-" not in c.name]
    monkeypatch.setattr(bench, "standard_contenders", lambda: rows)
    plot = tmp_path / "plot.png"
    timing = ["--rounds", "2", "--seconds", "0.01"]
    assert main(["bench", str(messy_folder), "--json", "--plot", str(plot), *timing]) == 0
    out, progress = capfd.readouterr()
    summary = json.loads(out)
    assert summary["images"] == 5
    assert "round 2" in progress
    on_cpu = [row for row in summary["results"] if row["device"] == "cpu"]
    assert [row["name"] for row in on_cpu] == ["scikit-image", "torchvision", "gpuaug", "gpuaug"]
    for row in on_cpu:
        assert row["not_measured"] is None
        rates = sorted(each["images"] / each["seconds"] for each in row["rounds"])
        assert [row["slowest"], row["fastest"]] == rates
        assert row["images_per_second"] == pytest.approx(sum(rates) / 2)
    for row in summary["results"]:
        if row["device"] == "cuda" and not torch.cuda.is_available():
            assert (row["images_per_second"], "CUDA" in row["not_measured"]) == (None, True)
    assert PIL.Image.open(plot).format == "PNG"


def test_with_no_folder_and_nothing_that_runs(capsys, monkeypatch):
    absent = Contender("peer", "nowhere:build", needs=("no_such_peer",))
    monkeypatch.setattr(bench, "standard_contenders", lambda: [absent])
    monkeypatch.setattr(bench, "_GENERATED_IMAGES", 2)
    assert main(["bench"]) == 1
    out = capsys.readouterr().out
    assert "2 generated photos" in out
    assert "| peer, cpu | not measured |" in out
    assert "pip install no_such_peer" in out


@pytest.mark.parametrize(
    ("name", "said"), [("gone", "no such folder"), ("a.txt", "a file"), (".", "no usable image")]
)
def test_a_wrong_folder_is_explained(tmp_path, capsys, name, said):
    (tmp_path / "a.txt").touch()
    assert main(["bench", str(tmp_path / name)]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "said"),
    [
        (["--plot", "gone/a.png"], "no folder"),
        (["--plot", "a.doc"], ".png"),
        (["--plot", "."], "is a folder"),
        (["--rounds", "0"], "1 or more"),
        (["--seconds", "nan"], "above 0"),
    ],
)
def test_options_are_checked_before_measuring(tmp_path, monkeypatch, capsys, option, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["bench", *option])
    assert said in capsys.readouterr().err


def test_plot_without_matplotlib_gives_the_remedy(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    with pytest.raises(SystemExit):
        main(["bench", "--plot", "a.png"])
    assert "pip install matplotlib" in capsys.readouterr().err


def test_a_crash_or_an_error_ends_only_its_own_row(tmp_path, monkeypatch):
    (tmp_path / "crashing.py").write_text("import os\ndef build(case): os._exit(7)")
    monkeypatch.syspath_prepend(tmp_path)
    case = Case("photos", [[str(tmp_path / "gone.jpg")]], 1, 1)
    crashed, failed = compare([Contender("x", "crashing:build"), ours("cpu", "cpu")], case, 1, 0.01)
    assert (crashed.rate, failed.rate) == (None, None)
    assert "status 7" in crashed.not_measured
    assert "gone.jpg" in failed.not_measured


@pytest.mark.parametrize(
    "batch", [torch.zeros(2, 3, 224, 224, dtype=torch.uint8), torch.zeros(2, 3, 112, 112)]
)
def test_a_contender_that_does_less_is_refused(batch):
    with pytest.raises(ValueError, match="the workload's"):
        runner.check_batch([batch], Case("photos", [], 2, 1), "cpu")


def test_short_epochs_still_visit_every_file():
    sampler = CyclicSampler(6)
    sampler.length = 2
    assert sorted([*sampler, *sampler, *sampler]) == list(range(6))


@pytest.mark.parametrize(
    ("gpu_rates", "said"),
    [
        ([290, 300, 310], "faster (3.00x) from files"),
        ([40, 50, 60], "slower (0.50x) from files"),
        ([95, 105, 120], "level within the spread (1.05x)"),
        ([], "What a GPU buys was not measured"),
    ],
)
def test_verdict(gpu_rates, said):
    def result(name, device, rates):
        rounds = [{"images": rate, "seconds": 1} for rate in rates]
        return Result("photos", name, device, False, rounds=rounds)

    on_cpu = [result("torchvision", "cpu", [500]), result("gpuaug", "cpu", [90, 100, 110])]
    assert said in verdict([*on_cpu, result("gpuaug-dali", "cuda", gpu_rates)])
