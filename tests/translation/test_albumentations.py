"""Albumentations' pipelines as a whole: their calls, containers, targets and untranslated steps."""

import random
import re
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import torch

import gpuaug
from gpuaug import transforms as T
from gpuaug import translate
from gpuaug.translation import albumentations as table
from tests.loading import blocks, load, waves
from tests.transforms.pictures import assert_same_distribution

A = pytest.importorskip("albumentations")
ToTensorV2 = A.ToTensorV2

IMAGE, MASK = waves(60, 80), blocks(60, 80, side=7)
BOXES = [[4.0, 6.0, 30.0, 40.0], [50.0, 10.0, 78.0, 30.0], [70.0, 50.0, 79.0, 59.0]]
CROP = A.Crop(0, 0, 60, 48)


def as_levels(image):
    return image.permute(1, 2, 0).numpy() * 255


def assert_near(found, expected, limit=1.0):
    assert np.shape(found) == np.shape(expected)
    assert np.abs(np.asarray(found, float) - np.asarray(expected)).max(initial=0) <= limit


class Calling:
    """A dataset that calls a pipeline in `__getitem__`."""

    def __init__(self, pipeline, count, **sample):
        self.pipeline, self.count, self.sample = pipeline, count, sample

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.pipeline(**self.sample)


@pytest.fixture
def files(tmp_path):
    for name, pixels in (("image.png", IMAGE), ("mask.png", MASK)):
        PIL.Image.fromarray(pixels).save(tmp_path / name)
    return str(tmp_path / "image.png"), str(tmp_path / "mask.png")


def test_every_way_in_gives_the_librarys_batch(files):
    original = A.Compose(
        [A.HorizontalFlip(p=1), A.PadIfNeeded(64, 96, fill_mask=255), A.Normalize(), ToTensorV2()]
    )
    expected, leaves = (
        original(image=IMAGE, mask=MASK),
        (gpuaug.Image(files[0]), gpuaug.Mask(files[1])),
    )
    unmarked = {"image": leaves[0], "mask": gpuaug.Image(files[1], mode="L")}
    for batch in (
        load([leaves] * 2, original),
        load([leaves] * 2, T.Compose(original.transforms)),
        load([translate(original)(*leaves)] * 2),
        load([{"image": IMAGE, "mask": MASK}] * 2, original).values(),
        load([{"image": files[0], "mask": files[1]}] * 2, original).values(),
        load([unmarked] * 2, original).values(),
        load(Calling(translate(original), 2, **unmarked)).values(),
        load(Calling(translate(original), 2, image=IMAGE, mask=MASK), num_workers=1).values(),
    ):
        images, masks = batch
        assert_near(images[1], expected["image"], 1e-5)
        assert torch.equal(masks[1], expected["mask"].long())
        assert masks.dtype == torch.int64


def test_a_calls_image_has_the_librarys_layout_and_type():
    for steps in (
        [CROP],
        [ToTensorV2()],
        [A.Normalize(0.5, 0.2)],
        [A.Normalize(0, 1), ToTensorV2()],
    ):
        for image in (IMAGE, IMAGE[..., 0], IMAGE / np.float32(255)):
            found, expected = (
                p(image=image)["image"] for p in (translate(A.Compose(steps)), A.Compose(steps))
            )
            assert np.asarray(found).dtype == np.asarray(expected).dtype
            assert_near(found, expected, 1e-5)


def test_masks_with_channels_keep_them():
    one_hot = (MASK[..., None] == np.arange(1, 20, 3)).astype(np.float32)
    for transposed in (False, True):
        steps = [A.ToGray(p=1), A.Resize(48, 50), ToTensorV2(transpose_mask=transposed)]
        original = A.Compose(steps)
        found, expected = (p(image=IMAGE, mask=one_hot) for p in (translate(original), original))
        assert_near(found["mask"], expected["mask"], 0)
        planes = expected["mask"] if transposed else expected["mask"].permute(2, 0, 1)
        assert torch.equal(load([found])["mask"][0], planes)
    for mask in (MASK[..., None], gpuaug.Image(MASK)[..., None]):
        found = translate(original)(image=IMAGE, mask=mask)
        assert found["mask"].shape == load([found])["mask"].shape[1:] == (1, 48, 50)


