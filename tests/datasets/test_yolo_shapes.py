"""YOLO's polygons, poses and rotated boxes. Images are 40 wide and 20 high."""

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

import gpuaug
from gpuaug import transforms as T
from gpuaug.datasets import Coco, Voc, Yolo
from tests.datasets import helpers
from tests.datasets.helpers import first_batch, picture, write

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

SQUARE = "0 .25 .25 .5 .25 .5 .75 .25 .75"
CORNER = "1 .75 0 1 0 1 1 .9 1 .9 .5 .75 .5"
POSE = "0 .25 .5 .25 .5 .3 .6 2 .2 .4 1 0 0 0"
SKELETON = "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]"
FLIP = T.RandomHorizontalFlip(1)


def yolo(root, *rows, settings="", **options):
    """The second image has no objects, and another size."""
    picture(root / "images/train/a.jpg")
    picture(root / "images/train/b.jpg", size=(10, 20))
    write(root / "labels/train/a.txt", "\n".join(rows))
    write(root / "data.yaml", f"train: images/train\nnames: [cat, dog]\n{settings}")
    return Yolo(root, **options)


def target_of(dataset, transform=None, **options):
    return {k: v[0] for k, v in first_batch(dataset, transform=transform, **options)[1].items()}


def both_masks():
    masks = np.zeros((2, 20, 40), np.uint8)
    masks[0, 5:15, 10:20] = masks[1, :10, 30:] = masks[1, :, 36:] = 1
    return masks


def test_every_row_gives_only_its_box_by_default(tmp_path):
    target = target_of(yolo(tmp_path, SQUARE, CORNER))
    assert target.keys() == {"boxes", "labels", "iscrowd", "image_id"}
    assert target["boxes"].tolist() == [[10, 5, 20, 15], [30, 0, 40, 20]]


def test_polygons_are_masks_that_follow_their_boxes(tmp_path, backend):
    dataset = yolo(tmp_path, SQUARE, CORNER, masks=True)
    np.testing.assert_array_equal(target_of(dataset, **backend)["masks"].cpu(), both_masks())
    cropped = target_of(dataset, T.Compose([FLIP, T.CenterCrop(20)]), **backend)
    assert cropped["labels"].tolist() == [0]
    np.testing.assert_array_equal(cropped["masks"].cpu(), both_masks()[:1, :, 29:9:-1])


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"cache": gpuaug.Cache(max_side=10)}, {}])
def test_masks_take_each_images_size(tmp_path, options):
    dataset = yolo(tmp_path, SQUARE, CORNER, masks=True, transform=T.Resize((20, 40)))
    full, empty = first_batch(dataset, 2, **options)[1]["masks"]
    np.testing.assert_array_equal(full, both_masks())
    assert empty.shape == (0, 20, 40)


def test_shapes_lie_in_the_upright_image(tmp_path):
    dataset = yolo(tmp_path, SQUARE, CORNER, masks=True)
    picture(tmp_path / "images/train/a.jpg", size=(40, 20), orientation=6)
    np.testing.assert_array_equal(target_of(dataset)["masks"], both_masks())
    with pytest.raises(ValueError, match="no image beside it"):
        np.asarray(dataset[0][1]["masks"])


def test_rows_with_no_area_or_no_polygon_keep_the_rest_in_step(tmp_path):
    with pytest.warns(gpuaug.GpuaugWarning) as said:
        dataset = yolo(tmp_path, "0 .5 .5 .5 .5 .5 .5", "0 .5 .5 .1 .1 .9", CORNER, masks=True)
    assert ["no area" in str(said[0].message), "a.txt: a row" in str(said[1].message)] == [1, 1]
    np.testing.assert_array_equal(target_of(dataset)["masks"], both_masks() * [[[0]], [[1]]])


