"""Ordinary transforms in `batch_transform`, and the YOLO recipe that they make with the mixers."""

import numpy as np
import pytest
import torch
from timm.data.mixup import mixup_target
from torch.testing import assert_close
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from gpuaug.samples.tags import LOOK
from tests.loading import blocks, load, waves
from tests.transforms.test_mixing import classes, detection, flat

SIZE = 48, 64
OFF = T.Mosaic(0, labels_getter=None)
NORMALIZE = T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25])
TURN = T.RandomAffine((20, 20), scale=(1.2, 1.2), fill=114)


def scene(number):
    masks = np.zeros((2, *SIZE), np.uint8)
    masks[0, 1:7, 2:9] = masks[1, 15:35, 20:50] = 1
    points = np.array([[[3, 2, 2], [8, 6, 2]], [[22, 20, 1], [45, 30, 2]]])
    count = 2 - number % 3
    return {
        "image": gpuaug.Image(np.roll(waves(*SIZE), 5 * number, 1)),
        "ids": gpuaug.Mask(blocks(*SIZE), fill=255, dtype=torch.int32),
        "planes": gpuaug.Mask(masks, channel_axis=0, dtype=torch.bool),
        "depth": gpuaug.Depth(blocks(*SIZE) / 2, fill=-1, interpolation="nearest"),
        "boxes": gpuaug.Boxes(np.array([[2, 1, 9, 7], [20, 15, 50, 35]])[:count]),
        "labels": [7, 8][:count],
        "area": [42, 600][:count],
        "masks": gpuaug.Masks(masks[:count]),
        "keypoints": gpuaug.Keypoints(points[:count], flip_pairs=[(0, 1)]),
    }


SCENES = [scene(number) for number in range(3)]


@pytest.mark.parametrize(
    "steps",
    [
        [TURN, T.ColorJitter(contrast=(1.3, 1.3)), T.ColorJitter(hue=(0.1, 0.1)), NORMALIZE],
        [T.RandomHorizontalFlip(1), T.CenterCrop((30, 40)), T.RandomPosterize(3, 1)],
        [v2.RandomApply([v2.Resize((20, 30))], 1), v2.ConvertBoundingBoxFormat("CXCYWH")],
        [T.Grayscale(), T.Pad(3, fill=200), T.SanitizeBoundingBoxes(8)],
    ],
)
def test_steps_give_after_a_mixer_what_they_give_in_transform(backend, steps):
    found = load(SCENES, None, backend, batch_transform=T.Compose([OFF, *steps]))
    expected = load(SCENES, T.Compose(steps))
    # A resize may round a file's levels, and not a batch's floats: half a level.
    assert_close(found.pop("image"), expected.pop("image"), atol=0.004, rtol=0)
    assert_close(found, expected)


