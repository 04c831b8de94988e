import contextlib
import errno
import math
import os
import random
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
from typing import ClassVar

import fsspec
import pytest
from fsspec.implementations.cached import SimpleCacheFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from gpuaug._errors import BadSample, Misuse, StorageFailure
from gpuaug.codecs.limits import limits
from gpuaug.storage import exists, list_files, read_bytes
from gpuaug.storage.sources import remote
from gpuaug.storage.sources.reading import read_stamped


@pytest.fixture
def file(tmp_path):
    (tmp_path / "drive").mkdir()
    (path := tmp_path / "drive" / "my café.bin").write_bytes(b"content")
    return path


def test_every_spelling_of_a_local_path(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.parent))
    monkeypatch.chdir(file.parent)
    for source in (str(file), file, file.name, f"~/{file.name}", f"file://{file}", file.as_uri()):
        assert read_bytes(source) == b"content"
        assert exists(source)


def test_what_is_not_a_file_is_named_and_may_be_skipped(tmp_path, file):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    cases = {
        "missing": "no such file",
        "drive": "a folder",
        "pipe": "a pipe",
        "loop": "does not lead",
        "a\0b": "NUL",
        "x" * 300: "does not lead",
        f"drive/{file.name}/below": "no such file",
    }
    for name, problem in cases.items():
        with pytest.raises(BadSample, match=problem) as caught:
            read_bytes(f"{tmp_path}/{name}")
        assert type(caught.value) is BadSample
        assert caught.value.source == f"{tmp_path}/{name}"


def test_a_file_over_the_limit_is_refused(file, monkeypatch):
    monkeypatch.setattr(limits, "max_file_bytes", 6)
    with pytest.raises(BadSample, match="max_file_bytes"):
        read_bytes(str(file))


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT])
def test_errors_are_retried_until_they_last(file, drive, code):
    drive.errno = code
    drive.failures[str(file)] = 2
    state = random.getstate()
    assert read_bytes(str(file)) == b"content"
    assert random.getstate() == state
    drive.failures[str(file)] = math.inf
    with pytest.raises(StorageFailure, match=f"Errno {code}") as caught:
        read_bytes(str(file))
    assert caught.value.source == str(file)


def test_refused_access_is_neither_retried_nor_skipped(file, drive):
    drive.errno, drive.failures[str(file)] = errno.EACCES, math.inf
    with pytest.raises(StorageFailure, match="permissions"):
        read_bytes(str(file))
    assert len(drive.opened) == 1


def test_short_reads_are_completed_and_a_lost_end_is_a_failure(file, monkeypatch):
    read = os.read
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", lambda descriptor, count: read(descriptor, min(count, 3)))
        assert read_bytes(str(file)) == b"content"
        patch.setattr(os, "read", lambda descriptor, count: b"")
        with pytest.raises(StorageFailure, match="0 of 7 bytes"):
            read_bytes(str(file))


def test_listing_follows_links_without_looping(tmp_path):
    (tmp_path / "root/a").mkdir(parents=True)
    (tmp_path / "root/a/1").touch()
    (tmp_path / "root/0").touch()
    (tmp_path / "root/b").symlink_to("a")
    (tmp_path / "root/a/up").symlink_to("..")
    (tmp_path / "root/broken").symlink_to("nowhere")
    os.mkfifo(tmp_path / "root/pipe")
    assert list(list_files(f"{tmp_path}/root/")) == ["0", "broken", "a/1", "b/1"]
    assert not exists(f"{tmp_path}/nothing")
    with pytest.raises(BadSample, match="nothing: there is no such"):
        list(list_files(f"{tmp_path}/nothing"))


def test_urls_go_through_fsspec(tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{root}/a/1": b"one", f"{root}/2": b"two"})
    assert {name: read_bytes(f"{root}/{name}") for name in list_files(root)} == {
        "2": b"two",
        "a/1": b"one",
    }
    assert exists(f"{root}/a")
    assert not exists(f"{root}/3")
    with pytest.raises(BadSample, match="a folder"):
        read_bytes(f"{root}/a")
    with pytest.raises(Misuse, match="install the package"):
        read_bytes("nonsense://a/b")


class Bucket(MemoryFileSystem):
    """Asks for a whole file's size before reading it, as s3fs does, and notes its requests."""

    protocol = ("bucket", "s3")
    requests: ClassVar = []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def info(self, path, **options):
        self.requests.append("HEAD")
        return super().info(path, **options)

    def cat_file(self, path, start=None, end=None, **options):
        if start is None and end is None:
            self.info(path)
        self.requests.append("GET")
        return super().cat_file(path, start, end, **options)


def test_an_image_on_s3_costs_one_request(tmp_path, monkeypatch):
    fsspec.register_implementation("bucket", Bucket)
    monkeypatch.setattr(remote, "_FIRST_RANGE", 5)
    root = f"bucket://{tmp_path.name}"
    files = {"empty": b"", "small": b"1234", "exact": b"12345", "large": b"123456"}
    Bucket().pipe({f"{root}/{name}": data for name, data in files.items()})
    Bucket.requests.clear()
    assert (read_bytes(f"{root}/small"), Bucket.requests) == (b"1234", ["GET"])
    Bucket.requests.clear()
    assert (read_stamped(f"{root}/small")[0], Bucket.requests) == (b"1234", ["HEAD", "GET"])
    assert {name: read_bytes(f"{root}/{name}") for name in files} == files
    monkeypatch.setattr(limits, "max_file_bytes", 3)
    for name, problem in {"": "a folder", "/none": "no such", "/small": "max_file_bytes"}.items():
        with pytest.raises(BadSample, match=problem):
            read_bytes(root + name)


@contextlib.contextmanager
def with_none_of(kind):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("where", ["path", "zip", "http", "fsspec"])
def test_running_out_of_descriptors_is_named_and_never_skipped(file, tmp_path, where):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = {
            "path": str(file),
            "zip": shutil.make_archive(tmp_path / "d", "zip", file.parent) + f"/{file.name}",
            "http": f"http://127.0.0.1:{server.getsockname()[1]}/a",
            "fsspec": f"local://{file}",
        }[where]
        with (
            pytest.raises(StorageFailure, match=r"file descriptors.*ulimit -n"),
            with_none_of(resource.RLIMIT_NOFILE),
        ):
            read_bytes(source)


@pytest.mark.parametrize(
    ("code", "cause"), [(errno.ENOSPC, "full"), (errno.EDQUOT, "full"), (errno.ENOMEM, "memory")]
)
def test_a_full_machine_is_not_blamed_on_the_file(file, drive, code, cause):
    drive.errno, drive.failures[str(file)] = code, math.inf
    with pytest.raises(StorageFailure) as caught:
        read_bytes(str(file))
    assert cause in caught.value.problem


@pytest.mark.parametrize("folder", [None, "."])
def test_a_read_that_cannot_write_its_copy_is_not_blamed_on_the_file(file, monkeypatch, folder):
    monkeypatch.chdir(file.parent.parent)
    monkeypatch.setattr(tempfile, "tempdir", folder)
    monkeypatch.setattr(SimpleCacheFileSystem, "cachable", False)
    with (
        pytest.raises(StorageFailure, match="is full"),
        with_none_of(resource.RLIMIT_FSIZE),
    ):
        read_bytes(f"simplecache::file://{file}")


def test_local_reads_load_no_network_library(file):
    code = (
        "import sys, gpuaug.storage as s; s.read_bytes(sys.argv[1]);"
        "assert not {'fsspec', 'aiohttp', 'gpuaug.storage.sources.web'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, str(file)], check=True)
