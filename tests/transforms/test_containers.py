import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import gpuaug
from gpuaug import codecs
from gpuaug import transforms as T
from tests.loading import blocks, load, noise

DOT = gpuaug.Image(np.ones((1, 1), np.uint8))


def shapes(transform, count=600):
    return Counter(image.shape[1] for image in load([DOT] * count, transform, collate_fn=list))


# With 600 draws a share is within 0.07 of its probability at 3.4 standard deviations.
def test_random_apply_takes_all_steps_or_none():
    sizes = shapes(T.RandomApply([T.Pad(1), T.Pad(2)], p=0.3))
    assert set(sizes) == {1, 7}
    assert sizes[7] / 600 == pytest.approx(0.3, abs=0.07)


def test_random_choice_follows_its_weights():
    sizes = shapes(T.RandomChoice([T.Pad(1), T.Pad(2), T.Pad(3)], p=[1, 0, 3]))
    assert set(sizes) == {3, 7}
    assert sizes[7] / 600 == pytest.approx(0.75, abs=0.07)


def test_random_order_takes_every_order():
    sizes = shapes(T.RandomOrder([T.Pad(1), T.Resize(10)]))
    assert set(sizes) == {10, 12}
    assert sizes[10] / 600 == pytest.approx(0.5, abs=0.07)


def test_views_differ_and_come_from_one_decode(backend, tmp_path, monkeypatch):
    v2.ToPILImage()(noise(40, 40)).save(path := tmp_path / "a.png")
    decodes, decode = [], codecs.decode
    monkeypatch.setattr(codecs, "decode", lambda *a: decodes.append(1) or decode(*a))
    views = T.Views(T.RandomCrop(16), T.RandomCrop(16), T.Resize(8))
    transform = T.Compose([views, T.Normalize([0], [2])])
    (first, second, small), labels = load([(gpuaug.Image(path), 5)], transform, backend)
    assert (first.shape, small.shape, labels.tolist()) == ((1, 3, 16, 16), (1, 3, 8, 8), [5])
    assert not torch.equal(first, second)
    assert 0.4 < first.max() <= 0.5
    assert len(decodes) == 1


def test_views_can_be_recorded_in_getitem():
    ids = blocks(32, 32)
    images, masks = T.Views(T.RandomCrop(20), T.RandomCrop(9))(gpuaug.Image(ids), gpuaug.Mask(ids))
    images, masks = load([(images, masks)], T.RandomHorizontalFlip(), dtype=torch.uint8)
    for image, mask, side in zip(images, masks, (20, 9), strict=True):
        assert mask.shape == (1, side, side)
        assert torch.equal(image[:, 0].long(), mask)


class RecordsItself(torch.utils.data.Dataset):
    ids = noise(30, 30, 1)[0]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        sample = {"image": gpuaug.Image(self.ids), "mask": gpuaug.Mask(self.ids), "name": "x"}
        return T.RandomCrop(12)(T.RandomHorizontalFlip()(sample))


def test_transforms_called_in_getitem_share_draws_and_follow_the_seed():
    batch = load(RecordsItself(), T.RandomVerticalFlip(), dtype=torch.uint8)
    assert torch.equal(batch["image"][:, 0].long(), batch["mask"])
    assert len(batch["mask"].unique(dim=0)) == 6
    assert batch["name"] == ["x"] * 6
    again = load(RecordsItself(), T.RandomVerticalFlip(), dtype=torch.uint8, num_workers=1)
    assert torch.equal(again["mask"], batch["mask"])


def test_recording_does_not_touch_storage_and_survives_pickling(tmp_path):
    leaf = T.Resize(4)(gpuaug.Image(path := tmp_path / "later.png"))
    v2.ToPILImage()(noise(8, 16)).save(path)
    assert leaf.shape == pickle.loads(pickle.dumps(leaf)).shape == (4, 8, 3)


def test_a_group_draws_its_own_geometry():
    image = gpuaug.Image(noise(30, 30))
    first, same, (own,) = load([(image, image, gpuaug.Group([image]))] * 4, T.RandomCrop(9))
    assert torch.equal(first, same)
    assert not torch.equal(first, own)


@pytest.mark.parametrize(
    "foreign", [v2.RandomHorizontalFlip(1), v2.Compose([v2.Resize(4)]), v2.ToImage(), v1.Resize(4)]
)
@pytest.mark.parametrize(
    "leaf", [DOT, gpuaug.Mask(blocks(4, 4)), gpuaug.Boxes([0, 0, 1, 1])], ids=repr
)
def test_torchvision_never_passes_over_a_leaf(foreign, leaf):
    with pytest.raises((TypeError, ValueError), match=r"gpuaug"):
        foreign(leaf)


def test_a_transform_with_nothing_to_act_on_is_an_error():
    with pytest.raises(gpuaug.SampleError, match="no leaves"):
        load([torch.zeros(3, 4, 4)], T.Resize(2))
    with pytest.raises(ValueError, match=r"gpuaug\.Image"):
        T.Resize(2)(torch.zeros(3, 4, 4))


def test_a_step_put_in_later_is_translated():
    from torchvision import transforms as theirs

    pipeline = gpuaug.translate(theirs.Compose([theirs.Resize((9, 9)), theirs.ToTensor()]))
    pipeline.transforms[0] = theirs.CenterCrop(6)
    image = torch.arange(300).to(torch.uint8).view(3, 10, 10)
    (batch,) = gpuaug.DataLoader([gpuaug.Image(image)], transform=pipeline)
    torch.testing.assert_close(batch[0], image[:, 2:8, 2:8] / 255)
