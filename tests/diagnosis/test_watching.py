import copy
import gc
import json
import mmap
import os
import time

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import gpuaug
from gpuaug.diagnosis import watching


class Planted:
    """A loader on a clock of its own, so that the machine's load cannot change a verdict."""

    persistent_workers = False

    def __init__(self, waits, num_workers=0):
        self.waits, self.num_workers, self.now = waits, num_workers, 0.0

    def __iter__(self):
        for wait in self.waits:
            self.now += wait
            yield {"name": ["a"] * 4, "image": torch.zeros(4, 3, 2, 2)}


@pytest.fixture
def stats_of(monkeypatch):
    def run(loader, step, epochs=1):
        monkeypatch.setattr(watching, "perf_counter", lambda: loader.now)
        monkeypatch.setattr(watching, "cores_of_this_rank", lambda: 4)
        watched = gpuaug.diagnose(loader)
        for _ in range(epochs):
            for _ in watched:
                loader.now += step
        return watched.stats()

    return run


def test_batches_length_and_attributes_are_unchanged():
    def loader():
        generator = torch.Generator().manual_seed(1)
        return DataLoader(TensorDataset(torch.arange(10)), 4, shuffle=True, generator=generator)

    plain, watched = loader(), gpuaug.diagnose(inner := loader())
    for _ in range(2):
        assert [b[0].tolist() for b in watched] == [b[0].tolist() for b in plain]
    assert (len(watched), len(iter(watched)), watched.batch_size) == (3, 3, 4)
    assert copy.copy(watched).dataset is inner.dataset
    watched.timeout = 5
    assert inner.timeout == 5
    assert (watched.stats().batches, watched.stats().samples) == (6, 20)


def test_any_iterable_and_its_errors():
    assert list(gpuaug.diagnose(n for n in range(3))) == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        list(gpuaug.diagnose(1 / n for n in (1, 0)))
    with pytest.raises(TypeError, match="iterable"):
        gpuaug.diagnose(3)
    assert "Nothing is measured" in repr(gpuaug.diagnose([]).stats())


def test_a_slow_loader_and_a_slow_step(stats_of):
    slow = stats_of(Planted([0.3] * 20), step=0.1)
    assert (slow.bottleneck, slow.findings) == ("dataset", {})
    assert (slow.waiting_share, slow.images_per_second) == pytest.approx((0.75, 10))
    assert "gpuaug.profile" in repr(slow)
    assert "<table>" in slow._repr_html_()
    quick = stats_of(Planted([0.001] * 20), step=0.1)
    assert (quick.bottleneck, quick.findings) == ("consumer", {})


def test_short_epochs_count_their_first_wait(stats_of):
    stats = stats_of(Planted([1.9, 0.0], num_workers=2), step=0.1, epochs=3)
    assert (stats.bottleneck, stats.images_per_second) == ("dataset", pytest.approx(4))


@pytest.mark.parametrize(
    ("waits", "workers", "findings"),
    [
        ([3.0] + [0.0] * 19, 2, ["epoch_start"]),
        ([1.0, 0.0, 0.0, 0.0] * 6, 4, ["recurring_stalls"]),
        ([0.25] * 24, 4, []),
        ([0.001] * 13 + [5.0] + [0.0] * 10, 4, []),
        ([0.0] * 24, 5, ["too_many_workers"]),
    ],
)
def test_findings(stats_of, waits, workers, findings):
    stats = stats_of(Planted(waits, workers), step=0.1, epochs=2)
    assert list(stats.findings) == findings
    assert all(text in repr(stats) for text in stats.findings.values())


def test_a_late_slowdown_is_located(stats_of):
    stats = stats_of(Planted([0.01] * 9000 + [0.5] * 2000), step=0.1)
    # By then, 32 batches share a span.
    assert stats.slowdown.batch == pytest.approx(9000, abs=32)
    assert json.loads(json.dumps(stats.as_dict()))["slowdown"]["cause"] == "dataset"


class Hoarding(torch.utils.data.Dataset):
    def __init__(self, size=0, sleep=0.0):
        self.size, self.sleep, self.kept = size, sleep, []

    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(self.sleep)
        if self.size:  # Fresh pages, since malloc may still hold what earlier tests freed.
            self.kept.append(pages := mmap.mmap(-1, self.size, mmap.MAP_PRIVATE))
            pages.write(b"x" * self.size)
        return index


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="needs Linux")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("size", [0, 8_000_000])
def test_growing_memory_here_and_in_workers(workers, size):
    gc.collect()
    watched = gpuaug.diagnose(DataLoader(Hoarding(size), num_workers=workers))
    list(watched)
    assert ("growing_memory" in watched.stats().findings) == bool(size)


def test_a_dataset_that_only_waits_points_to_storage():
    watched = gpuaug.diagnose(DataLoader(Hoarding(sleep=0.005), 8))
    list(watched)
    assert "storage" in watched.stats().findings["idle_wait"]


def test_our_own_loader_gives_its_own_verdict():
    with gpuaug.diagnose(loader := gpuaug.DataLoader(Hoarding(), 8)) as watched:
        list(watched)
        assert watched.stats().advice == loader.stats().advice
