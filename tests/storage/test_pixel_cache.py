import gc
import io
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

from gpuaug._errors import BadSample, GpuaugWarning
from gpuaug.codecs.types import Reading
from gpuaug.storage import Cache, Store, open_now
from gpuaug.storage.cache import tiers as tiers
from gpuaug.storage.cache.pixels import ENTRY_OVERHEAD
from tests.storage.helpers import (
    LABELS,
    RGB,
    UNCHANGED,
    encode,
    noise,
    one_pass,
    pixels_of,
    write_images,
)

ENTRY = 24 * 32 * 3 + ENTRY_OVERHEAD
# A device that is not the host, and that every machine has.
CARD = torch.device("cuda", 0)


@pytest.fixture
def paths(tmp_path):
    return write_images(tmp_path / "drive", 8)


@pytest.fixture
def default_budget_of_four(monkeypatch):
    monkeypatch.setattr(tiers, "_accounts", {})
    monkeypatch.setattr(tiers, "spare_memory", lambda: 8 * ENTRY)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("cache", ["ram", "device"])
def test_a_hit_touches_no_storage(paths, drive, cache):
    store = Store(cache, torch.device("cpu"))
    one_pass(store, paths)
    drive.opened.clear()
    np.testing.assert_array_equal(one_pass(store, paths[::-1]), [noise(7 - n) for n in range(8)])
    assert drive.opened == []
    size = sum(map(os.path.getsize, paths))
    assert store.counters() == (8, size, 8, 8, 0, 8 * ENTRY)


def test_a_full_cache_keeps_what_it_has(paths):
    store = Store(Cache(ram=3 * ENTRY + 100))
    one_pass(store, paths[:4])
    one_pass(store, paths[4:])
    np.testing.assert_array_equal(one_pass(store, paths), [noise(n) for n in range(8)])
    assert (store.counters().cache_hits, store.counters().cached_bytes) == (3, 3 * ENTRY)


@pytest.mark.usefixtures("default_budget_of_four")
@pytest.mark.parametrize("is_closed", [True, False])
def test_loaders_share_the_default_budget_until_one_ends(paths, is_closed):
    training, validation = Store("ram"), Store("ram")
    one_pass(training, paths[:3])
    one_pass(validation, paths[3:])
    assert (training.counters().cached_bytes, validation.counters().cached_bytes) == (
        3 * ENTRY,
        ENTRY,
    )
    if is_closed:
        training.close()
    else:
        del training
        gc.collect()
    one_pass(validation, paths[3:])
    assert validation.counters().cached_bytes == 4 * ENTRY


@pytest.mark.usefixtures("default_budget_of_four")
def test_a_budget_beyond_the_memory_is_warned_of():
    with pytest.warns(GpuaugWarning, match="Lower the budget"):
        Store(Cache(ram="1GB"))


def test_loaders_share_pixels_until_the_last_closes(paths):
    first, second = Store("ram"), Store("ram")
    pixels = weakref.ref(pixels_of(first, paths[0]))
    assert pixels_of(second, paths[0]) is pixels()
    first.close()
    assert pixels_of(second, paths[0]) is pixels()
    second.close()
    assert pixels() is None


def test_a_new_loader_sees_a_change_that_keeps_size_and_time(tmp_path):
    (path,) = write_images(tmp_path, 1, kind="BMP")
    old = Store("ram")
    pixels_of(old, path)
    before = os.stat(path)
    Path(path).write_bytes(encode(noise(9), "BMP"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(pixels_of(Store("ram"), path), noise(9))


def test_entries_are_keyed_by_content_and_reading():
    store = Store("ram")
    ids = noise(0, (4, 4)) % 2
    for _ in range(2):
        assert pixels_of(store, encode(ids)).shape == (4, 4, 3)
        np.testing.assert_array_equal(pixels_of(store, encode(ids), LABELS)[..., 0], ids)
        np.testing.assert_array_equal(pixels_of(store, encode(1 - ids), LABELS)[..., 0], 1 - ids)
        remapped = pixels_of(store, encode(ids), Reading("labels", ((0, 5), (1, 6))))
        np.testing.assert_array_equal(remapped[..., 0], ids + 5)
    assert store.counters()[2:4] == (4, 4)


@pytest.mark.parametrize("data", [encode(noise(0)), encode(noise(0), "JPEG"), npy(noise(0))])
def test_entries_keep_only_what_they_are_charged_for(data):
    owner = pixels = pixels_of(Store("ram"), data)
    while owner.base is not None:
        owner = owner.base
    assert owner.nbytes == pixels.nbytes


def test_threads_that_meet_on_one_file_are_charged_once(paths):
    store = Store("ram")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: pixels_of(store, path), sorted(paths * 16)))
    assert store.counters().cached_bytes == 8 * ENTRY


