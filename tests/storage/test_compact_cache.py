"""`Cache(quality=...)`, as a user meets it."""

import hashlib
import io
import json
import os
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from numpy.testing import assert_array_equal

import gpuaug
from gpuaug import Cache
from gpuaug import transforms as T
from gpuaug.bench.images import scene
from gpuaug.bench.loaders import Mapped, leaves
from gpuaug.storage import Store
from tests.storage.helpers import LABELS, RGB, UNCHANGED, encode, noise, pixels_of

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

SIZE = (120, 200)
WARP = T.Compose([T.RandomResizedCrop(24), T.RandomRotation(20)])


def photo(seed=0, size=SIZE):
    return np.asarray(scene(size, seed)[0])


def as_jpeg(pixels, quality=95):
    """Pillow's round trip, with no chroma subsampling."""
    data = encode(pixels, "JPEG", quality=quality, subsampling=0)
    return np.asarray(PIL.Image.open(io.BytesIO(data)))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "drive").mkdir()
    files = [[str(tmp_path / f"drive/{n}{kind}.png") for kind in ("", "-mask")] for n in range(4)]
    for number, pair in enumerate(files):
        for path, picture in zip(pair, scene(SIZE, number), strict=True):
            picture.save(path)
    return files


def loader_of(samples, cache, load=leaves, **options):
    options = {"dtype": torch.uint8, "seed": 0} | options
    return gpuaug.DataLoader(Mapped(samples, load), 2, cache=cache, **options)


def epoch(loader):
    """Each column of a pass, with the first epoch's draws."""
    loader.set_epoch(0)
    return [torch.cat(column).cpu().numpy() for column in zip(*loader, strict=True)]


def assert_same(ones, others):
    for one, other in zip(ones, others, strict=True):
        assert_array_equal(one, other)


def mean_gap(one, other):
    return np.abs(one.astype(float) - other).mean()


@pytest.mark.parametrize("quality", [95, 50])
def test_photographs_are_jpeg_of_that_quality_and_masks_exact(pairs, drive, quality):
    loader = loader_of(pairs, Cache(quality=quality))
    epoch(loader)
    drive.opened.clear()
    images, masks = epoch(loader)
    assert (drive.opened, loader.stats().cache_hits) == ([], 8)
    assert_array_equal(images.transpose(0, 2, 3, 1), [as_jpeg(photo(n), quality) for n in range(4)])
    assert_array_equal(masks, [np.asarray(PIL.Image.open(mask)) for _, mask in pairs])
    assert loader.stats().cached_bytes < (images.size + masks.size) / 3


def test_real_streets_take_under_a_sixth_and_stay_within_two_levels(shared_data):
    images = sorted((shared_data / "segmentation/images/val").iterdir())[:4]
    files = [(str(path), str(path).replace("/images/", "/masks/")) for path in images]
    loader = loader_of(files, Cache(quality=95))
    (images, masks), (true_images, true_masks) = epoch(loader), epoch(loader_of(files, None))
    assert mean_gap(images, true_images) < 2
    assert_array_equal(masks, true_masks)
    assert loader.stats().cached_bytes < (images.size + masks.size) / 6


@pytest.mark.parametrize("max_side", [None, 75])
def test_pixels_are_the_same_wherever_a_file_is_or_is_not_held(pairs, tmp_path, backend, max_side):
    def passes(**where):
        cache = Cache(quality=95, max_side=max_side, **where)
        with loader_of(pairs, cache, transform=WARP, **backend) as loader:
            return epoch(loader), epoch(loader), loader.stats().cache_hits

    first, second, hits = passes()
    assert hits == 8
    assert_same(first, second)
    on_disk = {"dir": tmp_path / "cache", "ram": False}
    for where, expected_hits in [({"ram": 0}, 0), (on_disk, 8), (on_disk, 16)]:
        *epochs, hits = passes(**where)
        assert hits == expected_hits
        assert_same(epochs[0], first)
        assert_same(epochs[1], first)


