import argparse
import os
import shutil

import pytest

from gpuaug.cli import cache as command
from gpuaug.storage import Cache, Store
from tests.storage.helpers import one_pass, serving, write_images


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/.DS_Store").write_bytes(b"stray")
    return write_images(tmp_path / "data/cats", 6)


@pytest.fixture
def gpuaug_cache(tmp_path, capsys):
    def run(*words):
        command.add_arguments(parser := argparse.ArgumentParser())
        status = command.run(
            parser.parse_args([*map(str, words), "--dir", str(tmp_path / "cache")])
        )
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("kind", ["folder", "archive", "url"])
@pytest.mark.usefixtures("paths")
def test_a_loader_finds_what_was_warmed(gpuaug_cache, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")
    with serving(tmp_path) as server:
        root = {"folder": tmp_path / "data", "archive": archive, "url": f"{server.url}/data"}[kind]
        status, said = gpuaug_cache("warm", f"{root}/")
        assert (status, "Copied 6 files" in said, "6/6" in said) == (0, True, True)
        assert "6 were already there" in gpuaug_cache("warm", root)[1]
        store = Store(Cache(dir=tmp_path / "cache"))
        one_pass(store, [f"{root}/cats/{number}.png" for number in range(6)])
        assert store.counters()[:3] == (0, 0, 6)


def test_show_and_clear(gpuaug_cache, tmp_path, paths):
    assert "Files   0" in gpuaug_cache()[1]
    assert gpuaug_cache("clear")[0] == 0
    assert not (tmp_path / "cache").exists()
    gpuaug_cache("warm", tmp_path / "data")
    assert "Files   6" in gpuaug_cache("show")[1]
    assert "Removed 6 files" in gpuaug_cache("clear")[1]
    assert "Files   0" in gpuaug_cache("show")[1]
    assert all(map(os.path.exists, paths))


def test_compact_entries_are_shown_and_cleared_too(gpuaug_cache, tmp_path, paths):
    gpuaug_cache("warm", tmp_path / "data")
    one_pass(Store(Cache(dir=tmp_path / "cache", quality=95)), paths[:4])
    shown = gpuaug_cache("show")[1]
    assert ("Files   10" in shown, "Compact 4 of" in shown) == (True, True)
    assert "Removed 10 files" in gpuaug_cache("clear")[1]
    assert not list((tmp_path / "cache").rglob("*.entry"))


@pytest.mark.usefixtures("paths")
def test_warming_fails_where_files_are_left_out(gpuaug_cache, tmp_path):
    status, said = gpuaug_cache("warm", tmp_path / "data", "--size", "6kB")
    assert (status, "Copied 2 files" in said, "4 did not fit" in said) == (1, True, True)
    (tmp_path / "data/gone.png").symlink_to("nowhere")
    status, said = gpuaug_cache("warm", tmp_path / "data")
    assert (status, "Copied 4 files" in said, "gone.png" in said) == (1, True, True)


def test_mistakes_are_explained(gpuaug_cache, tmp_path):
    assert gpuaug_cache("warm")[0] == gpuaug_cache("clear", tmp_path)[0] == 2
    status, said = gpuaug_cache("warm", tmp_path / "nothing")
    assert (status, "nothing: there is no such" in said) == (1, True)
    status, said = gpuaug_cache("warm", tmp_path)
    assert (status, "no image files" in said) == (1, True)
