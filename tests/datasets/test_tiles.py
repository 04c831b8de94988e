"""Tiles of large images, and their predictions stitched."""

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch

import gpuaug
from gpuaug import Boxes, Geometry, Image, Keypoints, Mask, Stitcher, codecs
from gpuaug import transforms as T
from gpuaug.datasets import Tiles
from tests.loading import blocks, load, noise, waves

SIZES = [(70, 95), (32, 40), (64, 120)]
PICTURES = [noise(*size, seed=seed) for seed, size in enumerate(SIZES)]


def files(folder, suffix=".png"):
    paths = [folder / f"{number}{suffix}" for number in range(len(PICTURES))]
    for path, picture in zip(paths, PICTURES, strict=True):
        PIL.Image.fromarray(picture.permute(1, 2, 0).numpy()).save(path)
    return paths


def stitched(tiles, model=lambda batch: batch, batch_size=5, **options):
    stitcher = Stitcher(tiles)
    with gpuaug.DataLoader(tiles, batch_size, **options) as loader:
        indices, maps = zip(
            *(x for batch in loader for x in stitcher.add(model(batch))), strict=True
        )
    assert indices == tuple(range(len(tiles.dataset)))
    return maps


@pytest.fixture
def decodes(monkeypatch):
    decode, windows = codecs.decode, []
    monkeypatch.setattr(codecs, "decode", lambda *a: windows.append(a[3]) or decode(*a))
    return windows


@pytest.mark.parametrize("overlap", [0, 7, 25])
def test_an_identity_model_gives_images_and_ids_back_exactly(tmp_path, overlap):
    ids = [blocks(*size, 3) for size in SIZES]
    samples = [
        {"image": Image(p), "ids": Mask(m)} for p, m in zip(files(tmp_path), ids, strict=True)
    ]
    tiles = Tiles(samples, (32, 40), overlap)
    for dtype in (torch.float32, torch.float16, torch.uint8):
        images = stitched(tiles, lambda batch: batch["image"], dtype=dtype)
        for sample, image in zip(samples, images, strict=True):
            assert torch.equal(image, load([sample["image"]], dtype=dtype)[0])
    assert all(map(torch.equal, images, PICTURES))
    assert all(map(np.array_equal, stitched(tiles, lambda batch: batch["ids"]), ids))


def test_tiles_run_row_by_row_on_every_backend(tmp_path, backend):
    tiles = Tiles([(Image(files(tmp_path)[0]), 4)], (32, 40), overlap=8)
    images, labels = load(tiles, None, backend, dtype=torch.uint8)
    expected = [PICTURES[0][:, y : y + 32, x : x + 40] for y in (0, 24, 38) for x in (0, 32, 55)]
    assert torch.equal(images, torch.stack(expected))
    assert labels.tolist() == [4] * 9


def test_overlaps_are_weighted_by_distance_from_the_edge():
    tiles = Tiles([Image(waves(20, 23))], (8, 10), overlap=5)
    predictions = torch.randn(len(tiles), 2, 8, 10, generator=torch.Generator().manual_seed(0))
    corners = [(y, x) for y in (0, 3, 6, 9, 12) for x in (0, 5, 10, 13)]
    total, weights = np.zeros((2, 20, 23)), np.zeros((20, 23))
    tent = np.outer([1, 3, 5, 7, 7, 5, 3, 1], [1, 3, 5, 7, 9, 9, 7, 5, 3, 1])
    for (y, x), values in zip(corners, predictions.numpy(), strict=True):
        total[:, y : y + 8, x : x + 10] += values * tent
        weights[y : y + 8, x : x + 10] += tent
    ((_, blended),) = Stitcher(tiles).add(predictions)
    np.testing.assert_allclose(blended, total / weights, atol=1e-5)
    ((_, ids),) = Stitcher(tiles).add(torch.arange(20)[:, None, None].expand(20, 8, 10))
    centres = np.array(corners) + np.array([4, 5])
    distances = ((np.moveaxis(np.mgrid[:20, :23], 0, 2)[:, :, None] + 0.5 - centres) ** 2).sum(-1)
    assert (
        np.take_along_axis(distances, ids.numpy()[..., None], 2)[..., 0] == distances.min(2)
    ).all()


def test_boxes_points_and_instances_follow_their_tile():
    instances = np.zeros((2, 20, 40), bool)
    instances[0, 2:8, 3:9] = instances[1, 5:15, 15:30] = True
    target = {
        "boxes": Boxes([[3, 2, 9, 8], [15, 5, 30, 15]]),
        "labels": [7, 8],
        "masks": gpuaug.Masks(instances),
        "points": Keypoints([[4, 4, 1], [25, 9, 1]]),
    }
    _, batch = load(Tiles([(Image(waves(20, 40)), target)], 20))
    assert [x.tolist() for x in batch["boxes"]] == [
        [[3, 2, 9, 8], [15, 5, 20, 15]],
        [[0, 5, 10, 15]],
    ]
    assert [x.tolist() for x in batch["labels"]] == [[7, 8], [8]]
    assert np.array_equal(batch["masks"][1], instances[1:, :, 20:])
    assert batch["points"][1].tolist() == [[-16, 4, 0], [5, 9, 1]]


