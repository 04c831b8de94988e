"""The functionals, against torchvision's."""

import inspect
import pickle
import random
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import torchvision.transforms as v1
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import functional as F1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F2

import gpuaug
from gpuaug import transforms as T
from gpuaug._errors import Misuse
from gpuaug.pil import Image as LazyImage
from gpuaug.samples.tracks import Resolver
from gpuaug.transforms import functional as F
from gpuaug.translation.torchvision import STEPS
from tests.transforms.pictures import load, picture

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning", "ignore:Anti-alias")

NEAREST, BILINEAR, BICUBIC, LANCZOS, HAMMING = (
    v1.InterpolationMode[name] for name in ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS", "HAMMING")
)
SIZE = (150, 200)
CORNERS = [[0, 0], [199, 0], [199, 149], [0, 149]], [[21, 9], [180, 17], [191, 140], [8, 122]]
RIPPLE = torch.arange(150 * 200 * 2.0).view(1, *SIZE, 2).mul(0.002).sin() * 0.023
GEOMETRY = [
    ("hflip", ()),
    ("vflip", ()),
    ("crop", (10, 21, 100, 90)),
    ("crop", (-10, 150, 100, 90)),
    ("center_crop", ([61, 220],)),
    ("pad", ([3, 4, 5, 6], 200)),
    ("pad", ([3, 4], 0, "reflect")),
    ("resize", (64,)),
    ("resize", ([100], BICUBIC, 111)),
    ("resize", ([211, 93], LANCZOS)),
    ("resize", ([67, 93], BILINEAR, None, False)),
    ("resized_crop", (10, 21, 100, 90, [64, 64])),
    ("rotate", (90, NEAREST, True)),
    ("rotate", (17.5,)),
    ("rotate", (-33, BILINEAR, True, None, 200)),
    ("rotate", (21, BILINEAR, False, [40, 70])),
    ("affine", (12, [5, -9], 0.7, 8.0, BILINEAR, 200)),
    ("affine", (-40, [0, 3], 1.3, [5.0, -9.0], NEAREST, None, [60, 50])),
    ("perspective", (*CORNERS, BILINEAR, 200)),
    ("elastic_transform", (RIPPLE,)),
]
VALUES = [
    ("adjust_brightness", (1.4,)),
    ("adjust_contrast", (0.6,)),
    ("adjust_gamma", (0.7, 1.1)),
    ("adjust_hue", (-0.2,)),
    ("adjust_saturation", (1.7,)),
    ("adjust_sharpness", (2.5,)),
    ("autocontrast", ()),
    ("equalize", ()),
    ("erase", (10, 20, 30, 400, torch.tensor([9, 80, 200]).view(3, 1, 1))),
    ("gaussian_blur", ([5, 5],)),
    ("gaussian_blur", ([9, 3], [2.0, 0.6])),
    ("gaussian_blur", ([3, 11],)),
    ("grayscale_to_rgb", ()),
    ("invert", ()),
    ("jpeg", (30,)),
    ("permute_channels", ([2, 0, 1],)),
    ("posterize", (3,)),
    ("rgb_to_grayscale", ()),
    ("to_grayscale", (3,)),
    ("solarize", (140,)),
]
RECORDED = [name for name, value in vars(F).items() if inspect.isfunction(value)]


def cases(table):
    return pytest.mark.parametrize(("name", "arguments"), table, ids=[name for name, _ in table])


@pytest.fixture(scope="module")
def photo(shared_data):
    return (
        PIL.Image.open(min((shared_data / "photos").glob("*/*"))).convert("RGB").resize((200, 150))
    )


@pytest.fixture
def files(tmp_path):
    """A picture, and a palette mask of blocks."""
    F1.to_pil_image(picture()).save(tmp_path / "a.png")
    ids = np.random.default_rng(0).integers(0, 20, (10, 13), np.uint8).repeat(4, 0).repeat(4, 1)
    mask = PIL.Image.fromarray(ids).convert("P")
    mask.putpalette(range(255, 15, -1))
    mask.save(tmp_path / "ids.png")
    return tmp_path / "a.png", tmp_path / "ids.png"


@pytest.mark.parametrize("as_tensor", [False, True], ids=["pil", "tensor"])
@cases(GEOMETRY + VALUES)
def test_a_photo_is_within_two_levels_of_torchvisions(photo, as_tensor, name, arguments):
    if as_tensor and any(each is LANCZOS for each in arguments) and torch.__version__ < "2.12":
        pytest.skip("this torch has no Lanczos filter")
    source = F1.pil_to_tensor(photo) if as_tensor else photo
    expected = F2.to_image(getattr(F2, name)(source, *arguments))
    (found,) = load([getattr(F, name)(gpuaug.Image(source), *arguments)], dtype=torch.uint8)
    assert found.shape == expected.shape
    assert (found.float() - expected).abs().mean() < 2


