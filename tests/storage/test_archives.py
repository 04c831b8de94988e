import io
import os
import shutil
import tarfile
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuaug
from gpuaug._errors import BadSample, GpuaugWarning, Misuse
from gpuaug.codecs.limits import limits
from gpuaug.datasets import ImageFolder
from gpuaug.storage import exists, list_files, list_folders, read_bytes
from gpuaug.storage.sources import archives
from tests.storage.helpers import encode, noise

FILES = {
    "empty": b"",
    "cats/1.jpg": noise(1, 5000).tobytes(),
    "cats/é 2.jpg": b"abc" * 1000,
    "dogs/" + "long" * 40 + "/3.jpg": b"three",
}


def zipped(files=FILES, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.mkdir("cats")
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def tarred(files=FILES, mode="w", links=()):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
        for name, kind, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            archive.addfile(entry)
    return file.getvalue()


def contents(root):
    return {name: read_bytes(f"{root}/{name}") for name in list_files(root)}


@pytest.fixture(params=["zip", "tar"])
def kind(request):
    return request.param


@pytest.fixture
def pack(kind):
    return zipped if kind == "zip" else tarred


@pytest.fixture
def path(tmp_path, kind, pack):
    (path := tmp_path / f"data.{kind}").write_bytes(pack())
    return path


@pytest.mark.parametrize("where", ["local", "http", "memory"])
def test_members_are_listed_and_read_under_either_name(path, kind, where, server):
    name = {"local": str(path), "http": f"{server.url}/{path.name}", "memory": f"memory:/{path}"}[
        where
    ]
    if where == "memory":
        fsspec.filesystem("memory").pipe(name, path.read_bytes())
    cats = {"1.jpg": FILES["cats/1.jpg"], "é 2.jpg": FILES["cats/é 2.jpg"]}
    assert read_bytes(f"{name}/cats/1.jpg") == cats["1.jpg"]
    assert read_bytes(f"{kind}://cats/1.jpg::{name}") == cats["1.jpg"]
    assert contents(name) == contents(f"{kind}://::{name}") == FILES
    assert contents(f"{name}/cats") == contents(f"{kind}://cats::{name}") == cats
    assert read_bytes(name) == path.read_bytes()
    assert exists(f"{name}/dogs")
    assert not exists(f"{name}/birds")
    for member, problem in (("cats", "a folder"), ("cats/9.jpg", "no such file")):
        with pytest.raises(BadSample, match=problem):
            read_bytes(f"{name}/{member}")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zip_methods_whatever_the_archive_is_called(tmp_path, method):
    (tmp_path / "data").write_bytes(zipped(method=method))
    assert contents(f"{tmp_path}/data") == FILES


def test_empty_folders_are_listed_as_on_disk(tmp_path, kind):
    for folder in ("a", "b", "c/deep/er"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    (tmp_path / "data/a/1.jpg").write_bytes(b"one")
    for root in (f"{tmp_path}/data", shutil.make_archive(tmp_path / "d", kind, tmp_path / "data")):
        assert list_folders(root) == ["a", "b", "c"]
        assert (list_folders(f"{root}/b"), list_folders(f"{root}/c")) == ([], ["deep"])
        assert contents(root) == {"a/1.jpg": b"one"}
        assert exists(f"{root}/b")
        with pytest.raises(BadSample, match="a folder"):
            read_bytes(f"{root}/b")


def test_a_zip_member_with_a_long_header(tmp_path):
    entry = zipfile.ZipInfo("a")
    entry.extra = b"\x99\x99\xe8\x03" + bytes(1000)
    (tmp_path / "a.zip").write_bytes(zipped({entry: b"data"}))
    assert read_bytes(f"{tmp_path}/a.zip/a") == b"data"


def test_a_folder_named_like_an_archive_is_a_folder(tmp_path, server):
    (tmp_path / "a.zip").mkdir()
    (tmp_path / "a.zip/1").write_bytes(b"one")
    assert contents(f"{tmp_path}/a.zip") == contents(f"{server.url}/a.zip") == {"1": b"one"}


def test_links_in_a_tar_lead_to_members_only(tmp_path):
    (tmp_path / "outside").write_bytes(b"not in the archive")
    links = [
        ("hard", tarfile.LNKTYPE, "./a/1"),
        ("b/soft", tarfile.SYMTYPE, "../hard"),
        ("out", tarfile.SYMTYPE, str(tmp_path / "outside")),
    ]
    (tmp_path / "a.tar").write_bytes(tarred({"a/1": b"one"}, links=links))
    assert contents(f"{tmp_path}/a.tar") == dict.fromkeys(["a/1", "hard", "b/soft"], b"one")


def test_threads_share_one_index_until_the_archive_changes(path, pack, monkeypatch):
    built, read_index = [], archives.read_index
    monkeypatch.setattr(archives, "read_index", lambda *a: built.append(1) or read_index(*a))
    with ThreadPoolExecutor(8) as pool:
        read = list(pool.map(read_bytes, [f"{path}/{name}" for name in FILES] * 50))
    assert (read, len(built)) == (list(FILES.values()) * 50, 1)
    path.write_bytes(pack({"cats/1.jpg": b"new"}))
    assert contents(str(path)) == {"cats/1.jpg": b"new"}


@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz"])
def test_a_compressed_tar_is_refused_with_the_remedy(tmp_path, mode):
    (tmp_path / "a.tgz").write_bytes(tarred(mode=mode))
    with pytest.raises(Misuse, match="Unpack"):
        read_bytes(f"{tmp_path}/a.tgz/empty")


def test_a_server_without_ranges_is_refused_with_the_remedy(path, server):
    server.has_ranges = False
    with pytest.raises(Misuse, match="Download the archive"):
        read_bytes(f"{server.url}/{path.name}/empty")


def test_an_incomplete_download_is_an_error(path):
    for data in (path.read_bytes()[:3000], b"<html>Quota exceeded</html>"):
        path.write_bytes(data)
        with pytest.raises(BadSample, match="damaged or incomplete"):
            list(list_files(str(path)))


def test_a_broken_tar_header_does_not_hide_the_members_after_it(tmp_path):
    data = bytearray(tarred({"a": b"1", "b": b"2", "c": b"3"}))
    data[1024] ^= 1
    (tmp_path / "a.tar").write_bytes(data)
    with pytest.raises(BadSample, match="damaged"):
        list(list_files(f"{tmp_path}/a.tar"))


FOUR = tarred({f"{name}/1.jpg": b"x" for name in "abcd"})


@pytest.mark.parametrize(
    "data",
    [FOUR[:3072], FOUR[:3072] + bytes(4 << 20), FOUR[:3072] + bytes(1024) + FOUR[3072:]],
    ids=["cut", "preallocated", "joined"],
)
def test_a_tar_that_stops_between_members_is_warned_of(tmp_path, data):
    (tmp_path / "a.tar").write_bytes(data)
    with pytest.warns(GpuaugWarning, match=r"a\.tar: the tar may be incomplete") as caught:
        assert len(ImageFolder(tmp_path / "a.tar")) == 3
    assert len(caught) == 1


@pytest.mark.parametrize("length", [3073, 3500, 3584, 3585, 4000])
def test_a_tar_that_stops_within_a_member_is_refused(tmp_path, length):
    (tmp_path / "a.tar").write_bytes(FOUR[:length])
    with pytest.raises(BadSample, match="incomplete"):
        ImageFolder(tmp_path / "a.tar")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("zeros", [512, 1024, 1 << 20])
def test_any_writers_end_of_a_tar_is_accepted(tmp_path, zeros):
    (tmp_path / "a.tar").write_bytes(FOUR[:4096] + bytes(zeros))
    assert len(ImageFolder(tmp_path / "a.tar")) == 4


def with_raw_names(path, classes, encoding):
    """An archive of one picture for each class, which does not state its names' encoding."""
    files = {f"{name}/1.png": encode(noise(number)) for number, name in enumerate(classes)}
    if path.suffix == ".tar":
        with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, encoding=encoding) as archive:
            for name, data in files.items():
                (entry := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(entry, io.BytesIO(data))
        return path
    # zipfile writes only UTF-8, so the names replace stand-ins of the same length.
    raw = {str(n) * len(name.encode(encoding)): name for n, name in enumerate(files)}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for stand_in, name in raw.items():
            archive.writestr(stand_in, files[name])
    data = file.getvalue()
    for stand_in, name in raw.items():
        data = data.replace(stand_in.encode(), name.encode(encoding))
    path.write_bytes(data)
    return path


# In GBK, the bytes of 图 are UTF-8 too. In Shift-JIS, those of 表 end with a backslash.
@pytest.mark.parametrize(("encoding", "classes"), [("gbk", "图狗"), ("shift_jis", "犬表")])
def test_names_are_read_in_the_encoding_given(tmp_path, monkeypatch, kind, encoding, classes):
    path = with_raw_names(tmp_path / f"a.{kind}", classes, encoding)
    with pytest.warns(GpuaugWarning, match="GPUAUG_ARCHIVE_ENCODING") as caught:
        assert len(ImageFolder(path)) == 2
    assert len(caught) == 1
    monkeypatch.setenv("GPUAUG_ARCHIVE_ENCODING", encoding)
    with warnings.catch_warnings(action="error"):
        assert ImageFolder(path).classes == list(classes)
    pixels = np.asarray(gpuaug.Image(f"{path}/{classes[1]}/1.png"))
    np.testing.assert_array_equal(pixels, noise(1))


@pytest.mark.parametrize("encoding", ["utf-8", "klingon"])
def test_a_wrong_encoding_is_never_skipped(tmp_path, monkeypatch, kind, encoding):
    path = with_raw_names(tmp_path / f"a.{kind}", "狗猫", "gbk")
    monkeypatch.setenv("GPUAUG_ARCHIVE_ENCODING", encoding)
    with pytest.raises(Misuse, match=f"{encoding}.*GPUAUG_ARCHIVE_ENCODING"):
        read_bytes(f"{path}/猫/1.png")


@pytest.mark.filterwarnings("error")
def test_utf8_names_need_no_option_and_stated_ones_ignore_it(tmp_path, monkeypatch, kind, path):
    unstated = with_raw_names(tmp_path / f"a.{kind}", "狗猫", "utf-8")
    assert ImageFolder(unstated).classes == ["狗", "猫"]
    monkeypatch.setenv("GPUAUG_ARCHIVE_ENCODING", "gbk")
    assert contents(str(path)) == FILES


@pytest.mark.parametrize(("limit", "value"), [("max_archive_members", 3), ("max_file_bytes", 4999)])
def test_limits(path, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(BadSample, match=limit):
        read_bytes(f"{path}/cats/1.jpg")


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
@pytest.mark.parametrize("pack", [zipped, tarred])
@given(
    changes=st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), min_size=1, max_size=4)
)
def test_damage_gives_the_right_bytes_or_a_bad_sample(tmp_path_factory, pack, changes):
    data = bytearray(pack({"a": b"abc" * 30}))
    for position, value in changes:
        data[position % len(data)] = value
    (path := tmp_path_factory.mktemp("fuzz") / "data").write_bytes(data)
    try:
        member = read_bytes(os.path.join(path, "a"))
    except BadSample:
        return
    # A tar has no checksum of its members' data.
    assert member == b"abc" * 30 if pack is zipped else len(member) == 90
