"""Boxes and points against the pixels that they describe, and against torchvision."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from gpuaug.plan.points import clipped, mapped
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


class ByMatrix(T.Geometric):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward

    def matrix(self, size, rng):
        return self.forward


def random_matrix(rng, perspective):
    """A turn, a shear, a zoom and a shift, about the middle of a canvas of 80 by 60."""
    angle, to_middle = rng.uniform(0, 2 * np.pi), np.array([[1, 0, -40], [0, 1, -30], [0, 0, 1]])
    matrix = np.eye(3)
    matrix[:2, :2] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    matrix[:2, :2] = matrix[:2, :2] @ (np.eye(2) + rng.uniform(-0.3, 0.3, (2, 2)))
    matrix[:2, 2], matrix[2, :2] = (
        rng.uniform(-12, 12, 2),
        rng.uniform(-3e-3, 3e-3, 2) * perspective,
    )
    return np.linalg.inv(to_middle) @ matrix @ to_middle


def random_boxes(rng, count):
    starts = rng.uniform(-10, (75, 55), (count, 2))
    return np.concatenate([starts, starts + rng.uniform(2, 40, (count, 2))], axis=1)


def bounds_by_linear_programming(box, matrices):
    """Of the points that came from `box` and lay on every canvas, or None if there are none."""
    backward, sides = np.eye(3), []
    canvas = np.array([[-1, 0, 0], [0, -1, 0], [1, 0, -80], [0, 1, -60]])
    for matrix in reversed(matrices):
        sides.append(canvas @ backward)
        backward = np.linalg.inv(matrix) @ backward
    own = np.column_stack([canvas[:, :2], box * (1, 1, -1, -1)])
    sides = np.concatenate([*sides, canvas @ backward, own @ backward])
    ends = [linprog(way, sides[:, :2], -sides[:, 2]).x for way in -canvas[:, :2]]
    return None if ends[0] is None else [end[at % 2] for at, end in enumerate(ends)]


@pytest.mark.parametrize("seed", range(6))
def test_many_boxes_are_cut_by_every_canvas_on_their_way(seed):
    rng = np.random.default_rng(seed)
    matrices = [random_matrix(rng, perspective=seed > 2) for _ in range(1 + seed % 3)]
    boxes = np.concatenate([[[0, 0, 80, 60], [90, 70, 95, 75]], random_boxes(rng, 25)])
    target = {"boxes": gpuaug.Boxes(boxes), "labels": np.arange(len(boxes))}
    sample = gpuaug.Image(np.zeros((60, 80), np.uint8)), target
    _, moved = load([sample], T.Compose(map(ByMatrix, matrices)))
    expected = [bounds_by_linear_programming(box, matrices) for box in boxes]
    assert moved["labels"][0].tolist() == [row for row, box in enumerate(expected) if box]
    # The batch holds float32.
    np.testing.assert_allclose(moved["boxes"][0], list(filter(None, expected)), atol=1e-4)


def test_areas_follow_the_zoom_and_the_share_that_is_left():
    boxes = [[30, 25, 40, 35], [10, 25, 30, 35], [0, 0, 5, 5], [35, 30, 45, 30]]
    target = {"boxes": gpuaug.Boxes(boxes), "area": [50, 50, 50, 50]}
    _, moved = load([(gpuaug.Image(np.zeros((60, 80), np.uint8)), target)], T.RandomZoom(2))
    assert moved["area"][0].tolist() == [200, 100, 200]


@pytest.mark.parametrize("perspective", [False, True])
def test_each_outline_may_have_its_own_matrix_and_canvas(perspective):
    rng = np.random.default_rng(0)
    outlines = random_boxes(rng, 60).T[[[0, 2, 2, 0], [1, 1, 3, 3]],]
    matrices = np.stack([random_matrix(rng, perspective)[: 2 + perspective] for _ in range(60)], -1)
    canvases, flat = rng.integers(20, 90, (2, 60)), np.zeros(60, bool)

    def moved(rows):
        turned = mapped(outlines[..., rows], matrices[..., rows])
        cut, shows = clipped(turned, canvases[:, rows], flat[rows], upright=False)
        return np.concatenate([cut.min(1), cut.max(1), shows[None]])

    together = moved(slice(None))
    assert 0 < together[-1].sum() < 60
    np.testing.assert_allclose(together, np.hstack([moved([row]) for row in range(60)]), atol=1e-9)
