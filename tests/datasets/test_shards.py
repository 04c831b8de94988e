"""Shards that the webdataset package wrote."""

import gzip
import io
import json
import pickle
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from accelerate.data_loader import prepare_data_loader
from torch.utils import data

import gpuaug
from gpuaug import transforms as T
from gpuaug._errors import BadSample
from gpuaug.datasets import Shards
from gpuaug.storage.sources import blocks, local
from tests.storage.helpers import encode, noise, serving

COUNT, SHAPE = 600, (8, 8, 3)
CPU = {"backend": "cpu", "device": "cpu", "dtype": torch.uint8}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """About 20 samples to a block, and 5 of the 30 blocks in a window."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 20 * 4096)
    monkeypatch.setattr(blocks, "WINDOW_BYTES", 5 * 20 * 4096)
    monkeypatch.setattr(blocks, "_cache", blocks._BlockCache())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with webdataset.ShardWriter(f"{folder}/train-%03d.tar", maxcount=200, verbose=0) as writer:
        for number in range(COUNT):
            writer.write({"__key__": f"s{number}", "png": noise(number, SHAPE), "cls": number})
    return folder


@pytest.fixture(scope="module")
def shards(folder):
    return f"{folder}/train-{{000..002}}.tar"


def one_pass(dataset, **options):
    """The labels in their order. Each image must be its label's."""
    with gpuaug.DataLoader(dataset, 10, **CPU, **options) as loader:
        return labels_of(loader)


def labels_of(batches):
    labels = []
    for batch in batches:
        labels += batch["cls"].tolist()
        expected = np.stack([noise(label, SHAPE) for label in batch["cls"].tolist()])
        np.testing.assert_array_equal(batch["png"].permute(0, 2, 3, 1), expected)
    return labels


