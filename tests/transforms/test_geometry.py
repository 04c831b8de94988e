"""Each geometric transform against torchvision, at fixed parameters, on every backend."""

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tvf

import gpuaug
from gpuaug import transforms as T
from gpuaug.plan.geometry import applied
from tests.loading import blocks, levels, load, noise, waves
from tests.transforms.pictures import drawn_ops

BILINEAR, BICUBIC = tvf.InterpolationMode.BILINEAR, tvf.InterpolationMode.BICUBIC
EXACT = tvf.InterpolationMode.NEAREST_EXACT
PIXELS = noise(47, 62)
LABELS = noise(47, 62, 1, seed=1)[0] % 20

WHOLE_PIXEL_MOVES = {
    "hflip": (T.RandomHorizontalFlip(1), tvf.horizontal_flip),
    "vflip": (T.RandomVerticalFlip(1), tvf.vertical_flip),
    "centre": (T.CenterCrop((20, 31)), lambda x: tvf.center_crop(x, [20, 31])),
    "centre, padded": (T.CenterCrop((52, 31)), lambda x: tvf.center_crop(x, [52, 31])),
    "half turn": (T.RandomRotation((180, 180)), lambda x: x.rot90(2, (-2, -1))),
    "quarter turn": (T.RandomRotation((90, 90), expand=True), lambda x: x.rot90(1, (-2, -1))),
    "quarter back": (T.RandomRotation((-90, -90), expand=True), lambda x: x.rot90(3, (-2, -1))),
    "pad": (T.Pad([1, 2, 3, 4]), lambda x: tvf.pad(x, [1, 2, 3, 4])),
    "pad inwards": (T.Pad([-3, 2]), lambda x: tvf.pad(x, [-3, 2])),
    "nearest resize": (T.Resize((20, 90), EXACT), lambda x: tvf.resize(x, [20, 90], EXACT)),
    **{
        mode: (T.Pad([5, 9], 0, mode), lambda x, mode=mode: tvf.pad(x, [5, 9], 0, mode))
        for mode in ("edge", "reflect", "symmetric")
    },
    "flip, pad, crop": (
        T.Compose([T.RandomHorizontalFlip(1), T.Pad(9), T.CenterCrop((60, 40))]),
        lambda x: tvf.center_crop(tvf.pad(x.flip(-1), [9]), [60, 40]),
    ),
    "crop, reflect, crop": (
        T.Compose([T.CenterCrop(20), T.Pad(7, padding_mode="reflect"), T.CenterCrop((30, 10))]),
        lambda x: tvf.center_crop(tvf.pad(tvf.center_crop(x, [20]), [7], 0, "reflect"), [30, 10]),
    ),
}


@pytest.mark.parametrize("name", WHOLE_PIXEL_MOVES)
def test_whole_pixel_moves_are_exact(backend, name):
    ours, theirs = WHOLE_PIXEL_MOVES[name]
    sample = gpuaug.Image(PIXELS), gpuaug.Mask(LABELS)
    images, masks = load([sample], ours, backend, dtype=torch.uint8)
    assert torch.equal(images[0], theirs(PIXELS))
    assert torch.equal(masks[0], theirs(LABELS[None])[0].long())


@pytest.mark.parametrize("interpolation", [BILINEAR, BICUBIC])
@pytest.mark.parametrize(
    ("size", "max_size"), [(20, None), ((13, 50), None), ((99, 70), None), (40, 45), (None, 30)]
)
def test_resize_matches_torchvision(backend, size, max_size, interpolation):
    expected = tvf.resize(PIXELS.float(), size, interpolation, max_size).clamp(0, 255)
    found = levels(PIXELS, T.Resize(size, interpolation, max_size), backend)
    assert found.shape == expected.shape
    # DALI repeats edge pixels where the others renormalise, so the rim is judged by its mean.
    assert_close(found[:, 3:-3, 3:-3], expected[:, 3:-3, 3:-3], atol=1, rtol=0)
    assert (found - expected).abs().mean() < 1


def test_resize_without_antialiasing_matches_torchvision(backend):
    expected = tvf.resize(PIXELS.float(), [13, 20], antialias=False)
    assert_close(
        levels(PIXELS, T.Resize((13, 20), antialias=False), backend), expected, atol=1, rtol=0
    )


@pytest.mark.parametrize(("size", "shape"), [((32, None), (32, 128)), ((None, 50), (12, 50))])
def test_resize_can_fix_one_side(size, shape):
    assert levels(noise(25, 100), T.Resize(size)).shape[1:] == shape