IDS = torch.randint(20, SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@cases(GEOMETRY)
def test_a_mask_is_torchvisions(name, arguments):
    nearest = [NEAREST if isinstance(a, v1.InterpolationMode) else a for a in arguments]
    expected = getattr(F2, name)(tv_tensors.Mask(IDS), *nearest)
    (found,) = load([getattr(F, name)(gpuaug.Mask(IDS), *arguments)])
    # A warp's sample that lies on the side of a pixel, to within float32, may go either way.
    is_warp = name in ("rotate", "affine", "perspective", "elastic_transform")
    assert (found != expected).float().mean() <= 0.001 * is_warp


@pytest.mark.parametrize(
    ("size", "drifts"), [((75, 100), False), ((211, 94), False), ((64, 85), True)]
)
def test_a_mask_that_pillow_holds_is_resized_as_there(size, drifts):
    image = F1.to_pil_image(IDS)
    (found,) = load([F.resize(gpuaug.Mask(image), size)])
    expected = F1.pil_to_tensor(F1.resize(image, size, NEAREST))[0]
    # Where a centre lies on the side of a pixel, Pillow's choice may change along the axis.
    rows, columns = (
        (2 * torch.arange(new) + 1) * old % (2 * new) > 0
        for old, new in zip(SIZE, size, strict=True)
    )
    assert torch.equal(found[rows][:, columns], expected[rows][:, columns].long())
    assert drifts or torch.equal(found, expected.long())


@cases([case for case in GEOMETRY[:-1] if case != ("pad", ([3, 4], 0, "reflect"))])
def test_boxes_are_torchvisions(name, arguments):
    # They stay on the canvas under each warp, since we clip a box before we enclose it.
    corners = [[95.0, 45, 105, 70], [70, 50, 90, 65]] + [[155, 30, 175, 70]] * ("crop" in name)
    theirs = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=SIZE)
    expected = getattr(F2, name)(theirs, *arguments)
    _, boxes = T.Compose([])(gpuaug.Image(torch.zeros(SIZE)), gpuaug.Boxes(corners, stack=True))
    moved = getattr(F, name)(boxes, *arguments)
    # Under expand=True, torchvision's boxes are up to a pixel off its own picture.
    slack = 1 if name == "rotate" and arguments[:3] == (-33, BILINEAR, True) else 1e-3
    assert F.get_size(moved) == pytest.approx(expected.canvas_size, abs=slack)
    assert_close(load([moved])[0], expected.as_subclass(torch.Tensor), atol=slack, rtol=0)


@pytest.mark.parametrize("name", ["five_crop", "ten_crop"])
def test_several_crops(name):
    found = load([getattr(F, name)(gpuaug.Image(picture()), [15, 21])], dtype=torch.uint8)
    assert torch.equal(torch.cat(found), torch.stack(getattr(F1, name)(picture(), [15, 21])))


def test_perspective_takes_coefficients():
    coefficients = F1._get_perspective_coeffs(*CORNERS)
    leaf = gpuaug.Image(picture(size=SIZE))
    pair = F.perspective(leaf, *CORNERS), F.perspective(leaf, None, None, coefficients=coefficients)
    assert_close(*load([pair]), atol=1 / 255, rtol=0)


def test_noise_has_the_mean_and_sigma_given():
    (noisy,) = load([F.gaussian_noise(gpuaug.Image(torch.zeros(3, 60, 60)), 2, 3, clip=False)])
    assert_close(torch.std_mean(noisy), (torch.tensor(3.0), torch.tensor(2.0)), atol=0.1, rtol=0)


@pytest.mark.parametrize("name", [name for name in RECORDED if hasattr(F2, name)])
def test_signatures_are_torchvisions(name):
    def after_the_input(function):
        _, *rest = inspect.signature(function).parameters.values()
        return [(each.name, getattr(each.default, "value", each.default)) for each in rest]

    assert after_the_input(getattr(F, name)) == after_the_input(getattr(F2, name))


def test_every_name_of_torchvisions_is_there_and_v1s_are_all_recorded():
    public = [
        {name for name, value in vars(each).items() if inspect.isfunction(value) and name[0] != "_"}
        for each in (F1, F2)
    ]
    assert public[0] <= set(RECORDED)
    assert all(callable(getattr(F, name)) for name in public[1])


