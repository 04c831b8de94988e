import argparse
import json
from pathlib import Path

import PIL.Image
import pytest
import torch

import gpuaug
from benchmarks import __main__ as comparison
from benchmarks import compact, host, inputs, migration, quality, targets, workloads
from gpuaug.bench.comparison import Result
from gpuaug.bench.images import generate_photos, scene

TINY = ["--data", "none", "--files", "2", "--seconds", "0.01"]


def run(module, folder, *arguments):
    module.main([*map(str, arguments), "--json", str(folder / "out.json")])
    return json.loads((folder / "out.json").read_text())


def test_comparison(tmp_path, capsys):
    chosen = ["--workload", "photos", "--mode", "files", "--rounds", 1, "--batch-size", 2]
    chosen += ["--contender", "gpuaug", "albumentations", "decode-alone"]
    summary = run(comparison, tmp_path, *TINY, *chosen, "--plot", tmp_path / "plot.png")
    rows = {row["label"]: row for row in summary["results"]}
    assert set(rows) == {targets.PEER, targets.FLOOR, "gpuaug, cpu", "gpuaug, cuda"}
    ours, peer, floor = (
        rows[label]["images_per_second"] for label in ("gpuaug, cpu", targets.PEER, targets.FLOOR)
    )
    first, second, *_ = summary["targets"]
    assert (first["ratio"], first["share_of_floor"]) == (ours / peer, ours / floor)
    assert (second["ratio"], second["met"]) == (None, None)
    assert rows[targets.PEER]["peak_bytes"] > 0
    assert summary["machine"]["versions"]["albumentations"]
    assert f"{ours / peer:.2f}" in capsys.readouterr().out
    assert PIL.Image.open(tmp_path / "plot.png").format == "PNG"


def test_a_step_consumes_each_batch_on_the_clock(tmp_path, capsys):
    chosen = ["--workload", "tiny-step", "--contender", "gpuaug", "--device", "cpu"]
    summary = run(comparison, tmp_path, *TINY, *chosen, "--rounds", 1, "--batch-size", 2)
    (only,) = summary["results"][0]["rounds"]
    steps = only["images"] / 2
    # The step spins until its thread has had that time, however busy the machine is.
    assert only["cpu_seconds"] >= steps * workloads.STEP_SECONDS
    assert f" {steps / only['seconds']:.2f} |" in capsys.readouterr().out
    assert [(row["against"], row["target"]) for row in summary["targets"]] == [(targets.PEER, 1)]


def test_the_compact_row_gives_its_bytes_and_error(tmp_path, capsys):
    chosen = ["--workload", "streets", "--contender", compact.NAME, "--device", "cpu"]
    summary = run(comparison, tmp_path, *TINY, *chosen, "--rounds", 1, "--batch-size", 1)
    found = summary["inputs"]["streets"]["compact"]
    assert summary["results"][0]["images_per_second"]
    assert found["decoded_bytes"] == 2 * 2048 * 1024 * 4
    assert (found["met"], found["mean_error_levels"] > 0) == (True, True)
    assert f"{found['cached_bytes'] / found['decoded_bytes']:.1%}" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{"ram": True}, {"quality": 5}, {"ram": 0, "quality": 95}])
def test_a_cache_that_is_large_coarse_or_empty_misses_the_compact_target(tmp_path, options):
    files = [str(tmp_path / name) for name in ("image.png", "mask.png")]
    for path, picture in zip(files, scene((60, 80), 0), strict=True):
        picture.save(path)
    assert not compact.measure([files], gpuaug.Cache(**options))["met"]


@pytest.mark.parametrize(("ours", "met"), [(299, False), (300, True)])
def test_a_target_is_met_or_missed(ours, met):
    results = [
        Result("streets", name, "cpu", False, rounds=[{"images": images, "seconds": 1}])
        for name, images in (("gpuaug", ours), ("albumentations", 100))
    ]
    assert targets.assess(results)[0]["met"] is met


@pytest.mark.parametrize(
    ("workload", "sizes"),
    [
        ("streets", [(2048, 1024)] * 2),
        ("camera", [(4000, 3000)]),
        ("small", [(213, 160)]),
        ("small-cached", [(192, 192)]),
    ],
)
def test_inputs_are_made_once(tmp_path, workload, sizes):
    arguments = argparse.Namespace(data=None, files=1, scratch=tmp_path)
    (files,) = inputs.samples_for(workload, arguments)
    assert [PIL.Image.open(path).size for path in files] == sizes
    made = Path(files[0]).stat().st_mtime_ns
    assert inputs.samples_for(workload, arguments) == [files]
    assert Path(files[0]).stat().st_mtime_ns == made


def test_host(tmp_path):
    cost = run(host, tmp_path, *TINY, "--workload", "photos", "--no-start")["costs"]["photos"]
    seconds = cost["seconds_per_sample"]
    decode = seconds.pop("decode")
    assert cost["share_with_marking"] == pytest.approx(sum(seconds.values()) / decode)
    assert cost["share"] == pytest.approx(cost["share_with_marking"] - seconds["mark"] / decode)
    assert cost["met"] == (cost["share"] <= 0.05)


def test_migration(tmp_path):
    summary = run(migration, tmp_path, *TINY, "--rounds", 1, "--batch-size", 1)
    before, after = (row["images_per_second"] for row in summary["results"])
    assert summary["gain"] == after / before
    assert summary["difference"]["boxes_equal"]
    # One resampling against two: the same picture, a little sharper. Another one is 40 away.
    assert summary["difference"]["worst_picture_levels"] < 4


def test_mean_iou():
    truth, predicted = torch.tensor([0, 0, 1, 1, quality.VOID]), torch.tensor([0, 1, 1, 1, 0])
    assert quality.mean_iou(predicted, truth) == pytest.approx((1 / 2 + 2 / 3) / 2)


def test_training(tmp_path):
    for split in ("train", "val"):
        for kind, picture in zip(("images", "masks"), scene((60, 80), 0), strict=True):
            (tmp_path / "segmentation" / kind / split).mkdir(parents=True)
            picture.save(tmp_path / "segmentation" / kind / split / "0.png")
    short = ["--only", "training", "--seeds", 2, "--steps", 2]
    result = run(quality, tmp_path, "--data", tmp_path, *short)["training"]
    theirs, ours = result["miou"].values()
    assert result["gap"] == pytest.approx((sum(ours) - sum(theirs)) / 2)
    assert result["spread"] == max(abs(ours[0] - ours[1]), abs(theirs[0] - theirs[1]))


def test_agreement_notices_other_pictures(tmp_path, monkeypatch):
    # This model's class is the place of the brightest ninth of a channel.
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(3), torch.nn.Flatten())
    photos = generate_photos(tmp_path, 4)
    monkeypatch.setattr(quality, "_BACKENDS", [("cpu", "cpu")])
    assert quality.agreement(model, photos) == {"cpu, cpu": 1}
    flipped = quality.T.Compose([quality.T.Resize((224, 224)), quality.T.RandomVerticalFlip(1)])
    monkeypatch.setattr(quality, "gpuaug_transform", lambda workload: flipped)
    assert quality.agreement(model, photos)["cpu, cpu"] < 1