@pytest.mark.parametrize("options", [{}, {"expand": True}, {"center": [10, 30]}], ids=str)
@pytest.mark.parametrize("angle", [17, -45, 90, 200])
def test_rotation_matches_torchvision(backend, angle, options):
    sample = gpuaug.Image(PIXELS), gpuaug.Mask(LABELS, fill=255)
    images, masks = load([sample], T.RandomRotation((angle, angle), **options), backend)
    expected = tvf.rotate(PIXELS.float(), angle, BILINEAR, **options)
    # Rounding to uint8 on the way may cost one level.
    assert_close(images[0] * 255, expected, atol=1, rtol=0)
    if angle != 90:  # There every centre falls on a tie, which torchvision rounds to even.
        assert (
            masks == tvf.rotate(LABELS[None], angle, fill=255, **options)
        ).float().mean() > 0.995


@pytest.mark.parametrize(
    "fixed",
    [
        {"angle": 25, "scale": 1.0, "shear": [0, 0]},
        {"angle": -10, "scale": 1.4, "shear": [12, 0]},
        {"angle": 40, "scale": 1.3, "shear": [-8, 15]},
    ],
    ids=str,
)
def test_affine_matches_torchvision(backend, fixed):
    x, y = fixed["shear"]
    ours = T.RandomAffine([fixed["angle"]] * 2, scale=[fixed["scale"]] * 2, shear=[x, x, y, y])
    expected = tvf.affine(PIXELS.float(), translate=[0, 0], interpolation=BILINEAR, **fixed)
    assert_close(levels(PIXELS, ours, backend), expected, atol=1, rtol=0)


def test_zoom_above_one_enlarges_about_the_centre(backend):
    pixels = noise(40, 60)
    expected = tvf.center_crop(tvf.resize(pixels.float(), [80, 120]), [40, 60])
    assert_close(levels(pixels, T.RandomZoom((2, 2)), backend), expected, atol=1, rtol=0)


def test_zoom_below_one_is_antialiased_and_filled(backend):
    pixels = noise(40, 60)
    found = levels(pixels, T.RandomZoom((0.5, 0.5), fill=(1, 2, 3)), backend)
    expected = tvf.pad(tvf.resize(pixels.float(), [20, 30]), [15, 10], fill=[1, 2, 3])
    assert_close(found[:, 11:29, 16:44], expected[:, 11:29, 16:44], atol=1, rtol=0)
    assert (found - expected).abs().mean() < 0.5


def test_bicubic_rotation_matches_grid_sample(backend):
    radians = np.radians(20)
    cos, sin = np.cos(radians), np.sin(radians)
    theta = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]], dtype=torch.float32)
    pixels = noise(40, 40)
    grid = torch.nn.functional.affine_grid(theta, [1, 3, 40, 40], align_corners=False)
    expected = torch.nn.functional.grid_sample(
        pixels[None].float(), grid, "bicubic", "border", False
    )
    found = levels(pixels, T.RandomRotation((20, 20), BICUBIC, padding_mode="edge"), backend)
    assert_close(found, expected[0].clamp(0, 255), atol=1, rtol=0)


def test_perspective_matches_torchvision(backend):
    corners = [[0, 0], [61, 0], [61, 46], [0, 46]]
    sample = gpuaug.Image(PIXELS), gpuaug.Keypoints(corners), gpuaug.Mask(LABELS, fill=255)
    images, points, masks = load([sample], T.RandomPerspective(0.1, p=1), backend)
    ends = points[0].round().int().tolist()
    assert ends != corners
    expected = tvf.perspective(PIXELS.float(), corners, ends)
    assert_close(images[0] * 255, expected, atol=1, rtol=0)
    expected = tvf.perspective(LABELS[None], corners, ends, tvf.InterpolationMode.NEAREST, 255)
    assert (masks == expected).float().mean() > 0.995


def test_elastic_matches_torchvision(backend):
    leaves = T.ElasticTransform(60, 4)(gpuaug.Image(PIXELS), gpuaug.Mask(LABELS, fill=255))
    ((_, op),) = leaves[0]._track().ops
    (offsets,) = op.offsets
    displacement = torch.from_numpy(offsets * 2 / np.float32([62, 47]))[None]
    images, masks = load([leaves], None, backend)
    assert_close(images[0] * 255, tvf.elastic(PIXELS.float(), displacement), atol=1, rtol=0)
    expected = tvf.elastic(LABELS[None], displacement, tvf.InterpolationMode.NEAREST, 255)
    assert (masks == expected).float().mean() > 0.995


