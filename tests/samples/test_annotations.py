import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision import datasets, tv_tensors
from torchvision.models import detection

import gpuaug
from gpuaug import transforms as T
from tests.loading import load, noise

CANVAS = gpuaug.Image(np.zeros((100, 100, 3), np.uint8))
LOWER_RIGHT = T.Pad([-50, -50, 0, 0])
TWO_BOXES = [[5, 5, 15, 15], [40, 60, 70, 90]]


@pytest.mark.parametrize(
    ("height", "transform", "expected"),
    [
        (80, T.RandomHorizontalFlip(1), [70, 20, 90, 50]),
        (80, T.RandomVerticalFlip(1), [10, 30, 30, 60]),
        (100, T.RandomRotation((90, 90)), [20, 70, 50, 90]),
    ],
)
def test_known_boxes(backend, height, transform, expected):
    sample = gpuaug.Image(np.zeros((height, 100), np.uint8)), gpuaug.Boxes([[10, 20, 30, 50]])
    assert load([sample], transform, backend)[1][0].tolist() == [expected]


def test_fields_go_with_their_box(backend):
    masks = noise(100, 100, 2) % 2
    target = {
        "boxes": gpuaug.Boxes(TWO_BOXES),
        "labels": [1, 2],
        "area": np.array([100, 900]),
        "iscrowd": torch.tensor([0, 1]),
        "masks": gpuaug.Masks(masks),
        "keypoints": gpuaug.Keypoints([[[9, 9, 2]], [[60, 70, 2]]]),
        "image_id": 7,
    }
    _, batch = load([(CANVAS, target)], LOWER_RIGHT, backend)
    assert torch.equal(batch.pop("masks")[0], masks[1:, 50:, 50:])
    assert {key: value[0].tolist() for key, value in batch.items()} == {
        "boxes": [[0, 10, 20, 40]],
        "labels": [2],
        "area": [600],
        "iscrowd": [1],
        "keypoints": [[[10, 20, 2]]],
        "image_id": 7,
    }


def test_area_follows_the_scale():
    sample = CANVAS, {"boxes": gpuaug.Boxes(TWO_BOXES), "area": [60.0, 500.0]}
    assert_close(load([sample], T.Resize((50, 200)))[1]["area"][0], torch.tensor([60.0, 500.0]))
    assert_close(load([sample], T.Resize(50))[1]["area"][0], torch.tensor([15.0, 125.0]))


def test_fields_by_position_and_of_text():
    sample = CANVAS, gpuaug.Boxes(TWO_BOXES, fields=(2, 3)), [1, 2], ["a", "b"]
    _, _, labels, words = load([sample], LOWER_RIGHT)
    assert (labels[0].tolist(), words) == ([2], [["b"]])


def test_an_unnamed_sibling_is_an_error_only_when_a_box_goes():
    sample = {"image": CANVAS, "boxes": gpuaug.Boxes(TWO_BOXES), "scores": np.array([0.1, 0.2])}
    assert load([sample], T.Resize(9))["scores"].shape == (1, 2)
    with pytest.raises(gpuaug.SampleError, match=r"scores.*fields="):
        load([sample], LOWER_RIGHT)


def test_any_number_of_boxes(backend):
    samples = [
        (
            CANVAS,
            {
                "boxes": gpuaug.Boxes(TWO_BOXES[:n]),
                "labels": [1, 2][:n],
                "masks": gpuaug.Masks([np.ones((100, 100))] * n),
            },
        )
        for n in range(3)
    ]
    _, batch = load(
        samples,
        T.Compose([T.RandomRotation(5), T.RandomIoUCrop(sampler_options=[1.0]), T.Resize(50)]),
        backend,
    )
    assert [boxes.shape for boxes in batch["boxes"]] == [(0, 4), (1, 4), (2, 4)]
    assert [masks.shape for masks in batch["masks"]] == [(n, 50, 50) for n in range(3)]
    assert {labels.dtype for labels in batch["labels"]} == {torch.int64}


def test_stacked_boxes_are_clipped_and_never_dropped():
    sample = CANVAS, gpuaug.Boxes(TWO_BOXES, stack=True), gpuaug.Boxes(TWO_BOXES[0])
    _, stacked, lone = load([sample], LOWER_RIGHT)
    assert stacked.tolist() == [[[0, 0, 0, 0], [0, 10, 20, 40]]]
    assert lone.tolist() == [[0, 0, 0, 0]]


def test_relative_boxes_stay_relative():
    sample = CANVAS, gpuaug.Boxes([[0.75, 0.7, 0.1, 0.2]], format="cxcywh", relative=True)
    assert_close(load([sample], LOWER_RIGHT)[1][0], torch.tensor([[0.5, 0.4, 0.2, 0.4]]))


def test_sanitize_drops_small_boxes_at_its_own_step():
    sample = CANVAS, {"boxes": gpuaug.Boxes(TWO_BOXES), "labels": [1, 2]}
    steps = [T.Resize(20), T.SanitizeBoundingBoxes(min_size=3)]
    assert load([sample], T.Compose(steps))[1]["labels"][0].tolist() == [2]
    assert load([sample], T.Compose(steps[::-1]))[1]["labels"][0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([T.RandomHorizontalFlip(1)], [[30, 30], [80, 30]]),
        ([T.RandomVerticalFlip(1)], [[70, 70], [20, 70]]),
        ([T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)], [[80, 70], [30, 70]]),
    ],
)
def test_pairs_swap_in_a_mirror_image(backend, steps, expected):
    sample = CANVAS, gpuaug.Keypoints([[20, 30], [70, 30]], flip_pairs=[(0, 1)], stack=True)
    assert load([sample], T.Compose(steps), backend)[1].tolist() == [expected]


