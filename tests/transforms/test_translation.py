import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import torchvision.transforms as v1
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from gpuaug import translate
from gpuaug.translation.seeding import seeded_calls
from tests.transforms.pictures import load, picture

pytestmark = [
    pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning"),
    pytest.mark.filterwarnings("ignore:The transform `ToTensor"),
]

BICUBIC, NEAREST = v1.InterpolationMode.BICUBIC, v1.InterpolationMode.NEAREST
# No argument has its default, so that one which is lost shows.
ARGUMENTS = {
    "AugMix": (5, 2, 2, 0.5, False, NEAREST, [1, 2, 3]),
    "AutoAugment": (v1.AutoAugmentPolicy.SVHN, NEAREST, [1, 2, 3]),
    "CenterCrop": ((5, 7),),
    "ColorJitter": (0.1, 0, (0.5, 0.7), 0.2),
    "ConvertImageDtype": (torch.uint8,),
    "ElasticTransform": ([20.0, 10.0], [2.0, 3.0], NEAREST, 4),
    "GaussianBlur": ((3, 5), (0.5, 0.7)),
    "GaussianNoise": (0.1, 0.2, False),
    "Grayscale": (3,),
    "JPEG": ((10, 20),),
    "Normalize": ([0.1, 0.2], [0.3, 0.4]),
    "PILToTensor": (),
    "Pad": ([1, 2, 3, 4], 5, "reflect"),
    "RGB": (),
    "RandAugment": (3, 4, 11, NEAREST, [7]),
    "RandomAdjustSharpness": (2, 0.3),
    "RandomAffine": ((5, 9), (0.1, 0.2), (0.5, 2), (1, 2, 3, 4), BICUBIC, 9, [3, 4]),
    "RandomAutocontrast": (0.3,),
    "RandomChannelPermutation": (),
    "RandomCrop": ((5, 7), [1, 2, 3, 4], True, 9, "edge"),
    "RandomEqualize": (0.3,),
    "RandomErasing": (0.3, (0.1, 0.2), (1, 2), "random"),
    "RandomGrayscale": (0.3,),
    "RandomHorizontalFlip": (0.3,),
    "RandomInvert": (0.3,),
    "RandomIoUCrop": (0.4, 0.9, 0.6, 1.5, [0.2], 7),
    "RandomPerspective": (0.2, 0.3, NEAREST, 9),
    "RandomPhotometricDistort": ((0.5, 1), (1, 2), (0.1, 0.2), (0, 0.1), 0.3),
    "RandomPosterize": (3, 0.3),
    "RandomResize": (5, 9, BICUBIC, False),
    "RandomResizedCrop": ((5, 7), (0.3, 0.4), (1, 2), BICUBIC, False),
    "RandomRotation": ((5, 9), NEAREST, True, [3, 4], (1, 2, 3)),
    "RandomShortestSize": ([5, 6], 9, BICUBIC, False),
    "RandomSolarize": (100, 0.3),
    "RandomVerticalFlip": (0.3,),
    "RandomZoomOut": ({tv_tensors.Image: 3, tv_tensors.Mask: 255}, (1.5, 2), 0.3),
    "Resize": (5, BICUBIC, 9, False),
    "SanitizeBoundingBoxes": (2, 5),
    "ScaleJitter": ((5, 7), (0.5, 1), BICUBIC, False),
    "ToDtype": (torch.float32, True),
    "ToImage": (),
    "ToPureTensor": (),
    "ToTensor": (),
    "TrivialAugmentWide": (11, NEAREST, [7]),
}


def test_the_table_covers_every_shared_name():
    tested_apart = {"Compose", "RandomApply", "RandomChoice", "RandomOrder", "CutMix", "MixUp"}
    tested_apart |= {"FiveCrop", "TenCrop"}
    no_steps = {"Lambda", "Transform", "InterpolationMode", "AutoAugmentPolicy"}
    assert set(T.__all__) & set(dir(v2)) == set(ARGUMENTS) | tested_apart | no_steps


@pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")
@pytest.mark.parametrize(
    ("module", "name"), [(m, name) for m in (v1, v2) for name in ARGUMENTS if hasattr(m, name)]
)
def test_every_argument_is_carried(module, name):
    translated = translate(getattr(module, name)(*ARGUMENTS[name]))
    assert type(translated) is getattr(T, name)
    assert vars(translated) == vars(getattr(T, name)(*ARGUMENTS[name]))