def test_letterbox_keeps_the_aspect_ratio(backend):
    pixels = waves(30, 60)
    sample = (
        gpuaug.Image(pixels),
        gpuaug.Mask(blocks(30, 60), fill=255),
        gpuaug.Boxes([0, 0, 60, 30]),
    )
    images, masks, boxes = load([sample], T.Letterbox(40, fill=114), backend)
    expected = tvf.pad(tvf.resize(tvf.to_image(pixels).float(), [20, 40]), [0, 10], fill=114)
    assert_close(images[0] * 255, expected.as_subclass(torch.Tensor), atol=1.5, rtol=0)
    assert (masks == 255).sum() == 20 * 40
    assert boxes.tolist() == [[0, 10, 40, 30]]


def test_a_plain_fill_is_for_images_and_a_dict_reaches_masks(backend):
    sample = gpuaug.Image(PIXELS), gpuaug.Mask(LABELS, fill=-100), gpuaug.Depth(LABELS, fill=-1)
    for fill, expected in [(9, (9, -100, -1)), ({tv_tensors.Mask: 7, "others": 3}, (3, 7, 3))]:
        image, mask, depth = load([sample], T.Pad(2, fill), backend)
        corner = image[0, 0, 0, 0] * 255, mask[0, 0, 0], depth[0, 0, 0, 0]
        assert [round(value.item()) for value in corner] == list(expected)


def test_evaluation_pipeline_matches_torchvision_on_every_photo(backend, shared_data):
    paths = sorted((shared_data / "photos").rglob("*.JPEG"))
    transform = T.Compose([T.Resize(256), T.CenterCrop(224)])
    batch = load([gpuaug.Image(path) for path in paths], transform, backend)
    oracle = v2.Compose([v2.Resize(256), v2.CenterCrop(224), v2.PILToTensor()])
    assert len(paths) > 90
    for path, image in zip(paths, batch, strict=True):
        expected = oracle(PIL.ImageOps.exif_transpose(PIL.Image.open(path)).convert("RGB"))
        assert (image * 255 - expected).abs().mean() < 1.5, path


def assert_same_distribution(ours, theirs):
    """Column by column, by the Kolmogorov-Smirnov distance. At 1,000 draws a side, samples of one
    distribution pass 0.09 about once in 2,000 times."""
    for a, b in zip(np.transpose(ours).round(4), np.transpose(theirs).round(4), strict=True):
        points = np.concatenate([a, b])
        a, b = (np.searchsorted(np.sort(x), points, "right") / len(x) for x in (a, b))
        assert np.abs(a - b).max() < 0.09


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomResizedCrop", (16,)),
        ("RandomResizedCrop", (16, (0.9, 1.0), (3, 4))),
        ("RandomCrop", ((20, 30),)),
        ("RandomCrop", ((50, 70), 2, True)),
        ("RandomResize", (10, 30)),
        ("RandomShortestSize", ([20, 30, 50], 60)),
        ("ScaleJitter", ((30, 80),)),
        ("RandomZoomOut", ()),
        ("RandomRotation", ((-10, 50),)),
        ("RandomAffine", (30, (0.1, 0.3), (0.5, 2), (-5, 9, 0, 20))),
        ("RandomPerspective", ()),
        ("RandomVerticalFlip", (0.2,)),
    ],
)
def test_draws_follow_torchvision(name, arguments):
    """Compares where a box in mid-image lands, and the output's size."""
    torch.manual_seed(0)
    box = [28.0, 20.0, 33.0, 26.0]
    theirs, oracle = [], getattr(v2, name)(*arguments)
    for _ in range(1000):
        moved = oracle(tv_tensors.BoundingBoxes(box, format="xyxy", canvas_size=(47, 62)))
        theirs.append([*moved[0].tolist(), *moved.canvas_size])
    corners = np.tile([[(x, y)] for x in box[::2] for y in box[1::2]], (1, 1000, 1))
    sizes = np.tile((47, 62), (1000, 1))
    for rows, op in drawn_ops(getattr(T, name)(*arguments), 1000, (47, 62)):
        corners[:, rows] = [applied(np.linalg.inv(op.backward), each[rows]) for each in corners]
        sizes[rows] = op.sizes
    ends = np.clip([corners.min(0), corners.max(0)], 0, sizes[:, ::-1])
    assert_same_distribution(np.hstack([*ends, sizes]), theirs)


