"""Rotated boxes against torchvision, and visibility against counted pixels."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from tests.loading import load

SIZE = 80, 100
IMAGE = gpuaug.Image(np.zeros(SIZE, np.uint8))
FORMATS = "cxcywhr", "xywhr", "xyxyxyxy"
STEPS = [
    ("RandomHorizontalFlip", (1,)),
    ("RandomVerticalFlip", (1,)),
    ("Resize", ((40, 50),)),
    ("Resize", ((50, 130),)),
    ("CenterCrop", ((40, 56),)),
    ("Pad", ([1, 2, 3, 4],)),
    ("RandomRotation", ((25, 25),)),
    ("RandomRotation", ((-140, -140),)),
    ("RandomAffine", ((10, 10), None, (1.5, 1.5), (15, 15))),
]


def scattered(format, count=60):
    """Boxes at all angles, inside the canvas."""
    least, most = (25, 25, 3, 3, -180), (75, 55, 35, 35, 180)
    rows = np.random.default_rng(0).uniform(least, most, (count, 5))
    boxes = tv_tensors.BoundingBoxes(rows, format="cxcywhr", canvas_size=SIZE)
    # torchvision's clipping wipes out a box that is within a fraction of a degree of upright.
    boxes[:, 4] += 6 * ((boxes[:, 4] + 3) % 90 < 6)
    return v2.ConvertBoundingBoxFormat(format.upper())(boxes)


def corners(boxes, format):
    plain = boxes.as_subclass(torch.Tensor).double()
    return v2.functional.convert_bounding_box_format(plain, format, "xyxyxyxy").view(-1, 4, 2)


def assert_same_boxes(found, expected, format):
    """Corner for corner, but that torchvision's clipping gives a few boxes half a turn."""
    found, expected = corners(found, format), corners(expected, format)
    is_turned = (found - expected).abs().amax((1, 2)) > 0.01
    assert is_turned.float().mean() < 0.1
    expected[is_turned] = expected[is_turned].roll(2, 1)
    assert_close(found, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("steps", [*([step] for step in STEPS), STEPS[:4], STEPS[3:6], STEPS[5:8]])
def test_rotated_boxes_match_torchvision(steps, format):
    boxes = scattered(format)
    theirs = v2.Compose([getattr(v2, name)(*arguments) for name, arguments in steps])
    expected = theirs(boxes)
    for leaf in (boxes, gpuaug.Boxes(boxes, format=format)):
        _, target = load([(IMAGE, {"boxes": leaf, "labels": range_of(boxes)})], theirs)
        kept = target["labels"][0]
        assert_same_boxes(target["boxes"][0], expected[kept], format)
        lost = corners(expected, format)[~np.isin(range_of(boxes), kept)]
        sides = (lost[:, 1:3] - lost[:, :2]).norm(dim=-1)
        assert len(kept) > 40
        assert (sides.prod(1) < 1e-3).all()


def range_of(boxes):
    return np.arange(len(boxes))


@pytest.mark.parametrize("old", FORMATS)
@pytest.mark.parametrize("new", FORMATS)
def test_formats_are_converted_as_torchvision_does(old, new):
    convert = v2.ConvertBoundingBoxFormat(new.upper())
    _, (found,) = load([(IMAGE, scattered(old))], convert)
    assert_close(found, convert(scattered(old)).data.float(), atol=1e-3, rtol=0)


def test_sanitizing_drops_thin_boxes_and_those_with_a_corner_outside():
    rows = [[50.0, 40, 20, 10, 30], [50, 40, 2, 10, 30], [5, 5, 30, 10, 45], [50, 40, 20, 8, 0]]
    boxes = tv_tensors.BoundingBoxes(rows, format="cxcywhr", canvas_size=SIZE)
    target, clean = {"boxes": boxes, "labels": torch.arange(4)}, v2.SanitizeBoundingBoxes(3)
    _, found = load([(IMAGE, target)], clean)
    assert found["labels"][0].tolist() == clean(target)["labels"].tolist() == [0, 3]


class Shift(v2.Transform):
    def transform(self, value, params):
        return v2.functional.crop(value, 20, 45, 50, 50)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore:Shift has no translation")
def test_an_untranslated_step_moves_them(format):
    boxes = scattered(format)
    target = {"boxes": boxes, "labels": range_of(boxes)}
    _, found = load([(IMAGE, target)], T.Compose([T.RandomVerticalFlip(1), Shift()]))
    expected = Shift()(v2.functional.vertical_flip(boxes))
    kept = found["labels"][0]
    assert 30 < len(kept) < len(boxes)
    assert_same_boxes(found["boxes"][0], expected[kept], format)


def test_relative_corners_stay_fractions_in_their_own_order():
    anticlockwise = np.array([[0.2, 0.25, 0.2, 0.5, 0.7, 0.5, 0.7, 0.25]])
    boxes = gpuaug.Boxes(anticlockwise, format="xyxyxyxy", relative=True)
    _, (found,) = load([(IMAGE, boxes)], T.Compose([T.Resize((40, 200)), T.CenterCrop((40, 100))]))
    assert_close(found, torch.tensor([[0, 0.25, 0, 0.5, 0.9, 0.5, 0.9, 0.25]]))


def painted(quads):
    y, x = np.mgrid[: SIZE[0], : SIZE[1]] + 0.5
    starts, ways = quads[..., None, None], (np.roll(quads, -1, 1) - quads)[..., None, None]
    return (ways[:, :, 0] * (y - starts[:, :, 1]) > ways[:, :, 1] * (x - starts[:, :, 0])).all(1)


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize("format", ["cxcywh", "cxcywhr"])
@pytest.mark.parametrize("least", [0.3, 0.7])
def test_visibility_is_the_share_of_pixels_left_after_all_steps(format, least, clip):
    rows = scattered("cxcywhr", 150).numpy()
    rows[:, 4] *= format == "cxcywhr"
    rows = rows[rows[:, 2:4].min(1) > 12]
    masks = painted(corners(torch.from_numpy(rows), "cxcywhr").numpy())
    steps = T.Compose([T.CenterCrop((26, 36)), T.RandomRotation((30, 30)), T.Pad(20)])
    boxes = gpuaug.Boxes(
        rows[:, : len(format) - 2], format=format, clip=clip, fields="labels", min_visibility=least
    )
    sample = gpuaug.Masks(masks), {"boxes": boxes, "labels": range_of(rows)}
    (moved,), target = load([sample], steps)
    shares = moved.sum((1, 2)).numpy() / masks.sum((1, 2))
    is_kept, is_clear = np.isin(range_of(rows), target["labels"][0]), abs(shares - least) > 0.04
    assert 5 < is_kept.sum() < len(rows) - 5
    assert (is_kept == (shares >= least))[is_clear].all()


def test_the_area_of_a_rotated_box_follows_what_is_left():
    diamond = gpuaug.Boxes([[25, 40, 10, 10, 45]], format="cxcywhr")
    _, target = load([(IMAGE, {"boxes": diamond, "area": [100]})], T.RandomZoom(2))
    assert target["area"][0].tolist() == pytest.approx([200])


def test_upright_boxes_and_lines_keep_their_angles():
    rows = [[30, 20, 0, 10, 30], [30, 20, 8, 0, -70], [98, 40, 6, 10, 90], [2, 40, 10, 6, 0]]
    _, (found,) = load([(IMAGE, gpuaug.Boxes(rows, format="cxcywhr"))], T.Resize((160, 200)))
    expected = [
        [60, 40, 0, 20, 30],
        [60, 40, 16, 0, -70],
        [193, 80, 12, 14, 90],
        [7, 80, 14, 12, 0],
    ]
    assert_close(found, torch.tensor(expected).float())


def test_samples_with_no_rotated_box_batch_with_the_others():
    samples = [(IMAGE, gpuaug.Boxes(rows, format="xywhr")) for rows in ([], [[5, 9, 4, 2, 10]])]
    for some in (samples, samples[:1]):
        _, boxes = load(some, T.RandomRotation(5))
        assert [each.shape for each in boxes] == [(0, 5), (1, 5)][: len(some)]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1, 2, 3, 4]], {"format": "xywhr"}, r"\(N, 5\)"),
        ([[1, 2, 3, 4, 5]], {}, "format="),
        ([[1, 2, -3, 4, 5]], {"format": "cxcywhr"}, "inverted"),
        ([[1, 2, 3, 4, np.inf]], {"format": "cxcywhr"}, "not finite"),
        ([[0.5, 0.5, 0.1, 0.1, 5]], {"format": "cxcywhr", "relative": True}, "in pixels"),
        ([[1, 2, 3, 4]], {"min_visibility": 30}, "from 0 to 1"),
        ([1, 2, 3, 4], {"min_visibility": 0.3}, "no box can be dropped"),
    ],
)
def test_what_cannot_be_meant_is_refused(rows, options, message):
    with pytest.raises(ValueError, match=message):
        gpuaug.Boxes(rows, **options)


def test_rotated_boxes_do_not_become_upright_ones():
    with pytest.raises(gpuaug.SampleError, match="cannot become xyxy"):
        load([(IMAGE, scattered("xywhr"))], v2.ConvertBoundingBoxFormat("XYXY"))
