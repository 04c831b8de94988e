"""Boxes and points against the pixels that they describe, and against torchvision."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from tests.loading import load

SIDES = st.tuples(st.integers(150, 230), st.integers(150, 230))
STEPS = st.one_of(
    st.builds(T.Resize, SIDES),
    st.builds(T.RandomResizedCrop, SIDES, st.just((0.5, 1.0))),
    st.builds(T.RandomCrop, SIDES, pad_if_needed=st.just(True)),
    st.builds(T.RandomRotation, st.just(180), expand=st.booleans()),
    st.builds(T.RandomAffine, st.just(20), st.just((0.3, 0.3)), st.just((0.8, 1.3)), st.just(10)),
    st.builds(T.Letterbox, SIDES),
    st.sampled_from(
        [
            T.RandomZoom((0.7, 1.5)),
            T.RandomPerspective(0.3, 1),
            T.ElasticTransform(60, 12),
            T.RandomZoomOut(side_range=(1, 1.5)),
            T.RandomHorizontalFlip(1),
            T.RandomVerticalFlip(1),
        ]
    ),
)


def bounds(inside):
    rows, columns = np.nonzero(inside)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@settings(max_examples=120)
@given(st.lists(STEPS, min_size=1, max_size=4), st.integers(0, 1000))
def test_rectangle_mask_box_and_corners_land_together(steps, seed):
    drawn = np.zeros((180, 200), np.uint8)
    drawn[50:120, 70:150] = 255
    corners = [[70, 50, 1], [150, 50, 1], [150, 120, 1], [70, 120, 1]]
    sample = {
        "image": gpuaug.Image(drawn),
        "masks": gpuaug.Masks([drawn > 0]),
        "boxes": gpuaug.Boxes([[70, 50, 150, 120]]),
        "points": gpuaug.Keypoints(corners),
    }
    batch = load([sample], T.Compose(steps), seed=seed)
    image, (masks,), (boxes,), (points,) = (batch[key] for key in sample)
    bright = image[0, 0].numpy() > 0.5
    assert len(masks) == len(boxes)
    if bright.sum() < 400:  # A sliver's tip is thinner than a pixel, so pixels do not bound it.
        assert masks.sum() < 500
        return
    assert (bright != masks[0].numpy()).sum() < 0.08 * bright.sum()
    # A pixel's centre stops up to 3 pixels short of a corner that shear and clipping sharpened.
    np.testing.assert_allclose(bounds(masks[0].numpy()), boxes[0], atol=4)
    rows, columns = np.nonzero(bright)
    for x, y, _ in points[points[:, 2] > 0].tolist():
        assert np.hypot(columns + 0.5 - x, rows + 0.5 - y).min() < 4


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Resize", ((40, 90),)),
        ("CenterCrop", (50,)),
        ("Pad", ([1, 2, 3, 4],)),
        ("RandomRotation", ((25, 25),)),
        ("RandomAffine", ((10, 10), None, (1.2, 1.2), (5, 5))),
    ],
)
@pytest.mark.parametrize("format", ["xyxy", "xywh", "cxcywh"])
def test_boxes_match_torchvision(name, arguments, format):
    corners = tv_tensors.BoundingBoxes(
        [[20.0, 25, 50, 45], [40, 30, 70, 60]], format="xyxy", canvas_size=(80, 100)
    )
    boxes = v2.ConvertBoundingBoxFormat(format.upper())(corners)
    expected = getattr(v2, name)(*arguments)(boxes).as_subclass(torch.Tensor)
    image = gpuaug.Image(np.zeros((80, 100), np.uint8))
    sample = image, gpuaug.Boxes(boxes, format=format), boxes
    _, (marked,), (unmarked,) = load([sample], getattr(T, name)(*arguments))
    assert_close(marked, expected, atol=1e-3, rtol=0)
    assert_close(unmarked, expected, atol=1e-3, rtol=0)


def test_a_box_stays_tight_through_two_rotations():
    sample = gpuaug.Image(np.zeros((100, 100), np.uint8)), gpuaug.Boxes([40, 30, 60, 70])
    _, boxes = load([sample], T.Compose([T.RandomRotation((30, 30)), T.RandomRotation((-30, -30))]))
    assert_close(boxes[0], torch.tensor([40.0, 30, 60, 70]))
