"""PadToSize, and the crop that looks at its mask."""

import numpy as np
import PIL.Image
import pytest
import torch

import gpuaug
from gpuaug import Image, Mask, codecs
from gpuaug import transforms as T
from tests.loading import load

REMAP = {7: 0, 8: 0, 26: 1, 0: 255}


def street():
    """After `REMAP`, only crops across column 100 hold two classes, though all hold two raw ids."""
    ids = np.where(np.arange(80)[:, None] % 2, 7, 8).repeat(200, 1).astype(np.uint8)
    ids[:, 100:] = 26
    ids[:, :10] = 0
    return ids


@pytest.fixture
def samples(tmp_path):
    """The image shows its mask's raw ids, so that any slip between the two shows."""
    for name in ("image", "mask"):
        PIL.Image.fromarray(street()).save(tmp_path / f"{name}.png")
    return [
        (Image(tmp_path / "image.png"), Mask(tmp_path / "mask.png", remap=REMAP, fill=255))
    ] * 24


def shares(masks):
    labelled = [mask[mask != 255] for mask in masks]
    return np.array([ids.bincount().max() / len(ids) if len(ids) else 1 for ids in labelled])


def assert_aligned(images, masks):
    raw = (images[:, 0] * 255).round().long()
    assert torch.equal(raw.apply_(REMAP.get), masks)


def test_pad_to_size_pads_right_and_bottom_only_where_needed(backend):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 12, 16, 3), np.uint8)
    parts = [pixels[0], pixels[1, :5], pixels[2, :9, :3]]
    boxes = [[1.0, 1.0, 3.0, 4.0]]
    samples = [(Image(p), Mask(p[..., 0], fill=255), gpuaug.Boxes(boxes)) for p in parts]
    images, masks, moved = load(samples, T.PadToSize((12, 16), 9), backend, dtype=torch.uint8)
    for part, image, mask, own in zip(parts, images, masks, moved, strict=True):
        widths = (0, 12 - part.shape[0]), (0, 16 - part.shape[1])
        assert (
            image.permute(1, 2, 0).numpy() == np.pad(part, (*widths, (0, 0)), constant_values=9)
        ).all()
        assert (mask.numpy() == np.pad(part[..., 0], widths, constant_values=255)).all()
        assert own.tolist() == boxes
    assert T.PadToSize((20, 10))(Image(pixels[0])).shape == (20, 16, 3)


@pytest.mark.parametrize(
    "before",
    [[], [T.RandomHorizontalFlip(), T.Pad(6, padding_mode="reflect")], [T.Resize((160, 220), 0)]],
    ids=["plain", "flipped", "resized"],
)
def test_no_class_fills_a_crop(samples, before):
    free, bound = (
        load(samples, T.Compose([*before, T.RandomCrop((40, 120), max_class_share=share)]))
        for share in (None, 0.65)
    )
    # Up to one in a hundred for the reduced copy.
    assert shares(bound[1]).max() <= 0.66 < shares(free[1]).max()
    assert_aligned(*bound)
    kept = shares(free[1]) < 0.64
    assert kept.any()
    assert torch.equal(free[1][kept], bound[1][kept])


def test_it_draws_ten_more_times_and_then_gives_up():
    """A crop with no limit draws its place once, from the same stream."""
    columns = np.arange(99, dtype=np.uint8)[None]
    samples = [(Image(columns), Mask(columns * 0))] * 6
    free, others = T.RandomCrop((1, 2)), [T.RandomCrop((1, 99))] * 10
    found, _ = load(samples, T.RandomCrop((1, 2), max_class_share=0.5))
    assert torch.equal(found, load(samples, T.Compose([*others, free]))[0])
    assert not torch.equal(found, load(samples, free)[0])


def test_unlabelled_pixels_count_for_no_class():
    ids = np.array([[255] * 8 + [1, 2] + [255] * 8], np.uint8)
    masks = load([Mask(ids)] * 30, T.RandomCrop((1, 8), max_class_share=0.6))
    assert (shares(masks) == 0.5).all()


def test_the_mask_is_decoded_once_and_the_image_only_where_it_shows(samples, monkeypatch):
    decode, calls = codecs.decode, []

    def counted(data, header, reading, window, *rest):
        calls.append((reading.mode, window))
        return decode(data, header, reading, window, *rest)

    monkeypatch.setattr(codecs, "decode", counted)
    crop = T.RandomCrop(40, max_class_share=0.6)
    load(samples, crop)
    assert [window[2] - window[0] for mode, window in calls if mode == "RGB"] == [40] * 24
    assert len(calls) == 48
    calls.clear()
    load(samples, T.Views(crop, crop))
    assert len(calls) == 48


@pytest.mark.parametrize("cache", ["ram", "device", gpuaug.Cache(quality=95)], ids=str)
def test_caches_and_backends_draw_the_same_crops(samples, backend, cache):
    crop = T.RandomCrop((40, 60), max_class_share=0.75)
    expected, found = (
        [masks.cpu() for _ in range(2) for _, masks in loader]
        for options in ({}, {"cache": cache, **backend})
        for loader in [gpuaug.DataLoader(samples[:6], 6, transform=crop, seed=0, **options)]
    )
    assert torch.equal(torch.cat(found), torch.cat(expected))


@pytest.mark.gpu
def test_a_mask_in_the_device_cache_is_read_back(samples, card):
    crop = T.RandomCrop((40, 120), max_class_share=0.65)
    batch = load(samples[:6], crop, {"backend": "kornia", "device": "cuda"}, cache="device")
    assert torch.equal(batch[1], load(samples[:6], crop)[1])
    assert card is None or card.count("download") > 6


def test_a_shrunken_cache_and_getitem(samples):
    crop = T.RandomCrop((40, 120), max_class_share=0.65)
    assert shares(load(samples, crop, cache=gpuaug.Cache(max_side=100))[1]).max() <= 0.66
    torch.manual_seed(0)
    images, masks = load([crop(*sample) for sample in samples])
    assert shares(masks).max() <= 0.66
    assert_aligned(images, masks)


def test_a_mask_that_is_remapped_after_its_crop_stays_with_its_image():
    torch.manual_seed(0)
    crop = T.RandomCrop((40, 60), max_class_share=0.65)
    cropped = [crop(Image(street()), Mask(street())) for _ in range(12)]
    assert_aligned(*load([(image, Mask(mask, remap=REMAP)) for image, mask in cropped]))


def test_each_channel_of_a_one_hot_mask_is_a_class():
    ids = np.repeat([0, 1, 2], [70, 10, 20])[None].repeat(30, 0)
    crop = T.RandomCrop((20, 40), max_class_share=0.7)
    one_hot = load([Mask(np.eye(3, dtype=np.uint8)[ids], channel_axis=-1)] * 12, crop)
    assert torch.equal(one_hot.argmax(1), load([Mask(ids)] * 12, crop))


def test_mistakes_are_named(samples):
    with pytest.raises(gpuaug.SampleError, match=r"needs class ids.*gpuaug\.Mask"):
        load([samples[0][0]], T.RandomCrop(8, max_class_share=0.75))
    with pytest.raises(ValueError, match=r"max_class_share must be in \(0, 1\]"):
        T.RandomCrop(8, max_class_share=75)
