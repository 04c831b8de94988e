"""A crop of a large TIFF or .npy file reads, decodes and holds little more than the crop."""

import math
import os
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import tifffile
import torch

import gpuaug
from gpuaug import transforms as T
from gpuaug._errors import BadSample, StorageFailure
from gpuaug.codecs.limits import limits
from gpuaug.codecs.types import Reading
from gpuaug.storage import Cache, Store, ranged
from gpuaug.storage.opened import EncodedImage
from tests.storage.helpers import RGB, UNCHANGED, noise

WINDOW = 700, 300, 764, 348
on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="It asks Linux.")


def tiff(axes=None, **options):
    def write(path, pixels):
        tifffile.imwrite(path, pixels.transpose(axes) if axes else pixels, **options)

    return write


def npy(change=np.asarray):
    def write(path, pixels):
        with open(path, "wb") as file:
            np.save(file, change(pixels))

    return write


def in_time(**options):
    def write(path, pixels):
        planes = pixels.transpose(2, 0, 1)
        stack = np.stack([planes, planes[::-1]], 1)
        tifffile.imwrite(
            path, stack, photometric="minisblack", metadata={"axes": "CZYX"}, **options
        )

    return write


def volume(path, pixels):
    stack = np.stack([pixels, pixels[::-1], pixels])
    tifffile.imwrite(path, stack, volumetric=True, tile=(2, 32, 48), photometric="rgb")


FIRST, GREY, TILES = (2, 0, 1), {"photometric": "minisblack"}, {"tile": (32, 48)}
PLANAR = {"photometric": "rgb", "planarconfig": "separate"}
# How to write (H, W, 3) pixels, and the channel axis to read them with.
LAYOUTS = {
    "one strip": (tiff(), None),
    "big-endian": (tiff(byteorder=">", rowsperstrip=7), None),
    "compressed strips": (tiff(compression="zlib", predictor=True, rowsperstrip=7), None),
    "tiles": (tiff(**TILES), None),
    "BigTIFF": (tiff(bigtiff=True, byteorder=">", compression="zstd", **TILES), None),
    "planar": (tiff(FIRST, **PLANAR), None),
    "planar strips": (tiff(FIRST, compression="zlib", rowsperstrip=7, **PLANAR), None),
    "planar tiles": (tiff(FIRST, compression="lzw", **PLANAR, **TILES), None),
    "volume": (volume, None),
    "pages": (tiff(FIRST, **GREY), 0),
    "tiled pages": (tiff(FIRST, metadata=None, compression="zlib", **GREY, **TILES), 0),
    "a page a row": (tiff(**GREY), -1),
    "a compressed page a row": (tiff(compression="zlib", **GREY), -1),
    "ImageJ": (tiff(FIRST, imagej=True, truncate=True, metadata={"axes": "CYX"}), None),
    "slices": (in_time(), None),
    "OME": (in_time(ome=True, compression="zlib", **TILES), None),
    "npy": (npy(), None),
    "npy big-endian": (npy(lambda pixels: pixels.astype(">u2")), None),
    "npy Fortran": (npy(np.asfortranarray), None),
    "npy first": (npy(lambda pixels: pixels.transpose(FIRST).copy()), 0),
    "npy first Fortran": (npy(lambda pixels: np.asfortranarray(pixels.transpose(FIRST))), 0),
}


@pytest.fixture(scope="module")
def scene():
    """Just large enough to be left in storage."""
    return noise(0, (1200, 1300, 3))


@pytest.fixture
def large(tmp_path, scene):
    tifffile.imwrite(path := tmp_path / "scene.tif", scene, tile=(64, 64))
    return str(path)


def cut(pixels, window=WINDOW):
    return pixels[window[1] : window[3], window[0] : window[2]]


def window_of(opened, window=WINDOW):
    patch = opened.patch(window)
    x, y = patch.left, patch.top
    return cut(patch.pixels, (window[0] - x, window[1] - y, window[2] - x, window[3] - y))


def read_by_the_process():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


