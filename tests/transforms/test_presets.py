"""Programs in the manner of torchvision's reference presets, run with either set of imports.

The segmentation one for v1 is among the programs of tests/migration.
"""

import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import v2

import gpuaug
import gpuaug.pil
from tests.transforms.pictures import assert_same_distribution, load, picture

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

THEIRS = SimpleNamespace(
    v1=torchvision.transforms.transforms,
    v2=v2,
    F=torchvision.transforms.functional,
    open=PIL.Image.open,
)
OURS = SimpleNamespace(
    v1=gpuaug.transforms,
    v2=gpuaug.transforms,
    F=gpuaug.transforms.functional,
    open=gpuaug.pil.Image.open,
)
CORNERS = [[4.0, 6, 30, 25], [25, 20, 50, 38]]
IDS = torch.arange(1, 131, dtype=torch.uint8).view(10, 13).kron(torch.ones(4, 4, dtype=torch.uint8))


@pytest.fixture
def file(tmp_path):
    THEIRS.F.to_pil_image(picture()).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def grow_to(T, side):
    class GrowTo(T.Transform):
        def __init__(self, fill):
            super().__init__()
            self.fills = T._utils._setup_fill_arg(fill)

        def make_params(self, inputs):
            lacking = [max(side - own, 0) for own in T._utils.query_chw(inputs)[:0:-1]]
            return {"after": lacking}

        def transform(self, inpt, params):
            if not any(params["after"]):
                return inpt
            fill = T._utils._convert_fill_arg(T._utils._get_fill(self.fills, type(inpt)))
            return T.functional.pad(inpt, padding=[0, 0, *params["after"]], fill=fill)

    return GrowTo({tv_tensors.Mask: 255, "others": 0})


def segmentation(T, backend, short, crop):
    first = {"pil": [], "tensor": [T.PILToTensor()], "tv_tensor": [T.ToImage()]}[backend]
    types = {tv_tensors.Image if backend == "tv_tensor" else torch.Tensor: torch.float32}
    return T.Compose(
        [
            *first,
            T.RandomResize(short, short + 1),
            T.RandomHorizontalFlip(1),
            grow_to(T, crop),
            T.RandomCrop(crop),
            *[T.PILToTensor()] * (backend == "pil"),
            T.ToDtype({**types, tv_tensors.Mask: torch.int64, "others": None}, scale=True),
            T.Normalize([0.4, 0.5, 0.6], [1, 1, 1]),
            T.ToPureTensor(),
        ]
    )


@pytest.mark.parametrize("where", ["__getitem__", "transform="])
@pytest.mark.parametrize("backend", ["pil", "tensor", "tv_tensor"])
def test_the_v2_segmentation_preset_is_recorded_whole(file, backend, where):
    expected = segmentation(v2, backend, 80, 110)(PIL.Image.open(file), tv_tensors.Mask(IDS))
    steps = segmentation(OURS.v2, backend, 80, 110)
    sample = OURS.open(file), tv_tensors.Mask(IDS)
    images, masks = load([sample] * 2, steps) if where == "transform=" else load([steps(*sample)])
    assert (images - expected[0]).abs().mean() < 1 / 255
    assert torch.equal(masks[-1], expected[1])


def test_a_custom_step_in_workers_treats_each_size_in_its_own_way():
    samples = [
        (gpuaug.Image(picture(size=(n, 20))), gpuaug.Mask(IDS[:n, :20])) for n in (20, 9, 15)
    ]
    _, masks = load(samples, grow_to(OURS.v2, 20), num_workers=1)
    assert (masks[:, :, 0] == 255).sum(1).tolist() == [0, 11, 5]


def custom(T, transform):
    class Custom(T.Transform):
        def make_params(self, inputs):
            return {"shift": random.randint(1, 9)}

        def transform(self, inpt, params):
            return transform(inpt, params["shift"])

    return Custom()


def test_a_custom_step_sees_tv_tensors_and_follows_the_seed():
    def shift_and_darken(inpt, shift):
        inpt = OURS.F.crop(inpt, 0, shift, 30, 30)
        return OURS.F.adjust_brightness(inpt, 0) if isinstance(inpt, tv_tensors.Image) else inpt

    step = custom(OURS.v2, shift_and_darken)
    sample = gpuaug.Image(picture()), gpuaug.Mask(np.tile(np.arange(52), (40, 1)))
    samples = [(*sample, gpuaug.Boxes([[10, 0, 20, 9]]), gpuaug.Keypoints([[10, 3]]))] * 6
    images, masks, boxes, points = batch = load(samples, step)
    shifts = masks[:, 0, 0].float()
    assert not images.any()
    assert len(shifts.unique()) > 1
    assert_close((torch.cat(boxes)[:, 0], torch.cat(points)[:, 0]), (10 - shifts,) * 2)
    assert_close(load(samples, step), batch)