@pytest.mark.parametrize("module", [v1, v2])
def test_containers_and_torchvisions_own_defaults_are_carried(module):
    turn = module.RandomRotation(9)
    theirs = module.RandomChoice(
        [module.RandomApply(torch.nn.ModuleList([turn]), 0.2), module.RandomOrder([turn])],
        [0.25, 0.75],
    )
    choice = (
        translate(torch.nn.Sequential(module.RandomApply([theirs], 1))).transforms[0].transforms[0]
    )
    apply, order = choice.transforms
    assert (choice.p, apply.p, type(order)) == ([0.25, 0.75], 0.2, T.RandomOrder)
    assert vars(apply.transforms[0]) == vars(T.RandomRotation(9, NEAREST))


@pytest.fixture
def file(tmp_path):
    v1.functional.to_pil_image(picture()).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def mirror_a_pil_image(image):
    return PIL.ImageOps.mirror(image)


class Brighter(v1.RandomInvert):
    def forward(self, image):
        return image.point(lambda value: min(255, value + 40))


PIPELINES = {
    "v1": lambda: v1.Compose(
        [v1.Resize(32), v1.CenterCrop(28), v1.ToTensor(), v1.Normalize(0.5, 1)]
    ),
    "v2": lambda: v2.Compose(
        [
            v2.ToImage(),
            v2.Identity(),
            v2.Pad([1, 2]),
            v2.ToDtype(torch.float32, True),
            v2.Grayscale(),
        ]
    ),
    "preset": lambda: ResNet18_Weights.DEFAULT.transforms(
        crop_size=20, resize_size=24, std=[1] * 3
    ),
    "pil step": lambda: v1.Compose([v1.Pad((3, 0, 0, 0)), mirror_a_pil_image, v1.ToTensor()]),
    "subclass": lambda: v1.Compose([Brighter(), v1.ToTensor()]),
    "lambda": lambda: v1.Compose(
        [v1.ToTensor(), v1.Lambda(lambda x: x[:1].mT * 2), v1.CenterCrop(30), v1.Normalize(0.5, 2)]
    ),
    "uint8 lambda": lambda: v2.Compose([v2.ToImage(), v2.Lambda(lambda x: x.flip(1) / 255)]),
    "through numpy": lambda: v1.Compose([np.array, lambda array: array[::2].copy(), v1.ToTensor()]),
    "back to pil": lambda: v1.Compose(
        [v1.ToTensor(), v1.ToPILImage(), mirror_a_pil_image, v1.ToTensor()]
    ),
    "hamming": lambda: v1.Compose([v1.Resize(20, v1.InterpolationMode.HAMMING), v1.ToTensor()]),
}


@pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)
def test_a_pasted_pipeline_gives_its_own_picture(backend, file, make):
    with PIL.Image.open(file) as image:
        expected = make()(image).as_subclass(torch.Tensor)
    # Pillow rounds after each axis of a resize, and a backend may round once.
    assert_close(load([gpuaug.Image(file)], make(), backend)[0], expected, atol=1.6 / 255, rtol=0)


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (picture(), torch.Tensor),
        (picture()[0].numpy(), np.ndarray),
        (v1.functional.to_pil_image(picture()), PIL.Image.Image),
    ],
)
def test_a_step_is_given_what_the_dataset_gave(source, kind):
    seen = []
    load([gpuaug.Image(source)], T.Compose([T.Resize(9), lambda x: seen.append(type(x)) or x]))
    assert seen == [kind]


def test_one_warning_names_the_step(file):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load([gpuaug.Image(file)] * 3, v1.Compose([v1.Lambda(mirror_a_pil_image)] * 2))
    (warning,) = caught
    assert "Lambda(mirror_a_pil_image) has no translation" in str(warning.message)


def draw_from_everything(image):
    beta = torch.distributions.Beta(1.0, 2.0).sample()
    draws = random.random(), np.random.rand(), torch.rand(()), torch.empty(()).normal_(), beta
    return torch.tensor([*draws, torch.randn_like(image).sum(), gpuaug.rng().random()]).view(
        1, 1, -1
    )