def tar(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            if content is None:
                entry.type, entry.linkname = tarfile.LNKTYPE, members[0][0]
            entry.size = len(content or b"")
            archive.addfile(entry, io.BytesIO(content or b""))
    return path


def test_samples_are_those_that_webdataset_reads(tmp_path):
    path = str(tmp_path / "0.tar")
    with webdataset.TarWriter(path) as writer:
        for number, key in enumerate(["a", "v1.0/猫", "b" * 200]):
            sample = {"png": noise(number), "left.PNG": encode(noise(9)), "cls": -number}
            sample |= {"txt": "né\n" * 20_000 * number, "json": {"a": [number, None]}, "bin": b"\0"}
            sample |= {"npy": np.arange(3.0), "mask.png": noise(number, (24, 32))}
            writer.write({"__key__": key, **sample})
    dataset = Shards(path)
    theirs = list(webdataset.WebDataset(path, shardshuffle=False).decode("pil"))
    assert list(dataset.names) == [sample["__key__"] for sample in theirs]
    for ours, expected in zip(dataset, theirs, strict=True):
        assert set(ours) == {key for key in expected if not key.startswith("__")}
        for key in ("cls", "txt", "json", "bin"):
            assert ours[key] == expected[key]
        for key in ("png", "left.png", "npy"):
            np.testing.assert_array_equal(ours[key], expected[key])
        assert (type(ours["png"]), type(ours["mask.png"])) == (gpuaug.Image, gpuaug.Mask)
        np.testing.assert_array_equal(ours["mask.png"], np.asarray(expected["mask.png"])[..., 0])


@pytest.mark.parametrize(
    "pattern",
    ["{08..11}.tar", "{11..8}.tar", "{a,b}{1..2}.tar", "{a,b{1,2}}.tar", "{8..10}{,x}.tar"],
)
def test_braces_expand_as_in_webdataset(tmp_path, pattern):
    expected = webdataset.shardlists.expand_urls(f"{tmp_path}/{pattern}")
    for name in expected:
        tar(name, ("a.cls", b"1"))
    assert Shards(tmp_path / pattern).shards == expected


def test_folders_wildcards_and_lists(folder, shards, tmp_path):
    names = Shards(shards).shards
    for pattern in (folder, folder / "train-*.tar", [names[0], f"{folder}/*-00{{1,2}}.tar"]):
        assert Shards(pattern).shards == names
    with pytest.raises(BadSample, match=r"no file here matches 'val-\*\.tar'"):
        Shards(folder / "val-*.tar")
    with pytest.raises(BadSample, match=r"train-003\.tar: there is no such file"):
        Shards(folder / "train-{000..003}.tar")
    for split in ("train", "val"):
        tar(tmp_path / f"{split}-0.tar", ("./a.cls", b"1"), ("._a.cls", b""), ("README", b""))
    with pytest.warns(gpuaug.GpuaugWarning, match="mixes the splits"):
        assert list(Shards(tmp_path)) == [{"cls": 1}] * 2


def test_a_url_is_a_folder_by_its_slash_and_a_shard_by_its_query(tmp_path):
    (tmp_path / "v1.0").mkdir()
    tar(tmp_path / "v1.0/0.tar", ("a.cls", b"1"))
    with serving(tmp_path) as server:
        for pattern in ("v1.0/", "v1.0/0.tar?signature=a/b"):
            assert list(Shards(f"{server.url}/{pattern}")) == [{"cls": 1}]


def test_samples_that_share_a_name_do_not_share_a_cache_entry(tmp_path):
    members = []
    for label, name in enumerate("aba"):
        members += (f"{name}.png", encode(noise(label, SHAPE))), (f"{name}.cls", b"%d" % label)
    dataset = Shards(tar(tmp_path / "0.tar", *members))
    with gpuaug.DataLoader(dataset, 1, cache="ram", **CPU) as loader:
        assert labels_of(loader) == labels_of(loader) == [0, 1, 2]


def test_an_empty_image_is_a_bad_sample(tmp_path):
    dataset = Shards(tar(tmp_path / "0.tar", ("a.png", b""), ("a.cls", b"1")))
    with pytest.raises(gpuaug.SampleError, match=r"0\.tar/a\.png.*empty"):
        one_pass(dataset)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_pass_makes_a_few_large_requests(folder, workers):
    with serving(folder) as server:
        dataset = Shards(f"{server.url}/train-{{000..002}}.tar")
        server.requests.clear()
        labels = one_pass(dataset, shuffle=True, seed=0, num_workers=workers)
        spans = [headers["Range"] for method, _, headers in server.requests if method == "GET"]
    assert sorted(labels) == list(range(COUNT))
    assert len(spans) <= COUNT / 15
    assert not blocks._cache.held


def test_a_shard_is_read_through_only_once(folder):
    with serving(folder) as server:
        Shards(f"{server.url}/train-000.tar")
        assert server.count("GET") < 10
        server.requests.clear()
        assert Shards(f"{server.url}/train-000.tar")[199]["cls"] == 199
        assert server.count("GET") == 1


def test_a_server_with_no_ranges_sends_whole_shards(folder):
    with serving(folder) as server:
        server.has_ranges = False
        dataset = Shards(f"{server.url}/train-*.tar")
        server.requests.clear()
        assert sorted(one_pass(dataset, shuffle=True)) == list(range(COUNT))
        assert server.count("GET") == 3


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of a local shard."""
    sizes, read_range = [], local.read_range
    monkeypatch.setattr(local, "read_range", lambda *at: sizes.append(at[2]) or read_range(*at))
    return sizes


def test_the_shuffle_mixes_shards_and_changes_with_the_epoch(shards):
    loader = gpuaug.DataLoader(Shards(shards), 10, shuffle=True, seed=1, **CPU)
    first, second = labels_of(loader), labels_of(loader)
    assert first != second
    assert first == one_pass(Shards(shards), shuffle=True, seed=1)
    assert np.mean(np.abs(np.diff(first)) > 20) > 0.6
    assert len({label // 200 for label in first[:200]}) == 3


def test_ranks_take_equal_steps_and_read_their_own_blocks(shards, reads):
    dataset, taken = Shards(shards), []
    reads.clear()
    for rank in range(7):
        taken.append(one_pass(dataset, sampler=data.DistributedSampler(dataset, 7, rank)))
    assert {len(labels) for labels in taken} == {86}
    assert {label for labels in taken for label in labels} == set(range(COUNT))
    assert len(reads) < COUNT / 10


def test_accelerate_shares_the_same_shuffle_between_ranks(shards, reads):
    dataset, labels = Shards(shards), []
    reads.clear()
    for rank in range(2):
        loader = gpuaug.DataLoader(dataset, 10, shuffle=True, seed=0, **CPU)
        labels += labels_of(prepare_data_loader(loader, num_processes=2, process_index=rank))
    assert sorted(labels) == list(range(COUNT))
    assert len(reads) < COUNT / 5


def test_subsets_and_concatenations_are_read_in_blocks_too(folder, reads):
    whole = Shards(folder / "train-000.tar") + Shards(folder / "train-00{1,2}.tar")
    part, _ = data.random_split(whole, [500, 100], torch.Generator().manual_seed(0))
    reads.clear()
    assert sorted(one_pass(part, shuffle=True, seed=0)) == sorted(part.indices)
    assert len(reads) < COUNT / 10


def test_a_sampler_of_a_few_draws_them_from_everywhere(shards):
    def sampler():
        return data.RandomSampler(dataset, False, 40, torch.Generator().manual_seed(0))

    dataset = Shards(shards)
    assert one_pass(dataset, sampler=sampler()) == list(sampler())


def test_any_other_order_reads_little_more_than_it_needs(shards, reads):
    dataset, order = Shards(shards), np.random.default_rng(0).permutation(COUNT).tolist()
    blocks.WINDOW_BYTES = blocks.BLOCK_BYTES
    reads.clear()
    assert one_pass(dataset, sampler=order) == order
    # A block for each sample would be 20 times the shards.
    assert sum(reads) < 2 * COUNT * 4096


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("ranked", [False, True])
def test_a_resume_is_exact_and_reads_no_finished_block(shards, reads, seed, ranked):
    def make(workers):
        dataset = Shards(shards)
        order = {"sampler": data.DistributedSampler(dataset, 2, 1)} if ranked else {"shuffle": True}
        options = {"transform": T.RandomCrop(4), "seed": seed, "num_workers": workers}
        return gpuaug.DataLoader(dataset, 10, **order, **options, **CPU)

    with make(0) as loader, make(int(ranked)) as resumed:
        loader.set_epoch(2)
        batches = iter(loader)
        for _ in range(len(loader) - 3):
            next(batches)
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        expected = list(batches)
        reads.clear()
        torch.testing.assert_close(list(resumed), expected, atol=0, rtol=0)
    assert len(expected) == 3
    assert len(reads) <= 7


@pytest.mark.parametrize("cache", ["ram", "disk", "compact"])
def test_a_cached_pass_reads_no_shard(shards, reads, cache, tmp_path):
    dataset = pickle.loads(pickle.dumps(Shards(shards)))
    if cache != "ram":
        cache = gpuaug.Cache(dir=tmp_path, quality=95 if cache == "compact" else None)
    reads.clear()
    with gpuaug.DataLoader(dataset, 50, shuffle=True, cache=cache, **CPU) as loader:
        list(loader)
        assert len(reads) < COUNT / 10
        reads.clear()
        assert sum(len(batch["png"]) for batch in loader) == COUNT
    assert reads == []


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.jpg", b""), ("a.JPG", b"")], r"'a\.JPG' twice\. Give"),
        ([("a.jpg", b""), ("b.jpg", b""), ("a.cls", b"")], r"'a\.cls' lies apart.*--sort=name"),
        ([("a.jpg", b""), ("b.jpg", None)], r"'b\.jpg' is a link.*--hard-dereference"),
        ([("README", b"")], "no sample. Name"),
    ],
)
def test_a_badly_made_shard_is_refused(tmp_path, members, message):
    with pytest.raises(BadSample, match=rf"bad\.tar: .*{message}"):
        Shards(tar(tmp_path / "bad.tar", *members))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda raw: raw[:1100], r"member 'a\.cls'.*download it again"),
        (lambda raw: raw[:1024], r"member 'a\.cls'.*download it again"),
        (lambda raw: raw[:2000], r"member 'b\.bin'.*download it again"),
        (lambda raw: raw[:1024] + b"x" + raw[1025:], r"member 'a\.cls'.*download it again"),
        (lambda raw: raw + raw, r"member 'b\.bin'.*download it again"),
        (lambda raw: b"<html>" * 200, "starts with b'<html>.*download it again"),
        (lambda raw: b"", "download it again"),
        (gzip.compress, "gunzip"),
    ],
)
def test_a_damaged_shard_is_refused(tmp_path, spoil, message):
    path = tar(tmp_path / "bad.tar", ("a.cls", b"1"), ("b.bin", b"x" * 3000))
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(BadSample, match=rf"bad\.tar: .*{message}"):
        Shards(path)


@pytest.mark.parametrize("ending", ["png", "cls", "json", "txt", "npy"])
def test_a_bad_member_is_named_and_can_be_skipped(tmp_path, ending):
    np.save(array := io.BytesIO(), [1])
    good = {"png": encode(noise(0)), "cls": b"1", "json": b"2", "txt": b"", "npy": array.getvalue()}
    members = [(f"a.{ending}", good[ending]), (f"b.{ending}", b"\xffcat")]
    dataset = Shards(tar(tmp_path / "0.tar", *members))
    with pytest.raises(gpuaug.SampleError, match=rf"dataset\[1\] \(.*0\.tar/b\.{ending}\)"):
        list(gpuaug.DataLoader(dataset, 2, **CPU))
    with pytest.warns(gpuaug.GpuaugWarning, match="Skipped"):
        (batch,) = gpuaug.DataLoader(dataset, 2, on_error="skip", **CPU)
    assert len(batch[ending]) == 1


def test_blocks_are_freed_with_the_last_dataset_that_reads_them(tmp_path):
    path = tar(tmp_path / "0.tar", ("a.bin", b"a"), ("b.bin", b"b"))
    first, second = Shards(path), Shards(path)
    assert second[0] == {"bin": b"a"}
    del first
    assert len(blocks._cache.held) == 1
    del second
    assert not blocks._cache.held


def test_a_part_of_a_member_ends_with_it(tmp_path):
    path = tar(tmp_path / "0.tar", ("a.png", b"012345"), ("b.png", b"x"))
    source = Shards(path)[0]["png"]._source
    assert source.place.read_range(source, 2, 2000) == b"2345"


def test_a_replaced_shard_is_never_misread(tmp_path):
    dataset = Shards(tar(tmp_path / "0.tar", ("a.png", encode(noise(0))), ("a.cls", b"1")))
    tar(tmp_path / "0.tar", ("a.png", encode(noise(1))), ("a.cls", b"2"), ("a.bin", bytes(10**4)))
    with pytest.raises(gpuaug.SampleError, match=r"0\.tar/a\.png.*Make the dataset again"):
        list(gpuaug.DataLoader(dataset, on_error="skip", **CPU))
    assert Shards(tmp_path / "0.tar")[0]["cls"] == 2