@pytest.mark.parametrize("kind", [torch.clone, F1.to_pil_image, tv_tensors.Mask])
def test_what_is_no_leaf_gets_torchvisions_own(kind):
    source = kind(picture())
    found = F.rotate(img=source, angle=20, interpolation=T.InterpolationMode.BILINEAR)
    assert type(found) is type(source)
    assert np.array_equal(found, F2.rotate(source, 20, BILINEAR))


@pytest.mark.parametrize("open_file", [gpuaug.Image, LazyImage.open])
def test_a_leaf_takes_a_tensors_form_and_a_pictures_again(files, open_file):
    def steps(F, image):
        tensor = F.to_tensor(image)
        assert tuple(tensor.shape) == (3, 40, 52)
        assert F.get_dimensions(tensor) == [3, 40, 52]
        assert (F.get_image_size(image), F.get_image_num_channels(image)) == ([52, 40], 3)
        again = F.to_pil_image(F.hflip(tensor[[2, 0, 1], 5:]))
        assert again.size == (52, 35)
        scaled = F.convert_image_dtype(F.pil_to_tensor(again), torch.float32)
        return F.normalize(scaled, [0.1, 0.2, 0.3], [0.5, 1, 2])

    expected = steps(F1, PIL.Image.open(files[0]))
    assert_close(load([steps(F, open_file(files[0]))])[0], expected, atol=1e-5, rtol=0)


def joint(F, image, mask, seed):
    draw = random.Random(seed)
    size = [8 * draw.randint(4, 8) for _ in range(2)]  # These make no ties.
    angle = draw.choice([0, 90, 180])
    image, mask = F.resize(image, size), F.resize(mask, size, NEAREST)
    image, mask = F.pad(image, 9, (1, 2, 3)), F.pad(mask, 9, 255)
    window = draw.randint(0, 10), draw.randint(0, 10), 32, 32
    image, mask = (F.rotate(F.crop(each, *window), angle) for each in (image, mask))
    return F.to_tensor(F.adjust_contrast(image, draw.uniform(0.5, 1.5))), mask


