import zlib

import numpy as np
import pytest
from PIL import Image

from gpuaug._errors import BadSample, GpuaugWarning
from gpuaug.codecs import convert, from_pil
from gpuaug.codecs.types import Reading
from tests.codecs.files import noise, patch, png_of, read, saved

RED, GREEN, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 0)
# Long runs, short runs, and a size that is no multiple of eight.
IDS = np.concatenate([np.zeros((3, 21), np.uint8), noise(6, 21) % 3, np.full((2, 21), 2, np.uint8)])
COLOURS = np.array([BLACK, RED, GREEN], np.uint8)


def labels(array, remap=None, threshold=None):
    reading = Reading("labels", remap and tuple(remap.items()), threshold)
    return convert(np.atleast_3d(array), reading)[..., 0]


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP"])
def test_a_palette_file_gives_indices_as_a_mask_and_colours_as_an_image(format):
    indices, palette = np.array([[0, 1, 255]], np.uint8), noise(256, 3)
    image = with_palette(indices, palette)
    assert read(saved(image, format), "labels")[..., 0].tolist() == [[0, 1, 255]]
    assert from_pil(image, Reading("labels"))[..., 0].tolist() == [[0, 1, 255]]
    np.testing.assert_array_equal(read(saved(image, format), "unchanged"), palette[indices])


def test_greys_of_few_bits_are_not_scaled():
    data = png_of(zlib.compress(bytes([0, 0b00011011])), 1, 4, bits=2, colour=0)
    assert read(data, "labels").ravel().tolist() == [0, 1, 2, 3]
    assert read(data, "L").ravel().tolist() == [0, 85, 170, 255]


@pytest.mark.parametrize("mode", ["LA", "RGB", "RGBA"])
def test_equal_channels_count_as_grey(mode):
    data = saved(Image.fromarray(IDS).convert(mode), "PNG")
    np.testing.assert_array_equal(read(data, "labels")[..., 0], IDS, strict=True)
    np.testing.assert_array_equal(read(data, "labels", remap={0: 1, 1: 2, 2: 3})[..., 0], IDS + 1)


@pytest.mark.parametrize("new_ids", [(5, 255, 0), (-100, 7, 1000)])
@pytest.mark.parametrize("dtype", ["u1", ">u2", "i8", "f4"])
@pytest.mark.parametrize("keys", [(0, 1, 2), (BLACK, RED, GREEN), (0, RED, GREEN)])
def test_remap_takes_ids_and_colours_of_any_type(keys, dtype, new_ids):
    mask = COLOURS[IDS] if RED in keys else IDS
    expected = np.array(new_ids, np.int64 if -100 in new_ids else np.uint8)[IDS]
    found = labels(mask.astype(dtype), dict(zip(keys, new_ids, strict=True)))
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("last", [9, -1])
@pytest.mark.parametrize("keys", [(0, 1, 2), (BLACK, RED, GREEN)])
def test_remap_reads_a_palette_file_by_its_kind_of_keys(keys, last):
    data = saved(with_palette(IDS, [*COLOURS, (1, 2, 3)]), "PNG")
    found = read(data, "labels", remap=dict(zip(keys, (7, 8, last), strict=True)))
    np.testing.assert_array_equal(found[..., 0], np.array([7, 8, last])[IDS])


@pytest.mark.parametrize(
    ("mask", "rules", "words"),
    [
        (IDS, {"remap": {0: 0}}, "holds 1, 2, which remap"),
        (IDS.astype(np.uint16) * 300, {"remap": {0: 0, 300: 1}}, "holds 600, which"),
        (COLOURS[IDS], {"remap": {BLACK: 0, RED: 1}}, r"holds \(0, 255, 0\), which"),
        (COLOURS[IDS], {}, r"colours, such as \(.*remap="),
        (noise(30, 30), {"remap": {0: 0}}, "and more"),
        (np.dstack([IDS * 0, IDS]), {}, "alpha channel"),
    ],
)
def test_a_mask_is_checked_outside_the_window_too(mask, rules, words):
    with pytest.raises(BadSample, match=words):
        patch(saved(mask, "PNG"), "labels", (0, 0, 1, 1), **rules)


def test_a_one_hot_mask_is_refused():
    with pytest.raises(BadSample, match="argmax"):
        labels(np.eye(5)[IDS])


@pytest.mark.parametrize(
    ("values", "stored", "dtype"),
    [
        ([0, 1], bool, np.uint8),
        ([0, 255], np.int64, np.uint8),
        ([0, 256], np.uint16, np.int64),
        ([-1, 3], np.int8, np.int64),
        ([0, 3], np.float64, np.uint8),
        ([0, 2**40 + 1], np.float64, np.int64),
        ([0, 0.5], np.float64, np.float32),
        ([0, np.nan], np.float32, np.float32),
    ],
)
def test_ids_take_the_smallest_type_that_keeps_them(values, stored, dtype):
    found = labels(np.array([values], stored))
    np.testing.assert_array_equal(found, np.array([values], dtype), strict=True)


@pytest.mark.parametrize(
    "image",
    [
        pytest.param(Image.fromarray(np.array([[127, 128]], np.uint8)), id="grey"),
        pytest.param(Image.fromarray(np.array([[False, True]])), id="one bit"),
        pytest.param(Image.fromarray(COLOURS[None, :2]), id="red"),
        pytest.param(with_palette(np.uint8([[0, 1]]), [BLACK, (255,) * 3]), id="black and white"),
        pytest.param(with_palette(np.uint8([[0, 255]]), noise(256, 3)), id="indices"),
    ],
)
def test_threshold_gives_zeros_and_ones(image):
    assert read(saved(image, "PNG"), "labels", threshold=127).ravel().tolist() == [0, 1]
    assert from_pil(image, Reading("labels", threshold=127)).ravel().tolist() == [0, 1]


def test_remap_follows_threshold():
    assert labels(np.array([[0.2, 0.9]]), {0: 4, 1: 9}, threshold=0.5).tolist() == [[4, 9]]


def test_a_jpeg_mask_is_never_reduced_and_warns_once_without_a_threshold(recwarn):
    mask = (IDS == 1).astype(np.uint8)
    data = saved(mask * 255, "JPEG", quality=95)
    found = patch(data, "labels", reduce=8, threshold=127).pixels
    np.testing.assert_array_equal(found[..., 0], mask)
    assert not recwarn
    read(data, "labels"), read(data, "labels")
    assert [warning.category for warning in recwarn] == [GpuaugWarning]


def test_real_voc_masks_equal_pillows_indices(shared_data):
    files = list((shared_data / "segmentation/voc").rglob("*.png"))
    assert files
    for file in files:
        np.testing.assert_array_equal(read(file.read_bytes(), "labels")[..., 0], Image.open(file))
