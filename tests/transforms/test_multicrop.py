"""FiveCrop and TenCrop, against torchvision's."""

import pytest
import torch
import torchvision.transforms as v1
from torch.testing import assert_close
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from tests.transforms.pictures import load, picture


@pytest.mark.parametrize("module", [v1, v2, T])
@pytest.mark.parametrize(
    ("name", "arguments"), [("FiveCrop", (15,)), ("TenCrop", ((9, 21),)), ("TenCrop", (15, True))]
)
def test_the_crops_and_their_order_are_torchvisions(module, name, arguments):
    pixels = picture()
    steps = module.Compose([getattr(module, name)(*arguments), module.Normalize([0.5], [2.0])])
    images, masks = load([(gpuaug.Image(pixels), gpuaug.Mask(pixels[0]))], steps)
    expected = torch.stack(getattr(v1, name)(*arguments)(pixels))[None]
    assert_close(torch.stack(images, 1), (expected / 255 - 0.5) / 2)
    assert torch.equal(torch.stack(masks, 1), expected[:, :, 0])


def test_an_image_that_is_too_small_is_named():
    with pytest.raises(gpuaug.SampleError, match=r"\(41, 41\) are larger.*\(40, 52\)"):
        load([picture()], T.FiveCrop(41))


@pytest.mark.parametrize("module", [v1, T])
def test_the_usual_lambda_is_told_what_to_do(module):
    stack = module.Lambda(lambda crops: torch.stack([module.ToTensor()(c) for c in crops]))
    with pytest.raises(TypeError, match=r"ToTensor.*torch.stack\(crops, 1\)"):
        gpuaug.translate(module.Compose([module.TenCrop(8), stack]))