@pytest.mark.parametrize("marked", ["first", "last"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_image_and_its_mask_take_the_users_draws_as_one_table(files, device, marked):
    samples, expected = [], []
    for seed in range(4):
        image, mask = map(LazyImage.open, files)
        image, mask = joint(F, image, gpuaug.Mask(mask) if marked == "first" else mask, seed)
        samples.append(pickle.loads(pickle.dumps((image, gpuaug.Mask(mask)))))
        image, mask = joint(F1, *map(PIL.Image.open, files), seed)
        expected.append((image, F1.pil_to_tensor(mask)[0].long()))
    Resolver().track([image for image, _ in samples])  # It raises if they are unalike.
    backend = {"backend": "cpu" if device == "cpu" else "kornia", "device": device}
    (images, masks), wanted = (
        load(samples, None, backend),
        torch.utils.data.default_collate(expected),
    )
    assert (images.cpu() - wanted[0]).abs().mean() < 1 / 255
    assert torch.equal(masks.cpu(), wanted[1])


def test_a_mask_shows_its_own_fill_unless_the_call_gives_one():
    mask = gpuaug.Mask(np.ones((4, 4), np.uint8), fill=255)
    own, given, by_class = load([(F.pad(mask, 1), F.pad(mask, 1, 7), T.Pad(1, 7)(mask))])
    assert (own[0, 0, 0], given[0, 0, 0], by_class[0, 0, 0]) == (255, 7, 255)


def test_a_marked_mask_becomes_a_tensor_as_in_torchvision(files):
    mask, real = gpuaug.Mask(files[1]), PIL.Image.open(files[1])
    ids, scaled = load([(F.pil_to_tensor(mask), F.to_tensor(mask))])
    assert torch.equal(ids[0], F1.pil_to_tensor(real).long())
    assert_close(scaled[0], F1.to_tensor(real))


def test_a_mask_that_is_made_of_changed_values_has_them():
    with pytest.warns(gpuaug.GpuaugWarning, match="Mask"):
        mask = gpuaug.Mask(F.invert(gpuaug.Image(np.full((4, 4), 5, np.uint8))))
    assert load([mask]).unique().tolist() == [250]


NOISE = picture(1, size=(5, 6))


@pytest.mark.parametrize(
    "call",
    [
        lambda F, image: F.resize(image, 20, HAMMING),
        lambda F, image: F.erase(F.pil_to_tensor(image), 1, 2, 5, 6, NOISE),
        lambda F, image: F.invert_image(F.pil_to_tensor(image)),
    ],
)
def test_what_has_no_native_form_is_computed_with_a_warning(files, call):
    with pytest.warns(gpuaug.GpuaugWarning, match="resize with|erase with|invert_image"):
        leaf = call(F, LazyImage.open(files[0]))
    expected = F2.to_image(F2.vflip(call(F2, PIL.Image.open(files[0]))))
    assert torch.equal(load([F.vflip(leaf)], dtype=torch.uint8)[0], expected)


def test_functionals_of_boxes_alone_give_real_numbers():
    boxes = gpuaug.Boxes([[2, 4, 10, 20]])
    _, boxes = T.Resize((20, 26))(gpuaug.Image(picture()), boxes)
    assert F.convert_bounding_box_format(boxes, new_format="XYWH").tolist() == [[1, 2, 4, 8]]


def test_boxes_with_no_canvas_are_told_of_tv_tensors():
    with pytest.raises(Misuse, match="canvas_size"):
        F.hflip(gpuaug.Boxes([[2, 4, 10, 20]]))


def test_a_change_in_place_shows_in_the_input():
    leaf = F.to_tensor(T.ToPILImage()(gpuaug.Image(picture())))
    F.normalize(leaf, [0.5], [2], inplace=True)
    F.erase(leaf, 1, 2, 3, 4, torch.tensor(7), inplace=True)
    assert_close(
        load([leaf])[0], F2.erase((picture() / 255 - 0.5) / 2, 1, 2, 3, 4, torch.tensor(7))
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ColorJitter", ((0.5, 1), None, (1, 2), (0, 0.1))),
        ("GaussianBlur", (0.1, 2)),
        ("RandomAffine", ((-9, 9), (0.1, 0.2), (1, 2), (1, 2), (52, 40))),
        ("RandomCrop", (picture(), (9, 9))),
        ("RandomErasing", (picture(), (0.1, 0.2), (1, 2), [3.0])),
        ("RandomPerspective", (52, 40, 0.5)),
        ("RandomResizedCrop", (picture(), (0.2, 1), (0.5, 2))),
        ("RandomRotation", ((-9, 9),)),
    ],
)
def test_get_params_draws_as_torchvisions(name, arguments):
    torch.manual_seed(0)
    expected = getattr(v1, name).get_params(*arguments)
    torch.manual_seed(0)
    leaves = [gpuaug.Image(each) if torch.is_tensor(each) else each for each in arguments]
    assert_close(getattr(T, name).get_params(*leaves), expected)


def test_erasing_that_finds_no_window_changes_nothing():
    leaf = gpuaug.Image(picture())
    erased = F.erase(leaf, *T.RandomErasing.get_params(leaf, (2, 2), (1, 1)))
    assert torch.equal(load([erased], dtype=torch.uint8)[0], picture())


@pytest.mark.parametrize(
    ("name", "arguments", "named"),
    [
        ("adjust_hue", (0.6,), "hue_factor"),
        ("adjust_brightness", (-1,), "brightness_factor"),
        ("affine", (0, [0, 0], 0, 0), "scale"),
        ("crop", (0, 0, 0, 5), "height"),
        ("elastic", (RIPPLE,), "displacement"),
        ("gaussian_blur", (4,), "kernel_size"),
        ("perspective", ([[0, 0]], [[0, 0]]), "four"),
        ("permute_channels", ([0, 1],), "3 channel"),
        ("rotate", (9, LANCZOS), "interpolation"),
    ],
)
def test_bad_arguments_are_named(name, arguments, named):
    with pytest.raises((ValueError, gpuaug.SampleError), match=named):
        load([getattr(F, name)(gpuaug.Image(picture()), *arguments)])


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_the_manuals_table_of_support_is_true():
    page = Path(__file__).parents[2] / "docs" / "migrate-torchvision.md"
    rows = re.findall(r"^\| (`.*`) \| (\w+)", page.read_text(), re.MULTILINE)
    listed = {verb: set(re.findall(r"`(\w+)`", names)) for names, verb in rows}
    classes = {
        name: kind
        for name, kind in vars(v2).items()
        if isinstance(kind, type) and issubclass(kind, v2.Transform) and name != "Transform"
    }
    assert listed["Run"] == set(classes) - set(STEPS)
    assert listed["Go"] == {
        n for n in classes if n in T.__all__ and getattr(T, n)._on_batches is True
    }
    functions = {name for name, value in vars(F2).items() if inspect.isfunction(value)}
    kinds = "image", "video", "mask", "bounding_boxes", "keypoints"
    kernels = {f"{name}_{kind}" for name in functions for kind in kinds}
    assert listed["Give"] | listed["Are"] == functions - kernels - set(RECORDED)