def test_a_point_cropped_away_keeps_its_slot_and_stays_hidden(backend):
    sample = CANVAS, gpuaug.Keypoints([[10, 10, 1], [60, 60, 2]])
    (points,) = load([sample], T.Compose([LOWER_RIGHT, T.Pad(50)]), backend)[1]
    assert points.tolist() == [[10, 10, 0], [60, 60, 2]]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: gpuaug.Boxes([[9, 0, 3, 5]]), "inverted"),
        (lambda: gpuaug.Boxes([[0, 0, -3, 5]], format="xywh"), "inverted"),
        (lambda: gpuaug.Boxes([[0, 0, np.nan, 5]]), "not finite"),
        (lambda: gpuaug.Boxes([[0, 0, 30, 50]], relative=True), "relative"),
        (lambda: gpuaug.Boxes([[0, 0, 3, 5, 1]]), r"\(N, 4\)"),
        (lambda: gpuaug.Boxes([[0, 0, 3, 5], [1]]), "equal length"),
        (lambda: gpuaug.Keypoints([1, 2, 3, 4]), "K, 2 or 3"),
        (lambda: gpuaug.Keypoints([[1, 2]], flip_pairs=[(0, 1)]), "flip_pairs"),
        (lambda: gpuaug.Masks(np.zeros((4, 4))), "N, H, W"),
        (lambda: {"boxes": gpuaug.Boxes(TWO_BOXES), "labels": [1]}, "1 row.*2 box"),
    ],
)
def test_bad_annotations_name_the_sample(make, problem):
    class Annotated(list):
        def __getitem__(self, index):
            return CANVAS, make()

    with pytest.raises(gpuaug.SampleError, match=rf"\[0\].*{problem}"):
        load(Annotated([None]))


def test_tv_tensors_need_no_marking(backend):
    pixels = noise(100, 100)
    target = {
        "boxes": tv_tensors.BoundingBoxes(TWO_BOXES, format="xyxy", canvas_size=(100, 100)),
        "labels": torch.tensor([1, 2]),
        "masks": tv_tensors.Mask(pixels[:2] % 2),
    }
    sample = tv_tensors.Image(pixels), tv_tensors.Mask(pixels[0]), target
    images, masks, batch = load([sample], LOWER_RIGHT, backend, dtype=torch.uint8)
    assert torch.equal(images[0], pixels[:, 50:, 50:])
    assert torch.equal(masks[0], pixels[0, 50:, 50:].long())
    assert (batch["labels"][0].tolist(), batch["masks"][0].shape) == ([2], (1, 50, 50))


@pytest.mark.parametrize("model", [detection.FasterRCNN, detection.MaskRCNN])
def test_torchvision_detectors_take_a_training_step(model):
    torch.manual_seed(0)
    masks = torch.zeros(2, 100, 100, dtype=torch.bool)
    masks[0, 5:15, 5:15] = masks[1, 60:90, 40:70] = True
    target = {"boxes": gpuaug.Boxes(TWO_BOXES), "labels": [1, 2], "masks": gpuaug.Masks(masks)}
    transform = T.Compose(
        [T.RandomZoomOut(), T.RandomIoUCrop(), T.Resize((64, 64)), T.SanitizeBoundingBoxes()]
    )
    images, batch = load([(gpuaug.Image(noise(100, 100)), target)] * 2, transform)
    targets = [
        dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)
    ]
    backbone = torch.nn.Conv2d(3, 8, 8, stride=8)
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((8, 16, 32),), ((0.5, 1.0, 2.0),))
    detector = model(
        backbone,
        3,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=anchors,
        box_batch_size_per_image=16,
    )
    loss = sum(detector(list(images), targets).values())
    loss.backward()
    assert loss.isfinite()
    assert backbone.weight.grad.abs().sum() > 0


def test_views_in_getitem_refuse_boxes_and_as_transform_keep_their_labels():
    sample = CANVAS, {"boxes": gpuaug.Boxes(TWO_BOXES), "labels": [1, 2]}
    views = T.Views(LOWER_RIGHT, T.Resize(50))
    with pytest.raises(ValueError, match="transform="):
        views(*sample)
    assert [view[0].tolist() for view in load([sample], views)[1]["labels"]] == [[2], [1, 2]]


def test_empty_fields_take_the_type_of_the_others():
    def sample(count):
        boxes = gpuaug.Boxes(TWO_BOXES[:count], fields=(2, 3))
        return CANVAS, boxes, [0.5] * count, ["word"] * count

    _, _, scores, words = load([sample(0), sample(1)])
    assert (scores[0].dtype, words) == (scores[1].dtype, [[], ["word"]])


def test_torchvisions_coco_works_with_its_unannotated_image(shared_data):
    root = shared_data / "detection" / "coco"
    coco = datasets.CocoDetection(root / "val2017", root / "annotations/instances_val2017.json")
    wrapped = datasets.wrap_dataset_for_transforms_v2(coco, ["boxes", "labels", "masks"])
    _, targets = load(wrapped, T.Resize((64, 64)))
    counts = [len(annotations) for _, annotations in coco]
    assert 0 in counts
    for key in ("boxes", "labels", "masks"):
        assert list(map(len, targets[key])) == counts
