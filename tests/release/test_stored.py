"""The loader states and the disk cache that each release wrote still open."""

import hashlib
import os
import shutil
import struct
import threading
import zipfile
import zlib
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.release.bucket import SIZE, URLS, bitmap, fill_bucket, load_through_cache
from tests.release.record import RECORDS, RELEASES, read
from tests.release.samples import pixels
from tests.release.states import RUNS, over_shards, resume
from tests.release.summaries import differences


@pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")
@pytest.mark.parametrize(
    ("release", "name"), [(one, name) for one in RELEASES for name in read(one, "states")]
)
def test_a_saved_state_resumes(release, name):
    saved = read(release, "states")[name]
    assert differences(resume(RUNS[name], saved["state"]), saved["rest"]) == []


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("etag", "shown"), [("first", [0, 1]), ("second", [2, 3])])
def test_a_recorded_cache_is_used_until_its_sources_change(release, etag, shown, tmp_path):
    # The bucket now holds other pictures, so the first two can come only from the cache.
    fill_bucket([2, 3], etag)
    cache = shutil.copytree(RECORDS / release / "cache", tmp_path / "cache")
    assert_array_equal(load_through_cache(URLS, cache), [pixels(index, SIZE) for index in shown])


LATER_RELEASES = [release for release in RELEASES if release != "0.1.0"]


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_a_recorded_compact_cache_is_used(release, tmp_path):
    fill_bucket([0, 1])
    expected = load_through_cache(URLS, tmp_path / "new", quality=100)
    fill_bucket([2, 3])
    cache = shutil.copytree(RECORDS / release / "compact", tmp_path / "cache")
    # Another release of libjpeg may round a level otherwise.
    assert_allclose(np.int16(load_through_cache(URLS, cache, quality=100)), expected, atol=1)


@pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")
@pytest.mark.parametrize("release", LATER_RELEASES)
def test_recorded_shards_open_and_resume(release):
    saved, run = read(release, "shards"), over_shards(RECORDS / release / "shards")
    assert differences(resume(run, saved["state"]), saved["rest"]) == []


def write_entry(folder, source, stamp, data):
    """An entry of version 1, as the manual lays it out."""
    key, body = hashlib.sha256(source.encode()).digest(), stamp.encode() + data
    path = folder / "gpuaug-files-v1" / key.hex()[:2] / f"{key.hex()}.entry"
    path.parent.mkdir(parents=True)
    sizes = struct.pack("<IIQ", zlib.crc32(body), len(body) - len(data), len(data))
    path.write_bytes(b"GPUAUG\0\1" + key + sizes + body)
    return path


def test_the_manual_lays_out_what_the_first_release_wrote(tmp_path):
    data = bitmap(1)
    path = write_entry(tmp_path, URLS[1], f"{len(data)} first", data)
    recorded = RECORDS / "0.1.0" / "cache" / path.relative_to(tmp_path)
    assert path.read_bytes() == recorded.read_bytes()


@pytest.fixture
def server(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def local_stamp(path):
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def test_entries_for_paths_archives_and_urls_are_used(tmp_path, server):
    """Their keys and stamps hold a folder, a port and a change time, which no record can fix."""
    file, archive = tmp_path / "0.bmp", tmp_path / "photos.zip"
    file.write_bytes(bitmap(0))
    with zipfile.ZipFile(archive, "w") as members:
        members.write(file, file.name)
    modified = formatdate(file.stat().st_mtime, usegmt=True)
    stamps = {
        str(file): local_stamp(file),
        f"{archive}/0.bmp": local_stamp(archive),
        f"{server}/0.bmp": f"{file.stat().st_size} {modified}",
    }
    for index, (source, stamp) in enumerate(stamps.items(), 1):
        write_entry(tmp_path / "cache", source, stamp, bitmap(index))
    loaded = load_through_cache(stamps, tmp_path / "cache")
    assert_array_equal(loaded, [pixels(index, SIZE) for index in (1, 2, 3)])
