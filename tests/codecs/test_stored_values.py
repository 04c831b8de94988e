"""Files that are easily misread: by their axes, their orientation or the scale of their values."""

import contextlib
import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import gpuaug
from gpuaug import GpuaugWarning, codecs
from gpuaug.codecs.raster import Damaged
from gpuaug.codecs.types import Reading
from tests.codecs.files import by_pillow, chunk, exif_block, noise, read, saved, written
from tests.loading import load

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")


def planes(data, **options):
    return load([gpuaug.Image(data, mode="unchanged", **options)])[0].numpy()


def floats(*shape):
    return noise(*shape).astype(np.float32)


@pytest.mark.parametrize("write", [tifffile.imwrite, np.save])
@pytest.mark.parametrize(
    ("shape", "axis"), [((48, 50, 40), -1), ((13, 64, 64), 0), ((2, 9, 20), 0), ((5, 6, 7), 2)]
)
def test_channel_axis_says_where_a_files_channels_are(write, shape, axis):
    array = floats(*shape)
    found = planes(written(write, array), channel_axis=axis)
    np.testing.assert_array_equal(found, np.moveaxis(array, axis, 0), strict=True)


@pytest.mark.parametrize(
    ("write", "shape", "read_as"),
    [
        (tifffile.imwrite, (48, 50, 40), (1, 50, 40)),
        (tifffile.imwrite, (13, 64, 64), (1, 64, 64)),
        (tifffile.imwrite, (1, 13, 64, 64), (1, 64, 64)),
        (np.save, (13, 64, 64), (64, 13, 64)),
        (np.save, (3, 32, 32), (32, 3, 32)),
    ],
)
def test_a_file_whose_axes_are_unclear_is_named(tmp_path, write, shape, read_as):
    (tmp_path / "scene").write_bytes(written(write, floats(*shape)))
    with pytest.warns(GpuaugWarning, match="scene.*channel_axis=0"):
        assert planes(tmp_path / "scene").shape == read_as


def test_the_error_for_too_many_channels_names_channel_axis():
    with pytest.raises(gpuaug.SampleError, match="channel_axis"):
        load([gpuaug.Image(written(np.save, floats(13, 64, 64)))])


@pytest.mark.parametrize("kind", [{"imagej": True}, {"ome": True}, {}], ids=str)
@pytest.mark.parametrize(
    ("axes", "shape", "first"),
    [
        ("CYX", (3, 12, 20), np.s_[:]),
        ("CYX", (7, 12, 20), np.s_[:]),
        ("ZYX", (5, 12, 20), np.s_[:1]),
        ("TZCYX", (2, 3, 5, 12, 20), np.s_[0, 0]),
    ],
)
def test_stated_channels_on_pages_are_all_read(kind, axes, shape, first):
    array = floats(*shape)
    options = {"photometric": "minisblack", "metadata": {"axes": axes}, **kind}
    found = planes(written(tifffile.imwrite, array, **options))
    np.testing.assert_array_equal(found, array[first], strict=True)


def test_channels_may_lie_outside_slices():
    array = floats(2, 5, 12, 20)
    data = written(tifffile.imwrite, array, ome=True, metadata={"axes": "CZYX"})
    np.testing.assert_array_equal(planes(data), array[:, 0])


def test_plain_pages_are_channels_on_request():
    first, *rest = map(Image.fromarray, array := floats(5, 12, 20))
    data = saved(first, "TIFF", save_all=True, append_images=rest)
    np.testing.assert_array_equal(planes(data), array[:1])
    np.testing.assert_array_equal(planes(data, channel_axis=0), array)


def test_channels_in_other_ome_files_are_not_made_up():
    array = floats(2, 12, 20)
    sound = written(tifffile.imwrite, array, ome=True, metadata={"axes": "CYX"})
    xml = tifffile.TiffFile(io.BytesIO(sound)).ome_metadata.replace(
        '<TiffData IFD="0" PlaneCount="2"/>',
        '<TiffData IFD="0" PlaneCount="1"/><TiffData FirstC="1" IFD="0" PlaneCount="1">'
        '<UUID FileName="other.ome.tif">urn:uuid:0</UUID></TiffData>',
    )
    assert "other.ome.tif" in xml
    data = written(tifffile.imwrite, array[0], description=xml, metadata=None)
    np.testing.assert_array_equal(planes(data), array[:1])