def test_iou_crop_draws_follow_torchvision():
    torch.manual_seed(0)
    coords = [[5.0, 5, 30, 30], [35, 10, 60, 45]]
    boxes = tv_tensors.BoundingBoxes(coords, format="xyxy", canvas_size=(47, 62))
    oracle = v2.RandomIoUCrop(sampler_options=[0.0, 0.3, 1.0])
    theirs = [oracle(tv_tensors.Image(PIXELS), boxes) for _ in range(1000)]
    sample = gpuaug.Image(PIXELS), gpuaug.Boxes(coords)
    ours = load([sample] * 1000, T.RandomIoUCrop(sampler_options=[0.0, 0.3, 1.0]), collate_fn=list)
    assert_same_distribution(
        [(*image.shape[1:], len(kept)) for image, kept in ours],
        [(*image.shape[1:], int(kept.any(1).sum())) for image, kept in theirs],
    )


def test_elastic_fields_follow_torchvision():
    torch.manual_seed(0)
    oracle = v2.ElasticTransform([40, 90], [3, 5])
    fields = [oracle.make_params([PIXELS])["displacement"][0].numpy() for _ in range(60)]
    theirs = np.stack(fields) * [62 / 2, 47 / 2]
    ((_, op),) = drawn_ops(T.ElasticTransform([40, 90], [3, 5]), 60, (47, 62))
    ours = list(op.offsets)
    # Strength, then smoothness along each axis; 60 fields fix each to a few percent.
    for measure in (lambda f: f, lambda f: np.diff(f, axis=1), lambda f: np.diff(f, axis=2)):
        spread = [measure(np.array(f)).std((0, 1, 2)) for f in (ours, theirs)]
        np.testing.assert_allclose(*spread, rtol=0.1)


class Lean(T.Geometric):
    def matrix(self, size, rng):
        return [[1, 0.25, -0.25 * size[0] / 2], [0, 1, 0]]


def test_own_geometry_fuses_and_moves_targets(backend):
    leaves = T.Compose([Lean(), T.CenterCrop(30)])(
        gpuaug.Image(PIXELS), gpuaug.Keypoints([[31, 27.5]])
    )
    images, points = load([leaves], None, backend)
    shear = [-np.degrees(np.arctan(0.25)), 0]
    expected = tvf.center_crop(tvf.affine(PIXELS.float(), 0, [0, 0], 1, shear, BILINEAR), [30])
    assert_close(images[0] * 255, expected, atol=1, rtol=0)
    assert points[0].tolist() == [[16, 19.5]]


def test_own_geometry_with_a_flat_matrix_is_refused():
    class Flatten(T.Geometric):
        def matrix(self, size, rng):
            return np.zeros((2, 3))

    with pytest.raises(gpuaug.SampleError, match=r"Flatten\.matrix.*invertible"):
        levels(PIXELS, Flatten())


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.Resize(0),
        lambda: T.Resize((None, None)),
        lambda: T.Resize((4, 4), max_size=9),
        lambda: T.Resize(8, tvf.InterpolationMode.HAMMING),
        lambda: T.RandomRotation(8, tvf.InterpolationMode.LANCZOS),
        lambda: T.RandomCrop((1, 2, 3)),
        lambda: T.RandomRotation(-5),
        lambda: T.RandomZoom((0, 2)),
        lambda: T.RandomZoom((2, 1)),
        lambda: T.RandomAffine(0, translate=(2, 0)),
        lambda: T.RandomHorizontalFlip(1.5),
        lambda: T.Pad([1, 2, 3]),
        lambda: T.Pad(1, padding_mode="mirror"),
        lambda: T.Pad(1, fill={"mask": 1}),
        lambda: T.Normalize([0, 0], [1, 1, 1]),
        lambda: T.Normalize([0], [0]),
        lambda: T.ToDtype(torch.int32),
        lambda: T.RandomChoice([T.Pad(1)], [1, 2]),
        lambda: T.RandomApply([T.Views(T.Pad(1))]),
        lambda: T.SanitizeBoundingBoxes(labels_getter=len),
    ],
)
def test_bad_arguments_are_refused_at_construction(make):
    with pytest.raises(ValueError, match=r"\w+ \w+"):
        make()
