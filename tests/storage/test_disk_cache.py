import errno
import hashlib
import multiprocessing
import os
import resource
import signal
import zlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from gpuaug._errors import BadSample, GpuaugWarning
from gpuaug.storage import Cache, Store
from gpuaug.storage.cache import disk as disk_cache
from gpuaug.storage.cache.disk import DiskCache
from tests.storage.helpers import encode, noise, one_pass, pixels_of, write_images

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

PICTURES = [noise(number) for number in range(8)]


@pytest.fixture
def paths(tmp_path):
    return write_images(tmp_path / "drive", 8, kind="BMP")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.rglob("*.entry"))


def files_read_in_a_run(cache, sources):
    store = Store(cache)
    np.testing.assert_array_equal(one_pass(store, sources), PICTURES)
    store.close()
    return store.counters().files_read


def exit_codes(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_a_later_run_opens_no_source(paths, folder, drive):
    assert files_read_in_a_run(Cache(dir=folder), paths) == 8
    drive.opened.clear()
    assert files_read_in_a_run(Cache(dir=folder), paths) == 0
    assert drive.opened == []


def test_the_default_folder_is_in_gpuaugs_home(paths, folder, monkeypatch):
    monkeypatch.setenv("GPUAUG_HOME", str(folder))
    assert [files_read_in_a_run("disk", paths) for _ in range(2)] == [8, 0]
    assert len(entries(folder)) == 8


def test_an_entry_built_from_the_documented_layout_is_read(paths, folder):
    """Version 1 is promised to stay readable: never change this test to suit the code."""
    found = os.stat(paths[0])
    stamp = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}".encode()
    data = encode(noise(99))
    key = hashlib.sha256(paths[0].encode())
    entry = folder / "gpuaug-files-v1" / key.hexdigest()[:2] / f"{key.hexdigest()}.entry"
    entry.parent.mkdir(parents=True)
    entry.write_bytes(
        bytes([0x47, 0x50, 0x55, 0x41, 0x55, 0x47, 0, 1])
        + key.digest()
        + zlib.crc32(stamp + data).to_bytes(4, "little")
        + len(stamp).to_bytes(4, "little")
        + len(data).to_bytes(8, "little")
        + stamp
        + data
    )
    np.testing.assert_array_equal(pixels_of(Store(Cache(dir=folder)), paths[0]), noise(99))


def test_damaged_entries_are_replaced(paths, folder):
    files_read_in_a_run(Cache(dir=folder), paths)
    empty, cut, flipped, longer, swapped, sound, *_ = entries(folder)
    data = flipped.read_bytes()
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-1])
    flipped.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    longer.write_bytes(longer.read_bytes() + b"\0")
    swapped.write_bytes(sound.read_bytes())
    (folder / "gpuaug-files-v1/usage").write_bytes(b"nonsense")
    assert [files_read_in_a_run(Cache(dir=folder), paths) for _ in range(2)] == [5, 0]


def test_a_changed_or_deleted_source_is_noticed_at_once(paths, folder):
    store = Store(Cache(dir=folder))
    one_pass(store, paths)
    Path(paths[0]).write_bytes(encode(noise(9), "BMP"))
    os.utime(paths[0], (1, 1))
    os.unlink(paths[1])
    np.testing.assert_array_equal(pixels_of(store, paths[0]), noise(9))
    with pytest.raises(BadSample, match="no such file"):
        pixels_of(store, paths[1])
    assert len(entries(folder)) == 8


def test_a_relative_path_names_the_same_entry(paths, folder, monkeypatch):
    files_read_in_a_run(Cache(dir=folder), paths)
    monkeypatch.chdir(Path(paths[0]).parent)
    assert files_read_in_a_run(Cache(dir=folder), [f"./{n}.bmp" for n in range(8)]) == 0


def test_a_url_is_checked_once_by_each_loader(paths, folder, server):
    urls = [f"{server.url}/drive/{n}.bmp?token=hunter2" for n in range(8)]
    files_read_in_a_run(Cache(dir=folder), urls)
    Path(paths[0]).write_bytes(encode(noise(9), "BMP"))
    os.utime(paths[0], (1, 1))
    store = Store(Cache(dir=folder))
    for _ in range(3):
        np.testing.assert_array_equal(one_pass(store, urls), [noise(9), *PICTURES[1:]])
    assert (server.count("GET"), server.count("HEAD")) == (9, 8)
    assert not any(b"hunter2" in entry.read_bytes() for entry in entries(folder))