@pytest.mark.parametrize(
    "transform", [lambda x, _: x // 2, lambda x, _: x.floor_divide_(2), lambda x, _: x - x.min()]
)
def test_a_custom_step_that_needs_values_gets_them(transform):
    with pytest.warns(gpuaug.GpuaugWarning, match="Custom runs as it is"):
        (found,) = load([picture()], custom(OURS.v2, transform), dtype=torch.uint8)
    assert torch.equal(found, transform(picture(), 0))


def detection_v1(imports):
    """Modules of (image, target) that move the boxes themselves, as plain tensors."""
    T, F = imports.v1, imports.F

    class Mirror(T.RandomHorizontalFlip):
        def forward(self, image, target):
            if torch.rand(1) < self.p:
                image, width = F.hflip(image), F.get_dimensions(image)[2]
                target["boxes"][:, [2, 0]] = width - target["boxes"][:, [0, 2]]
            return image, target

    class Distort(nn.Module):
        def forward(self, image, target):
            image, is_pil = T.ColorJitter(contrast=(1.3, 1.3))(image), F._is_pil_image(image)
            image = F.convert_image_dtype(F.pil_to_tensor(image)) if is_pil else image
            image = image[..., torch.tensor([1, 2, 0]), :, :]
            return F.to_pil_image(image) if is_pil else image, target

    class Reframe(nn.Module):
        def forward(self, image, target):
            height, width = T._setup_size(44, error_msg="")
            image = F.pad(image, [5, 6, 7, 8], fill=(123, 117, 104))
            image = F.resize(F.crop(image, 1, 2, height, width), [88, 88], antialias=True)
            target["boxes"] = (target["boxes"] + torch.tensor([3, 5, 3, 5])).clamp(0, 44) * 2
            return F.convert_image_dtype(F.pil_to_tensor(image), torch.float), target

    return Distort(), Mirror(p=1), Reframe()


def test_the_v1_detection_preset_is_recorded_whole(file):
    def sample(imports):
        pair = imports.open(file).convert("RGB"), {"boxes": torch.tensor(CORNERS)}
        for step in detection_v1(imports):
            pair = step(*pair)
        return pair

    (images, targets), expected = load([sample(OURS)]), sample(THEIRS)
    assert (images[0] - expected[0]).abs().mean() < 1.5 / 255
    assert torch.equal(targets["boxes"][0], expected[1]["boxes"])


def detection_v2(T):
    return T.Compose(
        [
            T.RandomZoomOut(fill=defaultdict(lambda: (123, 117, 104), {tv_tensors.Mask: 0})),
            T.RandomIoUCrop(),
            T.RandomHorizontalFlip(),
            T.ToImage(),
            T.ToDtype(torch.float, scale=True),
            T.ConvertBoundingBoxFormat(tv_tensors.BoundingBoxFormat.XYWH),
            T.SanitizeBoundingBoxes(),
            T.ToPureTensor(),
        ]
    )


def objects(image):
    boxes = tv_tensors.BoundingBoxes(CORNERS, format="XYXY", canvas_size=(40, 52))
    masks = torch.zeros(2, 40, 52, dtype=torch.uint8)
    masks[0, 6:25, 4:30] = masks[1, 20:38, 25:50] = 1
    return image, {"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": tv_tensors.Mask(masks)}


def as_lists(batch):
    return tuple(zip(*batch, strict=True))


def test_the_v2_detection_preset_is_distributed_as_torchvisions(file):
    torch.manual_seed(0)
    steps, real = detection_v2(OURS.v2), PIL.Image.open(file)
    ours = load([steps(*objects(OURS.open(file))) for _ in range(80)], collate_fn=as_lists)
    theirs = as_lists([detection_v2(v2)(*objects(real)) for _ in range(80)])
    for measure in (
        lambda image, target: image.mean(),
        lambda image, target: target["labels"].sum(),
        lambda image, target: target["boxes"][0, 2] / image.shape[2],
        lambda image, target: target["masks"].float().mean(),
    ):
        values = (torch.stack(list(map(measure, *each))).float() for each in (ours, theirs))
        assert_same_distribution(*(each.round(decimals=3) for each in values))


def test_a_translated_pipeline_returns_real_boxes_and_their_rows(file):
    steps = v2.Compose(
        [v2.Pad([0, 0, 30, 40]), v2.CenterCrop((28, 40)), v2.SanitizeBoundingBoxes()]
    )
    _, expected = steps(*objects(PIL.Image.open(file)))
    image, target = gpuaug.translate(steps)(*objects(OURS.open(file)))
    assert isinstance(image, gpuaug.Image)
    assert target["labels"].tolist() == expected["labels"].tolist() == [2]
    assert torch.equal(target["boxes"], expected["boxes"])
    assert target["boxes"].canvas_size == (28, 40)
    _, batch = load([(image, target)])
    assert_close({key: rows[0] for key, rows in batch.items()}, expected, allow_subclasses=True)


def test_torchvisions_ways_of_importing_v2_work():
    import gpuaug.transforms.v2.functional as F
    from gpuaug.transforms.v2 import Resize

    assert (F, Resize) == (OURS.F, OURS.v2.Resize)
