import io
import struct
import sys
import warnings
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from gpuaug._errors import BadSample, Misuse
from gpuaug.codecs import pixel_format, read_header
from gpuaug.codecs.limits import Limits, limits
from gpuaug.codecs.types import Reading
from tests.codecs.files import by_pillow, exif_block, noise, patch, png_of, read, saved, written

RGB = noise(24, 40, 3)
FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "BMP", "GIF", "PPM", "JPEG2000"]
FORMATS += ["TGA", "PCX", "SGI"]


@pytest.fixture(scope="module")
def corpus(shared_data):
    files = {file.name: file.read_bytes() for file in (shared_data / "formats").glob("*/*")}
    assert len(files) > 80
    return files


def test_every_real_file_decodes_to_what_its_header_promises(corpus):
    for name, data in corpus.items():
        header = read_header(data)
        for mode in ["unchanged", "RGB", "L"] if header.channels <= 4 else ["unchanged"]:
            pixels, (channels, dtype) = read(data, mode), pixel_format(header, Reading(mode))
            assert pixels.shape == (header.height, header.width, channels), name
            assert pixels.dtype == dtype, name
            assert pixels[0].flags.c_contiguous, name


def test_real_8_bit_files_equal_pillow(corpus):
    for name, data in corpus.items():
        header = read_header(data)
        if header.dtype != np.uint8 or header.channels > 4:
            continue
        assert header.orientation == Image.open(io.BytesIO(data)).getexif().get(0x0112, 1), name
        for mode in ("RGB", "L"):
            with warnings.catch_warnings(action="ignore"):  # Pillow on palettes with alpha.
                np.testing.assert_array_equal(read(data, mode), by_pillow(data, mode), name)


def test_real_deep_files_equal_opencv_or_libtiff(corpus):
    cv2, imagecodecs = pytest.importorskip("cv2"), pytest.importorskip("imagecodecs")
    for name, data in corpus.items():
        header = read_header(data)
        if header.format == "PNG" and header.dtype == np.uint16:
            flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
            expected = cv2.imdecode(np.frombuffer(data, np.uint8), flags)[..., ::-1]
            np.testing.assert_array_equal(read(data), expected, name, strict=True)
        elif name == "tiff_16bit_RGBa.tiff":
            expected = by_pillow(data, "RGBA")
            # Pillow cuts to 8 bits before it divides by alpha, which here at most doubles an error.
            solid = expected[..., 3] >= 128
            np.testing.assert_allclose(read(data)[solid] / 257, expected[solid][:, :3], atol=3)
        elif header.format == "TIFF" and (header.dtype != np.uint8 or header.channels > 4):
            expected = np.atleast_3d(imagecodecs.tiff_decode(data))
            np.testing.assert_array_equal(read(data, "unchanged"), expected, name)


def test_a_12_bit_jpeg_shows_its_16_bit_original(corpus):
    found, original = read(corpus["monkey12.jpg"]), read(corpus["monkey16.png"])
    assert found.dtype == np.uint16
    assert np.abs(found / 65535 - original / 65535).mean() < 0.02  # Lossy; unscaled is 0.4 away.


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("stored", ["L", "RGB"])
def test_formats_are_told_by_content(format, stored):
    data = saved(Image.fromarray(RGB).convert(stored), format)
    assert read_header(data).format == format
    np.testing.assert_array_equal(read(data), by_pillow(data, "RGB"), strict=True)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "AVIF"])
def test_pixels_stay_in_the_stored_frame(format):
    data = saved(RGB, format, exif=exif_block(6))
    assert read_header(data).orientation == 6
    np.testing.assert_array_equal(read(data), by_pillow(saved(RGB, format), "RGB"))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "GIF"])
