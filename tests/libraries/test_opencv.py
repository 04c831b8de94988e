"""The same code on OpenCV and on gpuaug.cv2."""

import cv2 as real
import numpy as np
import pytest
import torch

import gpuaug
from gpuaug import cv2
from tests.libraries.comparing import assert_alike, pixels, recorded
from tests.loading import load

TURN = real.getRotationMatrix2D((50, 40), 21, 1.2)
TILT = np.array([[1, 0.1, 2], [0.05, 0.9, -1], [0.002, -0.001, 1]])

EXACT = {
    **{f"flip {code}": lambda cv, x, code=code: cv.flip(x, code) for code in (-1, 0, 1)},
    **{f"rotate {code}": lambda cv, x, code=code: cv.rotate(x, code) for code in range(3)},
    "transpose": lambda cv, x: cv.transpose(x),
    **{f"border {b}": lambda cv, x, b=b: cv.copyMakeBorder(x, 1, 2, 3, 14, b) for b in range(5)},
    "one number": lambda cv, x: cv.copyMakeBorder(x, 0, 5, 5, 0, cv.BORDER_CONSTANT, value=114),
    "colour": lambda cv, x: cv.copyMakeBorder(x, 2, 2, 2, 2, 0, None, (1.6, 2, 300)),
    "nearest": lambda cv, x: cv.resize(x, (77, 143), interpolation=cv.INTER_NEAREST),
    "by factors": lambda cv, x: cv.resize(x, None, fx=0.737, fy=1.31, interpolation=0),
    "warp nearest": lambda cv, x: cv.warpAffine(x, TURN, (99, 80), flags=0, borderValue=255),
}
RESAMPLED = {
    "resize": lambda cv, x: cv.resize(x, (64, 200)),
    "flag in dst's place": lambda cv, x: cv.resize(x, (64, 50), cv.INTER_NEAREST),
    "factors": lambda cv, x: cv.resize(x, (0, 0), fx=0.613, fy=1.5),
    "cubic": lambda cv, x: cv.resize(x, (164, 70), interpolation=cv.INTER_CUBIC),
    "area": lambda cv, x: cv.resize(x, None, fx=0.4, fy=0.3, interpolation=cv.INTER_AREA),
    "warp": lambda cv, x: cv.warpAffine(x, TURN, (99, 80), borderValue=(9, 99, 199)),
    "inverse": lambda cv, x: cv.warpAffine(x, TURN, (99, 80), None, 1 | 16, cv.BORDER_REFLECT_101),
    "perspective": lambda cv, x: cv.warpPerspective(x, TILT, (100, 90)),
    "blur": lambda cv, x: cv.GaussianBlur(x, (5, 5), 0),
    "blur by sigma": lambda cv, x: cv.GaussianBlur(x, (0, 0), 1.7),
    "to RGB": lambda cv, x: cv.cvtColor(x, cv.COLOR_BGR2RGB),
    "to RGB later": lambda cv, x: cv.cvtColor(cv.flip(x, 1), cv.COLOR_BGR2RGB),
    "to grey": lambda cv, x: cv.cvtColor(cv.cvtColor(x, cv.COLOR_BGR2GRAY), cv.COLOR_GRAY2BGR),
    "one channel": lambda cv, x: cv.resize(x[..., :1], (30, 40)),
}


def both(code, path, flags=real.IMREAD_COLOR):
    def run(cv):
        return code(cv, cv.imread(path, flags))

    return recorded(run, cv2), run(real)


@pytest.mark.parametrize("flags", [real.IMREAD_COLOR, real.IMREAD_GRAYSCALE])
@pytest.mark.parametrize("name", EXACT)
def test_moving_whole_pixels_is_exact(files, name, flags):
    if name == "warp nearest" and flags and real.__version__ < "5":
        pytest.skip("OpenCV 4 rounds a warp's coordinates to 1/1024 of a pixel")
    assert_alike(*both(EXACT[name], files["rgb" if flags else "ids"], flags))


@pytest.mark.parametrize("name", EXACT)
def test_a_mask_is_equal(backend, files, name):
    if name != "colour":
        leaf, expected = both(EXACT[name], files["ids"], 0)
        np.testing.assert_array_equal(load([gpuaug.Mask(leaf)], None, backend)[0].cpu(), expected)


@pytest.mark.parametrize("name", RESAMPLED)
def test_resampling_matches(files, name):
    assert_alike(*both(RESAMPLED[name], files["rgb"]), mean=2)


@pytest.mark.parametrize("name", RESAMPLED)
def test_resampling_matches_on_photos(photos, name):
    for path in photos:
        assert_alike(*both(RESAMPLED[name], path), mean=2)


@pytest.mark.parametrize("flags", [-1, 0, 1, 2, 4, 6, 1 | 128, 256])
@pytest.mark.parametrize("file", ["rgb", "grey", "rgba", "deep", "bits", "palette", "turned"])
def test_each_kind_of_file_reads_as_in_opencv(files, file, flags):
    # libpng's grey rounds down, and ours to nearest.
    assert_alike(*both(lambda cv, x: x, files[file], flags), mean=1)


def test_the_batch_stays_bgr(files):
    data = np.fromfile(files["rgb"], np.uint8)
    (found,) = load([cv2.imdecode(data, cv2.IMREAD_COLOR)], dtype=torch.uint8)
    np.testing.assert_array_equal(found.permute(1, 2, 0), real.imread(files["rgb"]))


def test_a_colour_mask_that_is_read_as_grey_has_opencvs_greys(files):
    leaf = recorded(lambda: gpuaug.Mask(cv2.imread(files["palette"], 0)))
    np.testing.assert_array_equal(pixels(leaf), real.imread(files["palette"], 0))


def test_a_colour_masks_keys_are_bgr(files):
    colours = real.imread(files["palette"])
    remap = {tuple(colours[0, 0].tolist()): 1}
    leaf = recorded(lambda: gpuaug.Mask(cv2.imread(files["palette"]), remap=remap, default=0))
    np.testing.assert_array_equal(pixels(leaf), (colours == colours[0, 0]).all(2))


COMPUTED = {
    "other space": lambda cv, x: cv.flip(cv.cvtColor(x, cv.COLOR_BGR2HSV), 1),
    "other function": lambda cv, x: cv.medianBlur(x, 3).transpose(2, 0, 1),
    "drawn on": lambda cv, x: (cv.rectangle(x, (3, 3), (20, 20), (1, 2, 3), -1), x)[1],
    "beside an array": lambda cv, x: x + np.ones(x.shape, np.uint8),
    "formula": lambda cv, x: cv.flip((x > 100).astype(np.float32) * 3, 0),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_any_other_name_is_opencvs_on_computed_pixels(files, name):
    with pytest.warns(gpuaug.GpuaugWarning, match=r"needs pixels.*test_opencv\.py:\d+"):
        leaf = COMPUTED[name](cv2, cv2.imread(files["rgb"]))
    assert isinstance(leaf, gpuaug.Image)
    assert_alike(leaf, COMPUTED[name](real, real.imread(files["rgb"])))


def test_arrays_are_opencvs_own_business(files):
    array = real.imread(files["rgb"])
    found = recorded(cv2.resize, array, (20, 20))
    assert type(found) is np.ndarray
    np.testing.assert_array_equal(found, real.resize(array, (20, 20)))


def test_a_conversion_of_the_wrong_channels_names_the_file(files):
    with pytest.raises(gpuaug.SampleError, match=r"grey\.png.*flags given to imread"):
        load([cv2.cvtColor(cv2.imread(files["grey"], 0), cv2.COLOR_BGR2GRAY)])
