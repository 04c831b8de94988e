import gzip
import math
import shutil

import numpy as np
import pytest
import torch

import gpuaug
from gpuaug import transforms as T
from tests.storage.helpers import encode, noise, write_images

PICTURES = torch.from_numpy(np.stack([noise(number) for number in range(8)])).permute(0, 3, 1, 2)


class Files:
    def __init__(self, sources):
        self.sources = sources

    def __len__(self):
        return len(self.sources)

    def __getitem__(self, index):
        return gpuaug.Image(self.sources[index]), index


@pytest.fixture
def paths(tmp_path):
    return write_images(tmp_path / "drive", 8)


def epoch(loader):
    """A pass's images, in the dataset's order."""
    images, indices = (torch.cat(column).cpu() for column in zip(*loader, strict=True))
    return images[indices.argsort()]


def loader_of(sources, backend, **options):
    return gpuaug.DataLoader(
        Files(sources), 3, shuffle=True, dtype=torch.uint8, **options, **backend
    )


@pytest.mark.parametrize("cache", ["ram", "device", "disk"])
def test_the_second_epoch_opens_no_source(backend, paths, drive, cache):
    with loader_of(paths, backend, cache=cache) as loader:
        assert torch.equal(epoch(loader), PICTURES)
        drive.opened.clear()
        assert torch.equal(epoch(loader), PICTURES)
    assert drive.opened == []


@pytest.mark.parametrize("max_side", [None, 48])
def test_batches_are_fresh_and_do_not_depend_on_the_budget(backend, tmp_path, max_side):
    paths = write_images(tmp_path, 8, (96, 128, 3), "JPEG")
    transform = T.Compose([T.RandomResizedCrop(16), T.RandomRotation(30)])
    runs = []
    for budget in (True, 40_000, 0):
        cache = gpuaug.Cache(device=budget, max_side=max_side)
        with loader_of(paths, backend, cache=cache, transform=transform, seed=0) as loader:
            runs.append(torch.stack([epoch(loader), epoch(loader)]))
    assert not torch.equal(runs[0][0], runs[0][1])
    for run in runs[1:]:
        # A cropped decode shifts the coordinates, which can tip a rounding.
        torch.testing.assert_close(run, runs[0], atol=1, rtol=0)


def test_entries_follow_the_source_and_not_the_index(backend, paths):
    with loader_of(paths, backend, cache="ram") as loader:
        epoch(loader)
        loader.dataset.sources = paths[::-1]
        assert torch.equal(epoch(loader), PICTURES.flip(0))


def extent(region):
    rows, columns = region.cpu().nonzero().T
    return [int(edge) for edge in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]


@pytest.mark.parametrize("cache", ["ram", "device"])
def test_max_side_keeps_masks_boxes_and_points_in_place(backend, tmp_path, cache):
    ids = np.zeros((200, 320), np.uint8)
    ids[40:120, 200:280] = 3
    (tmp_path / "image.jpg").write_bytes(encode(ids * 85, "JPEG", quality=98))
    (tmp_path / "mask.png").write_bytes(encode(ids))
    sample = (
        gpuaug.Image(tmp_path / "image.jpg"),
        gpuaug.Mask(tmp_path / "mask.png"),
        gpuaug.Boxes([[200, 40, 280, 120]]),
        gpuaug.Keypoints([[200, 40]]),
    )
    transform = T.Compose(
        [T.CenterCrop((160, 280)), T.RandomHorizontalFlip(1), T.Resize((80, 140))]
    )
    cache = gpuaug.Cache(max_side=80, **{cache: True})
    with gpuaug.DataLoader([sample], transform=transform, cache=cache, **backend) as loader:
        for _ in range(2):
            ((images, masks, boxes, points),) = loader
            assert boxes[0].tolist() == [[10, 10, 50, 50]]
            assert points[0].tolist() == [[50, 10]]
            assert extent(masks[0] == 3) == extent(images[0, 0] > 0.5) == [10, 10, 50, 50]
            assert masks.unique().tolist() == [0, 3]


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_a_mounted_drive_that_fails_is_retried_and_never_skipped(backend, paths, drive, on_error):
    drive.failures[paths[5]] = 2
    with loader_of(paths, backend, on_error=on_error) as loader:
        assert torch.equal(epoch(loader), PICTURES)
        assert drive.failures[paths[5]] == 0
        drive.failures[paths[5]] = math.inf
        with pytest.raises(gpuaug.SampleError, match=paths[5]) as caught:
            epoch(loader)
        assert (caught.value.index, caught.value.source) == (5, paths[5])
        assert not loader.skipped


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.usefixtures("paths")
def test_urls_and_archives(backend, tmp_path, server, workers):
    zipped, tarred = (
        shutil.make_archive(tmp_path / "data", kind, tmp_path / "drive") for kind in ("zip", "tar")
    )
    roots = [zipped, tarred, f"{server.url}/drive", f"{server.url}/data.zip"]
    sources = [f"{roots[number % 4]}/{number}.png" for number in range(8)]
    with loader_of(sources, backend, num_workers=workers) as loader:
        assert torch.equal(epoch(loader), PICTURES)


@pytest.mark.parametrize("length", [b"", b"Content-Length: 1200\r\n"])
def test_half_of_a_gzipped_image_is_never_skipped(server, length):
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n%b\r\n" % length
    server.rule = lambda *_: head + gzip.compress(encode(noise(0)))[:1200]
    with pytest.raises(gpuaug.SampleError, match=r"a\.png.*7 times.*cut short"):
        epoch(loader_of([f"{server.url}/a.png"], {"device": "cpu"}, on_error="skip"))


def test_errors_keep_a_urls_password_to_themselves(backend, server):
    url = server.url.replace("//", "//me:hunter2@") + "/missing.png"
    with pytest.raises(gpuaug.SampleError, match=r"missing\.png") as caught:
        epoch(loader_of([url], backend))
    assert "hunter2" not in f"{caught.value} {caught.value.source}"