def test_the_first_frame_is_read(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    data = saved(first, format, save_all=True, append_images=[second], lossless=True)
    assert (read(data) == (255, 0, 0)).all()


@pytest.mark.parametrize(
    ("stored", "compression", "tolerance"),
    [(mode, "tiff_lzw", 0) for mode in ("1", "P", "LA", "RGBA", "CMYK")]
    # Pillow's tables for YCbCr truncate where we round.
    + [("1", "group4", 0), ("RGB", "jpeg", 0), ("YCbCr", "jpeg", 0), ("YCbCr", "tiff_lzw", 1)],
)
def test_kinds_of_tiff_equal_pillow(stored, compression, tolerance):
    image = Image.frombytes("CMYK", (40, 24), noise(24, 40, 4))
    image = image if stored == "CMYK" else image.convert("RGB").convert(stored)
    data = saved(image, "TIFF", compression=compression)
    np.testing.assert_allclose(read(data).astype(int), by_pillow(data, "RGB"), atol=tolerance)


@pytest.mark.parametrize("options", [{"byteorder": ">"}, {"tile": (16, 16)}, {"bigtiff": True}])
def test_planar_tiff_is_interleaved(options):
    planes = noise(3, 24, 40, dtype=np.uint16)
    data = written(tifffile.imwrite, planes, photometric="rgb", planarconfig="separate", **options)
    np.testing.assert_array_equal(read(data), planes.transpose(1, 2, 0), strict=True)


def test_white_is_zero_inverts_an_image_but_not_ids():
    data = written(tifffile.imwrite, RGB[..., 0], photometric="miniswhite")
    np.testing.assert_array_equal(read(data), by_pillow(data, "RGB"))
    np.testing.assert_array_equal(read(data, "labels"), RGB[..., :1])


@pytest.mark.parametrize(
    ("write", "options"),
    [(np.save, {}), (tifffile.imwrite, {}), (tifffile.imwrite, {"planarconfig": "contig"})],
)
def test_many_channels_need_mode_unchanged(write, options):
    bands = noise(24, 40, 7, dtype=np.uint16)
    data = written(write, bands, **options)
    np.testing.assert_array_equal(read(data, "unchanged"), bands, strict=True)
    with pytest.raises(BadSample, match=r'7 channels.*mode="unchanged"'):
        pixel_format(read_header(data), Reading("RGB"))
    with pytest.raises(BadSample, match=r'7 channels.*mode="unchanged"'):
        read(data)


@pytest.mark.parametrize(
    ("stored", "dtype"), [("u1", "u1"), (">u2", "u2"), ("i2", "i2"), ("f8", "f4"), ("f2", "f4")]
)
@pytest.mark.parametrize("array", [RGB, RGB[..., 0], np.asfortranarray(RGB)])
def test_npy_keeps_its_values(array, stored, dtype):
    pixels = read(written(np.save, array.astype(stored)), "unchanged")
    np.testing.assert_array_equal(pixels, np.atleast_3d(array).astype(dtype), strict=True)
    assert pixels[0].flags.c_contiguous


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>Sign in", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (written(np.save, np.array([[{}]])), "type object"),
        (written(np.save, np.zeros((2, 2), complex)), "type complex"),
        (written(np.save, np.zeros(5)), r"shape \(5,\)"),
        (written(np.savez, RGB), "npz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_named(data, words):
    with pytest.raises(BadSample, match=words):
        read_header(data)


@pytest.mark.parametrize("format", [*FORMATS, "NPY"])
def test_a_truncated_file_is_refused(format):
    data = written(np.save, RGB) if format == "NPY" else saved(RGB, format)
    # What closes a PNG or a TGA file holds no pixels.
    for length in range(1, len(data) - 27, 23):
        with pytest.raises(BadSample):
            patch(data[:length], window=(0, 0, 1, 1))


def claiming(format, side):
    if format == "PNG":
        return png_of(zlib.compress(b"\0"), side, side)
    layout = {"JPEG": ">HH", "GIF": "<HH", "BMP": "<ii"}[format]
    size = (24, 40) if format == "JPEG" else (40, 24)
    return saved(RGB, format).replace(
        struct.pack(layout, *size), struct.pack(layout, side, side), 1
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP"])
def test_only_our_limit_on_pixels_applies(format):
    with pytest.raises(BadSample, match=r"60,000 x 60,000.*gpuaug\.limits\.max_pixels"):
        read_header(claiming(format, 60_000))
    assert read_header(claiming(format, 20_000)).width == 20_000  # Pillow's limit is below this.


@pytest.mark.parametrize(("name", "size"), [("max_pixels", 960), ("max_decoded_bytes", 2880)])
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_limits_can_be_changed(monkeypatch, name, size, format):
    monkeypatch.setattr(limits, name, size)
    data = saved(RGB, format)
    assert read(data).shape == (24, 40, 3)
    monkeypatch.setattr(limits, name, size - 1)
    with pytest.raises(BadSample, match=name):
        read(data)


@pytest.mark.parametrize("value", [0, -1, 1.5, "9", None, True, float("nan"), float("inf")])
def test_a_limit_is_a_positive_whole_number(value):
    with pytest.raises(ValueError, match="max_pixels"):
        Limits().max_pixels = value


def test_a_misspelt_limit_is_an_error():
    with pytest.raises(AttributeError, match="max_pixels"):
        Limits().max_pixel = 5


def test_a_missing_package_is_not_blamed_on_the_file(monkeypatch):
    data = saved(RGB, "TIFF")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(Misuse, match="tifffile"):
        read(data)


@pytest.mark.parametrize("photometric", [0, 1], ids=["white is zero", "black is zero"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_fax_scan_stays_in_the_stored_frame(orientation, photometric):
    white = RGB[..., 0] > 127
    data = saved(white, "TIFF", compression="group4", tiffinfo={274: orientation, 262: photometric})
    assert read_header(data).orientation == orientation
    np.testing.assert_array_equal(read(data, "L")[..., 0], white * 255)
