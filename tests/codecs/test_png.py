import zlib

import numpy as np
import pytest

from gpuaug._errors import BadSample
from gpuaug.codecs import read_header
from tests.codecs.files import (
    assert_window_matches,
    by_pillow,
    chunk,
    exif_block,
    filtered_noise,
    noise,
    patch,
    png_of,
    random_window,
    read,
    saved,
)

SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
KINDS = [(colour, bits) for colour in (0, 3) for bits in (1, 2, 4, 8)]
KINDS += [(0, 16), (2, 8), (2, 16), (4, 8), (4, 16), (6, 8), (6, 16)]
ROWS = filtered_noise(40, 90)
STREAM = zlib.compress(ROWS)
SOUND = png_of(STREAM, 40, 30, split=500)


@pytest.mark.parametrize(("colour", "bits"), KINDS)
@pytest.mark.parametrize(("height", "width"), [(1, 1), (7, 2), (3, 6), (61, 45)])
def test_every_filter_and_window_agrees_with_libpng(route, colour, bits, height, width):
    imagecodecs = pytest.importorskip("imagecodecs")
    rows = filtered_noise(height, (width * bits * SAMPLES[colour] + 7) // 8, seed=bits)
    palette = chunk(b"PLTE", noise(2**bits, 3).tobytes()) if colour == 3 else b""
    data = png_of(zlib.compress(rows), height, width, bits, colour, split=100, extra=palette)
    expected = np.atleast_3d(imagecodecs.png_decode(data))
    np.testing.assert_array_equal(read(data, "unchanged"), expected, strict=True)
    rng = np.random.default_rng(0)
    for _ in range(10):
        window = random_window(rng, height, width)
        assert_window_matches(patch(data, "unchanged", window), expected, window)


def test_paeth_breaks_ties_as_pillow_does():
    # Small residuals keep neighbours close, where ties are common.
    rows = np.random.default_rng(0).integers(-2, 3, (200, 601)).astype(np.uint8)
    rows[:, 0] = 4
    data = png_of(zlib.compress(rows), 200, 200)
    np.testing.assert_array_equal(read(data), by_pillow(data, "RGB"))


@pytest.mark.parametrize("level", [0, 6], ids=["stored blocks", "compressed"])
def test_rows_are_right_when_inflating_stops_early(level):
    rows = filtered_noise(400, 1500, filters=[2, 3, 4]) & 7
    data = png_of(zlib.compress(rows, level), 400, 500)
    whole, other = by_pillow(data, "RGB"), png_of(zlib.compress(rows * 0), 400, 500)
    for bottom in range(1, 401, 19):
        read(other)  # Rows left in the scratch by the last round would hide a fault.
        window = (0, bottom - 1, 500, bottom)
        assert_window_matches(patch(data, window=window), whole, window)


def test_pixels_outlive_the_next_decode(route):
    first = read(SOUND)
    read(saved(noise(40, 30, 3), "PNG"))
    np.testing.assert_array_equal(first, by_pillow(SOUND, "RGB"))


def flipped(data, position):
    changed = bytearray(data)
    changed[position] ^= 1
    return bytes(changed)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(flipped(SOUND, 19), "header fails its checksum", id="header"),
        pytest.param(flipped(SOUND, -30), "fails its checksum", id="pixels"),
        pytest.param(png_of(flipped(STREAM, -1), 40, 30), "damaged", id="adler"),
        pytest.param(png_of(STREAM[:-50], 40, 30), "corrupt", id="short stream"),
        pytest.param(png_of(STREAM, 41, 30), "fewer rows", id="short data"),
        pytest.param(png_of(zlib.compress(ROWS + 5), 40, 30), "unknown filter", id="filter"),
        pytest.param(png_of(STREAM, 40, 90, colour=3), "no PLTE", id="palette"),
        pytest.param(png_of(STREAM, 40, 30, bits=4), "no kind of PNG", id="depth"),
        pytest.param(png_of(b"", 40, 30), "no pixels", id="no pixels"),
        pytest.param(png_of(STREAM, 0, 30), "30 x 0", id="no rows"),
    ],
)
def test_damage_is_an_error_even_outside_the_window(route, data, reason):
    with pytest.raises(BadSample, match=reason):
        patch(data, window=(0, 0, 1, 1))


def test_surplus_rows_and_trailing_bytes_are_ignored(route):
    data = png_of(STREAM, 38, 30) + b"trailing" * 200
    np.testing.assert_array_equal(read(data), by_pillow(SOUND, "RGB")[:38])


@pytest.mark.parametrize("position", [33, -12], ids=["before the pixels", "after them"])
def test_orientation_is_told_and_not_applied(position):
    data = SOUND[:position] + chunk(b"eXIf", exif_block(6)[6:]) + SOUND[position:]
    assert read_header(data).orientation == 6
    assert read(data).shape == (40, 30, 3)
