import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from gpuaug._errors import BadSample
from gpuaug.codecs import jpeg, read_header
from gpuaug.codecs.jpeg import libjpeg
from tests.codecs.files import (
    assert_window_matches,
    by_pillow,
    exif_block,
    noise,
    patch,
    random_window,
    read,
    saved,
)

PHOTO = saved(noise(120, 160, 3), "JPEG")
SCAN = PHOTO.index(b"\xff\xda")
needs_libjpeg = pytest.mark.skipif(sys.platform != "linux", reason="libjpeg may be hidden here")


def drafted(data, step):
    image = Image.open(io.BytesIO(data))
    image.draft(None, (image.width // step, image.height // step))
    return np.asarray(image.convert("RGB"))


def check_windows(data, count):
    header, rng = read_header(data), np.random.default_rng(0)
    for step in (1, 2, 4, 8):
        whole = drafted(data, step)
        for _ in range(count):
            window = random_window(rng, header.height, header.width)
            part = patch(data, window=window, reduce=step)
            assert part.step_x == part.step_y == step
            assert_window_matches(part, whole, window)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 3}])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("size", [(9, 17), (83, 301)])
def test_windows_equal_a_whole_decode(route, size, subsampling, options):
    check_windows(saved(noise(*size, 3), "JPEG", subsampling=subsampling, **options), count=25)


def test_windows_of_an_unfinished_progressive_file_equal_a_whole_decode():
    data = saved(noise(90, 400, 3), "JPEG", progressive=True)
    second_scan = data.index(b"\xff\xda", data.index(b"\xff\xda") + 2)
    check_windows(data[:second_scan] + b"\xff\xd9", count=25)


def test_windows_of_real_files_equal_a_whole_decode(shared_data):
    files = [f for f in (shared_data / "formats/jpeg").iterdir() if f.name != "monkey12.jpg"]
    assert len(files) > 10
    for file in files:
        check_windows(file.read_bytes(), count=5)


@needs_libjpeg
def test_a_window_decodes_little_more_than_itself():
    height, width, _ = patch(PHOTO, window=(70, 50, 90, 60)).pixels.shape
    assert height == 10
    assert width <= 20 + 16 + 8


@pytest.mark.parametrize(("reduce", "step"), [(1, 1), (3, 2), (7, 4), (100, 8)])
def test_the_scale_is_never_coarser_than_allowed(route, reduce, step):
    assert patch(PHOTO, reduce=reduce).step_x == step


@pytest.mark.parametrize("window", [(-9, -9, 999, 999), (500, 500, 600, 600), (5, 5, 5, 5)])
def test_an_empty_or_outlying_window_still_gives_pixels(window):
    assert patch(PHOTO, window=window).pixels.size


def test_one_pixel_at_a_reduced_scale(route):
    data = saved(np.full((1, 1), 77, np.uint8), "JPEG")
    assert patch(data, reduce=8).pixels.tolist() == [[[77, 77, 77]]]


def test_cmyk_red_is_red(route):
    data = saved(Image.new("RGB", (16, 16), "red").convert("CMYK"), "JPEG")
    np.testing.assert_allclose(read(data)[8, 8], (255, 0, 0), atol=2)  # JPEG's own rounding.
    np.testing.assert_array_equal(read(data, "unchanged"), by_pillow(data, "CMYK"))


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_lossless_files_fill_the_range_of_their_dtype(bits):
    imagecodecs = pytest.importorskip("imagecodecs")
    dtype = np.uint8 if bits == 8 else np.uint16
    samples = (noise(9, 11, dtype=np.uint16) >> (16 - bits)).astype(dtype)
    data = bytes(imagecodecs.jpeg8_encode(samples, lossless=True, bitspersample=bits))
    expected = (samples / (2**bits - 1) * np.iinfo(dtype).max).round().astype(dtype)
    found = patch(data, "L", (2, 2, 5, 5), reduce=2).pixels[..., 0]
    np.testing.assert_array_equal(found, expected, strict=True)


