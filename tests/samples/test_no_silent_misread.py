"""Samples that could be taken two ways give the right result, or a message with the remedy."""

import warnings

import numpy as np
import PIL.Image
import pytest
import torch
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tvf

import gpuaug
from gpuaug import transforms as T
from tests.loading import load, noise

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

SIGNED = torch.tensor([[[0, 1000, 16384, 32767]]], dtype=torch.int16)
BOXES = [[5, 5, 15, 15], [40, 40, 60, 60]]


def told(match):
    return pytest.warns(gpuaug.GpuaugWarning, match=match)


def canvas():
    return gpuaug.Image(noise(100, 100))


def tv_boxes(boxes, **options):
    return tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(100, 100), **options)


@pytest.mark.parametrize("step", [T.ToDtype(torch.float32, scale=True), v2.ConvertImageDtype()])
def test_signed_pixels_that_are_not_scaled_are_reported(step):
    with told(r"Normalize\(\[0\], \[32767\]\)"):
        assert_close(load([gpuaug.Image(SIGNED)], step)[0], SIGNED.float())


def test_the_remedies_for_signed_pixels_work_in_silence():
    scaled = load([gpuaug.Image(SIGNED)], T.Normalize([0], [32767]))
    assert_close(scaled[0], tvf.to_dtype(SIGNED, torch.float32, scale=True))
    for keeps in (T.ToDtype(torch.float32), T.ToTensor()):
        assert_close(load([gpuaug.Image(SIGNED)], keeps)[0], SIGNED.float())


@pytest.mark.parametrize(
    "step",
    [
        v2.ColorJitter(brightness=(0.5, 0.5)),
        v2.ColorJitter(contrast=(1.4, 1.4)),
        v2.RandomInvert(1),
        v2.RandomAutocontrast(1),
        v2.RandomAdjustSharpness(2, 1),
        v2.RandomPosterize(4, 1),
        v2.RandomSolarize(9000, 1),
    ],
    ids=repr,
)
def test_signed_pixels_are_white_at_their_largest_value(backend, step):
    pixels = noise(12, 14).to(torch.int16) * 100 + 7
    # torchvision rounds down.
    assert_close(
        load([gpuaug.Image(pixels)], step, backend)[0], step(pixels).float(), atol=1.5, rtol=0
    )


def test_a_function_still_gets_signed_pixels_in_their_own_units():
    assert_close(load([gpuaug.Image(SIGNED)], T.Lambda(torch.neg))[0], -SIGNED.float())


@pytest.mark.parametrize(("mean", "std"), [(123.675, 58.395), (0, 255)])
def test_normalize_in_levels_is_reported(mean, std):
    pixels, normalize = torch.tensor([[[0, 255]]], dtype=torch.uint8), T.Normalize([mean], [std])
    levels = load([gpuaug.Image(pixels)], T.Compose([T.ToDtype(torch.float32), normalize]))
    assert_close(levels[0], (pixels - torch.tensor(float(mean))) / std)
    with told(r"ToDtype\(torch.float32\)"):
        assert_close(load([gpuaug.Image(pixels)], normalize)[0], (pixels / 255 - mean) / std)


@pytest.mark.parametrize(
    ("place", "arrange"),
    [
        (r"sample\[2\]", lambda boxes, labels: ({"boxes": boxes}, labels)),
        (
            r"\['ids'\]",
            lambda boxes, labels: ({"boxes": boxes, "more": {"ids": labels, "n": 1, "m": 2}},),
        ),
        (r"sample\[2\]\['kinds'\]", lambda boxes, labels: ([boxes], {"kinds": labels})),
    ],
)
def test_rows_far_from_their_boxes_are_reported(place, arrange):
    def sample(**options):
        return canvas(), *arrange(gpuaug.Boxes(BOXES, **options), torch.tensor([1, 2]))

    load([sample(fields=())], T.CenterCrop(50))
    load([sample()], T.CenterCrop(100))
    with told(place):
        load([sample()], T.CenterCrop(50))


def test_a_count_that_matches_by_chance_is_not_reported():
    boxes = BOXES, BOXES[:1]
    load([(canvas(), {"boxes": gpuaug.Boxes(b)}, torch.ones(2)) for b in boxes], T.CenterCrop(50))
    load([{"x": (canvas(), gpuaug.Boxes(BOXES)), "orig_size": (100, 100)}], T.CenterCrop(50))


@pytest.mark.parametrize("key", ["gt_labels", "Labels", "class_label"])
def test_sanitizing_takes_the_labels_that_torchvision_takes(key):
    sample = (
        tv_tensors.Image(noise(100, 100)),
        {"boxes": tv_boxes(BOXES), key: torch.tensor([1, 2])},
    )
    steps = v2.Compose([v2.CenterCrop(50), v2.SanitizeBoundingBoxes()])
    _, target = load([sample] * 2, steps)
    _, expected = steps(*sample)
    assert [labels.tolist() for labels in target[key]] == [expected[key].tolist()] * 2
    assert target["boxes"][0].tolist() == expected["boxes"].tolist()


def test_boxes_are_left_whole_when_asked():
    boxes = tv_boxes([[10.0, 30, 60, 60], [0, 0, 9, 9]], clamping_mode=None)
    for steps in (v2.CenterCrop(50), v2.Compose([v2.RandomRotation((20, 20)), v2.Resize(30)])):
        _, whole = load([(canvas(), gpuaug.Boxes(boxes, clip=False))], steps)
        assert_close(whole[0], steps(boxes).as_subclass(torch.Tensor), atol=1e-3, rtol=0)
    clamping = v2.Compose([v2.CenterCrop(50), v2.ClampBoundingBoxes()])
    _, clipped = load([(canvas(), gpuaug.Boxes(boxes, clip=False))], clamping)
    assert clipped[0].tolist() == [[0, 5, 35, 35]]
    with told("clip=False"):
        assert load([(canvas(), boxes)], v2.CenterCrop(50))[1][0].tolist() == [[0, 5, 35, 35]]


