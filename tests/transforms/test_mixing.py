import io

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from tests.transforms.pictures import CPU, assert_same_distribution, load

SIZE = 24, 32


def flat(number):
    return gpuaug.Image(torch.full((3, *SIZE), float(number)))


def classes(count=6):
    """Sample n is all n, and of class n."""
    return [(flat(number), number) for number in range(count)]


@pytest.mark.parametrize("mixer", [T.MixUp, T.CutMix, T.Mosaic])
def test_soft_labels_say_how_much_of_each_image_there_is(backend, mixer):
    images, labels = load(classes(), None, backend, batch_transform=mixer(num_classes=7))
    assert (labels.shape, labels.dtype, labels.device.type) == ((6, 7), torch.float32, "cpu")
    assert_close(labels.sum(1), torch.ones(6))
    assert_close(images.mean((1, 2, 3)).cpu(), labels @ torch.arange(7.0))
    assert len(labels.diagonal().unique()) > 3


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_shares_and_partners_follow_torchvision(name):
    torch.manual_seed(0)
    images, labels = torch.zeros(1000, 1, *SIZE), torch.arange(1000)
    ours = getattr(T, name)(alpha=0.4, num_classes=1000)(images, labels)[1]
    assert_close(ours.diagonal() + ours.roll(1, 1).diagonal(), torch.ones(1000))
    mixer = getattr(v2, name)(alpha=0.4, num_classes=2)
    theirs = [mixer(images[:2], labels[:2])[1][0, 0] for _ in range(1000)]
    assert_same_distribution(ours.diagonal(), theirs)


@pytest.mark.parametrize("mixer", [T.MixUp, T.CutMix, T.Mosaic])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_type_layout_and_input_are_kept(mixer, dtype):
    images = (torch.arange(4) * 60).view(4, 1, 1, 1).expand(4, 3, *SIZE).to(dtype)
    images = images.contiguous(memory_format=torch.channels_last)
    before = images.clone()
    mixed, labels = mixer()(images, torch.eye(4))
    assert (mixed.dtype, mixed.stride()) == (dtype, images.stride())
    assert torch.equal(images, before)
    # Both types round to whole numbers at worst.
    assert_close(
        mixed.float().mean((1, 2, 3)), labels @ (torch.arange(4.0) * 60), atol=0.51, rtol=0
    )


