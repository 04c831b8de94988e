"""A leaf that meets code which wants pixels is never skipped, and the error names the remedy."""

import math
import operator
from importlib import import_module as library

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import torchvision.transforms as v1
from torchvision.transforms import v2

import gpuaug
from tests.loader.helpers import NOISE, Calls

pytestmark = pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")


def skipping(step):
    def sample(index):
        if index % 2:
            step(gpuaug.Image(NOISE))
        return gpuaug.Image(NOISE)

    return gpuaug.DataLoader(Calls(sample, 6), 6, on_error="skip", device="cpu")


def wants_a_tensor(image):
    if not isinstance(image, torch.Tensor):
        raise ValueError("give this step a tensor")


def asserts_a_tensor(image):
    if not torch.is_tensor(image):
        raise AssertionError


def checks_its_type(image):
    if type(image) is not np.ndarray:
        raise ValueError("bad input")


def refuses(image):
    raise TypeError("unsupported input")


def unpacks_its_size(image):
    width, height = image.size
    return width * height


def views_an_entry(leaf):
    sample = {"image": leaf, "label": 1}
    sample["flat"] = sample["image"].view(-1)


def labels_badly(leaf, label="cat"):
    sample = {"image": leaf, "label": label}
    return leaf, sample["label"] + 1


def wants_it_larger(image):
    if image.shape[0] < 64:
        raise ValueError(f"{image} is too small")


USUAL, TRANSLATE = "loader's transform=, or take it from gpuaug.transforms", "gpuaug.translate"
REFUSALS = [
    (v1.functional.hflip, "gpuaug.transforms.functional"),
    (v1.functional.to_tensor, "gpuaug.transforms.functional"),
    (lambda leaf: v1.functional.normalize(leaf, 0, 1), "gpuaug.transforms.functional"),
    (v2.functional.horizontal_flip, "gpuaug.transforms.functional"),
    (v1.Resize(4), TRANSLATE),
    (lambda leaf: library("albumentations").Compose([])(image=leaf), TRANSLATE),
    (lambda leaf: library("timm.data").create_transform(8, is_training=True)(leaf), TRANSLATE),
    (lambda leaf: library("transformers").ViTImageProcessor()([leaf]), TRANSLATE),
    (lambda leaf: library("cv2").resize(leaf, (4, 4)), "gpuaug.cv2"),
    (lambda leaf: library("cv2").flip(gpuaug.Mask(NOISE[..., 0]), 1), "gpuaug.cv2"),
    (PIL.Image.fromarray, "gpuaug.pil"),
    (lambda leaf: PIL.ImageOps.expand(leaf, 2), "gpuaug.pil"),
    (lambda leaf: leaf.convert("RGB"), "gpuaug.pil"),
    (lambda leaf: leaf.resize((4, 4)), "gpuaug.pil"),
    (lambda leaf: leaf.size[0], "gpuaug.pil"),
    (unpacks_its_size, "gpuaug.pil"),
    (lambda leaf: [*leaf.size], ""),
    (torch.from_numpy, "Delete torch.from_numpy"),
    (lambda leaf: v1.RandomCrop.get_params(leaf, (2, 2)), "that class from gpuaug.transforms"),
    (lambda leaf: torch.stack([leaf]), USUAL),
    (lambda leaf: torch.nn.functional.interpolate(leaf, (4, 4)), USUAL),
    (lambda leaf: leaf.view(3, -1), USUAL),
    (lambda leaf: leaf.float().view(3, -1), USUAL),
    (lambda leaf: leaf.float().flatten(1), USUAL),
    (lambda leaf: leaf[:4].view(-1), USUAL),
    (lambda _: gpuaug.Image(NOISE).view(-1), USUAL),
    (views_an_entry, USUAL),
    (lambda leaf: math.sqrt(leaf), USUAL),
    (lambda leaf: library("kornia").color.rgb_to_hsv(leaf), USUAL),
    (wants_a_tensor, USUAL),
    (refuses, USUAL),
    (asserts_a_tensor, USUAL),
    (checks_its_type, USUAL),
]


@pytest.mark.parametrize(("step", "remedy"), REFUSALS)
def test_a_refused_leaf_is_never_skipped(step, remedy):
    loader = skipping(step)
    with pytest.raises(gpuaug.SampleError, match=rf"(?s)\[1\].*holds no pixels yet.*{remedy}"):
        list(loader)
    assert not loader.skipped


def test_an_installed_dataset_with_no_source_is_judged_alike():
    source = "lambda self, index: gpuaug.Image(NOISE).view(-1)"
    getitem = eval(compile(source, "/site-packages/data.py", "eval"))
    dataset = type("Installed", (list,), {"__getitem__": getitem})([0])
    with pytest.raises(gpuaug.SampleError, match="holds no pixels yet"):
        list(gpuaug.DataLoader(dataset))


@pytest.mark.parametrize("step", [lambda _: refuses(1, 2), lambda _: np.no_such_function()])
def test_a_call_that_no_sample_could_pass_is_never_skipped(step):
    with pytest.raises(gpuaug.SampleError, match="Mend the cause"):
        list(skipping(step))


@pytest.mark.parametrize(
    "step",
    [
        lambda _: v1.functional.to_tensor(None),
        lambda _: None.shape,
        lambda _: {}["Mask"],
        lambda leaf: list(len(leaf)),
        lambda leaf: wants_a_tensor(None),
        lambda leaf: gpuaug.Image(None),
        lambda leaf: gpuaug.Image(math.nan),
        lambda leaf: (leaf, operator.index("7")),
        lambda leaf: (leaf, math.nan.strip()),
        lambda leaf: leaf.shape[0] + "7",
        lambda leaf: leaf.reshape(3, 5, 5),
        lambda leaf: library("cv2").resize(None, leaf.shape[:2]),
        lambda leaf: library("skimage.color").rgba2rgb(leaf),
        labels_badly,
        wants_it_larger,
    ],
)
def test_bad_data_that_raises_the_same_types_is_still_skipped(step):
    assert len(next(iter(skipping(step)))) == 3