@pytest.mark.parametrize("max_side", [None, 75])
@pytest.mark.parametrize("size", [16, 64])
def test_crops_land_where_the_plain_cache_puts_them(pairs, backend, max_side, size):
    crop = T.RandomResizedCrop(size, scale=(0.2, 1))
    (images, masks), (true_images, true_masks) = (
        epoch(loader_of(pairs, Cache(ram=True, max_side=max_side, quality=q), transform=crop, **on))
        for q, on in ((100, backend), (None, {}))
    )
    assert mean_gap(images, true_images) < 2  # The bound between backends.
    assert_array_equal(masks, true_masks)


@pytest.mark.parametrize("max_side", [None, 1001])
def test_crops_of_a_mask_of_many_strips_are_the_plain_caches(max_side):
    data = encode(noise(0, (140, 160)).repeat(10, 0).repeat(10, 1) % 3)
    crop = T.Compose([T.RandomRotation(10), T.RandomZoom((0.5, 2)), T.RandomCrop(90)])

    def masks(quality):
        cache = Cache(ram=True, max_side=max_side, quality=quality)
        remapped = gpuaug.Mask(data, remap={0: 7, 1: 300, 2: 9})
        return epoch(loader_of([[remapped]] * 16, cache, lambda mask: (mask,), transform=crop))

    assert_same(masks(95), masks(None))


@pytest.mark.parametrize("max_side", [None, 500])
def test_only_the_window_is_decoded_and_it_knows_its_place(max_side):
    picture = np.zeros((1400, 1610), np.uint8)
    picture[1000:1100, 1200:1320] = 255
    store = Store(Cache(quality=95, max_side=max_side))
    for reading, data in (RGB, encode(picture)), (UNCHANGED, npy(picture.astype("f4"))):
        pixels_of(store, data, reading)
        patch = store.request(data, reading).open().patch((1100, 900, 1400, 1200), 8)
        weights = patch.pixels[..., 0].astype(float)
        y, x = (np.average(axis + 0.5, weights=weights) for axis in np.indices(weights.shape))
        found = patch.left + x * patch.step_x, patch.top + y * patch.step_y
        assert found == pytest.approx((1260, 1050), abs=0.5)
        assert patch.top > 0
        assert reading != RGB or (patch.left > 0 and 6 < patch.step_x <= 8)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("max_side", [None, 150])
def test_exif_orientation_is_applied_once(tmp_path, backend, kind, max_side):
    (exif := PIL.Image.Exif())[0x0112] = 6
    (path := tmp_path / "turned").write_bytes(encode(photo(), kind, exif=exif, quality=80))
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(path))
    if max_side:
        upright = upright.resize((90, 150), PIL.Image.BILINEAR).resize(SIZE, PIL.Image.BILINEAR)
    cache = Cache(tmp_path / "cache", quality=100, max_side=max_side)
    for _ in range(2):  # The second loader has only the entry on disk.
        (images,) = epoch(loader_of([[str(path)]], cache, **backend))
        assert mean_gap(images[0].transpose(1, 2, 0), np.asarray(upright)) < 1


def test_dali_decodes_the_entries_of_png_files(pairs, monkeypatch):
    pytest.importorskip("nvidia.dali")
    from gpuaug.backends import dali

    decoded, feeds = [], dali.feeds

    def watched(variant, job):
        inputs = feeds(variant, job)
        decoded.extend(bytes(file[:2]) for file in inputs.get("files", ()))
        return inputs

    monkeypatch.setattr(dali, "feeds", watched)
    loader = loader_of(pairs, Cache(quality=95), backend="dali", device="cpu")
    for _ in range(2):
        images, _ = epoch(loader)
        assert mean_gap(images.transpose(0, 2, 3, 1), [as_jpeg(photo(n)) for n in range(4)]) < 0.5
    assert decoded == [b"\xff\xd8"] * 8


def test_a_jpeg_is_coded_again_only_where_that_is_smaller():
    data = encode(photo(), "JPEG", quality=80)
    pixels = np.asarray(PIL.Image.open(io.BytesIO(data)))
    assert Store(Cache(quality=95)).request(data, RGB).open().encoded == data
    assert_array_equal(pixels_of(Store(Cache(quality=30)), data), as_jpeg(pixels, 30))


