"""MPS must hear from the iterating thread alone. The meta device takes the same way."""

import threading

import PIL.Image
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpuaug
from gpuaug import transforms as T
from gpuaug.backends.kornia import KorniaBackend
from gpuaug.loader.rendering import RenderPool
from tests.loading import waves


@pytest.fixture
def threads_on_device(monkeypatch):
    names, serve = set(), RenderPool._serve

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if any(getattr(value, "is_meta", False) for value in tree_leaves(result)):
                names.add(threading.current_thread().name)
            return result

    def serve_watched(*arguments):
        with Watch():
            serve(*arguments)

    monkeypatch.setattr(RenderPool, "_serve", serve_watched)
    with Watch():
        yield names


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("backend", ["kornia", "cpu"])
def test_only_the_iterating_thread_touches_the_device(
    threads_on_device, backend, cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(KorniaBackend, "part_bytes", 1)
    PIL.Image.fromarray(waves(16, 16)).save(path := tmp_path / "a.png")
    options = {"transform": T.ColorJitter(hue=0.2), "backend": backend, "cache": cache}
    with gpuaug.DataLoader([gpuaug.Image(path)] * 6, 3, device="meta", **options) as loader:
        batches = [batch for _ in range(2) for batch in loader]
    assert [(batch.is_meta, len(batch)) for batch in batches] == [(True, 3)] * 4
    assert threads_on_device == {threading.current_thread().name}


def test_a_sample_that_fails_there_is_still_named_and_skipped():
    def refuse_the_small(image):
        return image if image.shape[1] > 8 else 1 / 0

    samples = [gpuaug.Image(waves(side, side)) for side in (16, 8, 16)]
    options = {"transform": T.Lambda(refuse_the_small), "backend": "kornia", "on_error": "skip"}
    with pytest.warns(gpuaug.GpuaugWarning, match=r"dataset\[1\].*ZeroDivisionError"):
        (batch,) = gpuaug.DataLoader(samples, 3, device="meta", **options)
    assert batch.shape == torch.Size([2, 3, 16, 16])