def test_a_server_that_refuses_head_is_asked_for_one_byte(paths, folder, server):
    url = f"{server.url}/drive/0.bmp"
    DiskCache(folder).read(url)
    server.script.append(403)
    assert DiskCache(folder).read(url) == (Path(paths[0]).read_bytes(), True)


def test_a_url_with_no_version_is_trusted_by_its_own_loader_only(folder, server):
    server.script += [b"HTTP/1.0 200 OK\r\nContent-Length: 3\r\n\r\n" + b for b in (b"old", b"new")]
    first = DiskCache(folder)
    assert [first.read(server.url) for _ in range(2)] == [(b"old", False), (b"old", True)]
    assert DiskCache(folder).read(server.url) == (b"new", False)


def test_a_full_cache_keeps_what_it_has_and_notices_deletions(paths, folder):
    cache = Cache(dir=folder, disk=int(3.5 * os.path.getsize(paths[0])))
    files_read_in_a_run(cache, paths)
    kept = entries(folder)
    assert files_read_in_a_run(cache, paths) == 5
    assert entries(folder) == kept
    kept[0].unlink()
    assert [files_read_in_a_run(cache, paths) for _ in range(2)] == [6, 5]


def test_processes_share_one_folder_and_one_budget(tmp_path, folder):
    paths = write_images(tmp_path / "many", 200, (8, 8, 3), "BMP")

    def reader(order):
        def job():
            cache = DiskCache(folder, 40_000)
            for path in order * 2:
                assert cache.read(path)[0] == Path(path).read_bytes()

        return job

    assert exit_codes(reader(paths), reader(paths), reader(paths[::-1])) == [0, 0, 0]
    size = sum(entry.stat().st_size for entry in entries(folder))
    assert 39_500 < size <= 40_000
    assert int((folder / "gpuaug-files-v1/usage").read_text()) == size


def test_a_kill_in_mid_write_leaves_nothing_behind(paths, folder):
    def die_writing():
        # The kernel kills the process when the file reaches this size.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        DiskCache(folder).read(paths[0])

    assert exit_codes(die_writing) == [-signal.SIGXFSZ]
    assert [part.stat().st_size for part in folder.rglob("*.part")] == [1000]
    assert [files_read_in_a_run(Cache(dir=folder), paths) for _ in range(2)] == [8, 0]
    assert not list(folder.rglob("*.part"))


def test_a_full_disk_warns_and_the_run_goes_on(paths, folder, monkeypatch):
    DiskCache(folder).read(paths[0])
    create = disk_cache._create

    def fill_up(path):
        with create(path) as file:
            file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk_cache, "_create", fill_up)
    with pytest.warns(GpuaugWarning, match="No space left"):
        assert files_read_in_a_run(Cache(dir=folder), paths) == 7
    assert not list(folder.rglob("*.part"))


@pytest.mark.filterwarnings("error")
def test_a_moment_without_descriptors_does_not_end_the_caching(paths, folder):
    cache = DiskCache(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_cache, "_create", Mock(side_effect=OSError(errno.EMFILE, "Too many")))
        cache.read(paths[0])
    assert [cache.read(paths[0])[1] for _ in range(2)] == [False, True]


def test_an_unusable_folder_warns_and_the_run_goes_on(paths):
    with pytest.warns(GpuaugWarning, match="another folder"):
        assert files_read_in_a_run(Cache(dir=paths[0]), paths) == 8


def test_clearing_deletes_only_the_caches_own_files(paths, tmp_path):
    folder = tmp_path / "drive"
    files_read_in_a_run(Cache(dir=folder), paths)
    shard = entries(folder)[0].parent
    foreign = [shard / "notes.entry", shard.parent / "mine.txt", folder / f"{'0' * 64}.entry"]
    for file in foreign:
        file.write_text("mine")
    (link := shard / f"{shard.name}{'0' * 62}.entry").symlink_to(paths[0])
    assert DiskCache(folder).clear()[0] == 8
    assert [file.read_text() for file in foreign] == ["mine"] * 3
    assert link.is_symlink()
    assert files_read_in_a_run(Cache(dir=folder), paths) == 8