def test_each_sample_draws_its_own_and_the_seed_decides():
    steps = T.Compose([OFF, T.RandomApply([T.RandomRotation(30)]), T.RandomHorizontalFlip()])
    first, again, other = (
        load([scene(0)] * 12, batch_transform=steps, seed=seed)["image"] for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert 4 < len(first.unique(dim=0)) < 12


@pytest.mark.parametrize(
    ("options", "grey"),
    [
        ({}, 114 / 255),
        ({"dtype": torch.uint8}, 114),
        ({"dtype": torch.bfloat16}, 114 / 255),
        ({"dtype": torch.float16, "memory_format": torch.channels_last}, 114 / 255),
        ({"transform": T.ToDtype(torch.float32)}, 114),
    ],
)
@pytest.mark.parametrize("step", [T.Pad(2, fill=114), T.Mosaic(scale=0.2, fill=114)])
def test_a_fill_is_in_the_units_that_transform_left(backend, options, grey, step):
    samples = [gpuaug.Image(waves(16, 16))] * 2
    plain = load(samples, backend=backend, **options)
    images = load(samples, backend=backend, batch_transform=T.Compose([OFF, step]), **options)
    assert (images.dtype, images.stride(1) == 1) == (plain.dtype, plain.stride(1) == 1)
    assert_close(images[:, :, 0, 0], torch.full((2, 3), grey).to(images))


@pytest.mark.parametrize(
    ("transform", "step", "message"),
    [
        (NORMALIZE, T.ColorJitter(0.3), "end of batch_transform"),
        (T.ToTensor(), TURN, "end of batch_transform"),
        (None, T.Pad(1, fill=0.45), "114 rather than"),
    ],
)
def test_steps_in_other_units_than_the_batchs_get_a_warning(transform, step, message):
    with pytest.warns(gpuaug.GpuaugWarning, match=message):
        load(SCENES, transform, batch_transform=T.Compose([OFF, step]))


@pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")
@pytest.mark.parametrize("first", [None, T.ToTensor()])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_normalize_alone_gives_floats_that_show_undoes(first, dtype):
    def batch(**options):
        return next(iter(gpuaug.DataLoader(SCENES, 3, device="cpu", **options)))

    found = batch(transform=first, dtype=dtype, batch_transform=NORMALIZE)
    expected = batch(transform=NORMALIZE)
    assert_close(found, expected)
    assert getattr(found["boxes"][0], LOOK) == getattr(expected["boxes"][0], LOOK)
    shown = (np.asarray(gpuaug.show(each), int) for each in (found, expected))
    assert abs(np.subtract(*shown)).max() <= 1


def recipe(*last):
    mosaic = T.Mosaic(scale=(0.8, 2.5))
    return T.Compose([mosaic, T.RandomAffine(15, (0.1, 0.1), (1, 1.5), interpolation=0), *last])


def test_the_recipe_keeps_every_annotation_on_its_object(backend):
    samples = [detection(number, "cxcywh", relative=True) for number in range(8)]
    steps = recipe(T.RandomHorizontalFlip(), T.SanitizeBoundingBoxes(5, 40))
    images, targets = load(samples, T.Resize((48, 64), 0), backend, batch_transform=steps)
    checked = 0
    for row, image in enumerate(images[:, 0]):
        boxes = targets["boxes"][row] * torch.tensor([64, 48] * 2)
        boxes = v2.functional.convert_bounding_box_format(boxes, "CXCYWH", "XYXY")
        rows = (targets[key][row] for key in ("labels", "names", "masks", "keypoints"))
        for box, label, name, mask, ((x, y, visible),) in zip(boxes, *rows, strict=True):
            if mask.sum() < 60:
                continue
            ys, xs = mask.nonzero().T
            drawn = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
            assert (box - drawn).abs().max() < 3
            assert image[mask > 0].median().item() == pytest.approx(int(label), abs=1e-3)
            assert name == str(int(label))
            assert not visible or mask[max(0, int(y) - 1) :, max(0, int(x) - 1) :][:3, :3].any()
            checked += 1
    assert checked > 10


def test_mosaic_rescales_each_picture_about_the_meeting_point():
    box = gpuaug.Boxes([[0, 0, 64, 48]])
    samples = [(gpuaug.Image(np.full(SIZE, 255, np.uint8)), box)] * 6
    images, boxes = load(samples, batch_transform=T.Mosaic(scale=(0.1, 0.25)))
    for image, four in zip(images[:, 0], boxes, strict=True):
        sides = four[:, 2:] - four[:, :2]
        assert ((sides[:, 0] >= 6) & (sides[:, 0] <= 16)).all()
        assert (sides[:, 1] - 0.75 * sides[:, 0]).abs().max() <= 1
        assert four[0, 2:].tolist() == four[3, :2].tolist()
        assert image.sum().round() == sides.prod(1).sum()
    assert len(torch.cat(boxes).diff().unique()) > 6


def test_labels_are_weighted_by_what_shows_of_each_rescaled_picture():
    images, labels = load(classes()[1:], batch_transform=T.Mosaic(scale=(0.2, 1), num_classes=6))
    areas = torch.nn.functional.one_hot(images[:, 0].round().long(), 6).sum((1, 2))[:, 1:]
    assert_close(labels[:, 1:], areas / areas.sum(1, keepdim=True))


def test_visibility_counts_what_every_stage_cut_off():
    def left(least, **stages):
        target = {"boxes": gpuaug.Boxes([[0, 0, 64, 48]], min_visibility=least), "labels": [1]}
        return len(load([(SCENES[0]["image"], target)], **stages)[1]["labels"][0])

    halves = T.CenterCrop((24, 64)), T.CenterCrop((24, 32)), T.CenterCrop((12, 32))
    later = T.Compose([halves[1], T.MixUp(), halves[2]])
    assert [left(x, transform=halves[0], batch_transform=later) for x in (0.12, 0.13)] == [1, 0]


def test_mosaic_drops_boxes_under_their_visibility():
    def areas(least):
        boxes = gpuaug.Boxes([[10, 10, 50, 40]], min_visibility=least)
        found = torch.cat(load([(SCENES[0]["image"], boxes)] * 8, batch_transform=T.Mosaic())[1])
        return (found[:, 2:] - found[:, :2]).prod(1)

    every = areas(0)
    assert 0 < len(areas(0.4)) < len(every)
    assert torch.equal(areas(0.4), every[every >= 0.4 * 1200])


def test_mosaic_carries_rotated_boxes():
    diamond = np.abs(np.mgrid[:48, :64] + 0.5 - [[[24]], [[32]]]).sum(0) < 14
    boxes = gpuaug.Boxes([[32, 24, 14 * 2**0.5, 14 * 2**0.5, 45]], format="cxcywhr")
    sample = SCENES[0]["image"], {"boxes": boxes, "masks": gpuaug.Masks([diamond])}
    _, target = load([sample] * 4, batch_transform=recipe())
    assert len(torch.cat(target["boxes"])) > 8
    for (x, y, *sides, angle), mask in zip(*map(torch.cat, target.values()), strict=True):
        ys, xs = mask.nonzero().T + 0.5
        own = torch.complex(xs - x, ys - y) * torch.exp(1j * angle.deg2rad())
        assert (torch.view_as_real(own).abs() < torch.tensor(sides) / 2 + 2).all()


def test_mixup_joins_the_objects_of_the_samples_that_it_blends(backend):
    samples = [detection(number) for number in range(12)]
    plain, given = load(samples)
    images, targets = load(samples, None, backend, batch_transform=T.MixUp(alpha=32, p=0.5))
    is_blended = (images != plain).flatten(1).any(1)
    assert 2 < is_blended.sum() < 10
    for key in ("boxes", "labels", "area", "masks", "keypoints", "names"):
        for row, found in enumerate(targets[key]):
            own = [given[key][at] for at in (row, row - 1)[: 1 + is_blended[row]]]
            assert [np.asarray(x).tolist() for x in found] == [
                np.asarray(x).tolist() for rows in own for x in rows
            ]


def test_a_flip_swaps_the_pairs_of_each_set_of_points_that_mixup_joined():
    samples = [(flat(n), gpuaug.Keypoints([[n, 1], [9, 2]], flip_pairs=[(0, 1)])) for n in (3, 4)]
    _, points = load(samples, batch_transform=T.Compose([T.MixUp(), T.RandomHorizontalFlip(1)]))
    assert points[0].tolist() == [[23, 2], [29, 1], [23, 2], [28, 1]]


@pytest.mark.parametrize("mixer", [T.MixUp, T.CutMix])
@pytest.mark.parametrize("p", [0, 0.5, 1])
def test_label_smoothing_matches_timm(mixer, p):
    sharp, smooth = (
        load(classes(20), batch_transform=mixer(num_classes=21, p=p, label_smoothing=amount))[1]
        for amount in (0, 0.1)
    )
    assert (sharp.diagonal() < 1).float().mean() == pytest.approx(p, abs=0.25 * (p > 0))
    for row, share in enumerate(sharp.diagonal()):
        pair = torch.tensor([row, (row - 1) % 20])
        assert_close(smooth[row], mixup_target(pair, 21, share, smoothing=0.1)[0])


@pytest.mark.parametrize("workers", [0, 1])
def test_setting_p_to_0_turns_the_mosaic_off_for_the_next_pass(workers):
    steps = T.Compose([mosaic := T.Mosaic(scale=(0.5, 1), labels_getter=None), T.Pad(0)])
    options = {"num_workers": workers, "persistent_workers": workers > 0, "device": "cpu"}
    with gpuaug.DataLoader(classes(8), 4, batch_transform=steps, **options) as loader:
        assert all(len(image.unique()) > 1 for images, _ in loader for image in images)
        mosaic.p = 0
        assert [x.unique().item() for images, _ in loader for x in images] == list(range(8))


def test_each_view_draws_its_own():
    views = T.Views(T.Resize((24, 32)), T.Resize((12, 16)))
    batch = load(SCENES, views, batch_transform=T.RandomHorizontalFlip(1))
    expected = load(SCENES, T.Compose([views, T.RandomHorizontalFlip(1)]))
    assert_close(batch.pop("image"), expected.pop("image"), atol=1 / 255, rtol=0)
    assert_close(batch, expected)


class Shift(v2.Transform):
    def transform(self, value, params):
        return v2.functional.crop(value, 10, 12, 30, 40)


@pytest.mark.filterwarnings("ignore:Shift has no translation")
def test_an_untranslated_step_can_follow_a_mixer(backend):
    samples = [{key: each[key] for key in ("image", "boxes", "masks")} for each in SCENES]
    found = load(samples, None, backend, batch_transform=T.Compose([T.MixUp(p=0), Shift(), TURN]))
    assert_close(found, load(samples, T.Compose([Shift(), TURN])), atol=0.004, rtol=0)


@pytest.mark.parametrize(
    ("target", "step", "message"),
    [
        (gpuaug.Boxes([1, 2, 3, 4]), TURN, r"batch\[1\] stale"),
        (gpuaug.Geometry(), TURN, r"batch\[1\] stale"),
        (gpuaug.Geometry(), T.MixUp(), r"batch\[1\] stale"),
        (0, T.RandomResize(10, 40), "fixed size"),
        (0, T.RandomCrop(100), "larger than the image"),
        (0, T.Views(TURN), "Put it in transform="),
    ],
)
def test_what_cannot_follow_is_refused(target, step, message):
    samples = [(SCENES[0]["image"], target)] * 4
    load(samples, batch_transform=NORMALIZE)
    with pytest.raises(ValueError, match=message):
        load(samples, batch_transform=step)


@pytest.mark.parametrize(
    ("coords", "options"),
    [([[0, 24, 30, 10, 45]], {"format": "cxcywhr"}), ([[-15, 10, 15, 20]], {"clip": False})],
)
def test_what_a_box_lost_is_counted_once(coords, options):
    """Each is centred on the left edge, so half of it shows."""
    boxes = gpuaug.Boxes(coords, min_visibility=0.49, **options)
    sample = gpuaug.Image(waves(*SIZE)), {"boxes": boxes, "area": [300.0]}
    steps = T.Compose([T.ColorJitter(0.1), OFF, T.RandomHorizontalFlip(1)])
    _, target = load([sample], batch_transform=steps)
    assert target["area"][0].tolist() == pytest.approx([150 if "format" in options else 300])


def test_a_sibling_with_a_row_for_each_box_is_not_left_behind_in_silence():
    def samples(fields=None, **others):
        boxes = gpuaug.Boxes([[0, 0, 5, 5], [20, 15, 40, 35]], fields=fields)
        return [(gpuaug.Image(waves(*SIZE)), {"boxes": boxes, "size": torch.ones(2), **others})] * 2

    ids, crop = torch.tensor([3, 4]), T.CenterCrop(24)
    with pytest.raises(ValueError, match=r"sibling\(s\) \['cls'\].*fields="):
        load(samples(cls=ids), batch_transform=crop)
    with pytest.raises(ValueError, match=r"sibling\(s\) \['cls'\].*fields="):
        load(samples(cls=[3, 4]), batch_transform=T.MixUp())
    for key, rows in {"category_id": ids, "names": ["cat", "dog"]}.items():
        with pytest.warns(gpuaug.GpuaugWarning, match=key):
            load(samples(**{key: rows}), batch_transform=T.MixUp())
    assert load(samples(["cls"], cls=ids), batch_transform=crop)[1]["cls"][0].tolist() == [4]
    assert load(samples((), cls=ids), batch_transform=crop)[1]["cls"][0].tolist() == [3, 4]


def test_what_a_collate_fn_made_is_not_misread_in_silence():
    def joined(samples):
        images, boxes = zip(*samples, strict=True)
        return torch.stack(images), torch.cat(boxes)

    samples = [(gpuaug.Image(waves(*SIZE)), gpuaug.Boxes([[0, 0, 5, 5]]))] * 2
    flip = T.RandomHorizontalFlip(1)
    with pytest.warns(gpuaug.GpuaugWarning, match=r"moves the images, but not batch\[1\]"):
        load(samples, collate_fn=joined, batch_transform=flip)
    with pytest.warns(gpuaug.GpuaugWarning, match="114 / 255 rather than 114"):
        load(samples, collate_fn=lambda own: joined(own)[0], batch_transform=TURN)
    with pytest.raises(ValueError, match=r"leave batch\[1\] stale"):
        load([samples[0][0]], collate_fn=gpuaug.pad_collate(multiple=32), batch_transform=flip)