def centre(dataset, **options):
    crop = T.CenterCrop((48, 64))
    return gpuaug.DataLoader(dataset, transform=crop, backend="cpu", dtype=torch.uint8, **options)


CENTRE = 618, 576, 682, 624


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_window_of_any_layout_is_exact_and_a_small_one_is_cheap(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(ranged, "LARGE_BYTES", 0)
    monkeypatch.setattr(ranged, "_BATCH_BYTES", 50_000)
    write, axis = LAYOUTS[layout]
    pixels = np.random.default_rng(0).integers(0, 2**16, (301, 403, 3), np.uint16)
    write(path := tmp_path / "no suffix", pixels)
    reading, store = Reading("unchanged", channel_axis=axis), Store()
    opened = store.request(str(path), reading).open()
    assert opened.patch((50, 40, 70, 50)).pixels.shape == (10, 20, 3)
    assert store.counters().bytes_read < path.stat().st_size / (3 if "a row" in layout else 8)

    windows = [(0, 0, 1, 1), (402, 300, 403, 301), (47, 31, 97, 65), (0, 9, 403, 290)]
    for each in (opened, store.request(path.read_bytes(), reading).open()):
        for window in [*windows, (5, 0, 399, 301), (0, 0, 403, 301)]:
            np.testing.assert_array_equal(window_of(each, window), cut(pixels, window), strict=True)


@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"ImageJ", "OME"}))
def test_a_cut_is_an_error_whatever_the_window(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(ranged, "LARGE_BYTES", 0)
    write, axis = LAYOUTS[layout]
    write(path := tmp_path / "no suffix", noise(0, (101, 133, 3)))
    os.truncate(path, path.stat().st_size * 2 // 5)
    reading, store = Reading("unchanged", channel_axis=axis), Store()
    with pytest.raises(BadSample, match=r"no suffix: .*(truncated|damaged)"):
        store.request(str(path), reading).open().patch((0, 0, 1, 1))


def test_an_imagej_file_that_has_lost_channels_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuaug._errors._already_said", set())
    LAYOUTS["ImageJ"][0](path := tmp_path / "a.tif", noise(0, (101, 133, 3)))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.warns(gpuaug.GpuaugWarning, match=r"a\.tif: .*3 channels.*truncated"):
        Store().request(str(path), UNCHANGED).open()


@pytest.mark.parametrize(
    "options", [{"compression": "jpeg"}, {"compression": "webp"}, {"compression": "png"}], ids=str
)
def test_tiles_coded_as_pictures_equal_tifffiles(options, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(0, (100, 130, 3)), **TILES, **options)
    opened, window = Store().request(str(path), RGB).open(), (40, 30, 130, 100)
    np.testing.assert_array_equal(window_of(opened, window), cut(tifffile.imread(path), window))


def test_tiles_that_a_sparse_file_leaves_out_hold_its_no_data_value(tmp_path):
    tiles = iter([noise(0, (16, 16)), None, None, noise(1, (16, 16))])
    options = {"shape": (32, 32), "dtype": np.uint8, "extratags": [(42113, "s", 0, "7")]}
    tifffile.imwrite(path := tmp_path / "a.tif", tiles, tile=(16, 16), **options)
    found = window_of(Store().request(str(path), UNCHANGED).open(), (8, 8, 24, 24))
    np.testing.assert_array_equal(found[..., 0], tifffile.imread(path)[8:24, 8:24])
    assert found[0, -1] == 7


@on_linux
@pytest.mark.parametrize("write", [npy(), tiff(), tiff(tile=(64, 64))], ids=["npy", "raw", "tiles"])
def test_shape_and_slices_read_and_hold_little(write, tmp_path, scene):
    write(path := tmp_path / "scene", scene)
    np.asarray(gpuaug.Image(path)[:8, :8])  # Imports and compiled kernels are read too.
    write(path := tmp_path / "other", scene)
    before = read_by_the_process()
    tracemalloc.start()
    try:
        leaf = gpuaug.Image(path)
        assert leaf.shape == scene.shape
        found = np.asarray(leaf[300:348, 700:764])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(peak, read_by_the_process() - before) < scene.nbytes / 10
    np.testing.assert_array_equal(found, cut(scene))


@on_linux
def test_the_loader_crops_images_masks_and_depth_and_keeps_no_descriptor(tmp_path):
    image = noise(0, (2100, 2100, 3))
    ids, depth = image[..., 0] % 4, image[..., 1].astype(np.float32)
    tifffile.imwrite(tmp_path / "image.tif", image, tile=(64, 64))
    tifffile.imwrite(tmp_path / "mask.tif", ids)
    np.save(tmp_path / "depth.npy", depth)
    sample = (
        gpuaug.Image(tmp_path / "image.tif"),
        gpuaug.Mask(tmp_path / "mask.tif", remap={id: 9 - id for id in range(4)}),
        gpuaug.Depth(tmp_path / "depth.npy"),
    )
    list(centre([sample]))
    descriptors, before = len(os.listdir("/proc/self/fd")), read_by_the_process()
    loader = centre([sample] * 2, batch_size=2)
    ((images, masks, depths),) = loader
    assert loader.stats().bytes_read <= read_by_the_process() - before < ids.nbytes / 2
    assert loader.stats().bytes_read >= 2 * 48 * 64 * 8
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    window = 1018, 1026, 1082, 1074
    np.testing.assert_array_equal(images[1].permute(1, 2, 0), cut(image, window))
    np.testing.assert_array_equal(masks[1].squeeze(), 9 - cut(ids, window))
    np.testing.assert_array_equal(depths[1].squeeze(), cut(depth, window))


def test_a_mask_is_not_blamed_for_a_window_in_which_only_alpha_varies(tmp_path):
    mask = np.zeros((2100, 2100, 2), np.uint8)
    mask[::2, :, 1] = 255
    np.save(path := tmp_path / "mask.npy", mask)
    with pytest.raises(BadSample, match="alpha channel"):
        Store().request(str(path), Reading("labels")).open().patch(WINDOW)
    mask[-1, -1, 0] = 1
    np.save(path, mask)
    assert not window_of(Store().request(str(path), Reading("labels")).open()).any()


@pytest.mark.parametrize("place", ["http", "fsspec", "tar", "zip", "remote zip"])
def test_remote_files_and_members_are_read_by_ranges(place, large, scene, tmp_path, server):
    with (
        tarfile.open(tmp_path / "a.tar", "w") as tar,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as zip,
    ):
        tar.add(large, "in/scene.tif")
        zip.write(large, "in/scene.tif")
    source = {
        "http": f"{server.url}/scene.tif",
        "fsspec": f"local://{large}",
        "remote zip": f"{server.url}/a.zip/in/scene.tif",
    }.get(place, f"{tmp_path}/a.{place}/in/scene.tif")
    store = Store()
    opened = store.request(source, RGB).open()
    np.testing.assert_array_equal(window_of(opened), cut(scene))
    assert 0 < store.counters().bytes_read < scene.nbytes / 10
    assert server.count("GET") < 10
    np.testing.assert_array_equal(opened.patch().pixels, scene)


def test_what_has_no_ranges_is_read_whole(large, scene, tmp_path, server):
    server.has_ranges = False
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as zip:
        zip.write(large, "scene.tif")
    for source in (f"{server.url}/scene.tif", f"{tmp_path}/a.zip/scene.tif"):
        np.testing.assert_array_equal(window_of(Store().request(source, RGB).open()), cut(scene))


def test_small_remote_files_are_not_asked_for_their_size_for_long(
    large, tmp_path, server, monkeypatch
):
    monkeypatch.setattr(ranged, "_MOST_IDLE_QUESTIONS", 2)
    np.save(tmp_path / "small.npy", noise(0))
    store = Store()
    for name in ["small.npy"] * 5 + ["scene.tif"]:
        store.request(f"{server.url}/{name}", RGB).open()
    assert server.count("HEAD") == 2
    assert store.request(f"{server.url}/scene.tif", RGB).open().encoded is None


@pytest.mark.parametrize("change", ["cut", "replaced", "removed"])
def test_a_file_that_changes_after_its_header_is_a_named_error(change, large, scene):
    opened = Store().request(large, RGB).open()
    if change == "cut":
        os.truncate(large, 10_000)
    elif change == "replaced":
        tifffile.imwrite(large, ~scene, tile=(64, 64))
        os.utime(large, (1, 1))
    else:
        os.remove(large)
    problem = "there is no such file" if change == "removed" else "the file changed"
    for window in (WINDOW, None):
        with pytest.raises(BadSample, match=rf"scene\.tif: {problem}") as caught:
            opened.patch(window)
        assert not isinstance(caught.value, StorageFailure)


def test_a_failing_drive_is_tried_again_and_never_taken_for_damage(tmp_path, scene, drive):
    os.mkdir(drive.folder)
    tifffile.imwrite(path := f"{drive.folder}/a.tif", scene, tile=(64, 64))
    store = Store()  # One that is closed tries nothing again.
    opened = store.request(path, RGB).open()
    drive.failures[path] = 2
    np.testing.assert_array_equal(window_of(opened), cut(scene))
    unparsed, _ = ranged.read_or_open(path)
    drive.failures[path] = math.inf
    for use in (lambda: opened.patch(WINDOW), lambda: EncodedImage(path, unparsed, RGB)):
        with pytest.raises(StorageFailure, match=r"a\.tif: storage failed"):
            use()


def test_a_cut_file_can_be_loaded_leniently(tmp_path, scene, monkeypatch):
    np.save(path := tmp_path / "a.npy", scene)
    os.truncate(path, 4_300_000)
    monkeypatch.setattr(limits, "lenient", True)
    with pytest.warns(gpuaug.GpuaugWarning, match="truncated"):
        np.testing.assert_array_equal(window_of(Store().request(str(path), RGB).open()), cut(scene))


@pytest.mark.parametrize("cache", [None, "ram"])
@pytest.mark.parametrize("name", ["max_pixels", "max_decoded_bytes"])
@pytest.mark.filterwarnings("ignore:The dataset does not fit")
def test_limits_judge_the_window(name, cache, large, scene, monkeypatch):
    monkeypatch.setattr(limits, name, 100_000)
    monkeypatch.setattr(limits, "max_file_bytes", 100_000)
    (batch,) = centre([gpuaug.Image(large)], cache=cache)
    np.testing.assert_array_equal(batch[0].permute(1, 2, 0), cut(scene, CENTRE))
    with pytest.raises(gpuaug.SampleError, match=rf"scene\.tif.*limits\.{name}.*crop"):
        list(gpuaug.DataLoader([gpuaug.Image(large)], cache=cache))


@pytest.mark.parametrize("tier", ["ram", "disk"])
@pytest.mark.parametrize("fits", [True, False])
def test_a_cache_takes_the_whole_only_where_it_fits(tier, fits, large, scene, tmp_path):
    folder = {"dir": tmp_path / "cache"} if tier == "disk" else {}
    store = Store(Cache(**{tier: "20MB" if fits else "1MB"}, **folder))
    for window in (WINDOW, CENTRE):
        found = window_of(store.request(large, RGB).open(), window)
        np.testing.assert_array_equal(found, cut(scene, window))
    assert store.counters().cache_hits == fits
    assert round(store.counters().bytes_read / scene.nbytes, 1) <= (1.1 if fits else 0)


def test_files_are_read_ahead_whole_while_most_of_each_is_needed(large, scene):
    store = Store()

    def read_before_the_window_is_known(window):
        before = store.counters().bytes_read
        opened = store.request(large, RGB).open()
        ahead = store.counters().bytes_read - before
        np.testing.assert_array_equal(window_of(opened, window), cut(scene, window))
        return ahead > scene.nbytes

    most = [read_before_the_window_is_known((9, 9, 1290, 1190)) for _ in range(5)]
    little = [read_before_the_window_is_known(WINDOW) for _ in range(4)]
    assert (most[0], most[-1], little[0], little[-1]) == (False, True, True, False)