def test_only_files_that_every_decoder_reads_alike_are_plain():
    image = Image.fromarray(noise(8, 8, 3))
    assert read_header(saved(image, "JPEG", progressive=True)).plain_jpeg
    assert read_header(saved(image.convert("L"), "JPEG")).plain_jpeg
    assert not read_header(saved(image, "JPEG", keep_rgb=True)).plain_jpeg
    assert not read_header(saved(image.convert("CMYK"), "JPEG")).plain_jpeg


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("stated", range(10))
def test_orientation_is_told_and_not_applied(stated, order):
    data = saved(noise(20, 40, 3), "JPEG", exif=exif_block(stated, order))
    assert read_header(data).orientation == (stated if 1 <= stated <= 8 else 1)
    assert read(data).shape == (20, 40, 3)


def test_a_thumbnail_neither_gives_the_size_nor_hides_truncation():
    data = saved(noise(120, 160, 3), "JPEG", exif=exif_block(1) + saved(noise(8, 8), "JPEG"))
    assert read_header(data)[1:3] == (120, 160)
    with pytest.raises(BadSample, match="truncated"):
        patch(data[:-100], window=(0, 0, 1, 1))


def test_a_scans_header_does_not_hide_truncation():
    with pytest.raises(BadSample, match="truncated"):
        read(PHOTO[: SCAN + 11] + b"\xff\xd9" + PHOTO[SCAN + 13 : -100])


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(PHOTO + b"trailing video" * 9, id="trailing data"),
        pytest.param(PHOTO[:SCAN] + b"\0junk" + PHOTO[SCAN:], id="extraneous bytes"),
        pytest.param(PHOTO[:SCAN] + b"\xff\xff" + PHOTO[SCAN:], id="fill bytes"),
        pytest.param(PHOTO.replace(b"JFIF\0\1", b"JFIF\0\7"), id="JFIF version"),
        pytest.param(PHOTO[: SCAN + 12] + b"\0" + PHOTO[SCAN + 13 :], id="scan parameters"),
    ],
)
def test_harmless_oddities_pass_in_silence(route, data, capfd):
    np.testing.assert_array_equal(read(data), by_pillow(PHOTO, "RGB"))
    assert capfd.readouterr().err == ""


def without_a_restart_marker():
    return saved(noise(120, 160, 3), "JPEG", restart_marker_rows=1).replace(
        b"\xff\xd2", b"\xff\xd5"
    )


@needs_libjpeg
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(PHOTO[:3000] + b"\xff\xd9", "premature end", id="short scan"),
        pytest.param(without_a_restart_marker(), "instead of RST", id="restart"),
        pytest.param(PHOTO.replace(b"\xff\xdb", b"\xff\xfe"), "Quantization table", id="table"),
    ],
)
def test_lost_pixels_are_an_error_and_the_next_decode_is_sound(data, reason, capfd):
    with pytest.raises(BadSample, match=reason):
        read(data)
    np.testing.assert_array_equal(read(PHOTO), by_pillow(PHOTO, "RGB"))
    assert capfd.readouterr().err == ""


@needs_libjpeg
def test_threads_fail_and_succeed_side_by_side():
    def attempt(index):
        try:
            return read(PHOTO if index % 2 else PHOTO[:9000] + b"\xff\xd9").tobytes()
        except BadSample:
            return None

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(attempt, range(200)))
    assert results == [None, by_pillow(PHOTO, "RGB").tobytes()] * 100


def test_a_library_of_another_layout_leads_to_pillow(monkeypatch):
    monkeypatch.setattr(libjpeg, "_VERSIONS_AND_SIZES", ((62, 640), (90, 632)))
    assert jpeg._decoder.__wrapped__() is jpeg._decode_with_pillow


def test_a_library_that_hides_its_functions_leads_to_pillow(monkeypatch):
    monkeypatch.setattr(libjpeg, "_FUNCTIONS", ("jpeg_not_exported",))
    assert jpeg._decoder.__wrapped__() is jpeg._decode_with_pillow


def test_a_new_process_without_imagecodecs_decodes_jpeg_and_png(tmp_path):
    files = {"a.jpg": PHOTO, "a.png": saved(noise(9, 9, 3), "PNG")}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    program = """
import pathlib, sys
sys.modules["imagecodecs"] = None
from gpuaug import codecs
from gpuaug.codecs import types
for file in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    data = file.read_bytes()
    print(codecs.decode(data, codecs.read_header(data), types.Reading("RGB")).pixels.sum())
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output.split() == [str(by_pillow(data, "RGB").sum()) for data in files.values()]