@pytest.mark.parametrize("zeros", [0, 20], ids=["cut", "zeroed"])
@pytest.mark.parametrize("options", [{}, {"bigtiff": True}, {"byteorder": ">"}], ids=str)
def test_ome_channels_that_lost_their_xml_are_told(options, zeros):
    array, options = floats(3, 12, 20), options | {"ome": True, "metadata": {"axes": "CYX"}}
    data = written(tifffile.imwrite, array, photometric="minisblack", **options)
    data = data[:-20] + bytes(zeros)
    with pytest.warns(GpuaugWarning, match="truncated.*channel_axis=0"):
        np.testing.assert_array_equal(planes(data), array[:1])
    np.testing.assert_array_equal(planes(data, channel_axis=0), array)


@pytest.mark.parametrize(("shape", "kind"), [((12, 20), "minisblack"), ((12, 20, 3), "rgb")])
def test_one_page_needs_no_xml(shape, kind):
    data = written(tifffile.imwrite, array := floats(*shape), ome=True, photometric=kind)[:-20]
    np.testing.assert_array_equal(planes(data), np.atleast_3d(array).transpose(2, 0, 1))


def cut_files():
    array, by_libtiff = noise(3, 12, 20), {"compression": "tiff_lzw"}
    first, *rest = map(Image.fromarray, array)
    ome = {"ome": True, "metadata": {"axes": "CYX"}, "photometric": "minisblack"}
    edited = io.BytesIO(written(tifffile.imwrite, array, imagej=True, metadata={"axes": "CYX"}))
    with tifffile.TiffFile(edited) as tiff:  # A longer description goes to the end.
        tiff.pages[0].tags[270].overwrite(tiff.pages[0].description + "unit=um\n")
    return {
        "OME": (written(tifffile.imwrite, array, compression="zlib", **ome), None),
        "edited ImageJ": (edited.getvalue(), None),
        "plain pages": (saved(first, "TIFF", save_all=True, append_images=rest, **by_libtiff), 0),
        "bits last": (saved(noise(12, 20, 3), "TIFF", **by_libtiff), None),
        "XMP last": (saved(first, "TIFF", tiffinfo={700: xmp(6)}, **by_libtiff), None),
    }


@pytest.mark.parametrize("kind", ["OME", "edited ImageJ", "plain pages", "bits last", "XMP last"])
def test_a_tiff_cut_anywhere_is_right_or_told(kind):
    data, axis = cut_files()[kind]

    def outcome(length):
        header = codecs.read_header(data[:length], axis)
        pixels = codecs.decode(data[:length], header, Reading("unchanged")).pixels
        return header.doubt or (header.orientation, pixels.shape, pixels.tobytes())

    whole = outcome(len(data))
    assert not isinstance(whole, str)
    for length in range(len(data) - 1, 8, -7):
        with contextlib.suppress(Damaged):
            assert (found := outcome(length)) == whole or "truncated" in found, length


def test_lost_pages_load_leniently(monkeypatch):
    data = cut_files()["OME"][0]
    data = data[: tifffile.TiffFile(io.BytesIO(data)).pages[1].offset]
    with pytest.raises(gpuaug.SampleError, match=r"truncated.*limits\.lenient"):
        planes(data)
    monkeypatch.setattr(gpuaug.limits, "lenient", True)
    with pytest.warns(GpuaugWarning, match="truncated"):
        np.testing.assert_allclose(planes(data) * 255, noise(3, 12, 20)[:1], atol=1e-3)


def test_real_files_give_no_warning(shared_data):
    images = list((shared_data / "formats").glob("*/*"))
    masks = list((shared_data / "segmentation/masks").rglob("*.*"))
    assert len(images) > 80
    assert masks
    assert all(gpuaug.Image(file, mode="unchanged").shape for file in images)
    assert all(np.asarray(gpuaug.Mask(file)).size for file in masks[:10])


