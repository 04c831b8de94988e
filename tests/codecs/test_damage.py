"""What is whole loads, what has lost pixels needs `limits.lenient`, and only files are blamed."""

import errno
import gc
import gzip
import io
import os
import re
import subprocess
import sys
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, WebPImagePlugin

import gpuaug
from gpuaug._errors import BadSample, GpuaugWarning, Misuse
from gpuaug.codecs import from_pil, read_header
from gpuaug.codecs.jpeg import libjpeg
from gpuaug.codecs.png import unfilter
from gpuaug.codecs.raster import explained
from gpuaug.codecs.types import Reading
from tests.codecs.files import by_pillow, noise, patch, read, saved, written
from tests.loading import load

RGB = noise(48, 64, 3)
JPEG, PNG, TIFF = (saved(RGB, format) for format in ("JPEG", "PNG", "TIFF"))
JPEGS = {
    "baseline": JPEG,
    "progressive": saved(RGB, "JPEG", progressive=True),
    "restarts": saved(RGB, "JPEG", restart_marker_blocks=2),
    "large": saved(noise(96, 128, 3), "JPEG"),
    "cmyk": saved(Image.fromarray(RGB).convert("CMYK"), "JPEG"),
}
HOLED = JPEG[:-42] + JPEG[-2:]
needs_libjpeg = pytest.mark.skipif(sys.platform != "linux", reason="libjpeg may be hidden here")


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.setattr(gpuaug.limits, "lenient", True)


@needs_libjpeg
@pytest.mark.parametrize("lost", [1, 2])
@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lost_only_its_end_marker_loads(kind, lost):
    np.testing.assert_array_equal(read(JPEGS[kind][:-lost]), by_pillow(JPEGS[kind], "RGB"))


def test_a_decoder_that_cannot_tell_what_is_lost_needs_lenient_reading(monkeypatch):
    data = bytes(imagecodecs.jpeg8_encode(RGB, lossless=True))[:-2]
    with pytest.raises(BadSample, match=r"truncated.*limits\.lenient"):
        read(data)
    monkeypatch.setattr(gpuaug.limits, "lenient", True)
    with pytest.warns(GpuaugWarning):
        np.testing.assert_array_equal(read(data), RGB)


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lost_more_is_refused(route, kind):
    data = JPEGS[kind]
    segments = [found.start() for found in re.compile(b"\xff[\xda\xc4]").finditer(data, 700)]
    near_segments = [at + offset for at in segments for offset in (0, 1, 2, 4, 10, 14)]
    for length in [*range(len(data) - 30, len(data) - 2), *near_segments]:
        with pytest.raises(BadSample, match=r"truncated.*limits\.lenient"):
            patch(data[:length], window=(0, 0, 1, 1))


@pytest.mark.parametrize("ending", [b"", bytes(40)], ids=["cut", "zeroed"])
def test_a_png_that_lost_only_its_closing_chunk_loads(route, ending):
    np.testing.assert_array_equal(read(PNG[:-12] + ending), RGB)


def test_a_png_loads_as_long_as_every_row_is_there(route):
    # After the rows come their checksum, the chunk's, and the closing chunk.
    for lost in range(1, 21):
        np.testing.assert_array_equal(read(PNG[:-lost]), RGB)
    with pytest.raises(BadSample, match=r"truncated.*limits\.lenient"):
        patch(PNG[:-21], window=(0, 0, 1, 1))


