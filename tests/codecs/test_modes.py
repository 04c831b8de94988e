import io

import numpy as np
import pytest
from PIL import Image

from gpuaug._errors import BadSample
from gpuaug.codecs import convert, from_pil, pil_orientation
from gpuaug.codecs.types import Reading
from tests.codecs.files import exif_block, noise, saved


@pytest.mark.parametrize("stored", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_pil_images_convert_as_in_pillow(stored, mode):
    image = Image.frombytes(stored, (19, 13), noise(13, 19, 4))
    if stored == "P":
        image.putpalette(noise(200, 3, seed=1).tobytes())
    expected = np.atleast_3d(image.convert("RGB").convert(mode))
    np.testing.assert_array_equal(from_pil(image, Reading(mode)), expected, strict=True)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i4", "f4"])
def test_deep_pil_images_keep_their_values(dtype):
    pixels = from_pil(Image.fromarray(np.full((2, 3), 40000, dtype)), Reading("RGB"))
    np.testing.assert_array_equal(pixels, np.full((2, 3, 3), 40000, dtype[-2:]), strict=True)


def test_a_pil_image_of_a_truncated_file_is_a_bad_sample():
    image = Image.open(io.BytesIO(saved(noise(64, 64), "PNG")[:999]))
    with pytest.raises(BadSample, match="truncated"):
        from_pil(image, Reading("RGB"))


@pytest.mark.parametrize(("format", "left_to_do", "height"), [("JPEG", 6, 20), ("TIFF", 1, 40)])
def test_orientation_is_applied_once_between_us_and_pillow(format, left_to_do, height):
    image = Image.open(io.BytesIO(saved(noise(20, 40, 3), format, exif=exif_block(6))))
    assert pil_orientation(image) == left_to_do
    assert len(from_pil(image, Reading("RGB"))) == height


@pytest.mark.parametrize(
    ("channels", "mode"), [(3, "RGB"), (1, "L"), (9, "unchanged"), (1, "labels")]
)
def test_an_array_that_needs_no_change_is_not_copied(channels, mode):
    crop = noise(8, 8, channels)[2:6, 2:6]
    assert convert(crop, Reading(mode)) is crop


@pytest.mark.parametrize("view", [np.s_[::-1], np.s_[:, ::2], np.s_[..., ::-1]])
def test_strided_arrays_get_contiguous_rows(view):
    array = noise(8, 8, 3)[view]
    pixels = convert(array, Reading("RGB"))
    np.testing.assert_array_equal(pixels, array)
    assert pixels[0].flags.c_contiguous
    assert pixels.strides[0] > 0


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.uint16, 1), (np.float32, 0.5)])
def test_deep_colour_becomes_grey_of_the_same_type(dtype, tolerance):
    colour = noise(5, 5, 4, dtype=np.uint16).astype(dtype)
    grey = convert(colour, Reading("L"))
    assert grey.dtype == dtype
    # The weights have 16 bits, which is half a level here, and integers round by another half.
    np.testing.assert_allclose(grey[..., 0], colour @ [0.299, 0.587, 0.114, 0], atol=tolerance)


def test_true_is_white_in_an_image():
    assert convert(np.array([[[True], [False]]]), Reading("L")).tolist() == [[[255], [0]]]