def xmp(orientation):
    return f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()


def raw_profile(orientation):
    block = exif_block(orientation)
    return f"\nexif\n{len(block):8}\n{block.hex()}\n".encode()


def png_with(*chunks, at=33):
    data = saved(noise(20, 40, 3), "PNG")
    return data[:at] + b"".join(chunks) + data[at:]


WIDE = noise(20, 40, 3)
TURNED = {
    "jpeg": saved(WIDE, "JPEG", xmp=xmp(6)),
    "jpeg element": saved(WIDE, "JPEG", xmp=b"<tiff:Orientation>8</tiff:Orientation>"),
    "jpeg, exif first": saved(WIDE, "JPEG", xmp=xmp(3), exif=exif_block(6)),
    "jpeg, exif silent": saved(WIDE, "JPEG", xmp=xmp(6), exif=b"Exif\0\0II*\0\x08" + bytes(9)),
    "webp": saved(WIDE, "WEBP", xmp=xmp(6)),
    "tiff": saved(WIDE, "TIFF", tiffinfo={700: xmp(6)}),
    "png": png_with(chunk(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + xmp(6))),
    "png, at the end": png_with(chunk(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + xmp(5)), at=-12),
    "png profile": png_with(chunk(b"tEXt", b"Raw profile type exif\0" + raw_profile(6))),
    "png packed": png_with(
        chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(raw_profile(8)))
    ),
}


@pytest.mark.parametrize("kind", TURNED)
def test_orientation_outside_exif_is_applied_as_by_pillow(kind):
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(TURNED[kind]))))
    assert expected.shape == (40, 20, 3)
    np.testing.assert_array_equal(np.asarray(gpuaug.Image(TURNED[kind])), expected)


def test_an_unreadable_profile_leaves_a_png_as_stored():
    data = png_with(chunk(b"tEXt", b"Raw profile type exif\0\n\n\nnot hex"))
    assert gpuaug.Image(data).shape == (20, 40, 3)


def netpbm(kind, peak, values):
    header = f"P{kind}\n# a comment 7\n{len(values)} 1\n{peak}\n".encode()
    values = np.repeat(values, 3 if kind in (3, 6) else 1)
    text = " ".join(map(str, values)).encode()
    return header + (values.astype(">u2" if peak > 255 else "u1").tobytes() if kind > 4 else text)


def jpeg2000(bits, values, codec="jp2"):
    array = np.array([values], np.uint16 if bits > 8 else np.uint8)
    return bytes(imagecodecs.jpeg2k_encode(array, 0, codecformat=codec, bitspersample=bits))


