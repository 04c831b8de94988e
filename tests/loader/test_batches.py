"""Samples with leaves, from the datasets that people have."""

import dataclasses
import os
import threading

import numpy as np
import PIL.Image
import pytest
import torch
import torchvision
from torch.utils import data
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from tests.loader.helpers import AUGMENT, NOISE, Calls, Noise, Stream, grey_files, run

AS_BYTES = {"dtype": torch.uint8, "device": "cpu"}


@pytest.mark.parametrize("read", [gpuaug.Image, torchvision.datasets.folder.default_loader])
def test_image_folder_in_a_subset_of_a_concatenation(tmp_path, read):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        grey_files(tmp_path / name, 3)
    folder = torchvision.datasets.ImageFolder(tmp_path, loader=read)
    dataset = data.Subset(data.ConcatDataset([folder, folder]), [1, 5, 8])
    ((images, labels),) = gpuaug.DataLoader(dataset, 3, transform=T.CenterCrop(4), **AS_BYTES)
    assert images.shape == (3, 3, 4, 4)
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([10, 20, 20], [0, 1, 0])


@pytest.mark.parametrize("workers", [0, 1])
def test_voc_segmentation_through_leaves(tmp_path, workers):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for folder in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (root / folder).mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text("a\n")
    PIL.Image.fromarray(NOISE).save(root / "JPEGImages/a.jpg")
    mask = PIL.Image.fromarray(NOISE[..., 0] % 21)
    mask.putpalette(NOISE[:8].tobytes())
    mask.save(root / "SegmentationClass/a.png")
    dataset = torchvision.datasets.VOCSegmentation(tmp_path)
    options = {"transform": T.RandomHorizontalFlip(1), "num_workers": workers, **AS_BYTES}

    ((images, masks),) = gpuaug.DataLoader(dataset, leaves={1: gpuaug.Mask}, **options)

    assert np.array_equal(images[0].permute(1, 2, 0), np.asarray(dataset[0][0])[:, ::-1])
    assert np.array_equal(masks[0], NOISE[:, ::-1, 0] % 21)
    with pytest.raises(gpuaug.SampleError, match=r"leaves=\{1: gpuaug.Mask\}"):
        list(gpuaug.DataLoader(dataset, on_error="skip", **options))


@pytest.mark.parametrize("decode", [True, False])
def test_hugging_face_image_column(tmp_path, decode):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"image": grey_files(tmp_path, 3), "label": [0, 1, 2]})
    table = table.cast_column("image", datasets.Image(decode=decode))
    leaves = None if decode else {"image": gpuaug.Image}
    (batch,) = gpuaug.DataLoader(table, 3, leaves=leaves, transform=T.CenterCrop(4), **AS_BYTES)
    assert torch.equal(batch["image"][:, 0, 0, 0], 10 * batch["label"].byte())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dtype_and_memory_format(backend, dtype):
    options = {"dtype": dtype, "memory_format": torch.channels_last, **backend}
    (images,) = gpuaug.DataLoader([gpuaug.Image(NOISE)] * 2, 2, **options)
    assert images.is_contiguous(memory_format=torch.channels_last)
    # The default tolerances are those of rounding to each type.
    expected = torch.from_numpy(NOISE).permute(2, 0, 1) / 255
    torch.testing.assert_close(images[1].cpu(), expected.to(dtype))


def test_collate_fn_gets_tensors_in_the_main_process():
    def collate_fn(samples):
        return [(image.shape, index) for image, index in samples], os.getpid()

    samples = [(gpuaug.Image(NOISE[:size]), size) for size in (5, 9)]
    (batch,) = gpuaug.DataLoader(samples, 2, num_workers=1, collate_fn=collate_fn)
    assert batch == ([((3, 5, 32), 5), ((3, 9, 32), 9)], os.getpid())


def test_without_batching_each_sample_comes_alone():
    samples = list(gpuaug.DataLoader(Noise(3), batch_size=None, transform=AUGMENT))
    assert [(image.shape, index) for image, index, _ in samples] == [
        ((3, 8, 8), index) for index in range(3)
    ]


def test_batch_transform_takes_torchvisions_mixup():
    samples = [(gpuaug.Image(np.full((4, 4, 3), label, np.float32)), label) for label in (0, 1)]
    ((images, labels),) = gpuaug.DataLoader(samples, 2, batch_transform=v2.MixUp(num_classes=2))
    torch.testing.assert_close(images[:, 0, 0, 0].cpu(), labels[:, 1])
    assert 0 < labels[0, 0] < 1


def test_batch_transform_has_a_seeded_generator_on_the_iterating_thread():
    def draw(_):
        return gpuaug.rng().random(), threading.get_ident()

    first, again = (run(gpuaug.DataLoader(Noise(), 4, batch_transform=draw, seed=1)) for _ in "ab")
    assert first == again
    assert len(set(first)) == 3
    assert {thread for _, thread in first} == {threading.get_ident()}


def test_dataclasses_are_batched_with_no_leaves_too():
    @dataclasses.dataclass
    class Pair:
        x: int

    (batch,) = gpuaug.DataLoader([Pair(1), Pair(2)], 2)
    assert batch.x.tolist() == [1, 2]


def test_an_iterable_dataset_with_leaves():
    stream = Stream(Noise().__getitem__, 10)
    batches = list(gpuaug.DataLoader(stream, 3, num_workers=2, transform=AUGMENT))
    assert sorted(torch.cat([indices for _, indices, _ in batches]).tolist()) == list(range(10))
    assert len(set(torch.cat([draws for _, _, draws in batches]).tolist())) == 10


def test_a_yielded_batch_is_never_written_to_again(backend):
    loader = gpuaug.DataLoader(Noise(24), 2, transform=AUGMENT, **backend)
    kept = [(images, images.clone()) for _ in range(2) for images, _, _ in loader]
    assert all(torch.equal(images, copy) for images, copy in kept)


def test_the_loader_looks_only_a_few_batches_ahead(monkeypatch):
    monkeypatch.setenv("GPUAUG_THREADS", "2")
    dataset = Noise(400)
    batches = iter(gpuaug.DataLoader(dataset, 4))
    next(batches)
    assert dataset.fetched == list(range(16))


def test_slow_storage_is_read_many_files_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUAUG_THREADS", "1")
    (path,) = grey_files(tmp_path, 1)
    read, reading, most = gpuaug.storage.store.read_or_open, [], [0]

    def slow_read(*arguments):
        reading.append(None)
        most[0] = max(most[0], len(reading))
        threading.Event().wait(0.05)
        reading.pop()
        return read(*arguments)

    monkeypatch.setattr("gpuaug.storage.store.read_or_open", slow_read)
    list(gpuaug.DataLoader(Calls(lambda _: gpuaug.Image(path), 200), 2))
    assert most[0] > 16