@pytest.mark.parametrize("mixer", [T.CutMix, T.Mosaic])
def test_masks_and_depth_are_pasted_with_the_pixels(backend, mixer):
    def sample(number):
        ids = torch.arange(SIZE[0] * SIZE[1]).view(SIZE) + 1000 * number
        image = gpuaug.Image(ids.float())
        return {
            "image": image,
            "mask": gpuaug.Mask(ids),
            "depth": gpuaug.Depth(ids.float()),
            "id": number,
        }

    batch = load(list(map(sample, range(5))), None, backend, batch_transform=mixer())
    assert torch.equal(batch["image"], batch["depth"])
    assert torch.equal(batch["image"][:, 0].long(), batch["mask"])
    assert len((batch["mask"] // 1000).flatten(1).unique(dim=1).T) > 1
    assert batch["id"].tolist() == [0, 1, 2, 3, 4]


def detection(number, format="xyxy", relative=False):
    """Up to three rectangles, each painted with its own label and with a point at its centre."""
    corners = np.array([[1, 2, 10, 12], [13, 1, 30, 9], [8, 14, 27, 23]], float)[: number % 4]
    labels = [10 * number + row + 1 for row in range(len(corners))]
    masks = np.zeros((len(corners), *SIZE), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, corners.astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    sides = corners[:, 2:] - corners[:, :2]
    centres = np.floor(corners[:, :2] + sides / 2) + 0.5
    boxes = corners if format == "xyxy" else np.hstack([corners[:, :2] + sides / 2, sides])
    return gpuaug.Image(np.tensordot(labels, masks, 1).astype(np.float32)), {
        "boxes": gpuaug.Boxes(
            boxes / (SIZE[::-1] * 2) if relative else boxes,
            format=format,
            relative=relative,
            fields=("labels", "area", "masks", "keypoints", "names"),
        ),
        "labels": labels,
        "names": list(map(str, labels)),
        "area": sides.prod(1),
        "masks": gpuaug.Masks(masks),
        "keypoints": gpuaug.Keypoints(np.hstack([centres, np.ones((len(corners), 1))])[:, None]),
        "image_id": number,
    }


@pytest.mark.parametrize(("format", "relative"), [("xyxy", False), ("cxcywh", True)])
@pytest.mark.parametrize(
    "arguments", [{}, {"pin_memory": True}, {"transform": T.RandomHorizontalFlip()}]
)
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_mosaic_keeps_every_annotation_on_its_object(backend, format, relative, arguments):
    samples = [detection(number, format, relative) for number in range(8)]
    images, targets = load(samples, backend=backend, batch_transform=T.Mosaic(), **arguments)
    visibilities = set()
    for row, image in enumerate(images[:, 0].cpu()):
        target = {key: column[row] for key, column in targets.items()}
        assert sorted(target["labels"].tolist()) == image[image > 0].unique().tolist()
        assert list(target["names"]) == [str(label) for label in target["labels"].tolist()]
        boxes = target["boxes"] * torch.tensor(SIZE[::-1] * 2 if relative else 1)
        boxes = v2.functional.convert_bounding_box_format(boxes, format.upper(), "XYXY")
        for at, label in enumerate(target["labels"]):
            ys, xs = torch.nonzero(image == label).T
            drawn = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float()
            assert_close(boxes[at], drawn, atol=1e-4, rtol=0)
            assert torch.equal(target["masks"][at].cpu() > 0, image == label)
            assert target["area"][at] == pytest.approx(len(xs), rel=1e-4)
            x, y, visible = target["keypoints"][at, 0].tolist()
            under = image[int(y), int(x)] if 0 <= x < SIZE[1] and 0 <= y < SIZE[0] else 0
            assert bool(visible) == bool(under == label)
            visibilities.add(visible)
    assert visibilities == {0, 1}
    assert max(len((labels // 10).unique()) for labels in targets["labels"]) >= 3


def test_mosaic_keeps_each_views_fields_with_its_boxes():
    views = T.Views(T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1))
    images, targets = load(list(map(detection, range(4))), views, batch_transform=T.Mosaic())
    for view in range(2):
        columns = images[view], targets["labels"][view], targets["boxes"][view]
        for image, labels, boxes in zip(*columns, strict=True):
            assert sorted(labels.tolist()) == image[image > 0].unique().tolist()
            assert len(boxes) == len(labels)


def test_mosaic_leaves_out_cut_off_points_that_have_no_visibility():
    points = np.mgrid[: SIZE[1], : SIZE[0]].reshape(2, -1).T + 0.5
    samples = [(flat(number), gpuaug.Keypoints(points)) for number in range(4)]
    for moved in load(samples, batch_transform=T.Mosaic())[1]:
        assert sorted(moved.tolist()) == points.tolist()


@pytest.mark.parametrize("mixer", [T.MixUp, T.CutMix, T.Mosaic])
def test_a_batch_of_one_keeps_its_label(mixer):
    images, labels = load([(flat(2), 2)], batch_transform=mixer(num_classes=3))
    assert_close(labels, torch.tensor([[0.0, 0, 1]]))
    assert (images == 2).all()


def test_mosaic_with_p_0_changes_nothing():
    samples = [detection(number) for number in range(4)]
    (images, targets), (plain, given) = load(samples, batch_transform=T.Mosaic(0)), load(samples)
    assert targets.pop("names")[3] == given.pop("names")[3]
    assert_close((images, targets), (plain, given))


def test_draws_follow_the_loaders_seed_and_containers_choose_between_mixers():
    either = T.RandomChoice([T.MixUp(num_classes=6), T.CutMix(num_classes=6)])
    batches = [load(classes(), batch_transform=either, seed=seed)[0] for seed in (*range(8), 0)]
    assert torch.equal(batches[0], batches[-1])
    assert {bool((batch % 1).any()) for batch in batches} == {True, False}


def test_labels_getter_finds_labels_and_leaves_the_index():
    samples = [(number, *sample) for number, sample in enumerate(classes())]
    mixer = T.MixUp(num_classes=6, labels_getter=lambda batch: batch[2])
    index, images, labels = load(samples, batch_transform=mixer)
    assert index.tolist() == list(range(6))
    assert_close(images.mean((1, 2, 3)), labels @ torch.arange(6.0))


def test_views_are_mixed_alike():
    mixer = T.MixUp(num_classes=6)
    (large, small), _ = load(classes(), T.Views(T.Resize(16), T.Resize(8)), batch_transform=mixer)
    assert_close(large.mean((1, 2, 3)), small.mean((1, 2, 3)))


MASK = gpuaug.Mask(np.zeros(SIZE, np.uint8))


@pytest.mark.parametrize(
    ("mixer", "sample", "message"),
    [
        (T.MixUp(), (flat(0), MASK), r"batch\[1\] stale.*CutMix"),
        (T.MixUp(), (flat(0), gpuaug.Depth(np.zeros(SIZE))), "depth map"),
        (T.CutMix(), detection(1), r"\['boxes'\] stale.*Mosaic"),
        (T.CutMix(), (flat(0), gpuaug.Masks(np.ones((2, *SIZE)))), "instances"),
        (T.Mosaic(), (flat(0), gpuaug.Boxes([1, 2, 3, 4])), "stale"),
        (T.Mosaic(), (flat(0), gpuaug.Keypoints(np.ones((1, 2, 2)))), "visibility"),
        (T.CutMix(num_classes=2), (flat(0), 1, np.ones((3, 4))), r"batch\[2\] stale"),
        (T.CutMix(), (flat(0), MASK, 1), r"labels_getter=lambda batch: batch\[2\]"),
        (T.Mosaic(), (flat(0), np.ones(1), gpuaug.Boxes([[1, 2, 3, 4]])), "fields="),
        (T.MixUp(), (flat(0), 1), "num_classes"),
        (T.MixUp(num_classes=2), (flat(0), 2), "runs from 2 to 2"),
        (T.MixUp(num_classes=2), (flat(0), "cat"), "found no labels"),
        (T.MixUp(num_classes=2), (flat(0), np.ones(3)), "3 columns"),
        (T.MixUp(labels_getter=lambda batch: batch[1] + 0), (flat(0), 1), "itself an entry"),
    ],
)
def test_what_cannot_be_mixed_is_refused(mixer, sample, message):
    with pytest.raises(ValueError, match=message):
        load([sample] * 2, batch_transform=mixer)


def test_a_list_of_instance_masks_is_not_taken_for_maps():
    masks = [torch.zeros(2, *SIZE, dtype=torch.uint8)] * 2
    with pytest.raises(ValueError, match="stale"):
        T.CutMix()(torch.zeros(2, 3, *SIZE), masks)


@pytest.mark.parametrize(
    "make",
    [
        T.Mosaic,
        v2.MixUp,
        lambda: T.Compose([T.Resize(8), T.CutMix()]),
        lambda: T.Views(T.MixUp()),
        lambda: v2.Compose([v2.Resize(8), v2.RandomChoice([v2.CutMix(), v2.MixUp()])]),
    ],
)
def test_a_mixer_in_transform_is_refused_with_the_remedy(make):
    with pytest.raises(TypeError, match="batch_transform="):
        gpuaug.DataLoader(classes(), transform=make(), **CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("labels_on", ["cpu", "cuda"])
@pytest.mark.parametrize("mixer", [T.MixUp, T.CutMix, T.Mosaic])
def test_a_card_gives_the_cpus_mixture(mixer, labels_on):
    images, labels, results = torch.rand(4, 3, *SIZE), torch.arange(4), []
    for batch in ((images, labels), (images.cuda(), labels.to(labels_on))):
        torch.manual_seed(0)
        results.append(mixer(num_classes=5)(*batch))
    assert [part.device.type for part in results[1]] == ["cuda", labels_on]
    torch.testing.assert_close([part.cpu() for part in results[1]], list(results[0]))


@pytest.mark.gpu
def test_mosaic_carries_instance_masks_on_a_card():
    samples = [detection(number) for number in range(4)]
    (_, found), (_, expected) = (
        next(iter(gpuaug.DataLoader(samples, 4, batch_transform=T.Mosaic(), seed=0, device=device)))
        for device in ("cuda", "cpu")
    )
    assert all(masks.is_cuda for masks in found["masks"])
    torch.testing.assert_close(found["masks"], expected["masks"], check_device=False)


def test_the_loaders_notes_on_a_batch_can_be_saved_and_loaded():
    file, batch = io.BytesIO(), load([detection(2)])
    torch.save(batch, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True)[1]["boxes"][0], batch[1]["boxes"][0])