@pytest.mark.parametrize(("peak", "bits"), [(15, 4), (511, 9), (1023, 10), (4095, 12)])
@pytest.mark.parametrize(
    "make",
    [
        lambda bits, values: netpbm(5, 2**bits - 1, values),
        lambda bits, values: netpbm(2, 2**bits - 1, values),
        lambda bits, values: jpeg2000(bits, values),
        lambda bits, values: jpeg2000(bits, values, "j2k"),
    ],
    ids=["pgm", "plain pgm", "jp2", "j2k"],
)
def test_masks_and_depths_keep_stored_values(make, peak, bits):
    values = [0, 1, (peak + 1) // 2, peak]
    data = make(bits, values)
    image, mask, depth = load([(gpuaug.Image(data), gpuaug.Mask(data), gpuaug.Depth(data))])
    assert mask.ravel().tolist() == depth.ravel().tolist() == values
    # An image is rounded to 8 or 16 bits on the way.
    half_a_level = 0.51 / (255 if bits <= 8 else 65535)
    np.testing.assert_allclose(image[0, 0, 0], np.divide(values, peak), atol=half_a_level)


@pytest.mark.parametrize("kind", [2, 3, 5, 6])
@pytest.mark.parametrize("peak", [1, 100, 255, 1023, 65535])
def test_netpbm_images_equal_pillows(kind, peak):
    values = np.linspace(0, peak, 50).astype(int)
    data = netpbm(kind, peak, values)
    expected = np.atleast_3d(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(read(data, "unchanged"), expected)
    assert read(data, "labels").ravel().tolist() == values.tolist()


def test_a_12_bit_jpeg_keeps_its_depths():
    values = np.array([[0, 1, 2048, 4095]], np.uint16)
    data = bytes(imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=12))
    np.testing.assert_array_equal(np.asarray(gpuaug.Depth(data)), values)


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_jpeg_2000_highlights_stay_white(bits):
    peak = 2**bits - 1
    data = jpeg2000(bits, [[value] * 3 for value in (0, peak // 5, peak - 1, peak)])
    assert read(data).tolist() == [[[value] * 3 for value in (0, 51, 255, 255)]]


def test_a_grey_gif_mask_says_how_to_get_its_levels():
    ids = np.array([[0, 3, 7, 255]], np.uint8)
    data = saved(ids, "GIF")
    with pytest.warns(GpuaugWarning, match=r"GIF.*remap=\{\(v, v, v\): v for v in range\(256\)\}"):
        assert load([gpuaug.Mask(data)]).ravel().tolist() == [0, 1, 2, 3]


def test_a_grey_gif_mask_from_pillow_says_so_too():
    with pytest.warns(GpuaugWarning, match="GIF"):
        gpuaug.Mask(Image.open(io.BytesIO(saved(np.array([[0, 9]], np.uint8), "GIF"))))


def test_gifs_that_are_read_as_meant_are_quiet():
    ids = np.array([[0, 3, 7, 255]], np.uint8)
    data, greys = saved(ids, "GIF"), {(v, v, v): v for v in range(256)}
    np.testing.assert_array_equal(np.asarray(gpuaug.Mask(data, remap=greys)), ids)
    assert np.asarray(gpuaug.Mask(data, threshold=5)).tolist() == [[0, 0, 1, 1]]
    np.testing.assert_array_equal(np.asarray(gpuaug.Image(data, mode="L")), ids)
    np.testing.assert_array_equal(np.asarray(gpuaug.Mask(saved(ids, "GIF", optimize=False))), ids)
    coloured = Image.fromarray(ids)
    coloured.putpalette(noise(256, 3).tobytes())
    assert np.asarray(gpuaug.Mask(saved(coloured, "GIF", optimize=False))).tolist() == ids.tolist()


def subsampled_tiff(luma, orientation, compress):
    """Units of 2 x 2 lumas, each with a neutral Cb and Cr."""
    height, width = luma.shape
    units = luma.reshape(height // 2, 2, width // 2, 2).swapaxes(1, 2).reshape(-1, 4)
    strip = np.pad(units, ((0, 0), (0, 2)), constant_values=128).tobytes()
    strip = zlib.compress(strip) if compress else strip
    tags = {256: width, 257: height, 258: 8, 259: 8 if compress else 1, 262: 6, 273: 8}
    tags |= {274: orientation, 277: 3, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    entries += struct.pack("<HHIHH", 530, 3, 2, 2, 2)
    return struct.pack("<4sI", b"II*\0", 8 + len(strip)) + strip + b"\x0b\0" + entries + bytes(4)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_subsampled_ycbcr_tiff_is_read_in_its_stored_frame(orientation, compress):
    luma = noise(4, 6)
    found = read(subsampled_tiff(luma, orientation, compress))
    np.testing.assert_array_equal(found, np.dstack([luma] * 3), strict=True)


@pytest.mark.parametrize("options", [{}, {"rle": True}, {"id_section": b"ten bytes."}], ids=str)
@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_tga_gives_the_pixels_that_were_saved(mode, options):
    image = Image.fromarray(noise(48, 64, 3)).convert(mode)
    np.testing.assert_array_equal(read(saved(image, "TGA", **options)), image.convert("RGB"))


@pytest.mark.parametrize("format", ["ICO", "QOI"])
def test_icons_and_qoi_equal_pillow(format):
    data = saved(noise(32, 32, 4), format)
    np.testing.assert_array_equal(read(data, "unchanged"), by_pillow(data, "RGBA"), strict=True)