def test_a_damaged_file_is_named_and_not_kept(paths):
    Path(paths[0]).write_bytes(encode(noise(0))[:-400])
    store = Store("ram")
    with pytest.raises(BadSample) as caught:
        pixels_of(store, paths[0])
    assert (caught.value.source, store.counters().cached_bytes) == (paths[0], 0)


@pytest.mark.parametrize("max_side", [None, 40])
def test_pixels_do_not_depend_on_admission(max_side):
    data = encode(noise(0, (243, 325, 3)), "JPEG")
    refused = Store(Cache(ram=0, max_side=max_side)).request(data, RGB).open()
    admitted = Store(Cache(ram=True, max_side=max_side)).request(data, RGB).open()
    assert refused.encoded is admitted.encoded is None
    assert open_now(data, RGB).encoded == data
    one, other = refused.patch(None, 4), admitted.patch(None, 4)
    np.testing.assert_array_equal(one.pixels, other.pixels)
    assert one[1:] == other[1:]


@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("u2", 65535), ("f4", 1000)])
def test_max_side_antialiases_as_pillow_does(dtype, top):
    plane = (np.random.default_rng(0).random((61, 90)) * top).astype(dtype)
    image = Store(Cache(max_side=30)).request(npy(plane), UNCHANGED).open()
    patch = image.patch()
    expected = PIL.Image.fromarray(plane.astype("f4")).resize((30, 20), PIL.Image.BILINEAR)
    assert (image.header.height, image.header.width, patch.pixels.dtype) == (61, 90, dtype)
    assert patch[1:5] == (0, 0, 3, 61 / 20)
    # Bytes are rounded after each of the two directions.
    np.testing.assert_allclose(patch.pixels[..., 0], expected, atol=1 if dtype != "f4" else 0.01)


def test_max_side_keeps_places_after_a_reduced_decode():
    picture = np.zeros((403, 805, 3), np.uint8)
    picture[300:380, 700:780] = 255
    patch = (
        Store(Cache(max_side=50)).request(encode(picture, "JPEG", quality=98), RGB).open().patch()
    )
    weights = patch.pixels[..., 0].astype(float)
    y, x = (np.average(axis + 0.5, weights=weights) for axis in np.indices(weights.shape))
    assert max(weights.shape) == 50
    # A sixteenth of a stored pixel. Ignoring the decoder's padding would be off by nearly 3.
    assert (x * patch.step_x, y * patch.step_y) == pytest.approx((740, 340), abs=1)


def test_max_side_takes_the_nearest_label_and_never_enlarges():
    row = encode(np.arange(9, dtype=np.uint8)[None])
    assert pixels_of(Store(Cache(max_side=3)), row, LABELS).ravel().tolist() == [1, 4, 7]
    assert pixels_of(Store(Cache(max_side=30)), row, LABELS).shape == (1, 9, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("ram", "hits"), [(None, 2), (3 * ENTRY, 5)])
def test_the_device_fills_first_and_ram_only_if_asked(paths, ram, hits):
    store = Store(Cache(device=2 * ENTRY, ram=ram), CARD)
    one_pass(store, paths)
    second = one_pass(store, paths)
    assert [isinstance(pixels, torch.Tensor) for pixels in second] == [True] * 2 + [False] * 6
    assert (second[0].device, second[0].shape, second[0].is_contiguous()) == (
        CARD,
        (24, 32, 3),
        True,
    )
    assert store.counters().cache_hits == hits


@pytest.mark.gpu
def test_sixteen_bit_pixels_are_cached_on_the_host():
    store, data = Store("device", CARD), npy(np.full((4, 4), 40000, np.uint16))
    assert [pixels_of(store, data, UNCHANGED)[0, 0, 0] for _ in range(2)] == [40000] * 2
    assert store.counters().cache_hits == 1


@pytest.mark.gpu
def test_running_out_of_device_memory_ends_admission(paths, monkeypatch):
    store, attempts = Store("device", CARD), []
    pixels_of(store, paths[0])

    def exhausted(*_):
        attempts.append(1)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(tiers, "upload_all", exhausted)
    np.testing.assert_array_equal(one_pass(store, paths)[1:], [noise(n) for n in range(1, 8)])
    assert (len(attempts), store.counters().cache_hits, store.counters().cached_bytes) == (
        1,
        1,
        ENTRY,
    )


@pytest.mark.gpu
def test_pixels_on_a_card_are_ready_on_any_stream_and_are_freed(paths):
    gc.collect()
    before = torch.cuda.memory_allocated()
    store = Store("device", CARD)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            copies = [pixels.cpu().numpy() for pixels in one_pass(store, paths)]
            np.testing.assert_array_equal(copies, [noise(n) for n in range(8)])
    store.close()
    assert torch.cuda.memory_allocated() == before