def test_a_tiff_that_lost_its_description_is_truncated():
    with pytest.raises(BadSample, match="truncated"):
        read_header(saved(RGB, "TIFF", compression="tiff_lzw")[:2000])


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def halved(data):
    return data[: len(data) * 2 // 3]


@pytest.mark.parametrize(
    ("sound", "damage", "rows"),
    [
        (PNG, lambda data: flipped(data, -14), np.s_[:]),
        (PNG, lambda data: flipped(data, -18), np.s_[:]),
        (PNG, halved, np.s_[:24]),
        (JPEG, halved, np.s_[:8]),
        (TIFF, halved, np.s_[:24]),
        (written(tifffile.imwrite, RGB, compression="zlib", rowsperstrip=4), halved, np.s_[:24]),
        (written(np.save, RGB), halved, np.s_[:24]),
        (saved(RGB, "BMP"), halved, np.s_[24:]),
        (saved(RGB, "GIF"), halved, np.s_[:1]),
    ],
    ids=["crc", "adler", "png", "jpeg", "tiff", "strips", "npy", "bmp", "gif"],
)
def test_lenient_reading_keeps_what_is_left(sound, damage, rows, monkeypatch):
    with pytest.raises(BadSample, match=r"gpuaug\.limits\.lenient = True"):
        read(damage(sound))
    monkeypatch.setattr(gpuaug.limits, "lenient", True)
    with pytest.warns(GpuaugWarning, match="loaded as it is"):
        found = read(damage(sound))
    assert found.shape == RGB.shape
    np.testing.assert_array_equal(found[rows], read(sound)[rows])


@pytest.mark.filterwarnings("ignore")
def test_a_progressive_file_cut_anywhere_loads_leniently(lenient):
    data = JPEGS["progressive"]
    for length in range(400, len(data), 7):
        assert read(data[:length]).shape == RGB.shape


def test_lenient_reading_needs_something_to_read(lenient):
    for data in (b"", PNG[:40], JPEG[:100], saved(RGB, "BMP")[:60]):
        with pytest.raises(BadSample):
            read(data)


@needs_libjpeg
@pytest.mark.parametrize("cache", [None, "ram"])
def test_a_dataset_loads_leniently_and_names_the_file(tmp_path, backend, cache, monkeypatch):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/holed.jpg").write_bytes(HOLED)
    dataset = gpuaug.datasets.ImageFolder(tmp_path)
    with pytest.raises(gpuaug.SampleError, match=r"holed\.jpg.*limits\.lenient"):
        load(dataset, cache=cache)
    monkeypatch.setattr(gpuaug.limits, "lenient", True)
    with pytest.warns(GpuaugWarning, match=r"holed\.jpg"):
        images, _ = load(dataset, None, backend, cache=cache, dtype=torch.uint8)
    np.testing.assert_array_equal(images[0].permute(1, 2, 0), by_pillow(HOLED, "RGB"))


IN_A_SPAWNED_WORKER = """
import sys, numpy, gpuaug

class Eager(list):
    def __getitem__(self, index):
        return numpy.asarray(gpuaug.Image(super().__getitem__(index))).size

if __name__ == "__main__":
    gpuaug.limits.lenient = True
    print(*gpuaug.DataLoader(Eager(sys.argv[1:]), num_workers=1, multiprocessing_context="spawn"))
"""


def test_a_spawned_worker_is_lenient_too(tmp_path):
    (tmp_path / "cut.png").write_bytes(halved(PNG))
    (tmp_path / "main.py").write_text(IN_A_SPAWNED_WORKER)
    command = [sys.executable, tmp_path / "main.py", tmp_path / "cut.png"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert str(RGB.size) in done.stdout, done.stderr
    assert "cut.png" in done.stderr


def test_lenient_is_a_bool():
    with pytest.raises(ValueError, match="True or False"):
        gpuaug.limits.lenient = "no"


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


MACHINE_FAILURES = [MemoryError(), OSError(errno.EFBIG, os.strerror(errno.EFBIG))]


@pytest.mark.parametrize("error", [*MACHINE_FAILURES, EOFError(), ValueError()], ids=repr)
@pytest.mark.parametrize(
    ("data", "module", "kernel"),
    [(JPEG, libjpeg, "_decode"), (PNG, unfilter, "inflate_and_unfilter")],
    ids=["jpeg", "png"],
)
def test_a_kernel_that_fails_to_load_is_no_damage(data, module, kernel, error, monkeypatch):
    monkeypatch.setattr(module, kernel, failing(error))
    with pytest.raises(type(error)) as raised:
        read(data)
    assert raised.value is error


@pytest.mark.parametrize("error", MACHINE_FAILURES, ids=repr)
@pytest.mark.parametrize(
    ("data", "place"),
    [
        (TIFF, "tifffile.TiffPage.__init__"),
        (written(tifffile.imwrite, RGB, compression="zlib"), "tifffile.TiffPage.decode"),
        (saved(RGB, "BMP"), "PIL.BmpImagePlugin.BmpImageFile._open"),
        (saved(RGB, "BMP"), "PIL.ImageFile.ImageFile.load_prepare"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_machines_failure_in_a_library_is_never_skipped(data, place, error, monkeypatch):
    monkeypatch.setattr(place, failing(error))
    with pytest.raises(gpuaug.SampleError, match=type(error).__name__):
        load([gpuaug.Image(data), gpuaug.Image(RGB)], on_error="skip")


def test_a_failing_drive_under_a_pil_image_is_no_damage():
    file = io.BytesIO(saved(RGB, "BMP"))
    image = Image.open(file)
    file.read = failing(OSError(errno.EIO, "Input/output error"))
    with pytest.raises(OSError, match="Input/output"):
        from_pil(image, Reading("RGB"))


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Insufficient memory (case 4)", MemoryError),
        ("out of memory when reading image file", MemoryError),
        ("decoder jpeg2k not available", Misuse),
    ],
)
def test_a_librarys_words_for_other_failures_are_known(message, kind):
    assert type(explained("image", OSError(message))) is kind


def test_a_pillow_without_webp_is_named(monkeypatch):
    data = saved(RGB, "WEBP")
    monkeypatch.setattr(WebPImagePlugin, "SUPPORTED", False)
    with pytest.raises(Misuse, match="Pillow was built without WEBP"):
        read_header(data)


NIFTI = (348).to_bytes(4, "little") + bytes(340) + b"n+1\0" + bytes(99)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (bytes(128) + b"DICM" + bytes(99), r"DICOM.*gpuaug\.Image\(pydicom"),
        (b"v/1\1\2\0\0\0", r"OpenEXR.*gpuaug\.Image\(OpenEXR"),
        (NIFTI, r"NIfTI.*gpuaug\.Image\(nibabel"),
        (gzip.compress(NIFTI), r"NIfTI.*gpuaug\.Image\(nibabel"),
        (b"\x1c\2\0\0n+2\0\r\n\x1a\n", "NIfTI"),
        (gzip.compress(PNG), "gzip data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_for_another_library_says_how_to_wrap_its_array(data, words):
    with pytest.raises(BadSample, match=words):
        read_header(data)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"tile": (256, 256)}])
def test_a_tiff_is_freed_without_the_cycle_collector(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", noise(1000, 1000, 3), **options)
    load([gpuaug.Image(tmp_path / "a.tif")])
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(3):
            load([gpuaug.Image(tmp_path / "a.tif")])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 10**6
