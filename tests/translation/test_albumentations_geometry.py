"""Each geometric step against Albumentations itself, with both made to draw from one seed."""

import cv2
import numpy as np
import pytest

import gpuaug
from gpuaug import translate
from gpuaug.samples.tracks import Plan
from gpuaug.translation.albumentations import geometry
from tests.loading import blocks, load, waves

A = pytest.importorskip("albumentations")
pytestmark = pytest.mark.filterwarnings("ignore:ShiftScaleRotate is", "ignore:This augmenter")

MIRROR, FILLS = {"border_mode": cv2.BORDER_REFLECT_101}, {"fill": 200, "fill_mask": 255}
CASES = [
    ("NoOp", {}),
    ("HorizontalFlip", {}),
    ("VerticalFlip", {}),
    ("Transpose", {}),
    ("D4", {}),
    ("SquareSymmetry", {}),
    ("RandomRotate90", {}),
    ("Pad", {"padding": (3, 9, 0, 5), "fill": (1, 90, 250), "fill_mask": 9}),
    ("Pad", {"padding": 30, **MIRROR}),
    ("PadIfNeeded", {"min_height": 130, "min_width": 100, "position": "random", **FILLS}),
    ("PadIfNeeded", {"min_height": 300, "min_width": 170, "border_mode": cv2.BORDER_WRAP}),
    ("CenterCrop", {"height": 41, "width": 60}),
    ("CenterCrop", {"height": 141, "width": 60, "pad_if_needed": True, **FILLS}),
    ("Crop", {"x_min": 5, "y_min": 9, "x_max": 70, "y_max": 120, "pad_if_needed": True}),
    ("RandomCrop", {"height": 50, "width": 64}),
    ("RandomCrop", {"height": 50, "width": 170, "pad_if_needed": True, "border_mode": 2}),
    ("RandomCropFromBorders", {"crop_left": 0.3}),
    ("RandomCropNearBBox", {}),
    ("AtLeastOneBBoxRandomCrop", {"height": 30, "width": 30}),
    ("BBoxSafeRandomCrop", {"erosion_rate": 0.2}),
    ("CropNonEmptyMaskIfExists", {"height": 20, "width": 24, "ignore_values": [1, 4, 7]}),
    ("CropAndPad", {"px": (-12, 12), "fill": (0, 255), "fill_mask": 255}),
    ("CropAndPad", {"percent": (-0.2, 0.2), "keep_size": False, "border_mode": 1}),
    ("RandomResizedCrop", {"size": (48, 64)}),
    ("RandomSizedCrop", {"min_max_height": (30, 80), "size": (56, 56), "w2h_ratio": 1.2}),
    ("RandomSizedBBoxSafeCrop", {"height": 64, "width": 48}),
    ("Resize", {"height": 40, "width": 200}),
    ("Resize", {"height": 64, "width": 64, "interpolation": cv2.INTER_NEAREST}),
    ("Resize", {"height": 150, "width": 70, "interpolation": cv2.INTER_CUBIC}),
    ("Resize", {"height": 64, "width": 64, "interpolation": cv2.INTER_LANCZOS4}),
    ("Resize", {"height": 40, "width": 50, "area_for_downscale": "image"}),
    ("LongestMaxSize", {"max_size": [64, 200]}),
    ("SmallestMaxSize", {"max_size": 57}),
    ("RandomScale", {"scale_limit": (-0.5, 1)}),
    ("Rotate", {**FILLS}),
    ("Rotate", {"limit": 30, "crop_border": True, "rotate_method": "ellipse"}),
    ("Rotate", {"interpolation": cv2.INTER_CUBIC, **MIRROR}),
    ("SafeRotate", {**FILLS}),
    ("ShiftScaleRotate", {"border_mode": cv2.BORDER_REFLECT}),
    ("Affine", {"scale": (0.6, 1.5), "shear": (-9, 9), "translate_percent": (-0.2, 0.2), **FILLS}),
    ("Affine", {"rotate": (-40, 40), "fit_output": True, "interpolation": cv2.INTER_NEAREST}),
    ("Affine", {"translate_px": (-20, 20), "border_mode": cv2.BORDER_REPLICATE}),
    ("Affine", {"fit_output": True}),
    ("Perspective", {}),
    ("Perspective", {"fit_output": True, "keep_size": False, **FILLS}),
    ("ElasticTransform", {"alpha": 120, "sigma": 6, **FILLS}),
    ("ElasticTransform", {"alpha": 60, "approximate": True, **MIRROR}),
    ("GridDistortion", {"normalized": False, **MIRROR}),
    ("GridDistortion", {"interpolation": cv2.INTER_CUBIC}),
    ("OpticalDistortion", {"distort_limit": 0.5, **FILLS}),
    ("OpticalDistortion", {"distort_limit": 0.5, "mode": "fisheye", "border_mode": 3}),
    ("PiecewiseAffine", {}),
    ("ThinPlateSpline", {}),
]
BOXES = [[10.0, 20.0, 50.5, 60.0], [60.0, 5.0, 118.0, 40.0], [2.0, 70.0, 12.0, 88.0]]
POINTS = [[10.0, 20.0, 30.0, 2.0], [100.5, 80.25, 200.0, 1.0], [60.0, 45.0, 0.0, 5.0]]
IDS = [name for name, _ in CASES]