def test_further_targets_follow_and_other_entries_stay():
    original = A.Compose(
        [A.VerticalFlip(p=1), CROP, A.Normalize()],
        additional_targets={"later": "image", "heat": "mask"},
    )
    sample = {"image": IMAGE, "later": 255 - IMAGE, "heat": MASK / 7, "name": "a", "other": IMAGE}
    for masks in ([MASK, MASK // 2], np.stack([MASK, MASK // 2]), []):
        found, expected = (p(**sample, masks=masks) for p in (translate(original), original))
        assert list(found) == list(expected)
        assert found["other"] is IMAGE
        assert found["name"] == "a"
        for key in ("later", "heat", "masks"):
            assert_near(np.array(found[key]), expected[key], 1e-5)
    samples = [{"image": IMAGE, "masks": [MASK] * count} for count in (2, 0, 1)]
    assert [each.shape for each in load(samples, original)["masks"]] == [
        (n, 48, 60) for n in (2, 0, 1)
    ]


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("pascal_voc", {"min_area": 400}),
        ("coco", {"min_visibility": 0.5, "check_each_transform": False}),
        ("yolo", {"min_width": 15, "clip": True}),
        ("albumentations", {"min_height": 30}),
    ],
)
def test_boxes_come_back_as_the_library_gives_them(format, options, kind):
    corners = np.array(BOXES)
    sides, canvas = corners[:, 2:] - corners[:, :2], (80, 60, 80, 60)
    boxes = {
        "pascal_voc": corners,
        "coco": np.hstack([corners[:, :2], sides]),
        "yolo": np.hstack([corners[:, :2] + sides / 2, sides]) / canvas,
        "albumentations": corners / canvas,
    }[format]
    turn = A.Rotate((20, 20), p=1)
    steps = [turn, A.Sequential([CROP, A.Pad(4)], p=1), A.Rotate((-20, -20), p=1)]
    original = A.Compose(steps, A.BboxParams(format, ["classes"], **options))
    sample = {"image": IMAGE, "bboxes": kind(boxes.tolist()), "classes": kind([7, 8, 9])}
    found, expected = translate(original)(**sample), original(**sample)
    assert 0 < len(expected["bboxes"]) < 3
    for key in ("bboxes", "classes"):
        assert type(found[key]) is type(expected[key])
        assert np.array_equal(found[key], expected[key])

    ours = {"pascal_voc": "xyxy", "albumentations": "xyxy", "coco": "xywh", "yolo": "cxcywh"}
    leaf = gpuaug.Boxes(boxes, format=ours[format], relative=boxes.max() <= 1)
    empty = {"image": IMAGE, "bboxes": [], "classes": []}
    for samples in ([empty, sample], [sample | {"bboxes": leaf}] * 2):
        batch = load(samples, original)
        assert_near(batch["bboxes"][1], expected["bboxes"], 1e-4)
        assert batch["classes"][1].tolist() == list(expected["classes"])
        assert batch["classes"][1].dtype == batch["classes"][0].dtype == torch.int64
        assert_near(as_levels(batch["image"][1]).mean(), expected["image"].mean())


def test_a_mirrored_border_repeats_boxes_with_their_fields():
    original = A.Compose(
        [A.Pad(20, border_mode=cv2.BORDER_REFLECT)], A.BboxParams("pascal_voc", ["labels"])
    )
    expected = original(image=IMAGE, bboxes=BOXES, labels=[1, 2, 3])
    target = {"boxes": gpuaug.Boxes(BOXES), "labels": [1, 2, 3]}
    _, found = load([(gpuaug.Image(IMAGE), target)], original)
    assert len(expected["labels"]) > 3
    assert found["labels"][0].tolist() == expected["labels"]
    assert_near(found["boxes"][0], expected["bboxes"], 1e-4)


