"""Branches of the loader, the caches and the jobs that only an accelerator would reach."""

import contextlib

import numpy as np
import PIL.Image
import pytest
import torch

import gpuaug
from gpuaug import transforms as T
from gpuaug.loader import pinning
from gpuaug.samples.jobs import make_job
from gpuaug.samples.sources import InMemory
from gpuaug.storage.shelves import Shelf
from gpuaug.storage.types import Patch
from tests.loading import load, waves


def test_the_cpu_backend_caches_on_the_host_and_uploads_its_batches(tmp_path):
    # Pixels cached on the meta device could not be read back, so the second pass would raise.
    PIL.Image.fromarray(waves(8, 8)).save(path := tmp_path / "a.png")
    options = {"backend": "cpu", "device": "meta", "cache": "device"}
    with gpuaug.DataLoader([(gpuaug.Image(path), 3)] * 2, 2, **options) as loader:
        for _ in range(2):
            ((images, labels),) = loader
            assert (images.device.type, labels.tolist()) == ("meta", [3, 3])
        assert loader.stats().cache_hits >= 2


@pytest.mark.parametrize(
    ("value", "dtype", "problem"),
    [(300, torch.uint8, "does not fit"), (1.5, torch.int64, "fractions")],
)
def test_ids_are_checked_when_a_cache_gives_a_tensor(value, dtype, problem):
    class Cached(InMemory):
        def patch(self, window=None, reduce=1):
            return Patch(torch.from_numpy(self.pixels))

    track = gpuaug.Mask(np.full((4, 4), value), dtype=dtype)._track()
    job = make_job(track._replace(opened=Cached(track.opened.pixels, "ids")), dtype, "unit")
    with pytest.raises(ValueError, match=problem):
        job.load()


def test_pinning_comes_after_a_mixer_that_needs_the_batchs_tags(monkeypatch):
    # Like a pinned copy, a clone has none of its original's attributes.
    pinned = []
    monkeypatch.setattr(pinning, "can_pin", lambda: True)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda t: pinned.append(t.clone()) or pinned[-1]
    )
    sample = gpuaug.Image(waves(32, 32)), {"boxes": gpuaug.Boxes([[0, 0, 32, 32]]), "labels": [1]}
    _, target = load([sample] * 4, pin_memory=True, batch_transform=T.Mosaic())
    assert all(len(boxes) > 1 for boxes in target["boxes"])
    assert all(any(boxes is copy for copy in pinned) for boxes in target["boxes"])


def test_the_device_cache_uses_its_stream_with_its_own_card_current(monkeypatch):
    events, card = [], torch.device("cuda", 3)

    @contextlib.contextmanager
    def entered(what):
        events.append(what)
        yield
        events.append(("left", what))

    shelf = Shelf(torch.device("meta"), 1000)
    shelf.device = card
    monkeypatch.setattr(torch.cuda, "device", entered)
    monkeypatch.setattr(torch.cuda, "stream", entered)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: ("stream", device))
    with shelf._own_stream():
        pass
    stream, shelf._stream = ("stream", card), None
    assert events == [card, stream, ("left", stream), ("left", card)]
