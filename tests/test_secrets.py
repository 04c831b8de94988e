"""No message shows a URL's password or query, whichever part of the library writes it."""

import traceback

import pytest

import gpuaug
from gpuaug.datasets import ImageList
from tests.storage.helpers import encode, noise, server  # noqa: F401


@pytest.fixture
def url(server, tmp_path):  # noqa: F811
    (tmp_path / "a.png").write_bytes(encode(noise(0)))
    (tmp_path / "b.png").write_bytes(encode(noise(0, (8, 8))))
    return server.url.replace("//", "//bo:pw s456@") + "/a.png?hmac=s456"


def assert_hidden(text):
    assert ("a.png?hmac=***" in text, "s456" in text) == (True, False)


def traceback_of(action):
    with pytest.raises((gpuaug.SampleError, ValueError)) as caught:
        action()
    return "".join(traceback.format_exception(caught.value))


def test_a_leaf_and_its_explanation(url):
    assert_hidden(repr(gpuaug.Image(url)))
    assert_hidden(str(gpuaug.DataLoader([gpuaug.Image(url)], device="cpu").explain()))


def test_an_error_that_quotes_a_leaf(url):
    sample = gpuaug.Image(url), gpuaug.Mask(url.replace("a.png", "b.png"))
    assert_hidden(traceback_of(lambda: list(gpuaug.DataLoader([sample], device="cpu"))))


def test_an_error_that_quotes_a_line(url, tmp_path):
    (tmp_path / "list.csv").write_text(f"path,label\nb.png,1\nb.png,{url}\n")
    assert_hidden(traceback_of(lambda: ImageList(tmp_path / "list.csv", labels="int")))


class Fails:
    def __init__(self, url):
        self.url = url

    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise KeyError("outer") from OSError(f"cannot fetch {self.url}")


@pytest.mark.parametrize("workers", [0, 1])
def test_the_causes_of_an_error(url, workers):
    loader = gpuaug.DataLoader(Fails(url), num_workers=workers, device="cpu")
    assert_hidden(traceback_of(lambda: list(loader)))