def test_points_and_boxes_with_their_class_are_batched_as_lists():
    original = A.Compose(
        [CROP, A.HorizontalFlip(p=1)], A.BboxParams("pascal_voc"), A.KeypointParams("yx", ["names"])
    )
    sample = {
        "image": IMAGE,
        "bboxes": [[*box, 5] for box in BOXES],
        "keypoints": [(5, 9), (55, 70), (40, 3)],
        "names": ["eye", "ear", "nose"],
    }
    batch, expected = load([sample, sample | {"bboxes": []}], original), original(**sample)
    assert batch["names"] == [["eye", "nose"]] * 2
    assert len(batch["bboxes"][1]) == 0
    for key in ("bboxes", "keypoints"):
        assert_near(batch[key][0], expected[key], 1e-5)


def test_a_keypoints_leaf_keeps_its_slots_at_the_librarys_places():
    steps = [
        CROP,
        A.HorizontalFlip(p=1),
        A.Pad(30, border_mode=cv2.BORDER_REFLECT),
        A.Resize(54, 60),
    ]
    points = [(5, 9, 2), (70, 20, 2), (40, 3, 1)]
    leaves = gpuaug.Image(IMAGE), gpuaug.Keypoints(points, flip_pairs=[(0, 2)])
    _, (found,) = load([leaves], A.Compose(steps))
    steps[2] = A.Pad(30)
    unfiltered = A.Compose(steps, keypoint_params=A.KeypointParams("xy", remove_invisible=False))
    expected = np.array(unfiltered(image=IMAGE, keypoints=points)["keypoints"])
    assert_near(found, expected[::-1] * [[1, 1, 1], [1, 1, 0], [1, 1, 1]], 1e-5)


def test_boxes_found_in_getitem_belong_to_the_pixels_made_later():
    image = np.zeros((60, 80, 3), np.uint8)
    image[20:30, 30:46] = 255
    for crop in (
        A.RandomCrop(50, 60),
        A.RandomSizedBBoxSafeCrop(50, 60),
        A.CropNonEmptyMaskIfExists(50, 60),
    ):
        steps = [A.Normalize(0, 1, p=0.5), crop, A.OneOf([A.HorizontalFlip(), A.VerticalFlip()])]
        aug = translate(A.Compose(steps, A.BboxParams("pascal_voc")))
        dataset = Calling(
            aug, 12, image=image, mask=image[..., 0], bboxes=np.array([[30, 20, 46, 30]])
        )
        batch = load(dataset)
        for picture, (box,) in zip(batch["image"], batch["bboxes"], strict=True):
            y, x = (picture[0] > 0.5).nonzero().T
            assert_near(box, [x.min(), y.min(), x.max() + 1, y.max() + 1], 1.01)
        assert len(set(map(tuple, batch["bboxes"][:, 0].tolist()))) > 3


def marks(p=(0.2, 0.5, 0.9)):
    """Steps that do not commute, so that a pixel's value tells which ran in what order."""
    return [A.Normalize(-k, 1 / (k + 1), 1, p=each) for k, each in zip((1, 3, 7), p, strict=True)]


