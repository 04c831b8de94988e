"""The warning that a dataset does not fit a plain cache."""

import os
import warnings

import pytest
from torch.utils import data

import gpuaug
from gpuaug import Cache
from gpuaug.bench.loaders import Mapped, leaves
from gpuaug.storage.cache import tiers
from tests.storage.helpers import write_images

# An image, its mask, and 1 KiB for each.
SAMPLE = 50 * 100 * 4 + 2048


@pytest.fixture
def dataset(tmp_path):
    images = write_images(tmp_path / "images", 20, (50, 100, 3))
    masks = write_images(tmp_path / "masks", 20, (50, 100))
    return Mapped(list(zip(images, masks, strict=True)), leaves)


def said_in_each_pass(dataset, cache, **options):
    said = []
    with gpuaug.DataLoader(dataset, 4, cache=cache, **options) as loader:
        for _ in range(2):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                list(loader)
            said.append([str(w.message) for w in caught if w.category is gpuaug.GpuaugWarning])
    return said


@pytest.mark.parametrize("budget", [0, 5 * SAMPLE, 20 * SAMPLE - 1])
def test_it_comes_once_in_the_first_pass_with_the_size_and_the_remedy(dataset, budget):
    (message,), later = said_in_each_pass(dataset, Cache(ram=budget))
    assert f"20 sample(s) take about {20 * SAMPLE / 1000:.1f} kB" in message
    assert ("Cache(quality=95)" in message, later) == (True, [])


def test_the_default_budget_and_max_side_count(dataset, monkeypatch):
    monkeypatch.setattr(tiers, "_accounts", {})
    monkeypatch.setattr(tiers, "spare_memory", lambda: 4 * SAMPLE)
    (message,), _ = said_in_each_pass(dataset, Cache(max_side=50))
    assert f"about {20 * (25 * 50 * 4 + 2048) / 1000:.1f} kB" in message


@pytest.mark.parametrize("cache", [None, Cache(ram=20 * SAMPLE), Cache(ram=0, quality=95)])
def test_none_comes_where_it_fits_or_the_remedy_is_taken(dataset, cache):
    assert said_in_each_pass(dataset, cache) == [[], []]


def test_a_long_dataset_of_few_files_fits(dataset):
    repeated = Mapped(dataset.samples[:2] * 30, leaves)
    assert said_in_each_pass(repeated, Cache(ram=10 * SAMPLE), shuffle=True) == [[], []]


def test_a_subset_and_a_stream_are_sized_as_far_as_is_known(dataset):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(dataset.__getitem__, range(20))

    subset = data.SubsetRandomSampler(range(10))
    assert "its 10 sample(s)" in said_in_each_pass(dataset, Cache(ram=0), sampler=subset)[0][0]
    assert "each sample takes about 22.0 kB" in said_in_each_pass(Stream(), Cache(ram=0))[0][0]


def test_a_disk_is_measured_against_the_files(dataset, tmp_path):
    size = sum(os.path.getsize(path) for pair in dataset.samples for path in pair)
    assert said_in_each_pass(dataset, Cache(tmp_path / "large", 2 * size)) == [[], []]
    (message,), later = said_in_each_pass(dataset, Cache(tmp_path / "small", size // 2))
    assert (f"about {size / 1000:.1f} kB" in message, "disk" in message, later) == (True, True, [])
