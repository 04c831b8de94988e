"""The scripts for Cityscapes and for tiled inference, at a small size."""

from functools import partial

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch

import gpuaug
from examples import cityscapes, tiled_inference

LABEL_IDS = np.array([7, 11, 26], np.uint8)


@pytest.fixture
def streets(tmp_path):
    """Each of three classes has a primary colour, and no frame is its own mirror image."""
    for split in ("train", "val"):
        for number in range(4):
            y, x = np.mgrid[:64, :128]
            classes = (x // 48 + y // 32 + number) % 3
            for part, ending, pixels in (
                ("leftImg8bit", "leftImg8bit", (255 * np.eye(3, dtype=np.uint8))[classes]),
                ("gtFine", "gtFine_labelIds", LABEL_IDS[classes]),
            ):
                (folder := tmp_path / part / split / "bonn").mkdir(parents=True, exist_ok=True)
                PIL.Image.fromarray(pixels).save(folder / f"bonn_{number}_000019_{ending}.png")
    return tmp_path


def test_cityscapes_trains_and_scores(streets, capsys, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # On a busy machine, threads that wait for each other take minutes.
    cityscapes.main([str(streets), "--height", "32", "--batch-size", "2"])
    loss, score = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert 0 < loss < 10
    assert 0 <= score <= 1


def test_a_perfect_model_scores_one_at_full_size(streets):
    def model(images):
        scores = images.new_full((len(images), 19, *images.shape[2:]), -9)
        scores[:, [0, 2, 13]] = images
        return {"out": scores}

    dataset = gpuaug.datasets.Cityscapes(streets, "val")
    assert cityscapes.mean_iou(model, dataset, height=32) > 0.98
    assert cityscapes.mean_iou(lambda images: model(images.flip(-1)), dataset, height=32) < 0.3


@pytest.mark.parametrize("size", ["32", "80"])
def test_tiled_inference_gives_what_the_whole_image_would(tmp_path, size):
    pixels = np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)
    tifffile.imwrite(path := tmp_path / "scene.tif", pixels)
    tiled_inference.main([str(path), "--out", str(tmp_path), "--size", size, "--overlap", "4"])
    whole = tiled_inference.model(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255).argmax(1)
    assert 0.1 < whole.float().mean() < 0.9
    assert np.array_equal(tifffile.imread(tmp_path / "scene.classes.tif"), whole[0])