CONTAINERS = {
    "Compose": lambda: A.Compose(marks(), p=0.7),
    "Sequential": lambda: A.Sequential(marks()),
    "OneOf": lambda: A.OneOf(marks(), p=0.8),
    "OneOrOther": lambda: A.OneOrOther(*marks()[:2], p=0.3),
    "SomeOf": lambda: A.SomeOf(marks(), n=2, p=0.8),
    "SomeOf again": lambda: A.SomeOf(marks(), n=3, replace=True),
    "RandomOrder": lambda: A.RandomOrder(marks(), n=2),
    "forced": lambda: A.OneOf([A.SomeOf(marks(), p=0.4), A.Compose(marks(), p=0.2), A.NoOp()], p=1),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_choose_as_the_library_does(name):
    original, pixel, count = CONTAINERS[name](), np.zeros((1, 1), np.float32), 1200
    original.set_random_state(np.random.default_rng(0), random.Random(0))
    theirs = Counter(round(original(image=pixel)["image"].item()) for _ in range(count))
    ours = Counter(load([gpuaug.Image(pixel)] * count, original).round().ravel().tolist())
    for outcome in theirs | ours:  # Four deviations of the difference of two counts.
        assert abs(ours[outcome] - theirs[outcome]) <= 4 * (ours[outcome] + theirs[outcome]) ** 0.5


@pytest.mark.parametrize(
    "step",
    [
        A.RandomResizedCrop((8, 8), p=0.7),
        A.Affine((0.7, 1.3), (-0.1, 0.1), rotate=(-30, 30), shear=(-9, 9)),
        A.Perspective(),
        A.D4(),
    ],
    ids=lambda step: type(step).__name__,
)
def test_rows_draw_as_the_librarys_calls_do(step):
    original = A.Compose([step], keypoint_params=A.KeypointParams("xy", remove_invisible=False))
    original.set_random_state(np.random.default_rng(0), random.Random(0))
    image, point = IMAGE[:20, :20], [(5.0, 8.0)]
    theirs = np.array([original(image=image, keypoints=point)["keypoints"][0] for _ in range(300)])
    samples = [(gpuaug.Image(image), gpuaug.Keypoints(point))] * 300
    ours = np.array([points[0] for _, points in load(samples, original, collate_fn=list)])
    for axis in (0, 1):
        assert_same_distribution(
            ours[:, axis].round(3), theirs[:, axis].astype(np.float32).round(3)
        )


def test_a_pipelines_seed_takes_the_place_of_the_loaders():
    def batch(seed, loaders):
        original = A.Compose([A.RandomCrop(8, 8)], seed=seed)
        called = load(Calling(translate(original), 4, image=IMAGE), seed=loaders)["image"]
        return torch.cat([load([gpuaug.Image(IMAGE)] * 4, original, seed=loaders), called])

    def calls(seed):
        aug = translate(A.Compose([A.RandomCrop(8, 8)], seed=seed))
        return [np.asarray(aug(image=IMAGE)["image"]).tobytes() for _ in range(4)]

    assert torch.equal(batch(1, 0), batch(1, 5))
    assert len(batch(1, 0).unique(dim=0)) == 8
    assert not torch.equal(batch(1, 0), batch(2, 0))
    assert not torch.equal(batch(None, 0), batch(None, 5))
    assert calls(1) == calls(1) != calls(2)
    assert len(set(calls(1))) == 4


class Shifted(A.HorizontalFlip):
    """A user's subclass, with draws of its own."""

    def get_params(self):
        return {"gain": self.py_random.randint(0, 9) + int(self.random_generator.integers(9))}

    def apply(self, img, gain, **params):
        return img[:, ::-1] // 2 + gain

    def apply_to_mask(self, mask, **params):
        return mask[:, ::-1]


def channels_first(pixels, **_):
    return pixels.transpose(2, 0, 1).astype(np.float32)


def test_a_subclass_runs_in_its_place_with_all_targets_and_the_rows_seed():
    original = A.Compose(
        [CROP, Shifted(p=1), A.Pad(2)],
        A.BboxParams("pascal_voc", ["labels"]),
        A.KeypointParams("xy"),
        additional_targets={"later": "image"},
    )
    sample = {"image": IMAGE, "later": IMAGE, "mask": MASK, "bboxes": BOXES, "labels": [1, 2, 3]}
    sample["keypoints"] = [(5, 9)]
    with pytest.warns(gpuaug.GpuaugWarning, match="Shifted has no translation") as caught:
        aug = translate(original)
    assert len(caught) == 1
    expected, state = original(**sample), original.transforms[1].py_random.getstate()
    leaves = sample | {"bboxes": gpuaug.Boxes(BOXES), "keypoints": gpuaug.Keypoints([(5, 9)])}
    for samples in ([sample] * 6, [leaves] * 6):
        batch = load(samples, aug)
        assert torch.equal(batch["image"], batch["later"])
        assert len(batch["image"].unique(dim=0)) > 2
        assert torch.equal(batch["image"], load(samples, aug, num_workers=1)["image"])
        assert np.ptp((as_levels(batch["image"][3]).round() - expected["image"])[2:-2, 2:-2]) == 0
        for key in ("mask", "bboxes", "labels", "keypoints"):
            assert_near(batch[key][3], expected[key], 1e-4)
    assert original.transforms[1].py_random.getstate() == state
    with pytest.raises(ValueError, match="Shifted has no translation"):
        translate(original, strict=True)


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
@pytest.mark.parametrize(
    "step",
    [
        A.Morphological((3, 3), p=1),
        A.Downscale((0.5, 0.5), p=1),
        A.Normalize(normalization="min_max"),
        A.Resize(30, 50, mask_interpolation=cv2.INTER_LINEAR),
        A.SelectiveChannelTransform([A.InvertImg(p=1)], channels=(1,)),
        A.ReplayCompose([A.HorizontalFlip(p=1)]),
    ],
    ids=lambda step: type(step).__name__,
)
@pytest.mark.filterwarnings("ignore:Got processor for bboxes")
def test_other_steps_run_as_they_are(step):
    original = A.Compose([CROP, step], A.BboxParams("pascal_voc"))
    sample = {"image": IMAGE, "mask": MASK, "bboxes": BOXES}
    found, expected = translate(original)(**sample), original(**sample)
    for key in sample:
        assert_near(found[key], expected[key], 1e-4)


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
def test_a_lambda_may_put_the_channels_first():
    original = A.Compose([CROP, A.Lambda(image=channels_first, mask=channels_first)])
    for mask in (MASK[..., None], np.dstack([MASK, MASK // 2])):
        found, expected = (p(image=IMAGE, mask=mask) for p in (translate(original), original))
        for key, batch in load([found]).items():
            assert_near(found[key], expected[key], 0)
            assert_near(batch[0], expected[key], 0)
            assert batch.dtype == torch.float32


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
def test_a_record_of_the_draws_comes_back():
    steps = [A.RandomCrop(9, 9)]
    found = translate(A.ReplayCompose(steps))(image=IMAGE)
    assert_near(found["image"], A.ReplayCompose.replay(found["replay"], image=IMAGE)["image"], 0)
    found = translate(A.Compose([A.RandomCrop(9, 9)], save_applied_params=True))(image=IMAGE)
    ((_, params),) = found["applied_transforms"]
    left, top, right, bottom = params["crop_coords"]
    assert_near(found["image"], IMAGE[top:bottom, left:right], 0)


def test_mistakes_are_named(files):
    aug = translate(A.Compose([CROP], A.BboxParams("pascal_voc", ["labels"])))
    for sample, words in (
        ({"mask": MASK}, "no image="),
        ({"image": IMAGE, "volume": IMAGE[None]}, "volume="),
        ({"image": files[0], "bboxes": [[0, 0, 99, 9]], "labels": [1]}, "image.png.*x_max"),
        ({"image": IMAGE, "bboxes": BOXES, "labels": [1]}, "lengths of bboxes and labels"),
    ):
        with pytest.raises(ValueError, match=words):
            aug(**sample)
    unmarked = {"image": PIL.Image.fromarray(IMAGE), "annotation": PIL.Image.fromarray(MASK)}
    with pytest.raises(gpuaug.SampleError, match=r"'annotation'.*additional_targets"):
        load([unmarked], CROP)


def test_the_loader_gives_steps_their_other_keys_and_moves_nested_leaves_once():
    original = A.Compose([A.RandomCropNearBBox((0, 0)), A.HorizontalFlip(p=1)])
    sample = {"image": IMAGE, "cropping_bbox": (5, 10, 45, 30), "more": {"ids": gpuaug.Mask(MASK)}}
    sample["image"] = gpuaug.Image(IMAGE[..., ::-1])[..., ::-1]  # With a step of its own.
    batch = load([sample] * 2, original)
    assert_near(as_levels(batch["image"][1]), IMAGE[10:30, 44:4:-1], 1e-3)
    assert_near(batch["more"]["ids"][1], MASK[10:30, 44:4:-1], 0)


def _dot(y, x):
    return np.pad(np.ones((1, 1), np.uint8), ((y, 59 - y), (x, 79 - x)))


def _minus_one(mask, **_):
    return mask - 1


def _on_tensors(tensor, **_):
    return tensor.flip(0)


NEAR = A.CropNonEmptyMaskIfExists
PLANES = np.dstack([MASK, _dot(40, 70)]).astype(np.float32)
ODD_CASES = {
    "planes": (lambda: [NEAR(1, 1, ignore_channels=[0])], {"mask": PLANES}),
    "extra mask first": (lambda: [NEAR(1, 1)], {"extra": MASK, "mask": _dot(9, 70)}),
    "listed masks": (lambda: [NEAR(1, 1)], {"masks": [MASK * 0, _dot(50, 3)]}),
    "fill by channel": (lambda: [A.Pad(2, fill_mask=(0, 1))], {"mask": PLANES}),
    "wide ids": (lambda: [A.Lambda(mask=_minus_one)], {"mask": _dot(1, 1).astype(np.int64)}),
    "grey": (lambda: [], {"image": IMAGE[..., 0].copy()}),
}


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
@pytest.mark.parametrize("name", ODD_CASES)
def test_steps_see_targets_as_the_library_shows_them(name):
    steps, sample = ODD_CASES[name][0](), {"image": IMAGE} | ODD_CASES[name][1]
    original = A.Compose(
        [*steps, A.Normalize(), ToTensorV2(True)], additional_targets={"extra": "mask"}
    )
    expected = original(**sample)
    for batch in load([translate(original)(**sample)]), load([sample], original):
        for key in sample.keys() - {"masks"}:
            assert_near(batch[key][0], expected[key], 1e-4)


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
def test_a_step_after_the_last_conversion_gets_tensors():
    original = A.Compose([CROP, A.Normalize(), ToTensorV2(), A.Lambda(image=_on_tensors)])
    assert_near(load([{"image": IMAGE}], original)["image"][0], original(image=IMAGE)["image"], 0)


def test_misuse_of_a_translation_is_named():
    inner = A.Compose([A.HorizontalFlip()], additional_targets={"depth": "mask"})
    aug = translate(A.Compose([inner]))
    with pytest.raises(ValueError, match=r"'depth'.*outermost Compose"):
        aug(image=IMAGE, depth=MASK)
    with pytest.raises(ValueError, match="as in image="):
        aug(IMAGE)
    with pytest.raises(AttributeError, match=r"gpuaug\.translate last"):
        A.Compose([aug])
    with pytest.warns(gpuaug.GpuaugWarning, match="Shifted"):
        mixed = T.Compose([A.Compose([Shifted()])])
    with pytest.raises(ValueError, match="Shifted has no translation"):
        translate(mixed, strict=True)


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
def test_explain_names_the_steps_of_a_pipeline_with_boxes():
    steps = [CROP, Shifted(p=1), A.CoarseDropout(fill_mask=9, p=1)]
    original = A.Compose(steps, A.BboxParams("pascal_voc"))
    sample = {"image": IMAGE, "mask": MASK, "bboxes": BOXES}
    called = gpuaug.DataLoader(Calling(translate(original), 1, **sample)).explain()
    given = gpuaug.DataLoader([sample], transform=original).explain()
    assert "on sample['image']: Crop, CoarseDropout\n" in called
    assert "Recorded in __getitem__" not in given
    for text in called, given:
        assert "would relieve: Shifted\n" in text
        assert re.findall("steps: (.*)", text) == ["Erase", "EraseMaps"]


def test_boxes_that_a_pipeline_cannot_find_get_a_warning():
    original = A.Compose([CROP], A.BboxParams("pascal_voc"))
    sample = gpuaug.Image(IMAGE), {"boxes": torch.tensor(BOXES)}
    with pytest.warns(gpuaug.GpuaugWarning, match="parameters for bboxes.*gpuaug.Boxes"):
        load([sample], original)


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
def test_a_costly_pipeline_takes_boxes_as_a_leaf_beside_plain_points():
    original = A.Compose([CROP, Shifted(p=1)], A.BboxParams("pascal_voc"), A.KeypointParams("xy"))
    sample = {"image": IMAGE, "bboxes": BOXES, "keypoints": [(5, 9)]}
    batch = load([sample | {"bboxes": gpuaug.Boxes(BOXES)}], original)
    assert_near(batch["bboxes"][0], original(**sample)["bboxes"], 1e-4)


def test_the_manual_lists_exactly_the_native_steps():
    page = (Path(__file__).parents[2] / "docs" / "migrate-albumentations.md").read_text()
    section = page.partition("## Native steps")[2].partition("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", rows)) == set(table.STEPS) <= set(dir(A))
