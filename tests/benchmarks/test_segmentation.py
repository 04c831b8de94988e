import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import gpuaug
from benchmarks import cityscapes, tiles
from gpuaug.bench.comparison import Result
from gpuaug.bench.workloads import MEAN, STD
from tests.loading import load


def test_both_sides_do_the_recipe(monkeypatch):
    """The left part is white and of class 1, so many free crops would hold class 0 alone."""
    monkeypatch.setattr(cityscapes, "SIZE", (32, 64))
    monkeypatch.setattr(cityscapes, "SHORT_SIDES", (32, 64))
    mask = np.zeros((64, 128), np.uint8)
    mask[:, :48] = 1
    image = (mask * 255)[..., None].repeat(3, 2)
    random.seed(0)
    theirs = torch.utils.data.default_collate(
        [cityscapes.augmented(image, mask) for _ in range(40)]
    )
    ours = load([(gpuaug.Image(image), gpuaug.Mask(mask))] * 40, cityscapes.recipe())
    for images, masks in (ours, theirs):
        assert (images.shape, images.dtype) == ((40, 3, 32, 64), torch.float32)
        greens = images[:, 1] * STD[1] + MEAN[1]
        assert ((greens > 0.5) == masks).float().mean() > 0.98
        assert len(greens.amax((1, 2)).unique()) > 10
        assert 10 < masks[:, 0, 0].sum() < 30
        assert ((masks.float().mean((1, 2)) - 0.5).abs() < 0.35).float().mean() > 0.9


def test_the_recipe_is_judged_from_files(tmp_path, monkeypatch, capsys):
    def compare(contenders, case, *_):
        rounds = {"images": 1, "cpu_seconds": None, "peak_bytes": None}
        return [
            Result(case.workload, c.name, "cpu", c.cached, rounds=[rounds | {"seconds": seconds}])
            for c, seconds in zip(contenders, (1, 2, 1, 4), strict=True)
        ]

    monkeypatch.setattr(cityscapes, "compare", compare)
    monkeypatch.setattr(cityscapes.inputs, "samples_for", lambda *_: [])
    cityscapes.main(["--json", str(tmp_path / "out.json")])
    assert json.loads((tmp_path / "out.json").read_text())["ratios"] == {"files": 2, "cached": 4}
    assert "from files: NO" in capsys.readouterr().out


def test_tiles_of_a_small_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    tiles.main(["--side", "600", "--size", "256", "--json", str(tmp_path / "out.json")])
    found = json.loads((tmp_path / "out.json").read_text())
    assert (found["tiles"], found["is_exact"]) == (9, True)
    assert 0 < found["peak_bytes"]["before"] <= found["peak_bytes"]["tiling"]