@pytest.mark.parametrize(
    ("dtype", "channels", "reading"),
    [
        ("u1", 1, UNCHANGED),
        ("u1", 4, UNCHANGED),
        ("u2", 3, RGB),
        ("f4", 1, UNCHANGED),
        ("u1", 1, LABELS),
        ("i4", 1, LABELS),
    ],
)
def test_all_else_is_exact_and_compressed(tmp_path, dtype, channels, reading):
    values = noise(0, (70, 50, channels)).repeat(10, 0).repeat(10, 1).astype(dtype)
    values *= 1 if dtype == "u1" else 251
    if dtype == "f4":
        values[3, :3, 0] = np.nan, np.inf, 1e-30
    (path := tmp_path / "values.npy").write_bytes(npy(values))
    for hits in (0, 1):
        store = Store(Cache(tmp_path / "cache", ram=True, quality=5))
        assert_array_equal(pixels_of(store, str(path), reading), values)
        assert store.counters().cache_hits == hits
        assert 0 < store.counters().cached_bytes < values.nbytes / 4


def test_depth_and_black_and_white_pictures_are_exact():
    grey, bits = noise(0, SIZE), noise(1, SIZE) > 127

    def load(depth, page):
        return gpuaug.Depth(depth), gpuaug.Image(page)

    depths, pages = epoch(loader_of([(encode(grey), encode(bits))], Cache(quality=5), load))
    assert_array_equal(depths[0, 0], grey)
    assert_array_equal(pages[0], [bits * 255] * 3)


def test_grey_pictures_and_those_too_long_for_jpeg():
    store, grey, long = Store(Cache(quality=95)), photo()[..., 0], noise(0, (1, 66_000, 3))
    assert_array_equal(
        pixels_of(store, encode(grey), RGB._replace(mode="L"))[..., 0], as_jpeg(grey)
    )
    assert_array_equal(pixels_of(store, encode(long)), long)


def test_a_damaged_file_fails_alone_and_is_not_kept(pairs, tmp_path, backend):
    bad = Path(pairs[1][0])
    bad.write_bytes(bad.read_bytes()[:5000] + bytes(2000) + bad.read_bytes()[7000:])
    cache = Cache(tmp_path / "cache", ram=True, quality=95)
    with pytest.raises(gpuaug.SampleError) as caught:
        epoch(loader_of(pairs, cache, **backend))
    assert (caught.value.index, caught.value.source) == (1, str(bad))
    with pytest.warns(gpuaug.GpuaugWarning):
        assert len(epoch(loader_of(pairs, cache, on_error="skip", **backend))[0]) == 3


def test_what_a_lenient_run_salvaged_does_not_reach_a_strict_one(pairs, tmp_path, monkeypatch):
    bad, cache = Path(pairs[0][0]), Cache(tmp_path / "cache", quality=95)
    bad.write_bytes(bad.read_bytes()[:-5000])
    monkeypatch.setattr(gpuaug.limits, "lenient", True)
    with pytest.warns(gpuaug.GpuaugWarning, match="lenient"):
        epoch(loader_of(pairs, cache))
    gpuaug.limits.lenient = False
    with pytest.raises(gpuaug.SampleError):
        epoch(loader_of(pairs, cache))


def entries(folder, version=2):
    return sorted(folder.glob(f"gpuaug-files-v{version}/*/*.entry"))


def test_a_disk_alone_takes_no_ram_and_reads_no_source_again(pairs, tmp_path, drive):
    epoch(loader_of(pairs, Cache(tmp_path / "cache", quality=95)))
    drive.opened.clear()
    epoch(later := loader_of(pairs, Cache(tmp_path / "cache", quality=95)))
    assert (drive.opened, later.stats().cache_hits, later.stats().cached_bytes) == ([], 8, 0)
    assert (len(entries(tmp_path / "cache", 1)), len(entries(tmp_path / "cache"))) == (0, 8)


def test_an_entry_on_disk_serves_only_its_own_settings_and_source(pairs, tmp_path):
    def read(reading=RGB, **settings):
        return pixels_of(Store(Cache(tmp_path / "cache", **settings)), pairs[0][0], reading)

    assert_array_equal(read(quality=20), as_jpeg(photo(), 20))
    assert_array_equal(read(quality=np.int64(95)), as_jpeg(photo()))
    assert read(quality=95, max_side=50).shape == (30, 50, 3)
    assert read(RGB._replace(mode="L"), quality=95).shape == (*SIZE, 1)
    assert_array_equal(read(), photo())
    Path(pairs[0][0]).write_bytes(encode(photo(7)))
    assert_array_equal(read(quality=95), as_jpeg(photo(7)))
    for entry in entries(tmp_path / "cache"):
        entry.write_bytes(entry.read_bytes()[:-300] + bytes(300))
    assert_array_equal(read(quality=95), as_jpeg(photo(7)))