def pipeline(name, options):
    return A.Compose(
        [getattr(A, name)(**options, p=1)],
        A.BboxParams("pascal_voc", ["classes"], min_visibility=0.2),
        A.KeypointParams("xyas", ["names"]),
    )


def sample(image):
    return {
        "image": image,
        "mask": blocks(*image.shape[:2], side=5),
        "bboxes": BOXES,
        "classes": ["cat", "dog", "cow"],
        "keypoints": POINTS,
        "names": [4, 5, 6],
        "cropping_bbox": (20, 10, 90, 70),
    }


@pytest.fixture
def with_seed(monkeypatch):
    def both(original, seed):
        monkeypatch.setattr(Plan, "seeds", lambda plan: np.full(len(plan), seed))
        original.set_random_seed(seed)
        return translate(original, strict=True)

    return both


def compare(original, ours, image):
    found, expected = ours(**sample(image)), original(**sample(image))
    assert found.keys() == expected.keys()
    assert np.asarray(found["image"]).shape == expected["image"].shape
    assert np.abs(np.asarray(found["image"]).astype(int) - expected["image"]).mean() < 2
    for key in ("bboxes", "classes", "keypoints", "names"):
        assert found[key] == expected[key]
    return (np.asarray(found["mask"]) != expected["mask"]).mean()


def test_every_geometric_step_has_a_case():
    assert set(IDS) == set(geometry.STEPS)


@pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
def test_pixels_masks_boxes_and_points_are_the_librarys(name, options, with_seed):
    image, original = waves(90, 121), pipeline(name, options)
    for seed in range(1 if name == "PiecewiseAffine" else 8 if name == "D4" else 3):
        # OpenCV 5 warps in float32, which may put one sample in 10,000 across a pixel's side.
        # OpenCV 4 rounds its coordinates to 1/1024 of a pixel.
        rounded = 2**-10 if cv2.__version__ < "5" else 2e-4
        slack = rounded if name in ("Rotate", "SafeRotate", "ShiftScaleRotate", "Affine") else 0
        assert compare(original, with_seed(original, seed), image) <= slack


@pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
def test_real_photos_are_within_two_levels(name, options, with_seed, shared_data):
    paths = sorted((shared_data / "photos").glob("*/*"))[IDS.index(name) :]
    photo = next(p for p in map(cv2.imread, map(str, paths)) if min(p.shape[:2]) > 300)
    original = pipeline(name, options)
    compare(original, with_seed(original, 5), photo[100:190, 100:221].copy())


@pytest.mark.parametrize("options", [{}, {"same_dxdy": True, "noise_distribution": "uniform"}])
def test_a_wide_elastic_blur_on_a_coarse_grid_gives_the_librarys_field(options, with_seed):
    original = A.ElasticTransform(alpha=200, sigma=25, border_mode=1, p=1, **options)
    ramps = np.stack(np.meshgrid(np.arange(150), np.arange(110)), -1).astype(np.float32)
    found = np.asarray(with_seed(original, 1)(image=ramps)["image"])
    expected = original(image=ramps)["image"]
    assert np.abs(found - expected).mean() < 0.02 * np.abs(expected - ramps).mean()


@pytest.mark.parametrize("size", [(375, 500), (333, 97), (64, 2048)])
@pytest.mark.parametrize("target", [(224, 224), (256, 513), (30, 4100)])
def test_masks_are_resized_as_by_inter_nearest_after_a_flip(size, target):
    mask = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    original = A.Compose([A.VerticalFlip(p=1), A.Resize(*target)])
    found = translate(original)(image=mask, mask=mask)["mask"]
    assert np.array_equal(np.asarray(found), original(image=mask, mask=mask)["mask"])


def chain():
    return A.Compose(
        [
            A.RandomScale((-0.3, 0.5), p=1),
            A.PadIfNeeded(100, 100, **FILLS),
            A.RandomCrop(80, 96),
            A.Rotate(20, p=1, **MIRROR),
            A.GridDistortion(p=1, **MIRROR),
            A.OpticalDistortion(0.3, p=1, **FILLS),
            A.D4(),
        ]
    )


def check_chain(with_seed, backend):
    original, (image, mask) = chain(), (waves(90, 121), blocks(90, 121, side=30))
    found = load([{"image": image, "mask": mask}] * 2, with_seed(original, 3), backend)
    expected = original(image=image, mask=mask)
    assert np.abs(found["image"][1].permute(1, 2, 0).numpy() * 255 - expected["image"]).mean() < 2
    assert (found["mask"][1].numpy() != expected["mask"]).mean() < 0.01


def test_a_chain_of_steps_is_the_librarys_on_every_backend(with_seed, backend):
    check_chain(with_seed, backend)


@pytest.mark.gpu
def test_a_chain_of_steps_is_the_librarys_on_a_card(with_seed):
    check_chain(with_seed, {"backend": "kornia", "device": "cuda"})


def test_a_crop_that_does_not_fit_names_its_sample():
    for step in (A.RandomCrop(64, 64), A.Crop(0, 0, 64, 64)):
        with pytest.raises(gpuaug.SampleError, match=r"(?is)dataset\[1\].*crop.*\(40, 90\)"):
            load([{"image": waves(70, 90)}, {"image": waves(40, 90)}], step)