def test_poses_swap_sides_by_flip_idx(tmp_path):
    dataset = yolo(tmp_path, POSE, "1 .5 .5 .2 .2", settings=SKELETON, keypoints=True)
    target = target_of(dataset)
    assert target["boxes"][0].tolist() == [5, 5, 15, 15]
    expected = [[[12, 12, 2], [8, 8, 1], [0, 0, 0]], [[0, 0, 0]] * 3]
    np.testing.assert_allclose(target["keypoints"], expected, atol=1e-5)
    flipped = target_of(dataset, FLIP)["keypoints"][0]
    np.testing.assert_allclose(flipped, [[32, 8, 1], [28, 12, 2], [40, 0, 0]], atol=1e-5)
    assert first_batch(dataset, 2, transform=T.Resize((8, 8)))[1]["keypoints"][1].shape == (0, 3, 3)
    assert Yolo(tmp_path / "images/train", keypoints=True).flip_pairs == [(0, 1)]


def test_points_of_two_values_are_absent_where_negative(tmp_path):
    row, settings = "0 .25 .5 .25 .5 .3 .6 -1 -1", "kpt_shape: [2, 2]"
    with pytest.warns(gpuaug.GpuaugWarning, match="no flip_idx.*flip_pairs"):
        yolo(tmp_path, row, settings=settings, keypoints=True)
    (points,) = target_of(Yolo(tmp_path, keypoints=True, flip_pairs=[]))["keypoints"]
    assert (points[0].tolist(), points[1, 2]) == (pytest.approx([12, 12, 1]), 0)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 2, 1)], ids=["clockwise", "anticlockwise"])
def test_rotated_boxes_have_torchvisions_corners(tmp_path, order):
    turned = torch.tensor([[20.0, 10, 12, 6, 30], [10, 10, 10, 10, 0]])
    corners = box_convert(turned, "cxcywhr", "xyxyxyxy")
    written = (corners[0].view(4, 2) / torch.tensor([40, 20]))[list(order)].ravel().tolist()
    dataset = yolo(tmp_path, f"1 {' '.join(map(str, written))}", "0 .25 .5 .25 .5", rotated=True)
    np.testing.assert_allclose(target_of(dataset)["boxes"], corners, atol=1e-4)
    assert first_batch(dataset, 2, transform=T.Resize((8, 8)))[1]["boxes"][1].shape == (0, 8)


@pytest.mark.parametrize(
    ("row", "settings", "option", "message"),
    [
        ("0 .5 .5 .2 .2", "", "masks", "no row has its polygon"),
        ("0 .5 .5 .2 .2", SKELETON, "keypoints", "no row has its points"),
        (POSE, SKELETON, "masks", "poses.*keypoints=True"),
        (POSE, SKELETON, "rotated", "poses.*keypoints=True"),
        (SQUARE, "", "keypoints", "put kpt_shape"),
        (CORNER, "", "rotated", r"a\.txt: line 1.*four corners"),
        (POSE + " 1", SKELETON, "keypoints", r"a\.txt: line 1.*10 value.*asks for 9"),
        (POSE.replace(".3", "12"), SKELETON, "keypoints", r"a\.txt: line 1.*far outside"),
        (POSE, "kpt_shape: 3", "keypoints", r"kpt_shape is \[3\]"),
        (POSE, "kpt_shape: [3, x]", "keypoints", "kpt_shape is 'x'"),
        (POSE, "kpt_shape: [3, 3]\nflip_idx: [1, 2, 0]", "keypoints", "flip_idx.*in pairs"),
        (POSE, "kpt_shape: [3, 3]\nflip_idx: [1, 0]", "keypoints", "flip_idx.*0 to 2"),
    ],
)
def test_what_the_files_do_not_hold_is_refused(tmp_path, row, settings, option, message):
    with pytest.raises(ValueError, match=message):
        yolo(tmp_path, row, settings=settings, **{option: True})


@pytest.mark.parametrize("kind", [Coco, Voc, Yolo])
def test_min_visibility_reaches_the_boxes(tmp_path, kind):
    root = getattr(helpers, kind.__name__.lower())(tmp_path)
    quarter = T.CenterCrop((20, 5))  # Of the one box, which is 20 wide.
    counts = [len(target_of(kind(root, min_visibility=m), quarter)["labels"]) for m in (0.2, 0.3)]
    assert counts == [1, 0]
    with pytest.raises(ValueError, match="min_visibility is 10"):
        kind(root, min_visibility=10)