def test_an_untranslated_step_follows_the_seed():
    samples = [torch.zeros(1, 2, 2)] * 6
    first, again, other = (load(samples, draw_from_everything, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert len(torch.cat([first, other]).unique()) == 2 * first.numel()


def test_torchvisions_own_untranslated_step_follows_the_seed():
    steps = T.Compose(
        [v1.ToPILImage(), v1.RandomResizedCrop(30, interpolation=v1.InterpolationMode.BOX)]
    )
    leaves = [steps(gpuaug.Image(picture())) for _ in range(2)]
    drawn = torch.get_rng_state()
    first, second, again = map(np.asarray, [*leaves, leaves[0]])
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)
    assert torch.equal(torch.get_rng_state(), drawn)


class Recorded(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return T.Compose([lambda image: image + random.random()])(gpuaug.Image(torch.zeros(2, 2)))


def test_a_step_recorded_in_a_worker_draws_as_it_does_without_one():
    (alone,), (helped,) = (
        gpuaug.DataLoader(Recorded(), 4, num_workers=count, seed=0, device="cpu")
        for count in (0, 1)
    )
    assert torch.equal(alone, helped)
    assert len(alone.unique()) == 4


def test_seeding_holds_on_many_threads_and_leaves_the_global_streams_alone():
    def draw(seed):
        rows = [(seed + row, torch.zeros(1)) for row in range(5)]
        return [each.tolist() for each in seeded_calls(draw_from_everything, rows)]

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draw, range(24))) == list(map(draw, range(24)))
    assert states() == before


class Halve(v2.Transform):
    def transform(self, inpt, params):
        size = [side // 2 for side in v2.functional.get_size(inpt)]
        return v2.functional.resize(v2.functional.horizontal_flip(inpt), size)


def annotated(count=2, **points):
    masks = np.zeros((2, 40, 52), np.uint8)
    masks[0, :4, :4] = masks[1, 12:24, 20:36] = 1
    return gpuaug.Image(picture()), {
        "boxes": gpuaug.Boxes(np.array([[0, 0, 4, 4], [20, 12, 16, 12]])[:count], format="xywh"),
        "labels": [1, 2][:count],
        "area": [16.0, 150.0][:count],
        "masks": gpuaug.Masks(masks[:count] if count else []),
        "keypoints": gpuaug.Keypoints(np.array([[[1, 1, 2]], [[22, 14, 2]]])[:count], **points),
        "classes": gpuaug.Mask(masks[1] * 7),
    }


def test_a_v2_step_moves_every_target_as_its_translation_would(backend):
    def run(*middle):
        steps = T.Compose([T.CenterCrop((28, 36)), *middle, T.Pad(10)])
        return load([annotated(), annotated(0)], steps, backend)

    images, targets = run(Halve())
    expected_images, expected = run(T.RandomHorizontalFlip(1), T.Resize((14, 18)))
    assert targets["labels"][0].tolist() == [2]
    # torchvision flips a point to width - 1 - x, where gpuaug has width - x.
    expected["keypoints"][0][..., 0] -= 0.5
    assert_close(targets, expected)
    assert_close(images, expected_images, atol=1.6 / 255, rtol=0)


def test_box_formats_are_converted():
    steps = v2.Compose([v2.ConvertBoundingBoxFormat("CXCYWH"), v2.ClampBoundingBoxes()])
    assert load([annotated()], steps)[1]["boxes"][0].tolist() == [[2, 2, 4, 4], [28, 18, 16, 12]]


class DropBoxes(v2.Transform):
    def transform(self, inpt, params):
        return inpt[:1] if isinstance(inpt, tv_tensors.BoundingBoxes) else inpt


PAIRED = gpuaug.Image(picture()), gpuaug.Keypoints([[1, 2], [3, 4]], flip_pairs=[(0, 1)])


@pytest.mark.parametrize(
    ("sample", "step", "message"),
    [
        (annotated(), v1.Lambda(torch.fliplr), r"might move its pixels away.*Geometric"),
        (annotated(), v2.Lambda(torch.fliplr, tv_tensors.Image), "might move"),
        (annotated(), DropBoxes(), "1 boxes in place of 2"),
        (PAIRED, Halve(), "flip_pairs"),
        (picture(), lambda image: [image, image], "Views"),
        (picture(), lambda image: image.flatten(), "no image"),
        (picture(), lambda image: None, "NoneType"),
        (picture(), mirror_a_pil_image, r"(?s)mirror_a_pil_image raised.*torch.Tensor"),
    ],
)
def test_what_cannot_run_correctly_names_the_sample(sample, step, message):
    with pytest.raises(gpuaug.SampleError, match=message) as caught:
        load([sample], step)
    assert caught.value.index == 0


@pytest.mark.parametrize(
    ("step", "remedy"),
    [
        ([v2.Resize(8)], "Compose"),
        (v2.Compose([v2.ToImage]), r"ToImage\(\)"),
    ],
)
def test_what_can_never_run_is_refused_at_once(step, remedy):
    with pytest.raises(TypeError, match=remedy):
        translate(step)