def test_a_url_is_fetched_once_and_checked_once_by_each_loader(pairs, tmp_path, server):
    urls = [[path.replace(str(tmp_path), server.url) for path in pair] for pair in pairs]
    for checks in (0, 8):
        with loader_of(urls, Cache(tmp_path / "cache", quality=95)) as loader:
            assert_same(epoch(loader), epoch(loader))
        assert (server.count("GET"), server.count("HEAD")) == (8, checks)


def test_plain_copies_are_read_and_share_the_budget(pairs, tmp_path, drive):
    folder = tmp_path / "cache"
    epoch(loader_of(pairs, Cache(folder)))
    drive.opened.clear()
    used = sum(map(os.path.getsize, entries(folder, 1)))
    with pytest.warns(gpuaug.GpuaugWarning, match="plain copies.*gpuaug cache clear"):
        refused = epoch(loader_of(pairs, Cache(folder, used + 10, quality=95)))
    assert entries(folder) == []
    assert_same(epoch(loader_of(pairs, Cache(folder, 2 * used, quality=95))), refused)
    assert (drive.opened, len(entries(folder))) == ([], 8)


def test_version_2_is_as_the_manual_lays_it_out(tmp_path):
    """The entry is written here and holds other values than its file, so only it can be read."""
    (path := tmp_path / "depth.png").write_bytes(encode(np.zeros((3, 4), np.uint16)))
    values = np.arange(12, dtype="<u2").reshape(3, 4, 1) * 5000
    strips = []
    for strip in values[:2], values[2:]:
        planes = np.frombuffer(strip.tobytes(), np.uint8).reshape(-1, 2).T.ravel()
        strips.append(imagecodecs.zstd_encode(np.diff(planes, prepend=np.uint8(0))))
    source = {"format": "PNG", "height": 3, "width": 4, "channels": 1, "dtype": "<u2"}
    source |= {"orientation": 1, "plain_jpeg": False, "one_bit": False}
    stored = {"shape": [3, 4, 1], "dtype": "<u2", "steps": [1, 1], "strip_rows": 2}
    stored["ends"] = [len(strips[0]), len(b"".join(strips))]
    text = json.dumps({"source": source, "stored": stored}).encode()
    data = struct.pack("<I", len(text)) + text + b"".join(strips)
    status = path.stat()
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
    key = hashlib.sha256(f'{path}\0["unchanged", null, null, null, 95, null, false]'.encode())
    entry = tmp_path / "gpuaug-files-v2" / key.hexdigest()[:2] / f"{key.hexdigest()}.entry"
    entry.parent.mkdir(parents=True)
    sizes = struct.pack("<IIQ", zlib.crc32(stamp + data), len(stamp), len(data))
    entry.write_bytes(b"GPUAUG\0\2" + key.digest() + sizes + stamp + data)
    assert_array_equal(pixels_of(Store(Cache(tmp_path, quality=95)), str(path), UNCHANGED), values)


@pytest.mark.gpu
@pytest.mark.parametrize("max_side", [None, 100])
def test_a_card_holds_the_same_pixels_decoded_and_ram_the_rest(pairs, max_side):
    def passes(**budgets):
        cache = Cache(quality=95, max_side=max_side, **budgets)
        with loader_of(pairs, cache, transform=WARP, backend="kornia", device="cuda") as loader:
            first = epoch(loader)
            assert_same(epoch(loader), first)
            return first, loader.stats()

    held, all_on_card = passes(device=True)
    assert all_on_card.cached_bytes > 4 * 4 * (60 * 100 if max_side else 120 * 200)
    for ram, hits in (None, range(1, 8)), (True, [8]):
        batches, stats = passes(device=all_on_card.cached_bytes // 2, ram=ram)
        assert_same(batches, held)
        assert stats.cache_hits in hits