def test_geometry_goes_back_to_the_tile(tmp_path):
    tiles = Tiles([(Image(path), Geometry()) for path in files(tmp_path)], 32, overlap=4)
    steps = T.Compose([T.RandomHorizontalFlip(), T.Pad(3)])
    options = {"transform": steps, "dtype": torch.uint8, "num_workers": 1}
    images = stitched(tiles, lambda batch: batch[1].restore(batch[0]), **options)
    assert all(map(torch.equal, images, PICTURES))


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("cache", [None, "ram"])
def test_a_file_is_decoded_once_for_all_its_tiles(tmp_path, decodes, suffix, cache):
    images = list(map(Image, files(tmp_path, suffix)))
    tiles = Tiles(images, 16)
    assert not decodes
    maps = stitched(tiles, dtype=torch.uint8, cache=cache)
    # An image's first tile may end a batch, and be decoded before the others are asked for.
    assert len(decodes) <= 2 * len(images) < len(tiles) / 8
    for image, found in zip(images, maps, strict=True):
        assert np.array_equal(found.permute(1, 2, 0), np.asarray(image))


def test_a_changed_file_is_read_again_in_the_next_pass(tmp_path):
    path = files(tmp_path)[1]
    with gpuaug.DataLoader(Tiles([Image(path)], 32), 2) as loader:
        assert all(batch.any() for batch in loader)
        PIL.Image.new("RGB", (40, 32)).save(path)
        assert not any(batch.any() for batch in loader)


def test_a_dataset_that_decodes_is_asked_once_for_each_image():
    class Photos(list):
        asked = 0

        def __getitem__(self, index):
            self.asked += 1
            return PIL.Image.fromarray(super().__getitem__(index)), index

    tiles = Tiles(photos := Photos([waves(40, 40)] * 2), 10)
    images, _ = load(tiles)
    assert (images.shape, photos.asked) == ((32, 3, 10, 10), 4)


def test_a_large_tiff_is_read_by_windows(tmp_path, decodes):
    pixels = np.random.default_rng(0).integers(0, 256, (2100, 2100), np.uint8)
    tifffile.imwrite(path := tmp_path / "large.tif", pixels, tile=(256, 256))
    (image,) = stitched(Tiles([Image(path, mode="L")], 700), dtype=torch.uint8)
    assert np.array_equal(image[0], pixels)
    assert [(right - left, bottom - top) for left, top, right, bottom in decodes] == [
        (700, 700)
    ] * 9


def test_mistaken_datasets(tmp_path):
    images = list(map(Image, files(tmp_path)))
    with pytest.raises(
        gpuaug.SampleError, match=r"\[1\].*1\.png.*larger than the image.*\(32, 40\)"
    ):
        Tiles(images, 48)
    assert len(Tiles(list(map(T.PadToSize(48), images)), 48)) == 4 + 1 + 6
    with pytest.raises(ValueError, match="overlap must be a whole number from 0 to 15"):
        Tiles(images, (16, 32), 16)
    with pytest.raises(gpuaug.SampleError, match="nothing to tile"):
        Tiles(PICTURES, 8)
    with pytest.raises(
        gpuaug.SampleError, match=r"sample\[1\] has the image's size, but is no leaf"
    ):
        Tiles([(images[0], blocks(*SIZES[0]))], 8)
    tiles = Tiles(images, 32)
    images[0] = images[2]
    with pytest.raises(gpuaug.SampleError, match=r"laid out for \(70, 95\)"):
        load(tiles)


def test_mistaken_predictions_change_nothing():
    stitcher = Stitcher(Tiles([Image(waves(8, 24))], 8))
    assert stitcher.add(torch.ones(1, 2, 8, 8)) == []
    for shape, problem in [
        ((1, 2, 4, 4), r"\(2, 4, 4\), but the tiles have the size \(8, 8\)"),
        ((8, 8), "but the tiles have the size"),
        ((1, 3, 8, 8), r"earlier ones had \(2, 8, 8\)"),
        ((3, 2, 8, 8), r"3 predictions for the 2 tile\(s\) that are left"),
    ]:
        with pytest.raises(ValueError, match=problem):
            stitcher.add(torch.zeros(shape))
    ((_, whole),) = stitcher.add(np.ones((2, 2, 8, 8), np.float32))
    assert torch.equal(whole, torch.ones(2, 8, 24))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_stitching_stays_on_the_card(tmp_path, dtype):
    tiles = Tiles([Image(files(tmp_path)[1])], 24, overlap=6)
    (image,) = stitched(tiles, device="cuda", backend="kornia", dtype=dtype, cache="device")
    assert image.is_cuda
    expected = PICTURES[1] / 255 if dtype.is_floating_point else PICTURES[1]
    torch.testing.assert_close(image.cpu(), expected)


def test_infinite_scores_stay_infinite():
    tiles = Tiles([Image(PICTURES[0])], 32, 9)
    (found,) = stitched(tiles, lambda x: x.where(x > 0, -torch.inf), dtype=torch.float32)
    assert torch.equal(found == -torch.inf, PICTURES[0] == 0)
    assert not found.isnan().any()


def test_an_image_is_no_dataset():
    with pytest.raises(TypeError, match=r"give it a list"):
        Tiles(Image(PICTURES[0]), 32)


def test_a_shuffled_pass_is_not_stitched(tmp_path):
    tiles = Tiles(list(map(Image, files(tmp_path))), 32)
    with pytest.raises(ValueError, match="shuffle=False"):
        stitched(tiles, shuffle=True)
    assert len(stitched(tiles)) == len(PICTURES)
