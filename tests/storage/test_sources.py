import errno
import math
import os
import random
import subprocess
import sys

import fsspec
import pytest

from gpuaug._errors import BadSample, Misuse, StorageFailure
from gpuaug.codecs.limits import limits
from gpuaug.storage import exists, list_files, read_bytes
from gpuaug.storage.failures import redact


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


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host/a@2x.jpg", "https://***@host/a@2x.jpg"),
        ("ftp://me:pa/ss@host/a", "ftp://***@host/a"),
        (
            "https://host:80/a@2x.jpg?id=7&X-Signature=ab",
            "https://host:80/a@2x.jpg?id=7&X-Signature=***",
        ),
        ("zip://a@2x.png::https://token@host/d.zip", "zip://a@2x.png::https://***@host/d.zip"),
        ("/data/me:you@home?key=1", "/data/me:you@home?key=1"),
    ],
)
def test_credentials_are_hidden_and_names_are_not(url, shown):
    assert redact(url) == shown


def test_local_reads_load_no_network_library(file):
    code = (
        "import sys, gpuaug.storage as s; s.read_bytes(sys.argv[1]);"
        "assert not {'fsspec', 'aiohttp', 'gpuaug.storage.sources.web'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, str(file)], check=True)