def test_turning_clamping_off_in_a_pipeline_is_reported():
    with told("clip=False"):
        T.Compose([v2.SetClampingMode(None)])


@pytest.mark.parametrize("resizes", [True, False])
def test_a_label_map_from_skimage_that_is_not_marked_is_reported(tmp_path, resizes):
    ids = np.arange(64, dtype=np.uint8).reshape(8, 8) % 4
    PIL.Image.fromarray(ids).save(path := tmp_path / "ids.png")

    def sample(mark):
        labels = gpuaug.skimage.imread(path)
        if resizes:
            labels = gpuaug.skimage.resize(labels, (8, 8), order=0, preserve_range=True)
        return [(gpuaug.Image(noise(8, 8)), mark(labels.astype(np.uint8)))]

    assert load(sample(gpuaug.Mask))[1][0].tolist() == ids.tolist()
    load(sample(gpuaug.Image))
    with told("gpuaug.Mask"):
        load(sample(lambda labels: labels))


def test_sanitizing_after_a_mosaic_leaves_no_slivers():
    target = {"boxes": gpuaug.Boxes([[20.9, 20.9, 40.1, 40.1]]), "labels": [7]}
    samples = [(gpuaug.Image(noise(64, 64)), target)] * 100

    def mosaics(*then):
        return load(samples, batch_transform=T.Compose([T.Mosaic(), *then]))[1]

    raw, clean = mosaics(), mosaics(v2.SanitizeBoundingBoxes())
    wanted = [boxes[(boxes[:, 2:] - boxes[:, :2]).min(1).values >= 1] for boxes in raw["boxes"]]
    assert sum(map(len, wanted)) < sum(map(len, raw["boxes"]))
    assert_close(clean["boxes"], wanted)
    assert list(map(len, clean["labels"])) == list(map(len, wanted))


@pytest.mark.parametrize("center", [(0, 0), (3.3, 8), (20, 10)])
@pytest.mark.parametrize("angle", [30, -17, 100])
def test_expanding_about_any_centre_gives_torchvisions_size(center, angle):
    turn = T.RandomRotation((angle, angle), expand=True, center=center)
    expected = tvf.rotate(noise(10, 20), angle, expand=True, center=list(center))
    assert load([gpuaug.Image(noise(10, 20))], turn)[0].shape == expected.shape


@pytest.mark.parametrize("order", [1, -1])
def test_an_array_beside_leaves_is_told_to_be_wrapped(order):
    with warnings.catch_warnings(action="ignore"):
        leaf = gpuaug.Image(noise(8, 8))
        images = [leaf, np.sqrt(leaf)][::order]
    samples = [image.transpose(2, 0, 1).astype(np.float32) for image in images]
    with pytest.raises(gpuaug.SampleError, match=r"Wrap that step's result in gpuaug\.Image"):
        load(samples)


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_dataset_that_yields_whole_batches_is_told_to_group_them(kind):
    def angles(wrap):
        batch = kind(wrap(gpuaug.Image(noise(16, 16))) for _ in range(4)), torch.arange(4)
        loader = gpuaug.DataLoader([batch], None, transform=T.RandomRotation(90), seed=0)
        ((images, _),) = loader
        return len({image.sum().item() for image in images})

    assert angles(gpuaug.Group) == 4
    with told("gpuaug.Group"):
        assert angles(lambda image: image) == 1


@pytest.mark.parametrize("steps", [None, v2.Normalize([0.1, 0.2, 0.3], [1, 2, 3])], ids=["", "3"])
@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "CMYK", "1"])
@pytest.mark.parametrize("wrap", [lambda image: image, T.RandomHorizontalFlip(1)], ids=["", "flip"])
def test_a_column_of_pil_images_in_several_modes_becomes_rgb(mode, steps, wrap):
    colour = PIL.Image.new("RGB", (6, 4), (10, 20, 30))
    other = PIL.Image.new("RGB", (6, 4), (255, 255, 255) if mode == "1" else (200, 90, 9))
    images = [other.convert(mode), colour]
    expected = torch.stack([tvf.pil_to_tensor(image.convert("RGB")) / 255 for image in images])
    expected = steps(expected) if steps else expected
    samples = [{"image": wrap(image)} for image in images]
    assert_close(load(samples, steps)["image"], expected)
    if steps:
        assert_close(load(samples[:1], steps)["image"], expected[:1])


def test_a_grey_column_stays_grey():
    assert load([PIL.Image.new("L", (6, 4))] * 2, T.Normalize([0.5], [0.5])).shape == (2, 1, 4, 6)


def test_grey_and_colour_pil_images_of_different_formats_share_a_batch(tmp_path):
    PIL.Image.new("L", (4, 4), 128).save(tmp_path / "a.jpg")
    PIL.Image.new("RGB", (4, 4), (10, 20, 30)).save(tmp_path / "b.png")
    with PIL.Image.open(tmp_path / "a.jpg") as grey, PIL.Image.open(tmp_path / "b.png") as colour:
        (batch,) = gpuaug.DataLoader([grey, colour], 2, dtype=torch.uint8)
    assert batch[:, :, 0, 0].tolist() == [[128] * 3, [10, 20, 30]]
